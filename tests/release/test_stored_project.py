"""What users stored with release ee641e0 opens whole."""

import csv
import json
from pathlib import Path

import pytest
import safetensors.torch
import torch

import jointnet
from tests.release.outputs import run_command, transcribe_scene
from tests.release.stored_project import SWEEP_ARGV, TRAIN_ARGV, extract_project
from tests.release.test_frozen_outputs import assert_transcript_matches, read_reference


@pytest.fixture(autouse=True)
def _enter_project(tmp_path, monkeypatch):
    extract_project(tmp_path)
    monkeypatch.chdir(tmp_path)


def read_csv(path):
    with Path(path).open(encoding="utf-8") as file:
        return list(csv.DictReader(file))


def read_step_count(bundle_directory):
    return json.loads(Path(bundle_directory, "model.json").read_text())["provenance"]["steps"]


def assert_has_bundle_weights(model):
    expected = safetensors.torch.load_file("bundle/weights.safetensors")
    torch.testing.assert_close(dict(model.state_dict()), expected, rtol=0, atol=0)


def test_bundle_loads_every_weight():
    assert_has_bundle_weights(jointnet.load("bundle"))


def test_bundle_transcribes_as_in_release():
    assert_transcript_matches(transcribe_scene("bundle", "short", talker_count=2), read_reference("bundle"))


def test_checkpoint_exports_its_weights():
    assert run_command("export", "run", "--out", "exported") == 0
    assert read_step_count("exported") == 2
    assert_has_bundle_weights(jointnet.load("exported"))


def test_unfinished_run_resumes_with_its_optimizer_state():
    stored_rows = [row for row in read_csv("run/metrics.csv") if row["loss/total"]]
    assert run_command("train", *TRAIN_ARGV) == 0
    rows = [row for row in read_csv("run/metrics.csv") if row["loss/total"]]
    assert [row["step"] for row in rows] == ["1", "2", "3", "4"]
    assert [row["loss/total"] for row in rows[:2]] == [row["loss/total"] for row in stored_rows]
    assert [float(row["lr"]) for row in rows[2:]] == pytest.approx([0.002 * 2 / 2.4, 0.002 / 2.4], rel=1e-3)
    assert read_step_count("run/model") == 4
    (optimizer_state,) = torch.load("run/last.ckpt", weights_only=True)["optimizer_states"]
    assert max(int(state.get("steps", 0)) for state in optimizer_state["state"].values()) == 4


def test_prepared_directory_trains_a_new_run(capsys):
    assert run_command("train", "config.yaml", "--trainer.max_steps=1", "--out", "new_run") == 0
    assert " 4 utterances" in capsys.readouterr().err
    assert jointnet.load("new_run").tokenizer.pieces == jointnet.load("bundle").tokenizer.pieces


def test_sweep_is_tabulated_again_without_running(monkeypatch):
    stored_rows = read_csv("sweep/table.csv")
    monkeypatch.setattr("jointnet.sweep.local.run_locally", lambda *args, **kwargs: pytest.fail("a run was started"))
    assert run_command("sweep", *SWEEP_ARGV) == 0
    rows = read_csv("sweep/table.csv")
    columns = ["loss.doa", "status", "seeds", "cpwer", "angle_error", "si_sdr", "cpwer_change", "si_sdr_change"]
    assert [[row[column] for column in columns] for row in rows] == [
        [row[column] for column in columns] for row in stored_rows
    ]
    assert rows[1].keys() >= stored_rows[1].keys()
