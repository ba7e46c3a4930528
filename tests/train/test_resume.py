"""A run survives signals, time limits, failures and moves, and resumes to the same weights."""

import csv
import json
import os
import resource
import shutil
import signal
import subprocess
import sys
import time

import pytest
import torch
import yaml

from jointnet.train import JointModule
from jointnet.train.config_loader import load_config
from jointnet.train.run_directory import check_run_directory, is_finished, lock_directory
from jointnet.utils.errors import UserError
from tests.helpers import SPEECH_DIRECTORY, SQUARE, run_jointnet, simulate_anechoic, write_wav
from tests.train.runs import (
    has_equal_weights,
    load_weights,
    read_checkpoint_step,
    read_metrics,
    read_results,
    read_stored_config,
    train_run,
    write_speech_table,
)

OPTIONS = [
    "--trainer.max_steps=6",
    "--trainer.val_check_interval=3",
    "--trainer.log_every_n_steps=2",
    "--trainer.accumulate_grad_batches=2",
    "--model.recognizer.dropout=0.2",
    "--average=2",
]


@pytest.fixture(scope="module")
def uninterrupted_run(tiny_config, tmp_path_factory):
    return train_run(tiny_config, tmp_path_factory.mktemp("uninterrupted"), *OPTIONS)


def inject_once(patch, hook_name, step, action):
    """Call `action` when the module's hook first runs with `step` optimizer steps completed."""
    hook = getattr(JointModule, hook_name)
    actions = [action]

    def run_hook(self, *args):
        if self.global_step == step and actions:
            actions.pop()()
        return hook(self, *args)

    patch.setattr(JointModule, hook_name, run_hook)


def raise_error(error):
    def raise_it():
        raise error

    return raise_it


def assert_equal_runs(actual, expected):
    assert has_equal_weights(load_weights(actual), load_weights(expected))
    assert read_metrics(actual) == read_metrics(expected)


@pytest.mark.parametrize(
    ("signal_number", "hook_name", "step", "saved_step"),
    [
        (signal.SIGTERM, "training_step", 0, 1),
        (signal.SIGINT, "training_step", 2, 3),
        (signal.SIGTERM, "validation_step", 3, 3),
        (signal.SIGINT, "validation_step", 6, 6),
    ],
)
def test_signal_saves_and_resumes_exactly(
    tiny_config, uninterrupted_run, tmp_path, refused, monkeypatch, signal_number, hook_name, step, saved_step
):
    with monkeypatch.context() as patch:
        inject_once(patch, hook_name, step, lambda: signal.raise_signal(signal_number))
        message = refused("train", tiny_config, *OPTIONS, "--out", tmp_path, exit_status=128 + signal_number)
    assert f"stopped by {signal_number.name}: saved {tmp_path / 'last.ckpt'} at step {saved_step} of 6" in message
    assert read_checkpoint_step(tmp_path) == saved_step
    assert not (tmp_path / "results.json").exists()
    assert_equal_runs(train_run(tiny_config, tmp_path, *OPTIONS), uninterrupted_run)


def test_crash_resumes_exactly_with_other_worker_count(tiny_config, uninterrupted_run, tmp_path, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        inject_once(patch, "training_step", 5, raise_error(ZeroDivisionError()))
        train_run(tiny_config, tmp_path, *OPTIONS)
    assert read_checkpoint_step(tmp_path) == 3
    assert_equal_runs(train_run(tiny_config, tmp_path, *OPTIONS, "--data.workers=1"), uninterrupted_run)


def test_max_time_leaves_an_unfinished_run_that_continues(tiny_config, uninterrupted_run, tmp_path, caplog):
    overrides = [tuple(option[2:].split("=")) for option in OPTIONS]
    config = load_config([str(tiny_config)], overrides).resolved()
    for expected_step in range(1, 6):
        train_run(tiny_config, tmp_path, *OPTIONS, "--trainer.max_time=00:00:00")
        assert read_checkpoint_step(tmp_path) == expected_step
        assert not is_finished(tmp_path, config)
    assert "the run is unfinished" in caplog.text
    train_run(tiny_config, tmp_path, *OPTIONS, "--trainer.max_time=00:00:00")
    assert is_finished(tmp_path, config)
    assert_equal_runs(tmp_path, uninterrupted_run)


def test_is_finished_rejects_results_of_fewer_steps(tiny_config, tiny_run, tmp_path):
    """Release 0.1.0 wrote results.json when trainer.max_time stopped a run."""
    run = shutil.copytree(tiny_run, tmp_path / "run")
    config = load_config([str(tiny_config)]).resolved()
    assert is_finished(run, config)
    index = json.loads((run / "model/model.json").read_text())
    index["provenance"]["steps"] = 2
    (run / "model/model.json").write_text(json.dumps(index))
    assert not is_finished(run, config)


def test_finished_run_is_unchanged_by_the_same_command(tiny_config, tiny_run, tmp_path):
    assert_equal_runs(train_run(tiny_config, shutil.copytree(tiny_run, tmp_path / "copy")), tiny_run)


def test_write_error_keeps_the_checkpoint_and_results(tiny_config, tiny_run, tmp_path, refused):
    run = shutil.copytree(tiny_run, tmp_path / "run")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, ((run / "last.ckpt").stat().st_size // 2, limits[1]))
    try:
        message = refused("train", tiny_config, "--trainer.max_steps=4", "--out", run, exit_status=1)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert message == f"jointnet: {run / 'last.ckpt'}: File too large"
    assert (run / "last.ckpt").read_bytes() == (tiny_run / "last.ckpt").read_bytes()
    assert read_results(run) == read_results(tiny_run)
    assert read_metrics(train_run(tiny_config, run, "--trainer.max_steps=4"))[-1]["step"] == "4"


@pytest.mark.parametrize(
    "allocate",
    [raise_error(torch.OutOfMemoryError("CUDA out of memory.")), lambda: torch.empty(2**50), lambda: bytes(2**50)],
    ids=["cuda", "cpu", "python"],
)
def test_out_of_memory_names_a_setting_that_can_then_be_lowered(tiny_config, tmp_path, refused, monkeypatch, allocate):
    inject_once(monkeypatch, "training_step", 0, allocate)
    assert "Lower data.batch_seconds (now 2)" in refused("train", tiny_config, "--out", tmp_path, exit_status=1)
    check_run_directory(tmp_path, load_config([str(tiny_config)], [("data.batch_seconds", "1")]).resolved())


@pytest.mark.parametrize("relocate", [shutil.move, shutil.copytree], ids=["moved", "copied"])
def test_relocated_project_resumes(tiny_config, tiny_run, tmp_path, monkeypatch, caplog, relocate):
    project = tmp_path / "project"
    shutil.copytree(SPEECH_DIRECTORY / "audio", project / "audio", ignore=shutil.ignore_patterns("train*", "test*"))
    shutil.copy(SPEECH_DIRECTORY / "valid.csv", project)
    shutil.copytree(tiny_run / "model", project / "start")
    options = ["--data.train=valid.csv", "--init=start", "--trainer.limit_val_batches=0"]
    monkeypatch.chdir(project)
    train_run(tiny_config, "run", *options, "--trainer.max_steps=1")
    monkeypatch.chdir(relocate(project, tmp_path / "relocated"))
    train_run(tiny_config, "run", *options, "--trainer.max_steps=2")
    assert "at step 1 of 2" in caplog.text


def test_resume_rejects_a_changed_table(tiny_config, tmp_path, refused):
    table = write_speech_table(tmp_path / "train.csv")
    run = train_run(tiny_config, tmp_path / "run", f"--data.train={table}", "--trainer.max_steps=1")
    write_speech_table(table, lambda text: text.replace("z", "q"))
    message = refused("train", tiny_config, f"--data.train={table}", "--out", run)
    assert "(train.csv): its content has changed" in message


def test_train_never_overwrites_another_run(tiny_config, tiny_run, tmp_path, refused):
    contents = {path: path.read_bytes() for path in tiny_run.rglob("*") if path.is_file()}
    assert "loss.ctc = 1.0 instead of 0.5" in refused("train", tiny_config, "--loss.ctc=0.5", "--out", tiny_run)
    assert "past trainer.max_steps" in refused("train", tiny_config, "--trainer.max_steps=1", "--out", tiny_run)
    assert "is a run" in refused("evaluate", tiny_run, tiny_config, "--out", tiny_run)
    assert contents == {path: path.read_bytes() for path in tiny_run.rglob("*") if path.is_file()}
    (tmp_path / "thesis.tex").touch()
    assert "not a run" in refused("train", tiny_config, "--out", tmp_path)


def test_train_rejects_a_locked_directory(tiny_config, tmp_path, refused):
    with lock_directory(tmp_path):
        assert "another process" in refused("train", tiny_config, "--out", tmp_path)
    assert not (tmp_path / "config.yaml").exists()


def test_check_run_directory_fills_in_settings_added_since(tiny_config, tmp_path):
    config = load_config([str(tiny_config)]).resolved()
    stored = config.model_dump(mode="json")
    del stored["data"]["scenes"]["walking"], stored["model"]["extractors"][0]["causal"]
    (tmp_path / "config.yaml").write_text(yaml.safe_dump(stored))
    check_run_directory(tmp_path, config)
    with pytest.raises(UserError, match=r"walking = 0\.0 instead of 0\.5"):
        check_run_directory(tmp_path, load_config([str(tiny_config)], [("data.scenes.walking", "0.5")]).resolved())


def test_resume_rejects_a_newer_checkpoint_format(tiny_config, tiny_run, tmp_path, refused):
    run = shutil.copytree(tiny_run, tmp_path / "run")
    checkpoint = torch.load(run / "last.ckpt", weights_only=True)
    checkpoint["jointnet"]["format"] += 1
    torch.save(checkpoint, run / "last.ckpt")
    assert "Upgrade jointnet" in refused("train", tiny_config, "--out", run)


@pytest.mark.slow
def test_an4_run_survives_a_truncated_file_sigterm_and_max_time(real_data, tmp_path):
    with (real_data / "an4/train.csv").open() as file:
        rows = [[real_data / "an4" / row["audio"], row["speaker"], row["text"]] for row in csv.DictReader(file)]
    content = rows[0][0].read_bytes()
    (tmp_path / "truncated.flac").write_bytes(content[: len(content) // 2])
    with (tmp_path / "train.csv").open("w", newline="") as file:
        csv.writer(file).writerows([["audio", "speaker", "text"], *rows, ["truncated.flac", *rows[0][1:]]])
    counts = ["--data.valid_count=2", "--data.test_count=2"]
    steps = ["--trainer.max_steps=8", "--trainer.val_check_interval=4", "--trainer.log_every_n_steps=1"]
    options = [
        f"--data.train={tmp_path / 'train.csv'}",
        "--data.workers=1",
        "--trainer.accelerator=cpu",
        *counts,
        *steps,
    ]
    run = tmp_path / "run"

    def start_training(run_directory, *extra_options):
        argv = [sys.executable, "-m", "jointnet", "train", "small", *options, *extra_options, "--out", run_directory]
        return subprocess.Popen(argv, stderr=subprocess.PIPE, text=True, start_new_session=True)

    def wait_for_exit(process, exit_status=0):
        stderr = process.communicate(timeout=900)[1]
        assert process.returncode == exit_status, stderr
        return stderr

    assert "truncated.flac" in wait_for_exit(start_training(tmp_path / "uninterrupted"))
    process = start_training(run)
    while process.poll() is None and not ((run / "metrics.csv").exists() and read_metrics(run)):
        time.sleep(0.02)
    os.killpg(process.pid, signal.SIGTERM)  # As a scheduler does, to the workers too.
    assert "stopped by SIGTERM" in wait_for_exit(process, 143)
    interrupted_step = read_checkpoint_step(run)
    assert "unfinished" in wait_for_exit(start_training(run, "--trainer.max_time=00:00:00:00"))
    assert read_checkpoint_step(run) == interrupted_step + 1 < 8
    wait_for_exit(start_training(run))
    assert_equal_runs(run, tmp_path / "uninterrupted")
    assert read_stored_config(run)["trainer"]["max_steps"] == 8

    test_table = real_data / "an4/test.csv"
    assert (
        run_jointnet("evaluate", run, test_table, "--data.test_count=2", "--quick", "--out", tmp_path / "scores") == 0
    )
    assert read_results(tmp_path / "scores")["examples"] == 2
    assert run_jointnet("export", run, "--out", tmp_path / "bundle") == 0
    assert has_equal_weights(load_weights(tmp_path / "bundle"), load_weights(run))
    audio = write_wav(tmp_path / "meeting.wav", simulate_anechoic([40, 200], SQUARE)[0])
    options = ["--model", tmp_path / "bundle", "--array", "respeaker_usb_4_mic_array", "--out", tmp_path / "transcript"]
    assert run_jointnet("transcribe", audio, *options) == 0
    assert (tmp_path / "transcript/meeting.json").is_file()
