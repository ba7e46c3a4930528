"""Head-related transfer functions (HRTFs) of an array on a head or another body, interpolated from measurements."""

import math
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

from jointnet.io.audio import SAMPLE_RATE
from jointnet.spatial.measured_rir import DIRECT_PATH_TAPS, PRE_ONSET_TAPS, MeasuredRirSet
from jointnet.spatial.numerics import full_precision, make_safe_denominator, power
from jointnet.spatial.sectors import DEGREES
from jointnet.utils.errors import UserError

TABLE_AZIMUTHS = np.arange(0, 360, 2.5)
TABLE_ELEVATIONS = np.arange(-90, 91, 10)
RING_TOLERANCE_DEGREES = 3.0
"""Sources whose elevations differ by at most this much form one horizontal ring."""
MAX_GAP_DEGREES = 45.0
"""Azimuths in a wider gap between measurements count as not covered."""
MIN_FREQUENCY_HZ = 100.0
"""Below this frequency, loudspeakers have too little output to measure, and the body does not attenuate."""
DIFFUSE_BIN_COUNT = 257


def _select_ring(measurements: MeasuredRirSet, elevation: float) -> tuple[np.ndarray, np.ndarray]:
    """Select one source per azimuth near `elevation`. Returns their azimuths in ascending degrees, and indices."""
    offsets = np.abs(np.degrees(measurements.elevation) - elevation)
    sources = np.flatnonzero(offsets <= offsets.min() + RING_TOLERANCE_DEGREES)
    azimuths, indices = np.unique(np.degrees(measurements.azimuth[sources]).round(2) % DEGREES, return_index=True)
    return azimuths, sources[indices]


def _locate_azimuths(knots: np.ndarray, queries: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """For every query, return the index of the preceding knot, the offset from it, and its gap to the next knot."""
    indices = np.searchsorted(knots, queries, "right") - 1
    return indices, (queries - knots[indices]) % DEGREES, np.diff(knots, append=knots[0] + DEGREES)[indices]


def _interpolate_ring(values: np.ndarray, azimuths: np.ndarray, sources: np.ndarray) -> np.ndarray:
    """Interpolate `values` (source, mic, n) linearly along one ring, at `TABLE_AZIMUTHS`."""
    indices, offsets, gaps = _locate_azimuths(azimuths, TABLE_AZIMUTHS)
    lower = values[sources[indices]]
    upper = values[np.roll(sources, -1)[indices]]
    return lower + (offsets / gaps)[:, None, None] * (upper - lower)


def _split_fractional_index(index: Tensor, row_count: int) -> tuple[Tensor, Tensor]:
    """Return the lower row for linear interpolation at `index`, and the weight of the next row."""
    index = index.clamp(0, row_count - 1)
    row = index.detach().long().clamp(max=row_count - 2)
    return row, index - row


def _compute_frequency_response(entries: Tensor, frequencies: Tensor) -> Tensor:
    """Transform table entries (..., mic, 1 + tap), a time advance and its taps, to (..., freq, mic)."""
    tap_advances = PRE_ONSET_TAPS - torch.arange(DIRECT_PATH_TAPS, device=entries.device)
    tap_phases = tap_advances[:, None] * frequencies * (math.tau / SAMPLE_RATE)
    taps = entries[..., 1:]
    phase = entries[..., :1] * frequencies * math.tau
    response = torch.complex(taps @ tap_phases.cos(), taps @ tap_phases.sin())
    return (response * torch.complex(phase.cos(), phase.sin())).mT


@dataclass(frozen=True, eq=False)
class Hrtf:
    """Delays and time-aligned taps are interpolated separately: averaging unaligned responses would comb-filter."""

    table: Tensor
    """(elevation, azimuth, mic, 1 + tap): the time advance of the direct path in seconds, then its taps."""
    diffuse_scm: Tensor
    """(bin, mic, mic): the real part of the diffuse-field SCM up to 8 kHz, with a mean power of 1."""
    is_covered: np.ndarray
    """(360,): false for the degrees in a gap of more than `MAX_GAP_DEGREES` between measurements."""

    @classmethod
    @full_precision
    def from_rirs(cls, measurements: MeasuredRirSet) -> "Hrtf":
        _, offsets, gaps = _locate_azimuths(_select_ring(measurements, 0)[0], np.arange(DEGREES))
        is_dense = gaps <= MAX_GAP_DEGREES
        if not is_dense.any():
            raise UserError(
                f"{measurements.name}: the azimuths are more than {MAX_GAP_DEGREES:g}° apart, which is too few to "
                "interpolate steering vectors. Describe the array by its positions."
            )
        is_covered = is_dense | ((offsets == 0) & np.roll(is_dense, 1))
        entries = np.concatenate([measurements.time_advances[..., None], measurements.direct_taps], -1)
        rings = [
            _interpolate_ring(entries, *_select_ring(measurements, elevation))
            for elevation in TABLE_ELEVATIONS.tolist()
        ]
        table = torch.tensor(np.array(rings)).float()
        table[..., 1:] /= table[..., 1:].abs().max()

        frequencies = torch.linspace(0, SAMPLE_RATE / 2, DIFFUSE_BIN_COUNT)
        azimuth_mask = torch.from_numpy(is_covered[TABLE_AZIMUTHS.astype(int)])
        responses = (_compute_frequency_response(ring[azimuth_mask], frequencies) for ring in table)
        ring_scms = [torch.einsum("afm,afn->fmn", response, response.conj()).real for response in responses]
        ring_areas = torch.from_numpy(np.cos(np.radians(TABLE_ELEVATIONS)))
        diffuse_scm = torch.stack(ring_scms, -1).double() @ (ring_areas / ring_areas.sum() / azimuth_mask.sum())
        mean_power = diffuse_scm.diagonal(dim1=-2, dim2=-1).mean()
        table[..., 1:] /= mean_power.sqrt()
        return cls(table, diffuse_scm / mean_power, is_covered)

    @lru_cache(maxsize=16)  # noqa: B019  (`read_hrtf` keeps every instance alive anyway)
    def to(self, device: torch.device) -> "Hrtf":
        return Hrtf(self.table.to(device), self.diffuse_scm.to(device), self.is_covered)

    def _interpolate_table(self, azimuth: Tensor, elevation: Tensor) -> Tensor:
        """Interpolate the table bilinearly at angles (...). Returns (..., mic, 1 + tap)."""
        azimuth, elevation = torch.broadcast_tensors(azimuth.float(), elevation.float())
        table = self.to(azimuth.device).table
        column_count = len(TABLE_AZIMUTHS)
        row, row_weight = _split_fractional_index((elevation / math.pi + 0.5) * (len(table) - 1), len(table))
        fractional_column = azimuth * (column_count / math.tau)
        column = fractional_column.detach().floor().long()
        column_weight = (fractional_column - column)[..., None, None]
        lower, upper = (
            table[ring, column % column_count].lerp(table[ring, (column + 1) % column_count], column_weight)
            for ring in (row, row + 1)
        )
        return lower.lerp(upper, row_weight[..., None, None])

    def compute_transfer(self, frequencies: Tensor, azimuth: Tensor, elevation: Tensor) -> Tensor:
        """Compute the direct-path transfer function (..., freq, mic) for angles (...), with zero mean delay."""
        return _compute_frequency_response(self._interpolate_table(azimuth, elevation), frequencies.float())

    def compute_steering(self, frequencies: Tensor, azimuth: Tensor, elevation: Tensor) -> Tensor:
        """Normalize `compute_transfer` to a mean power of 1 over the microphones, like a far-field steering vector."""
        entries = self._interpolate_table(azimuth, elevation)
        frequencies = frequencies.float()
        phase = entries[..., None, :, 0] * frequencies[:, None] * math.tau
        response = _compute_frequency_response(entries, frequencies)
        response = response * make_safe_denominator(power(response).mean(-1, keepdim=True)).rsqrt()
        return torch.where(frequencies[:, None] < MIN_FREQUENCY_HZ, torch.complex(phase.cos(), phase.sin()), response)

    def compute_diffuse_covariance(self, frequencies: Tensor) -> Tensor:
        """Interpolate `diffuse_scm` at `frequencies` in Hz. Returns (freq, mic, mic) in double precision."""
        scm = self.to(frequencies.device).diffuse_scm
        fractional_bins = frequencies.double() * ((DIFFUSE_BIN_COUNT - 1) * 2 / SAMPLE_RATE)
        row, weight = _split_fractional_index(fractional_bins, len(scm))
        return scm[row].lerp(scm[row + 1], weight[:, None, None])

    def compute_diffuse_coherence(self, frequencies: Tensor) -> Tensor:
        covariance = self.compute_diffuse_covariance(frequencies.clamp(min=MIN_FREQUENCY_HZ))
        scale = make_safe_denominator(covariance.diagonal(dim1=-2, dim2=-1)).rsqrt()
        return covariance * scale[:, :, None] * scale[:, None]
