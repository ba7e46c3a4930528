"""The shipped models and configs compute what release ee641e0 computed.

The references were written by that release. To write them again, in the repository root:

    mkdir ../release && git archive ee641e0 jointnet checkpoints configs data_prep | tar -x -C ../release
    PYTHONPATH=../release:. python -P -m tests.release.generate_references

After an intended change, such as retraining a shipped model, run the second command with `PYTHONPATH=.` and commit only
the entries that the change explains.

The tolerances allow for float32 sums in another order (other CPUs, thread counts and fused kernels), and no more.
"""

import json

import numpy as np
import pytest

from tests.release import outputs
from tests.release.generate_references import REFERENCE_DIRECTORY

AZIMUTH_TOLERANCE_DEGREES = 0.25
TIME_TOLERANCE_SECONDS = 0.045
"""One encoder frame."""
STREAM_TOLERANCE = 0.005
"""Relative to the RMS of the stream's loudest block: -46 dB."""
FIRST_LOSS_TOLERANCE = 1e-3
LATER_LOSS_TOLERANCE = 1e-2
"""Both relative and absolute. The optimizer normalizes gradients, which amplifies their rounding errors."""
ILL_CONDITIONED_CONFIGS = {"d_asr_paper", "dbnet_paper"}
"""From step 3 on, the release's own losses differ by up to 7% between CPU kernels, so two steps are compared."""


def read_reference(name):
    return json.loads((REFERENCE_DIRECTORY / f"{name}.json").read_text())


def assert_segments_match(actual_segments, expected_segments):
    assert len(actual_segments) == len(expected_segments) > 0
    for actual, expected in zip(actual_segments, expected_segments, strict=True):
        assert (actual["speaker"], actual["words"]) == (expected["speaker"], expected["words"])
        assert actual["azimuth"] == pytest.approx(expected["azimuth"], abs=AZIMUTH_TOLERANCE_DEGREES)
        for key in ("start_time", "end_time"):
            assert actual[key] == pytest.approx(expected[key], abs=TIME_TOLERANCE_SECONDS)


def assert_transcript_matches(actual, expected):
    assert_segments_match(actual["segments"], expected["segments"])
    for speaker, expected_stream in expected["streams"].items():
        actual_stream = actual["streams"][speaker]
        assert actual_stream["sample_count"] == expected_stream["sample_count"]
        tolerance = STREAM_TOLERANCE * max(expected_stream["rms"])
        for key in ("rms", "projection"):
            np.testing.assert_allclose(actual_stream[key], expected_stream[key], rtol=0, atol=tolerance, err_msg=key)


@pytest.mark.parametrize("scene_name", outputs.SCENES)
@pytest.mark.parametrize("model_name", outputs.MODELS)
def test_transcribe_matches_release(model_name, scene_name):
    assert_transcript_matches(outputs.transcribe_scene(model_name, scene_name), read_reference(model_name)[scene_name])


def test_stream_matches_release():
    assert_segments_match(outputs.transcribe_live_stream(), read_reference("live_stream"))


@pytest.mark.parametrize(
    "config_name",
    [*outputs.SMALL_CONFIGS, *(pytest.param(name, marks=pytest.mark.slow) for name in outputs.LARGE_CONFIGS)],
)
def test_training_losses_match_release(config_name, tmp_path):
    expected = read_reference("losses")[config_name]
    actual = outputs.compute_training_losses(config_name, tmp_path)
    assert actual.keys() == expected.keys()
    for term, expected_losses in expected.items():
        assert len(actual[term]) == outputs.STEP_COUNT
        np.testing.assert_allclose(
            actual[term][0], expected_losses[0], FIRST_LOSS_TOLERANCE, FIRST_LOSS_TOLERANCE, err_msg=term
        )
        steps = slice(2 if config_name in ILL_CONDITIONED_CONFIGS else None)
        np.testing.assert_allclose(
            actual[term][steps], expected_losses[steps], LATER_LOSS_TOLERANCE, LATER_LOSS_TOLERANCE, err_msg=term
        )
