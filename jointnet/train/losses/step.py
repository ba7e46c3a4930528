"""The input and the output of a loss term."""

from dataclasses import dataclass

import torch
from torch import Tensor

from jointnet.data import Labels
from jointnet.model import Output
from jointnet.spatial.control import shortcut
from jointnet.train.losses.activity_targets import ActivityTargets
from jointnet.train.losses.doa_targets import DoaTargets
from jointnet.utils.caching import lazy_property

Term = tuple[Tensor, Tensor] | None
"""Each example's summed loss and label count, both (batch,), or None if the term does not apply."""


@dataclass(frozen=True, eq=False)
class Step:
    """A model's output, and labels in the same order: talker k is stream k, from the localizer's `slots[:, k]`."""

    output: Output
    labels: Labels
    slots: Tensor | None
    recognition_loss: Term = None
    """The term of the first head that has a weight, detached."""
    doa_targets: DoaTargets | None = None
    """The DOA targets of `labels`, if the slot assignment has computed them already."""
    activity_targets: ActivityTargets | None = None
    """Likewise, for a localizer that estimates no DOA."""

    @lazy_property
    def talker_mask(self) -> Tensor:
        """(batch, talker): false in the padding."""
        return self.labels.present

    @lazy_property
    def doa_mask(self) -> Tensor:
        """(batch, talker): the talkers that have a DOA label."""
        return self._mask_examples(self.labels.has_azimuth)

    @lazy_property
    def target_mask(self) -> Tensor:
        """(batch, talker): the talkers that have a target signal."""
        return self._mask_examples(self.labels.has_targets)

    def _mask_examples(self, example_mask: Tensor) -> Tensor:
        return self.talker_mask if shortcut(example_mask.all()) else self.labels.make_talker_mask(example_mask)


def sum_masked(losses: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
    """Reduce `losses` (batch, item) to a `Term` over the items that `mask` selects."""
    return torch.where(mask, losses, 0).sum(1), mask.sum(1)
