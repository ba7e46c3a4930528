"""DOA heads on cross-band layers: the localizers of MSDET (Hartanto et al., 2024) and JointNet (Xiong et al., 2026)."""

import math
from dataclasses import replace

import torch
from einops import rearrange
from pydantic import PositiveInt
from torch import Tensor, nn

from jointnet.layers import Localizer, State, register
from jointnet.layers.cross_band import CrossBand
from jointnet.layers.doa_encoding import DOA_ENCODING_SIZE, encode_doa, make_complex_mask
from jointnet.layers.fixed_array import FixedArray
from jointnet.spatial import Directions, Geometry, Grid, Mixture, Signal, Stft
from jointnet.spatial.ratio_masks import estimate_ratio_masks

PEAK_RADIUS_RAD = math.radians(20)
REFINEMENT_STD_RAD = math.radians(30)
"""The standard deviation of the Gaussian prior that the refinement puts around the previous azimuth."""


class _DoaHead(nn.Module):
    """Pools each band over time with learned weights per slot, and classifies the DOA from the pooled bands."""

    def __init__(self, band_count: int, width: int, slot_count: int, point_count: int) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.weights = nn.Linear(width, slot_count)
        self.read = nn.Sequential(
            nn.Linear(band_count * width, 8 * width), nn.SiLU(), nn.Linear(8 * width, point_count + 1)
        )

    def forward(self, hidden: Tensor, frame_mask: Tensor) -> tuple[Tensor, Tensor]:
        """Map (batch, stream, band, frame, width) to logits (batch, stream · slot, point) and activity (..., 1)."""
        hidden = self.norm(hidden)
        weights = self.weights(hidden).sigmoid().mT * frame_mask[:, None, None, None]
        pooled = (weights @ hidden) / (weights.sum(-1, keepdim=True) + 1e-3)
        outputs = self.read(rearrange(pooled, "batch stream band slot width -> batch (stream slot) (band width)"))
        return outputs[..., 1:], outputs[..., :1]


def _decode_directions(mixture: Mixture, grid: Grid, logits: Tensor, activity_logit: Tensor) -> Directions:
    """Add the spatial prior to `logits` (batch, talker, point), and read the azimuths."""
    logits = logits.float() + mixture.array.log_prior(grid.azimuth)[:, None]
    return Directions.from_logits(grid, logits[:, :, None], activity_logit, PEAK_RADIUS_RAD)


@register("localizer", "cross_band")
class CrossBandLocalizer(Localizer):
    """For a fixed array. If `separates`, the same layers also predict a mask per slot, for the `own_masks` extractor.

    If `refines`, a second network of the same size reads the separated streams in the model's later passes.
    """

    def __init__(
        self,
        talkers: PositiveInt = 2,
        points: PositiveInt = 72,
        width: PositiveInt = 24,
        layers: PositiveInt = 2,
        fold: PositiveInt = 8,
        separates: bool = False,
        refines: bool = False,
        *,
        array: Geometry | None,
        stft: Stft | None = None,
    ) -> None:
        super().__init__()
        self.talkers = talkers
        self.point_count = points
        self.array = FixedArray(array)
        bin_count = (stft or Stft()).bins
        feature_count = 2 * self.array.mic_count + 1
        self.network = CrossBand(bin_count, feature_count, width, layers, fold)
        self.head = _DoaHead(self.network.band_count, width, talkers, points)
        self.masks = nn.Linear(width, fold * talkers * 3) if separates else None
        self.second = (
            CrossBand(bin_count, feature_count + 1, width, layers, fold, DOA_ENCODING_SIZE) if refines else None
        )
        self.second_head = _DoaHead(self.network.band_count, width, 1, points) if refines else None

    def forward(self, mixture: Mixture, state: State = None) -> tuple[Directions, State]:
        hidden = self.network(self.array.compute_features(mixture), mixture.frame_mask)
        grid = Grid.circle(self.point_count, device=mixture.device)
        directions = _decode_directions(mixture, grid, *self.head(hidden, mixture.frame_mask))
        if self.masks is None:
            return directions, None
        mask_outputs = self.network.unfold_outputs(self.masks(hidden))[:, 0].unflatten(-1, (self.talkers, 3))
        return replace(directions, masks=make_complex_mask(mask_outputs).movedim(-1, 1)), None

    def refine(self, mixture: Mixture, directions: Directions, speech: Signal) -> Directions:
        """Estimate each DOA again from the input features under the ratio mask of its stream in `speech`."""
        if self.second is None or self.second_head is None:
            return directions
        ratio_masks = estimate_ratio_masks(mixture, speech)[1].sigmoid()[..., None]
        features = torch.cat([self.array.compute_features(mixture) * ratio_masks, 4 * ratio_masks - 2], -1)
        hidden = self.second(features, mixture.frame_mask, encode_doa(directions, features.shape[3]))
        logits, _ = self.second_head(hidden, mixture.frame_mask)
        logits = logits + directions.grid.compute_gaussian_logits(directions.azimuth[..., 0], REFINEMENT_STD_RAD)
        refined = _decode_directions(mixture, directions.grid, logits, directions.activity_logit)
        return replace(refined.clamp_to_prior(mixture.array), masks=directions.masks)
