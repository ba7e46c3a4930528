"""Recordings that are stored as one mono file per microphone."""

import logging
import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from jointnet.io.audio import inspect_audio, read_audio
from jointnet.io.audio_decoder import AudioInfo
from jointnet.utils.errors import UserError, format_truncated_list

log = logging.getLogger(__name__)

SEPARATORS = " ._-"
LABELLED_NUMBER = re.compile(r"(?<![a-z])(?:channel|chan|ch|microphone|mic)[ ._-]*(\d+)", re.IGNORECASE)
LAST_NUMBER = re.compile(r"(\d+)$")
TAKE_LABEL = re.compile(
    r"(?<![a-z])(?:take|tk|part|session|sess|run|trial|scene|seg|segment|clip|chunk|utt|day)[ ._-]*$", re.IGNORECASE
)
MAX_TRIMMED_SECONDS = 0.5
"""Files that end within this of the longest are trimmed to one length. A shorter file is left out."""
MAX_LISTED_GAP = 100


class _ChannelName(NamedTuple):
    recording: str
    channel: int
    is_labelled: bool


def _parse_channel_name(stem: str) -> _ChannelName | None:
    """The channel is the number after a label such as `ch` or `mic`, or else a last number that counts no takes."""
    labelled = next(reversed(list(LABELLED_NUMBER.finditer(stem))), None)
    last = LAST_NUMBER.search(stem)
    if last and TAKE_LABEL.search(stem[: last.start()]):
        last = None
    # In mic1_02 the labelled number is a device's, and the last one is its channel.
    is_device = labelled and last and re.fullmatch(r"[ ._-]+\d{1,2}", stem[labelled.end() :])
    if (match := last if is_device else labelled or last) is None:
        return None
    recording = stem[: match.start()].rstrip(SEPARATORS) + stem[match.end() :]
    return _ChannelName(recording.lstrip(SEPARATORS), int(match[1]), match is labelled)


def get_recording_name(path: Path) -> str:
    """`talk` for talk.CH1.wav, `take2` for mic1_take2.wav, and the directory's name for ch1.wav."""
    name = _parse_channel_name(path.stem)
    return (name.recording or path.resolve().parent.name) if name else path.stem


def _check_unlabelled_group(paths: Sequence[Path]) -> None:
    """Without a channel label, files of different lengths are more likely separate recordings than channels."""
    durations = [inspect_audio(path).seconds for path in paths]
    complete_count = sum(max(durations) - seconds <= MAX_TRIMMED_SECONDS for seconds in durations)
    if 2 * complete_count <= len(paths):
        raise UserError(
            f"{paths[0]} to {paths[-1].name}: are numbered like the channels of one recording, but last from "
            f"{min(durations):.1f} to {max(durations):.1f} s. Pass separate recordings one at a time, or name "
            "channels like talk.CH1.wav."
        )


def _check_device_numbers(paths: Sequence[Path]) -> None:
    """Reject mic1_01, mic1_02, mic2_01, ...: either number could be the channel."""
    first_paths: dict[tuple[Path, str], Path] = {}
    for path in paths:
        other_path = first_paths.setdefault((path.parent, LABELLED_NUMBER.sub("/", path.stem)), path)
        if other_path != path:
            raise UserError(
                f"{other_path} and {path.name}: either number in these names could be the channel. Pass one "
                "recording's files at a time, named like talk.CH1.wav."
            )


def group_channels(paths: Sequence[Path]) -> list[list[Path]]:
    """Group files by recording. Mono files whose names differ only in a channel number form one, in channel order."""
    groups: dict[object, dict[int, Path]] = defaultdict(dict)
    unlabelled_paths = []
    for path in paths:
        name = _parse_channel_name(path.stem) if inspect_audio(path).channels == 1 else None
        group = groups[(path.parent, name.recording) if name else path]
        channel = name.channel if name else 0
        if group.setdefault(channel, path) != path:
            raise UserError(f"{path}: is channel {channel}, as {group[channel].name} is too. Leave one out.")
        if name and not name.is_labelled:
            unlabelled_paths.append(path)
    _check_device_numbers(unlabelled_paths)
    recordings = []
    for group in groups.values():
        first_channel = min(group)
        expected_channels = range(first_channel, min(max(group), first_channel + MAX_LISTED_GAP))
        if missing_channels := [channel for channel in expected_channels if channel not in group]:
            raise UserError(
                f"{group[first_channel]}: its recording has no file for channel "
                f"{format_truncated_list(missing_channels)}. Add it."
            )
        recordings.append([group[channel] for channel in sorted(group)])
        if group[first_channel] in unlabelled_paths:
            _check_unlabelled_group(recordings[-1])
    return recordings


def select_complete_channels(paths: Sequence[Path], infos: Sequence[AudioInfo]) -> list[bool]:
    """Whether each channel's file is long enough to keep. The others are logged."""
    max_seconds = max(info.seconds for info in infos)
    shortfalls = [max_seconds - info.seconds for info in infos]
    for path, shortfall in zip(paths, shortfalls, strict=True):
        if shortfall > MAX_TRIMMED_SECONDS:
            log.warning("%s: left out, as it ends %.1f s before the other channels", path, shortfall)
    return [shortfall <= MAX_TRIMMED_SECONDS for shortfall in shortfalls]


def inspect_channel_files(paths: Sequence[Path]) -> tuple[AudioInfo, list[bool]]:
    """The files' format as one recording, and whether each file is long enough to be part of it."""
    infos = [inspect_audio(path) for path in paths]
    rate = infos[0].rate
    for path, info in zip(paths, infos, strict=True):
        if len(paths) > 1 and (info.channels, info.rate) != (1, rate):
            cause = f"has {info.channels} channels" if info.channels > 1 else f"is at {info.rate} Hz"
            raise UserError(f"{path}: {cause}. A file per channel must be mono, and at the first's {rate} Hz.")
    is_complete = select_complete_channels(paths, infos)
    sample_count = min(info.samples for info, is_kept in zip(infos, is_complete, strict=True) if is_kept)
    return AudioInfo(sum(info.channels for info in infos), sample_count, rate), is_complete


def read_channel_files(paths: Sequence[Path | None], start: float, seconds: float) -> Tensor:
    """(channel, sample): the files' channels concatenated in order. None stands for one silent channel."""
    waveforms = [None if path is None else read_audio(path, start, seconds) for path in paths]
    if len(waveforms) == 1 and waveforms[0] is not None:
        return waveforms[0]
    sample_count = min(waveform.shape[1] for waveform in waveforms if waveform is not None)
    silence = torch.zeros(1, sample_count)
    return torch.cat([silence if waveform is None else waveform[:, :sample_count] for waveform in waveforms])
