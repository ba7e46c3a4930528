"""A histogram of per-bin DOA estimates, after DUET (Yılmaz and Rickard, 2004)."""

import math

import torch
from pydantic import NonNegativeFloat, PositiveFloat, PositiveInt
from torch import Tensor

from jointnet.layers import register
from jointnet.localize.grid_search import DEFAULT_LOW_HZ, GridSearch, SearchSpace
from jointnet.spatial import Grid, Mixture
from jointnet.spatial.covariance import SteeredPower
from jointnet.spatial.numerics import (
    compute_mean_energy,
    full_precision,
    make_safe_denominator,
    normalize_complex,
    power,
)

CANDIDATE_COUNT = 72
SLICE_FRAME_COUNT = 32


def _build_candidate_power(space: SearchSpace) -> SteeredPower:
    """Return the per-frequency steered power on the whole circle, so that an excluded source keeps its bins."""
    grid = Grid.circle(CANDIDATE_COUNT, device=space.frequencies.device)
    steering = space.array.steering(space.frequencies, grid.azimuth[None], grid.elevation[None])
    return SteeredPower(normalize_complex(steering, -1), len(space.frequencies))


def _estimate_bin_doas(steered_power: SteeredPower, unit_spectrum: Tensor) -> Tensor:
    """Map unit-norm bins (batch, frame, freq, mic) to (batch, frame, freq, 2): the best azimuth, by parabolic
    interpolation, and its mismatch (1 − similarity) relative to the mean mismatch of all azimuths."""
    similarity = steered_power(unit_spectrum[..., None] * unit_spectrum[..., None, :].conj())
    peak, peak_index = similarity.max(-1, keepdim=True)
    lower, upper = (similarity.gather(-1, (peak_index + side) % CANDIDATE_COUNT) for side in (-1, 1))
    offset = (upper - lower) / make_safe_denominator(4 * peak - 2 * lower - 2 * upper)
    mismatch = (1 - peak - offset * (upper - lower) / 4).relu()
    mean_mismatch = (1 - similarity.mean(-1, keepdim=True)).clamp(min=1e-6)
    return torch.cat([(peak_index + offset) * (math.tau / CANDIDATE_COUNT), mismatch / mean_mismatch], -1)


@register("localizer", "duet")
class Duet(GridSearch):
    """Assumes one source per bin. Each bin votes for the azimuth that best matches its phase and level differences.

    A vote's weight is the bin's magnitude to the power `exponent`, times exp(−`strictness` · mismatch). The histogram
    is smoothed by a Gaussian of `smoothing` degrees. It is not differentiable.
    """

    def __init__(
        self,
        talkers: PositiveInt = 3,
        points: PositiveInt = 360,
        low: float = DEFAULT_LOW_HZ,
        high: float = 4000.0,
        threshold: float = 0.3,
        exponent: NonNegativeFloat = 0.5,
        strictness: NonNegativeFloat = 10.0,
        smoothing: PositiveFloat = 4.0,
    ) -> None:
        super().__init__(talkers, points, low, high, threshold)
        self.exponent = exponent
        self.strictness = strictness
        self.smoothing_rad = math.radians(smoothing)

    @torch.no_grad()
    @full_precision
    def scores(self, mixture: Mixture) -> Tensor:
        """Return the smoothed histogram of the votes."""
        space = self.get_search_space(mixture)
        spectrum = mixture.spectrum[:, :, space.band]
        energy = power(spectrum).sum(1)
        unit_spectrum = (spectrum * make_safe_denominator(energy).rsqrt()[:, None]).permute(0, 3, 2, 1).contiguous()
        steered_power = space.get_table(_build_candidate_power)
        votes = [_estimate_bin_doas(steered_power, frames) for frames in unit_spectrum.split(SLICE_FRAME_COUNT, 1)]
        azimuth, mismatch = torch.cat(votes, 1).flatten(1, 2).unbind(-1)
        level = (energy / make_safe_denominator(compute_mean_energy(energy, mixture.frames))).mT.flatten(1)
        weights = (level > 0) * level ** (self.exponent / 2) * (-self.strictness * mismatch).exp()
        fractional_index = mixture.array.resolve_front_back(azimuth) * (self.point_count / math.tau)
        histogram = weights.new_zeros(len(weights), self.point_count)
        for index in (fractional_index.floor(), fractional_index.floor() + 1):
            histogram.scatter_add_(1, index.long() % self.point_count, weights * (1 - (fractional_index - index).abs()))
        return histogram @ space.grid.compute_gaussian_logits(space.azimuth, self.smoothing_rad).exp().mT
