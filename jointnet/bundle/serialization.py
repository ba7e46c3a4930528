"""Loading a bundle: safetensors weights, a JSON description and a tokenizer. No code from it is run."""

import hashlib
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import safetensors.torch
import yaml
from torch import Tensor

from jointnet.bundle.index import INDEX_FILENAME, TOKENIZER_FILENAME, WEIGHTS_FILENAME, BundleIndex, read_index
from jointnet.bundle.migration import StoredModel, migrate_model
from jointnet.bundle.recognizer_checksums import verify_recognizer_checksums
from jointnet.bundle.resolution import resolve_model
from jointnet.bundle.trust import check_trusted
from jointnet.inference.model import InferenceModel
from jointnet.io.hub_cache import HubError, download_hub_file, find_cached_file
from jointnet.model import Description
from jointnet.recognize import Tokenizer
from jointnet.utils.errors import UserError
from jointnet.utils.resources import list_shipped_models
from jointnet.utils.validation import validate


def _download_bundle(name: str) -> Path:
    """Return the cache directory of the bundle OWNER/NAME[@REVISION]. If the hub fails, a cached copy is used."""
    repository, _, revision = name.partition("@")
    try:
        directory = download_hub_file(repository, INDEX_FILENAME, revision or None).parent
    except HubError:
        if (index_path := find_cached_file(repository, INDEX_FILENAME, revision or None)) is None:
            raise
        return index_path.parent
    for filename in (WEIGHTS_FILENAME, TOKENIZER_FILENAME):
        if not (directory / filename).is_file():
            with suppress(HubError):  # The index tells whether the file is required.
                download_hub_file(repository, filename, revision=directory.name)
    return directory


def find_bundle(path_or_name: str | Path) -> Path:
    """Return the directory of the bundle that `resolve_model` names, downloading it if it is a repository."""
    source = resolve_model(path_or_name)
    if source.kind == "bundle":
        return source.path
    if source.kind == "checkpoint" and source.path.parent.resolve() == source.reference:
        raise UserError(
            f"{path_or_name}: this run has not finished. Resume it, or make a bundle of its last checkpoint with "
            "'jointnet export'."
        )
    if source.kind == "checkpoint":
        raise UserError(
            f"{path_or_name}: not a model, but a file. Make a bundle of a checkpoint with 'jointnet export'."
        )
    cause = f"there is no {INDEX_FILENAME} in it" if source.path.is_dir() else "there is no such directory"
    if source.kind == "repository":
        try:
            return _download_bundle(str(path_or_name))
        except HubError as error:
            cause += f", and {error}"
    raise UserError(
        f"{path_or_name}: not a model, as {cause}. Give a bundle, a finished run, a Hugging Face repository, "
        f"or a shipped model ({', '.join(list_shipped_models())})."
    )


def _read_verified(path: Path, index: BundleIndex) -> bytes:
    if not path.is_file():
        raise UserError(f"{path}: missing. Copy the whole bundle again.")
    content = path.read_bytes()
    if hashlib.sha256(content).hexdigest() != index.sha256.get(path.name):
        raise UserError(
            f"{path}: truncated or altered, as its checksum differs from that in {INDEX_FILENAME}. "
            "Copy the whole bundle again."
        )
    return content


def _read_weights(path: Path, index: BundleIndex) -> dict[str, Tensor]:
    try:
        return safetensors.torch.load(_read_verified(path, index))
    except safetensors.SafetensorError:
        raise UserError(f"{path}: not a safetensors file. Export the model again.") from None


def _read_tokenizer(path: Path, index: BundleIndex) -> Tokenizer | None:
    try:
        return Tokenizer(_read_verified(path, index)) if path.name in index.sha256 else None
    except RuntimeError:
        raise UserError(f"{path}: not a SentencePiece model. Export the model again.") from None


def _build_weightless_model(config_path: Path, with_recognizer: bool) -> InferenceModel:
    """Build the model of a shipped config that has no trainable weights."""
    config = yaml.safe_load(config_path.read_bytes())
    if config.keys().isdisjoint({"base", "init"}):
        description = Description.model_validate(config["model"] | ({} if with_recognizer else {"recognizer": None}))
        needs_training_data = description.requires_context("tokenizer") or description.requires_context("array")
        if not needs_training_data and not (model := InferenceModel(description)).state_dict():
            return model.eval()
    raise UserError(f"{config_path.stem}: this config has weights to learn. Train it, and give the run directory.")


def _get_shapes(weights: dict[str, Tensor]) -> dict[str, Sequence[int]]:
    return {name: tensor.shape for name, tensor in weights.items()}


def open_bundle(
    path_or_name: str | Path, trusted_descriptions: Sequence[Description] = (), with_recognizer: bool = True
) -> tuple[InferenceModel, dict[str, Any]]:
    """Return the model in evaluation mode, and its provenance.

    `trusted_descriptions` come from the user's configs, so the code directories that they name may be run.
    Without `with_recognizer` only the front end is built, which needs neither the hub nor a recognizer's directory.
    """
    if (source := resolve_model(path_or_name)).kind == "config":
        return _build_weightless_model(source.path, with_recognizer), {}
    directory = find_bundle(path_or_name)
    index_path = directory / INDEX_FILENAME
    index = read_index(directory)
    stored = StoredModel(index.model, _read_weights(directory / WEIGHTS_FILENAME, index))
    values, weights = migrate_model(stored, index.format)
    if not with_recognizer:
        values = values | {"recognizer": None}
        weights = {name: tensor for name, tensor in weights.items() if not name.startswith("recognizer.")}
    description = validate(Description, values, str(index_path), prefix="model")
    tokenizer = _read_tokenizer(directory / TOKENIZER_FILENAME, index)
    try:
        check_trusted(description, trusted_descriptions)
        verify_recognizer_checksums(values, index.sha256)
        model = InferenceModel(description, tokenizer)
    except UserError as error:
        raise UserError(f"{index_path}: {error}") from None
    if _get_shapes(weights) != _get_shapes(model.state_dict()):
        raise UserError(
            f"{index_path}: describes another network than {WEIGHTS_FILENAME} holds. Copy the bundle again."
        )
    model.load_state_dict(weights)
    return model.eval(), index.provenance


def load_bundle(
    path_or_name: str | Path, trusted_descriptions: Sequence[Description] = (), with_recognizer: bool = True
) -> InferenceModel:
    return open_bundle(path_or_name, trusted_descriptions, with_recognizer)[0]
