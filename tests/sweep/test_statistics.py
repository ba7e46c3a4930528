import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from jointnet.sweep.figures import find_pareto_front
from jointnet.sweep.statistics import adjust_p_values, compare_paired, estimate_mean

TRIAL_COUNT = 600
MAX_FALSE_POSITIVE_RATE = 0.07


def to_totals(values):
    return np.stack([values, np.ones_like(values)], -1)


def simulate_gaussian_scores(rng, seed_count, example_count, seed_std, example_std, residual_std):
    """One setting's (seed, example, 2), with an effect of each seed and an effect of the setting on each example."""
    seed_effects = seed_std * rng.standard_normal((seed_count, 1))
    example_effects = example_std * rng.standard_normal(example_count)
    return to_totals(seed_effects + example_effects + residual_std * rng.standard_normal((seed_count, example_count)))


def simulate_word_errors(rng, seed_count, word_counts, difficulties, seed_std):
    """One setting's cpWER totals (seed, example, 2): skewed error counts over unequal word counts."""
    logits = (
        difficulties + 0.5 * rng.standard_normal(len(word_counts)) + seed_std * rng.standard_normal((seed_count, 1))
    )
    error_counts = rng.binomial(word_counts, 1 / (1 + np.exp(-logits)))
    return np.stack(np.broadcast_arrays(100.0 * error_counts, word_counts), -1)


def test_estimate_mean_gives_students_interval():
    assert estimate_mean([1, 2, 3]) == pytest.approx((2, 2 - 4.3027 / 3**0.5, 2 + 4.3027 / 3**0.5), abs=1e-3)


def test_estimate_mean_gives_no_interval_for_one_seed():
    assert estimate_mean([4]) == (4, None, None)


@given(st.lists(st.floats(0, 100), min_size=2, max_size=5))
def test_estimate_mean_stays_within_bounds(values):
    mean, low, high = estimate_mean(values, (0, 100))
    assert 0 <= low <= mean <= high <= 100


@pytest.mark.parametrize("seed_count", [2, 3, 5])
@pytest.mark.parametrize(
    ("seed_std", "example_std", "residual_std"), [(1, 0, 0.1), (0, 1, 0.1), (0.2, 1, 0.3), (0.5, 1, 1), (0, 0, 1)]
)
def test_compare_paired_holds_its_level_for_gaussian_scores(seed_count, seed_std, example_std, residual_std):
    rng = np.random.default_rng(0)
    parameters = (seed_count, 50, seed_std, example_std, residual_std)
    p_values = [
        compare_paired(simulate_gaussian_scores(rng, *parameters), simulate_gaussian_scores(rng, *parameters)).p
        for _ in range(TRIAL_COUNT)
    ]
    assert np.mean(np.array(p_values) < 0.05) <= MAX_FALSE_POSITIVE_RATE


@pytest.mark.parametrize(
    ("seed_count", "example_count", "seed_std"), [(2, 200, 0.3), (3, 200, 0.3), (3, 10, 0), (8, 30, 0)]
)
def test_compare_paired_holds_its_level_for_word_errors(seed_count, example_count, seed_std):
    rng = np.random.default_rng(0)
    p_values = []
    for _ in range(TRIAL_COUNT):
        parameters = (seed_count, rng.integers(1, 30, example_count), rng.normal(-2.5, 1, example_count), seed_std)
        p_values.append(
            compare_paired(simulate_word_errors(rng, *parameters), simulate_word_errors(rng, *parameters)).p
        )
    assert np.mean(np.array(p_values) < 0.05) <= MAX_FALSE_POSITIVE_RATE


def test_compare_paired_detects_large_effect_with_three_seeds():
    """A shift of 8 seed standard deviations is a t of 8 * sqrt(3 / 2) = 9.8, for a critical value of 4.3."""
    rng = np.random.default_rng(0)
    p_values = []
    for _ in range(100):
        baseline, totals = (simulate_gaussian_scores(rng, 3, 200, 1, 1, 1) for _ in range(2))
        p_values.append(compare_paired(totals + np.array([8, 0]), baseline).p)
    assert np.mean(np.array(p_values) < 0.05) > 0.9


@pytest.mark.parametrize("shape", [(1, 100), (5, 1)], ids=["examples", "seeds"])
def test_compare_paired_equals_t_test_with_one_source_of_variance(shape):
    rng = np.random.default_rng(0)
    baseline = 10 * rng.standard_normal(shape)
    values = baseline + 0.15 + rng.standard_normal(shape)
    expected = stats.ttest_rel(values.ravel(), baseline.ravel())
    actual = compare_paired(*(to_totals(np.broadcast_to(scores, (5, 100))) for scores in (values, baseline)))
    assert (actual.low, actual.high, actual.p) == pytest.approx((*expected.confidence_interval(), expected.pvalue))


def test_compare_paired_gives_difference_of_pooled_ratios():
    totals = np.array([[[100, 1], [300, 9]], [[0, 1], [200, 9]]], float)
    assert compare_paired(totals, totals * [0.5, 1]).mean == pytest.approx(15)


def test_compare_paired_gives_no_p_value_for_one_seed():
    assert compare_paired(to_totals(np.ones((1, 300))), to_totals(np.zeros((1, 300)))) == (1, None, None, None)


def test_compare_paired_gives_p_of_one_for_identical_scores():
    totals = to_totals(np.zeros((3, 300)))
    assert compare_paired(totals, totals) == (0, 0, 0, 1)


def test_compare_paired_is_bounded_by_sign_test():
    baseline = np.zeros((3, 300))
    expected = stats.binomtest(4, 4).pvalue
    assert compare_paired(to_totals(baseline + (np.arange(300) < 4)), to_totals(baseline)).p == pytest.approx(expected)


def test_compare_paired_clips_interval_to_max_difference():
    values = np.array([[170.0, 160], [5, 10]])
    assert compare_paired(to_totals(values), to_totals(0 * values), 180)[1:3] == (-180, 180)


def test_adjust_p_values_matches_holms_definition():
    assert adjust_p_values([0.04, 0.01, 0.6, 0.03, 0.7]) == pytest.approx([0.12, 0.05, 1, 0.12, 1])
    assert adjust_p_values([]) == []


def test_find_pareto_front_excludes_only_dominated_settings():
    costs = np.array([[1, 5], [5, 1], [3, 3], [3, 4], [1, 5]])
    assert find_pareto_front(costs).tolist() == [True, True, True, False, True]
