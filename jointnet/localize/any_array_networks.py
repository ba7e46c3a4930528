"""Networks of the geometry-independent localizers: bin weighting, and convolutions over the azimuth grid."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from jointnet.layers import State
from jointnet.layers.bands import BandNetwork
from jointnet.layers.compilation import dense_region
from jointnet.localize.bin_features import CONTRAST_FLOOR, compute_contrast, compute_frame_coherence, compute_onset
from jointnet.spatial import Mixture, Stft
from jointnet.spatial.numerics import LEVEL_FLOOR, compute_relative_level, make_safe_denominator
from jointnet.spatial.recursive_statistics import compute_running_mean

BAND_COUNT = 8
WEIGHTING_COUNT = 2
"""The number of independent weights that each bin gets."""
CONTEXT_LAYER_COUNT = 4


def select_bins(stft: Stft, approximate_count: int = 128) -> slice:
    """Select evenly spaced frequencies, a multiple of `BAND_COUNT`. Adjacent ones are largely redundant."""
    bin_count = stft.bins - 1
    stride = max(1, bin_count // approximate_count)
    return slice(1, 1 + bin_count // (stride * BAND_COUNT) * BAND_COUNT * stride, stride)


def _compute_weight_logits(outputs: Tensor, onset: Tensor, contrast: Tensor, coherence: Tensor) -> Tensor:
    """Return (batch, weighting, freq, frame): network `outputs` (batch, freq, frame, weighting) plus a fixed term that
    favours loud, coherent onsets."""
    fixed_logits = 2 * onset.clamp(-1, 1) + contrast.clamp(max=0) + coherence - 3
    return outputs.float().movedim(-1, 1) * 3 + fixed_logits[:, None]


class BinWeights(nn.Module):
    """Estimates the reliability of each bin from its level, its onset and its coherence with the adjacent frames.

    If `context_width` is not 0, a `BandNetwork` of that width also reads the surrounding spectrogram, to distinguish
    speech from other sounds.
    """

    def __init__(self, bin_count: int, context_width: int, width: int = 8) -> None:
        super().__init__()
        self.network = nn.Sequential(nn.Linear(5, width), nn.ReLU(), nn.Linear(width, WEIGHTING_COUNT))
        self.context = (
            BandNetwork(bin_count, 3, WEIGHTING_COUNT, context_width, CONTEXT_LAYER_COUNT) if context_width else None
        )

    def forward(self, unit_spectrum: Tensor, energy: Tensor, mixture: Mixture) -> Tensor:
        """Return weights (batch, weighting, freq, frame) in [0, 1], which are 0 in the padding.

        `unit_spectrum` is (batch, mic, freq, frame) and `energy` is (batch, freq, frame), both after whitening.
        """
        level = compute_relative_level(energy, mixture.frames) / 4
        contrast = compute_contrast(energy, mixture.frames) / 2
        onset = compute_onset(level) * 2
        coherence = compute_frame_coherence(unit_spectrum) * 3
        previous_coherence = F.pad(coherence, (1, 0))
        next_coherence = F.pad(coherence, (0, 1))
        features = torch.stack([level, contrast, onset, previous_coherence, next_coherence], -1)
        logits = _compute_weight_logits(self.network(features), onset, contrast, next_coherence)
        if self.context is not None:
            context_features = [feature[:, None] for feature in (level + 1, contrast + 1, next_coherence - 1.5)]
            conditions = 4 * mixture.array.isotropic_similarity[:, None, None, None] - 1
            logits = logits + torch.cat(self.context(context_features, conditions, mixture.frame_mask), 1)
        return logits.sigmoid() * mixture.frame_mask[:, None, None]


class CausalBinWeights(nn.Module):
    """The causal counterpart of `BinWeights`: levels are relative to running means, and no later frame is read."""

    def __init__(self, width: int = 12) -> None:
        super().__init__()
        self.hidden = nn.Linear(6, width)
        self.output = nn.Linear(width, WEIGHTING_COUNT)

    def forward(self, unit_spectrum: Tensor, energy: Tensor, state: State = None) -> tuple[Tensor, State]:
        """The state holds the running means, the last frame of `unit_spectrum` and the last two levels."""
        if state is None:
            state = None, torch.zeros_like(unit_spectrum[..., :1]), energy.new_zeros(*energy.shape[:2], 2)
        mean_state, cached_spectrum, cached_levels = state
        mean_energy, mean_state = compute_running_mean(energy, mean_state)
        level = (energy / make_safe_denominator(mean_energy.mean(1, keepdim=True)) + LEVEL_FLOOR).log() / 4
        contrast = (energy / make_safe_denominator(mean_energy) + CONTRAST_FLOOR).log() / 2
        extended_spectrum = torch.cat([cached_spectrum, unit_spectrum], -1)
        extended_levels = torch.cat([cached_levels, level], -1)
        coherence = compute_frame_coherence(extended_spectrum) * 3
        onset = 2 * (level - extended_levels[..., 1:-1])
        two_frame_onset = level - extended_levels[..., :-2]
        broadband_contrast = contrast.mean(1, keepdim=True).expand_as(level)
        features = torch.stack([level, contrast, onset, two_frame_onset, coherence, broadband_contrast], -1)
        logits = _compute_weight_logits(self.output(self.hidden(features).relu()), onset, contrast, coherence)
        next_state = mean_state, extended_spectrum[..., -1:], extended_levels[..., -2:]
        return logits.sigmoid() * (energy[:, None] > 0), next_state


def apply_circular_convolutions(hidden: Tensor, norms: nn.ModuleList, convolutions: nn.ModuleList) -> Tensor:
    """Apply residual, dilated convolutions of kernel size 3 over the circular point axis of (..., point, width)."""
    for layer_index, (norm, convolution) in enumerate(zip(norms, convolutions, strict=True)):
        normalized = norm(hidden)
        dilation = 2 ** (layer_index % 5)
        neighbours = torch.cat([normalized.roll(dilation, -2), normalized, normalized.roll(-dilation, -2)], -1)
        hidden = hidden + F.silu(convolution(neighbours))
    return hidden


class CircularNetwork(nn.Module):
    """Reads one source's DOA logits and activity from feature maps over the azimuth grid."""

    def __init__(self, channel_count: int, width: int, layer_count: int) -> None:
        super().__init__()
        self.encode = nn.Linear(channel_count, width)
        self.norms = nn.ModuleList(nn.LayerNorm(width) for _ in range(layer_count))
        self.convolutions = nn.ModuleList(nn.Linear(3 * width, width) for _ in range(layer_count))
        self.logit = nn.Linear(width, 1)
        self.activity = nn.Sequential(
            nn.LayerNorm(2 * width), nn.Linear(2 * width, width), nn.SiLU(), nn.Linear(width, 1)
        )

    @dense_region
    def forward(self, feature_maps: Tensor, log_prior: Tensor) -> tuple[Tensor, Tensor]:
        """Map (batch, channel, point) to logits (batch, point) with `log_prior` added, and an activity (batch, 1)."""
        hidden = apply_circular_convolutions(self.encode(feature_maps.mT), self.norms, self.convolutions)
        logits = self.logit(hidden)[..., 0].float() + log_prior
        peak_hidden = (logits.detach().softmax(-1)[..., None] * hidden).sum(1)
        return logits, self.activity(torch.cat([peak_hidden, hidden.mean(1)], -1))
