"""The interfaces of the front-end stages. Every stage maps (input, state) to (output, state)."""

import math
from dataclasses import replace
from typing import Any

from torch import Tensor, nn

from jointnet.spatial import Directions, Mixture, Signal, Streams

State = Any
"""The streaming state of a causal stage, held by the caller. It is None at the start of a stream, and offline."""


class Stage(nn.Module):
    lookahead: float = math.inf
    """The seconds of future input that an output depends on; infinite if it depends on the whole utterance."""
    block_frames: int = 1
    """A causal stage accepts any whole number of blocks of this many STFT frames per call."""
    needs_geometry = True
    """False for a stage that works from the signals alone."""
    carries_state = True
    """False for a stage that has a bounded look-ahead, but still cannot process its input incrementally."""
    max_lr: float = math.inf
    """The maximum learning rate, unless the config sets a rate for this stage."""


class Filter(Stage):
    """Transforms the microphone signals, and preserves the microphone axis."""

    needs_geometry = False

    def forward(self, mixture: Mixture, state: State = None) -> tuple[Mixture, State]:
        raise NotImplementedError

    def refine(self, mixture: Mixture, dry_power: Tensor) -> Mixture:
        """Filter again in a later pass, given the talkers' power (batch, freq, frame) from the previous pass."""
        return self(mixture)[0]


class Localizer(Stage):
    """Estimates the talkers' directions of arrival (DOAs) and activity."""

    talkers: int
    """The number of talker slots in its output."""

    def __call__(self, mixture: Mixture, state: State = None) -> tuple[Directions, State]:
        """Run `forward`, and clamp the azimuths to the array's sectors."""
        directions, state = super().__call__(mixture, state)
        return replace(directions.clamp_to_prior(mixture.array), is_oracle=False), state

    def forward(self, mixture: Mixture, state: State = None) -> tuple[Directions, State]:
        raise NotImplementedError

    def refine(self, mixture: Mixture, directions: Directions, speech: Signal) -> Directions:
        """Re-estimate the selected slots in a later pass, given their streams (batch, talker, channel, ...)."""
        return directions


class Extractor(Stage):
    """One element of an extractor chain. `streams` is the previous element's output, or None for the first."""

    needs_streams = False
    needs_masks = False
    gives_masks = False
    is_steered = False
    """Whether stream k is by construction the talker of slot k of the directions.

    Without a localizer, a chain with no steered extractor is a blind separator, and is trained with PIT.
    """
    needs_turns = False
    """Whether it distinguishes talkers by their activity over time (a diarization), and not by their DOAs."""

    def forward(
        self, mixture: Mixture, directions: Directions, streams: Streams | None = None, state: State = None
    ) -> tuple[Streams, State]:
        raise NotImplementedError

    def get_mask_logits(self, streams: Streams | None) -> Tensor:
        """Return the mask logits of `streams`, for a subclass with `needs_masks`."""
        if streams is None or streams.mask_logits is None:
            raise ValueError(f"{type(self).__name__} requires streams with mask_logits, such as a MaskNetwork's.")
        return streams.mask_logits
