"""Raw PCM input for `jointnet stream`, from a pipe or a file."""

import sys
from collections.abc import Iterator
from contextlib import nullcontext
from pathlib import Path

import numpy as np

from jointnet.utils.errors import UserError

ENCODINGS = {"s16le": ("<i2", 2**15), "s32le": ("<i4", 2**31), "f32le": ("<f4", 1)}
"""The NumPy dtype and the full-scale value of each `--encoding`."""
RAW_SUFFIXES = {".raw", ".pcm", ""}
MAX_READ_BYTES = 2**16
CONTAINER_SIGNATURES = b"RIFF", b"RF64", b"fLaC", b"OggS"


def is_raw(source: str) -> bool:
    return source == "-" or Path(source).suffix.lower() in RAW_SUFFIXES


def read_raw_blocks(source: str, channel_count: int, encoding: str) -> Iterator[np.ndarray]:
    """Yield (channel, sample) blocks as soon as bytes arrive. `source` is a path, or - for standard input."""
    dtype, full_scale = ENCODINGS[encoding]
    frame_size = channel_count * np.dtype(dtype).itemsize
    name = "standard input" if source == "-" else source
    if source != "-" and not Path(source).exists():
        raise UserError(f"{source}: no such file. Check the path, or give - for standard input.")
    remainder = None
    with nullcontext(sys.stdin.buffer) if source == "-" else Path(source).open("rb") as file:
        while data := file.read1(MAX_READ_BYTES):  # type: ignore[union-attr]
            if remainder is None and data.startswith(CONTAINER_SIGNATURES):
                raise UserError(f"{name}: starts with a header. Send raw samples, or name the audio file itself.")
            data = (remainder or b"") + data
            complete_size = len(data) // frame_size * frame_size
            remainder = data[complete_size:]
            samples = np.frombuffer(data[:complete_size], dtype).reshape(-1, channel_count).T
            yield samples.astype(np.float32) / full_scale
