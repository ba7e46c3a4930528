"""Directions of arrival (DOAs): a posterior over a grid, per talker slot and time block."""

import math
from dataclasses import dataclass, fields, replace
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from jointnet.spatial.angles import wrap_angle
from jointnet.spatial.array import Array

MIN_BEAMWIDTH = math.radians(10)
MAX_BEAMWIDTH = math.radians(60)
ACTIVE_LOGIT = 30.0
"""The activity logit of a talker who is known to be active."""


@dataclass(frozen=True, eq=False)
class Grid:
    """Candidate source positions; every field is (point,). Without `distance` they are in the far field."""

    azimuth: Tensor
    elevation: Tensor
    distance: Tensor | None = None

    @classmethod
    def circle(cls, point_count: int, elevation: float = 0.0, device: torch.device | None = None) -> "Grid":
        """Make a grid of uniformly spaced azimuths from 0, at one elevation."""
        azimuth = torch.arange(point_count, device=device) * (math.tau / point_count)
        return cls(azimuth, torch.full_like(azimuth, elevation))

    def compute_gaussian_logits(self, azimuth: Tensor, std: float) -> Tensor:
        """Compute the logits (..., point) of a wrapped Gaussian centred on every `azimuth` (...)."""
        return -0.5 * (wrap_angle(self.azimuth - azimuth[..., None]) / std).square()


class SectorEstimates(NamedTuple):
    """The activity logit and the DOA of every grid sector, before slot assignment. Both are (batch, block, point)."""

    logits: Tensor
    azimuth: Tensor


class Anchors(NamedTuple):
    """The logits of `spatial_vad` before its anchors are merged into slots, which the loss `vad` supervises."""

    speech_logit: Tensor
    """(batch, block): whether anyone speaks."""
    anchor_logit: Tensor
    """(batch, block): whether one talker dominates."""
    blocks: Tensor
    """(batch, anchor): the index of every anchor's block."""
    curves: Tensor
    """(round, batch, anchor, block, 2): the activity and the dominance of every anchor's talker."""
    presence_logit: Tensor
    """(batch, slot)."""


@dataclass(frozen=True, eq=False)
class Directions:
    """Tensors are (batch, talker, block) unless stated otherwise. Static talkers have one block per utterance."""

    grid: Grid
    log_posterior: Tensor
    """(batch, talker, block, point)."""
    azimuth: Tensor
    elevation: Tensor
    activity_logit: Tensor
    beamwidth: Tensor
    """The full width of the angular region to extract, in radians."""
    distance: Tensor | None = None
    block_frames: int | None = None
    """STFT frames per block, or None if there is one block."""
    masks: Tensor | None = None
    """(batch, talker, freq, frame), from a localizer whose network also separates."""
    detection_logit: Tensor | None = None
    """(batch, talker): the localizer's `max_activity_logit`, kept so that a later pass can reject false sources."""
    sectors: SectorEstimates | None = None
    dominance_logit: Tensor | None = None
    """The log odds that the talker holds the majority of a block."""
    anchors: Anchors | None = None
    has_doa: bool = True
    """False if only the activity is known. The angles are then 0."""
    is_oracle: bool = False
    """Whether the directions were supplied by the caller, and not estimated by a localizer."""

    @classmethod
    def from_logits(
        cls, grid: Grid, logits: Tensor, activity_logit: Tensor, reach: float | None, block_frames: int | None = None
    ) -> "Directions":
        """Estimate the angles differentiably, as the posterior mean within `reach` radians of the posterior's peak.

        Averaging offsets from the peak is continuous at 0°, is defined for a uniform posterior, and does not fall
        between two modes. If `reach` is None, the estimate is the circular mean of the whole posterior, which varies
        smoothly even without a clear peak. The beamwidth is three standard deviations of the posterior, clamped.
        """
        logits = logits.float()
        peak = grid.azimuth[logits.argmax(-1)]
        offsets = wrap_angle(grid.azimuth - peak[..., None])
        posterior = logits.masked_fill(offsets.abs() > (reach or math.pi) + 1e-4, -math.inf).softmax(-1)
        if reach is None:  # A small bias towards the peak defines the mean of a uniform posterior.
            mean_offset = torch.atan2((posterior * offsets.sin()).sum(-1), (posterior * offsets.cos()).sum(-1) + 1e-3)
        else:
            mean_offset = (posterior * offsets).sum(-1)
        std = (posterior * (offsets - mean_offset[..., None]).square()).sum(-1).detach().sqrt()
        return cls(
            grid,
            logits.log_softmax(-1),
            torch.remainder(peak + mean_offset, math.tau),
            (posterior * grid.elevation).sum(-1),
            activity_logit.float(),
            (3 * std).clamp(MIN_BEAMWIDTH, MAX_BEAMWIDTH),
            None if grid.distance is None else (posterior * grid.distance).sum(-1),
            block_frames,
        )

    @classmethod
    def at(
        cls,
        azimuth: Tensor,
        elevation: Tensor | None = None,
        beamwidth: Tensor | float = MIN_BEAMWIDTH,
        block_frames: int | None = None,
    ) -> "Directions":
        """Make oracle directions of active talkers at the angles (batch, talker), differentiable in the angles.

        With `block_frames`, `azimuth` is (batch, talker, block).
        """
        azimuth = azimuth[..., None] if block_frames is None else azimuth
        grid = Grid.circle(360, device=azimuth.device)
        return cls(
            grid,
            grid.compute_gaussian_logits(azimuth, math.radians(1)).log_softmax(-1),
            azimuth,
            torch.zeros_like(azimuth) if elevation is None else elevation[..., None].expand_as(azimuth),
            torch.full_like(azimuth, ACTIVE_LOGIT),
            torch.zeros_like(azimuth) + (beamwidth[..., None] if isinstance(beamwidth, Tensor) else beamwidth),
            block_frames=block_frames,
            is_oracle=True,
        )

    @classmethod
    def without_doa(cls, activity_logit: Tensor, block_frames: int) -> "Directions":
        """Talkers of whom only the activity (batch, talker, block) is known."""
        zeros = torch.zeros_like(activity_logit)
        grid = Grid.circle(1, device=zeros.device)
        beamwidth = zeros + math.tau
        return cls(grid, zeros[..., None], zeros, zeros, activity_logit, beamwidth, None, block_frames, has_doa=False)

    @property
    def dominance(self) -> Tensor:
        """The probability of dominating a block. Unless it was estimated, active talkers share a block equally."""
        if self.dominance_logit is not None:
            return self.dominance_logit.sigmoid()
        return self.activity / self.activity.sum(1, keepdim=True).clamp(min=1)

    @property
    def activity(self) -> Tensor:
        """The probability that a slot's talker is active."""
        return self.activity_logit.sigmoid()

    @property
    def max_activity_logit(self) -> Tensor:
        """(batch, talker): the maximum activity logit over the blocks."""
        return self.activity_logit.amax(-1)

    @property
    def peak_azimuth(self) -> Tensor:
        """(batch, talker): the azimuth in the block of maximum activity."""
        return self.azimuth.gather(-1, self.activity_logit.argmax(-1, keepdim=True))[..., 0]

    def select(self, slots: Tensor) -> "Directions":
        """Gather the slots with the indices `slots` (batch, talker)."""
        batch_indices = torch.arange(len(slots), device=slots.device)[:, None]
        values = {field.name: getattr(self, field.name) for field in fields(self)}
        selected: dict[str, Any] = {
            name: value[batch_indices, slots] for name, value in values.items() if isinstance(value, Tensor)
        }
        return replace(self, **selected)

    def with_presence(self, is_present: Tensor) -> "Directions":
        """Force slots to be present or absent by the boolean `is_present` (batch, talker).

        With several blocks, a present talker's logits are only shifted so that their maximum is positive, which
        preserves the pauses.
        """
        if self.block_frames is None:
            present_logit = torch.full_like(self.activity_logit, ACTIVE_LOGIT)
        else:
            present_logit = self.activity_logit + F.relu(0.1 - self.max_activity_logit[..., None])
        return replace(self, activity_logit=torch.where(is_present[..., None], present_logit, -ACTIVE_LOGIT))

    def with_activity(self, is_active: Tensor) -> "Directions":
        """Replace the activity with the boolean diarization `is_active` (batch, talker, block)."""
        return replace(self, activity_logit=torch.where(is_active, ACTIVE_LOGIT, -ACTIVE_LOGIT))

    def clamp_to_prior(self, array: Array) -> "Directions":
        """Move the azimuths into the array's sectors, which an estimate between two grid points may have left."""
        return self if array.prior is None else replace(self, azimuth=array.clamp_to_prior(self.azimuth))

    def steering(self, array: Array, frequencies: Tensor) -> Tensor:
        """Compute steering vectors (batch, talker, block, freq, mic), relative to the reference microphone."""
        steering = array.steering(frequencies, self.azimuth, self.elevation, self.distance)
        reference = (steering * array.reference[:, None, None, None]).sum(-1, keepdim=True)
        return steering / torch.where(reference == 0, 1, reference)

    def expand_to_frames(self, values: Tensor, frame_count: int) -> Tensor:
        """Expand `values` (..., block) to (..., frame), or leave them as (..., 1) if there is one block."""
        if self.block_frames is None:
            return values
        repeated = values.repeat_interleave(self.block_frames, -1)
        return F.pad(repeated, (0, frame_count - repeated.shape[-1]))
