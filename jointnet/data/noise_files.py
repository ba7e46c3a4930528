"""The recordings under `data.noise`, which feed a scene's point noise source."""

import logging
from pathlib import Path

import numpy as np
from torch import Tensor

from jointnet.io.audio import AUDIO_SUFFIXES, read_audio
from jointnet.io.audio_decoder import DamagedAudioError, probe_audio
from jointnet.io.directories import list_files
from jointnet.utils.errors import UserError, format_truncated_list

log = logging.getLogger(__name__)

MIN_NOISE_SECONDS = 0.01


class NoiseFiles:
    """The audio files under a directory. Unreadable ones are logged and left out."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self.durations: list[tuple[Path, float]] = []
        damaged_paths = []
        for path in list_files(directory):
            try:
                if path.suffix.lower() in AUDIO_SUFFIXES and probe_audio(path).info.seconds > MIN_NOISE_SECONDS:
                    self.durations.append((path, probe_audio(path).info.seconds))
            except DamagedAudioError:
                damaged_paths.append(path)
        if damaged_paths:
            names = format_truncated_list(damaged_paths)
            log.warning("data.noise: leaving out %d file(s) not readable as audio: %s", len(damaged_paths), names)
        if not self.durations:
            raise UserError(
                f"data.noise: there are no audio files under {directory}. Give a directory of noise recordings."
            )

    def read_excerpt(self, seed: int, seconds: float, sample_count: int) -> Tensor:
        """(sample,): a random span of `seconds` from a random file's first channel, repeated to `sample_count`."""
        rng = np.random.default_rng(seed)
        path, file_seconds = self.durations[rng.integers(len(self.durations))]
        noise = read_audio(path, rng.uniform(0, max(0, file_seconds - seconds)), seconds)[0]
        return noise.repeat(sample_count // len(noise) + 1)[:sample_count]
