"""The `asteroid` extra. `make test-asteroid` installs it, and runs these tests and the contract tests."""

from importlib.util import find_spec

import pytest
import safetensors.torch
import torch

from tests.helpers import run_jointnet

IS_INSTALLED = find_spec("asteroid") is not None
FASNET = "{name: asteroid, arguments: {enc_dim: 8, feature_dim: 8, hidden_dim: 8, n_layers: 1, context_ms: 2}}"
requires_asteroid = pytest.mark.skipif(not IS_INSTALLED, reason="needs the asteroid extra: make test-asteroid")


def train_fasnet(config, run_directory, step_count):
    """Train with the signal loss alone, and return the weights."""
    options = [f"--model.extractors=[{FASNET}]", "--loss={doa: 0, activity: 0, ctc: 0}", "--optimizer.weight_decay=0"]
    assert run_jointnet("train", config, *options, f"--trainer.max_steps={step_count}", "--out", run_directory) == 0
    return safetensors.torch.load_file(run_directory / "model" / "weights.safetensors")


@requires_asteroid
def test_signal_loss_trains_fasnet_and_localizer(tiny_config, tmp_path):
    initial = train_fasnet(tiny_config, tmp_path / "initial", 0)
    trained = train_fasnet(tiny_config, tmp_path / "trained", 2)
    updated_stages = {key.split(".")[0] for key in trained if not torch.equal(initial[key], trained[key])}
    assert updated_stages == {"localizer", "extractors"}


@requires_asteroid
def test_onnx_export_rejects_asteroid(tiny_config, tmp_path, refused):
    train_fasnet(tiny_config, tmp_path / "run", 0)
    assert "('asteroid'): cannot be exported" in refused("export", tmp_path / "run", "--onnx", "--out", tmp_path / "e")


@requires_asteroid
def test_asteroid_separator_rejects_unknown_model(tiny_config, tmp_path, refused):
    option = "--model.extractors=[{name: asteroid, model: Tasnet}]"
    assert "cannot build 'Tasnet'" in refused("train", tiny_config, option, "--out", tmp_path)


@pytest.mark.skipif(IS_INSTALLED, reason="needs an environment without the asteroid extra")
def test_asteroid_separator_names_missing_extra(tiny_config, tmp_path, refused):
    assert "extra 'asteroid'" in refused("train", tiny_config, "--model.extractors=[asteroid]", "--out", tmp_path)
