"""A run directory belongs to one config and one version of its input data."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import yaml
from filelock import FileLock, Timeout

from jointnet.bundle.resolution import CHECKPOINT_FILENAME, INDEX_FILENAME, RUN_BUNDLE_DIRECTORY
from jointnet.data import Corpus
from jointnet.evaluate.run import RESULTS_FILENAME
from jointnet.io.atomic_write import make_directory, write_json, write_text
from jointnet.train.config import Config
from jointnet.train.trainer_options import UNSUPPORTED_TRAINER_OPTIONS
from jointnet.utils.errors import UserError
from jointnet.utils.validation import read_json, validate

CONFIG_FILENAME = "config.yaml"
METRICS_FILENAME = "metrics.csv"
LOCK_FILENAME = ".lock"
RECORD_FILENAME = ".run.json"
"""The config as requested, the run directory's path and the data fingerprint. Runs of release 0.1.0 have none."""

RESULT_NEUTRAL_KEYS = (
    "compile",
    "data.workers",
    "tracking.",
    "trainer.accelerator",
    "trainer.enable_progress_bar",
    "trainer.max_time",
)
RESUMABLE_KEYS = (*RESULT_NEUTRAL_KEYS, "normalizer", "search.", "trainer.max_steps")
"""Keys that may change when a run is resumed."""
FINGERPRINTED_KEYS = ("data.train", "data.valid", "data.test", "data.noise")

Difference = tuple[str, Any, Any]


def _flatten_mapping(values: Any, key: str = "") -> Iterator[tuple[str, Any]]:
    if isinstance(values, dict):
        for name, value in values.items():
            yield from _flatten_mapping(value, f"{key}.{name}".lstrip("."))
    else:
        yield key, values


def find_differences(first: Any, second: Any, ignored_prefixes: tuple[str, ...] = ()) -> list[Difference]:
    """Return (dotted key, first value, second value) wherever two nested mappings differ."""
    first = dict(_flatten_mapping(first))
    second = dict(_flatten_mapping(second))
    keys = sorted(key for key in first.keys() | second.keys() if not key.startswith(ignored_prefixes))
    return [(key, first.get(key), second.get(key)) for key in keys if first.get(key) != second.get(key)]


def _read_record(directory: Path) -> dict[str, Any]:
    path = directory / RECORD_FILENAME
    return read_json(path) if path.is_file() else {}


def _is_moved_path(difference: Difference, directory: Path, record: dict[str, Any]) -> bool:
    """Return whether two values differ only in that the project was moved or copied."""
    key, stored, current = difference
    if isinstance(stored, list) and isinstance(current, list) and len(stored) == len(current):
        pairs = zip(stored, current, strict=True)
        return all(old == new or _is_moved_path((key, old, new), directory, record) for old, new in pairs)
    if not all(isinstance(value, str) and Path(value).is_absolute() for value in (stored, current)):
        return False
    if Path(stored).name != Path(current).name:
        return False
    if not Path(stored).exists():
        return True
    if not record:
        return False
    is_relative_path_kept = os.path.relpath(stored, record["directory"]) == os.path.relpath(
        current, directory.resolve()
    )
    return key in FINGERPRINTED_KEYS or is_relative_path_kept


def _resolve_stored_config(values: Any) -> dict[str, Any]:
    """Resolve it again, so that a setting added since it was written has its default."""
    config = validate(Config, values)
    options = {key: value for key, value in config.trainer.items() if key not in UNSUPPORTED_TRAINER_OPTIONS}
    return config.model_copy(update={"trainer": options}).resolved().model_dump(mode="json")


def _find_config_changes(directory: Path, config: Config, ignored_prefixes: tuple[str, ...]) -> list[Difference]:
    """Compare with the config that was requested and with the effective one in config.yaml. Either may be given."""
    record = _read_record(directory)
    stored_configs = []
    with suppress(UserError):
        stored_configs.append(_resolve_stored_config(record.get("config")))
    with suppress(OSError, yaml.YAMLError, UserError):
        stored_configs.append(_resolve_stored_config(yaml.safe_load((directory / CONFIG_FILENAME).read_bytes())))
    changes = [
        [
            difference
            for difference in find_differences(stored, config.model_dump(mode="json"), ignored_prefixes)
            if not _is_moved_path(difference, directory, record)
        ]
        for stored in stored_configs or [{}]
    ]
    return changes[0] if all(changes) else []


def _has_progress(directory: Path) -> bool:
    return any((directory / name).exists() for name in (CHECKPOINT_FILENAME, RUN_BUNDLE_DIRECTORY, RESULTS_FILENAME))


def check_run_directory(directory: Path, config: Config, corpus: Corpus | None = None) -> None:
    """Refuse a directory that holds anything but this run, and given `corpus`, input data that has changed.

    A run that failed before its first checkpoint may be replaced, so that the cause of the failure can be corrected.
    """
    if not (directory / CONFIG_FILENAME).is_file():
        check_empty_directory(directory, "a run")
        return
    record = _read_record(directory)
    if record and not _has_progress(directory):
        return
    if changes := _find_config_changes(directory, config, RESUMABLE_KEYS):
        key, stored, requested = changes[0]
        raise UserError(
            f"{directory}: holds a different run, with {key} = {stored} instead of {requested}. "
            "Choose another --out, or give the same settings to resume it."
        )
    if record and corpus is not None:
        for name, digest in corpus.compute_fingerprint().items():
            if record["inputs"].get(name, digest) != digest:
                raise UserError(
                    f"{name}: its content has changed since the run in {directory} started. "
                    "Restore it to resume that run, or choose another --out."
                )


def check_empty_directory(directory: Path, expected_content: str) -> None:
    has_entries = directory.is_dir() and any(not path.name.startswith(".") for path in directory.iterdir())
    if has_entries or directory.is_file():
        raise UserError(f"{directory}: holds something that is not {expected_content}. Choose a new or empty --out.")


def is_finished(directory: Path, config: Config) -> bool:
    """Return whether `directory` holds the results of `config`, trained to `max_steps` or stopped early."""
    if not (directory / RESULTS_FILENAME).is_file() or _find_config_changes(directory, config, RESULT_NEUTRAL_KEYS):
        return False
    index_path = directory / RUN_BUNDLE_DIRECTORY / INDEX_FILENAME
    if not index_path.is_file():  # The weights were deleted to save space.
        return True
    provenance = read_json(index_path)["provenance"]
    return provenance["steps"] >= config.trainer["max_steps"] or provenance.get("stopped_early", False)


@contextmanager
def lock_directory(directory: Path) -> Iterator[None]:
    """The operating system releases the lock when the process ends, even if it is killed."""
    try:
        lock = FileLock(make_directory(directory) / LOCK_FILENAME).acquire(blocking=False)
    except Timeout:
        raise UserError(f"{directory}: another process is working in it. Wait for that process, or stop it.") from None
    with lock:
        yield


def write_yaml(path: Path, values: Any) -> None:
    write_text(path, yaml.safe_dump(values, sort_keys=False, default_flow_style=None, allow_unicode=True))


@contextmanager
def lock_run_directory(directory: Path, requested: Config, effective: Config, corpus: Corpus) -> Iterator[None]:
    """Lock `directory`, and record the run's config and inputs in it."""
    with lock_directory(directory):
        if _find_config_changes(directory, requested, (*RESULT_NEUTRAL_KEYS, "trainer.max_steps")):
            (directory / RESULTS_FILENAME).unlink(missing_ok=True)  # They would pass for the results of the new config.
        record = {
            "config": requested.model_dump(mode="json"),
            "directory": str(directory.resolve()),
            "inputs": corpus.compute_fingerprint(),
        }
        write_json(directory / RECORD_FILENAME, record)
        write_yaml(directory / CONFIG_FILENAME, effective.model_dump(mode="json"))
        yield
