"""Real processes on the CPU: two ranks on one node, two nodes on loopback, and Slurm's environment variables."""

import os
import shutil
import signal
import subprocess
import sys
import time

import pytest
import torch
from lhotse import CutSet

from jointnet.data import shards
from jointnet.data.clips import load_clips
from jointnet.train import JointDataModule, JointModule
from jointnet.train.config_loader import resolve_config
from jointnet.train.run_checks import has_unused_parameters
from jointnet.train.trainer import create_trainer, select_hardware_options
from jointnet.train.trainer_options import parse_trainer_options
from jointnet.utils.errors import UserError
from tests.helpers import SPEECH_DIRECTORY, find_free_port, run_jointnet
from tests.train.runs import read_checkpoint_step, read_column, read_metrics, read_results

SPY_PLUGIN = """
import os, time, torch
from jointnet.layers import register
from jointnet.train import JointModule

training_step = JointModule.training_step
state = {"is_poisoned": False}

def record_training_step(self, batch, batch_index):
    with open(os.environ["SPY_PATH"], "a") as file:
        print(self.global_step, self.global_rank, *batch.names, file=file)
    is_blocked = self.global_step == int(os.environ.get("BLOCKED_STEP", -1))
    while is_blocked and not os.path.exists(os.environ["RELEASE_PATH"]):
        time.sleep(0.1)
    state["is_poisoned"] = (self.global_step, self.global_rank) == (1, 1)
    return training_step(self, batch, batch_index)

JointModule.training_step = record_training_step

@register("loss", "poison")
def compute_poison_loss(step):
    level = step.output.streams.signal.waveform.sum((1, 2, 3))
    return level * (float("nan") if state["is_poisoned"] else 0), torch.ones_like(level)
"""


@pytest.fixture(scope="module")
def data_directory(tiny_config, tmp_path_factory):
    """Mono speech and seven array recordings with only text labels, both as files and as shards."""
    directory = tmp_path_factory.mktemp("data")
    assert run_jointnet("prepare", "table", SPEECH_DIRECTORY / "valid.csv", "--out", directory / "speech") == 0
    assert run_jointnet("simulate", tiny_config, "--count", 7, "--out", directory / "scenes") == 0
    for name, shard_size in (("speech", 20), ("scenes", 3)):
        cuts = CutSet.from_file(directory / name / "cuts.jsonl.gz").to_eager()
        for cut in cuts:
            for supervision in cut.supervisions:
                supervision.custom = None
        (directory / f"{name}_shar").mkdir()
        cuts = cuts.filter(lambda cut: cut.start < 8)
        cuts.to_shar(directory / f"{name}_shar", {"recording": "flac"}, shard_size=shard_size)
    (directory / "spy.py").write_text(SPY_PLUGIN)
    return directory


@pytest.fixture
def mixed_argv(tiny_config, data_directory):
    """Batches alternate between the two sources, so without accumulation rank 1 never has a DOA label."""
    return [
        "train",
        tiny_config,
        f"--data.train=[{data_directory / 'speech_shar'}, {data_directory / 'scenes_shar'}]",
        f"--data.valid={data_directory / 'scenes_shar'}",
        f"--plugins=[{data_directory / 'spy.py'}]",
        "--loss.poison=1",
        "--trainer.max_steps=6",
    ]


def start_command(argv, run_directory, launcher=(), **variables):
    command = [sys.executable, *launcher, "-m", "jointnet", *argv, "--out", run_directory]
    paths = {"SPY_PATH": f"{run_directory}.spy", "RELEASE_PATH": f"{run_directory}.release"}
    environment = os.environ | paths | {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"} | variables
    return subprocess.Popen(
        command, env=environment, stdin=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True, start_new_session=True
    )


def wait_for_exit(process, exit_status=0):
    try:
        stderr = process.communicate(timeout=300)[1]
    except subprocess.TimeoutExpired:
        os.killpg(process.pid, signal.SIGKILL)
        raise
    assert process.returncode == exit_status, stderr
    return stderr


def read_batches(run_directory):
    """Return the example names of the last batch of each (step, rank)."""
    path = run_directory.with_suffix(".spy")
    lines = [line.split() for line in path.read_text().splitlines()] if path.exists() else []
    return {(int(line[0]), int(line[1])): line[2:] for line in lines if len(line) > 2}


def wait_until_step(process, run_directory, step):
    while not {(step, 0), (step, 1)} <= read_batches(run_directory).keys():
        assert process.poll() is None, process.stderr.read()
        time.sleep(0.1)


def read_outcome(run_directory):
    weights = (run_directory / "model" / "weights.safetensors").read_bytes()
    return read_metrics(run_directory), read_batches(run_directory), weights, read_results(run_directory)


@pytest.mark.slow
def test_two_ranks_skip_together_and_resume_exactly_after_sigkill(mixed_argv, tmp_path):
    argv = [*mixed_argv, "--trainer.devices=2"]
    uninterrupted = tmp_path / "uninterrupted"
    stderr = wait_for_exit(start_command(argv, uninterrupted))
    batches = read_batches(uninterrupted)
    assert stderr.count("Skipping step 2") == stderr.count("Skipping") == 2
    assert f"loss poison of {batches[1, 1][0]}" in stderr
    assert batches.keys() == {(step, rank) for step in range(6) for rank in range(2)}
    simulated_names = [name for step in range(6) for name in batches[step, 0]]
    assert len(set(simulated_names)) == len(simulated_names)
    assert all(name.startswith("test") for step in range(6) for name in batches[step, 1])

    killed = tmp_path / "killed"
    process = start_command(argv, killed, BLOCKED_STEP="3")
    wait_until_step(process, killed, 3)
    os.killpg(process.pid, signal.SIGKILL)
    wait_for_exit(process, -signal.SIGKILL)
    assert "at step 2 of 6" in wait_for_exit(start_command(argv, killed))
    assert read_outcome(killed) == read_outcome(uninterrupted)


@pytest.mark.slow
def test_two_ranks_with_workers_and_accumulation_resume_exactly_after_signals(mixed_argv, tmp_path):
    argv = [*mixed_argv, "--trainer.devices=2", "--data.workers=1", "--trainer.accumulate_grad_batches=2"]
    wait_for_exit(start_command(argv, tmp_path / "uninterrupted"))
    run = tmp_path / "run"
    for step, send_signal, signal_number in ((0, os.killpg, signal.SIGTERM), (3, os.kill, signal.SIGINT)):
        process = start_command(argv, run, BLOCKED_STEP=str(step))
        wait_until_step(process, run, step)
        send_signal(process.pid, signal_number)
        run.with_suffix(".release").touch()
        stderr = wait_for_exit(process, 128 + signal_number)
        run.with_suffix(".release").unlink()
        assert "Traceback" not in stderr
        assert stderr.count(f"stopped by {signal_number.name}") == 1
        assert step < read_checkpoint_step(run) <= step + 2
    wait_for_exit(start_command(argv, run))
    assert read_outcome(run) == read_outcome(tmp_path / "uninterrupted")


@pytest.mark.slow
@pytest.mark.parametrize(
    "option",
    [*(f"--loss.{name}=0" for name in ("ctc", "doa", "activity", "mask", "signal")), "--stages.extractors.frozen=true"],
)
def test_two_ranks_train_and_score_each_example_once(tiny_config, tmp_path, option):
    run = tmp_path / "run"
    wait_for_exit(start_command(["train", tiny_config, "--trainer.devices=2", option, "--trainer.max_steps=2"], run))
    assert [row["step"] for row in read_metrics(run)] == ["1", "2", "2"]
    assert run_jointnet("evaluate", run, tiny_config, "--quick", "--out", tmp_path / "scores") == 0
    assert read_results(run) == read_results(tmp_path / "scores")
    trainer = create_trainer(resolve_config(tiny_config), tmp_path)
    trainer.callbacks = []
    module = JointModule.load_from_checkpoint(run / "last.ckpt")
    (metrics,) = trainer.validate(module, JointDataModule(tiny_config), verbose=False)
    assert read_column(run, "valid/cpwer") == [(2, pytest.approx(metrics["valid/cpwer"]))]


def start_two_nodes(argv, run_directories):
    rendezvous = ["--nnodes=2", "--nproc-per-node=1", "--master-addr=127.0.0.1", f"--master-port={find_free_port()}"]
    return [
        start_command(argv, directory, ["-m", "torch.distributed.run", *rendezvous, f"--node-rank={node}"])
        for node, directory in enumerate(run_directories)
    ]


@pytest.mark.slow
def test_two_torchrun_nodes_match_two_local_ranks(mixed_argv, tmp_path):
    wait_for_exit(start_command([*mixed_argv, "--trainer.devices=2"], tmp_path / "ranks"))
    for node in start_two_nodes(mixed_argv, [tmp_path / "nodes"] * 2):
        wait_for_exit(node)
    assert read_outcome(tmp_path / "nodes") == read_outcome(tmp_path / "ranks")
    nodes = start_two_nodes([*mixed_argv, "--trainer.max_steps=8"], [tmp_path / "nodes", tmp_path / "unshared"])
    assert "a directory that all nodes share" in "".join(wait_for_exit(node, 1) for node in nodes)


@pytest.fixture
def create_slurm_trainer(tiny_config, tmp_path, monkeypatch):
    def create(variables, overrides):
        defaults = {"JOB_ID": 7, "JOB_NAME": "job", "NNODES": 1, "PROCID": 0, "LOCALID": 0, "NODEID": 0}
        for name, value in (defaults | variables).items():
            monkeypatch.setenv(f"SLURM_{name}", str(value))
        return create_trainer(resolve_config(tiny_config, overrides), tmp_path)

    return create


@pytest.mark.parametrize(
    "variables",
    [
        {"NTASKS": 1},
        {"NTASKS": 4},
        {"NTASKS": 4, "NTASKS_PER_NODE": 4},
        {"NTASKS": 4, "STEP_ID": 4294967290},
        {"NTASKS": 4, "STEP_ID": 0, "PTY_PORT": 1},
        {"NTASKS": 1, "STEP_ID": 0},
    ],
    ids=["sbatch", "sbatch_ntasks", "sbatch_ntasks_per_node", "salloc", "srun_pty", "srun_one_task"],
)
def test_trainer_starts_its_own_ranks_outside_a_multi_task_srun_step(create_slurm_trainer, variables):
    trainer = create_slurm_trainer(variables, {"trainer.devices": 4})
    assert trainer.world_size == 4
    assert not trainer.strategy.cluster_environment.creates_processes_externally


def test_trainer_takes_its_shape_from_an_srun_step(create_slurm_trainer):
    trainer = create_slurm_trainer({"NTASKS": 6, "NNODES": 3, "STEP_NUM_NODES": 2, "STEP_ID": 1}, {})
    assert (trainer.num_devices, trainer.num_nodes, trainer.world_size) == (3, 2, 6)
    assert trainer.strategy.cluster_environment.creates_processes_externally


@pytest.mark.parametrize("device_count", [1, 4])
def test_trainer_rejects_devices_other_than_the_srun_tasks(create_slurm_trainer, device_count):
    with pytest.raises(UserError, match="started 2 processes"):
        create_slurm_trainer({"NTASKS": 2, "STEP_ID": 0}, {"trainer.devices": device_count})


def test_trainer_takes_its_shape_from_torchrun_inside_a_slurm_job(create_slurm_trainer, monkeypatch):
    variables = {"TORCHELASTIC_RUN_ID": "1", "WORLD_SIZE": "4", "GROUP_WORLD_SIZE": "2"}
    for name, value in (variables | dict.fromkeys(["RANK", "LOCAL_RANK", "GROUP_RANK"], "0")).items():
        monkeypatch.setenv(name, value)
    trainer = create_slurm_trainer({"NTASKS": 2, "NNODES": 2, "STEP_ID": 0}, {})
    assert (trainer.num_devices, trainer.num_nodes, trainer.world_size) == (2, 2, 4)


@pytest.mark.parametrize(("is_native", "expected"), [(True, "bf16-mixed"), (False, "32-true")])
def test_default_precision_avoids_emulated_bfloat16(monkeypatch, is_native, expected):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(
        torch.cuda, "is_bf16_supported", lambda including_emulation=True: is_native or including_emulation
    )
    assert select_hardware_options(parse_trainer_options({}))["precision"] == expected


@pytest.mark.parametrize(
    ("overrides", "expected"), [({}, False), ({"loss.ctc": 0}, True), ({"schedule.doa": {0: 1, 1: 0}}, True)]
)
def test_ddp_searches_for_unused_parameters_only_if_there_are_any(tiny_config, overrides, expected):
    batches = JointDataModule(tiny_config).training_batches
    assert has_unused_parameters(JointModule(tiny_config, overrides), batches) == expected


@pytest.mark.parametrize("name", ["speech", "scenes"])
def test_shards_hold_the_same_clips_and_open_lazily(data_directory, name):
    shards._read_shard_index.cache_clear()
    expected = {clip.name: clip for clip in load_clips([data_directory / name])}
    clips = load_clips([data_directory / f"{name}_shar"])
    assert len({clip.files for clip in clips}) > 2
    assert shards._read_shard_index.cache_info().currsize == 0
    cuts = CutSet.from_file(data_directory / name / "cuts.jsonl.gz").to_eager()
    for clip in clips[::-3]:
        assert [talker.text for talker in clip.talkers] == [talker.text for talker in expected[clip.name].talkers]
        torch.testing.assert_close(clip.read(), torch.from_numpy(cuts[clip.name].load_audio()), atol=5e-3, rtol=0)


def test_load_clips_names_a_missing_or_truncated_shard(data_directory, tmp_path):
    directory = shutil.copytree(data_directory / "scenes_shar", tmp_path / "copy")
    os.truncate(directory / "recording.000002.tar", 3000)
    with pytest.raises(UserError, match=r"recording\.000002\.tar: damaged"):
        load_clips([directory])[-1].read()
    (directory / "recording.000001.tar").unlink()
    with pytest.raises(UserError, match=r"missing: .*recording\.000001\.tar"):
        load_clips([directory])
    (directory / "cuts.000000.jsonl.gz").unlink()
    with pytest.raises(UserError, match="cuts of that shard are missing"):
        load_clips([directory])
