"""Atomic single-file writes: a crash or a full disk leaves the previous content intact."""

import csv
import json
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from jointnet.utils.errors import UserError

TEMPORARY_PREFIX = ".partial."


def sync_file(path: Path) -> None:
    with path.open("rb+") as file:
        os.fsync(file.fileno())


@contextmanager
def atomic_write_path(path: Path) -> Iterator[Path]:
    """Yield a temporary path that replaces `path` on success. A write error gets `path` as its filename."""
    temporary_path = path.with_name(TEMPORARY_PREFIX + path.name)
    try:
        yield temporary_path
        sync_file(temporary_path)
        temporary_path.replace(path)
    except OSError as error:
        if error.errno is not None and str(error.filename or temporary_path) == str(temporary_path):
            raise OSError(error.errno, error.strerror, str(path)) from None
        raise
    finally:
        with suppress(OSError):
            temporary_path.unlink()


def write_bytes(path: Path, content: bytes) -> None:
    with atomic_write_path(path) as temporary_path:
        temporary_path.write_bytes(content)


def write_text(path: Path, text: str) -> None:
    write_bytes(path, text.encode())


def write_json(path: Path, value: Any) -> None:
    write_text(path, json.dumps(value, indent=1, ensure_ascii=False, allow_nan=False) + "\n")


def _escape_formula(cell: Any) -> Any:
    """Prefix an apostrophe to text that a spreadsheet would evaluate as a formula."""
    return f"'{cell}" if isinstance(cell, str) and cell.startswith(tuple("=+-@\t\r")) else cell


def write_table(path: Path, rows: Sequence[dict[str, Any]]) -> None:
    """Write CSV with the first row's keys as the header. Pass numbers as numbers, or negative ones are escaped."""
    lines = [list(rows[0]), *(list(row.values()) for row in rows)]
    with atomic_write_path(path) as temporary_path, temporary_path.open("w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows(map(_escape_formula, cells) for cells in lines)


def read_rows(path: Path) -> list[dict[str, str]]:
    """Read a table written by `write_table`."""
    with path.open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def make_directory(path: Path) -> Path:
    try:
        path.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UserError(f"{path}: cannot create the directory ({error.strerror}). Choose another path.") from None
    return path
