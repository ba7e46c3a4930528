import json
import re
import shutil
import signal
import subprocess
import sys

import numpy as np
import psutil
import pytest
import torch

import jointnet
from jointnet.io.atomic_write import read_rows, write_table
from jointnet.sweep import local
from jointnet.sweep.grid import expand_grid, parse_grid
from jointnet.sweep.jobs import JobResult, build_train_command
from jointnet.sweep.plan import plan_cells
from jointnet.sweep.statistics import compare_paired
from jointnet.train.config_loader import stack_configs
from tests.helpers import SPEECH_DIRECTORY, run_jointnet
from tests.release.stored_project import SWEEP_ARGV, extract_project
from tests.sweep.slurm_cluster import start_single_node_slurm
from tests.sweep.test_jobs import wait_until

requires_slurm = pytest.mark.skipif(not shutil.which("slurmctld"), reason="needs Slurm's daemons (docs/development.md)")


def read_table(sweep_directory):
    return read_rows(sweep_directory / "table.csv")


def count_distinct_models(sweep_directory):
    return len({path.read_bytes() for path in sweep_directory.glob("*/*/model/weights.safetensors")})


@pytest.fixture
def started_runs(monkeypatch):
    """Runs a sweep's jobs in this process, which saves their import time, and records their directories."""
    directories = []

    def run_in_process(runs, job_count):
        for run in runs:
            directories.append(run.directory)
            exit_status = run_jointnet(*build_train_command(run)[3:])
            yield JobResult(run, f"exit status {exit_status}" if exit_status else None)

    monkeypatch.setattr(local, "run_locally", run_in_process)
    return directories


@pytest.fixture
def release_sweep(tmp_path, monkeypatch):
    """A finished sweep of loss.doa=1,0 with two seeds, whose command is `SWEEP_ARGV`."""
    extract_project(tmp_path)
    monkeypatch.chdir(tmp_path)
    return tmp_path / "sweep"


@pytest.mark.slow
@pytest.mark.parametrize(("signal_number", "is_sent_to_runs"), [(signal.SIGTERM, False), (signal.SIGINT, True)])
def test_sweep_checkpoints_its_runs_when_stopped(tiny_config, tmp_path, signal_number, is_sent_to_runs):
    """A terminal sends Ctrl-C to the sweep and to its runs."""
    argv = ["sweep", tiny_config, "--trainer={max_steps: 9999, val_check_interval: 9999}", "--out", tmp_path]
    metrics_path = tmp_path / "baseline" / "seed0" / "metrics.csv"
    with subprocess.Popen(
        [sys.executable, "-m", "jointnet", *argv],
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.default_int_handler),
    ) as sweep:
        try:
            wait_until(lambda: metrics_path.exists() and read_rows(metrics_path), timeout=300)
            (run_process,) = psutil.Process(sweep.pid).children()
            if is_sent_to_runs:
                run_process.send_signal(signal_number)
        finally:
            sweep.send_signal(signal_number)
    assert sweep.returncode == 128 + signal_number
    assert not run_process.is_running()
    assert torch.load(metrics_path.with_name("last.ckpt"), weights_only=True)["global_step"] >= 1


def test_sweep_continues_after_failed_run_and_retries_only_that(tiny_config, tmp_path, started_runs):
    options = ["--loss={activity: 0, mask: 0, signal: 0}", "--trainer.max_steps=1", "--data.test_count=1"]
    argv = ["sweep", tiny_config, *options, "--grid", "loss.doa=1,0", "--grid", "loss.ctc=0,1", "--out", tmp_path]
    assert run_jointnet(*argv) == 1
    assert [(row["loss.doa"], row["loss.ctc"], row["status"], bool(row["cpwer"])) for row in read_table(tmp_path)] == [
        ("1", "0", "done", True),
        ("1", "1", "done", True),
        ("0", "0", "failed", False),
        ("0", "1", "done", True),
    ]
    assert count_distinct_models(tmp_path) == 3
    report = (tmp_path / "report.html").read_text()
    assert all(text in report for text in ("exit status 2", "Two keys together", "Each key", "Against the baseline"))
    assert run_jointnet(*argv) == 1
    assert started_runs[4:] == [started_runs[2]]


def test_sweep_resumes_run_stopped_by_max_time(tiny_config, tmp_path, started_runs, capsys):
    argv = ["sweep", tiny_config, "--out", tmp_path]
    assert run_jointnet(*argv, "--trainer.max_time={microseconds: 1}") == 1
    assert "trainer.max_time stopped 1 run" in capsys.readouterr().err
    assert [(row["status"], row["seeds"], row["cpwer"]) for row in read_table(tmp_path)] == [("unfinished", "0", "")]
    assert run_jointnet(*argv) == 0
    assert [row["status"] for row in read_table(tmp_path)] == ["done"]


@pytest.mark.slow
def test_sweep_shares_init_and_test_scenes_and_adds_seeds(tiny_config, tiny_run, tmp_path, started_runs):
    options = [f"--init={tiny_run}", "--stages.localizer.frozen=true", "--trainer.max_steps=1"]
    argv = ["sweep", tiny_config, *options, "--grid", "data.scenes.snr=[5, 10],-5", "--out", tmp_path]
    assert run_jointnet(*argv) == 0
    assert [row["cpwer_p"] for row in read_table(tmp_path)] == ["", ""]
    assert run_jointnet(*argv, "--seeds=2") == 0
    assert [directory.name for directory in started_runs] == ["seed0", "seed0", "seed1", "seed1"]
    results = [json.loads((directory / "results.json").read_text()) for directory in started_runs]
    assert len({result["mixture_si_sdr"] for result in results}) == 1
    initial, final = (jointnet.load(directory).localizer.state_dict() for directory in (tiny_run, started_runs[-1]))
    assert all(initial[name].equal(final[name]) for name in initial)
    baseline, row = read_table(tmp_path)
    assert (baseline["data.scenes.snr"], row["data.scenes.snr"], row["seeds"]) == ("[5, 10]", "-5", "2")
    assert float(row["cpwer"]) == pytest.approx((results[1]["cpwer"] + results[3]["cpwer"]) / 2, abs=0.01)
    assert float(row["cpwer_change"]) == pytest.approx(float(row["cpwer"]) - float(baseline["cpwer"]), abs=0.01)
    assert run_jointnet(*argv, "--trainer.max_steps=2") == 0
    assert started_runs[4:] == started_runs[:2]


def test_sweep_escapes_values_in_paths_table_and_report(tiny_config, tmp_path, monkeypatch, started_runs):
    (tmp_path / "project").mkdir()
    monkeypatch.chdir(tmp_path / "project")
    values = ["../<i>up.csv", "=1+1.csv"]
    rows = [row | {"audio": SPEECH_DIRECTORY / row["audio"]} for row in read_rows(SPEECH_DIRECTORY / "test.csv")[:120]]
    for value in values:
        write_table(tmp_path / "project" / value, rows)
    options = ["--grid", f"data.train={','.join(values)}", "--trainer.max_steps=0", "--data.test_count=1"]
    assert run_jointnet("sweep", tiny_config, *options, "--out", tmp_path / "sweep") == 0
    assert [directory.parent.parent for directory in started_runs] == [tmp_path / "sweep"] * 2
    assert [row["data.train"] for row in read_table(tmp_path / "sweep")] == ["../<i>up.csv", "'=1+1.csv"]
    assert "<i>" not in (tmp_path / "sweep" / "report.html").read_text()


def test_sweep_marks_rows_with_oracle_input(tiny_config, tmp_path, started_runs):
    options = ["--grid", "model.localizer=srp_phat,null", "--trainer.max_steps=0", "--data.test_count=1"]
    assert run_jointnet("sweep", tiny_config, *options, "--out", tmp_path) == 0
    assert [row["oracle_inputs"] for row in read_table(tmp_path)] == ["", "directions"]
    assert "with oracle directions" in (tmp_path / "report.html").read_text()


@pytest.mark.parametrize(
    ("options", "expected_message"),
    [
        (["--grid", "loss.dao=1,0"], "Did you mean 'doa'"),
        (["--grid", "loss.doa=1,-1"], "loss.doa=-1: loss.doa"),
        (["--grid", "model.recognizer.width=16,18"], "width=18: "),
        (["--grid", "init=null,nowhere"], "not a model"),
        (["--grid", "loss.doa"], "expected KEY=V1,V2"),
        (["--grid", "loss.doa=1,1"], "repeated"),
        (["--grid", "seed=1,2"], "--seeds"),
        (["--grid", "data.test_scenes.rt60=0.2,0.4"], "data.test_scenes.rt60: differs"),
        (
            ["--grid", f"data.test={SPEECH_DIRECTORY / 'valid.csv'},{SPEECH_DIRECTORY / 'test.csv'}"],
            "data.test: differs",
        ),
        (["--data={valid: null, test: null}", "--grid", "data.train=a.csv,b.csv"], "Set data.test"),
        (["--grid", "normalizer=standard,chime6"], "normalizer: differs"),
        ([f"--grid=key{index}=1,2,3,4,5,6,7,8,9,10" for index in range(20)], "limit of 2000"),
        (["--slurm", "partition"], "is not like"),
        (["--init=an4", "--grid", "model.extractors=[mpdr],[mask_network,souden_mvdr]"], "cannot take effect"),
        (["--init=an4", "--grid", "model.recognizer.width=96,64"], "width=64: cannot take effect"),
    ],
)
def test_sweep_rejects_invalid_cell_before_any_run(tiny_config, tmp_path, refused, options, expected_message):
    assert expected_message in refused("sweep", tiny_config, *options, "--out", tmp_path / "sweep")
    assert not (tmp_path / "sweep").exists()


@pytest.mark.parametrize(
    ("grid_option", "options"),
    [
        ("loss.transducer=1,0", []),
        ("loss.clustering=0,1", []),
        ("loss.mask=1,0", ["--model.extractors=[mpdr]"]),
        ("loss.doa=1,0.1", ["--stages.localizer.frozen=true"]),
        ("loss.doa=1,1.0", []),
        ("schedule.attention={0: 0, 1: 1},{0: 1}", []),
        ("stages.filters.lr=0.1,0.2", []),
        ("stages.localizer.frozen=false,true", ["--model.localizer=srp_phat"]),
        ("optimizer.lr=0.1,0.2", ["--stages={localizer: {lr: 1}, extractors: {lr: 1}, recognizer: {lr: 1}}"]),
        ("search.lm_weight=0.5,1", []),
        ("search.beam=1,4", ["--model.recognizer=null"]),
        ("tokens.size=100,200", ["--tokens.kind=char"]),
        ("data.max_seconds=40,30", []),
        ("data.recorded_share=0.5,0.2", []),
        ("data.scenes.mics=4,6", ["--data.scenes.array=ring6"]),
        ("data.workers=0,1", []),
        ("tracking.project=a,b", []),
    ],
)
def test_sweep_rejects_key_without_effect(tiny_config, tmp_path, monkeypatch, refused, grid_option, options):
    monkeypatch.setattr("jointnet.train.run_checks.MAX_PROBED_EXAMPLES", 2)
    message = refused("sweep", tiny_config, *options, "--grid", grid_option, "--out", tmp_path / "sweep")
    assert re.search(f"--grid {grid_option.partition('=')[0]}: .* has no effect", message)
    assert not (tmp_path / "sweep").exists()


@pytest.mark.parametrize("one_at_a_time", [False, True])
@pytest.mark.parametrize(
    "grid_options",
    [
        ["model.recognizer.heads=[transducer, ctc],[ctc]", "loss.transducer=1,0.5"],
        ["optimizer.name=muon,adamw", "optimizer.lr=0.001,0.002"],
        ["stages.localizer.frozen=false,true", "search.beam=1,4"],
        ["data.max_seconds=40,0.5", "trainer.max_steps=1,2"],
        ["tokens.kind=char,bpe", "schedule.ctc={0: 0, 1: 1},{0: 1}"],
    ],
)
def test_plan_cells_accepts_keys_with_effect_in_some_cell(tiny_config, tmp_path, grid_options, one_at_a_time):
    settings = expand_grid(parse_grid(grid_options), 1, one_at_a_time)
    cells = plan_cells(stack_configs([str(tiny_config)]), settings, 1, tmp_path)
    assert [cell.setting for cell in cells] == settings


def test_sweep_rejects_directory_with_other_content(tiny_config, tmp_path, refused):
    (tmp_path / "table.csv").write_text("audio,text\n")
    assert "not a sweep" in refused("sweep", tiny_config, "--out", tmp_path)
    (tmp_path / "grid.yaml").write_text("loss.doa: [1, 0]\n")
    assert "grid.yaml: exists" in refused("sweep", tiny_config, "--grid", "loss.doa=1,0", "--out", tmp_path)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["grid.yaml", "table.csv"]


def test_sweep_keeps_table_of_other_grid_keys(release_sweep, refused):
    other_argv = ["sweep", "config.yaml", "--grid", "loss.ctc=1,0", "--out", "sweep"]
    assert "grid.yaml: exists" in refused(*other_argv)
    assert run_jointnet("sweep", *SWEEP_ARGV) == 0
    assert "grid.yaml: exists" in refused(*other_argv)


def test_sweep_keeps_edited_table(release_sweep, refused):
    assert run_jointnet("sweep", *SWEEP_ARGV) == 0
    with (release_sweep / "table.csv").open("a") as file:
        file.write("my notes\n")
    assert "table.csv: exists and was modified" in refused("sweep", *SWEEP_ARGV)


def test_sweep_tests_release_runs_again_when_it_adds_runs(release_sweep, started_runs):
    weights_path = release_sweep / "loss.doa=1" / "seed0" / "model" / "weights.safetensors"
    stored_weights = weights_path.read_bytes()
    argv = ["config.yaml", "--trainer.max_steps=1", "--grid", "loss.doa=1,2", "--out", "sweep"]
    assert run_jointnet("sweep", *argv) == 0
    assert weights_path.read_bytes() == stored_weights
    assert all(row["si_sdri"] for row in read_table(release_sweep))
    assert run_jointnet("sweep", *argv) == 0
    assert len(started_runs) == 2


def test_sweep_does_not_retrain_release_run_without_checkpoint(release_sweep, refused):
    (release_sweep / "loss.doa=1" / "seed0" / "last.ckpt").unlink()
    assert "no last.ckpt" in refused("sweep", *SWEEP_ARGV, "--seeds=3")


def test_table_corrects_p_values_and_clips_intervals(release_sweep):
    shutil.copytree(release_sweep / "loss.doa=0", release_sweep / "loss.doa=2")
    totals = np.random.default_rng(0).random((3, 2, 20, 2)) * [1, 0] + [0, 1]
    totals[1, ..., 0] += 10
    totals[0, 0, :, 0] = 0
    for value, cell_totals in zip("102", totals, strict=True):
        for seed, run_totals in enumerate(cell_totals):
            run_directory = release_sweep / f"loss.doa={value}" / f"seed{seed}"
            rows = [
                {"example": index, "cpwer_sum": error_sum, "cpwer_count": word_count}
                for index, (error_sum, word_count) in enumerate(run_totals.tolist())
            ]
            write_table(run_directory / "scores.csv", rows)
            config_path = run_directory / "config.yaml"
            config_path.write_text(re.sub(r"\bdoa: [\d.]+", f"doa: {value}", config_path.read_text()))
    assert run_jointnet("sweep", *(argument.replace("=1,0", "=1,0,2") for argument in SWEEP_ARGV)) == 0
    baseline, shifted, _ = read_table(release_sweep)
    assert float(baseline["cpwer_low"]) == 0
    assert float(shifted["cpwer_p"]) == pytest.approx(2 * compare_paired(totals[1], totals[0]).p, abs=1e-4)


def test_table_does_not_compare_different_test_sets(release_sweep):
    scores_path = release_sweep / "loss.doa=0" / "seed0" / "scores.csv"
    scores_path.write_text("".join(scores_path.read_text().splitlines(keepends=True)[:-1]))
    assert run_jointnet("sweep", *SWEEP_ARGV) == 0
    assert [(bool(row["cpwer"]), row["cpwer_change"]) for row in read_table(release_sweep)] == [(True, "")] * 2


@pytest.mark.slow
@requires_slurm
def test_sweep_runs_on_slurm_with_one_or_two_ranks(tiny_config, tmp_path, monkeypatch, refused):
    directory = tmp_path / "sweep"
    argv = ["sweep", tiny_config, "--grid", "trainer.devices=1,2", "--grid", "loss.ctc=1,0", "--out", directory]
    with start_single_node_slurm(tmp_path / "slurm", monkeypatch):
        assert "partition" in refused(*argv, "--slurm", "partition=nowhere")
        assert run_jointnet(*argv, "--slurm", "partition=main time=10") == 0
    assert [row["status"] for row in read_table(directory)] == ["done"] * 4
    assert count_distinct_models(directory) == 4


@pytest.mark.slow
@requires_slurm
@pytest.mark.parametrize("rank_count", [1, 2])
def test_slurm_job_is_requeued_and_resumes_at_time_limit(tiny_config, tmp_path, monkeypatch, rank_count):
    directory = tmp_path / "sweep"
    options = ["--trainer.max_steps=20", f"--trainer.devices={rank_count}", "--slurm", "time=10 job-name=requeued"]
    argv = [sys.executable, "-m", "jointnet", "sweep", tiny_config, *options, "--out", directory]
    with start_single_node_slurm(tmp_path / "slurm", monkeypatch), subprocess.Popen(argv) as sweep:
        wait_until(lambda: sweep.poll() is not None or any(directory.glob("*/*/last.ckpt")), timeout=600)
        subprocess.run(["scancel", "--signal=USR2", "--name=requeued"], check=True)
        assert sweep.wait() == 0
    (log_path,) = directory.glob("*/*.log")
    first_start, second_start = map(int, re.findall(r"utterances, at step (\d+) of 20", log_path.read_text()))
    assert first_start == 0 < second_start < 20
    assert [row["status"] for row in read_table(directory)] == ["done"]
