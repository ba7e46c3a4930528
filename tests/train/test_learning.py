"""End-to-end tests that training learns, and that the recipes run."""

import json
import re
import subprocess
import sys

import numpy as np
import pytest
import torch
from torch.nn.utils.rnn import pad_sequence

import jointnet
from jointnet.extract import Mpdr
from jointnet.spatial import Directions, Mixture, Signal
from tests.helpers import (
    ROOT,
    SPEECH_DIRECTORY,
    SQUARE,
    build_array,
    compute_azimuth_error,
    load_words,
    run_jointnet,
    simulate_anechoic,
)

RECOGNIZER_CONFIG = f"""
data:
  train: {SPEECH_DIRECTORY / "valid.csv"}
  valid: {SPEECH_DIRECTORY / "valid.csv"}
  batch_seconds: 16
  valid_count: 8
  test_count: 20
  scenes: {{talkers: 1, mics: 1, rt60: 0, snr: [10, 30], min_turn: 0.8}}
model:
  recognizer: {{name: conformer, width: 48, layers: 1, mels: 32, channels: 16, dropout: 0, augment: null}}
tokens: {{kind: bpe, size: 200}}
loss: {{signal: 0}}
optimizer: {{lr: 0.01}}
trainer: {{max_steps: 220, val_check_interval: 220}}
"""


def run_recipe(script, *argv):
    command = [sys.executable, ROOT / "recipes" / script, *map(str, argv)]
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


@pytest.fixture(scope="module")
def recognizer(tmp_path_factory):
    """Trained on single talkers at one microphone, so without any spatial information."""
    directory = tmp_path_factory.mktemp("recognizer")
    (directory / "config.yaml").write_text(RECOGNIZER_CONFIG)
    assert run_jointnet("train", directory / "config.yaml", "--out", directory / "run") == 0
    assert json.loads((directory / "run" / "results.json").read_text())["cpwer"] < 25
    return jointnet.load(directory / "run").recognizer.requires_grad_(False)


@pytest.mark.parametrize(("true_degrees", "initial_degrees"), [(100, 125), (100, 75), (355, 20)])
def test_ctc_gradient_moves_the_doa_to_the_talker(recognizer, true_degrees, initial_degrees):
    text = "open kitchen window please seven yellow"
    waveforms = []
    for voice in range(4):  # One utterance's loss has local minima, which depend on the recognizer's training run.
        target = load_words(voice, text)
        interference = np.resize(load_words(voice + 1, "robot stop morning music three left"), len(target))
        degrees = [true_degrees, true_degrees + 150]
        waveforms.append(simulate_anechoic(degrees, SQUARE, sources=[target, interference], noise=0.1)[0].T)
    lengths = torch.tensor([len(waveform) for waveform in waveforms])
    mixture = Mixture(pad_sequence(waveforms, batch_first=True).mT, build_array(*[SQUARE] * 4), lengths)
    azimuth = torch.tensor([[float(initial_degrees)]]).deg2rad().requires_grad_()
    optimizer = torch.optim.Adam([azimuth], 0.02, betas=(0.7, 0.9))
    losses = []
    for _ in range(50):
        streams, _ = Mpdr(loading=1e-3)(mixture, Directions.at(azimuth.expand(4, 1)))
        encoded, _ = recognizer(Signal(streams.signal.waveform[:, 0, 0], lengths))
        losses.append(recognizer.heads["ctc"].loss(encoded, [recognizer.tokenizer.encode(text)] * 4).mean())
        optimizer.zero_grad()
        losses[-1].backward()
        optimizer.step()
    assert compute_azimuth_error(azimuth.detach().rad2deg().item(), true_degrees) < 6
    assert losses[-1] < losses[0] / 3


@pytest.mark.slow
def test_quickstart_reaches_its_documented_accuracy(tmp_path):
    subprocess.run([sys.executable, "-m", "jointnet", "train", "quickstart", "--out", tmp_path], check=True)
    results = json.loads((tmp_path / "results.json").read_text())
    assert results["cpwer"] <= 15
    assert results["angle_error"] <= 4


@pytest.mark.slow
def test_an4_recipe_runs_in_miniature(real_data, tmp_path):
    overrides = ["--trainer.max_steps=2", "--data.valid_count=2", "--data.test_count=4", "--data.batch_seconds=4"]
    overrides.append("--stages.recognizer.init=an4")  # After two steps from scratch, forced alignment would fail.
    run_recipe("an4/run.py", real_data / "an4", "--out", tmp_path, *overrides)
    assert (tmp_path / "RESULTS.md").read_text(encoding="utf-8").count("| Two talkers") == 6


@pytest.mark.slow
def test_streaming_recipe_runs_in_miniature(real_data, tmp_path):
    table = real_data / "an4" / "train.csv"
    overrides = ["--trainer.max_steps=1", "--data.valid_count=1", "--data.test_count=1"]
    run_recipe("streaming/run.py", table, table, table, real_data / "noise", "--out", tmp_path, *overrides)
    assert jointnet.load(tmp_path / "joint").stream("libricss").chunk == 2560


@pytest.mark.slow
def test_streaming_model_tracks_a_moving_talker(real_data):
    stdout = run_recipe("streaming/walker.py", real_data / "read_speech" / "untranscribed.csv", "--count", 1)
    assert float(re.search(r"Mean error ([\d.]+)", stdout)[1]) <= 5


@pytest.mark.slow
def test_streaming_model_reaches_its_cpwer(real_data):
    stdout = run_recipe("streaming/live.py", real_data / "an4" / "train.csv", "--split", "valid", "--count", 10)
    assert float(re.search(r"Streaming cpWER ([\d.]+)", stdout)[1]) <= 40


@pytest.fixture(scope="module")
def meeting_directory(real_data, tmp_path_factory):
    directory = tmp_path_factory.mktemp("meetings")
    assert run_jointnet("prepare", "librispeech", real_data / "LibriSpeech", "--out", directory) == 0
    run_recipe("meetings/make.py", directory / "test-other", "--seconds", 40, "--overlaps", 40, "--out", directory)
    return directory


@pytest.mark.slow
def test_meeting_recipe_simulates_the_requested_overlap(meeting_directory):
    reference = json.loads((meeting_directory / "overlap40.reference.json").read_text())
    times = np.arange(0, 60, 0.01)
    talker_counts = sum((times >= segment["start_time"]) & (times < segment["end_time"]) for segment in reference)
    assert talker_counts.max() == 2
    assert (talker_counts == 2).sum() / (talker_counts > 0).sum() == pytest.approx(0.4, abs=0.01)


@pytest.mark.slow
def test_separation_halves_a_meetings_word_errors(meeting_directory, tmp_path):
    stdout = run_recipe("meetings/score.py", meeting_directory / "overlap40.wav", "--out", tmp_path)
    _, separated_orc_wer, _, single_mic_orc_wer = map(float, re.findall(r"([\d.]+)%", stdout))
    assert separated_orc_wer <= single_mic_orc_wer / 2


@pytest.mark.slow
def test_loss_weight_recipe_runs_in_miniature(real_data, tmp_path):
    overrides = ["--trainer.max_steps=2", "--data.valid_count=1", "--data.test_count=2", "--gradients=2"]
    stdout = run_recipe("loss_weights/run.py", real_data / "an4", "--seeds", 1, "--out", tmp_path, *overrides)
    assert len(re.findall(r"^\| *\d", stdout, re.MULTILINE)) == 7
    assert "p = " not in stdout  # One seed supports no p-value.
    assert "| cosine | extractors | signal~ctc |" in (tmp_path / "RESULTS.md").read_text(encoding="utf-8")
