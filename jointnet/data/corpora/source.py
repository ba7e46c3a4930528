"""An unpacked corpus directory: file search, missing-file tracking and device construction."""

import logging
from collections import defaultdict
from collections.abc import Sequence
from itertools import accumulate
from pathlib import Path
from typing import Any

import yaml

from jointnet.data.corpora.sessions import MAX_LISTED_FILE_COUNT, Device, Part, Session
from jointnet.io.audio import inspect_audio
from jointnet.io.channel_files import select_complete_channels
from jointnet.io.directories import list_files
from jointnet.spatial import Geometry
from jointnet.utils.errors import UserError, format_truncated_list
from jointnet.utils.resources import get_corpus_facts_path

log = logging.getLogger(__name__)


def resolve_corpus_root(corpus: str, root: Path) -> Path:
    if not root.is_dir():
        cause = "is a file" if root.exists() else "no such directory"
        raise UserError(f"{root}: {cause}. Pass the directory that the {corpus} archives were unpacked to.")
    return root.resolve()


def report_missing_files(root: Path, missing: Sequence[str], partial: bool) -> None:
    """Raise one `UserError` for all of `missing`, or log one warning if `partial`."""
    names = format_truncated_list(missing, MAX_LISTED_FILE_COUNT)
    if missing and not partial:
        raise UserError(f"{root}: lacks {names}. Unpack the archives that hold them, or pass --partial.")
    if missing:
        log.warning("%s: continuing without %s", root, names)


class CorpusDirectory:
    """The files under `root`. `array` overrides the corpus's preset; with `partial`, missing files only warn."""

    def __init__(self, corpus: str, root: Path, array: str | None = None, partial: bool = False) -> None:
        self.corpus = corpus
        self.root = resolve_corpus_root(corpus, root)
        self.partial = partial
        self.facts: dict[str, Any] = yaml.safe_load(get_corpus_facts_path(corpus).read_bytes())
        self.geometry = Geometry.of(array or self.facts["array"])
        self.missing: dict[str, list[str]] = defaultdict(list)
        """The missing files by part name. The reader fills it in before it calls `check_complete`."""
        self._files = list_files(self.root)

    def find_files(self, pattern: str) -> list[Path]:
        """Match `pattern` at any depth, since archives unpack into subdirectories."""
        suffix = Path(pattern).suffix
        return [path for path in self._files if path.suffix == suffix and path.match(pattern)]

    def find_required_files(self, *patterns: str) -> list[list[Path]]:
        """Return the matches of each pattern, or raise one `UserError` for all patterns that have none."""
        matches = [self.find_files(pattern) for pattern in patterns]
        if unmatched := [pattern for pattern, paths in zip(patterns, matches, strict=True) if not paths]:
            raise UserError(
                f"{self.root}: holds no {' and no '.join(unmatched)}, which {self.corpus} requires. "
                "Pass the directory that all of its archives were unpacked to."
            )
        return matches

    def check_complete(self) -> None:
        report_missing_files(self.root, [name for names in self.missing.values() for name in names], self.partial)

    def make_part(self, name: str, normalization: str, sessions: list[Session]) -> Part:
        fields = {"corpus": self.corpus, "name": name, "normalization": normalization, "sessions": sessions}
        return Part.model_validate(fields | {"missing": self.missing[name]})


def make_device(name: str, files: Sequence[Path], geometry: Geometry) -> Device:
    """Build a device from one multichannel file, or from one file per microphone.

    A stereo per-microphone file contributes its first channel. A file that ends early is dropped with its position.
    """
    infos = [inspect_audio(path) for path in files]
    if len(files) == 1:
        channels = geometry.resolve_channels(infos[0].channels, str(files[0]))
        geometry = geometry.model_copy(update={"channels": channels, "file_channels": None})
        return Device(name=name, files=list(files), geometry=geometry, seconds=infos[0].seconds)
    is_complete = select_complete_channels(files, infos)
    file_indices = geometry.resolve_channels(len(files), str(files[0]))
    positions = [
        position for position, index in zip(geometry.positions, file_indices, strict=True) if is_complete[index]
    ]
    kept_indices = [index for index in file_indices if is_complete[index]]
    channel_offsets = list(accumulate((infos[index].channels for index in kept_indices), initial=0))
    return Device(
        name=name,
        files=[files[index] for index in kept_indices],
        geometry=Geometry(positions=positions, channels=channel_offsets[:-1], sectors=geometry.sectors),
        seconds=min(infos[index].seconds for index in kept_indices),
    )


def make_transcript_error(path: Path, error: Exception) -> UserError:
    return UserError(f"{path}: not a transcript of this corpus ({error}). Unpack its archive again.")
