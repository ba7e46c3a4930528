"""Writing a bundle, all files or none, under the overwrite policy."""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import safetensors.torch
import torch

from jointnet import __version__
from jointnet.bundle.index import (
    BUNDLE_FILENAMES,
    DESCRIPTION_CHECKSUM_KEY,
    FORMAT_VERSION,
    INDEX_FILENAME,
    TOKENIZER_FILENAME,
    WEIGHTS_FILENAME,
    BundleIndex,
    compute_description_checksum,
    read_index,
)
from jointnet.bundle.recognizer_checksums import KEY_PREFIX, compute_recognizer_checksums
from jointnet.io.atomic_write import write_bytes, write_json
from jointnet.io.outputs import OutputSet, compute_checksum
from jointnet.model import JointModel
from jointnet.utils.errors import UserError
from jointnet.utils.validation import read_json

GRAPH_MANIFEST_FILENAME = "graphs.json"
RUNNER_FILENAME = "runner.py"
GRAPH_NAMES = ("front", "recognizer", "front_step", "recognizer_step")
EXPORT_FILENAMES = (
    *(f"{name}.{suffix}" for name in GRAPH_NAMES for suffix in ("onnx", "weights")),
    RUNNER_FILENAME,
    GRAPH_MANIFEST_FILENAME,
)
LEGACY_RUNNER_CHECKSUM = "929d3f29006bfc7bf692689025d6729b2d09185e837fd9e685b053f6e764f129"
"""Of version 0.1, whose graph manifest does not record it."""


def _read_model_checksums(directory: Path) -> dict[str, str]:
    """Return the checksums of the bundle in `directory`, without the recognizer's; none if there is no valid index."""
    with suppress(UserError):
        return {key: value for key, value in read_index(directory).sha256.items() if not key.startswith(KEY_PREFIX)}
    return {}


def _is_unmodified(path: Path) -> bool:
    """Return whether `path` is a file of a bundle or an ONNX export that still matches its recorded checksum."""
    if path.name in BUNDLE_FILENAMES:
        checksums = _read_model_checksums(path.parent)
        if path.name == INDEX_FILENAME:
            return DESCRIPTION_CHECKSUM_KEY in checksums
    else:
        try:
            manifest = read_json(path.parent / GRAPH_MANIFEST_FILENAME)
            checksums = {
                name: value for graph in manifest["graphs"].values() for name, value in graph["sha256"].items()
            }
        except (UserError, KeyError, TypeError, AttributeError):
            return False
        if path.name == GRAPH_MANIFEST_FILENAME:
            return True
        checksums[RUNNER_FILENAME] = manifest.get("runner_sha256", LEGACY_RUNNER_CHECKSUM)
    return compute_checksum(path) == checksums.get(path.name)


def _make_output_set(directory: Path, source: str | Path | None, is_same_model: bool, has_graphs: bool) -> OutputSet:
    has_stale_graphs = not is_same_model and (directory / GRAPH_MANIFEST_FILENAME).exists()
    run_directory = directory.resolve().parent
    is_same_input = is_same_model or source in (None, run_directory)
    return OutputSet(
        directory,
        "train" if source is None else "export",
        [source or run_directory],
        [*EXPORT_FILENAMES, *BUNDLE_FILENAMES] if has_graphs or has_stale_graphs else BUNDLE_FILENAMES,
        is_replaceable=lambda path: is_same_input and _is_unmodified(path),
    )


def check_bundle_directory(directory: Path) -> None:
    """Raise the `UserError` that `save_bundle` would raise for a new model, before any work is done."""
    _make_output_set(directory, None, is_same_model=False, has_graphs=False).check()


@contextmanager
def stage_bundle(
    model: JointModel,
    directory: Path,
    provenance: dict[str, Any] | None = None,
    source: str | Path | None = None,
    has_graphs: bool = False,
) -> Iterator[Path]:
    """Yield a staging directory that holds the bundle. If `has_graphs`, the caller adds the ONNX export's files.

    `source` is the `ModelSource.reference` that the model was loaded from. An unmodified bundle in `directory` is
    replaced if it holds the same model or came from the same source, or if `source` is None. The graphs of a
    different model are deleted with it.
    """
    weights = {name: tensor.detach().cpu().contiguous() for name, tensor in model.state_dict().items()}
    contents = {WEIGHTS_FILENAME: safetensors.torch.save(weights)}
    if model.tokenizer is not None:
        contents[TOKENIZER_FILENAME] = model.tokenizer.serialized
    description = model.serialize_description()
    checksums = {name: hashlib.sha256(content).hexdigest() for name, content in contents.items()}
    checksums[DESCRIPTION_CHECKSUM_KEY] = compute_description_checksum(description)
    index = BundleIndex(
        format=FORMAT_VERSION,
        sample_rate=16000,
        model=description,
        sha256=checksums | compute_recognizer_checksums(description),
        provenance={"jointnet": __version__, "torch": str(torch.__version__), **(provenance or {})},
    )
    outputs = _make_output_set(directory, source, checksums == _read_model_checksums(directory), has_graphs)
    with outputs.stage() as staging_directory:
        for name, content in contents.items():
            write_bytes(staging_directory / name, content)
        write_json(staging_directory / INDEX_FILENAME, index.model_dump())
        yield staging_directory


def save_bundle(
    model: JointModel, directory: Path, provenance: dict[str, Any] | None = None, source: str | Path | None = None
) -> Path:
    """Write `model` as a bundle; see `stage_bundle`."""
    with stage_bundle(model, directory, provenance, source):
        return directory
