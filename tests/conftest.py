import os
import sys
from pathlib import Path

import pytest
import torch
from hypothesis import settings

from tests.helpers import SPEECH_DIRECTORY, run_jointnet

settings.register_profile("quick", derandomize=True, deadline=None, max_examples=30, database=None)
settings.load_profile("quick")

TINY = f"""
data:
  train: {SPEECH_DIRECTORY / "valid.csv"}
  valid: {SPEECH_DIRECTORY / "valid.csv"}
  test: {SPEECH_DIRECTORY / "valid.csv"}
  batch_seconds: 2
  valid_count: 3
  test_count: 3
  scenes: {{talkers: [1, 2], mics: [3, 4], rt60: [0.1, 0.2]}}
model:
  localizer: {{name: any_array, width: 16, layers: 1}}
  extractors: [{{name: mask_network, width: 8, layers: 1}}, souden_mvdr, {{name: post_filter, width: 8, layers: 1}}]
  recognizer: {{name: conformer, width: 16, layers: 1, mels: 16, channels: 4}}
tokens: {{kind: bpe, size: 200}}
trainer: {{max_steps: 3, val_check_interval: 2, log_every_n_steps: 1, accelerator: cpu}}
"""


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA GPU")


@pytest.fixture(autouse=True)
def _seed_torch():
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def tiny_config(tmp_path_factory):
    path = tmp_path_factory.mktemp("config") / "tiny.yaml"
    path.write_text(TINY)
    return path


@pytest.fixture(scope="session")
def tiny_run(tiny_config, tmp_path_factory):
    run_directory = tmp_path_factory.mktemp("runs") / "tiny"
    assert run_jointnet("train", tiny_config, "--out", run_directory) == 0
    return run_directory


@pytest.fixture(scope="session")
def real_data():
    if not (directory := os.environ.get("JOINTNET_TEST_DATA")):
        pytest.skip("set JOINTNET_TEST_DATA to the directory of real recordings (docs/development.md)")
    return Path(directory)


@pytest.fixture
def refused(capsys):
    """A function that runs a command, asserts that it fails with one message, and returns that message."""

    def run_failing_command(*argv, exit_status=2):
        capsys.readouterr()
        assert run_jointnet(*argv) == exit_status
        lines = capsys.readouterr().err.strip().splitlines()
        assert [line.startswith("jointnet: ") for line in lines].count(True) == 1
        return lines[-1]

    return run_failing_command


@pytest.fixture(autouse=True)
def _remove_speechbrain_lazy_modules():
    """SpeechBrain leaves lazy modules in sys.modules that raise when Hypothesis inspects them."""
    yield
    for name, module in list(sys.modules.items()):
        if type(module).__module__ == "speechbrain.utils.importutils":
            del sys.modules[name]
