"""Reading and writing audio files. Inside jointnet, audio is float32 (channel, sample) at 16 kHz."""

import logging
import math
import wave
from collections.abc import Iterable, Iterator
from functools import cache
from pathlib import Path

import numpy as np
import soxr
import torch
from torch import Tensor

from jointnet.io.audio_decoder import AudioInfo, DamagedAudioError, open_decoder, probe_audio

log = logging.getLogger(__name__)

SAMPLE_RATE = 16000
AUDIO_SUFFIXES = {
    *(".wav", ".w64", ".rf64", ".flac", ".aif", ".aiff", ".au", ".caf", ".sph", ".wv"),
    *(".ogg", ".oga", ".opus", ".mp3", ".m4a", ".aac", ".wma", ".mka"),
    *(".mp4", ".mov", ".mkv", ".webm", ".avi"),
}
"""For finding audio in a directory or in text. A file that is named explicitly may have any suffix."""


@cache
def _warn_truncated(path: Path, seconds: float) -> None:
    log.warning("%s: is truncated. Reading the %.2f s that it holds", path, seconds)


def inspect_audio(path: Path) -> AudioInfo:
    """A file's channel count, sample rate and the number of samples that it really holds."""
    probe = probe_audio(path)
    if probe.is_truncated:
        _warn_truncated(path, probe.info.seconds)
    return probe.info


def read_audio(source: Path | bytes, start: float = 0.0, seconds: float | None = None, name: str = "") -> Tensor:
    """(channel, sample) at 16 kHz: `seconds` from `start` of a file, or all of a file's content, which `name` names."""
    name = name or str(source)
    with open_decoder(source, name) as decoder:
        samples = decoder.read(round(start * decoder.rate), None if seconds is None else round(seconds * decoder.rate))
    return preprocess_waveform(torch.from_numpy(samples), decoder.rate, name)


def read_blocks(path: Path, block_size: int) -> Iterator[np.ndarray]:
    """A file's samples at their original rate and offset, as (channel, sample) blocks of `block_size` samples."""
    with open_decoder(path) as decoder:
        yield from decoder.read_blocks(block_size)


def check_finite(waveform: Tensor, source: str) -> None:
    if waveform.numel() and not all(math.isfinite(extreme) for extreme in waveform.detach().aminmax()):
        raise DamagedAudioError(f"{source}: some samples are NaN or infinite. Repair the audio, or export it again.")


def preprocess_waveform(waveform: Tensor, rate: int, source: str) -> Tensor:
    """Convert (channel, sample) to float32 at 16 kHz without a DC offset. `source` names it in errors.

    Channels are processed one at a time, so that a channel's rounding does not depend on the others in its file.
    """
    waveform = waveform.detach().float().contiguous()
    check_finite(waveform, source)
    if waveform.numel() == 0:
        return waveform
    waveform = waveform - waveform[:, :1]  # Before the mean, so that a constant channel becomes exactly zero.
    for channel in waveform:
        channel.sub_(channel.mean())
    return waveform if rate == SAMPLE_RATE else torch.stack([resample_waveform(channel, rate) for channel in waveform])


def resample_waveform(waveform: Tensor, rate: int) -> Tensor:
    """Resample (..., sample) from `rate` to 16 kHz."""
    if rate == SAMPLE_RATE:
        return waveform
    resampled = soxr.resample(waveform.reshape(-1, waveform.shape[-1]).T.numpy(), rate, SAMPLE_RATE)
    return torch.from_numpy(resampled).T.reshape(*waveform.shape[:-1], len(resampled))


def write_audio(path: Path, waveform: Tensor) -> None:
    """Write (sample,) or (channel, sample) as a 16-bit WAV file."""
    write_blocks(path, [waveform], len(torch.atleast_2d(waveform)))


def write_blocks(path: Path, blocks: Iterable[Tensor], channel_count: int) -> None:
    """Write consecutive blocks as one 16-bit WAV file. A failed write raises `OSError`."""
    with path.open("wb") as file, wave.open(file, "wb") as writer:
        writer.setparams((channel_count, 2, SAMPLE_RATE, 0, "NONE", ""))
        for block in blocks:
            quantized = (block.detach().cpu().float() * 2**15).round().clamp(-(2**15), 2**15 - 1).short()
            writer.writeframesraw(quantized.numpy().T.tobytes())
