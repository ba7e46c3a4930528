"""Detecting changes in the directory of a pretrained recognizer that a bundle refers to."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from jointnet.bundle.index import INDEX_FILENAME, WEIGHTS_FILENAME
from jointnet.io.outputs import compute_checksum
from jointnet.utils.errors import UserError

KEY_PREFIX = "recognizer/"
MODEL_FILE_SUFFIXES = {".safetensors", ".json", ".txt", ".model", ".yaml", ".ckpt", ".pt", ".py"}


def _find_recognizer_directory(description: Mapping[str, Any]) -> Path | None:
    """Return None for a hub name, and for a missing directory, which is reported when the recognizer is opened."""
    spec = description.get("recognizer")
    if isinstance(spec, dict) and isinstance(source := spec.get("source"), str) and Path(source).is_dir():
        return Path(source)
    return None


def compute_recognizer_checksums(description: Mapping[str, Any]) -> dict[str, str]:
    """Return the checksums of the weight, config, vocabulary and code files at the top of the directory."""
    directory = _find_recognizer_directory(description)
    return {
        KEY_PREFIX + path.name: compute_checksum(path)
        for path in (sorted(directory.glob("[!.]*")) if directory else [])
        if path.is_file() and path.suffix in MODEL_FILE_SUFFIXES and path.name not in (INDEX_FILENAME, WEIGHTS_FILENAME)
    }


def verify_recognizer_checksums(description: Mapping[str, Any], checksums: Mapping[str, str]) -> None:
    """Raise `UserError` if a recorded file was changed or deleted. Bundles of version 0.1 record none."""
    if (directory := _find_recognizer_directory(description)) is None:
        return
    for key, expected in checksums.items():
        path = directory / Path(key).name
        if key.startswith(KEY_PREFIX) and not (path.is_file() and compute_checksum(path) == expected):
            raise UserError(
                f"the recognizer's file {path} was changed or deleted after this bundle was saved. Restore it, "
                f"or if the change is intended, delete '{key}' under 'sha256'."
            )
