"""A bundle's file names, and the schema of its index file."""

import hashlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

from pydantic import PositiveInt

from jointnet.utils.errors import UserError
from jointnet.utils.validation import Settings, read_json, validate

FORMAT_VERSION = 1
INDEX_FILENAME = "model.json"
WEIGHTS_FILENAME = "weights.safetensors"
TOKENIZER_FILENAME = "tokenizer.model"
BUNDLE_FILENAMES = (WEIGHTS_FILENAME, TOKENIZER_FILENAME, INDEX_FILENAME)
DESCRIPTION_CHECKSUM_KEY = "model"


class BundleIndex(Settings):
    format: PositiveInt
    sample_rate: Literal[16000]
    model: dict[str, Any]
    """The description as stored, before migration."""
    sha256: dict[str, str]
    """Checksums by file name. `model` is that of the description, since some settings change no weight's shape, and
    `recognizer/NAME` those of the files in a pretrained recognizer's directory."""
    provenance: dict[str, Any]


def compute_description_checksum(description: Mapping[str, Any]) -> str:
    return hashlib.sha256(json.dumps(description, sort_keys=True).encode()).hexdigest()


def read_index(directory: Path) -> BundleIndex:
    path = directory / INDEX_FILENAME
    values = read_json(path)
    if isinstance(values, dict) and isinstance(values.get("format"), int) and values["format"] > FORMAT_VERSION:
        raise UserError(
            f"{directory}: has bundle format {values['format']}, newer than {FORMAT_VERSION}. Upgrade jointnet."
        )
    index = validate(BundleIndex, values, str(path))
    if index.sha256.get(DESCRIPTION_CHECKSUM_KEY) not in (None, compute_description_checksum(index.model)):
        raise UserError(
            f"{path}: its settings were altered, as their checksum differs. Copy the bundle again, "
            "or if the change is intended, delete 'model' under 'sha256'."
        )
    return index
