"""Confidence intervals over seeds, and the significance test between two settings."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy import optimize, special

SIGNIFICANCE_LEVEL = 0.05
MIN_P_VALUE = 1e-4
"""Smaller p-values are reported as this one, since Student's distribution is only approximate that far out."""


class Estimate(NamedTuple):
    """A mean with its 95% confidence interval, if it has one."""

    mean: float
    low: float | None = None
    high: float | None = None


class Difference(NamedTuple):
    """A mean difference, with its 95% confidence interval and two-sided p-value if the data support them."""

    mean: float
    low: float | None = None
    high: float | None = None
    p: float | None = None


def _compute_half_width(samples: np.ndarray, level: float) -> float:
    """Half the width of Student's interval for the mean of `samples`, at confidence 1 - `level`."""
    standard_error = samples.std(ddof=1) / np.sqrt(len(samples))
    return float(-special.stdtrit(len(samples) - 1, level / 2) * standard_error)


def estimate_mean(values: Sequence[float], bounds: tuple[float, float] = (-np.inf, np.inf)) -> Estimate:
    """The mean over seeds, with Student's interval clipped to `bounds`. One seed gives no interval."""
    mean = float(np.mean(values))
    if len(values) < 2:
        return Estimate(mean)
    half_width = _compute_half_width(np.asarray(values), SIGNIFICANCE_LEVEL)
    return Estimate(mean, max(mean - half_width, bounds[0]), min(mean + half_width, bounds[1]))


def _linearize_ratio(totals: np.ndarray) -> np.ndarray:
    """Per-example values (seed, example) with the mean and, to first order, the variance of each seed's sum / count."""
    sums, counts = np.moveaxis(totals, -1, 0)
    mean_counts = counts.mean(1, keepdims=True)
    ratios = sums.mean(1, keepdims=True) / mean_counts
    return ratios + (sums - ratios * counts) / mean_counts


def compare_paired(totals: np.ndarray, baseline_totals: np.ndarray, max_difference: float = np.inf) -> Difference:
    """Test a metric's difference from the baseline, with both seeds and examples as random effects.

    Both arrays are (seed, example, 2), with each example's sum and count, in the same order. The interval's half-width
    is the root sum of squares of two Student half-widths, one over seeds and one over examples. Unlike a bootstrap or
    Satterthwaite's degrees of freedom, this holds its level with two or three seeds. The p-value is the level at which
    the interval touches 0. One seed or one example leaves a variance unknown, and gives neither.
    """
    differences = _linearize_ratio(totals) - _linearize_ratio(baseline_totals)
    mean = float(differences.mean())
    if min(differences.shape) < 2:
        return Difference(mean)

    def compute_half_width(level: float) -> float:
        return math.hypot(*(_compute_half_width(differences.mean(axis), level) for axis in (0, 1)))

    # Where few examples differ at all, their mean is far from normal, and a sign test's smallest p-value is the limit.
    changed_example_count = int((totals != baseline_totals).any((0, 2)).sum())
    p_value = float(np.clip(0.5 ** (changed_example_count - 1), MIN_P_VALUE, 1))
    if compute_half_width(1) >= abs(mean):
        p_value = 1.0
    elif compute_half_width(p_value) > abs(mean):
        p_value = optimize.brentq(lambda level: compute_half_width(level) - abs(mean), p_value, 1)
    half_width = compute_half_width(SIGNIFICANCE_LEVEL)
    return Difference(mean, max(mean - half_width, -max_difference), min(mean + half_width, max_difference), p_value)


def adjust_p_values(p_values: Sequence[float]) -> list[float]:
    """Holm's step-down correction, which bounds the probability of any false positive among the tests."""
    order = np.argsort(p_values)
    adjusted = np.empty(len(order))
    adjusted[order] = np.maximum.accumulate(np.asarray(p_values)[order] * np.arange(len(order), 0, -1))
    return adjusted.clip(max=1).tolist()
