import math

import numpy as np
import pytest
import scipy.linalg
import torch
from hypothesis import given
from hypothesis import strategies as st
from torchmetrics.functional.audio import scale_invariant_signal_distortion_ratio

from jointnet.evaluate.aggregation import Score, summarize_by_condition, summarize_scores
from jointnet.evaluate.edit_distance import align_words
from jointnet.evaluate.metrics import compute_si_sdr, count_word_errors
from jointnet.evaluate.quality import compute_quality_metrics
from jointnet.evaluate.scoring import score_doas, score_signals, score_words
from tests.helpers import load_speech


def summarize_signals(streams, targets, thorough=False):
    score = Score("example")
    score_signals(score, streams, targets, targets.sum(0), thorough)
    return summarize_scores([score])


def test_si_sdr_matches_torchmetrics():
    target = torch.randn(4, 3000)
    estimate = 3 * target + torch.randn(4, 3000) * torch.tensor([[0.1], [1], [5], [20]])
    expected = scale_invariant_signal_distortion_ratio(estimate, target)
    torch.testing.assert_close(compute_si_sdr(estimate, target), expected, atol=0.01, rtol=0)


def test_signal_metrics_average_over_all_talkers():
    """The targets are orthogonal and equally loud, so the mixture has 0 dB, and a tenth of the other one 20 dB."""
    targets = torch.eye(2)
    results = summarize_signals(torch.tensor([[0.1, 1.0]]), targets)
    assert [results[name] for name in ("si_sdr", "si_sdri", "mixture_si_sdr")] == [-5, -5, 0]
    assert summarize_signals(torch.tensor([[0.1, 1.0], [1.0, 0.1]]), targets)["si_sdri"] == 20
    assert summarize_signals(torch.zeros(0, 2), targets)["si_sdr"] == -30


@given(st.lists(st.floats(-60, 30), min_size=1, max_size=4), st.integers(0, 999))
def test_dropping_a_stream_never_raises_si_sdr(snrs_db, seed):
    targets, noise = torch.randn(2, len(snrs_db), 4000, generator=torch.Generator().manual_seed(seed))
    streams = targets * 10 ** (torch.tensor(snrs_db)[:, None] / 20) + noise
    complete = summarize_signals(streams, targets)
    incomplete = summarize_signals(streams[1:], targets)
    assert incomplete["si_sdr"] <= complete["si_sdr"]
    assert incomplete["si_sdri"] <= complete["si_sdri"]


@pytest.mark.parametrize("is_silent", [False, True], ids=["missing", "silent"])
def test_losing_the_worse_stream_lowers_every_signal_metric(is_silent):
    targets = torch.tensor(np.stack([load_speech(0, 1.5), load_speech(1, 1.5)]))
    streams = targets + torch.tensor([[0.01], [0.5]]) * targets.flip(0)
    complete = summarize_signals(streams, targets, thorough=True)
    incomplete = summarize_signals(streams * torch.tensor([[1], [0]]) if is_silent else streams[:1], targets, True)
    assert [name for name in ("si_sdr", "si_sdri", "sdr", "stoi", "pesq") if incomplete[name] >= complete[name]] == []


def test_sdr_matches_the_least_squares_projection_at_any_gain():
    target = load_speech(0, 1.5)
    estimate = np.convolve(target, [0, 0, 1, -0.6])[: len(target)] + 0.1 * load_speech(1, 1.5)
    delayed_targets = scipy.linalg.convolution_matrix(target, 512)
    padded_estimate = np.pad(estimate, (0, 511))
    taps = np.linalg.solve(delayed_targets.T @ delayed_targets, delayed_targets.T @ padded_estimate)
    projection = delayed_targets @ taps
    expected = 10 * math.log10((projection**2).sum() / ((padded_estimate - projection) ** 2).sum())
    actual = compute_quality_metrics(torch.tensor(estimate), torch.tensor(target))
    assert actual["sdr"] == pytest.approx(expected, abs=0.05)
    assert compute_quality_metrics(torch.tensor(1e-5 * estimate), torch.tensor(target)) == pytest.approx(
        actual, abs=1e-3
    )


def test_quality_metrics_span_from_silence_to_the_target():
    target = torch.tensor(load_speech(0, 2))
    assert compute_quality_metrics(target, target) == pytest.approx({"sdr": 60, "stoi": 1, "pesq": 4.64}, abs=0.01)
    assert compute_quality_metrics(0 * target, target) == {"sdr": -30, "stoi": 0, "pesq": 1}


def test_quality_metrics_omit_what_the_target_leaves_undefined():
    target = torch.tensor(load_speech(0, 2))
    assert compute_quality_metrics(target[:2000], target[:2000]).keys() == {"sdr"}
    assert compute_quality_metrics(0 * target[:2000], target[:2000]).keys() == {"sdr"}
    assert compute_quality_metrics(target, 0 * target) == {}


def test_score_doas_counts_a_distant_match_as_no_detection():
    score = Score("example")
    score_doas(score, torch.tensor([[90.0, 4, 170], [30, 100, 60]]))
    results = summarize_scores([score])
    assert [results[name] for name in ("angle_error", "recall", "precision")] == [17, 50, 33.33]


@pytest.mark.parametrize(
    ("hypotheses", "error_count"),
    [(["c d e", "A, b"], 0), (["a b", ""], 3), (["c d e"], 2), ([], 5), (["a b", "c d e", "f"], 1)],
)
def test_cpwer_ignores_stream_order_and_counts_missing_streams_as_deletions(hypotheses, error_count):
    assert count_word_errors(["a b", "c d e"], hypotheses)[:2] == (error_count, 5)


def test_cpwer_ignores_event_tags_on_both_sides():
    assert count_word_errors(["[noise] go left <unk>"], ["(music) go left [BLANK_AUDIO]"])[:2] == (0, 2)


@pytest.mark.parametrize(
    ("reference", "hypothesis", "error_count"),
    [
        ("six five five eight seven four zero", "655-8740", 0),
        ("six five five eight seven four zero", "6558740.", 0),
        ("six five five eight seven four zero", "6, 5, 5, 8, 7, 4, 0", 0),
        ("three three one oh one eight eight", "331-0188", 0),
        ("eleven twenty seven fifty seven", "11/27/57", 0),
        ("may twenty first nineteen oh five", "May 21st, 1905", 0),
        ("erase x a g six thirty five", "erase X A G635", 0),
        ("a hundred and fifty or one fifty", "150 or 150", 0),
        ("one thousand two hundred dollars", "$1,200", 0),
        ("three point one four percent", "3.14%", 0),
        ("call 911 on the 2nd", "call nine one one on the second", 0),
        ("655 8740", "6558740", 0),
        ("six five five eight seven four zero", "6558140", 1),
        ("nineteen fifty seven", "1958", 1),
        ("fifteen", "50", 1),
        ("fifteen", "one five", 2),
        ("a cat", "1 cat", 1),
        ("zwei katzen", "2 katzen", 1),
    ],
)
def test_cpwer_counts_wrong_numbers_but_not_their_notation(reference, hypothesis, error_count):
    assert count_word_errors([reference], [hypothesis])[:2] == (error_count, len(reference.split()))


def test_cpwer_matches_numerals_to_each_streams_talker():
    references = ["enter one five zero", "go to one hundred fifty please"]
    assert count_word_errors(references, ["go to 150 please", "enter 150"]).error_count == 0


def test_basic_normalizer_counts_tags_and_digits_as_errors():
    assert count_word_errors(["[noise] two"], ["2"], "basic")[:2] == (2, 2)


def test_score_words_holds_wer_to_the_doa_assignment_and_counts_characters():
    score = Score("example")
    score_words(score, ["one two", "Three!"], ["tree", "one two", "no"], doa_assignment=[(0, 0), (1, 1)])
    results = summarize_scores([score])
    assert [results[name] for name in ("cpwer", "wer", "cer")] == pytest.approx([200 / 3, 500 / 3, 300 / 11], abs=0.01)


def test_align_words_marks_insertions_and_deletions():
    assert align_words("a b c d", "a c d e") == [("a", "a"), ("b", ""), ("c", "c"), ("d", "d"), ("", "e")]


def test_condition_bins_include_their_lower_edge():
    scores = [Score("example", conditions={"snr": snr}) for snr in (-3, 10, 14.9, 30)]
    example_counts = {label: summary["examples"] for label, summary in summarize_by_condition(scores)["snr"].items()}
    assert example_counts == {"under 0": 1, "10 to 15": 2, "from 30": 1}
