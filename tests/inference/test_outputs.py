"""Manual steering, word timing, and the formats besides SegLST."""

import json

import meeteval
import numpy as np
import pytest
import soundfile as sf
import torch
from hypothesis import given
from hypothesis import strategies as st

import jointnet
from jointnet.evaluate.metrics import compute_si_sdr
from jointnet.inference.formats import MAX_CUE_CHARACTERS, format_srt, format_text
from jointnet.inference.model import InferenceModel
from jointnet.model import Description
from jointnet.recognize import Emission, Encoded, Tokenizer
from jointnet.recognize.ctc import Ctc
from jointnet.recognize.words import group_words
from tests.helpers import LINE, RING, compute_azimuth_error, run_jointnet, simulate_anechoic, write_wav


@pytest.fixture(scope="module")
def model():
    return jointnet.load("any_array")


@pytest.fixture(scope="module")
def scene():
    return simulate_anechoic([5, 130], RING, seconds=3, noise=0.1)


@pytest.mark.parametrize(
    ("direction", "beamwidth", "talkers_inside"), [(355, 30, [0]), (-230, None, [1]), (70, 180, [0, 1]), (60, 30, [])]
)
def test_region_keeps_only_talkers_inside(model, scene, direction, beamwidth, talkers_inside):
    transcript = model.transcribe(scene[0], RING, direction=direction, beamwidth=beamwidth, recognizer=False)
    assert sorted({segment["azimuth"] for segment in transcript}) == pytest.approx(
        [[5, 130][talker] for talker in talkers_inside], abs=3
    )
    beam = transcript.waveforms["audio.beam.wav"]
    assert (
        compute_si_sdr(beam, scene[1][talkers_inside, 0].sum(0)) > 8
        if talkers_inside
        else torch.equal(beam, torch.zeros(48000))
    )


def test_region_of_line_array_includes_mirror_image(model):
    mixture = simulate_anechoic([60, 130], LINE, seconds=3, noise=0.1)[0]
    transcript = model.transcribe(mixture, LINE, direction=300, recognizer=False)
    assert [segment["azimuth"] for segment in transcript] == pytest.approx([60], abs=8)


@pytest.mark.parametrize(("direction", "beamwidth", "expected"), [(250, 30, [250]), (140, 30, [130])])
def test_region_with_one_talker_always_extracts_one(model, scene, direction, beamwidth, expected):
    transcript = model.transcribe(scene[0], RING, direction=direction, beamwidth=beamwidth, talkers=1, recognizer=False)
    assert len({segment["speaker"] for segment in transcript}) == 1
    assert compute_azimuth_error(transcript[0]["azimuth"], expected) < 3


def test_region_steers_model_without_localizer(scene):
    transcript = InferenceModel(Description(extractors=["superdirective"])).transcribe(scene[0], RING, direction=130)
    assert transcript[0]["azimuth"] == 130
    target = scene[1][1, 0]
    assert compute_si_sdr(transcript.waveforms["audio.beam.wav"], target) > compute_si_sdr(scene[0][0], target) + 3


def test_transcribe_rejects_invalid_region_or_format(scene, tmp_path, refused):
    audio_path = write_wav(tmp_path / "my talk.1.wav", scene[0])
    command = ["transcribe", audio_path, "--array", "libricss", "--model", "an4", "--out", tmp_path / "out"]
    assert "beamwidth=30 requires a direction" in refused(*command, "--beamwidth", 30)
    assert "beamwidth=0 is out of range" in refused(*command, "--direction", 0, "--beamwidth", 0)
    assert "direction=nan is not finite" in refused(*command, "--direction", "nan")
    assert "can only be 1" in refused(*command, "--direction", 0, "--talkers", 2)
    assert "'vtt' is not one of" in refused(*command, "--format", "srt,vtt")
    assert not (tmp_path / "out").exists()


def test_transcribe_writes_beam_and_every_format(scene, tmp_path):
    audio_path = write_wav(tmp_path / "my talk.1.wav", scene[0])
    command = ["transcribe", audio_path, "--array", "libricss", "--model", "an4", "--out", tmp_path / "out"]
    assert run_jointnet(*command, "--direction", 130, "--format", "text,srt", "--format", "rttm") == 0
    stem = str(tmp_path / "out" / "my talk.1")
    (segment,) = json.loads((tmp_path / "out" / "my talk.1.json").read_text())
    assert " ".join(word["word"] for word in segment["timed_words"]) == segment["words"] != ""
    times = [word[edge] for word in segment["timed_words"] for edge in ("start_time", "end_time")]
    assert [segment["start_time"], *times, segment["end_time"]] == sorted(
        [segment["start_time"], *times, segment["end_time"]]
    )
    np.testing.assert_array_equal(sf.read(f"{stem}.beam.wav")[0], sf.read(f"{stem}.speaker0.wav")[0])
    assert (tmp_path / "out" / "my talk.1.txt").read_text("utf-8") == format_text([segment])
    assert (tmp_path / "out" / "my talk.1.srt").read_text("utf-8") == format_srt([segment])
    (turn,) = meeteval.io.RTTM.load(f"{stem}.rttm").to_seglst()
    assert (turn["session_id"], turn["speaker"]) == ("my_talk.1", "speaker0")
    assert [float(turn["start_time"]), float(turn["end_time"])] == [segment["start_time"], segment["end_time"]]


def make_segment(speaker, words):
    timed_words = [{"word": word, "start_time": start, "end_time": end, "confidence": 1} for word, start, end in words]
    text = " ".join(word for word, _, _ in words)
    times = {"start_time": words[0][1], "end_time": words[-1][2] + 0.1}
    return {"speaker": speaker, "azimuth": 359.7, "words": text, "timed_words": timed_words, **times}


def test_srt_and_text_match_expected_strings():
    first = make_segment("a", [("go", 3599.9996, 3600.2), ("on", 3602, 3602.5)])
    second = make_segment("b", [("né", 3601, 3601.25)])
    assert format_srt([first, second]) == (
        "1\n01:00:00,000 --> 01:00:00,500\na: go\n\n"
        "2\n01:00:01,000 --> 01:00:01,350\nb: né\n\n"
        "3\n01:00:02,000 --> 01:00:02,600\na: on\n\n"
    )
    assert format_text([second]) == "[01:00:01] b (0°): né\n"


@given(st.lists(st.tuples(st.text("abc", min_size=1, max_size=12), st.floats(0.05, 1.5)), min_size=1, max_size=60))
def test_srt_keeps_every_word_once_in_short_lines(words_and_gaps):
    starts = np.cumsum([gap for _, gap in words_and_gaps]).tolist()
    segment = make_segment(
        "a", [(word, start, start + 0.04) for (word, _), start in zip(words_and_gaps, starts, strict=True)]
    )
    lines = [line.removeprefix("a: ") for line in format_srt([segment]).splitlines()[2::4]]
    assert " ".join(lines) == segment["words"]
    assert max(map(len, lines)) <= MAX_CUE_CHARACTERS


def test_group_words_takes_times_and_confidence_from_token_frames():
    tokenizer = Tokenizer.train(["ab b"])
    space, a, b = (tokenizer.pieces.index(piece) for piece in "▁ab")
    path = [0, a, a, b, 0, space, 0, b, 0, b]
    path_probabilities = torch.tensor([1, 0.6, 0.8, 0.5, 1, 0.7, 1, 0.9, 1, 0.9])
    posterior = (
        ((1 - path_probabilities) / 4)[:, None]
        .repeat(1, 5)
        .scatter(1, torch.tensor(path)[:, None], path_probabilities[:, None])
    )
    (emissions,), _ = Ctc().emit(Encoded(posterior.log()[None], torch.tensor([10])))
    assert emissions[0] == pytest.approx(Emission(a, 1, 3, 0.8))
    words = group_words(emissions, tokenizer, 0.5)
    assert [word.text for word in words] == ["ab", "bb"]
    assert [word[1:] for word in words] == [pytest.approx((0.5, 2, 0.4)), pytest.approx((3.5, 5, 0.81))]
