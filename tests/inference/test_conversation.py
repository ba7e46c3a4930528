"""The shipped model `conversation`, on held-out readers in a room that pyroomacoustics simulates."""

import subprocess
import sys
from functools import cache

import numpy as np
import pytest
import soundfile as sf
import soxr
import torch
import yaml
from scipy.signal import fftconvolve

import jointnet
from jointnet.inference.speech_verification import compute_speech_probability
from jointnet.model import Description
from recipes.common import compute_offset, simulate_rirs, stack_rirs
from tests.helpers import ROOT, SQUARE, compute_azimuth_error, load_speech

READERS = ["1088", "1898", "2416", "3664", "5789", "7367"]
CENTRE = np.array([2.9, 2.4, 0.8])


@pytest.fixture(scope="module")
def model():
    return jointnet.load("conversation", recognizer=False)


@cache
def simulate_source_rirs(degrees):
    position = CENTRE + compute_offset(np.radians(degrees), 1.3, 0.4)
    return stack_rirs(simulate_rirs([6, 5, 2.8], 0.35, CENTRE + SQUARE, [position], max_order=20))[0]


@pytest.fixture(scope="module")
def simulate(real_data):
    """Return a function from turns (reader index or noise file, azimuth, start, seconds) to audio (mic, sample)."""

    def read_source(source, turn_index, seconds):
        if isinstance(source, str):
            return sf.read(real_data / source, frames=round(seconds * 16000))[0]
        paths = sorted((real_data / "read_speech/transcribed").glob(f"{READERS[source]}-*"))[turn_index:]
        waveform = np.concatenate([sf.read(path)[0] for path in paths[:2]])
        onset = np.argmax(np.abs(waveform) > 0.1 * np.abs(waveform).max())
        return waveform[onset : onset + round(seconds * 16000)]

    def simulate_turns(*turns):
        sample_count = round(16000 * (1 + max(start + seconds for _, _, start, seconds in turns)))
        mixture = 3e-4 * np.random.default_rng(0).standard_normal((4, sample_count))
        for index, (source, degrees, start, seconds) in enumerate(turns):
            image = fftconvolve(read_source(source, index, seconds)[None], simulate_source_rirs(degrees), axes=1)
            mixture[:, round(start * 16000) :][:, : image.shape[1]] += 0.03 * image / image[0].std()
        return mixture

    return simulate_turns


def find_speaker(transcript, seconds):
    (speaker,) = {segment["speaker"] for segment in transcript if segment["start_time"] < seconds < segment["end_time"]}
    return speaker


def count_speakers(transcript):
    return len({segment["speaker"] for segment in transcript})


def test_bundle_has_the_recipes_description():
    expected = Description(**yaml.safe_load((ROOT / "recipes/conversation/model.yaml").read_text())["model"]).resolved()
    actual = jointnet.load("conversation", recognizer=False).description
    assert actual.model_dump(exclude={"recognizer"}) == expected.model_dump(exclude={"recognizer"})


def test_six_talkers_in_turn_get_their_azimuths(model, simulate):
    azimuths = [15, 75, 135, 195, 255, 315]
    mixture = simulate(*((index, degrees, 0.5 + 4 * index, 3.2) for index, degrees in enumerate(azimuths)))
    transcript = model.transcribe(mixture, SQUARE, recognizer=False)
    assert count_speakers(transcript) == 6
    for segment in transcript:
        assert compute_azimuth_error(segment["azimuth"], azimuths[int(segment["speaker"][-1])]) < 5


def test_speakers_keep_their_labels_when_they_swap_seats(model, simulate):
    mixture = simulate((0, 50, 0.5, 9), (3, 200, 10.5, 9), (0, 200, 31, 9), (3, 50, 41, 9))
    transcript = model.transcribe(mixture, SQUARE, recognizer=False)
    first, second, third, fourth = (find_speaker(transcript, seconds) for seconds in (5, 15, 35, 45))
    assert first == third != second == fourth
    last_azimuth = [segment["azimuth"] for segment in transcript if segment["speaker"] == first][-1]
    assert compute_azimuth_error(last_azimuth, 200) < 5


def test_short_reply_is_a_speaker(model, simulate):
    transcript = model.transcribe(simulate((1, 30, 0.5, 5), (4, 250, 7, 0.6), (1, 30, 9, 4)), recognizer=False)
    assert find_speaker(transcript, 2) == find_speaker(transcript, 11) != find_speaker(transcript, 7.3)
    assert {segment["azimuth"] for segment in transcript} == {None}


@pytest.mark.parametrize("noise", ["noise/rain.opus", "noise/chainsaw.opus", "more_noise/train/celesta.opus"])
def test_noise_source_is_no_speaker(model, simulate, noise):
    assert count_speakers(model.transcribe(simulate((noise, 120, 0, 6)), SQUARE, recognizer=False)) == 0
    assert count_speakers(model.transcribe(simulate((2, 300, 1, 5), (noise, 120, 0, 7)), SQUARE, recognizer=False)) == 1


@pytest.mark.parametrize(
    ("degrade", "has_azimuths"),
    [
        (lambda mixture: mixture + 0.15 * np.sin(2 * np.pi * 50 / 16000 * np.arange(mixture.shape[1])), True),
        (lambda mixture: soxr.resample(soxr.resample(mixture.T, 16000, 8000), 8000, 16000).T, True),
        (lambda mixture: mixture * [[1], [1], [-1], [1]], False),
        (lambda mixture: mixture[[1, 0, 2, 3]], False),
    ],
    ids=["hum", "narrowband", "inverted", "swapped"],
)
def test_degraded_audio_keeps_both_speakers(model, simulate, degrade, has_azimuths):
    transcript = model.transcribe(degrade(simulate((0, 70, 0.5, 5), (3, 190, 6, 5))), SQUARE, recognizer=False)
    assert count_speakers(transcript) == 2
    for segment in transcript:
        expected = 70 if segment["start_time"] < 5 else 190
        assert compute_azimuth_error(segment["azimuth"], expected) < 5 if has_azimuths else segment["azimuth"] is None


@pytest.mark.parametrize("channels", [[0], [0, 0]], ids=["mono", "dual_mono"])
def test_one_microphone_loses_no_speech(model, simulate, channels):
    transcript = model.transcribe(simulate((0, 70, 0.5, 4), (3, 190, 6, 4))[channels], recognizer=False)
    assert all(
        any(segment["start_time"] < time < segment["end_time"] for segment in transcript) for time in (1, 4, 7, 9)
    )


def test_real_one_talker_recording_has_one_speaker(model, real_data):
    directory = real_data / "recordings/kinect4"
    transcript = model.transcribe(sorted(directory.glob("*.wav")), directory / "array.json", recognizer=False)
    assert count_speakers(transcript) == 1
    assert compute_azimuth_error(transcript[0]["azimuth"], 75) < 10


@pytest.mark.parametrize("gain", [1e-3, 1])
def test_speech_probability_tells_speech_from_noise_at_any_gain(gain):
    assert compute_speech_probability(gain * torch.tensor(load_speech(0, 3)).float()) > 0.7
    assert compute_speech_probability(gain * torch.randn(48000)) < 0.1


@pytest.mark.slow
def test_conversation_recipe_runs_in_miniature(real_data, tmp_path):
    subprocess.run(
        [sys.executable, "-m", "pip", "download", "-q", "--no-deps", "-d", tmp_path, "resemblyzer==0.1.4"], check=True
    )
    paths = sorted((real_data / "read_speech/untranscribed").iterdir())[:10]
    table = tmp_path / "speech.csv"
    table.write_text("\n".join(["audio,speaker", *(f"{path},{index}" for index, path in enumerate(paths))]))
    valid_speakers = [f"{tmp_path.name}/{index}" for index in range(4)]
    options = ["--speech", table, "--noise", real_data / "noise/rain.opus", "--valid-speakers", *valid_speakers]
    overrides = ["--trainer.max_steps=1", "--data.test_count=1", "--data.batch_seconds=4"]
    recipe = [sys.executable, ROOT / "recipes/conversation/run.py", "--resemblyzer", next(tmp_path.glob("*.whl"))]
    subprocess.run([*recipe, *options, "--out", tmp_path / "runs", *overrides], check=True)
    actual, expected = (jointnet.load(name, recognizer=False) for name in (tmp_path / "runs/model", "conversation"))
    assert actual.description == expected.description
    torch.testing.assert_close(actual.extractors[-1].lstm.state_dict(), expected.extractors[-1].lstm.state_dict())
