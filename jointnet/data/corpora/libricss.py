"""LibriCSS: ten-minute mini-sessions of 8 talkers at one array, grouped by overlap condition."""

import re
from collections import defaultdict
from itertools import product
from pathlib import Path

from lhotse.recipes.libricss import parse_transcript

from jointnet.data.corpora.sessions import Part, Session
from jointnet.data.corpora.source import CorpusDirectory, make_device, make_transcript_error
from jointnet.data.manifests import Turn
from jointnet.data.text_normalizers import NORMALIZERS

TRANSCRIPT_FILE = "transcription/meeting_info.txt"
AUDIO_FILE = "record/raw_recording.wav"


def _read_session(source: CorpusDirectory, directory: Path) -> Session:
    try:
        rows = parse_transcript(directory / TRANSCRIPT_FILE)
    except (ValueError, StopIteration) as error:
        raise make_transcript_error(directory / TRANSCRIPT_FILE, error) from None
    turns = [Turn(speaker, start, end, NORMALIZERS["libricss"](text)) for start, end, speaker, _, text in rows]
    device = make_device("array", [directory / AUDIO_FILE], source.geometry)
    return Session(name=directory.name, devices=[device], turns=turns, condition=directory.parent.name)


def read_libricss(source: CorpusDirectory) -> list[Part]:
    """The condition is the parent directory's name, since 0S and 0L have the same overlap ratio."""
    (transcripts,) = source.find_required_files(f"overlap_ratio_*/{TRANSCRIPT_FILE}")
    session_directories = {
        (path.parents[2].name, int(match[1])): path.parents[1]
        for path in transcripts
        if (match := re.search(r"_session(\d+)_", path.parents[1].name))
    }
    directories_by_part: dict[str, list[Path]] = defaultdict(list)
    for part_name, session_indices in source.facts["parts"].items():
        for condition, session_index in product(source.facts["conditions"], session_indices):
            directory = session_directories.get((condition, session_index))
            if directory is None:
                source.missing[part_name].append(f"{condition} session{session_index}")
            elif not (directory / AUDIO_FILE).is_file():
                source.missing[part_name].append(f"{condition}/{directory.name}/{AUDIO_FILE}")
            else:
                directories_by_part[part_name].append(directory)
    source.check_complete()
    return [
        source.make_part(part_name, "libricss", [_read_session(source, directory) for directory in directories])
        for part_name, directories in directories_by_part.items()
    ]
