"""The overwrite policy: a command replaces or deletes only unmodified files that it wrote for the same input.

An output directory holds a journal with one JSON line per result: the command, its inputs and each file's SHA-256.
A line is appended before its files are moved in, so concurrent commands need no lock, and after a crash both the
previous and the new files are recognized.
"""

import hashlib
import json
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

from pydantic import BaseModel, ValidationError

from jointnet.io.atomic_write import TEMPORARY_PREFIX, make_directory, sync_file
from jointnet.utils.errors import UserError

JOURNAL_FILENAME = ".jointnet-outputs"


def compute_checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


class _JournalEntry(BaseModel):
    command: str
    input_digests: list[str]
    checksums: dict[str, str]


def _read_journal(directory: Path) -> list[_JournalEntry]:
    path = directory / JOURNAL_FILENAME
    entries = []
    for line in path.read_bytes().splitlines() if path.is_file() else []:
        with suppress(ValidationError, ValueError):  # A full disk can truncate a line.
            entries.append(_JournalEntry.model_validate(json.loads(line)))
    return entries


def _match_patterns(directory: Path, patterns: Iterable[str]) -> list[str]:
    paths = (path for pattern in patterns for path in sorted(directory.glob(pattern)))
    return list(dict.fromkeys(path.relative_to(directory).as_posix() for path in paths))


@dataclass(frozen=True)
class OutputSet:
    """The files of one result. Call `check` before any work, and write inside `stage`."""

    directory: Path
    command: str
    inputs: Sequence[str | Path]
    """What identifies the input. A string is compared as it is. Paths are equal if their absolute forms are, or their
    forms relative to `directory`, so a moved project keeps its outputs."""
    patterns: Sequence[str]
    """Glob patterns of the result's files, relative to `directory`. Files are moved in in this order."""
    is_legacy_output: Callable[[Path], bool] = lambda path: False
    """Recognizes, by content, a file that is in no journal entry but was written for this input by version 0.1."""
    is_replaceable: Callable[[Path], bool] = lambda path: False
    """Accepts, by content, a file that the journal does not show as modified, whichever command and input wrote it."""

    def check(self) -> None:
        """Raise `UserError` if the directory is not writable, or a file that matches `patterns` may not be replaced."""
        ancestor = next(path for path in (self.directory, *self.directory.absolute().parents) if os.path.lexists(path))
        if not (ancestor.is_dir() and os.access(ancestor, os.W_OK | os.X_OK)):
            raise UserError(f"{ancestor}: not a writable directory. Choose another --out.")
        self._check_replaceable(_match_patterns(self.directory, self.patterns))

    @contextmanager
    def stage(self) -> Iterator[Path]:
        """Yield an empty staging directory, whose files are moved into `directory` on success: all of them or none.

        Files of the previous result that match `patterns` and were not written again are deleted.
        """
        self.check()
        with TemporaryDirectory(prefix=TEMPORARY_PREFIX, dir=make_directory(self.directory)) as temporary_directory:
            staging_directory = make_directory(Path(temporary_directory, "staged").absolute())
            try:
                yield staging_directory
                self._commit(staging_directory, Path(temporary_directory, "previous"))
            except OSError as error:
                path = Path(str(error.filename or staging_directory))
                if error.errno is None or not path.is_relative_to(staging_directory):
                    raise
                destination = self.directory / path.relative_to(staging_directory)
                raise OSError(error.errno, error.strerror, str(destination)) from None

    def _compute_input_digests(self) -> list[str]:
        """Digest `inputs` with absolute and with relative paths. A shared directory thus discloses neither."""
        absolute = [item.resolve() if isinstance(item, Path) else item for item in self.inputs]
        base = self.directory.resolve()
        relative = [Path(os.path.relpath(item, base)) if isinstance(item, Path) else item for item in absolute]
        return [hashlib.sha256(json.dumps(items, default=str).encode()).hexdigest() for items in (absolute, relative)]

    def _check_replaceable(self, names: Iterable[str]) -> None:
        journal = _read_journal(self.directory)
        digests = set(self._compute_input_digests())
        for name in names:
            path = self.directory / name
            if not os.path.lexists(path):
                continue
            entries = [entry for entry in journal if name in entry.checksums]
            if cause := self._find_conflict(path, entries, digests):
                raise UserError(f"{path}: exists and {cause}. Move or delete it, or choose another --out.")

    def _find_conflict(self, path: Path, entries: list[_JournalEntry], input_digests: set[str]) -> str | None:
        """Return why `path` may not be replaced, given the journal entries that list it, or None if it may."""
        if path.is_symlink() or not path.is_file():
            return "is not a regular file"
        foreign_cause = f"was not written by 'jointnet {self.command}' for this input"
        if not entries:
            return None if self.is_legacy_output(path) or self.is_replaceable(path) else foreign_cause
        name = path.relative_to(self.directory).as_posix()
        checksum = compute_checksum(path)
        if not (writers := [entry for entry in entries if entry.checksums[name] == checksum]):
            return f"was modified after 'jointnet {entries[-1].command}' wrote it"
        if any(entry.command == self.command and input_digests.intersection(entry.input_digests) for entry in writers):
            return None
        return None if self.is_replaceable(path) else foreign_cause

    def _commit(self, staging_directory: Path, backup_directory: Path) -> None:
        matched_names = _match_patterns(staging_directory, self.patterns)
        other_names = sorted(set(_match_patterns(staging_directory, ["**/*"])).difference(matched_names))
        names = [name for name in other_names + matched_names if (staging_directory / name).is_file()]
        stale_names = sorted(set(_match_patterns(self.directory, self.patterns)).difference(names))
        self._check_replaceable(stale_names + names)
        for name in names:
            sync_file(staging_directory / name)
        self._append_entry({name: compute_checksum(staging_directory / name) for name in names})
        with ExitStack() as rollback:

            def move_file(source: Path, destination: Path) -> None:
                destination.parent.mkdir(parents=True, exist_ok=True)
                source.replace(destination)
                rollback.callback(destination.replace, source)

            for name in stale_names + names:
                if (self.directory / name).exists():
                    move_file(self.directory / name, backup_directory / name)
                if (staging_directory / name).exists():
                    move_file(staging_directory / name, self.directory / name)
            rollback.pop_all()

    def _append_entry(self, checksums: dict[str, str]) -> None:
        entry = _JournalEntry(command=self.command, input_digests=self._compute_input_digests(), checksums=checksums)
        if entry not in _read_journal(self.directory):
            with (self.directory / JOURNAL_FILENAME).open("ab") as file:
                file.write(f"\n{json.dumps(entry.model_dump())}".encode())  # The newline ends a truncated line.
            sync_file(self.directory / JOURNAL_FILENAME)
