"""CHiME-6: dinner parties of 4 talkers, recorded by up to six Kinects. Editions 7 and 8 use the same audio."""

from collections import defaultdict
from pathlib import Path
from typing import Any

from lhotse.recipes.utils import TimeFormatConverter

from jointnet.data.corpora.sessions import Part, Session
from jointnet.data.corpora.source import CorpusDirectory, make_device, make_transcript_error
from jointnet.data.manifests import Turn
from jointnet.data.text_normalizers import NORMALIZERS
from jointnet.utils.errors import UserError
from jointnet.utils.validation import read_json

KINECT_CHANNELS = 1, 2, 3, 4
DeviceFiles = dict[str, list[Path]]
"""Each device's per-channel files, by device name."""


def _parse_seconds(timestamp: Any, path: Path) -> float:
    if isinstance(timestamp, dict):
        raise UserError(f"{path}: has a timestamp per device, as CHiME-5's do. Use CHiME-6's transcripts and audio.")
    return TimeFormatConverter.hms_to_seconds(timestamp) if ":" in str(timestamp) else float(timestamp)


def _read_annotations(path: Path) -> list[Turn]:
    """Return every entry as annotated: raw text, `end` possibly before `start`, and possibly no speaker."""
    try:
        return [
            Turn(
                entry.get("speaker") or "",
                _parse_seconds(entry["start_time"], path),
                _parse_seconds(entry["end_time"], path),
                entry["words"].strip(),
            )
            for entry in read_json(path)
            if entry.get("speaker") or "start_time" in entry
        ]
    except UserError:
        raise
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise make_transcript_error(path, error) from None


def _normalize_turns(annotations: list[Turn], edition: int) -> list[Turn]:
    """A segment that ends before it starts is dropped, except in edition 8, whose scorer swaps its times."""
    turns = []
    for turn in annotations:
        if turn.speaker and (turn.start < turn.end or (turn.start > turn.end and edition == 8)):
            words = turn.text or ""
            text = None if "[redacted]" in words else NORMALIZERS[f"chime{edition}"](words)
            turns.append(Turn(turn.speaker, min(turn.start, turn.end), max(turn.start, turn.end), text))
    return turns


def _read_session(source: CorpusDirectory, transcript: Path, device_files: DeviceFiles, edition: int) -> Session:
    """Edition 6 is scored from the start in track 2's UEM file, and later editions from the first annotation."""
    name = transcript.stem
    annotations = _read_annotations(transcript)
    first_annotation_start = min((turn.start for turn in annotations), default=0.0)
    return Session(
        name=name,
        devices=[make_device(device_name, files, source.geometry) for device_name, files in device_files.items()],
        turns=_normalize_turns(annotations, edition),
        condition=name,
        scored_from=source.facts["track_2_starts"].get(name, 0) if edition == 6 else first_annotation_start,
    )


def _list_session_names(facts: dict[str, Any], edition: int, recorded_names: set[str]) -> dict[str, list[str]]:
    """Return the edition's sessions by part, for the parts whose archive is unpacked.

    Edition 7 moves two sessions of the train archive to eval, so its eval part needs both archives.
    """
    moved_names = facts["eval_in_edition_7"] if edition == 7 else []
    session_names = {}
    for part_name, archived_names in facts["parts"].items():
        names = [name for name in archived_names if name not in moved_names]
        if not recorded_names.isdisjoint(names):
            session_names[part_name] = sorted(names + moved_names) if part_name == "eval" else names
    return session_names


def _find_device_files(
    facts: dict[str, Any], session_name: str, audio_files: dict[str, Path]
) -> tuple[DeviceFiles, list[str]]:
    """Return the session's devices that have all their channels, and the missing files of the others."""
    device_files = {}
    missing = []
    for device_name in facts["devices"]:
        if f"{session_name}_{device_name}" in facts["never_released"]:
            continue
        file_names = [f"{session_name}_{device_name}.CH{channel}.wav" for channel in KINECT_CHANNELS]
        missing += [file_name for file_name in file_names if file_name not in audio_files]
        if all(file_name in audio_files for file_name in file_names):
            device_files[device_name] = [audio_files[file_name] for file_name in file_names]
    return device_files, missing


def read_chime6(source: CorpusDirectory, edition: int = 6) -> list[Part]:
    """Each Kinect is a separate device, since their clocks differ. The worn microphones are never read."""
    audio_paths, transcript_paths = source.find_required_files("S??_U??.CH?.wav", "transcriptions/*/S??.json")
    audio_files = {path.name: path for path in audio_paths}
    transcripts = {path.stem: path for path in transcript_paths}
    recorded_names = {file_name[:3] for file_name in audio_files}
    archive_names = {name: part_name for part_name, names in source.facts["parts"].items() for name in names}
    files_by_part: dict[str, dict[str, DeviceFiles]] = defaultdict(dict)
    for part_name, session_names in _list_session_names(source.facts, edition, recorded_names).items():
        for name in session_names:
            device_files, missing = _find_device_files(source.facts, name, audio_files)
            if name not in recorded_names:
                missing = [f"{name}_U*.wav (in CHiME6_{archive_names[name]})"]
            if name not in transcripts:
                missing.append(f"{name}.json")
            elif device_files:
                files_by_part[part_name][name] = device_files
            source.missing[part_name] += missing
    source.check_complete()
    parts = []
    for part_name, session_files in files_by_part.items():
        sessions = [_read_session(source, transcripts[name], files, edition) for name, files in session_files.items()]
        parts.append(source.make_part(part_name, f"chime{edition}", sessions))
    return parts
