"""Paths of the shipped configs and models: inside the package in a wheel, beside it in a checkout."""

from pathlib import Path

_PACKAGE_DIRECTORY = Path(__file__).parents[1]
_RESOURCE_DIRECTORY = _PACKAGE_DIRECTORY if (_PACKAGE_DIRECTORY / "configs").is_dir() else _PACKAGE_DIRECTORY.parent

DEFAULT_MODEL = "conversation"
STREAMING_MODEL = "an4_streaming"


def list_shipped_configs() -> dict[str, Path]:
    return {
        path.stem: path
        for path in sorted((_RESOURCE_DIRECTORY / "configs").glob("*/*.yaml"), key=lambda path: path.stem)
    }


def get_corpus_facts_path(corpus: str) -> Path:
    return _RESOURCE_DIRECTORY / "data_prep" / corpus / "facts.yaml"


def list_shipped_models() -> dict[str, Path]:
    return {
        path.parent.name: path.parent for path in sorted((_RESOURCE_DIRECTORY / "checkpoints").glob("*/model.json"))
    }
