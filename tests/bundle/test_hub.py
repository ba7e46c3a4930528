"""Bundles and pretrained recognizers from a mock Hugging Face Hub on the loopback interface, and from its cache."""

import json
import shutil
import threading
from hashlib import sha256
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
import torch

import jointnet
from jointnet.bundle import save_bundle
from jointnet.model import Description, JointModel
from jointnet.utils.errors import UserError
from tests.backends import write_backend
from tests.bundle.test_bundle import edit_index, flip_last_bit
from tests.helpers import load_speech, perturb_parameters, run_jointnet, write_wav

REPOSITORY = "lab/tiny"
COMMIT = "c" * 40


class HubHandler(BaseHTTPRequestHandler):
    """Serves the server's `directory` as `REPOSITORY` at `COMMIT`."""

    def send_headers(self):
        """Send the response headers and return the body."""
        self.server.requested_paths.append(self.path)
        if self.server.is_stalled:
            self.server.shutdown_event.wait(2)
            return b""
        repository, _, location = self.path.strip("/").partition("/resolve/")
        revision, _, filename = location.partition("/")
        path = self.server.directory / filename
        if repository.startswith("api/"):
            error_code = "EntryNotFound"
        elif repository != REPOSITORY:
            error_code = "RepoNotFound"
        elif revision not in ("main", "v1", COMMIT):
            error_code = "RevisionNotFound"
        else:
            error_code = "" if path.is_file() else "EntryNotFound"
        content = b"" if error_code else path.read_bytes()
        self.send_response(404 if error_code else 200)
        self.send_header("X-Repo-Commit", COMMIT)
        self.send_header("X-Error-Code", error_code)
        self.send_header("ETag", sha256(content).hexdigest())
        self.send_header("Content-Length", len(content))
        self.end_headers()
        return content

    def do_HEAD(self):
        self.send_headers()

    def do_GET(self):
        self.wfile.write(self.send_headers())

    def log_message(self, *_):
        pass


@pytest.fixture(scope="module")
def backend_directory(tmp_path_factory):
    return Path(write_backend("wav2vec2", tmp_path_factory.mktemp("backend"))["source"])


@pytest.fixture
def hub(bundle, tmp_path, monkeypatch):
    server = ThreadingHTTPServer(("127.0.0.1", 0), HubHandler)
    server.directory = bundle
    server.requested_paths = []
    server.is_stalled = False
    server.shutdown_event = threading.Event()
    threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
    endpoint = f"http://127.0.0.1:{server.server_port}"
    for name, value in {
        "ENDPOINT": endpoint,
        "HUGGINGFACE_CO_URL_TEMPLATE": endpoint + "/{repo_id}/resolve/{revision}/{filename}",
        "HF_HUB_CACHE": str(tmp_path / "cache"),
        "HF_HUB_OFFLINE": False,
        "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
        "HF_HUB_DISABLE_TELEMETRY": True,
    }.items():
        monkeypatch.setattr(f"huggingface_hub.constants.{name}", value)
    monkeypatch.chdir(tmp_path)
    yield server
    server.shutdown_event.set()
    server.shutdown()
    server.server_close()


@pytest.fixture
def stalled_hub(hub, monkeypatch):
    hub.is_stalled = True
    monkeypatch.setattr("jointnet.io.hub_cache.TIMEOUT_SECONDS", 0.5)
    return hub


def fill_cache(cache_directory, backend_directory):
    """Lay out the files as `hf download --revision COMMIT --cache-dir` does."""
    shutil.copytree(backend_directory, cache_directory / "models--lab--tiny/snapshots" / COMMIT)


def save_lora_bundle(source, directory, revision=None):
    spec = {"name": "pretrained", "source": str(source), "revision": revision, "lora": 2}
    model = JointModel(Description(recognizer=spec))
    for name, module in model.named_modules():
        if name.endswith("lora_B"):
            perturb_parameters(module)
    save_bundle(model, directory)
    return model


def test_load_downloads_only_bundle_files_and_falls_back_on_cache(hub, bundle, tmp_path, monkeypatch):
    (bundle / "front.onnx").write_bytes(b"large")
    for name in (REPOSITORY, f"{REPOSITORY}@v1"):
        torch.testing.assert_close(jointnet.load(name).state_dict(), jointnet.load(bundle).state_dict())
    assert {Path(path).name for path in hub.requested_paths} == {"model.json", "weights.safetensors", "tokenizer.model"}
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    assert run_jointnet("export", REPOSITORY, "--out", tmp_path / "copy") == 0
    assert (tmp_path / "copy" / "model.json").read_bytes() == (bundle / "model.json").read_bytes()


@pytest.mark.parametrize(
    ("name", "corrupt", "message"),
    [
        ("lab/tinny", lambda path: None, "no such directory, and Hugging Face has no readable repository"),
        ("lab/tiny@v2", lambda path: None, "no readable repository or revision"),
        (REPOSITORY, lambda path: (path / "model.json").unlink(), "has no model.json"),
        (REPOSITORY, lambda path: (path / "tokenizer.model").unlink(), "tokenizer.model: missing"),
        (REPOSITORY, lambda path: flip_last_bit(path / "weights.safetensors"), "altered"),
    ],
)
def test_load_rejects_repository_without_intact_bundle(hub, bundle, name, corrupt, message):
    corrupt(bundle)
    with pytest.raises(UserError, match=message):
        jointnet.load(name)


def test_mistyped_path_sends_at_most_one_request(stalled_hub, tmp_path, refused):
    (tmp_path / "runs").mkdir()
    for name in ("runs/mien", "./rnus/mine", "rnus/an4/joint", "mine", tmp_path / "mine"):
        assert "not a model, as there is no such directory. " in refused("export", name, "--out", "out")
    assert stalled_hub.requested_paths == []
    assert "and the request to Hugging Face failed" in refused("export", "rnus/mine", "--out", "out")
    assert len(stalled_hub.requested_paths) == 1


def test_cached_recognizer_loads_after_one_failed_request(stalled_hub, backend_directory, tmp_path):
    fill_cache(tmp_path / "cache", backend_directory)
    assert jointnet.load_recognizer(REPOSITORY).get_pinned_settings() == {"revision": COMMIT}
    assert len(stalled_hub.requested_paths) == 1


def test_lora_bundle_works_offline_with_each_suggested_remedy(
    stalled_hub, backend_directory, tmp_path, refused, monkeypatch
):
    fill_cache(tmp_path / "cache", backend_directory)
    model = save_lora_bundle(REPOSITORY, tmp_path / "lora", COMMIT)
    assert stalled_hub.requested_paths == []
    (tmp_path / "cache").rename(tmp_path / "copied_cache")
    command = ["transcribe", write_wav(tmp_path / "a.wav", 0.05 * load_speech(0)), "--model", "lora", "--out", "out"]
    message = refused(*command)
    assert f"hf download {REPOSITORY} --revision {COMMIT} --cache-dir DIR" in message
    assert "HF_HUB_CACHE=DIR" in message
    assert "--recognizer none" in message
    for recognizer in ("none", backend_directory):
        assert run_jointnet(*command, "--recognizer", recognizer) == 0
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "copied_cache"))
    torch.testing.assert_close(jointnet.load("lora").state_dict(), model.state_dict())
    assert len(stalled_hub.requested_paths) == 1


@pytest.mark.parametrize("filename", ["model.safetensors", "config.json"])
def test_load_detects_change_in_recognizer_directory(backend_directory, tmp_path, filename):
    source = shutil.copytree(backend_directory, tmp_path / "source")
    save_lora_bundle(source, tmp_path / "lora")
    (source / "README.md").write_text("Not part of the model.")
    jointnet.load(tmp_path / "lora")
    flip_last_bit(source / filename)
    with pytest.raises(UserError, match=f"{filename} was changed or deleted"):
        jointnet.load(tmp_path / "lora")
    assert jointnet.load(tmp_path / "lora", recognizer=False).recognizer is None


def test_load_accepts_bundle_without_recognizer_checksums(backend_directory, tmp_path):
    model = save_lora_bundle(backend_directory, tmp_path)
    checksums = json.loads((tmp_path / "model.json").read_text())["sha256"]
    legacy_checksums = {key: checksums[key] for key in ("model", "weights.safetensors")}
    edit_index(tmp_path, lambda index: index.update(sha256=legacy_checksums), is_intended=False)
    torch.testing.assert_close(jointnet.load(tmp_path).state_dict(), model.state_dict())
