import json
import os
import subprocess
import sys
import zipfile

import pytest

from tests.helpers import ROOT, run_jointnet


@pytest.mark.parametrize("argv", [["--help"], ["train", "--help"], ["transcribe", "--help"]], ids=" ".join)
def test_help_imports_no_heavy_module(argv):
    completed = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "jointnet", *argv], capture_output=True, text=True, check=True
    )
    assert "usage: jointnet" in completed.stdout
    assert not {line.split()[-1] for line in completed.stderr.splitlines()} & {
        "torch",
        "numpy",
        "pydantic",
        "rich",
        "yaml",
    }


def test_list_prints_one_name_per_line(capsys):
    assert run_jointnet("list") == 0
    names = {"quickstart", "an4", "any_array", "souden_mvdr", "wpe", "ctc", "transducer", "respeaker_usb_4_mic_array"}
    lines = capsys.readouterr().out.splitlines()
    assert names <= set(lines)
    assert all(line.isidentifier() for line in lines)


def test_parse_reports_usage_errors_in_one_line(refused):
    assert "--out" in refused("train", "quickstart")
    assert "Did you mean 'quickstart'" in refused("train", "quikstart", "--out", "x")
    assert "lacks a value" in refused("train", "quickstart", "--fast", "--out", "x")


def test_simulated_files_score_like_their_scenes(tiny_config, tmp_path):
    assert run_jointnet("simulate", tiny_config, "--data.test_count", 6, "--out", tmp_path / "scenes") == 0
    assert run_jointnet("evaluate", "an4", tmp_path / "scenes", "--out", tmp_path / "files") == 0
    assert run_jointnet("evaluate", "an4", tiny_config, "--data.test_count=6", "--out", tmp_path / "direct") == 0
    files, direct = (json.loads((tmp_path / name / "results.json").read_text()) for name in ("files", "direct"))
    assert direct["examples"] == 6
    for key in ("angle_error", "si_sdr", "mixture_si_sdr", "words", "talkers"):
        assert files[key] == pytest.approx(direct[key], abs=0.15)
    assert "Beam patterns" in (tmp_path / "files" / "report.html").read_text()


@pytest.mark.slow
def test_wheel_trains_the_quick_start_outside_the_checkout(tmp_path):
    subprocess.run([sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path], cwd=ROOT, check=True)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        assert {name.split("/")[0] for name in wheel.namelist() if "dist-info" not in name} == {"jointnet"}
        wheel.extractall(site := tmp_path / "site")
    assert (site / "jointnet/checkpoints/an4/weights.safetensors").is_file()
    options = ["--trainer.max_steps=1", "--data.valid_count=2", "--data.test_count=2", "--data.batch_seconds=2"]
    command = [sys.executable, "-m", "jointnet", "train", "quickstart", *options, "--out", "run"]
    subprocess.run(
        command, cwd=tmp_path, env=os.environ | {"PYTHONPATH": str(site)}, stdin=subprocess.DEVNULL, check=True
    )
    assert str(site) in (tmp_path / "run" / "config.yaml").read_text()
    assert (tmp_path / "run" / "report.html").is_file()
