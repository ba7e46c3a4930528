import json

import pytest
import torch
from scipy.stats import norm

import jointnet
from jointnet.bundle import save_bundle
from jointnet.extract.speaker_calibration import SpeakerCalibration
from jointnet.inference.enrollment import assign_names
from jointnet.inference.voice_comparison import compute_voice_log_odds
from jointnet.utils.errors import UserError
from tests.geometry_free import build_geometry_free_model
from tests.helpers import SQUARE, run_jointnet, simulate_anechoic, write_wav


@pytest.fixture
def waveform():
    return simulate_anechoic([40], SQUARE)[0]


def test_voice_log_odds_is_a_gaussian_log_likelihood_ratio():
    calibration = SpeakerCalibration(half_seconds=2, same_cosine=0.8, different_cosine=0.2, cosine_deviation=0.1)
    log_odds = compute_voice_log_odds(torch.tensor([[2.0, 0], [3, 4]]), torch.tensor([2.0, 2]), calibration)
    assert float(log_odds[0, 1]) == pytest.approx(norm.logpdf(0.6, 0.4, 0.1) - norm.logpdf(0.6, 0.1, 0.1), rel=1e-5)


@pytest.mark.parametrize(
    ("log_odds", "expected"),
    [
        ([[9, 8], [7, -1]], {0: 1, 1: 0}),
        ([[3], [5], [-2]], {1: 0}),
        ([[-1, -2]], {}),
        ([[9, 1], [-1, -50]], {0: 0}),
    ],
    ids=["jointly_best", "one_speaker_per_name", "absent", "unmatched_pairs_cost_nothing"],
)
def test_assign_names_is_one_to_one(log_odds, expected):
    assert assign_names(torch.tensor(log_odds).float()) == expected


def test_transcribe_writes_an_enrolled_name_in_every_format(waveform, tmp_path):
    name = "../Zoë <b> Ray"
    bundle = save_bundle(build_geometry_free_model(), tmp_path / "bundle")
    clip_path = write_wav(tmp_path / "a=b.wav", waveform[0])
    options = ["--model", bundle, "--talkers=1", "--format=rttm", "--enroll", f"{name}={clip_path}"]
    output_directory = tmp_path / "out"
    audio_path = write_wav(tmp_path / "talk.wav", waveform)
    assert run_jointnet("transcribe", audio_path, *options, "--out", output_directory) == 0
    (segment,) = json.loads((output_directory / "talk.json").read_text("utf-8"))
    assert (segment["speaker"], segment["audio"]) == (name, "talk.speaker0.wav")
    assert (output_directory / "talk.rttm").read_text("utf-8").split()[7:] == ["../Zoë_<b>_Ray", "<NA>", "<NA>"]
    assert "<b>" not in (output_directory / "talk.html").read_text("utf-8")


@pytest.mark.parametrize(("speaker_embedding", "expected"), [([0, 1, 0], "Bo"), ([0, 0, 1], "speaker0")])
def test_transcribe_names_only_a_matching_voice(waveform, monkeypatch, speaker_embedding, expected):
    """The clips and the recording differ in length, which selects their embeddings."""
    embeddings = {4800: [1, 0, 0], 9600: [0, 1, 0], 16000: speaker_embedding}
    model = build_geometry_free_model()
    monkeypatch.setattr(
        model.extractors[-1], "embed", lambda streams: torch.tensor([embeddings[len(row)] for row in streams]).float()
    )
    transcript = model.transcribe(
        waveform, SQUARE, talkers=1, enroll={"Al": waveform[0, :4800], "Bo": waveform[:, :9600]}
    )
    assert [segment["speaker"] for segment in transcript] == list(transcript.courses) == [expected]
    assert model.transcribe(0 * waveform, enroll={"Al": waveform}) == []


@pytest.mark.parametrize(
    ("names", "message"),
    [([" "], "is empty"), (["a\nb"], "unprintable"), (["speaker1"], "reserved"), (["A B", "A_B"], "differs from")],
)
def test_enroll_rejects_ambiguous_names(waveform, names, message):
    with pytest.raises(UserError, match=message):
        build_geometry_free_model().transcribe(waveform, enroll=dict.fromkeys(names, waveform))


def test_enroll_rejects_a_silent_clip_and_a_model_without_encoder(waveform):
    with pytest.raises(UserError, match="no speech to enroll as 'Al'"):
        build_geometry_free_model().transcribe(waveform, enroll={"Al": 0 * waveform})
    with pytest.raises(UserError, match="speaker_encoder"):
        jointnet.load("an4").transcribe(waveform, SQUARE, enroll={"Al": waveform})


def test_enroll_option_rejects_malformed_and_repeated_names(refused, tmp_path):
    command = ["transcribe", "talk.wav", "--out", tmp_path]
    assert "is not NAME=FILE" in refused(*command, "--enroll", "al.wav")
    assert "given twice" in refused(*command, "--enroll", "Al=a.wav", "--enroll", "Al=b.wav")
