"""D-ASR's localizer with weights shared across directions, so that every example trains all DOA classes."""

import math

import torch
import torch.nn.functional as F
from pydantic import PositiveInt
from torch import Tensor, nn

from jointnet.layers import Localizer, State, register
from jointnet.layers.fixed_array import FixedArray
from jointnet.layers.recurrent import BidirectionalLstm
from jointnet.localize.bin_features import compute_contrast, compute_onset, subsample_band
from jointnet.localize.deflation import DoaEstimate, make_doa_estimate, run_deflation, stack_estimates
from jointnet.spatial import Directions, Geometry, Grid, Mixture, Stft
from jointnet.spatial.directions import ACTIVE_LOGIT
from jointnet.spatial.numerics import power

BAND_HZ = 600, 6000
BIN_COUNT = 44
FRAME_STEP = 2
LOGIT_SCALE = 4.0
SUPPRESSION_STD_RAD = math.radians(6)
SUPPRESSION_PENALTY = 2.0


def _compute_pairwise_ipd(phases: Tensor) -> Tensor:
    """Map (batch, mic, freq, n) to (batch, freq, 2 · pair, n): the cosines, then the sines, of all IPDs."""
    first_mics, second_mics = torch.triu_indices(phases.shape[1], phases.shape[1], 1, device=phases.device)
    differences = (phases[:, first_mics] * phases[:, second_mics].conj()).transpose(1, 2)
    return torch.cat([differences.real, differences.imag], 2)


@register("localizer", "steered_phase_cnn")
class SteeredPhaseCnn(Localizer):
    """For a fixed array. The convolutions read the phases once per DOA class, compensated for that class's delays.

    That gives each bin a distribution over directions (its votes). A BLSTM predicts a weight map per talker, and the
    weighted mean of the votes gives the DOA posterior. Bins and frames that match an earlier talker are attenuated.
    If `counts` is false, all slots are active.
    """

    def __init__(
        self,
        talkers: PositiveInt = 2,
        points: PositiveInt = 72,
        channels: PositiveInt = 8,
        width: PositiveInt = 32,
        counts: bool = True,
        *,
        array: Geometry | None,
        stft: Stft | None = None,
    ) -> None:
        super().__init__()
        stft = stft or Stft()
        self.talkers = talkers
        self.point_count = points
        self.array = FixedArray(array)
        self.bins = subsample_band(stft, BAND_HZ, BIN_COUNT)
        bin_count = len(range(self.bins.stop)[self.bins])
        vote_count = max(1, channels // 2)
        layer_sizes = [(math.comb(self.array.mic_count, 2), channels), (channels, channels), (channels, vote_count)]
        self.convolutions = nn.ModuleList(nn.Linear(*size, bias=False) for size in layer_sizes)
        for weight in self.convolutions.parameters():
            nn.init.kaiming_normal_(weight)
        self.project = nn.Sequential(nn.Linear(bin_count * (vote_count + 1), width), nn.LayerNorm(width), nn.SiLU())
        self.recurrent = BidirectionalLstm(width, width)
        self.weights = nn.Linear(2 * width, talkers * bin_count)
        self.per_bin = nn.Linear(vote_count + 2, 1)
        self.classes = nn.Linear(vote_count, 1, bias=False)
        # A layer norm removes this weight's scale, so a small norm makes its direction adapt quickly.
        nn.init.normal_(self.classes.weight, std=0.02)
        self.activity = (
            nn.Sequential(nn.Linear(2 * vote_count, width), nn.SiLU(), nn.Linear(width, 1)) if counts else None
        )

    def _compute_votes(self, mixture: Mixture, grid: Grid) -> Tensor:
        """Return (batch, freq, vote, point, frame), which sums to 1 over the point axis."""
        phases = self.array.compute_phase_differences(mixture)[:, :, self.bins, ::FRAME_STEP]
        class_directions = Directions.at(grid.azimuth.expand(len(phases), -1))
        steering = class_directions.steering(mixture.array, mixture.frequencies[self.bins])[:, :, 0].transpose(1, 3)
        observed_ipd = _compute_pairwise_ipd(phases)
        template_ipd = _compute_pairwise_ipd(self.array.reorder_channels(steering, mixture.array))
        input_weight, *hidden_weights = self.convolutions.parameters()
        # cos(a − b) = cos a cos b + sin a sin b, so the delay compensation folds into the first convolution.
        hidden = (input_weight.repeat(1, 2)[:, None] * template_ipd.mT[:, :, None]).flatten(2, 3) @ observed_ipd
        hidden = hidden.view(*hidden.shape[:2], len(input_weight), -1)
        for weight in hidden_weights:
            hidden = weight @ hidden.relu()
        return (LOGIT_SCALE * hidden.float().unflatten(-1, (self.point_count, -1))).softmax(3)

    def _compute_weight_maps(self, mixture: Mixture, votes: Tensor) -> Tensor:
        """Return (talker, batch, freq, frame) in [0, 1], from each bin's largest votes, contrast and onset."""
        frame_mask = mixture.frame_mask[:, ::FRAME_STEP]
        contrast = compute_contrast(power(mixture.reference.spectrum)[:, 0, self.bins], mixture.frames)
        onset = compute_onset(contrast)[..., ::FRAME_STEP]
        features = torch.stack([*(2 * votes.amax(3) - 1).unbind(2), contrast[..., ::FRAME_STEP] / 2, onset], -1)
        hidden = self.recurrent(self.project(features[..., :-1].transpose(1, 2).flatten(2)), frame_mask)
        logits = self.weights(hidden).unflatten(-1, (self.talkers, -1)).permute(2, 0, 3, 1)
        return (logits + LOGIT_SCALE * self.per_bin(features)[..., 0]).float().sigmoid() * frame_mask[:, None]

    def forward(self, mixture: Mixture, state: State = None) -> tuple[Directions, State]:
        grid = Grid.circle(self.point_count, device=mixture.device)
        log_prior = mixture.array.log_prior(grid.azimuth)
        votes = self._compute_votes(mixture, grid)
        weight_maps = self._compute_weight_maps(mixture, votes)

        def estimate_source(slot: int, residual_weights: Tensor, suppression_map: Tensor) -> DoaEstimate:
            weights = weight_maps[slot] * residual_weights[:, 0]
            vote_sums = (votes.flatten(2, 3) @ weights[..., None]).sum(1).view(len(votes), -1, self.point_count).mT
            mean_votes = vote_sums * self.point_count / (weights.sum((1, 2))[:, None, None] + 1e-3) - 1
            # A loss on the azimuth alone would let the logits become flat, so their variance is fixed.
            scores = F.layer_norm(self.classes(mean_votes)[..., 0].float(), [self.point_count])
            logits = (scores - SUPPRESSION_PENALTY * suppression_map).float() + log_prior
            summary = torch.cat([mean_votes.amax(1), mean_votes.square().mean(1)], -1)
            if self.activity is None:
                activity_logit = torch.full_like(summary[:, :1], ACTIVE_LOGIT)
            else:
                activity_logit = self.activity(summary)
            return make_doa_estimate(grid, logits, activity_logit, mixture.whitened, self.bins)

        def compute_gain(slot: int, similarity: Tensor) -> Tensor:
            weights = weight_maps[slot].detach()[:, None]
            frame_similarity = (similarity * weights).sum(2, keepdim=True) / (weights.sum(2, keepdim=True) + 1e-6)
            return (1 - similarity) * (1 - frame_similarity) ** 3

        unit_spectrum = mixture.whitened.unit[:, :, self.bins, ::FRAME_STEP].detach()
        bin_weights = votes.new_ones(1, 1, 1, 1)
        estimates = run_deflation(
            estimate_source, self.talkers, grid, unit_spectrum, bin_weights, SUPPRESSION_STD_RAD, compute_gain
        )
        return stack_estimates(grid, estimates), None
