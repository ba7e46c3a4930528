"""Separated audio per chunk and per speaker. Samples are spooled to a temporary file, which bounds memory use."""

import os
import weakref
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from tempfile import SpooledTemporaryFile

import numpy as np
import torch
from torch import Tensor

from jointnet.inference.chunking import Chunk
from jointnet.inference.vad import (
    VAD_FRAME_SAMPLES,
    compute_envelope,
    is_above_leakage,
    is_above_noise_floor,
    is_near_speech_level,
)
from jointnet.io.audio import write_blocks
from jointnet.spatial import Directions, Mixture
from jointnet.spatial.numerics import ceil_divide, make_safe_denominator

MAX_AMPLITUDE = 0.99
CROSSFADE_SAMPLES = 512
"""On each side of a chunk boundary."""
MAX_IN_MEMORY_BYTES = 2**23
BLOCK_SAMPLES = 2**20
SAMPLE_BYTES = 4


def project_to_reference(streams: Tensor, reference: Tensor) -> Tensor:
    """Scale each stream by its least-squares gain towards `reference`."""
    correlation = (streams * reference).sum(-1, keepdim=True)
    return streams * correlation / make_safe_denominator(streams.square().sum(-1, keepdim=True))


def scale_to_mixture(streams: Tensor, reference: Tensor) -> Tensor:
    """Scale `streams` (..., sample) to their level in the reference channel, or lower if they would clip."""
    streams = project_to_reference(streams, reference)
    return streams / (streams.abs().amax(-1, keepdim=True) / MAX_AMPLITUDE).clamp(min=1)


class SampleSpool:
    """Append-only storage of float32 samples, read back by offset."""

    def __init__(self) -> None:
        self._file = SpooledTemporaryFile(MAX_IN_MEMORY_BYTES)  # noqa: SIM115  (closed by the finalizer)
        weakref.finalize(self, self._file.close)

    def append(self, samples: Tensor) -> int:
        """Store `samples` and return their offset."""
        offset = self._file.seek(0, os.SEEK_END) // SAMPLE_BYTES
        self._file.write(samples.float().numpy().tobytes())
        return offset

    def read(self, offset: int, sample_count: int) -> Tensor:
        self._file.seek(SAMPLE_BYTES * offset)
        return torch.from_numpy(np.frombuffer(bytearray(self._file.read(SAMPLE_BYTES * sample_count)), np.float32))


@dataclass(frozen=True, eq=False)
class ChunkStream:
    """One talker's separated stream in one chunk."""

    spool: SampleSpool
    offsets: tuple[int, ...]
    """In `spool`: of the mono samples, followed by those of the left and right channel for binaural output."""
    sample_range: range
    """In the recording, including the crossfades."""
    start_frame: int
    energy: list[float]
    azimuth: list[float]
    """Per VAD frame, like `energy` and `is_speech`; in radians."""
    is_speech: list[bool]
    is_tracked: bool
    """Whether the localizer gives time-varying DOAs."""


def _detect_speech(energy: Tensor, reference: Tensor, keeps_all_talkers: bool) -> Tensor:
    is_loud = is_near_speech_level(energy)
    is_speech = is_loud & is_above_leakage(energy) & is_above_noise_floor(compute_envelope(reference))
    return torch.where(is_speech.any(1, keepdim=True), is_speech, is_loud) if keeps_all_talkers else is_speech


def _get_frame_azimuths(directions: Directions, hop: int, frame_count: int) -> Tensor:
    azimuth = directions.azimuth[0].cpu()
    if directions.block_frames is None:
        return azimuth.expand(-1, frame_count)
    return azimuth[:, torch.arange(frame_count) * VAD_FRAME_SAMPLES // (hop * directions.block_frames)]


def _crop_and_fade(waveform: Tensor, chunk: Chunk) -> tuple[Tensor, range]:
    """Crop (..., sample) to the chunk's output range plus crossfades, and return it with its range in the recording."""
    padded_range, output_range = chunk
    start = max(padded_range.start, output_range.start - CROSSFADE_SAMPLES)
    end = min(padded_range.stop, output_range.stop + CROSSFADE_SAMPLES)
    cropped = waveform[..., start - padded_range.start : end - padded_range.start].clone()
    ramp = (torch.arange(2 * CROSSFADE_SAMPLES) + 0.5) / (2 * CROSSFADE_SAMPLES)
    if start < output_range.start:
        cropped[..., : len(ramp)] *= ramp
    if end > output_range.stop:
        cropped[..., -len(ramp) :] *= 1 - ramp
    return cropped, range(start, end)


def make_chunk_streams(
    spool: SampleSpool,
    chunk: Chunk,
    mixture: Mixture,
    streams: Tensor,
    binaural_streams: Tensor | None,
    directions: Directions | None,
    keeps_all_talkers: bool,
) -> list[ChunkStream]:
    """Run the VAD on `streams` (talker, sample), and spool those with speech in the chunk's output range.

    `binaural_streams` (talker, 2, sample) are not rescaled. With `keeps_all_talkers`, a stream in which the VAD finds
    no speech is kept, with its loudest frames as speech.
    """
    reference = mixture.reference.waveform[0]
    streams = project_to_reference(streams, reference).cpu()
    energy = compute_envelope(streams)
    is_speech = _detect_speech(energy, reference.cpu(), keeps_all_talkers)
    if directions is None:
        azimuth = torch.zeros_like(energy)
    else:
        azimuth = _get_frame_azimuths(directions, mixture.stft.hop, energy.shape[1])
    channels = streams[:, None]
    if binaural_streams is not None:
        channels = torch.cat([channels, binaural_streams.cpu()], 1)
    is_tracked = directions is not None and directions.block_frames is not None
    return list(filter(None, spool_chunk_streams(spool, chunk, channels, is_speech, azimuth, is_tracked)))


def spool_chunk_streams(
    spool: SampleSpool, chunk: Chunk, channels: Tensor, is_speech: Tensor, azimuth: Tensor, is_tracked: bool
) -> list[ChunkStream | None]:
    """Spool `channels` (talker, channel, sample), with None for a talker without speech in the chunk's output range.

    `is_speech` and `azimuth` are (talker, frame).
    """
    energy = compute_envelope(channels[:, 0])
    channels, sample_range = _crop_and_fade(channels, chunk)
    padded_range, output_range = chunk
    frames = slice(
        (output_range.start - padded_range.start) // VAD_FRAME_SAMPLES,
        ceil_divide(output_range.stop - padded_range.start, VAD_FRAME_SAMPLES),
    )
    return [
        ChunkStream(
            spool,
            tuple(map(spool.append, channels[talker])),
            sample_range,
            output_range.start // VAD_FRAME_SAMPLES,
            energy[talker, frames].tolist(),
            azimuth[talker, frames].tolist(),
            is_speech[talker, frames].tolist(),
            is_tracked,
        )
        if is_speech[talker, frames].any()
        else None
        for talker in range(len(channels))
    ]


@dataclass(frozen=True, eq=False)
class SpeakerStream:
    """The overlap-add of chunk streams, on the timeline of a recording of `sample_count` samples."""

    chunk_streams: list[ChunkStream]
    sample_count: int

    def read(self, start: int, end: int) -> Tensor:
        return self._read_channel(0, start, end)

    def _read_channel(self, channel: int, start: int, end: int) -> Tensor:
        waveform = torch.zeros(min(end, self.sample_count) - start)
        for stream in self.chunk_streams:
            overlap = range(max(start, stream.sample_range.start), min(end, stream.sample_range.stop))
            if overlap:
                offset = stream.offsets[channel] + overlap.start - stream.sample_range.start
                waveform[overlap.start - start : overlap.stop - start] += stream.spool.read(offset, len(overlap))
        return waveform

    def gather_frames(self, get_values: Callable[[ChunkStream], list[float] | list[bool]]) -> Tensor:
        """Return a per-frame field of the chunk streams over the whole recording, with 0 outside them.

        Where streams overlap, the one with speech counts.
        """
        values = torch.zeros(ceil_divide(self.sample_count, VAD_FRAME_SAMPLES))
        for stream in self.chunk_streams:
            frames = values[stream.start_frame : stream.start_frame + len(stream.is_speech)]
            frames.copy_(
                torch.where(torch.tensor(stream.is_speech) | (frames == 0), torch.tensor(get_values(stream)), frames)
            )
        return values

    def read_blocks(self) -> Iterator[Tensor]:
        """Yield the whole waveform in blocks, attenuated if it would clip."""
        starts = range(0, self.sample_count, BLOCK_SAMPLES)
        peak = max((float(self.read(start, start + BLOCK_SAMPLES).abs().max()) for start in starts), default=0)
        return (self.read(start, start + BLOCK_SAMPLES) / max(1, peak / MAX_AMPLITUDE) for start in starts)

    def waveform(self) -> Tensor:
        return torch.cat([self.read(0, 0), *self.read_blocks()], -1)

    def save(self, path: Path) -> None:
        write_blocks(path, self.read_blocks(), len(torch.atleast_2d(self.read(0, 0))))


class BinauralStream(SpeakerStream):
    """The binaural output (2, sample) of a speaker. If either channel would clip, both are attenuated."""

    def read(self, start: int, end: int) -> Tensor:
        return torch.stack([self._read_channel(channel, start, end) for channel in (1, 2)])


class Waveforms(Mapping[str, Tensor]):
    """Speaker waveforms by file name, each assembled in memory only on access."""

    def __init__(self, streams: dict[str, SpeakerStream]) -> None:
        self.streams = streams

    def __getitem__(self, filename: str) -> Tensor:
        return self.streams[filename].waveform()

    def __iter__(self) -> Iterator[str]:
        return iter(self.streams)

    def __len__(self) -> int:
        return len(self.streams)
