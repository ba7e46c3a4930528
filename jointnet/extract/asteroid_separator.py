"""An adapter that makes any of Asteroid's separators an extractor."""

import inspect
from typing import Any

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor

from jointnet.io.audio import SAMPLE_RATE
from jointnet.layers import Extractor, State, register
from jointnet.spatial import Directions, Mixture, Signal, Streams
from jointnet.spatial.numerics import full_precision, make_safe_denominator
from jointnet.utils.errors import UserError

MIN_SAMPLE_COUNT = 4096
"""Shorter input is zero-padded, since some separators need several of their internal chunks."""
DITHER_AMPLITUDE = 1e-4
"""A tone of this amplitude prevents all-zero frames, at which FaSNet's gradient is not finite."""


@register("extractor", "asteroid")
class AsteroidSeparator(Extractor):
    """`model` names a class of `asteroid.models`. It is built with `arguments` for one source, and run once per talker.

    The channels are first time-aligned to the talker's DOA, which identifies the target. FaSNet-TAC reads all of them.
    A single-channel separator reads the previous extractor's stream, or else the mean of the aligned channels.
    """

    is_steered = True

    def __init__(self, model: str = "FasNetTAC", arguments: dict[str, Any] | None = None) -> None:
        super().__init__()
        try:
            from asteroid import models
        except ImportError:
            raise UserError(
                "model.extractors: Asteroid is not installed. Install jointnet's extra 'asteroid'."
            ) from None
        try:
            separator_class = models.get(model)
            source_arguments = {"n_src": 1} if "n_src" in inspect.signature(separator_class).parameters else {}
            self.separator = separator_class(**{"sample_rate": SAMPLE_RATE, **source_arguments, **(arguments or {})})
        except (TypeError, ValueError) as error:
            raise UserError(
                f"model.extractors: Asteroid cannot build '{model}' ({error}). Check 'model' and 'arguments'."
            ) from None
        self.is_multichannel = getattr(self.separator, "in_channels", 1) is None

    @full_precision
    def _separate(self, waveform: Tensor) -> Tensor:
        """Map (talker, channel, sample) to (talker, sample). The separator's input has unit power."""
        sample_count = waveform.shape[-1]
        energy = waveform.square().mean((1, 2), keepdim=True)
        scale = make_safe_denominator(energy).sqrt()
        padded = F.pad(waveform / scale, (0, max(0, MIN_SAMPLE_COUNT - sample_count)))
        dither = DITHER_AMPLITUDE * torch.arange(padded.shape[-1], device=padded.device).cos()
        separated = self.separator(padded + dither)
        first_source = separated.reshape(len(waveform), -1, separated.shape[-1])[:, 0, :sample_count]
        return first_source * (scale * (energy > 0))[:, 0]

    def forward(
        self, mixture: Mixture, directions: Directions, streams: Streams | None = None, state: State = None
    ) -> tuple[Streams, State]:
        steering = directions.steering(mixture.array, mixture.frequencies)
        steering = rearrange(steering, "batch talker block freq mic -> batch talker mic freq block")
        aligned_spectrum = (
            mixture.spectrum[:, None] * directions.expand_to_frames(steering, mixture.spectrum.shape[-1]).conj()
        )
        aligned = Signal(aligned_spectrum, mixture.lengths, mixture.stft).waveform
        outputs = []
        # One example at a time, since the separators' normalization layers would include the padding.
        for example_index, length in enumerate(mixture.lengths.tolist()):
            waveform = aligned[example_index, :, mixture.array.channel_mask[example_index], :length]
            if not self.is_multichannel:
                if streams is not None:
                    waveform = streams.signal.waveform[example_index, ..., :length]
                waveform = waveform.mean(1, keepdim=True)
            outputs.append(F.pad(self._separate(waveform), (0, aligned.shape[-1] - length)))
        return Streams(Signal(torch.stack(outputs)[:, :, None], mixture.lengths, mixture.stft)), None
