"""From the activity curves of many anchors, most of which follow the same talker, to one slot per talker."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from jointnet.spatial.numerics import full_precision

DOMINANCE_EXPONENT = 3
"""Raises dominance probabilities, so that many uncertain blocks do not outweigh a few certain ones."""
AGREEMENT_EXPONENT = 6
CUE_COUNT = 6
EPSILON = 1e-4


class AnchorMerger(nn.Module):
    """Greedy set cover: every slot takes the anchors that dominate blocks which no earlier slot dominates.

    A small network decides from the evidence of that choice whether the slot holds a talker.
    """

    def __init__(self, slot_count: int, width: int = 32) -> None:
        super().__init__()
        self.slot_count = slot_count
        self.presence = nn.Sequential(
            nn.Linear(CUE_COUNT, width), nn.SiLU(), nn.Linear(width, width), nn.SiLU(), nn.Linear(width, 1)
        )

    @full_precision
    def forward(self, dominance: Tensor, confidence: Tensor) -> tuple[Tensor, Tensor]:
        """Return every slot's weights on the anchors (batch, slot, anchor), and its presence logit (batch, slot).

        `dominance` (batch, anchor, block) and `confidence` (batch, anchor) are probabilities, and 0 in the padding.
        """
        sharpened = dominance**DOMINANCE_EXPONENT
        normalized = F.normalize(sharpened, dim=-1)
        agreement = (normalized @ normalized.mT) ** AGREEMENT_EXPONENT
        totals = sharpened.sum(-1)
        uncovered = torch.ones_like(dominance[:, :1])
        slot_weights = []
        slot_cues = []
        for _ in range(self.slot_count):
            gain = (sharpened * uncovered).sum(-1)
            novelty = gain / (totals + EPSILON)
            score = confidence * novelty * -torch.expm1(-gain / 2)
            support = (agreement * score[:, None]).sum(-1)
            selection = F.one_hot((score * (support + EPSILON) ** 0.25).argmax(-1), score.shape[1])[:, None].float()
            weights = (selection @ agreement) * score[:, None] + EPSILON * selection
            weights = weights / weights.sum(-1, keepdim=True)
            cues = [score, confidence, novelty, gain.log1p() / 2, totals.log1p() / 2, support.log1p()]
            slot_cues.append(selection @ torch.stack(cues, -1))
            slot_weights.append(weights)
            uncovered = uncovered * (1 - weights @ dominance)
        evidence = torch.cat(slot_cues, 1)
        presence_logit = 8 * (evidence[..., 0] - 0.4) + 4 * self.presence(2 * evidence - 1)[..., 0]
        return torch.cat(slot_weights, 1), presence_logit
