"""Frame-level speech activity per talker from any microphones, without their geometry."""

from dataclasses import replace

import torch
import torch.nn.functional as F
from einops import rearrange
from pydantic import PositiveInt
from torch import Tensor, nn

from jointnet.layers import Localizer, State, register
from jointnet.layers.temporal import RelativeLogMel, TemporalNetwork
from jointnet.localize.anchor_merging import AnchorMerger
from jointnet.localize.any_array_networks import BAND_COUNT, WEIGHTING_COUNT, BinWeights, select_bins
from jointnet.localize.block_affinity import BlockAffinity
from jointnet.spatial import Directions, Mixture, Stft
from jointnet.spatial.array import MASKED_LOGIT
from jointnet.spatial.covariance import split_into_blocks
from jointnet.spatial.directions import ACTIVE_LOGIT, Anchors
from jointnet.spatial.numerics import ceil_divide, power

BLOCK_FRAMES = 4
BIN_COUNT = 256
MEL_COUNT = 64
CHANNEL_COUNT = WEIGHTING_COUNT * BAND_COUNT
VOICE_HEAD_COUNT = 4
VOICE_KEY_SIZE = 16


def _select_anchors(anchor_logits: Tensor, block_mask: Tensor, anchor_count: int) -> Tensor:
    """Return the best block (batch, anchor) in each of `anchor_count` equal parts of every example."""
    block_counts = block_mask.sum(-1)[:, None, None]
    parts = torch.arange(anchor_count, device=block_mask.device)[:, None]
    blocks = torch.arange(block_mask.shape[1], device=block_mask.device)
    starts = parts * block_counts // anchor_count
    ends = torch.maximum((parts + 1) * block_counts // anchor_count, starts + 1)
    return torch.where((blocks >= starts) & (blocks < ends), anchor_logits[:, None], MASKED_LOGIT).argmax(-1)


def _pool_blocks(values: Tensor, weights: Tensor) -> Tensor:
    """Average `values` (batch, anchor, block, k) under `weights` (batch, anchor, block), keeping the block axis."""
    return (values * (weights / weights.sum(-1, keepdim=True))[..., None]).sum(2, keepdim=True)


class _Round(nn.Module):
    """Updates every anchor's curves from each block's similarity to the blocks that the anchor has enrolled."""

    def __init__(self, block_width: int, width: int) -> None:
        super().__init__()
        self.encode_pairs = nn.Linear(2 * CHANNEL_COUNT + WEIGHTING_COUNT + VOICE_HEAD_COUNT + 5, width)
        self.encode_anchors = nn.Linear(CHANNEL_COUNT + width, width)
        self.encode_blocks = nn.Linear(block_width, width)
        self.network = TemporalNetwork(width, (1, 2, 4, 8))
        self.decode = nn.Linear(width, 2)

    def forward(
        self, hidden: Tensor, pairs: Tensor, anchors: Tensor, blocks: Tensor, block_mask: Tensor
    ) -> tuple[Tensor, Tensor]:
        inputs = self.encode_pairs(pairs) + self.encode_anchors(anchors) + self.encode_blocks(blocks)[:, None]
        hidden = self.network(hidden.to(inputs.dtype) + inputs, block_mask[:, None, :, None])
        return hidden, 3 * self.decode(hidden).float()


@register("localizer", "spatial_vad")
class SpatialVad(Localizer):
    """Target-speaker VAD that enrols its own targets. It reports who speaks when, and no DOA.

    A network scores every block of four frames as speech, and as an anchor: a block that one talker dominates. For
    each of `anchors` such blocks, a second network predicts when that talker is active and when dominant, from the
    spatial and spectral similarity of every block to the anchor. Each of the later `rounds` compares with all the
    blocks that the talker was found to dominate. Anchors with the same curve are merged into one of `talkers` slots.

    Time and memory grow with the square of the length, so long recordings are processed in chunks.
    """

    needs_geometry = False
    block_frames = BLOCK_FRAMES

    def __init__(
        self,
        talkers: PositiveInt = 5,
        anchors: PositiveInt = 32,
        rounds: PositiveInt = 3,
        width: PositiveInt = 48,
        block_width: PositiveInt = 160,
        context: PositiveInt = 24,
        *,
        stft: Stft | None = None,
    ) -> None:
        super().__init__()
        stft = stft or Stft()
        self.talkers = talkers
        self.anchor_count = anchors
        self.width = width
        self.bins = select_bins(stft, BIN_COUNT)
        self.bin_weights = BinWeights(len(range(stft.bins)[self.bins]), context)
        self.mel = RelativeLogMel(stft, MEL_COUNT, floor=1e-5)
        self.encode = nn.Linear(MEL_COUNT * (BLOCK_FRAMES + 1) + 3 * CHANNEL_COUNT + 1, block_width)
        self.block_network = TemporalNetwork(block_width, (1, 2, 4, 1, 8, 2))
        self.decode = nn.Linear(block_width, 2)
        self.voice_keys = nn.Linear(block_width, VOICE_HEAD_COUNT * VOICE_KEY_SIZE)
        self.rounds = nn.ModuleList(_Round(block_width, width) for _ in range(rounds))
        self.merger = AnchorMerger(talkers)

    def forward(self, mixture: Mixture, state: State = None) -> tuple[Directions, State]:
        block_mask = mixture.frame_mask[:, ::BLOCK_FRAMES]
        unit = mixture.whitened.unit[:, :, self.bins]
        bin_weights = self.bin_weights(unit, mixture.whitened.energy[:, self.bins], mixture)
        affinity = BlockAffinity(unit, bin_weights, mixture.array, BLOCK_FRAMES, BAND_COUNT)
        mean_similarity = affinity.compare(block_mask[:, None].float())[0]
        blocks = self._encode_blocks(mixture, affinity, bin_weights, mean_similarity[:, 0], block_mask)
        speech_logit, anchor_logit = (3 * self.decode(blocks).float()).unbind(-1)
        anchor_blocks = _select_anchors(anchor_logit.detach(), block_mask, self.anchor_count)
        confidence = anchor_logit.detach().gather(1, anchor_blocks).sigmoid()
        curves = self._follow_anchors(anchor_blocks, confidence, blocks, affinity, mean_similarity, block_mask)

        dominance = curves[-1, ..., 1].detach().sigmoid() * block_mask[:, None]
        slot_weights, presence_logit = self.merger(dominance, confidence)
        slot_curves = (slot_weights[..., None, None] * curves[-1, :, None]).sum(2)
        activity_logit, dominance_logit = torch.where(block_mask[:, None, :, None], slot_curves, -ACTIVE_LOGIT).unbind(
            -1
        )
        excess = F.relu(activity_logit.amax(-1) - presence_logit).detach() * (presence_logit < 0)
        directions = Directions.without_doa(activity_logit - excess[..., None], BLOCK_FRAMES)
        anchors = Anchors(speech_logit, anchor_logit, anchor_blocks, curves, presence_logit)
        return replace(directions, dominance_logit=dominance_logit, anchors=anchors), None

    def _encode_blocks(
        self,
        mixture: Mixture,
        affinity: BlockAffinity,
        bin_weights: Tensor,
        mean_similarity: Tensor,
        block_mask: Tensor,
    ) -> Tensor:
        """Return (batch, block, block_width), from the spectrum and from how directional each block is."""
        mel = self.mel(power(mixture.spectrum).sum(1), mixture.frames) * mixture.frame_mask[:, None]
        mean_mel = mel.sum(-1, keepdim=True) / mixture.frame_mask.sum(-1)[:, None, None]
        block_count = ceil_divide(mel.shape[-1], BLOCK_FRAMES)
        mean_weights = rearrange(
            bin_weights, "batch weighting (band bin) frame -> batch (weighting band) bin frame", band=BAND_COUNT
        ).mean(2)
        features = [
            rearrange(split_into_blocks(mel, BLOCK_FRAMES), "batch mel block frame -> batch block (mel frame)"),
            mean_mel.mT.expand(-1, block_count, -1),
            2 * split_into_blocks(mean_weights, BLOCK_FRAMES).mean(-1).mT,
            5 * affinity.compare_neighbours(),
            5 * mean_similarity,
            4 * mixture.array.isotropic_similarity[:, None, None].expand(-1, block_count, -1) - 1,
        ]
        return self.block_network(self.encode(torch.cat(features, -1)), block_mask[..., None])

    def _follow_anchors(
        self,
        anchor_blocks: Tensor,
        confidence: Tensor,
        blocks: Tensor,
        affinity: BlockAffinity,
        mean_similarity: Tensor,
        block_mask: Tensor,
    ) -> Tensor:
        """Return the activity and dominance logits of every round: (round, batch, anchor, block, 2)."""
        distance = (torch.arange(block_mask.shape[1], device=block_mask.device) - anchor_blocks[..., None]).float()
        seed = (-distance.square() / 2).exp() * block_mask[:, None]
        position = [seed, distance.abs().log1p() / 2 - 1, distance.sign()]
        keys = F.normalize(self.voice_keys(blocks).float().unflatten(-1, (VOICE_HEAD_COUNT, -1)), dim=-1)
        hidden = seed.new_zeros(*seed.shape, self.width)
        dominance = torch.zeros_like(seed)
        curves = []
        for update in self.rounds:
            enrolment = seed + dominance.square()
            similarity, masses = affinity.compare(enrolment)
            self_similarity = _pool_blocks(similarity, enrolment)
            enrolled_keys = F.normalize(torch.einsum("ban,bnhk->bahk", enrolment, keys), dim=-1)
            pairs = [
                5 * similarity - 2.5 * mean_similarity,
                (similarity / (self_similarity.abs() + 0.03)).clamp(-1, 2),
                (masses.unflatten(-1, (WEIGHTING_COUNT, -1)).mean(-1) + 1e-3).log() / 3,
                2 * torch.einsum("bahk,bnhk->banh", enrolled_keys, keys),
                torch.stack(
                    [*position, 2 * dominance, 2 * self._find_rivals(dominance, anchor_blocks, confidence)], -1
                ),
            ]
            anchors = torch.cat([5 * self_similarity, _pool_blocks(hidden, enrolment)], -1)
            hidden, logits = update(hidden, torch.cat(pairs, -1), anchors, blocks, block_mask)
            dominance = logits[..., 1].detach().sigmoid() * block_mask[:, None]
            curves.append(logits)
        return torch.stack(curves)

    @staticmethod
    def _find_rivals(dominance: Tensor, anchor_blocks: Tensor, confidence: Tensor) -> Tensor:
        """Return (batch, anchor, block): the highest dominance among the anchors that follow another talker."""
        at_anchors = dominance.gather(2, anchor_blocks[:, None].expand(-1, anchor_blocks.shape[1], -1))
        is_rival = (1 - at_anchors) * (1 - at_anchors.mT) * confidence[:, None]
        return (is_rival[..., None] * dominance[:, None]).amax(2)
