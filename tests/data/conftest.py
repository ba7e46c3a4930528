import json
import shutil

import numpy as np
import pytest
import torch

from tests.helpers import SQUARE, load_speech, simulate_anechoic, write_wav


@pytest.fixture(scope="module")
def audio_directory(tmp_path_factory):
    """Two mono files, a 4 s array recording with reversed channels, and files with one fault each."""
    directory = tmp_path_factory.mktemp("données et voix")
    write_wav(directory / "one é.wav", 0.1 * load_speech(0, 2))
    write_wav(directory / "two.wav", 0.1 * load_speech(1, 2))
    write_wav(directory / "dual.wav", 0.1 * np.stack([load_speech(1, 2)] * 2))
    mixture = simulate_anechoic([30, 200], SQUARE, seconds=4)[0]
    write_wav(directory / "room.wav", torch.cat([mixture.flip(0), torch.zeros(1, 64000)]))
    (directory / "room.array.json").write_text(json.dumps({"positions": SQUARE.tolist(), "channels": [3, 2, 1, 0]}))
    (directory / "page.wav").write_text("<html>")
    shutil.copy(directory / "room.wav", directory / "unknown.wav")
    return directory
