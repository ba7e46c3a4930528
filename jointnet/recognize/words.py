"""Grouping of decoded tokens into words with times and confidences."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from jointnet.recognize.tokens import Vocabulary, normalize_text


class Emission(NamedTuple):
    """A decoded token, aligned with the encoder frames [start, end)."""

    token: int
    start: int
    end: int
    probability: float


class Word(NamedTuple):
    """A decoded word. `start` and `end` are in seconds."""

    text: str
    start: float
    end: float
    confidence: float
    """The product of its tokens' probabilities."""


def group_words(emissions: Sequence[Emission], vocabulary: Vocabulary, frame_seconds: float) -> list[Word]:
    groups: list[list[Emission]] = []
    for emission in emissions:
        if not groups or vocabulary.starts_word(emission.token):
            groups.append([])
        groups[-1].append(emission)
    words = []
    for group in groups:
        if text := vocabulary.decode([emission.token for emission in group]):
            # Space and punctuation tokens are aligned with pauses, so they do not count towards the word's times.
            spoken = [emission for emission in group if normalize_text(vocabulary.decode([emission.token]))] or group
            start = spoken[0].start
            end = max(spoken[-1].end, start + 1)
            confidence = math.prod(emission.probability for emission in spoken)
            words.append(Word(text, start * frame_seconds, end * frame_seconds, confidence))
    return words
