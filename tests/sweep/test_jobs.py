"""How jobs are allocated, stopped and explained, with short Python programs instead of training runs."""

import sys
import time

import pytest

from jointnet.sweep import local
from jointnet.sweep.cells import Run
from jointnet.sweep.jobs import LoggedProcess
from jointnet.sweep.slurm import TrainTask, read_job_error
from jointnet.train.config import Config

KILL_SELF = "import os; print('Step 1 of 9', flush=True); os.kill(os.getpid(), 9)"
WAIT_FOR_SIGTERM = """
import pathlib, signal, sys, time
directory = pathlib.Path(sys.argv[1])
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
directory.mkdir()
signal.sigwait([signal.SIGTERM])
time.sleep(float(sys.argv[2]))
(directory / "last.ckpt").touch()
"""


def make_runs(directory, run_count, **trainer_options):
    return [Run(directory / f"seed{seed}", {}, Config(trainer=trainer_options)) for seed in range(run_count)]


def wait_until(condition, timeout=60):
    deadline = time.monotonic() + timeout
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


@pytest.mark.parametrize(
    ("visible_gpus", "device_count", "job_count", "expected"),
    [
        ("3,4,5,6,7", 2, None, ["3,4", "5,6"]),
        ("3,4,5,6,7", 2, 3, ["3,4", "5,6", "3,4"]),
        ("2", 1, None, ["2"]),
        ("2", 1, 4, ["2"] * 4),
        ("0,1", 1, 9, ["0", "1", "0", "1", "0"]),
    ],
)
def test_allocate_job_slots_assigns_gpus(tmp_path, monkeypatch, visible_gpus, device_count, job_count, expected):
    monkeypatch.setattr("torch.cuda.device_count", lambda: len(visible_gpus.split(",")))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible_gpus)
    slots = local.allocate_job_slots(make_runs(tmp_path, 5, devices=device_count), job_count)
    assert [slot["CUDA_VISIBLE_DEVICES"] for slot in slots] == expected


@pytest.mark.parametrize(
    ("program", "expected"),
    [
        (KILL_SELF, "killed by signal SIGKILL, as when memory runs out. Lower --jobs or data.batch_seconds."),
        ("print('jointnet: last.ckpt: No space left\\nUserWarning: at exit'); exit(1)", "last.ckpt: No space left"),
        ("1 / 0", "exit status 1: ZeroDivisionError: division by zero"),
        ("exit(3)", "exit status 3: nothing was written to the log"),
        ("print('jointnet: a warning')", None),
    ],
)
def test_wait_for_error_names_cause_of_this_attempt(tmp_path, program, expected):
    log_path = tmp_path / "seed0.log"
    log_path.write_text("jointnet: the error of an earlier attempt\n")
    assert LoggedProcess([sys.executable, "-c", program], log_path, {}).wait_for_error() == expected


@pytest.mark.parametrize(("checkpoint_seconds", "timeout", "is_saved"), [(0.3, 60, True), (60, 0.3, False)])
def test_run_locally_waits_for_checkpoint_until_timeout(tmp_path, monkeypatch, checkpoint_seconds, timeout, is_saved):
    short_run, long_run = make_runs(tmp_path, 2, accelerator="cpu")
    long_argv = [sys.executable, "-c", WAIT_FOR_SIGTERM, str(long_run.directory), str(checkpoint_seconds)]
    monkeypatch.setattr(local, "build_train_command", lambda run: long_argv if run is long_run else ["true"])
    monkeypatch.setattr(local, "CHECKPOINT_TIMEOUT_SECONDS", timeout)
    results = local.run_locally([short_run, long_run], 2)
    assert next(results) == (short_run, None)
    wait_until(long_run.directory.exists)
    results.close()
    assert (long_run.directory / "last.ckpt").exists() == is_saved


def write_submitit_job(directory, task_outcomes, stderr=""):
    """The files of an ended job. A task whose outcome is None was killed before it wrote a result."""
    submitit = pytest.importorskip("submitit")
    job = submitit.SlurmJob(directory, "7_0", tasks=range(len(task_outcomes)))
    for index, outcome in enumerate(task_outcomes):
        paths = job.task(index).paths
        paths.stderr.write_text(stderr)
        if outcome is not None:
            submitit.core.utils.cloudpickle_dump(outcome, paths.result_pickle)
    return job


def test_read_job_error_reports_any_killed_rank(tmp_path):
    errors = [TrainTask()([sys.executable, "-c", program], tmp_path / "seed0.log") for program in ("pass", KILL_SELF)]
    assert read_job_error(write_submitit_job(tmp_path, [("success", errors[0])])) is None
    assert "SIGKILL" in read_job_error(write_submitit_job(tmp_path, [("success", error) for error in errors]))


def test_read_job_error_quotes_slurm_for_job_without_result(tmp_path):
    job = write_submitit_job(tmp_path, [None], "slurmstepd: error: Detected 1 oom_kill event\n")
    assert read_job_error(job) == "Slurm job 7_0 was killed or cancelled: slurmstepd: error: Detected 1 oom_kill event"
