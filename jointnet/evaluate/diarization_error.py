"""The diarization error rate (DER) of the NIST Rich Transcription evaluations, with overlapped speech scored."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from scipy.optimize import linear_sum_assignment

DER_COLLAR_SECONDS = 0.25
"""The unscored time on each side of every boundary of a reference segment."""
Segments = Sequence[Mapping[str, Any]]
Interval = tuple[float, float]


def _mark_covered_times(intervals: Sequence[Interval], times: np.ndarray) -> np.ndarray:
    """Return whether each of `times` lies in any of `intervals`."""
    starts, ends = np.sort(np.reshape(intervals, (-1, 2)), axis=0).T
    return np.searchsorted(starts, times, "right") > np.searchsorted(ends, times, "right")


def _compute_speaker_activity(segments: Segments, times: np.ndarray) -> np.ndarray:
    """Return (speaker, time) booleans."""
    intervals_by_speaker = defaultdict(list)
    for segment in segments:
        intervals_by_speaker[segment["speaker"]].append((segment["start_time"], segment["end_time"]))
    rows = [_mark_covered_times(intervals, times) for intervals in intervals_by_speaker.values()]
    return np.array(rows, dtype=bool).reshape(len(rows), len(times))


def _list_boundaries(segments: Segments) -> list[float]:
    return [segment[key] for segment in segments for key in ("start_time", "end_time")]


def measure_diarization_errors(
    reference: Segments, hypothesis: Segments, scored_from: float = 0.0, collar_seconds: float = DER_COLLAR_SECONDS
) -> tuple[float, float]:
    """Return the seconds of missed, falsely detected and confused speech, and the seconds of reference speech.

    Both are summed over speakers, from `scored_from` on, under the one-to-one speaker mapping with the fewest errors.
    """
    collars = [(time - collar_seconds, time + collar_seconds) for time in _list_boundaries(reference)]
    boundaries = np.unique([scored_from, *np.ravel(collars), *_list_boundaries([*reference, *hypothesis])])
    midpoints = (boundaries[:-1] + boundaries[1:]) / 2
    durations = np.diff(boundaries) * ((midpoints > scored_from) & ~_mark_covered_times(collars, midpoints))
    reference_activity = _compute_speaker_activity(reference, midpoints)
    hypothesis_activity = _compute_speaker_activity(hypothesis, midpoints)
    overlap_seconds = (reference_activity * durations) @ hypothesis_activity.T
    correct_seconds = overlap_seconds[linear_sum_assignment(overlap_seconds, maximize=True)].sum()
    reference_counts = reference_activity.sum(0)
    error_seconds = np.maximum(reference_counts, hypothesis_activity.sum(0)) @ durations - correct_seconds
    return max(0.0, float(error_seconds)), float(reference_counts @ durations)
