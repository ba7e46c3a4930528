"""Reading a run's checkpoints without executing code from them."""

import pickle
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from jointnet.bundle import resolve_model
from jointnet.bundle.serialization import open_bundle
from jointnet.bundle.trust import check_trusted
from jointnet.model import Description, JointModel
from jointnet.recognize import Tokenizer
from jointnet.utils.errors import UserError
from jointnet.utils.validation import validate

CHECKPOINT_FORMAT = 1


def read_checkpoint(path: Path) -> dict[str, Any]:
    if not path.is_file():
        raise UserError(f"{path}: no such checkpoint. Check the path.")
    try:
        checkpoint = torch.load(path, map_location="cpu", weights_only=True)
    except (RuntimeError, OSError, EOFError, KeyError, IndexError, pickle.UnpicklingError):
        checkpoint = None
    if not isinstance(checkpoint, dict) or "jointnet" not in checkpoint:
        raise UserError(f"{path}: damaged, or not a jointnet checkpoint. Copy it again, or delete it to start over.")
    if (version := checkpoint["jointnet"]["format"]) > CHECKPOINT_FORMAT:
        raise UserError(f"{path}: has checkpoint format {version}, newer than {CHECKPOINT_FORMAT}. Upgrade jointnet.")
    return checkpoint


def restore_model(checkpoint: dict[str, Any], path: Path, trusted: Sequence[Description] = ()) -> JointModel:
    """Return the model of the checkpoint read from `path`, with the averaged weights if averaging has begun.

    `trusted` are descriptions written by the user, whose recognizer directories may run code.
    """
    stored = checkpoint["jointnet"]
    tokenizer = None if stored["tokenizer"] is None else Tokenizer(stored["tokenizer"])
    description = validate(Description, stored["model"], str(path))
    try:
        check_trusted(description, trusted)
    except UserError as error:
        raise UserError(f"{path}: {error}") from None
    model = JointModel(description, tokenizer)
    weights = {name.removeprefix("model."): weight for name, weight in checkpoint["state_dict"].items()}
    model.load_state_dict(stored["average"]["weights"] or weights)
    return model.eval()


def load_latest_model(name: str) -> tuple[JointModel, dict[str, Any]]:
    """Return any model and its provenance. Unlike `open_bundle`, this accepts checkpoints and unfinished runs."""
    source = resolve_model(name)
    if source.kind != "checkpoint":
        return open_bundle(name)
    checkpoint = read_checkpoint(source.path)
    return restore_model(checkpoint, source.path), {"steps": checkpoint["global_step"]}
