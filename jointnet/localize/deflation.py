"""Deflation: localize one source, attenuate the bins that it explains, and localize again."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from jointnet.spatial import Directions, Grid
from jointnet.spatial.covariance import apply_weights
from jointnet.spatial.numerics import power
from jointnet.spatial.whitening import Whitened

PEAK_RADIUS_RAD = math.radians(15)
"""The azimuth is the mean of the DOA posterior within this angle of its peak."""


class DoaEstimate(NamedTuple):
    """The source that one deflation step localized. Gradients pass through the two logit fields only."""

    logits: Tensor
    """(batch, point): the unnormalized log posterior over the grid."""
    activity_logit: Tensor
    """(batch, 1)."""
    azimuth: Tensor
    """(batch, 1), in radians."""
    elevation: Tensor
    """(batch, 1), in radians."""
    steering: Tensor
    """(batch, freq, mic): the whitened, unit-norm steering vector of that DOA."""


def decode_peak(grid: Grid, logits: Tensor, activity_logit: Tensor) -> Directions:
    """Return the DOA at the peak of `logits` (batch, point), detached. Its angles are (batch, 1)."""
    return Directions.from_logits(grid, logits.detach()[:, None], activity_logit, PEAK_RADIUS_RAD)


def make_doa_estimate(
    grid: Grid, logits: Tensor, activity_logit: Tensor, whitened: Whitened, bins: slice
) -> DoaEstimate:
    """Build the estimate at the peak of `logits` (batch, point), with its steering vector at the frequencies `bins`."""
    peak = decode_peak(grid, logits, activity_logit)
    steering = whitened.steering(peak.azimuth, peak.elevation, bins)[:, 0]
    return DoaEstimate(logits, activity_logit, peak.azimuth, peak.elevation, steering)


def stack_estimates(grid: Grid, estimates: list[DoaEstimate]) -> Directions:
    """Return static `Directions` with one talker slot per estimate."""
    logits = torch.stack([estimate.logits for estimate in estimates], 1)
    activity_logit = torch.stack([estimate.activity_logit for estimate in estimates], 1)
    return Directions.from_logits(grid, logits[:, :, None], activity_logit, PEAK_RADIUS_RAD)


def _compute_squared_residual(slot: int, similarity: Tensor) -> Tensor:
    return (1 - similarity).square()


def run_deflation(
    estimate_source: Callable[[int, Tensor, Tensor], DoaEstimate],
    source_count: int,
    grid: Grid,
    unit_spectrum: Tensor,
    bin_weights: Tensor,
    suppression_std: float,
    compute_gain: Callable[[int, Tensor], Tensor] = _compute_squared_residual,
) -> list[DoaEstimate]:
    """Localize `source_count` sources in sequence, with `estimate_source(slot, bin_weights, suppression_map)`.

    After each source, `bin_weights` (batch, k, freq, frame) is multiplied by `compute_gain(slot, similarity)`, where
    `similarity` (batch, 1, freq, frame) is |dᴴy|² for the source's steering vector d and the whitened bins y of
    `unit_spectrum` (batch, mic, freq, frame). `suppression_map` (batch, point) starts at 0 and gains a Gaussian of
    height 1 and standard deviation `suppression_std` radians at each source's azimuth.
    """
    suppression_map = torch.zeros_like(grid.azimuth).expand(len(unit_spectrum), -1)
    estimates = [estimate_source(0, bin_weights, suppression_map)]
    for slot in range(1, source_count):
        previous = estimates[-1]
        similarity = power(apply_weights(previous.steering[:, None, None], unit_spectrum))
        bin_weights = bin_weights * compute_gain(slot - 1, similarity)
        gaussian = grid.compute_gaussian_logits(previous.azimuth[:, 0], suppression_std).exp()
        suppression_map = torch.maximum(suppression_map, gaussian)
        estimates.append(estimate_source(slot, bin_weights, suppression_map))
    return estimates
