"""A stored model that refers to a directory of code is loaded only if the user trusts that directory."""

import os
from collections.abc import Sequence
from pathlib import Path

from jointnet.layers.registry import lookup_component
from jointnet.model import Description
from jointnet.utils.errors import UserError

TRUST_VARIABLE = "JOINTNET_TRUST"


def _get_code_directory(description: Description) -> Path | None:
    spec = description.resolved().recognizer
    if isinstance(spec, dict) and lookup_component("recognizer", spec["name"], "model.recognizer").runs_code:
        return Path(spec["source"]).resolve()
    return None


def check_trusted(description: Description, trusted_descriptions: Sequence[Description] = ()) -> None:
    """A directory is trusted if `JOINTNET_TRUST` lists it, or if a description from the user's config names it."""
    directory = _get_code_directory(description)
    listed = [Path(entry).resolve() for entry in os.environ.get(TRUST_VARIABLE, "").split(os.pathsep) if entry]
    if directory and directory not in [*listed, *map(_get_code_directory, trusted_descriptions)]:
        raise UserError(
            f"its recognizer would run the code in {directory}. If you trust that code, set {TRUST_VARIABLE} to "
            "that directory."
        )
