"""Recursive statistics for causal stages."""

import torch
import torch.nn.functional as F
from torch import Tensor

from jointnet.spatial.control import scan
from jointnet.spatial.numerics import make_safe_denominator

MEMORY_FRAMES = 200
"""The time constant of the running mean."""
MAX_SLICE_FRAMES = 2**14
"""Over a longer slice, the exponentially growing weights could overflow."""


def compute_running_mean(energy: Tensor, state: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """Compute the exponential moving average of `energy` (..., frame), and the state for the next call.

    Frames of digital silence neither contribute to the average nor decay it.
    """

    def average_slice(previous_sums: Tensor, values: Tensor) -> tuple[Tensor, list[Tensor]]:
        is_nonzero = values > 0
        weights = (is_nonzero.cumsum(-1).double() / MEMORY_FRAMES).exp()
        sums = ((torch.stack([values, is_nonzero]) * weights).cumsum(-1) + previous_sums) / weights
        return sums[..., -1:], [sums[0] / make_safe_denominator(sums[1])]

    frame_count = energy.shape[-1]
    slice_frames = min(frame_count, MAX_SLICE_FRAMES)
    slices = F.pad(energy.double(), (0, -frame_count % slice_frames)).unflatten(-1, (-1, slice_frames)).movedim(-2, 0)
    if state is None:
        state = slices.new_zeros(2, *energy.shape[:-1], 1)
    state, (means,) = scan(average_slice, state, slices)
    return means.movedim(0, -2).flatten(-2)[..., :frame_count].to(energy.dtype), state


def compute_recursive_sum(increments: Tensor, forgetting_factors: Tensor, state: Tensor | None = None) -> Tensor:
    """Compute sₖ = forgetting_factorsₖ · sₖ₋₁ + incrementsₖ along the first axis, with s₋₁ = `state` or 0."""

    def update_sum(previous_sum: Tensor, increment: Tensor, forgetting_factor: Tensor) -> tuple[Tensor, list[Tensor]]:
        total = increment + forgetting_factor * previous_sum
        return total, [total]

    if state is None:
        state = increments.new_zeros(increments.shape[1:])
    return scan(update_sum, state, increments, forgetting_factors)[1][0]
