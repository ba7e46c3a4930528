"""What `save_bundle` and `jointnet export` may overwrite."""

import errno
import json
from pathlib import Path

import pytest
import torch

import jointnet
from jointnet.bundle import check_bundle_directory, save_bundle
from jointnet.bundle.index import BUNDLE_FILENAMES
from jointnet.bundle.saving import stage_bundle
from jointnet.io.outputs import JOURNAL_FILENAME, compute_checksum
from jointnet.utils.errors import UserError
from tests.helpers import run_jointnet


def read_files(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir() if path.name != JOURNAL_FILENAME}


def save_with_placeholder_graphs(model, directory, source=None):
    with stage_bundle(model, directory, source=source, has_graphs=True) as staging_directory:
        (staging_directory / "front.onnx").write_text("graph")
        (staging_directory / "runner.py").write_text("runner")
        manifest = {
            "graphs": {"front": {"sha256": {"front.onnx": compute_checksum(staging_directory / "front.onnx")}}},
            "runner_sha256": compute_checksum(staging_directory / "runner.py"),
        }
        (staging_directory / "graphs.json").write_text(json.dumps(manifest))


def test_export_of_bundle_reproduces_it(bundle, tmp_path):
    expected = read_files(bundle)
    for directory in (tmp_path / "copy", tmp_path / "copy", bundle):
        assert run_jointnet("export", bundle, "--out", directory) == 0
        assert read_files(directory) == expected


@pytest.mark.parametrize("filename", [*BUNDLE_FILENAMES, "graphs.json"])
def test_export_rejects_unrelated_file(bundle, tmp_path, refused, filename):
    (tmp_path / "out").mkdir()
    (tmp_path / "out" / filename).write_text("{}")
    assert f"{filename}: exists and was not written by" in refused("export", bundle, "--out", tmp_path / "out")
    assert read_files(tmp_path / "out") == {filename: b"{}"}


@pytest.mark.parametrize("has_journal", [True, False])
def test_export_rejects_bundle_of_other_model(bundle, refused, has_journal):
    if not has_journal:
        (bundle / JOURNAL_FILENAME).unlink()
    expected = read_files(bundle)
    assert "exists and was not written by" in refused("export", "an4", "--out", bundle)
    assert read_files(bundle) == expected


def test_save_bundle_keeps_graphs_only_for_same_model(make_model, tmp_path):
    save_with_placeholder_graphs(make_model(0), tmp_path, source="run")
    save_bundle(make_model(0), tmp_path, source="run")
    assert (tmp_path / "front.onnx").exists()
    save_bundle(make_model(1), tmp_path, source="run")
    assert read_files(tmp_path).keys() == set(BUNDLE_FILENAMES)
    torch.testing.assert_close(jointnet.load(tmp_path).state_dict(), make_model(1).state_dict())


def test_train_and_export_alternate_on_run_bundle(make_model, tmp_path):
    save_bundle(make_model(0), tmp_path / "model")
    save_with_placeholder_graphs(make_model(1), tmp_path / "model", source=tmp_path)
    check_bundle_directory(tmp_path / "model")
    save_bundle(make_model(2), tmp_path / "model")
    assert read_files(tmp_path / "model").keys() == set(BUNDLE_FILENAMES)


@pytest.mark.parametrize("has_journal", [True, False])
def test_check_bundle_directory_rejects_edited_runner(make_model, tmp_path, has_journal):
    save_with_placeholder_graphs(make_model(0), tmp_path)
    if not has_journal:
        (tmp_path / JOURNAL_FILENAME).unlink()
    check_bundle_directory(tmp_path)
    (tmp_path / "runner.py").write_text("edited")
    with pytest.raises(UserError, match=r"runner\.py: exists"):
        check_bundle_directory(tmp_path)


def test_failed_save_keeps_previous_bundle_and_graphs(make_model, tmp_path, monkeypatch):
    save_with_placeholder_graphs(make_model(0), tmp_path)
    expected = read_files(tmp_path)
    write_bytes = Path.write_bytes

    def fail_on_index(path, content):
        if path.name.endswith("model.json"):
            raise OSError(errno.ENOSPC, "No space left on device")
        return write_bytes(path, content)

    monkeypatch.setattr(Path, "write_bytes", fail_on_index)
    with pytest.raises(OSError, match="No space") as raised:
        save_bundle(make_model(1), tmp_path)
    assert raised.value.filename == str(tmp_path / "model.json")
    assert read_files(tmp_path) == expected
