"""Recognize the directories that `jointnet prepare` of version 0.1 wrote, which have no output journal."""

import zlib
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from lhotse import CutSet
from lhotse.serialization import load_jsonl

from jointnet.data.corpora.sessions import SESSIONS_FILENAME, Part
from jointnet.data.manifests import CUTS_FILENAME
from jointnet.utils.validation import read_json


def _collect_utterances(cuts: Iterable[dict[str, Any]]) -> set[tuple[object, ...]]:
    """Return the audio file, start time, speaker and text of every supervision of the serialized `cuts`."""
    utterances: set[tuple[object, ...]] = set()
    for cut in cuts:
        path = cut["recording"]["sources"][0]["source"]
        for turn in cut["supervisions"]:
            utterances.add((path, round(cut["start"] + turn["start"], 3), turn.get("speaker"), turn.get("text")))
    return utterances


def is_legacy_directory(directory: Path, cuts: CutSet, part: Part | None) -> bool:
    """Whether `directory` holds version 0.1's output for the input that now gives `cuts` and, for a corpus, `part`."""
    try:
        if part is None:
            stored = _collect_utterances(load_jsonl(directory / CUTS_FILENAME))
            return bool(stored) and stored <= _collect_utterances(cut.to_dict() for cut in cuts)
        stored_part = Part.model_validate(read_json(directory / SESSIONS_FILENAME))
    except (OSError, EOFError, LookupError, TypeError, ValueError, zlib.error):
        return False
    shares_audio = not set(stored_part.list_audio_files()).isdisjoint(part.list_audio_files())
    return stored_part.format == 1 and stored_part.normalization == part.normalization and shares_audio
