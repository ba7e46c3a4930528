"""Association of each block's DOA peaks with talker slots, so that a slot follows its talker through pauses."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from jointnet.spatial.angles import wrap_angle
from jointnet.spatial.control import shortcut

TRACK_BIRTH_LOGIT = 0.1
"""The activity logit above which a peak starts a track."""
TRACK_CONTINUE_LOGIT = -1.5
"""The activity logit above which a peak continues a track."""
ASSOCIATION_GATE_RAD = math.radians(18)
MAX_ASSOCIATION_GATE_RAD = math.radians(45)
VELOCITY_SMOOTHING = 0.85
COST_PER_LOGIT_RAD = math.radians(8)
"""The angular distance that one logit of peak activity offsets in the association cost."""


class Peaks(NamedTuple):
    """Fields are (batch, peak), in descending order of `logit`. A logit of -inf marks an absent peak."""

    logit: Tensor
    azimuth: Tensor


class Tracks(NamedTuple):
    """Fields are (batch, slot)."""

    azimuth: Tensor
    velocity: Tensor
    """The smoothed angular velocity, in radians per block."""
    silent_block_count: Tensor
    """The number of blocks since the track was last active; infinite for a slot that was never used."""

    @classmethod
    def make_empty(cls, batch_size: int, slot_count: int) -> "Tracks":
        zeros = torch.zeros(batch_size, slot_count, dtype=torch.float64)
        return cls(zeros, zeros, zeros + math.inf)


def _match_greedily(costs: Tensor, max_match_count: int) -> Tensor:
    """Return the mask (batch, slot, peak) of the pairs that greedy matching selects. No infinite cost is selected."""
    pair_indices = torch.arange(costs.shape[1] * costs.shape[2]).view(1, *costs.shape[1:])
    matches = torch.zeros_like(costs, dtype=torch.bool)
    for _ in range(max_match_count):
        best_pair = (pair_indices == costs.flatten(1).argmin(1)[:, None, None]) & (costs < math.inf)
        matches = matches | best_pair
        costs = costs.masked_fill(best_pair.any(1, True) | best_pair.any(2, True), math.inf)
        if shortcut(costs.min() == math.inf):
            break
    return matches


def _assign_free_slots(silent_block_count: Tensor, is_free_slot: Tensor, is_unmatched_peak: Tensor) -> Tensor:
    """Return the mask (batch, slot, peak) that pairs unmatched peaks, in order, with the longest-silent free slots."""
    slot_order = torch.where(is_free_slot, silent_block_count, -1).argsort(dim=1, descending=True, stable=True)
    has_equal_rank = slot_order.argsort(1)[:, :, None] + 1 == is_unmatched_peak.cumsum(1)[:, None]
    return has_equal_rank & is_free_slot[:, :, None] & is_unmatched_peak[:, None]


def update_tracks(tracks: Tracks, peaks: Peaks) -> tuple[Tracks, Tensor]:
    """Return the tracks after one block, and each slot's peak index (batch, slot); -1 keeps the slot's last DOA.

    The association gate grows with the distance that a moving talker may have covered during a pause. A new talker
    gets the slot that has been silent longest. A slot that was never used is steered at the best unmatched peak, so
    that it already has the right DOA if that peak starts a track.
    """
    silent_block_count = tracks.silent_block_count + 1
    is_unused = tracks.silent_block_count == math.inf
    logit = peaks.logit[:, None]
    offset = wrap_angle(peaks.azimuth[:, None] - tracks.azimuth[:, :, None])
    gate = (ASSOCIATION_GATE_RAD + 2 * tracks.velocity.abs() * silent_block_count).clamp(max=MAX_ASSOCIATION_GATE_RAD)
    is_candidate = (offset.abs() <= torch.where(is_unused, -1, gate)[:, :, None]) & (logit > TRACK_CONTINUE_LOGIT)
    costs = torch.where(is_candidate, offset.abs() - COST_PER_LOGIT_RAD * logit, math.inf)
    continuations = _match_greedily(costs, silent_block_count.shape[1])
    is_continued = continuations.any(2)

    is_unmatched_peak = ~continuations.any(1) & (peaks.logit > -math.inf)
    proposals = _assign_free_slots(silent_block_count, ~is_continued, is_unmatched_peak)
    births = proposals & (logit > TRACK_BIRTH_LOGIT)
    has_peak, peak_index = (continuations | births | (proposals & is_unused[:, :, None])).max(2)
    is_active = is_continued | births.any(2)

    displacement = (offset * continuations).sum(2)
    velocity = VELOCITY_SMOOTHING * tracks.velocity + (1 - VELOCITY_SMOOTHING) * displacement / silent_block_count
    next_tracks = Tracks(
        torch.where(is_active, peaks.azimuth.gather(1, peak_index), tracks.azimuth),
        torch.where(is_continued, velocity, tracks.velocity * ~is_active),
        torch.where(is_active, 0, silent_block_count),
    )
    return next_tracks, torch.where(has_peak, peak_index, -1)
