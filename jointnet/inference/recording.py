"""A recording and its array geometry, validated against each other and read by sample range."""

import hashlib
import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from jointnet.inference.channel_faults import detect_faulty_channels, log_channel_faults, make_channel_mask
from jointnet.inference.chunking import MAX_BLIND_UNCHUNKED_SAMPLES, MAX_UNCHUNKED_SAMPLES, Chunk, split_recording
from jointnet.io.audio import SAMPLE_RATE, preprocess_waveform
from jointnet.io.channel_files import get_recording_name, inspect_channel_files, read_channel_files
from jointnet.spatial import Geometry
from jointnet.spatial.geometry import MAX_MICROPHONES, SIDECAR_SUFFIX
from jointnet.spatial.numerics import ceil_divide
from jointnet.utils.errors import UserError

log = logging.getLogger(__name__)

MAX_HOURS = 24


class RecordingInfo(NamedTuple):
    """What a transcript keeps of its recording."""

    name: str
    sample_count: int
    inputs: Sequence[str | Path]
    """The identity for the overwrite policy: the audio files, or a digest of samples in memory."""


@dataclass(frozen=True, eq=False)
class Recording:
    name: str
    source: str
    """The label in messages."""
    geometry: Geometry | None
    """None only if `is_blind`."""
    channels: list[int]
    """The audio channel of each microphone."""
    sample_count: int
    reader: Callable[[float, float], Tensor]
    """Returns all channels (channel, sample), given a start and a duration in seconds."""
    needs_array: bool = True
    inputs: Sequence[str | Path] = ()
    is_blind: bool = False
    """Whether the model separates from the signals alone, with any number of microphones."""

    def get_geometry(self) -> Geometry:
        if self.geometry is None:
            raise UserError(f"{self.source}: directions need the array's geometry. Pass --array.")
        return self.geometry

    @property
    def _max_unchunked_samples(self) -> int:
        return MAX_BLIND_UNCHUNKED_SAMPLES if self.is_blind else MAX_UNCHUNKED_SAMPLES

    @property
    def info(self) -> RecordingInfo:
        return RecordingInfo(self.name, self.sample_count, self.inputs or [self.source])

    @property
    def is_chunked(self) -> bool:
        return self.sample_count > self._max_unchunked_samples

    def read(self, sample_range: range) -> Tensor:
        """Return (mic, sample), zero-padded past the end."""
        waveform = self.reader(sample_range.start / SAMPLE_RATE, len(sample_range) / SAMPLE_RATE)[self.channels]
        return F.pad(waveform, (0, len(sample_range) - waveform.shape[1]))

    def within(self, sectors: Any) -> "Recording":
        return self if sectors is None else replace(self, geometry=self.get_geometry().within(sectors))

    @cached_property
    def chunks(self) -> dict[Chunk, Tensor]:
        """The channel mask (mic,) of each chunk that is not digital silence. Computing it decodes every sample."""
        masks = {}
        logged_mics = set[int]()
        for chunk in split_recording(self.sample_count, self._max_unchunked_samples):
            faults = detect_faulty_channels(self.read(chunk.padded_range))
            if len(faults) == len(self.channels):
                continue
            start = chunk.padded_range.start
            label = f"{self.source}, from {start / SAMPLE_RATE:.0f} s" if start else self.source
            log_channel_faults({mic: faults[mic] for mic in faults if mic not in logged_mics}, self.channels, label)
            logged_mics.update(faults)
            masks[chunk] = make_channel_mask(faults, len(self.channels))
        usable_masks = {
            chunk: mask
            for chunk, mask in masks.items()
            if mask.sum() >= get_min_mic_count(self.needs_array and not self.is_blind)
        }
        if masks and not usable_masks:
            raise UserError(
                f"{self.source}: only one microphone works, and DOA estimation needs two. Check the channels."
            )
        return {chunk: usable_masks.get(chunk, next(iter(usable_masks.values()))) for chunk in masks}


def get_min_mic_count(needs_array: bool) -> int:
    return 2 if needs_array else 1


def resolve_array(array: Any, channel_count: int, needs_array: bool, source: str) -> tuple[Geometry, list[int]]:
    """Return the geometry, and each microphone's channel in audio with `channel_count` channels."""
    if array is None and needs_array:
        raise UserError("array: required for samples in memory. Pass a preset's name, a JSON file or positions.")
    geometry = Geometry(positions=[[0, 0, 0]], channels=[0]) if array is None else Geometry.of(array)
    channels = geometry.resolve_channels(channel_count, source)
    if len(channels) < get_min_mic_count(needs_array):
        raise UserError(f"{source}: has one microphone, and DOA estimation needs two. Use a multichannel recording.")
    return geometry, channels


def _resolve_optional_array(array: Any, channel_count: int, source: str) -> tuple[Geometry | None, list[int]]:
    """As `resolve_array`, but all channels and no geometry if there is none or if it does not fit the audio."""
    if channel_count > MAX_MICROPHONES and array is None:
        raise UserError(f"{source}: has {channel_count} channels, and the limit is {MAX_MICROPHONES}. Select some.")
    if array is not None:
        geometry = Geometry.of(array)
        try:
            return geometry, geometry.resolve_channels(channel_count, source)
        except UserError as error:
            if channel_count > MAX_MICROPHONES:
                raise
            log.warning("%s Continuing without the geometry, and so without azimuths", error)
    return None, list(range(channel_count))


def _resolve_channels(
    array: Any, channel_count: int, needs_array: bool, is_blind: bool, source: str
) -> tuple[Geometry | None, list[int]]:
    if is_blind:
        return _resolve_optional_array(array, channel_count, source)
    return resolve_array(array, channel_count, needs_array, source)


def _get_recording_path(paths: Sequence[Path]) -> Path:
    """Return the only path, or for one file per channel the first without its channel number."""
    return paths[0] if len(paths) == 1 else paths[0].with_name(get_recording_name(paths[0]) + paths[0].suffix)


def has_sidecar(paths: Sequence[Path]) -> bool:
    """Return whether the recording in `paths` has a STEM.array.json."""
    return _get_recording_path(paths).with_suffix(SIDECAR_SUFFIX).exists()


def _open_files(paths: list[Path], array: Any, needs_array: bool, is_blind: bool) -> Recording:
    info, is_complete = inspect_channel_files(paths)
    path = _get_recording_path(paths)
    source = str(path) if len(paths) == 1 else f"{paths[0]} to {paths[-1].name}"
    if array is None and needs_array and (not is_blind or has_sidecar(paths)):
        array = Geometry.from_sidecar(path)
    geometry, channels = _resolve_channels(array, info.channels, needs_array, is_blind, source)
    sample_count = ceil_divide(info.samples * SAMPLE_RATE, info.rate)
    complete_paths = [path if is_complete[index] else None for index, path in enumerate(paths)]
    reader = partial(read_channel_files, complete_paths)
    inputs = [path.absolute() for path in paths]
    return Recording(path.stem, source, geometry, channels, sample_count, reader, needs_array, inputs, is_blind)


def _open_samples(audio: Any, array: Any, sample_rate: int, needs_array: bool, is_blind: bool) -> Recording:
    samples = torch.atleast_2d(torch.as_tensor(audio)).cpu()
    if samples.ndim > 2 or len(samples) > samples.shape[1] > 0:
        raise UserError(f"audio: its shape is {tuple(samples.shape)}. Pass it as (channel, sample).")
    geometry, channels = _resolve_channels(array, len(samples), needs_array, is_blind, "audio")
    waveform = preprocess_waveform(samples, sample_rate, "audio")

    def read_samples(start: float, duration: float) -> Tensor:
        return waveform[:, round(start * SAMPLE_RATE) : round((start + duration) * SAMPLE_RATE)]

    digest = hashlib.sha256(waveform.detach()[:, ::100].numpy().tobytes()).hexdigest()
    return Recording(
        "audio", "audio", geometry, channels, waveform.shape[1], read_samples, needs_array, [digest], is_blind
    )


def open_recording(
    audio: Any, array: Any, sample_rate: int = SAMPLE_RATE, needs_array: bool = True, is_blind: bool = False
) -> Recording:
    """Open a file, a list of one file per channel, or samples (channel, sample) at `sample_rate`."""
    items = audio if isinstance(audio, list | tuple) and len(audio) else [audio]
    if isinstance(audio, Recording):
        recording = audio if audio.is_blind == is_blind else replace(audio, is_blind=is_blind)
    elif all(isinstance(item, str | Path) for item in items):
        recording = _open_files(list(map(Path, items)), array, needs_array, is_blind)
    else:
        recording = _open_samples(audio, array, sample_rate, needs_array, is_blind)
    if (hours := recording.sample_count / SAMPLE_RATE / 3600) > MAX_HOURS:
        raise UserError(f"{recording.source}: lasts {hours:.3g} h, and the limit is {MAX_HOURS} h. Split the file.")
    return recording
