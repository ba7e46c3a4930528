"""A batch of examples and its labels: the input of the model and the losses."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from jointnet.io.audio import SAMPLE_RATE
from jointnet.simulate.moving_sources import PATH_STEP_SAMPLES
from jointnet.spatial import Array, Directions, Signal
from jointnet.spatial.directions import MIN_BEAMWIDTH
from jointnet.spatial.numerics import ceil_divide, make_length_mask

VAD_RANGE_DB = 25.0
"""A block is active if its energy is within this of the talker's loudest block."""
VAD_HANGOVER_SECONDS = 0.25


@dataclass(frozen=True, eq=False)
class Labels:
    """Tensors are (batch, talker, ...), zero-padded along the talker axis to a size of at least 1.

    An example has each type of label for all of its talkers or for none.
    """

    counts: Tensor
    """(batch,): the talker counts, on the host."""
    azimuth: Tensor
    elevation: Tensor
    has_azimuth: Tensor
    """(batch,), on the host."""
    targets: Tensor | None
    """(batch, talker, sample): the direct path plus 50 ms at the reference microphone."""
    has_targets: Tensor
    """(batch,), on the host."""
    texts: list[list[str] | None]
    beamwidth: Tensor | float = MIN_BEAMWIDTH
    """Larger only where the labels describe regions."""
    trajectories: Tensor | None = None
    """(batch, talker, step): the azimuth at every `PATH_STEP_SAMPLES` samples, if any talker moves."""

    def to(self, device: torch.device) -> "Labels":
        return self._map_talker_tensors(lambda tensor: tensor.to(device, non_blocking=True))

    def pin_memory(self) -> "Labels":
        return self._map_talker_tensors(Tensor.pin_memory)

    def _map_talker_tensors(self, transform: Callable[[Tensor], Tensor]) -> "Labels":
        tensors = {
            "azimuth": self.azimuth,
            "elevation": self.elevation,
            "targets": self.targets,
            "trajectories": self.trajectories,
        }
        updates: dict[str, Any] = {name: transform(tensor) for name, tensor in tensors.items() if tensor is not None}
        return replace(self, **updates)

    @property
    def present(self) -> Tensor:
        """(batch, talker): false in the padding."""
        return make_length_mask(self.counts, self.azimuth.shape[1], self.azimuth.device)

    def make_talker_mask(self, example_mask: Tensor) -> Tensor:
        """As `present`, but false for the examples outside `example_mask` (batch,), which is on the host."""
        return make_length_mask(self.counts * example_mask, self.azimuth.shape[1], self.azimuth.device)

    def make_oracle_directions(self, signal: Signal | None = None, block_frames: int | None = None) -> Directions:
        """The oracle DOAs: static, or with voice activity for every block of `block_frames` frames of `signal`."""
        if signal is None or block_frames is None:
            return Directions.at(self.azimuth, self.elevation, self.beamwidth).with_presence(self.present)
        block_count = ceil_divide(signal.frame_mask.shape[1], block_frames)
        block_samples = block_frames * signal.stft.hop
        azimuth = self.azimuth[..., None].expand(-1, -1, block_count)
        if self.trajectories is not None:
            centres = (torch.arange(block_count, device=azimuth.device) + 0.5) * block_samples - signal.stft.hop / 2
            azimuth = self.trajectories[
                ..., (centres / PATH_STEP_SAMPLES).round().long().clamp(max=self.trajectories.shape[-1] - 1)
            ]
        is_active = self._compute_vad(block_count, block_samples) & signal.frame_mask[:, None, ::block_frames]
        return Directions.at(azimuth, self.elevation, self.beamwidth, block_frames).with_activity(is_active)

    def _compute_vad(self, block_count: int, block_samples: int) -> Tensor:
        """(batch, talker, block): an energy VAD on the targets. A talker without a target is always active."""
        is_always_active = self.make_talker_mask(~self.has_targets)[..., None].expand(-1, -1, block_count)
        if self.targets is None:
            return is_always_active
        padded = F.pad(self.targets, (0, block_count * block_samples - self.targets.shape[-1]))
        energy = padded.square().unflatten(-1, (block_count, -1)).sum(-1)
        hangover_blocks = round(VAD_HANGOVER_SECONDS * SAMPLE_RATE / block_samples)
        recent_energy = F.max_pool1d(F.pad(energy, (hangover_blocks, 0)), hangover_blocks + 1, 1)
        return is_always_active | (recent_energy > energy.amax(-1, keepdim=True) * 10 ** (-VAD_RANGE_DB / 10))


@dataclass(frozen=True, eq=False)
class Batch:
    names: list[str]
    waveform: Tensor
    """(batch, mic, sample)."""
    lengths: Tensor
    """(batch,): in samples, on the host."""
    array: Array
    labels: Labels

    def to(self, device: torch.device) -> "Batch":
        waveform = self.waveform.to(device, non_blocking=True)
        return Batch(self.names, waveform, self.lengths, self.array.to(device), self.labels.to(device))

    def pin_memory(self) -> "Batch":
        """Page-lock the tensors that `to` copies. A `DataLoader` with `pin_memory=True` calls this."""
        array = replace(
            self.array,
            positions=self.array.positions.pin_memory(),
            channel_mask=self.array.channel_mask.pin_memory(),
            prior=None if self.array.prior is None else self.array.prior.pin_memory(),
        )
        return Batch(self.names, self.waveform.pin_memory(), self.lengths, array, self.labels.pin_memory())


def stack_padded(tensors: Sequence[Tensor], last_size: int | None = None) -> Tensor:
    """Stack tensors of one rank, zero-padded along every axis to a size of at least 1, or to `last_size`."""
    shape = [max(1, *sizes) for sizes in zip(*(tensor.shape for tensor in tensors), strict=True)]
    stacked = torch.zeros(len(tensors), *shape[:-1], last_size or shape[-1])
    for destination, tensor in zip(stacked, tensors, strict=True):
        destination[tuple(map(slice, tensor.shape))] = tensor
    return stacked
