"""The output head of `masked_srp` and `ipdnet`: DOA posteriors and activities from spatial spectra, by deflation."""

import math
from collections.abc import Callable

import torch
from torch import Tensor, nn

from jointnet.localize.deflation import DoaEstimate, make_doa_estimate, run_deflation, stack_estimates
from jointnet.spatial import Directions, Grid, Mixture
from jointnet.spatial.numerics import full_precision

SUPPRESSION_STD_RAD = math.radians(8)
SUPPRESSION_PENALTY = 8.0
SCORE_SCALE = 40.0
HIDDEN_WIDTH = 32

ScoreFunction = Callable[[int, Tensor], tuple[Tensor, Tensor]]
"""Maps a slot index and residual bin weights (batch, 1, freq or 1, frame) to a spatial spectrum (batch, point), at
most about 1, and the mean weight (batch, 1) of the bins that it was computed from."""


class DeflationDecoder(nn.Module):
    """Learns the scale from scores to DOA logits, and each source's activity relative to the first source's peak."""

    def __init__(self, talker_count: int) -> None:
        super().__init__()
        self.talker_count = talker_count
        self.log_sharpness = nn.Parameter(torch.zeros(1))
        self.activity = nn.Sequential(nn.Linear(7, HIDDEN_WIDTH), nn.SiLU(), nn.Linear(HIDDEN_WIDTH, 1))

    @full_precision
    def forward(
        self, compute_scores: ScoreFunction, mixture: Mixture, grid: Grid, bins: slice, frame_step: int = 1
    ) -> Directions:
        """`compute_scores` reads the frequencies `bins` of every `frame_step`-th frame."""
        log_prior = mixture.array.log_prior(grid.azimuth)
        isotropic_similarity = 4 * mixture.array.isotropic_similarity[:, None]
        summaries = []

        def estimate_source(slot: int, residual_weights: Tensor, suppression_map: Tensor) -> DoaEstimate:
            scores, mean_weight = compute_scores(slot, residual_weights)
            scale = SCORE_SCALE * (2 * self.log_sharpness).exp()
            logits = scale * scores - SUPPRESSION_PENALTY * suppression_map + log_prior
            peak_score = (logits.detach().softmax(-1) * scores).sum(-1, keepdim=True)
            mean_score = scores.mean(-1, keepdim=True)
            summary = torch.cat([8 * (peak_score - mean_score), 4 * mean_score, (mean_weight + 1e-6).log()], -1)
            summaries.append(summary)
            features = torch.cat([summaries[0] / 2, 2 * (summary - summaries[0]), isotropic_similarity], -1)
            return make_doa_estimate(grid, logits, 2 * self.activity(features), mixture.whitened, bins)

        unit_spectrum = mixture.whitened.unit[:, :, bins, ::frame_step].detach()
        bin_weights = mixture.frame_mask[:, None, None, ::frame_step].float()
        estimates = run_deflation(
            estimate_source, self.talker_count, grid, unit_spectrum, bin_weights, SUPPRESSION_STD_RAD
        )
        return stack_estimates(grid, estimates)
