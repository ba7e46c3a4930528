"""The default validation split, and checks for data that occurs twice."""

import filecmp
import logging
import os
import statistics
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from functools import cache
from hashlib import sha256
from pathlib import Path

from scipy.cluster.hierarchy import DisjointSet

from jointnet.data.clips import Clip, ClipSet
from jointnet.data.settings import DEFAULT_MAX_SECONDS, MAX_EXAMPLE_SECONDS
from jointnet.utils.errors import UserError, format_truncated_list

log = logging.getLogger(__name__)

HELD_OUT_DIVISOR = 10
MIN_DISTINCTIVE_WORD_COUNT = 8
"""One speaker's text of this many words is taken to be one utterance, whatever its start time in each file."""
FILE_SAMPLE_BYTES = 2**14


def split_by_kind(clips: Sequence[Clip]) -> tuple[list[Clip], list[Clip]]:
    """The mono speech, and the array recordings."""
    return [clip for clip in clips if clip.geometry is None], [clip for clip in clips if clip.geometry is not None]


def _select_validation_subset(names: Iterable[str], min_count: int) -> set[str]:
    """A tenth of the distinct names, chosen by hash so that their order does not matter."""
    ranked_names = sorted(set(names), key=lambda name: sha256(name.encode()).digest())
    return set(ranked_names[: max(min_count, len(ranked_names) // HELD_OUT_DIVISOR)])


def _list_recording_keys(clip: Clip) -> Iterator[Hashable]:
    """Clips that share a key are of one recording: they share a session, a file, or an utterance on two devices."""
    if clip.session is not None:
        yield "session", clip.session
        return
    if not clip.is_in_shard:
        yield from (("file", os.path.realpath(path)) for path in clip.files)
    texts = tuple(sorted(talker.text or "" for talker in clip.talkers))
    start = round(clip.start, 2)
    if any(texts) or start:
        yield "span", start, round(clip.seconds, 2), texts
    if any(texts):
        is_distinctive = sum(len(text.split()) for text in texts) >= MIN_DISTINCTIVE_WORD_COUNT
        yield "utterance", frozenset((talker.speaker, talker.text) for talker in clip.talkers), is_distinctive or start


def _group_by_recording(clips: Sequence[Clip]) -> list[list[Clip]]:
    recordings = DisjointSet(clips)
    first_clips: dict[Hashable, Clip] = {}
    for clip in clips:
        for key in _list_recording_keys(clip):
            recordings.merge(first_clips.setdefault(key, clip), clip)
    return [list(group) for group in recordings.subsets()]


def _hold_out_recordings(clips: Sequence[Clip]) -> set[Clip]:
    groups = _group_by_recording(clips)
    if len(groups) == 1:
        by_start = defaultdict(list)
        for clip in clips:
            by_start[round(clip.start, 2)].append(clip)
        groups = list(by_start.values())
        if len(groups) == 1:
            raise UserError(
                "data.train: has one recording, too few to hold some out for validation. Add more, or set data.valid."
            )
        log.warning("data.train: is one recording, so validation uses other utterances of it. Set data.valid.")
    # The start and the file's name separate recordings whose clips have equal names in different tables.
    groups.sort(key=lambda group: min((clip.name, clip.start, str(clip.files[0])) for clip in group))
    groups.sort(key=lambda group: sha256(min(clip.name for clip in group).encode()).digest())
    return {clip for group in groups[: max(1, len(groups) // HELD_OUT_DIVISOR)] for clip in group}


def hold_out_validation(clips: Sequence[Clip], talker_count: int) -> tuple[list[Clip], ClipSet]:
    """Split off a tenth of the mono speakers, at least `talker_count`, and a tenth of the array recordings.

    A recording is held out whole, on all its devices. Return the training clips and the validation set.
    """
    speech, recordings = split_by_kind(clips)
    speakers = {clip.talkers[0].speaker for clip in speech}
    if speech and len(speakers) < 2 * talker_count:
        raise UserError(
            f"data.train: has {len(speakers)} speakers for scenes of {talker_count}, too few to hold some out for "
            "validation. Add more, or set data.valid."
        )
    held_speakers = _select_validation_subset(speakers, talker_count)
    held_recordings = _hold_out_recordings(recordings) if recordings else set()
    held_clips = [clip for clip in speech if clip.talkers[0].speaker in held_speakers]
    held_clips += [clip for clip in recordings if clip in held_recordings]
    # Outliers could exhaust the memory. data.max_seconds is not the limit, since it would change the scored examples.
    median_seconds = statistics.median(clip.seconds for clip in held_clips)
    max_seconds = max(DEFAULT_MAX_SECONDS, 2 * median_seconds)
    if median_seconds <= MAX_EXAMPLE_SECONDS:
        max_seconds = min(max_seconds, MAX_EXAMPLE_SECONDS)
    validation_set = ClipSet(
        [clip for clip in held_clips if clip.seconds <= max_seconds],
        {clip.name: f"longer than {max_seconds:g} s" for clip in held_clips if clip.seconds > max_seconds},
    )
    excluded_clips = set(held_clips)
    return [clip for clip in clips if clip not in excluded_clips], validation_set


def remove_repeated_utterances(clip_set: ClipSet, split: str) -> ClipSet:
    """Keep an utterance in the first clip that holds it, where tables or windows overlap, so that it is scored once."""
    clips = []
    skipped = dict(clip_set.skipped)
    repeated_names = []
    seen_utterances: set[Hashable] = set()
    resolve_path = cache(Path.resolve)
    for clip in clip_set.clips:
        audio = (*map(resolve_path, clip.files), clip.is_in_shard and clip.name, *clip.channels)
        spans = [span for talker in clip.talkers for span in talker.spans] or [(0, clip.seconds)]
        utterances = {(audio, round(clip.start + start, 3), round(clip.start + end, 3)) for start, end in spans}
        if seen_utterances.isdisjoint(utterances):
            clips.append(clip)
            seen_utterances |= utterances
            continue
        repeated_names.append(clip.name)
        if not utterances <= seen_utterances:
            skipped[clip.name] = "shares an utterance with an earlier example"
    if repeated_names:
        names = format_truncated_list(repeated_names)
        log.warning("data.%s: leaving out %d example(s) that repeat others: %s", split, len(repeated_names), names)
    return ClipSet(clips, skipped)


def _read_file_sample(path: Path, size: int) -> bytes:
    with path.open("rb") as file:
        file.seek(size // 2)
        return sha256(file.read(FILE_SAMPLE_BYTES)).digest()


def _find_shared_files(paths: set[Path], other_paths: set[Path]) -> set[Path]:
    """Those of `paths` that are also among `other_paths`, under any name or as a copy."""
    sizes = {path: path.stat().st_size for path in paths | other_paths}
    common_sizes = {sizes[path] for path in paths} & {sizes[path] for path in other_paths}
    keys = {path: (size, _read_file_sample(path, size)) for path, size in sizes.items() if size in common_sizes}
    candidates = defaultdict(list)
    for path in other_paths & keys.keys():
        candidates[keys[path]].append(path)
    return {
        path
        for path in paths & keys.keys()
        if any(path.samefile(other) or filecmp.cmp(path, other, shallow=False) for other in candidates[keys[path]])
    }


def warn_about_overlap(split: str, clips: Sequence[Clip], other_split: str, other_clips: Sequence[Clip]) -> None:
    """Log the examples of `split` whose recording, or else whose mono speaker, is also in `other_split`."""
    shared_files = _find_shared_files(
        {path for clip in clips for path in clip.files}, {path for clip in other_clips for path in clip.files}
    )
    sessions = {clip.session for clip in other_clips} - {None}
    names = [clip.name for clip in clips if clip.session in sessions or not shared_files.isdisjoint(clip.files)]
    speakers, other_speakers = (
        {clip.talkers[0].speaker for clip in group if clip.geometry is None} for group in (clips, other_clips)
    )
    if names:
        overlap = f"the recordings of {len(names)} of its {len(clips)} utterances ({format_truncated_list(names, 3)})"
    elif shared_speakers := sorted(speakers & other_speakers):
        overlap = f"{len(shared_speakers)} of its {len(speakers)} speakers ({format_truncated_list(shared_speakers)})"
    else:
        return
    log.warning("data.%s: %s are also in data.%s, so its scores are optimistic", split, overlap, other_split)
