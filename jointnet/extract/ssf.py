"""Suppression of slowly varying components and the falling edge, SSF (Kim and Stern, 2010)."""

from typing import Annotated

import torch
from pydantic import Field, PositiveFloat, PositiveInt

from jointnet.extract.auditory import GammatoneFilterbank, smooth_exponentially
from jointnet.layers import Filter, State, register
from jointnet.spatial import Mixture
from jointnet.spatial.numerics import full_precision, make_safe_denominator, power


@register("filter", "ssf")
class Ssf(Filter):
    """Enhances onsets, where the direct path dominates, by a gain per gammatone channel.

    For the channel's power P and its mean M over `memory` seconds, the gain is min(1, max(P − M, `floor` · M) / P) to
    the power `exponent`. Each microphone has its own gain unless `shared`, which preserves the inter-channel level
    differences that a beamformer or a listener needs.
    """

    lookahead = 0.0

    def __init__(
        self,
        memory: PositiveFloat = 0.011,
        floor: Annotated[float, Field(gt=0, le=1)] = 0.3,
        exponent: PositiveFloat = 0.5,
        channels: PositiveInt = 40,
        shared: bool = False,
    ) -> None:
        super().__init__()
        self.time_constant = memory
        self.floor = floor
        self.exponent = exponent
        self.channel_count = channels
        self.shared = shared

    @full_precision
    def forward(self, mixture: Mixture, state: State = None) -> tuple[Mixture, State]:
        filterbank = GammatoneFilterbank(mixture, self.channel_count)
        bin_energy = power(mixture.spectrum)
        energy = filterbank.compute_channel_energy(bin_energy.sum(1, keepdim=True) if self.shared else bin_energy)
        mean_energy, state = smooth_exponentially(energy, self.time_constant, mixture.stft, state)
        onset_energy = torch.maximum(energy - mean_energy, torch.minimum(self.floor * mean_energy, energy))
        gain = make_safe_denominator(onset_energy / make_safe_denominator(energy)) ** self.exponent
        spectrum = mixture.spectrum * filterbank.interpolate_to_bins(gain)
        return Mixture(spectrum, mixture.array, mixture.lengths, mixture.stft), state
