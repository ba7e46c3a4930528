"""Operations across the talker axis of (batch, talker, freq, frame): interference sums and a softmax with noise."""

import torch.nn.functional as F
from torch import Tensor

from jointnet.spatial import Directions


def get_frame_activity(directions: Directions, frame_count: int) -> Tensor:
    """Return each talker's activity probability as (batch, talker, 1, frame or 1)."""
    return directions.expand_to_frames(directions.activity, frame_count)[:, :, None]


def compute_log_activity(directions: Directions, frame_count: int) -> Tensor:
    """Return each talker's log activity probability as (batch, talker, 1, frame or 1)."""
    return directions.expand_to_frames(F.logsigmoid(directions.activity_logit), frame_count)[:, :, None]


def sum_over_interferers(values: Tensor, activity: Tensor) -> Tensor:
    """For each talker of non-negative `values` (batch, talker, ...), sum the other talkers', weighted by `activity`."""
    weighted = values * activity
    return (weighted.sum(1, keepdim=True) - weighted).clamp(min=0)


def append_noise_class(logits: Tensor) -> Tensor:
    """Extend `logits` (batch, talker, freq, frame) by a last class for noise, whose logit is 0."""
    return F.pad(logits, (0, 0, 0, 0, 0, 1))


def compute_talker_posteriors(logits: Tensor) -> Tensor:
    """Return the talkers' part of a softmax over the talkers of (batch, talker, freq, frame) and a noise class."""
    return append_noise_class(logits).softmax(1)[:, :-1]


def compress_mask(mask: Tensor, floor: float) -> Tensor:
    """Map [0, 1] linearly to [`floor`, 1 − `floor`], where the logit is finite."""
    return mask * (1 - 2 * floor) + floor
