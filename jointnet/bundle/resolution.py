"""Model name resolution, shared by every command, `jointnet.load` and the `init` config keys."""

import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import torch

from jointnet.bundle.index import INDEX_FILENAME
from jointnet.utils.resources import list_shipped_configs, list_shipped_models
from jointnet.utils.validation import read_json

CHECKPOINT_FILENAME = "last.ckpt"
RUN_BUNDLE_DIRECTORY = "model"


@dataclass(frozen=True)
class ModelSource:
    kind: Literal["bundle", "checkpoint", "config", "repository", "missing"]
    """`checkpoint` is a file, or an unfinished run's last one. `config` is a shipped config without a shipped model."""
    path: Path
    """The bundle directory, checkpoint or config. For the other kinds, the path at which no model was found."""
    reference: str | Path
    """The absolute path if the name is a path, else the name: it identifies the model from any working directory."""


def _is_superseded(bundle_directory: Path, checkpoint_path: Path) -> bool:
    """Return whether the run has trained past its bundle. An unreadable checkpoint supersedes nothing."""
    if checkpoint_path.is_file():
        with suppress(Exception):  # torch.load raises many unrelated classes on a corrupt file.
            checkpoint = torch.load(checkpoint_path, map_location="cpu", weights_only=True, mmap=True)
            return checkpoint["global_step"] > read_json(bundle_directory / INDEX_FILENAME)["provenance"]["steps"]
    return False


def resolve_model(name: str | Path, base_directory: Path = Path()) -> ModelSource:
    """Resolve `name` without network access: a model at that path, a shipped model or config, or OWNER/NAME[@REVISION].

    A path that holds no model does not shadow a shipped name. A run directory means its latest weights: its bundle,
    unless `last.ckpt` has more steps.
    """
    path = base_directory / Path(name).expanduser()
    checkpoint_path = path / CHECKPOINT_FILENAME
    for directory in (path, path / RUN_BUNDLE_DIRECTORY):
        if (directory / INDEX_FILENAME).is_file() and not _is_superseded(directory, checkpoint_path):
            return ModelSource("bundle", directory, path.resolve())
    if checkpoint_path.is_file():
        return ModelSource("checkpoint", checkpoint_path, path.resolve())
    name = str(name)
    if name in (models := list_shipped_models()):
        return ModelSource("bundle", models[name], name)
    if name in (configs := list_shipped_configs()):
        return ModelSource("config", configs[name], name)
    if path.is_file():
        return ModelSource("checkpoint", path, path.resolve())
    # With a directory named OWNER, the name is more likely a mistyped path, which is not sent to the hub.
    if re.fullmatch(r"\w[\w.-]*/\w[\w.-]*(@[\w./-]+)?", name) and not (base_directory / name.split("/")[0]).exists():
        return ModelSource("repository", path, name)
    return ModelSource("missing", path, path.resolve())
