"""Endpointing: a live utterance is decoded incrementally from its slot's activation to its endpoint."""

import torch
from torch import Tensor

from jointnet.io.audio import SAMPLE_RATE
from jointnet.layers import State
from jointnet.recognize import Emission, Recognizer
from jointnet.recognize.words import group_words
from jointnet.spatial import Signal

MIN_PAUSE_SAMPLES = round(0.4 * SAMPLE_RATE)
"""A slot that has been inactive this long is paused."""
PAUSED_TIMEOUT_SAMPLES = round(0.8 * SAMPLE_RATE)
ACTIVE_TIMEOUT_SAMPLES = 4 * SAMPLE_RATE
"""The time without a token that ends an utterance, while its slot is paused and while it is not."""
LONG_UTTERANCE_SAMPLES = 30 * SAMPLE_RATE
"""Beyond this length, the timeout is `MIN_PAUSE_SAMPLES`."""


class Utterance:
    """Times are sample indices in the stream. Each utterance starts from an empty recognizer state."""

    def __init__(self, speaker_index: int, start: int, recognizer: Recognizer | None) -> None:
        self.speaker_index = speaker_index
        self.recognizer = recognizer
        self.start = start
        self.end = start
        self.last_active_time = start
        self.words = ""
        self._last_token_time = start
        self._emissions: list[Emission] = []
        self._pending: list[Tensor] = []
        self._encoder_state: State = None
        self._head_state: State = None

    def append_samples(self, samples: Tensor, is_last: bool = False) -> None:
        """Decode the recognizer chunks that `samples` complete, and with `is_last` the remainder too."""
        self.end += len(samples)
        if self.recognizer is None:
            return
        chunk_samples = round(self.recognizer.lookahead * SAMPLE_RATE)
        pending = torch.cat([*self._pending, samples])
        ready_count = len(pending) if is_last else len(pending) // chunk_samples * chunk_samples
        self._pending = [pending[ready_count:]]
        if not ready_count:
            return
        encoded, self._encoder_state = self.recognizer(Signal(pending[None, :ready_count]), self._encoder_state)
        (emissions,), self._head_state = self.recognizer.decoder.emit(encoded, self._head_state)
        if emissions:
            self._emissions += emissions
            self._last_token_time = self.end
            words = group_words(self._emissions, self.recognizer.tokenizer, self.recognizer.frame_seconds)
            self.words = " ".join(word.text for word in words)

    @property
    def is_endpoint(self) -> bool:
        is_paused = self.end - self.last_active_time >= MIN_PAUSE_SAMPLES
        if self.recognizer is None:
            return is_paused
        if self.end - self.start > LONG_UTTERANCE_SAMPLES:
            timeout = MIN_PAUSE_SAMPLES
        else:
            timeout = PAUSED_TIMEOUT_SAMPLES if is_paused else ACTIVE_TIMEOUT_SAMPLES
        return self.end - self._last_token_time >= timeout
