"""Measured RIRs with their source directions: direct-path extraction, and a consistency check against the geometry."""

import logging
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch
import torch.nn.functional as F

from jointnet.io.audio import SAMPLE_RATE, resample_waveform
from jointnet.utils.errors import UserError

log = logging.getLogger(__name__)

DIRECT_PATH_TAPS = 96
PRE_ONSET_TAPS = 16
"""The direct path is `DIRECT_PATH_TAPS` samples (6 ms) long, of which this many precede the onset."""
COARSE_ONSET_THRESHOLD = 0.2
FINE_ONSET_THRESHOLD = 0.3
ONSET_OVERSAMPLING = 16
RESAMPLING_PADDING = 256
MIN_DELAY_CORRELATION = 0.6
MIN_MIRRORING_IMPROVEMENT = 0.2
MIN_PATH_DIFFERENCE_METRES = 0.005
"""Smaller path differences are too small to verify the geometry."""


def resample_rirs(rirs: np.ndarray, sample_rate: int) -> np.ndarray:
    """Resample `rirs` (..., sample) to 16 kHz, zero-padded on both sides to keep the resampling filter's tails."""
    padded = F.pad(torch.from_numpy(rirs).float(), (RESAMPLING_PADDING, RESAMPLING_PADDING))
    return resample_waveform(padded, sample_rate).numpy()


def _find_onsets(rirs: np.ndarray, threshold: float) -> np.ndarray:
    """Find the first sample whose magnitude reaches `threshold` times the peak."""
    magnitude = np.abs(rirs)
    return (magnitude >= threshold * magnitude.max(-1, keepdims=True)).argmax(-1)


def _extract_direct_path(rir: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Split `rir` (mic, sample) into fractional onsets (mic,) and taps (mic, tap) with onset `PRE_ONSET_TAPS`."""
    coarse_onsets = _find_onsets(rir, COARSE_ONSET_THRESHOLD)
    indices = np.arange(DIRECT_PATH_TAPS)
    padded = np.pad(rir, [(0, 0), (PRE_ONSET_TAPS, DIRECT_PATH_TAPS)])
    taps = np.take_along_axis(padded, coarse_onsets[:, None] + indices, -1)
    ramp = np.minimum(2 * indices / PRE_ONSET_TAPS, (DIRECT_PATH_TAPS - indices) / (2 * PRE_ONSET_TAPS)).clip(max=1)
    spectrum = np.fft.rfft(taps * np.sin(np.pi / 2 * ramp) ** 2)
    frequencies = np.fft.rfftfreq(DIRECT_PATH_TAPS)
    low_pass = np.cos(np.pi * frequencies) ** 8  # A binomial filter, which does not ring.
    oversampled = np.fft.irfft(spectrum * low_pass, DIRECT_PATH_TAPS * ONSET_OVERSAMPLING)
    offsets = _find_onsets(oversampled, FINE_ONSET_THRESHOLD) / ONSET_OVERSAMPLING - PRE_ONSET_TAPS
    aligned = np.fft.irfft(spectrum * np.exp(2j * np.pi * frequencies * offsets[:, None]), DIRECT_PATH_TAPS)
    return coarse_onsets + offsets, aligned


@dataclass(frozen=True, eq=False)
class MeasuredRirSet:
    """The RIRs of one array at one position, for sources in several directions. Angles are (source,), in radians."""

    name: str
    """Identifies the set in messages."""
    positions: np.ndarray
    """(mic, 3) in metres."""
    rirs: list[np.ndarray]
    """(mic, sample) per source, at 16 kHz."""
    azimuth: np.ndarray
    elevation: np.ndarray

    def __post_init__(self) -> None:
        for rir, azimuth in zip(self.rirs, np.degrees(self.azimuth) % 360, strict=True):
            if not (np.isfinite(rir).all() and rir.any(-1).all()):
                raise UserError(f"{self.name}: the RIR at azimuth {azimuth:.4g}° is silent or not finite. Remove it.")

    @cached_property
    def _direct_paths(self) -> tuple[np.ndarray, np.ndarray]:
        onsets, taps = zip(*map(_extract_direct_path, self.rirs), strict=True)
        return np.array(onsets), np.array(taps)

    @property
    def onsets(self) -> np.ndarray:
        """(source, mic): the arrival times of the direct path, in samples."""
        return self._direct_paths[0]

    @property
    def direct_taps(self) -> np.ndarray:
        """(source, mic, tap): the direct path without its delay."""
        return self._direct_paths[1]

    @property
    def time_advances(self) -> np.ndarray:
        """(source, mic): the mean arrival time over the microphones minus the arrival time, in seconds."""
        return (self.onsets.mean(-1, keepdims=True) - self.onsets) / SAMPLE_RATE

    @property
    def unit_vectors(self) -> np.ndarray:
        """(source, 3), pointing at the sources."""
        cosine = np.cos(self.elevation)
        return np.stack([np.cos(self.azimuth) * cosine, np.sin(self.azimuth) * cosine, np.sin(self.elevation)], -1)

    def _correlate_delays(self, unit_vectors: np.ndarray) -> float:
        """Correlate the measured time advances with those of plane waves, in [-1, 1]. Returns 1 if undecidable."""
        path_differences = unit_vectors @ (self.positions - self.positions.mean(0)).T
        if np.abs(path_differences).max() < MIN_PATH_DIFFERENCE_METRES:
            return 1.0
        norm = np.linalg.norm(path_differences) * np.linalg.norm(self.time_advances)
        return float((path_differences * self.time_advances).sum() / (norm + 1e-20))

    def correct_orientation(self, is_binaural: bool = False) -> "MeasuredRirSet":
        """Check the arrival times against the geometry, and undo a left-right mirroring if they show one.

        Clockwise azimuths and swapped microphones are acoustically indistinguishable. If `is_binaural`, the first
        channel is assumed to be the left ear.
        """
        correlation = self._correlate_delays(self.unit_vectors)
        mirrored_correlation = self._correlate_delays(self.unit_vectors * [1, -1, 1])
        if mirrored_correlation > max(MIN_DELAY_CORRELATION, correlation + MIN_MIRRORING_IMPROVEMENT):
            if is_binaural and self.positions[0, 1] < self.positions[1, 1]:
                log.warning(
                    "%s: the first ear is positioned on the right, but its arrival times are those of the left ear. "
                    "Mirroring the positions",
                    self.name,
                )
                return replace(self, positions=self.positions * [1, -1, 1])
            log.warning("%s: the arrival times show that the azimuths are clockwise. Mirroring them", self.name)
            return replace(self, azimuth=-self.azimuth)
        if correlation < -MIN_DELAY_CORRELATION:
            raise UserError(
                f"{self.name}: the direct path reaches the microphones furthest from a source first. "
                "Check the channel order, and that azimuths point from the array to the source."
            )
        if correlation < MIN_DELAY_CORRELATION:
            log.warning(
                "%s: the arrival times match the positions and azimuths poorly (correlation %.2f)",
                self.name,
                correlation,
            )
        return self
