"""Binaural output that preserves each talker's interaural time and level differences."""

from dataclasses import replace
from typing import Literal

import torch
from einops import rearrange
from pydantic import NonNegativeFloat, PositiveInt
from torch import Tensor

from jointnet.extract.auditory import GammatoneFilterbank, smooth_exponentially
from jointnet.layers import Extractor, State, register
from jointnet.spatial import Array, Directions, Mixture, Signal, Streams
from jointnet.spatial.numerics import full_precision, make_safe_denominator, power
from jointnet.utils.validation import UnitInterval

LINEAR_ASPECT_RATIO = 0.1
"""An array whose extent in y is below this fraction of its extent in x is treated as a line along x."""
FRONT_BIAS = 0.01
"""Breaks ties between microphones on the same side in favour of the front one."""
MIN_POWER_GAIN = 1e-6


def select_ear_mics(array: Array) -> Tensor:
    """Return the indices (batch, 2) of the leftmost and rightmost valid microphones.

    The listener faces +x, or +y if the array lies along x.
    """
    x = array.positions[..., 0]
    y = array.positions[..., 1]

    def mask_invalid(values: Tensor) -> Tensor:
        return torch.where(array.channel_mask, values, -torch.inf)

    def compute_extent(coordinates: Tensor) -> Tensor:
        return mask_invalid(coordinates).amax(-1, keepdim=True) + mask_invalid(-coordinates).amax(-1, keepdim=True)

    lies_along_x = compute_extent(y) < LINEAR_ASPECT_RATIO * compute_extent(x)
    leftward, forward = torch.where(lies_along_x, torch.stack([-x, y]), torch.stack([y, x]))
    return torch.stack([mask_invalid(side * leftward + FRONT_BIAS * forward).argmax(-1) for side in (1, -1)], 1)


def gather_ear_channels(mixture: Mixture, directions: Directions) -> tuple[Tensor, Tensor]:
    """Return the ears' spectra (batch, 1, 2, freq, frame) and steering vectors (batch, talker, 2, freq, frame or 1)."""
    ear_index = torch.arange(len(mixture.lengths), device=mixture.device)[:, None], select_ear_mics(mixture.array)
    steering = directions.steering(mixture.array, mixture.frequencies).movedim(-1, 1)[ear_index]
    steering = rearrange(steering, "batch ear talker block freq -> batch talker ear freq block")
    return mixture.spectrum[ear_index][:, None], directions.expand_to_frames(steering, mixture.spectrum.shape[-1])


@register("extractor", "stereo")
class Stereo(Extractor):
    """Converts each mono stream to a left and a right channel, with no look-ahead (after Togami et al., 2024).

    With `cues: heard`, both ears' signals get the same gain per gammatone channel: the stream's level relative to the
    reference microphone's, over `memory` seconds. Residual interference keeps its spatial position. With
    `cues: steered`, the stream is filtered by the steering vector, which keeps a beamformer's full noise reduction but
    moves residual interference to the talker's position. `ambience` is the gain of the rest of the scene.
    """

    needs_streams = True
    lookahead = 0.0

    def __init__(
        self,
        cues: Literal["heard", "steered"] = "heard",
        ambience: UnitInterval = 0.0,
        memory: NonNegativeFloat = 0.0,
        channels: PositiveInt = 64,
    ) -> None:
        super().__init__()
        self.cues = cues
        self.ambience = ambience
        self.time_constant = memory
        self.channel_count = channels

    @full_precision
    def forward(
        self, mixture: Mixture, directions: Directions, streams: Streams | None = None, state: State = None
    ) -> tuple[Streams, State]:
        assert streams is not None
        ear_spectra, steering = gather_ear_channels(mixture, directions)
        mono_spectrum = streams.speech_signal.spectrum.mean(2)
        if self.cues == "steered":
            binaural = steering * mono_spectrum[:, :, None]
        else:
            filterbank = GammatoneFilterbank(mixture, self.channel_count)
            energy = filterbank.compute_channel_energy(power(torch.cat([mono_spectrum, mixture.reference.spectrum], 1)))
            energy, state = smooth_exponentially(energy, self.time_constant, mixture.stft, state)
            power_gain = (energy[:, :-1] / make_safe_denominator(energy[:, -1:])).clamp(MIN_POWER_GAIN, 1)
            binaural = ear_spectra * filterbank.interpolate_to_bins(power_gain.sqrt())[:, :, None]
        spectrum = binaural + self.ambience * (ear_spectra - binaural)
        return replace(
            streams, signal=Signal(spectrum, mixture.lengths, mixture.stft), source=streams.speech_signal
        ), state
