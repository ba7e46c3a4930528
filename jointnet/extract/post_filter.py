"""Learned time-frequency gains that suppress the residual interference and noise of a beamformer."""

import math
from typing import NamedTuple

import torch
from pydantic import PositiveInt
from torch import Tensor, nn

from jointnet.extract.talker_axis import get_frame_activity, sum_over_interferers
from jointnet.layers import Extractor, State, register
from jointnet.layers.bands import BandNetwork, slice_frames
from jointnet.layers.energy_normalization import compute_reference_energy
from jointnet.spatial import Directions, Mixture, Stft, Streams
from jointnet.spatial.numerics import LEVEL_FLOOR, power

POWER_FLOOR = 1e-6


class _RelativePowers(NamedTuple):
    """Powers (batch, talker or 1, freq, frame), relative to the mean power of the reference microphone."""

    target: Tensor
    interference: Tensor
    """The sum over the other streams, weighted by their activity."""
    mixture: Tensor
    interferer_count: Tensor
    """(batch, talker, frame or 1, 1): the expected number of other active talkers."""


def _compute_relative_powers(
    mixture: Mixture, directions: Directions, streams: Streams, causal: bool = False, state: State = None
) -> tuple[_RelativePowers, State]:
    mixture_power = power(mixture.reference.spectrum)
    mean_energy, state = compute_reference_energy(mixture_power, mixture.frames, causal, state)
    scale = mean_energy.reciprocal()
    target_power = power(streams.signal.spectrum).mean(2) * scale
    activity = get_frame_activity(directions, target_power.shape[-1])
    interference_power = sum_over_interferers(target_power, activity)
    interferer_count = sum_over_interferers(activity, activity).mT
    return _RelativePowers(target_power, interference_power, mixture_power * scale, interferer_count), state


def _compute_log_power(relative_power: Tensor) -> Tensor:
    return (relative_power + POWER_FLOOR).log() / 4


@register("extractor", "post_filter")
class PostFilter(Extractor):
    """Predicts a gain from each stream's mask, its level, and its power ratio to the other streams and the mixture.

    All channels of a stream get the same gain.
    """

    needs_masks = True
    needs_geometry = False

    def __init__(
        self, width: PositiveInt = 24, layers: PositiveInt = 2, causal: bool = False, *, stft: Stft | None = None
    ) -> None:
        super().__init__()
        self.causal = causal
        self.lookahead = 0.0 if causal else math.inf
        self.network = BandNetwork((stft or Stft()).bins, 3, 2, width, layers, causal=causal)

    def forward(
        self, mixture: Mixture, directions: Directions, streams: Streams | None = None, state: State = None
    ) -> tuple[Streams, State]:
        logits = self.get_mask_logits(streams)
        assert streams is not None
        mixture_state, target_state, network_state = state or (None, None, None)
        powers, mixture_state = _compute_relative_powers(mixture, directions, streams, self.causal, mixture_state)
        mean_energy, target_state = compute_reference_energy(powers.target, mixture.frames, self.causal, target_state)
        power_ratio = (powers.target + POWER_FLOOR) / (powers.interference + 0.1 * powers.mixture + POWER_FLOOR)
        dominance = power_ratio.log().div(4).tanh()
        level = (powers.target / mean_energy + LEVEL_FLOOR).log() / 4 + 1
        features = [2 * dominance, 4 * logits.sigmoid() - 2, level]
        (bias, slope), network_state = self.network.forward_with_state(
            features, powers.interferer_count, mixture.frame_mask, network_state
        )
        gain = ((bias + 1) + (slope + 3) * dominance + 0.3 * logits).sigmoid()
        return streams.apply_gain(gain), (mixture_state, target_state, network_state)


@register("extractor", "detailed_post_filter")
class DetailedPostFilter(Extractor):
    """A `post_filter` with six input features and a second, per-bin network of width `bin_width` that sets the gain.

    The additional features separate interferers from noise, and relate a stream's level to its noise floor, which is
    its mean power where its mask is low.
    """

    needs_masks = True
    needs_geometry = False
    FEATURE_COUNT = 6
    CONTEXT_COUNT = 3
    """The number of outputs of the band network that the per-bin network reads."""

    def __init__(
        self,
        width: PositiveInt = 48,
        layers: PositiveInt = 4,
        stride: PositiveInt = 1,
        bin_width: PositiveInt = 12,
        *,
        stft: Stft | None = None,
    ) -> None:
        super().__init__()
        stft = stft or Stft()
        self.network = BandNetwork(stft.bins, self.FEATURE_COUNT, 1 + self.CONTEXT_COUNT, width, layers, 2, stride)
        self.per_bin = nn.Linear(self.FEATURE_COUNT + self.CONTEXT_COUNT, bin_width)
        self.gain = nn.Parameter(0.1 * torch.randn(1, bin_width))

    def forward(
        self, mixture: Mixture, directions: Directions, streams: Streams | None = None, state: State = None
    ) -> tuple[Streams, State]:
        logits = self.get_mask_logits(streams)
        assert streams is not None
        powers, _ = _compute_relative_powers(mixture, directions, streams)
        masks = logits.sigmoid()
        pause_weights = (1.01 - masks.detach()) * mixture.frame_mask[:, None, None]
        pause_power = (powers.target * pause_weights).sum(-1, keepdim=True) / pause_weights.sum(-1, keepdim=True)
        noise_floor = _compute_log_power(pause_power)
        isotropic_similarity = mixture.array.isotropic_similarity[:, None, None, None].expand_as(
            powers.interferer_count
        )
        conditions = torch.cat([powers.interferer_count, 4 * isotropic_similarity], -1) - 1

        def compute_gain(frames: slice) -> Tensor:
            target_level = _compute_log_power(powers.target[..., frames])
            interference_level = _compute_log_power(powers.interference[..., frames])
            mixture_level = _compute_log_power(powers.mixture[..., frames])
            log_snr = 2 * (target_level - noise_floor)
            centered_mask = 2 * masks[..., frames] - 1
            features = [
                target_level + 1.5,
                2 * (target_level - interference_level).tanh(),
                2 * (target_level - mixture_level) + 1,
                log_snr,
                centered_mask,
                logits[..., frames] / 6,
            ]
            bias, *context = self.network(features, slice_frames(conditions, frames), mixture.frame_mask[:, frames])
            bin_inputs = torch.stack([*features, *context]).flatten(1)
            hidden = torch.addmm(self.per_bin.bias[:, None], self.per_bin.weight, bin_inputs).relu_()
            return (bias + 2 * (self.gain @ hidden).view_as(bias) + log_snr + centered_mask).sigmoid()

        return streams.apply_gain(self.network.compute_in_slices(compute_gain, logits.shape[-1])), None
