"""Multi-talker word error rates of whole recordings, computed by meeteval."""

from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any

from meeteval.io import SegLST
from meeteval.wer import cp_word_error_rate, greedy_orc_word_error_rate
from meeteval.wer.wer.time_constrained import tcp_word_error_rate

COLLAR_SECONDS = 5
METRICS: dict[str, Callable[[SegLST, SegLST], Any]] = {
    "cpWER": cp_word_error_rate,
    "ORC-WER": greedy_orc_word_error_rate,
    "tcpWER": partial(tcp_word_error_rate, collar=COLLAR_SECONDS),
}
SEGLST_KEYS = "session_id", "speaker", "start_time", "end_time"
Entries = list[dict[str, Any]]
"""SegLST entries."""


def convert_to_seglst(segments: Iterable[Mapping[str, Any]], normalize: Callable[[str], str]) -> Entries:
    """Return the segments sorted by start time, with normalized words. Segments without words are dropped."""
    entries = [
        {key: segment[key] for key in SEGLST_KEYS} | {"words": normalize(segment["words"])} for segment in segments
    ]
    return sorted((entry for entry in entries if entry["words"]), key=lambda entry: entry["start_time"])


def _count_words(entries: Entries) -> int:
    return sum(len(entry["words"].split()) for entry in entries)


def count_meeting_errors(reference: Entries, hypothesis: Entries) -> dict[str, tuple[int, int]]:
    """Return (error count, reference word count) by metric, for one recording.

    meeteval rejects an empty side, so an empty hypothesis is counted here as deletions, and an empty reference as
    insertions.
    """
    reference_word_count = _count_words(reference)
    hypothesis_word_count = _count_words(hypothesis)
    if not reference_word_count or not hypothesis_word_count:
        return dict.fromkeys(METRICS, (reference_word_count + hypothesis_word_count, reference_word_count))
    return {
        name: (compute_metric(SegLST(reference), SegLST(hypothesis)).errors, reference_word_count)
        for name, compute_metric in METRICS.items()
    }
