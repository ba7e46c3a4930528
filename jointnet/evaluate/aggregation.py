"""Per-example scores as sums and counts, and their aggregation."""

import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np


class Metric(NamedTuple):
    label: str
    unit: str
    lower_is_better: bool = False
    digits: int = 1
    """The decimal places to display."""

    @property
    def heading(self) -> str:
        return f"{self.label}, {self.unit}" if self.unit else self.label


METRICS = {
    "cpwer": Metric("cpWER", "%", lower_is_better=True),
    "wer": Metric("WER", "%", lower_is_better=True),
    "cer": Metric("CER", "%", lower_is_better=True),
    "angle_error": Metric("Angle error", "°", lower_is_better=True),
    "recall": Metric("Recall", "%"),
    "precision": Metric("Precision", "%"),
    "counted_right": Metric("Counting accuracy", "%"),
    "si_sdr": Metric("SI-SDR", "dB"),
    "si_sdri": Metric("SI-SDRi", "dB"),
    "mixture_si_sdr": Metric("SI-SDR of the mixture", "dB"),
    "sdr": Metric("SDR", "dB"),
    "stoi": Metric("STOI", "", digits=2),
    "pesq": Metric("PESQ", "", digits=2),
}
HEADLINES = ("cpwer", "angle_error", "si_sdr")


class Condition(NamedTuple):
    heading: str
    bin_edges: tuple[float, ...]


CONDITIONS = {
    "snr": Condition("SNR, dB", (0, 5, 10, 15, 20, 30)),
    "rt60": Condition("RT60, s", (0.2, 0.3, 0.4, 0.6, 1)),
    "gap": Condition("Angular gap, °", (15, 30, 45, 90)),
    "overlap": Condition("Overlap, %", (1, 20, 40, 60, 80)),
}


class Talker(NamedTuple):
    """A reference talker or a hypothesized one."""

    azimuth: float | None
    """In degrees; for a linear array, on the side that it reports."""
    text: str | None


@dataclass
class Score:
    """One example's. Each metric is a sum over a count, which is 0 if the model or the labels do not support it."""

    name: str
    references: list[Talker] = field(default_factory=list)
    hypotheses: list[Talker] = field(default_factory=list)
    stream_indices: list[int] = field(default_factory=list)
    """Each hypothesis's index among the output's streams."""
    sums: dict[str, float] = field(default_factory=lambda: defaultdict(float))
    counts: Counter[str] = field(default_factory=Counter)
    text_pairs: list[tuple[str, str]] = field(default_factory=list)
    """The normalized (reference, hypothesis) texts under cpWER's assignment."""
    conditions: dict[str, float] = field(default_factory=dict)

    def add_values(self, metric: str, *values: float) -> None:
        self.sums[metric] += sum(values)
        self.counts[metric] += len(values)

    def add_percentage(self, metric: str, numerator: int, denominator: int) -> None:
        self.sums[metric] += 100 * numerator
        self.counts[metric] += denominator

    @property
    def word_error_count(self) -> int:
        return round(self.sums.get("cpwer", 0) / 100)

    @property
    def word_count(self) -> int:
        return self.counts["cpwer"]


def _compute_mean(scores: Sequence[Score], metric: str) -> float | None:
    total = sum(score.sums.get(metric, 0) for score in scores)
    count = sum(score.counts[metric] for score in scores)
    return round(total / count, METRICS[metric].digits + 1) if count and math.isfinite(total) else None


def summarize_scores(scores: Sequence[Score]) -> dict[str, Any]:
    """Every metric's mean, or None, and the counts. An unmatched talker is a miss or a false alarm."""
    return {metric: _compute_mean(scores, metric) for metric in METRICS} | {
        "misses": sum(max(0, len(score.references) - len(score.hypotheses)) for score in scores),
        "false_alarms": sum(max(0, len(score.hypotheses) - len(score.references)) for score in scores),
        "examples": len(scores),
        "examples_without_text": sum(any(talker.text is None for talker in score.references) for score in scores),
        "talkers": sum(len(score.references) for score in scores),
        "words": sum(score.word_count for score in scores),
    }


def summarize_by_condition(scores: Sequence[Score]) -> dict[str, dict[str, dict[str, Any]]]:
    """For each condition that the data has, a summary per bin. A bin includes its lower edge."""
    summaries = {}
    for name, (_, edges) in CONDITIONS.items():
        labels = [f"under {edges[0]:g}", *map("{:g} to {:g}".format, edges, edges[1:]), f"from {edges[-1]:g}"]
        bins = defaultdict(list)
        for score in scores:
            if name in score.conditions:
                bins[int(np.digitize(score.conditions[name], edges))].append(score)
        if bins:
            summaries[name] = {labels[index]: summarize_scores(bins[index]) for index in sorted(bins)}
    return summaries


def tabulate_scores(scores: Sequence[Score]) -> list[dict[str, Any]]:
    """The rows of scores.csv: per example, its conditions and each measured metric's sum and count."""
    metrics = [metric for metric in METRICS if any(score.counts[metric] for score in scores)]
    return [
        {"example": score.name}
        | {name: round(score.conditions[name], 3) if name in score.conditions else "" for name in CONDITIONS}
        | {
            f"{metric}_{suffix}": round(values.get(metric, 0), 4)
            for metric in metrics
            for suffix, values in (("sum", score.sums), ("count", score.counts))
        }
        for score in sorted(scores, key=lambda score: score.name)
    ]
