"""LibriSpeech: mono read speech in PART/SPEAKER/CHAPTER directories."""

import re
from collections import defaultdict
from pathlib import Path

from lhotse import CutSet
from lhotse.cut import Cut

from jointnet.data.corpora.source import report_missing_files, resolve_corpus_root
from jointnet.data.manifests import Turn, make_cut, make_recording
from jointnet.io.audio import inspect_audio
from jointnet.io.directories import list_files
from jointnet.utils.errors import UserError


def _is_chapter_file(path: Path) -> bool:
    prefix = re.escape(f"{path.parent.parent.name}-{path.parent.name}")
    return re.fullmatch(rf"{prefix}(-.+\.flac|\.trans\.txt)", path.name) is not None


def _read_transcript(path: Path) -> dict[Path, str]:
    """Return the text by audio file."""
    lines = (line.partition(" ") for line in path.read_text(encoding="utf-8-sig").splitlines() if line.strip())
    return {path.with_name(f"{name}.flac"): text.strip() for name, _, text in lines}


def _make_utterance_cut(path: Path, text: str) -> Cut:
    info = inspect_audio(path)
    turn = Turn(path.parents[1].name, 0, info.seconds, text)
    return make_cut(path.stem, make_recording(path.stem, path, info), [turn])


def read_librispeech(root: Path, partial: bool = False) -> dict[str, CutSet]:
    """Return the cuts by part name, such as `dev-clean`. `root` is one part, or any directory above the parts."""
    root = resolve_corpus_root("librispeech", root)
    paths = {path for path in list_files(root) if _is_chapter_file(path)}
    texts: dict[Path, str] = {}
    missing = []
    for chapter in sorted({path.parent for path in paths}):
        transcript = chapter / f"{chapter.parent.name}-{chapter.name}.trans.txt"
        if transcript in paths:
            texts |= _read_transcript(transcript)
        else:
            missing.append(transcript.name)
    report_missing_files(root, missing + [path.name for path in texts if path not in paths], partial)
    cuts_by_part: dict[str, list[Cut]] = defaultdict(list)
    for path, text in texts.items():
        if path in paths:
            cuts_by_part[path.parents[2].name].append(_make_utterance_cut(path, text))
    if not cuts_by_part:
        raise UserError(
            f"{root}: holds no transcribed SPEAKER/CHAPTER/*.flac. "
            "Pass the directory that the librispeech archives were unpacked to."
        )
    return {part_name: CutSet.from_cuts(cuts) for part_name, cuts in cuts_by_part.items()}
