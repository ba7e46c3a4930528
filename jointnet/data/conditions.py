"""The acoustic conditions of an example, by which scores are broken down."""

import math
from collections.abc import Sequence

import numpy as np

from jointnet.data.clips import Clip
from jointnet.data.scenes import Scene


def _compute_overlap_percent(spans: Sequence[tuple[float, float]]) -> float:
    """The time with two or more active talkers, as a percentage of the time with any."""
    starts, ends = np.reshape(spans, (-1, 2)).T
    boundaries = np.unique(spans)
    active_counts = ((starts <= boundaries[:-1, None]) & (boundaries[:-1, None] < ends)).sum(1)
    durations = np.diff(boundaries)
    if not active_counts.any():
        return math.nan
    return 100 * durations[active_counts > 1].sum() / durations[active_counts > 0].sum()


def get_conditions(example: Scene | Clip) -> dict[str, float]:
    """`snr` in dB, `rt60` in seconds and `overlap` in percent, where they are known."""
    if isinstance(example, Clip):
        conditions = {"snr": example.snr, "rt60": example.rt60}
        spans = [span for talker in example.talkers for span in talker.spans]
    else:
        conditions = {"snr": example.acoustics.snr, "rt60": example.acoustics.rt60}
        spans = [span for turn in example.turns for span in turn.spans]
    conditions["overlap"] = _compute_overlap_percent(spans)
    return {name: float(value) for name, value in conditions.items() if value is not None and math.isfinite(value)}
