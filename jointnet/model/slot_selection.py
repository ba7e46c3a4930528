"""Selecting which of a localizer's slots to extract: the active ones, or those in a user-specified region."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from jointnet.spatial import Array, Directions
from jointnet.spatial.directions import ACTIVE_LOGIT
from jointnet.utils.errors import UserError

SlotSelector = Callable[[Directions | None], Directions | None]
"""Returns the DOAs to extract, given the localizer's slots, or None if there is no localizer."""

DEFAULT_BEAMWIDTH = 30.0


def _select_top_slots(candidates: Directions, slot_count: int | None, is_count_given: bool) -> Directions:
    """Select the most active slots. Unless `is_count_given`, inactive ones are marked absent."""
    logits, slots = candidates.max_activity_logit.sort(dim=-1, descending=True, stable=True)
    logits = logits[:, :slot_count]
    selected = candidates.select(slots[:, :slot_count]).with_presence((logits > 0) | is_count_given)
    return replace(selected, detection_logit=None if is_count_given else logits.detach())


def select_active_slots(
    candidates: Directions | None, talker_count: int | None = None, max_count: int | None = None
) -> Directions | None:
    """Select exactly `talker_count` slots, or else the active ones up to `max_count`; padding slots are absent."""
    if candidates is None:
        return None
    active_count = int((candidates.max_activity_logit > 0).sum(-1).max())
    slot_count = talker_count or max(1, min(active_count, max_count or active_count))
    return _select_top_slots(candidates, slot_count, is_count_given=talker_count is not None)


def select_all_slots(candidates: Directions | None) -> Directions | None:
    """Like `select_active_slots`, but keep the inactive slots, so that the stream count is constant."""
    return None if candidates is None else _select_top_slots(candidates, None, is_count_given=False)


@dataclass(frozen=True)
class Region:
    """The azimuths within half of `width` of `azimuth`, in degrees."""

    azimuth: float
    width: float
    is_occupied: bool
    """Whether exactly one talker is extracted from it, whatever the localizer detects."""

    @classmethod
    def from_options(
        cls, direction: float | None, beamwidth: float | None, talker_count: int | None
    ) -> "Region | None":
        if direction is None:
            if beamwidth is not None:
                raise UserError(f"beamwidth={beamwidth:g} requires a direction. Give one too.")
            return None
        width = DEFAULT_BEAMWIDTH if beamwidth is None else beamwidth
        if not math.isfinite(direction):
            raise UserError(f"direction={direction} is not finite. Give an azimuth in degrees.")
        if not 0 < width <= 360:
            raise UserError(f"beamwidth={width:g} is out of range. Give degrees, over 0 and up to 360.")
        if talker_count not in (None, 1):
            raise UserError(
                f"talkers={talker_count}: with a direction, it can only be 1. Leave it out to keep all in the region."
            )
        return cls(direction % 360, width, talker_count == 1)

    def contains(self, directions: Directions, array: Array) -> Tensor:
        """Return (batch, slot): whether a slot is inside in any block."""
        center = torch.full_like(directions.azimuth, math.radians(self.azimuth))
        distance = array.compute_angular_distance(directions.azimuth, center)
        return (distance <= math.radians(self.width / 2) + 1e-6).any(-1)

    def select_slots(self, candidates: Directions | None, array: Array) -> Directions | None:
        """Select for a batch of one. Talkers outside are extracted too, so that they are suppressed as interferers."""
        if candidates is None:
            azimuth = torch.tensor([[math.radians(self.azimuth)]], device=array.channel_mask.device)
            return Directions.at(azimuth, beamwidth=math.radians(self.width))
        return select_active_slots(self._force_one_talker(candidates, array) if self.is_occupied else candidates)

    def _force_one_talker(self, candidates: Directions, array: Array) -> Directions:
        """Activate the strongest slot inside, or else move the weakest slot to the center and activate that."""
        is_inside = self.contains(candidates, array)[0]
        logits = candidates.max_activity_logit[0]
        azimuth = candidates.azimuth.clone()
        if is_inside.any():
            slot = logits.masked_fill(~is_inside, -math.inf).argmax()
        else:
            slot = logits.argmin()
            azimuth[0, slot] = array.resolve_front_back(azimuth.new_full((1,), math.radians(self.azimuth)))
        activity_logit = candidates.activity_logit.clone()
        activity_logit[0, slot] = 2 * ACTIVE_LOGIT  # Sorts before every other slot.
        return replace(candidates, azimuth=azimuth, activity_logit=activity_logit)

    def deactivate_outside(self, selected: Directions, array: Array) -> Directions:
        """Mark the talkers outside as absent, in the result of `select_slots`."""
        is_active = selected.max_activity_logit > 0
        is_kept = is_active.cumsum(-1) == 1 if self.is_occupied else self.contains(selected, array)
        return selected.with_presence(is_active & is_kept)
