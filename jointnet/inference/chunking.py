"""Splitting a long recording into chunks that overlap by their context."""

from itertools import pairwise
from typing import NamedTuple

from jointnet.inference.vad import VAD_FRAME_SAMPLES
from jointnet.io.audio import SAMPLE_RATE
from jointnet.spatial.numerics import ceil_divide

MAX_UNCHUNKED_SAMPLES = 20 * SAMPLE_RATE
MAX_BLIND_UNCHUNKED_SAMPLES = 14 * SAMPLE_RATE
"""For a model without geometry, which compares all blocks of a chunk and has trained on no longer ones."""
CHUNK_HOP_SAMPLES = 6 * SAMPLE_RATE
CHUNK_CONTEXT_SAMPLES = 3 * SAMPLE_RATE // 2


class Chunk(NamedTuple):
    padded_range: range
    """The samples that the model is given: `output_range` and the context on both sides."""
    output_range: range
    """The samples for which its output is used. The output ranges of a recording's chunks tile it."""


def _make_chunks(boundaries: list[int], context_samples: int, limits: range) -> list[Chunk]:
    return [
        Chunk(
            range(max(limits.start, start - context_samples), min(end + context_samples, limits.stop)),
            range(start, end),
        )
        for start, end in pairwise(boundaries)
    ]


def split_recording(sample_count: int, max_unchunked_samples: int = MAX_UNCHUNKED_SAMPLES) -> list[Chunk]:
    """Return one chunk up to `max_unchunked_samples`, else even chunks of about `CHUNK_HOP_SAMPLES` or less."""
    chunk_count = 1 if sample_count <= max_unchunked_samples else ceil_divide(sample_count, CHUNK_HOP_SAMPLES)
    starts = [
        sample_count * index // chunk_count // VAD_FRAME_SAMPLES * VAD_FRAME_SAMPLES for index in range(chunk_count)
    ]
    return _make_chunks([*starts, sample_count], CHUNK_CONTEXT_SAMPLES, range(sample_count))


def bisect_chunk(chunk: Chunk) -> list[Chunk]:
    """Return the two halves, with two thirds of the context, or nothing if `chunk` is already a half."""
    output_range = chunk.output_range
    if len(output_range) <= CHUNK_HOP_SAMPLES // 2 + VAD_FRAME_SAMPLES:
        return []
    middle = output_range.start + len(output_range) // (2 * VAD_FRAME_SAMPLES) * VAD_FRAME_SAMPLES
    return _make_chunks(
        [output_range.start, middle, output_range.stop], CHUNK_CONTEXT_SAMPLES * 2 // 3, chunk.padded_range
    )
