"""The interface of pretrained backends, and the padding and vocabulary logic that they share."""

from collections.abc import Callable, Sequence
from functools import cached_property

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from jointnet.recognize.interface import Encoded
from jointnet.recognize.tokens import Vocabulary, normalize_target
from jointnet.spatial.control import is_exporting, longest, scan
from jointnet.spatial.numerics import make_length_mask

MIN_INPUT_SAMPLES = 1600
"""Shorter input is zero-padded to this length, which covers the receptive field of the encoders' first layers."""


class Backend(nn.Module):
    """Adapts another library's network to the `Recognizer` interface."""

    network: nn.Module
    vocabulary: Vocabulary
    heads: nn.ModuleDict
    frame_seconds: float

    @property
    def layers(self) -> Sequence[nn.Module]:
        """The encoder layers, from input to output."""
        raise NotImplementedError

    def forward(self, waveform: Tensor, lengths: Tensor) -> Encoded:
        """Encode zero-padded `waveform` (stream, sample)."""
        raise NotImplementedError


def pad_to_min_length(waveform: Tensor) -> Tensor:
    return F.pad(waveform, (0, max(0, MIN_INPUT_SAMPLES - waveform.shape[-1])))


def _encode_sequentially(encode: Callable[[Tensor], Tensor], waveform: Tensor, lengths: Tensor) -> Encoded:
    """Encode one stream at a time, in a loop that the ONNX export can trace."""

    def encode_stream(flat_features: Tensor, samples: Tensor, length: Tensor) -> tuple[Tensor, list[Tensor]]:
        features = encode(pad_to_min_length(samples[None, : longest(length)]))[0]
        return torch.cat([flat_features, features.flatten()]), [torch.full((), len(features))]

    flat_features, (frame_counts,) = scan(encode_stream, torch.zeros(0), waveform, lengths)
    frame_mask = make_length_mask(frame_counts, longest(frame_counts), waveform.device)
    packed = flat_features.view(longest(frame_counts.sum()), -1)
    padded = packed[frame_mask.flatten().cumsum(0).view_as(frame_mask) - 1]
    return Encoded(padded * frame_mask[..., None], frame_counts)


def encode_without_padding(encode: Callable[[Tensor], Tensor], waveform: Tensor, lengths: Tensor) -> Encoded:
    """Run an encoder whose output depends on padding, batching only streams of equal length."""
    if is_exporting():
        return _encode_sequentially(encode, waveform, lengths)
    features_by_stream: dict[int, Tensor] = {}
    for length in lengths.unique().tolist():
        streams = (lengths == length).nonzero()[:, 0].tolist()
        features_by_stream.update(zip(streams, encode(pad_to_min_length(waveform[streams, :length])), strict=True))
    features = [features_by_stream[stream] for stream in range(len(lengths))]
    return Encoded(pad_sequence(features, batch_first=True), torch.tensor(list(map(len, features))))


class ExternalCtcVocabulary(Vocabulary):
    """Another library's CTC vocabulary, with its ids rotated so that the blank is 0.

    `tokenize` returns that library's ids, with `unknown_id` for characters outside the vocabulary. It receives
    upper-case text if the vocabulary has no lower case. `word_delimiter` marks the start of a word in `pieces`.
    """

    def __init__(
        self,
        pieces: Sequence[str],
        tokenize: Callable[[str], list[int]],
        blank_id: int,
        unknown_id: int | None,
        word_delimiter: str = "▁",
    ) -> None:
        self._tokenize = tokenize
        self._blank_id = blank_id
        self._unknown_id = unknown_id
        texts = [
            "" if piece[:1] + piece[-1:] in ("<>", "[]") else piece.replace(word_delimiter, " ") for piece in pieces
        ]
        self._pieces = texts[blank_id:] + texts[:blank_id]

    def __len__(self) -> int:
        return len(self._pieces)

    @cached_property
    def _is_upper_case(self) -> bool:
        return not any(map(str.islower, self._pieces))

    def move_blank_to_front(self, logits: Tensor) -> Tensor:
        return logits.roll(-self._blank_id, -1)

    def _get_external_ids(self, text: str) -> list[int]:
        return self._tokenize(text.upper() if self._is_upper_case else text)

    def _covers(self, character: str) -> bool:
        token_ids = self._get_external_ids(character)
        return bool(token_ids) and self._unknown_id not in token_ids

    def encode(self, text: str) -> list[int]:
        return [(token - self._blank_id) % len(self) for token in self._get_external_ids(normalize_target(text))]

    def find_missing_characters(self, text: str) -> list[str]:
        characters = set(normalize_target(text)) - {" "}
        return sorted(character for character in characters if not self._covers(character))

    def decode(self, tokens: Sequence[int]) -> str:
        text = " ".join("".join(self._pieces[token] for token in tokens).split())
        return text.lower() if self._is_upper_case else text

    def starts_word(self, token: int) -> bool:
        return self._pieces[token].startswith(" ")

    def list_token_texts(self) -> list[str]:
        return [piece.lower() if self._is_upper_case else piece for piece in self._pieces]
