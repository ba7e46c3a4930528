from itertools import permutations

import pytest
from hypothesis import given
from hypothesis import strategies as st

from jointnet.evaluate.diarization_error import measure_diarization_errors

SPEAKERS = "abc"
TURNS = st.lists(st.tuples(st.sampled_from(SPEAKERS), st.integers(0, 20), st.integers(1, 12)), max_size=6)


def make_segments(*turns):
    return [{"speaker": speaker, "start_time": start, "end_time": start + seconds} for speaker, start, seconds in turns]


@pytest.mark.parametrize(
    ("hypothesis", "expected_seconds"),
    [
        ([("y", 0, 10), ("x", 8, 6)], 0),
        ([], 16),
        ([("x", 0, 14)], 6),
        ([("x", 0, 10), ("y", 8, 6), ("z", 20, 3)], 3),
        ([("x", 0, 7), ("z", 7, 3), ("y", 8, 6)], 3),
        ([("x", 0, 6), ("x", 4, 6), ("y", 8, 6)], 0),
    ],
    ids=["renamed", "empty", "merged", "false_alarm", "split", "self_overlap"],
)
def test_der_matches_hand_computed_seconds(hypothesis, expected_seconds):
    reference = make_segments(("a", 0, 10), ("b", 8, 6))
    assert measure_diarization_errors(reference, make_segments(*hypothesis), collar_seconds=0) == (expected_seconds, 16)


def test_der_default_collar_forgives_a_quarter_second():
    reference = make_segments(("a", 1, 4))
    assert measure_diarization_errors(reference, make_segments(("x", 0.8, 4.7))) == pytest.approx((0.25, 3.5))


@given(TURNS, TURNS, st.integers(0, 10), st.integers(0, 2))
def test_der_matches_exhaustive_search_on_a_grid(reference, hypothesis, scored_from, collar_seconds):
    def list_active_speakers(turns, time):
        return {speaker for speaker, start, seconds in turns if start < time < start + seconds}

    boundaries = [time for _, start, seconds in reference for time in (start, start + seconds)]
    frames = [
        (list_active_speakers(reference, time), list_active_speakers(hypothesis, time))
        for time in (second + 0.5 for second in range(scored_from, 32))
        if all(abs(time - boundary) > collar_seconds for boundary in boundaries)
    ]
    expected_errors = min(
        sum(
            max(len(expected), len(actual)) - len(expected & {mapping[speaker] for speaker in actual})
            for expected, actual in frames
        )
        for mapping in (dict(zip(SPEAKERS, order, strict=True)) for order in permutations(SPEAKERS))
    )
    result = measure_diarization_errors(
        make_segments(*reference), make_segments(*hypothesis), scored_from, collar_seconds
    )
    assert result == (expected_errors, sum(len(expected) for expected, _ in frames))
