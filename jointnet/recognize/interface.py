"""The interfaces of recognizers and of their heads."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from jointnet.layers import Stage, State
from jointnet.recognize.search import Beam, Search
from jointnet.recognize.tokens import Vocabulary
from jointnet.recognize.words import Emission, Word, group_words
from jointnet.spatial import Signal
from jointnet.utils.errors import UserError

Tokens = Sequence[Sequence[int]]
"""One sequence of token ids per stream."""


@dataclass(frozen=True, eq=False)
class Encoded:
    """The output of a recognizer's encoder."""

    features: Tensor
    """(stream, frame, width), zero in the padding."""
    lengths: Tensor
    """(stream,): the frame counts, on the CPU."""

    def select(self, streams: Sequence[int]) -> "Encoded":
        """Select streams by index, in the given order."""
        indices = torch.tensor(streams, dtype=torch.long)
        return Encoded(self.features[indices.to(self.features.device, non_blocking=True)], self.lengths[indices])


def pad_tokens(tokens: Tokens, device: torch.device) -> tuple[Tensor, Tensor]:
    """Return the tokens (stream, token) padded with blanks, and their lengths (stream,) on the CPU."""
    padded = pad_sequence([torch.tensor(sequence, dtype=torch.long) for sequence in tokens], batch_first=True)
    return padded.to(device, non_blocking=True), torch.tensor([len(sequence) for sequence in tokens])


class Head(nn.Module):
    """Maps encoder frames to tokens. Its registered name is also the name of its loss term."""

    carries_state = True
    """Whether `emit` can continue from the state of its previous call."""
    max_loss_frames: float = math.inf
    """The maximum length of a stream in `loss`, in encoder frames. Decoding has no limit."""

    def count_required_frames(self, tokens: Sequence[int]) -> int:
        """Return the minimum number of encoder frames that can be aligned with `tokens`."""
        raise NotImplementedError

    def loss(self, encoded: Encoded, tokens: Tokens) -> Tensor:
        """Compute the negative log-likelihood (stream,) of `tokens`."""
        raise NotImplementedError

    def emit(self, encoded: Encoded, state: State = None) -> tuple[list[list[Emission]], State]:
        """Decode every stream greedily. Frame indices are relative to the start of `encoded`."""
        raise NotImplementedError

    def best_tokens(self, encoded: Encoded, state: State = None) -> tuple[Tensor, State]:
        """Return the tokens of `emit` as a tensor (stream, step) with blanks between them, as the ONNX export needs."""
        raise NotImplementedError("it decodes with a search in Python")

    def search_stream(self, features: Tensor, beam: Beam) -> list[Emission]:
        """Run beam search over the `features` (frame, width) of one stream."""
        raise UserError("search: this recognizer supports only greedy decoding. Unset search.beam and search.lm.")

    def search(self, encoded: Encoded, beam: Beam) -> list[list[Emission]]:
        streams = zip(encoded.features, encoded.lengths.tolist(), strict=True)
        return [self.search_stream(features[:length], beam) for features, length in streams]

    def decode(self, encoded: Encoded, state: State = None) -> tuple[list[list[int]], State]:
        """Return the token ids of `emit`."""
        emissions, state = self.emit(encoded, state)
        return [[emission.token for emission in stream] for stream in emissions], state


class Recognizer(Stage):
    """Encodes mono streams (stream, sample). The first of its `heads` is used for decoding."""

    tokenizer: Vocabulary
    heads: nn.ModuleDict
    frame_seconds: float
    search = Search()
    """The decoding settings, which a bundle does not store."""
    runs_code = False
    """Whether loading it executes code from its `source` directory."""

    def forward(self, signal: Signal, state: State = None) -> tuple[Encoded, State]:
        raise NotImplementedError

    def head(self, name: str) -> Head:
        head = self.heads[name]
        assert isinstance(head, Head)
        return head

    @property
    def decoder(self) -> Head:
        return self.head(next(iter(self.heads)))

    def get_pinned_settings(self) -> dict[str, Any]:
        """Return the settings that a bundle overrides so that an external model resolves to the same weights."""
        return {}

    def words(self, encoded: Encoded) -> list[list[Word]]:
        """Decode every stream to words with times, using the settings in `search`."""
        if self.search.size == 1 and self.search.lm is None:
            emissions, _ = self.decoder.emit(encoded)
        else:
            emissions = self.decoder.search(encoded, Beam(self.search, self.tokenizer))
        return [group_words(stream, self.tokenizer, self.frame_seconds) for stream in emissions]

    def decode(self, encoded: Encoded) -> list[str]:
        """Decode every stream to text."""
        return [" ".join(word.text for word in words) for words in self.words(encoded)]
