import os
import socket
import subprocess
import sys

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from jointnet.train.gradients import measure_gradients
from tests.helpers import run_jointnet
from tests.train.runs import read_column, read_results


def test_measure_gradients_matches_closed_form():
    a = torch.zeros(2, requires_grad=True)
    b = torch.zeros(1, requires_grad=True)
    terms = {"x": 3 * a[0] + 4 * a[1], "y": -2 * a[0] + b[0], "constant": torch.ones(())}
    expected = {"norm/first/x": 5, "norm/first/y": 2, "cosine/first/x~y": -0.6, "norm/second/y": 1}
    assert measure_gradients(terms, {"first": [a], "second": [b]}) == pytest.approx(expected)
    assert a.grad is None


@pytest.mark.parametrize("heads", ["[ctc]", "[{name: transducer, width: 16}, {name: attention}]"])
def test_gradient_logging_changes_no_weight(tiny_config, tmp_path, heads):
    for name, interval in (("baseline", "null"), ("measured", 2)):
        options = [f"--model.recognizer.heads={heads}", f"--gradients={interval}", "--out", tmp_path / name]
        assert run_jointnet("train", tiny_config, *options) == 0
    baseline, measured = (
        (tmp_path / name / "model" / "weights.safetensors").read_bytes() for name in ("baseline", "measured")
    )
    assert baseline == measured
    run = tmp_path / "measured"
    head = "ctc" if "ctc" in heads else "transducer"
    assert [step for step, _ in read_column(run, f"norm/recognizer/{head}")] == [1, 2]
    assert read_column(run, "norm/recognizer/doa") == []
    assert all(-1 <= value <= 1 for _, value in read_column(run, f"cosine/extractors/signal~{head}"))
    assert "<h2>Gradients" in (run / "report.html").read_text()


def test_tensorboard_logs_curves_plots_and_audio_across_a_resume(tiny_config, tmp_path):
    for steps in (2, 3):
        options = ["--tracking.tensorboard=true", f"--trainer.max_steps={steps}", "--out", tmp_path]
        assert run_jointnet("train", tiny_config, *options) == 0
    events = EventAccumulator(str(tmp_path / "tensorboard")).Reload()
    steps, values = zip(*read_column(tmp_path, "loss/ctc"), strict=True)
    assert tuple(event.step for event in events.Scalars("loss/ctc")) == steps == (1, 2, 3)
    assert [event.value for event in events.Scalars("loss/ctc")] == pytest.approx(values)
    assert events.Scalars("test/cpwer")[-1].value == pytest.approx(read_results(tmp_path)["cpwer"])
    assert [event.step for event in events.Scalars("valid/cpwer")] == [2]
    assert "example0/mixture" in events.Tags()["audio"]
    assert "example0/Spectrograms" in events.Tags()["images"]


def make_environment_without_wandb_login(home):
    return {name: value for name, value in os.environ.items() if not name.startswith(("WANDB", "NETRC"))} | {
        "HOME": str(home)
    }


@pytest.mark.slow
def test_wandb_groups_the_runs_of_a_sweep(tiny_config, tmp_path):
    options = ["--tracking.wandb=offline", "--grid", "loss.doa=1,0", "--out", tmp_path / "my_ablation"]
    command = [sys.executable, "-m", "jointnet", "sweep", tiny_config, *options]
    subprocess.run(
        command, env=make_environment_without_wandb_login(tmp_path), stdin=subprocess.DEVNULL, check=True, timeout=600
    )
    files = sorted(tmp_path.glob("my_ablation/*/seed0/wandb/offline-run-*/*.wandb"))
    assert len({file.name for file in files}) == 2
    for file, name in zip(files, (b"loss.doa=0/seed0", b"loss.doa=1/seed0"), strict=True):
        assert all(part in file.read_bytes() for part in (name, b"my_ablation", b"loss/ctc", b"test/cpwer"))
        assert {path.suffix for path in (file.parent / "files" / "media").rglob("*.*")} == {".wav", ".png"}


@pytest.mark.slow
def test_wandb_receives_no_host_name_command_line_or_package_list(tiny_config, tmp_path):
    command = [sys.executable, "-m", "jointnet", "train", tiny_config, "--tracking.wandb=offline", "--out", "run"]
    environment = make_environment_without_wandb_login(tmp_path)
    subprocess.run(command, cwd=tmp_path, env=environment, stdin=subprocess.DEVNULL, check=True, timeout=600)
    (path,) = tmp_path.glob("run/wandb/offline-run-*/*.wandb")
    records = path.read_bytes()
    assert all(name in records for name in (b"loss/ctc", b"valid/cpwer", b"test/cpwer"))
    for private in (socket.gethostname(), "--tracking.wandb", sys.executable, "requirements.txt", "wandb-metadata"):
        assert private.encode() not in records
    assert {path.name for path in (path.parent / "files").iterdir()} == {"media"}


def test_wandb_online_without_a_key_fails_without_a_prompt(tiny_config, tmp_path):
    command = [
        sys.executable,
        "-m",
        "jointnet",
        "train",
        tiny_config,
        "--tracking.wandb=online",
        "--out",
        tmp_path / "r",
    ]
    environment = make_environment_without_wandb_login(tmp_path) | {"WANDB_BASE_URL": "http://127.0.0.1:9"}
    completed = subprocess.run(
        command, env=environment, stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=300
    )
    assert (completed.returncode, "no API key" in completed.stderr, (tmp_path / "r").exists()) == (2, True, False)
