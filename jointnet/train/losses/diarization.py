"""The loss term on who speaks when."""

import torch
import torch.nn.functional as F
from torch import Tensor

from jointnet.layers.registry import register
from jointnet.train.losses.activity_targets import ActivityTargets
from jointnet.train.losses.step import Step, Term, sum_masked

MIN_SLOT_AGREEMENT = 0.3
"""A slot whose dominance curve agrees less with its talker's has not found that talker."""
PRESENCE_WEIGHT = 0.5


def _compute_cross_entropy(logits: Tensor, targets: Tensor) -> Tensor:
    return F.binary_cross_entropy_with_logits(logits, targets.to(logits.dtype).expand_as(logits), reduction="none")


@register("loss", "vad")
def compute_vad_loss(step: Step) -> Term:
    """The cross-entropies of `spatial_vad`: of speech and anchor blocks, of the anchors' curves, and of its slots."""
    candidates = step.output.candidates
    if candidates is None or candidates.anchors is None or step.labels.targets is None or step.slots is None:
        return None
    anchors = candidates.anchors
    targets = step.activity_targets or ActivityTargets(step.labels, step.output.mixture, candidates)
    block_weights = targets.block_mask / targets.block_mask.sum(-1, keepdim=True)
    purity, dominant_talker = targets.shares.max(1)
    block_losses = _compute_cross_entropy(anchors.speech_logit, targets.activity.any(1))
    block_losses = block_losses + _compute_cross_entropy(anchors.anchor_logit, targets.dominance.sum(1))

    examples = torch.arange(len(purity), device=purity.device)[:, None]
    expected_curves = torch.stack([targets.activity, targets.dominance], -1)
    expected_curves = expected_curves[examples, dominant_talker.gather(1, anchors.blocks)]
    round_weights = torch.arange(1, len(anchors.curves) + 1, device=purity.device).softmax(0, torch.float32)
    curve_losses = (_compute_cross_entropy(anchors.curves, expected_curves).sum(-1).movedim(0, -1) * round_weights).sum(
        -1
    )
    anchor_weights = purity.gather(1, anchors.blocks) ** 3
    anchor_weights = anchor_weights / (anchor_weights.sum(1, keepdim=True) + 1)
    block_losses = block_losses + 2 * (curve_losses * anchor_weights[..., None]).sum(1)

    agreement = targets.compute_agreement(candidates).gather(2, step.slots[..., None])[..., 0]
    is_detected = (step.talker_mask & (agreement > MIN_SLOT_AGREEMENT)).float()
    presence_losses = _compute_cross_entropy(
        anchors.presence_logit, torch.zeros_like(anchors.presence_logit).scatter(1, step.slots, is_detected)
    )
    losses = (block_losses * block_weights).sum(-1) + PRESENCE_WEIGHT * presence_losses.mean(-1)
    return sum_masked(losses[:, None], step.labels.has_targets.to(losses.device, non_blocking=True)[:, None])
