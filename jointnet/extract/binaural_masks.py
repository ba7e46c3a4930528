"""Masks from inter-channel differences: PDCW, coherent-to-diffuse ratio (CDR) and equalization-cancellation.

All are causal and have no trainable parameters. They accept any number of microphones, and use the array's steering
vectors.
"""

import math
from dataclasses import replace
from typing import Annotated

import torch
import torch.nn.functional as F
from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt
from torch import Tensor

from jointnet.extract.auditory import GammatoneFilterbank, smooth_exponentially
from jointnet.extract.beamformers import DelayAndSum
from jointnet.extract.talker_axis import compress_mask, compute_log_activity, compute_talker_posteriors
from jointnet.layers import Extractor, State, register
from jointnet.spatial import Directions, Mixture, Streams
from jointnet.spatial.array import SPEED_OF_SOUND
from jointnet.spatial.covariance import apply_weights, compute_trace
from jointnet.spatial.numerics import full_precision, make_safe_denominator, normalize_complex, power
from jointnet.utils.validation import UnitInterval

MASK_FLOOR = 1e-4
MISMATCH_FLOOR = 1e-4
"""A smaller fraction of a bin's energy is uninformative, as at low frequencies, where all steering vectors agree."""


class RatioMaskExtractor(Extractor):
    """Scales the previous stream, or else a delay-and-sum beam, by a ratio mask mapped to [`floor`, 1]."""

    gives_masks = True
    is_steered = True
    lookahead = 0.0

    def __init__(self, floor: float) -> None:
        super().__init__()
        self.floor = floor

    def estimate_masks(self, mixture: Mixture, directions: Directions, state: State) -> tuple[Tensor, State]:
        """Return each talker's ratio mask (batch, talker, freq, frame) in [0, 1], and the next state."""
        raise NotImplementedError

    def forward(
        self, mixture: Mixture, directions: Directions, streams: Streams | None = None, state: State = None
    ) -> tuple[Streams, State]:
        masks, state = self.estimate_masks(mixture, directions, state)
        streams = streams or DelayAndSum()(mixture, directions)[0]
        mask_logits = torch.logit(compress_mask(masks, MASK_FLOOR))
        return replace(streams.apply_gain(self.floor + (1 - self.floor) * masks), mask_logits=mask_logits), state


@register("extractor", "pdcw")
class Pdcw(RatioMaskExtractor):
    """Phase-difference channel weighting (Kim, Kumar, Raj and Stern, 2009).

    A bin is selected if its inter-channel delays differ from the talker's by less than the delays of a source `reach`
    degrees off broadside. `sharpness` is the slope of that soft threshold. A gammatone channel's gain is the selected
    fraction of its magnitude, smoothed over `memory` seconds.
    """

    def __init__(
        self,
        reach: Annotated[float, Field(gt=0, le=90)] = 25.0,
        sharpness: PositiveFloat = 4.0,
        memory: NonNegativeFloat = 0.0,
        floor: UnitInterval = 0.1,
        channels: PositiveInt = 40,
    ) -> None:
        super().__init__(floor)
        self.max_angle_rad = math.radians(reach)
        self.sharpness = sharpness
        self.time_constant = memory
        self.channel_count = channels

    def _compute_mismatch_threshold(self, mixture: Mixture) -> Tensor:
        """Return (batch, freq): the mean over microphone pairs of 1 − cos of the allowed phase error, at most π / 2."""
        positions = mixture.array.positions
        channel_mask = mixture.array.channel_mask
        pair_mask = channel_mask[:, :, None] & channel_mask[:, None]
        spacing = (positions[:, :, None] - positions[:, None]).norm(dim=-1) * pair_mask
        delays = spacing.flatten(1) * (math.sin(self.max_angle_rad) / SPEED_OF_SOUND)
        phase = (math.tau * mixture.frequencies[:, None] * delays[:, None]).clamp(max=math.pi / 2)
        return 2 * (phase / 2).sin().square().sum(-1) * mixture.array.isotropic_similarity[:, None].square()

    @full_precision
    def estimate_masks(self, mixture: Mixture, directions: Directions, state: State) -> tuple[Tensor, State]:
        energy = power(mixture.spectrum)
        inverse_magnitude = make_safe_denominator(energy).rsqrt()
        inverse_mic_count = mixture.array.isotropic_similarity[:, None, None, None, None]
        steering = normalize_complex(directions.steering(mixture.array, mixture.frequencies)) * inverse_mic_count
        mismatch = 1 - power(apply_weights(steering, mixture.spectrum * inverse_magnitude, directions.block_frames))
        threshold = self._compute_mismatch_threshold(mixture)[:, None, :, None]
        log_excess = (F.relu(mismatch) + MISMATCH_FLOOR).log() - (threshold + 2 * MISMATCH_FLOOR).log()
        magnitude = (energy * inverse_magnitude).sum(1, keepdim=True)
        selected_magnitude = (-self.sharpness * log_excess).sigmoid() * magnitude
        filterbank = GammatoneFilterbank(mixture, self.channel_count)
        channel_sums = filterbank.responses @ torch.cat([selected_magnitude, magnitude], 1)
        channel_sums, state = smooth_exponentially(channel_sums, self.time_constant, mixture.stft, state)
        return filterbank.interpolate_to_bins(channel_sums[:, :-1] / make_safe_denominator(channel_sums[:, -1:])), state


def compute_cancellation_residuals(mixture: Mixture, directions: Directions) -> Tensor:
    """Return (2, batch, talker, freq, frame): the energy that remains with each talker's steering vector projected out,
    and the energy that would remain of a diffuse field with the mixture's energy."""
    steering = normalize_complex(directions.steering(mixture.array, mixture.frequencies), -1)
    coherence = mixture.array.compute_diffuse_coherence(mixture.frequencies)
    coherence = (coherence / make_safe_denominator(compute_trace(coherence))).to(steering.dtype)
    diffuse_gain = (steering.conj() * (coherence[:, None, None] * steering[..., None, :]).sum(-1)).sum(-1).real.mT
    energy = power(mixture.spectrum).sum(1, keepdim=True)
    residual = F.relu(energy - power(apply_weights(steering, mixture.spectrum, directions.block_frames)))
    diffuse_fraction = directions.expand_to_frames(F.relu(1 - diffuse_gain), energy.shape[-1]) + MISMATCH_FLOOR
    return torch.stack([residual, energy * diffuse_fraction])


@register("extractor", "cdr")
class CoherenceWeighting(RatioMaskExtractor):
    """The Wiener gain CDR / (CDR + `caution`) of the coherent-to-diffuse ratio (Schwarz and Kellermann, 2015).

    Each bin is modelled as a wave from the talker's DOA plus a diffuse field, over the last `memory` seconds.
    """

    def __init__(
        self, memory: NonNegativeFloat = 0.04, caution: PositiveFloat = 1.0, floor: UnitInterval = 0.1
    ) -> None:
        super().__init__(floor)
        self.time_constant = memory
        self.oversubtraction = caution

    @full_precision
    def estimate_masks(self, mixture: Mixture, directions: Directions, state: State) -> tuple[Tensor, State]:
        residuals = compute_cancellation_residuals(mixture, directions)
        (residual, diffuse_residual), state = smooth_exponentially(residuals, self.time_constant, mixture.stft, state)
        coherent_energy = F.relu(diffuse_residual - residual)
        return coherent_energy / make_safe_denominator(coherent_energy + self.oversubtraction * residual), state


@register("extractor", "equalization_cancellation")
class EqualizationCancellation(RatioMaskExtractor):
    """After Durlach (1963): assigns each gammatone channel to the talker whose cancellation attenuates it most.

    The attenuation must exceed that of a diffuse field by `drop` decibels, or the channel is assigned to noise.
    """

    def __init__(
        self,
        drop: float = 0.0,
        sharpness: PositiveFloat = 2.0,
        memory: NonNegativeFloat = 0.0,
        floor: UnitInterval = 0.03,
        channels: PositiveInt = 64,
    ) -> None:
        super().__init__(floor)
        self.min_attenuation_db = drop
        self.sharpness = sharpness
        self.time_constant = memory
        self.channel_count = channels

    @full_precision
    def estimate_masks(self, mixture: Mixture, directions: Directions, state: State) -> tuple[Tensor, State]:
        filterbank = GammatoneFilterbank(mixture, self.channel_count)
        residuals = filterbank.compute_channel_energy(compute_cancellation_residuals(mixture, directions))
        (residual, diffuse_residual), state = smooth_exponentially(residuals, self.time_constant, mixture.stft, state)
        log_attenuation = -(residual / make_safe_denominator(diffuse_residual) + 10 * MISMATCH_FLOOR).log()
        margin = log_attenuation - self.min_attenuation_db * math.log(10) / 10
        logits = self.sharpness * margin + compute_log_activity(directions, margin.shape[-1])
        return filterbank.interpolate_to_bins(compute_talker_posteriors(logits)), state
