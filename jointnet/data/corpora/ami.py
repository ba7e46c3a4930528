"""AMI: meetings recorded by microphone arrays, with one file per channel.

Array1 is a ring of 8 microphones in every meeting room. Array2 differs by room, and is linear in the TS meetings, so
it has no preset and is read only with a geometry from the user.
"""

from collections import defaultdict
from pathlib import Path
from xml.etree.ElementTree import Element, ParseError, parse

import numpy as np
from lhotse.recipes.ami import PARTITIONS

from jointnet.data.corpora.sessions import Device, Part, Session
from jointnet.data.corpora.source import CorpusDirectory, make_device, make_transcript_error
from jointnet.data.manifests import Turn
from jointnet.data.text_normalizers import NORMALIZERS
from jointnet.spatial import Geometry
from jointnet.utils.errors import UserError

ARRAY1_MIC_COUNT = 8
Annotations = dict[str, tuple[Path, Path]]
"""The words file and the segments file of each speaker of a meeting."""


def _read_elements(path: Path, tag: str) -> list[Element]:
    try:
        return list(parse(path).iter(tag))
    except ParseError as error:
        raise make_transcript_error(path, error) from None


def _read_turns(speaker: str, words_path: Path, segments_path: Path) -> list[Turn]:
    """Assign each word to the segment nearest its midpoint. A word without times joins the previous word's segment."""
    boundaries = [
        (segment.get("transcriber_start"), segment.get("transcriber_end"))
        for segment in _read_elements(segments_path, "segment")
    ]
    starts, ends = np.array([pair for pair in boundaries if all(pair)], float).reshape(-1, 2).T
    words_by_segment: dict[int, list[str]] = defaultdict(list)
    segment_index = 0
    for word in _read_elements(words_path, "w"):
        if word.get("punc") or not len(starts):
            continue
        if times := [float(time) for key in ("starttime", "endtime") if (time := word.get(key))]:
            midpoint = np.mean(times)
            segment_index = int(np.maximum(starts - midpoint, midpoint - ends).argmin())
        words_by_segment[segment_index].append(word.text or "")
    return [
        Turn(speaker, float(starts[index]), float(ends[index]), NORMALIZERS["ami"](" ".join(words)))
        for index, words in words_by_segment.items()
        if starts[index] < ends[index]
    ]


def _list_annotations(meetings_path: Path) -> dict[str, Annotations]:
    """Return the annotation files that meetings.xml implies, by meeting."""
    root = meetings_path.parents[1]
    annotations: dict[str, Annotations] = defaultdict(dict)
    for meeting in _read_elements(meetings_path, "meeting"):
        name = str(meeting.get("observation"))
        for speaker in meeting.iter("speaker"):
            stem = f"{name}.{speaker.get('nxt_agent')}"
            paths = root / "words" / f"{stem}.words.xml", root / "segments" / f"{stem}.segments.xml"
            annotations[name][str(speaker.get("global_name"))] = paths
    return annotations


def _list_channel_names(meeting: str, array_name: str, mic_count: int) -> list[str]:
    return [f"{meeting}.{array_name}-{channel:02d}.wav" for channel in range(1, mic_count + 1)]


def _list_missing_files(meeting: str, audio_files: dict[str, Path], annotations: Annotations) -> list[str]:
    missing = [name for name in _list_channel_names(meeting, "Array1", ARRAY1_MIC_COUNT) if name not in audio_files]
    if len(missing) == ARRAY1_MIC_COUNT:
        missing = [f"{meeting}.Array1-*.wav"]
    if not annotations:
        missing.append(f"{meeting} in meetings.xml")
    return missing + [path.name for paths in annotations.values() for path in paths if not path.is_file()]


def _make_devices(source: CorpusDirectory, meeting: str, audio_files: dict[str, Path]) -> list[Device]:
    """A `source.geometry` of 8 microphones is Array1's. Any other is that of each Array2 with as many channels."""
    mic_count = len(source.geometry.positions)
    geometries = {"Array1": source.geometry}
    if mic_count != ARRAY1_MIC_COUNT:
        geometries["Array1"] = Geometry.of(source.facts["array"])
        array2_names = sorted(name for name in audio_files if name.startswith(f"{meeting}.Array2"))
        if array2_names == _list_channel_names(meeting, "Array2", mic_count):
            geometries["Array2"] = source.geometry
    devices = []
    for array_name, geometry in geometries.items():
        names = _list_channel_names(meeting, array_name, len(geometry.positions))
        devices.append(make_device(array_name, [audio_files[name] for name in names], geometry))
    return devices


def _check_geometry_is_used(geometry: Geometry, parts: list[Part]) -> None:
    mic_count = len(geometry.positions)
    device_names = {device.name for part in parts for session in part.sessions for device in session.devices}
    if mic_count != ARRAY1_MIC_COUNT and device_names == {"Array1"}:
        raise UserError(
            f"--array: has {mic_count} microphones, but Array1 has {ARRAY1_MIC_COUNT} and no meeting has an Array2 "
            f"of {mic_count}. Give the geometry of one of them, or remove the option."
        )


def read_ami(source: CorpusDirectory) -> list[Part]:
    meetings_paths, audio_paths = source.find_required_files("corpusResources/meetings.xml", "*.Array[12]-??.wav")
    annotations = _list_annotations(meetings_paths[0])
    audio_files = {path.name: path for path in audio_paths}
    recorded_meetings = {name.partition(".")[0] for name in audio_files}
    meetings_by_part: dict[str, list[str]] = defaultdict(list)
    for part_name, meetings in PARTITIONS[source.facts["split"]].items():
        expected_meetings = [meeting for meeting in meetings if meeting not in source.facts["without_arrays"]]
        if recorded_meetings.isdisjoint(expected_meetings):
            continue
        for meeting in expected_meetings:
            if missing := _list_missing_files(meeting, audio_files, annotations[meeting]):
                source.missing[part_name] += missing
            else:
                meetings_by_part[part_name].append(meeting)
    source.check_complete()
    parts = []
    for part_name, meetings in meetings_by_part.items():
        sessions = []
        for meeting in meetings:
            turns = [turn for speaker, paths in annotations[meeting].items() for turn in _read_turns(speaker, *paths)]
            sessions.append(Session(name=meeting, devices=_make_devices(source, meeting, audio_files), turns=turns))
        parts.append(source.make_part(part_name, "ami", sessions))
    _check_geometry_is_used(source.geometry, parts)
    return parts
