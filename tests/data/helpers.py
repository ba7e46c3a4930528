import json

import numpy as np
import torch

from tests.helpers import SQUARE, write_wav

CPU = torch.device("cpu")


def write_table(directory, text, encoding="utf-8", name="table.csv"):
    path = directory / name
    path.write_bytes(text.encode(encoding))
    return path


def write_noise(path, seconds, seed, channel_count=1):
    """One noise signal on every channel, with a little that is uncorrelated. Four channels get an array file."""
    noise = np.random.default_rng(seed).standard_normal((channel_count + 1, round(seconds * 16000)))
    if channel_count == len(SQUARE):
        path.with_suffix(".array.json").write_text(json.dumps({"positions": SQUARE.tolist()}))
    return write_wav(path, 0.1 * noise[:1] + 0.01 * noise[1:], subtype="PCM_16")


def truncate_file(path):
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])


def corrupt_file(path):
    """Overwrite bytes in the first half, and leave the header and the end intact."""
    content = bytearray(path.read_bytes())
    content[len(content) // 3 : len(content) // 3 + 100] = bytes(100)
    path.write_bytes(content)


def summarize_clips(clips):
    return [
        (clip.files[0].name, clip.start, clip.seconds, [(talker.speaker, talker.text) for talker in clip.talkers])
        for clip in clips
    ]
