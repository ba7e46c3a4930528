"""SpecAugment masks (Park et al., 2019) and vocal-tract-length perturbation (Jaitly and Hinton, 2013)."""

import math
from typing import Annotated

import torch
from pydantic import Field, NonNegativeFloat, NonNegativeInt
from torch import Tensor

from jointnet.utils.validation import Settings

FRAMES_PER_SECOND = 100


def _sample_keep_mask(size: int, lengths: Tensor, span_counts: Tensor, max_span_count: int, max_width: int) -> Tensor:
    """Sample a mask (stream, size) that is false in `span_counts` random spans within the `lengths` of the streams."""
    shape = (len(lengths), max_span_count, 1)
    lengths = lengths[:, None, None]
    widths = torch.minimum(torch.randint(max_width + 1, shape), lengths // 5)
    starts = (torch.rand(shape) * (lengths - widths + 1)).long()
    is_active = torch.arange(shape[1])[:, None] < span_counts[:, None, None]
    indices = torch.arange(size)
    return ~(is_active & (indices >= starts) & (indices < starts + widths)).any(1)


class SpecAugment(Settings):
    """Widths are maxima, in features and frames. No mask covers more than a fifth of its axis."""

    frequency_masks: NonNegativeInt = 2
    frequency_width: NonNegativeInt = 8
    time_masks_per_second: NonNegativeFloat = 1.0
    time_width: NonNegativeInt = 8
    warp: Annotated[float, Field(ge=0, le=0.3)] = 0.0
    """The frequency axis of every stream is scaled by a random factor in [1 - warp, 1 + warp]."""

    def sample_warps(self, stream_count: int) -> Tensor | None:
        return 1 + self.warp * (2 * torch.rand(stream_count) - 1) if self.warp else None

    def __call__(self, features: Tensor, lengths: Tensor) -> Tensor:
        """Zero random time and frequency spans of mean-normalized `features` (stream, frame, feature)."""
        stream_count, frame_count, feature_count = features.shape
        time_mask_counts = (lengths * self.time_masks_per_second / FRAMES_PER_SECOND + torch.rand(stream_count)).long()
        max_time_mask_count = math.ceil(frame_count * self.time_masks_per_second / FRAMES_PER_SECOND)
        time_mask = _sample_keep_mask(frame_count, lengths, time_mask_counts, max_time_mask_count, self.time_width)
        frequency_mask = _sample_keep_mask(
            feature_count,
            torch.full_like(lengths, feature_count),
            torch.full_like(lengths, self.frequency_masks),
            self.frequency_masks,
            self.frequency_width,
        )
        return features * (time_mask[:, :, None] & frequency_mask[:, None]).to(features.device, non_blocking=True)
