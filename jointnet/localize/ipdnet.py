"""A localizer after IPDnet (Wang, Yang and Li, 2024), which estimates direct-path inter-channel phase differences."""

import torch
import torch.nn.functional as F
from pydantic import PositiveInt
from torch import Tensor, nn

from jointnet.layers import Localizer, State, register
from jointnet.layers.recurrent import BidirectionalLstm
from jointnet.localize.bin_features import compute_contrast, compute_frame_coherence, compute_onset, subsample_band
from jointnet.localize.deflation_decoder import DeflationDecoder
from jointnet.spatial import Array, Directions, Grid, Mixture, Stft
from jointnet.spatial.numerics import normalize_complex

BAND_HZ = 800, 7000
FEATURE_COUNT = 6
RELIABILITY_LOGIT_SCALE = 3.0


def _compute_ipd(spectrum: Tensor, array: Array) -> Tensor:
    """Map (batch, mic, freq, n) to (batch, pair, freq, n, 2): the cosine and sine of each microphone's inter-channel
    phase difference (IPD) to the reference microphone."""
    mic_order = array.reference.argsort(dim=-1, descending=True, stable=True)
    phases = normalize_complex(spectrum)[torch.arange(len(mic_order), device=mic_order.device)[:, None], mic_order]
    return torch.view_as_real(phases[:, min(1, mic_order.shape[1] - 1) :] * phases[:, :1].conj())


class _FullNarrowBandLayer(nn.Module):
    """A BLSTM over frequency, a BLSTM over time, and a projection of the mean over microphone pairs; all residual."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.full_band = BidirectionalLstm(2 * width, width)
        self.narrow_band = BidirectionalLstm(2 * width, width)
        self.share = nn.Linear(2 * width, 2 * width)

    def forward(self, hidden: Tensor, frame_mask: Tensor, pair_weights: Tensor) -> Tensor:
        """`hidden` is (batch, pair, freq, frame, 2 · width), `frame_mask` is (batch, frame), and `pair_weights`
        (batch, pair, 1, 1) sums to 1."""
        frame_major = hidden.transpose(2, 3)
        hidden = hidden + self.full_band(frame_major.flatten(0, 2)).view(frame_major.shape).transpose(2, 3)
        row_mask = frame_mask.repeat_interleave(hidden.shape[1] * hidden.shape[2], 0)
        hidden = hidden + self.narrow_band(hidden.flatten(0, 2), row_mask).view(hidden.shape)
        return hidden + F.silu(self.share((hidden * pair_weights[..., None]).sum(1, keepdim=True)))


@register("localizer", "ipdnet")
class IpdNet(Localizer):
    """Works with any array. Reads each microphone's IPD at about `bins` frequencies of every `step`-th frame.

    Per talker, the network predicts a correction and a reliability for each bin's IPD. The weighted mean over time is
    that talker's direct-path IPD, and its inner product with each direction's theoretical IPD gives the DOA posterior.
    """

    def __init__(
        self,
        talkers: PositiveInt = 3,
        points: PositiveInt = 72,
        width: PositiveInt = 8,
        layers: PositiveInt = 1,
        bins: PositiveInt = 32,
        step: PositiveInt = 2,
        *,
        stft: Stft | None = None,
    ) -> None:
        super().__init__()
        self.talkers = talkers
        self.point_count = points
        self.frame_step = step
        self.bins = subsample_band(stft or Stft(), BAND_HZ, bins)
        self.encode = nn.Linear(FEATURE_COUNT, 2 * width)
        self.layers = nn.ModuleList(_FullNarrowBandLayer(width) for _ in range(layers))
        self.trust = nn.Linear(2 * width, talkers)
        self.correct = nn.Linear(2 * width, 2 * talkers)
        for parameter in (*self.trust.parameters(), *self.correct.parameters()):
            nn.init.zeros_(parameter)
        self.one_by_one = DeflationDecoder(talkers)

    def _compute_features(self, mixture: Mixture, observed_ipd: Tensor) -> Tensor:
        """Return (batch, pair, freq, frame, feature): the IPD, contrast, onset, frame coherence and frequency."""
        contrast = compute_contrast(mixture.whitened.energy[:, self.bins], mixture.frames) / 2
        coherence = F.pad(3 * compute_frame_coherence(mixture.whitened.unit[:, :, self.bins]), (1, 0)) - 1.5
        frequency = (mixture.frequencies[self.bins, None] / 2000 - 2).expand_as(contrast)
        bin_features = torch.stack([contrast + 1, compute_onset(contrast), coherence, frequency], -1)
        bin_features = bin_features[:, None, :, :: self.frame_step].expand(*observed_ipd.shape[:-1], -1)
        return torch.cat([observed_ipd, bin_features], -1)

    def forward(self, mixture: Mixture, state: State = None) -> tuple[Directions, State]:
        array = mixture.array
        grid = Grid.circle(self.point_count, device=mixture.device)
        steering = array.steering(mixture.frequencies[self.bins], grid.azimuth[None], grid.elevation[None])
        template_ipd = _compute_ipd(steering.permute(0, 3, 2, 1), array)
        observed_ipd = _compute_ipd(mixture.spectrum[:, :, self.bins, :: self.frame_step], array)
        pair_mask = template_ipd[:, :, :1, :1].square().sum(-1) > 0
        pair_weights = pair_mask / pair_mask.sum(1, keepdim=True).clamp(min=1)
        frame_mask = mixture.frame_mask[:, :: self.frame_step]
        hidden = self.encode(self._compute_features(mixture, observed_ipd)).float()
        for layer in self.layers:
            hidden = layer(hidden, frame_mask, pair_weights)
        reliability = (RELIABILITY_LOGIT_SCALE * self.trust(hidden).float()).sigmoid() * pair_weights[..., None]
        direct_path_ipd = observed_ipd[..., None, :] + self.correct(hidden).float().tanh().unflatten(-1, (-1, 2))

        def compute_scores(slot: int, residual_weights: Tensor) -> tuple[Tensor, Tensor]:
            weights = reliability[..., slot] * residual_weights
            total_weight = weights.sum((1, 2, 3))[:, None]
            summed_ipd = (weights[..., None] * direct_path_ipd[..., slot, :]).sum(3)
            scores = (summed_ipd[:, :, :, None] * template_ipd).sum((1, 2, 4)) / (total_weight + 1e-3)
            return scores, total_weight / (frame_mask.sum(-1, keepdim=True) * observed_ipd.shape[2])

        return self.one_by_one(compute_scores, mixture, grid, self.bins, self.frame_step), None
