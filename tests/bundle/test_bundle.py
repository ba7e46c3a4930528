"""Loading bundles: integrity checks, migration and name resolution."""

import json
import pickle
import shutil
from hashlib import sha256
from pathlib import Path

import pytest
import safetensors.torch
import torch

import jointnet
from jointnet.bundle import resolve_model, save_bundle
from jointnet.bundle.index import BUNDLE_FILENAMES
from jointnet.bundle.migration import MIGRATIONS, StoredModel
from jointnet.utils.errors import UserError
from tests.helpers import ROOT, run_jointnet


def edit_index(bundle, change, is_intended=True):
    index = json.loads((bundle / "model.json").read_text())
    change(index)
    if is_intended:
        index["sha256"].pop("model", None)
    (bundle / "model.json").write_text(json.dumps(index))


def replace_file(bundle, filename, content):
    """Replace a file, and its checksum with it."""
    (bundle / filename).write_bytes(content)
    edit_index(bundle, lambda index: index["sha256"].update({filename: sha256(content).hexdigest()}))


def flip_last_bit(path):
    content = path.read_bytes()
    path.write_bytes(content[:-1] + bytes([content[-1] ^ 1]))


def truncate_file(path):
    path.write_bytes(path.read_bytes()[:-9])


def test_export_copies_run_bundle_without_local_paths(tiny_run, tmp_path):
    assert run_jointnet("export", tiny_run, "--out", tmp_path) == 0
    for filename in BUNDLE_FILENAMES:
        assert (tmp_path / filename).read_bytes() == (tiny_run / "model" / filename).read_bytes()
    for path in tmp_path.iterdir():
        assert str(ROOT).encode() not in path.read_bytes()
        assert str(tiny_run).encode() not in path.read_bytes()


def test_load_restores_weights_and_tokenizer_in_evaluation_mode(bundle, make_model):
    model = jointnet.load(bundle)
    assert isinstance(model, torch.nn.Module)
    assert not model.training
    torch.testing.assert_close(model.state_dict(), make_model(0).state_dict(), atol=0, rtol=0)
    assert model.recognizer.tokenizer.decode(model.recognizer.tokenizer.encode("Left")) == "left"


def test_load_without_recognizer_keeps_front_end(bundle, make_model):
    model = jointnet.load(bundle, recognizer=False)
    assert model.recognizer is None
    torch.testing.assert_close(model.localizer.state_dict(), make_model(0).localizer.state_dict(), atol=0, rtol=0)


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (lambda path: truncate_file(path / "weights.safetensors"), "truncated"),
        (lambda path: (path / "tokenizer.model").unlink(), "tokenizer.model: missing"),
        (lambda path: (path / "model.json").write_text("{"), "not valid JSON"),
        (lambda path: edit_index(path, lambda index: index.update(format=2, extra=1)), "Upgrade jointnet"),
        (
            lambda path: edit_index(path, lambda index: index["model"]["localizer"].update(name="os.system")),
            "no localizer is named",
        ),
        (lambda path: edit_index(path, lambda index: index["model"]["localizer"].update(width=20)), "another network"),
        (lambda path: flip_last_bit(path / "weights.safetensors"), "altered"),
        (lambda path: replace_file(path, "tokenizer.model", b"<html>"), "not a SentencePiece model"),
        (lambda path: edit_index(path, lambda index: index["sha256"].pop("weights.safetensors")), "altered"),
        (lambda path: edit_index(path, lambda index: index["sha256"].pop("tokenizer.model")), "needs a tokenizer"),
        (lambda path: (path / "model.json").write_text("[]"), "model.json: input should be"),
        (
            lambda path: edit_index(path, lambda index: index["model"]["stft"].update(hop=128), is_intended=False),
            "settings were altered",
        ),
        (shutil.rmtree, "not a model"),
    ],
)
def test_load_rejects_corrupt_bundle(bundle, corrupt, message):
    corrupt(bundle)
    with pytest.raises(UserError, match=message):
        jointnet.load(bundle)


class TouchOnUnpickle:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def test_load_does_not_unpickle_weights_with_valid_checksum(bundle, tmp_path):
    replace_file(bundle, "weights.safetensors", pickle.dumps(TouchOnUnpickle(tmp_path / "marker")))
    with pytest.raises(UserError, match="not a safetensors file"):
        jointnet.load(bundle)
    assert not (tmp_path / "marker").exists()


def test_checkpoint_runs_no_code(bundle, tmp_path, refused):
    torch.save({"jointnet": TouchOnUnpickle(tmp_path / "marker")}, tmp_path / "last.ckpt")
    assert "not a jointnet checkpoint" in refused("export", tmp_path, "--out", tmp_path / "out")
    bundle.rename(tmp_path / "model")
    assert jointnet.load(tmp_path).localizer is not None
    assert not (tmp_path / "marker").exists()


def test_load_migrates_older_format(bundle, make_model, monkeypatch):
    weights = {f"old.{name}": tensor for name, tensor in make_model(0).state_dict().items()}
    replace_file(bundle, "weights.safetensors", safetensors.torch.save(weights))
    edit_index(bundle, lambda index: index["model"].update(iterations=index["model"].pop("passes")))

    def rename_weights(stored):
        return stored._replace(weights={name.removeprefix("old."): tensor for name, tensor in stored.weights.items()})

    def rename_setting(stored):
        description = dict(stored.description)
        description["passes"] = description.pop("iterations")
        return StoredModel(description, stored.weights)

    monkeypatch.setitem(MIGRATIONS, 1, rename_weights)
    monkeypatch.setitem(MIGRATIONS, 2, rename_setting)
    monkeypatch.setattr("jointnet.bundle.index.FORMAT_VERSION", 3)
    torch.testing.assert_close(jointnet.load(bundle).state_dict(), make_model(0).state_dict(), atol=0, rtol=0)
    edit_index(bundle, lambda index: index.update(format=2))  # Skips the first migration.
    with pytest.raises(UserError, match="another network"):
        jointnet.load(bundle)


@pytest.mark.parametrize("name", ["an4", "mwf"])
def test_resolve_model_ignores_directory_without_model(name, tmp_path, monkeypatch):
    expected = jointnet.load(name).description
    (tmp_path / name).mkdir()
    monkeypatch.chdir(tmp_path)
    assert resolve_model(name).reference == name
    assert jointnet.load(name).description == expected


def test_resolve_model_prefers_local_bundle_to_shipped_name(bundle, tmp_path):
    bundle.rename(tmp_path / "an4")
    assert resolve_model("an4", tmp_path).reference == tmp_path / "an4"


def test_load_recognizer_ignores_directory_without_model(tmp_path, monkeypatch):
    (tmp_path / "whisper").mkdir()
    monkeypatch.chdir(tmp_path)
    assert jointnet.load_recognizer("whisper").source == "openai/whisper-small"


def test_run_directory_never_resolves_to_superseded_bundle(make_model, tmp_path):
    save_bundle(make_model(0), tmp_path / "model", {"steps": 3})
    torch.save({"global_step": 3}, tmp_path / "last.ckpt")
    assert resolve_model(tmp_path).path == tmp_path / "model"
    torch.save({"global_step": 4}, tmp_path / "last.ckpt")
    assert resolve_model(tmp_path).path == tmp_path / "last.ckpt"
    with pytest.raises(UserError, match="this run has not finished"):
        jointnet.load(tmp_path)
