"""DOA labels as distributions over a localizer's grid."""

import math

import torch
from torch import Tensor

from jointnet.data import Labels
from jointnet.spatial import Array, Directions, Grid, Mixture
from jointnet.spatial.numerics import broadcast_per_example

TARGET_STD_RAD = math.radians(2.5)


def make_gaussian_targets(grid: Grid, azimuth: Tensor, array: Array) -> Tensor:
    """(batch, ..., point): a narrow Gaussian on `grid` around each azimuth (batch, ...).

    A linear array's localizer reports one side only, so the Gaussian lies on that side, whichever the talker is on.
    """
    std = max(TARGET_STD_RAD, math.pi / len(grid.azimuth))
    distances = array.compute_angular_distance(grid.azimuth.view(*[1] * azimuth.ndim, -1), azimuth[..., None])
    logits = -0.5 * (distances / std).square()
    return torch.where(broadcast_per_example(array.is_reportable(grid.azimuth), logits), logits, -math.inf).softmax(-1)


class DoaTargets:
    """The targets of one batch, computed once per grid and shared by the slot assignment and the `doa` term."""

    def __init__(self, labels: Labels, mixture: Mixture) -> None:
        self._labels = labels
        self._mixture = mixture
        self._cache: dict[tuple[Grid, int | None], tuple[Tensor, Tensor, Tensor | None]] = {}

    def _build_targets(self, grid: Grid, block_frames: int | None) -> tuple[Tensor, Tensor, Tensor | None]:
        """The distributions p and p log p (batch, talker, block, point), and weights over the blocks if not static."""
        azimuth = self._labels.azimuth[..., None]
        block_weights = None
        if block_frames is not None:
            reference = self._labels.make_oracle_directions(self._mixture, block_frames)
            azimuth = reference.azimuth
            block_weights = reference.activity_logit.softmax(-1)
        targets = make_gaussian_targets(grid, azimuth, self._mixture.array)
        return targets, torch.xlogy(targets, targets), block_weights

    def compute_divergence(self, directions: Directions) -> Tensor:
        """(batch, talker, slot): the KL divergence of each slot's posterior from each talker's target, in nats.

        For a time-varying posterior it is the mean over the blocks in which that talker is active.
        """
        key = directions.grid, directions.block_frames
        if key not in self._cache:
            self._cache[key] = self._build_targets(*key)
        targets, p_log_p, block_weights = self._cache[key]
        divergence = (p_log_p[:, :, None] - targets[:, :, None] * directions.log_posterior[:, None]).sum(-1)
        return divergence.squeeze(-1) if block_weights is None else (divergence * block_weights[:, :, None]).sum(-1)
