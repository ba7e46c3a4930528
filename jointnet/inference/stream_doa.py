"""The DOA of a stream that was separated without the geometry, and a check of the geometry against the signals."""

import math
from itertools import combinations

import torch
import torch.nn.functional as F
from torch import Tensor

from jointnet.localize.bin_features import compute_frame_coherence, subsample_band
from jointnet.spatial import Array, Directions, Grid, Mixture, Stft
from jointnet.spatial.covariance import SteeredPower, compute_scm
from jointnet.spatial.numerics import make_safe_denominator, normalize_complex, power
from jointnet.spatial.whitening import Whitened

SHORT_STFT = Stft(size=512, hop=256)
"""Short frames resolve onsets, in which the direct path precedes the reflections."""
BINS = subsample_band(SHORT_STFT, (300.0, 7000.0), 108)
POINT_COUNT = 180
ELEVATIONS = [math.radians(degrees) for degrees in (-20, 0, 20, 40, 60)]
PEAK_SHARPNESS = 300.0
PEAK_REACH = math.radians(5)
EMPTY_BAND_FLOOR = 1e-4
"""Relative to the mean power. It keeps out the empty band of audio that was recorded at a lower rate."""
RATIO_EXPONENT = 2
MAX_CHECKED_STREAMS = 8
MIN_CHECKED_BINS = 1000
"""With fewer bins that the streams dominate, some wrong channel order fits better by chance."""
CONTRADICTION_RATIO = 1.15
"""A geometry is wrong if swapping two channels, or inverting one, raises the steered power by this factor."""


class StreamLocalizer:
    """Steered response power over the onsets that a stream dominates."""

    def __init__(self, array: Array) -> None:
        self.array = array
        self.grid = Grid.circle(POINT_COUNT, device=array.positions.device)
        self._azimuths = self.grid.azimuth.repeat(len(ELEVATIONS))[None]
        self._elevations = self.grid.azimuth.new_tensor(ELEVATIONS).repeat_interleave(POINT_COUNT)[None]
        self._steered_power: tuple[list[bool], SteeredPower] | None = None
        self._phase_scms: list[Tensor] = []
        self._checked_bin_count = 0

    def estimate_azimuths(self, waveform: Tensor, channel_mask: Tensor, streams: Tensor) -> Tensor:
        """Return (talker,) in radians, for `streams` (talker, sample) at their level in `waveform` (1, mic, sample)."""
        mixture = Mixture(waveform, self.array.with_channel_mask(channel_mask[None]), stft=SHORT_STFT)
        whitened = mixture.whitened
        unit = whitened.unit[:, :, BINS]
        stream_power = power(SHORT_STFT.analyze(streams))[None, :, BINS]
        reference_power = power(mixture.reference.spectrum[:, :, BINS])
        floor = EMPTY_BAND_FLOOR * reference_power.mean()
        ratio = (stream_power / make_safe_denominator(reference_power + floor)).clamp(max=1)
        energy = whitened.energy[:, None, BINS]
        onset = (1 - 2 * F.pad(energy, (1, 0))[..., :-1] / make_safe_denominator(energy)).clamp(min=0.02)
        coherence = F.pad(compute_frame_coherence(unit), (0, 1))[:, None]
        is_audible = energy / make_safe_denominator(energy + 0.05 * energy.mean(-1, keepdim=True))
        weights = ratio**RATIO_EXPONENT * is_audible * onset.square() * (0.1 + coherence)
        if len(self._phase_scms) < MAX_CHECKED_STREAMS:
            self._checked_bin_count += int((ratio * is_audible > 0.5).sum())
            self._phase_scms += compute_scm(normalize_complex(mixture.spectrum[:, :, BINS]), weights)[0]
        scores = self._get_steered_power(whitened)(compute_scm(unit, weights))
        scores, tilts = scores.view(1, len(streams), len(ELEVATIONS), POINT_COUNT).max(2)
        logits = PEAK_SHARPNESS * scores / make_safe_denominator(scores.amax(-1, keepdim=True))
        logits = logits.masked_fill(~self.array.is_on_reported_side(self.grid.azimuth)[:, None], -math.inf)
        azimuth = Directions.from_logits(self.grid, logits, logits[..., 0], PEAK_REACH).azimuth
        elevation = self._elevations[0, POINT_COUNT * tilts.gather(-1, logits.argmax(-1, keepdim=True))[..., 0]]
        return self.array.project_to_cone_angle(azimuth, elevation)[0][0]

    def _get_steered_power(self, whitened: Whitened) -> SteeredPower:
        channel_mask = whitened.array.channel_mask.tolist()
        if self._steered_power is None or self._steered_power[0] != channel_mask:
            steering = whitened.steering(self._azimuths, self._elevations, BINS)
            self._steered_power = channel_mask, SteeredPower(steering)
        return self._steered_power[1]

    def is_geometry_contradicted(self) -> bool:
        """Return whether the first streams fit the geometry much better with two channels swapped or one inverted."""
        if self._checked_bin_count < MIN_CHECKED_BINS:
            return False
        scms = torch.stack(self._phase_scms)
        identity = torch.eye(scms.shape[-1], dtype=scms.dtype, device=scms.device)
        scms = scms * (1 - identity)
        inversions = [identity - 2 * row.outer(row) for row in identity]
        swaps = [identity - (first - second).outer(first - second) for first, second in combinations(identity, 2)]
        frequencies = SHORT_STFT.frequencies(scms.device)[BINS]
        steered_power = SteeredPower(self.array.steering(frequencies, self._azimuths, self._elevations))
        fit, *other_fits = (
            float(steered_power((change @ scms @ change)[None]).amax(-1).sum())
            for change in (identity, *inversions, *swaps)
        )
        return max(other_fits) > CONTRADICTION_RATIO * fit
