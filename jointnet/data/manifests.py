"""Building and writing Lhotse manifests.

A cut of an array recording carries its geometry as the custom field `array`. A supervision may carry `azimuth` and
`elevation` in degrees, and `target`, the file of that talker's clean signal.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lhotse import AudioSource, CutSet, MonoCut, MultiCut, Recording, SupervisionSegment
from lhotse.cut import Cut
from lhotse.serialization import save_to_jsonl

from jointnet.io.atomic_write import atomic_write_path, make_directory
from jointnet.io.audio_decoder import AudioInfo
from jointnet.spatial import Geometry

CUTS_FILENAME = "cuts.jsonl.gz"
MANIFEST_FILENAMES = "recordings.jsonl.gz", "supervisions.jsonl.gz", CUTS_FILENAME
TIME_TOLERANCE_SECONDS = 0.05
"""Times in tables and manifests are rounded, so spans that differ or overlap by up to this are taken not to."""


@dataclass(frozen=True)
class Turn:
    """One speaker's utterance, with times in seconds from the start of the recording."""

    speaker: str
    start: float
    end: float
    text: str | None = None
    azimuth: float | None = None
    elevation: float | None = None
    target: str | None = None


def group_overlapping_turns(turns: list[Turn]) -> list[list[Turn]]:
    """Group turns that overlap in time, directly or through others. Groups and their turns are sorted by start."""
    groups: list[list[Turn]] = []
    end = -math.inf
    for turn in sorted(turns, key=lambda turn: turn.start):
        if turn.start >= end:
            groups.append([])
        groups[-1].append(turn)
        end = max(end, turn.end)
    return groups


def find_cross_talk(turns: Sequence[Turn]) -> set[int]:
    """The indices of the turns that overlap a turn of another speaker."""
    cross_talk_indices = set()
    active_indices: list[int] = []
    for index, turn in sorted(enumerate(turns), key=lambda item: item[1].start):
        active_indices = [other for other in active_indices if turns[other].end > turn.start + TIME_TOLERANCE_SECONDS]
        if other_indices := [other for other in active_indices if turns[other].speaker != turn.speaker]:
            cross_talk_indices.update([index, *other_indices])
        active_indices.append(index)
    return cross_talk_indices


def make_recording(name: str, path: Path, info: AudioInfo) -> Recording:
    source = AudioSource("file", list(range(info.channels)), str(path))
    return Recording(name, [source], info.rate, info.samples, info.seconds)


def make_cut(
    name: str, recording: Recording, turns: Sequence[Turn], geometry: Geometry | None = None, whole: bool = False
) -> Cut:
    """The cut that spans the turns, or the `whole` recording. Without a `geometry` it is of the first channel."""
    start = 0.0 if whole else min(turn.start for turn in turns)
    end = recording.duration if whole else max(turn.end for turn in turns)
    is_mono = geometry is None or recording.num_channels == 1
    channel: Any = 0 if is_mono else recording.channel_ids
    supervisions = []
    for index, turn in enumerate(turns):
        labels = {"azimuth": turn.azimuth, "elevation": turn.elevation, "target": turn.target}
        supervision = SupervisionSegment(
            f"{name}-{index}",
            recording.id,
            round(turn.start - start, 8),
            round(turn.end - turn.start, 8),
            channel,
            text=turn.text,
            speaker=turn.speaker,
            custom={key: value for key, value in labels.items() if value is not None} or None,
        )
        supervisions.append(supervision)
    custom = None if geometry is None else {"array": geometry.model_dump(exclude_none=True)}
    cut_class = MonoCut if is_mono else MultiCut
    return cut_class(name, start, round(end - start, 8), channel, supervisions, recording=recording, custom=custom)


def write_manifests(cuts: CutSet, directory: Path) -> None:
    """Write cuts.jsonl.gz, which jointnet reads, and its recordings and supervisions for other Lhotse tools."""
    cut_records = [cut.to_dict() for cut in cuts]  # This dominates the time, so the other manifests derive from it.
    recording_records = {cut["recording"]["id"]: cut["recording"] for cut in cut_records}.values()
    supervision_records = (
        supervision | {"start": round(supervision["start"] + cut["start"], 8)}
        for cut in cut_records
        for supervision in cut["supervisions"]
    )
    for name, records in zip(MANIFEST_FILENAMES, (recording_records, supervision_records, cut_records), strict=True):
        with atomic_write_path(make_directory(directory) / name) as temporary_path:
            save_to_jsonl(records, temporary_path)
