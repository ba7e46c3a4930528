"""Simulated scenes from mono speech."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path

import numpy as np
import torch
from cachetools import LRUCache
from numpy.random import Generator
from torch import Tensor

from jointnet.data.batch import Batch, Labels, stack_padded
from jointnet.data.clips import Clip
from jointnet.data.noise_files import NoiseFiles
from jointnet.data.settings import Curriculum
from jointnet.data.turns import Turn, TurnSampler
from jointnet.io.audio import SAMPLE_RATE, resample_waveform
from jointnet.simulate import Acoustics, SceneSettings, render_scenes, sample_acoustics
from jointnet.simulate.measured import MeasuredRoom, read_rooms
from jointnet.simulate.moving_sources import PATH_STEP_SAMPLES
from jointnet.spatial import Geometry
from jointnet.spatial.numerics import make_safe_denominator
from jointnet.utils.errors import UserError

MAX_CACHED_SAMPLES = 2**29
TAIL_SECONDS = 0.1

Setup = MeasuredRoom | Geometry | None
"""A measured room, a fixed array in a simulated room, or a random array in a simulated room."""


@dataclass(frozen=True)
class Scene:
    name: str
    turns: list[Turn]
    seconds: float
    mic_count: int
    acoustics_factory: Callable[[int], Acoustics]
    """Takes the microphone count. Acoustics cost far more to draw than turns, so they wait until they are needed."""

    @cached_property
    def acoustics(self) -> Acoustics:
        return self.acoustics_factory(self.mic_count)

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.turns), self.mic_count

    @property
    def sample_count(self) -> int:
        return round(self.seconds * SAMPLE_RATE)

    @property
    def azimuth(self) -> np.ndarray:
        """(talker,): each talker's azimuth in the middle of the turn."""
        middle_steps = [round((turn.onset + turn.seconds / 2) * SAMPLE_RATE / PATH_STEP_SAMPLES) for turn in self.turns]
        return self.acoustics.compute_trajectories(self.sample_count)[range(len(self.turns)), middle_steps]


@dataclass(frozen=True, eq=False)
class DrySceneBatch:
    """Dry speech (batch, talker, sample), dry noise (batch, sample) and the acoustics that `to` renders them with."""

    names: list[str]
    acoustics: list[Acoustics]
    speech: Tensor
    lengths: Tensor
    noise: Tensor | None
    labels: Labels

    def to(self, device: torch.device) -> Batch:
        speech = self.speech.to(device, non_blocking=True)
        noise = None if self.noise is None else self.noise.to(device, non_blocking=True)
        mixture, targets, array = render_scenes(self.acoustics, speech, self.lengths, noise)
        return Batch(self.names, mixture, self.lengths, array, replace(self.labels.to(device), targets=targets))

    def pin_memory(self) -> "DrySceneBatch":
        noise = None if self.noise is None else self.noise.pin_memory()
        return replace(self, speech=self.speech.pin_memory(), noise=noise, labels=self.labels.pin_memory())


def _draw_acoustics(rng: Generator, settings: SceneSettings, setup: Setup) -> Acoustics:
    return (
        setup.sample_scene(rng, settings) if isinstance(setup, MeasuredRoom) else sample_acoustics(rng, settings, setup)
    )


def _draw_acoustics_of_shape(
    seed_key: list[int], settings: SceneSettings, setup: Setup, talker_count: int, mic_count: int
) -> Acoustics:
    settings = settings.model_copy(update={"talkers": [talker_count], "mics": (mic_count, mic_count)})
    return _draw_acoustics(np.random.default_rng(seed_key), settings, setup)


def _get_drawn_acoustics(acoustics: Acoustics, mic_count: int) -> Acoustics:
    return acoustics


def _make_labels(scenes: Sequence[Scene], sample_count: int) -> Labels:
    """All labels but the targets, which rendering adds."""
    texts = [[turn.text or "" for turn in scene.turns] for scene in scenes]
    has_label = torch.ones(len(scenes), dtype=torch.bool)
    trajectories = None
    if any(scene.acoustics.walking_speeds.any() for scene in scenes):
        trajectories = stack_padded(
            [torch.from_numpy(scene.acoustics.compute_trajectories(sample_count)) for scene in scenes]
        )
    return Labels(
        counts=torch.tensor([len(scene.turns) for scene in scenes]),
        azimuth=stack_padded([torch.from_numpy(scene.azimuth) for scene in scenes]),
        elevation=stack_padded([torch.from_numpy(scene.acoustics.elevation) for scene in scenes]),
        has_azimuth=has_label,
        targets=None,
        has_targets=has_label,
        texts=[scene_texts if all(scene_texts) else None for scene_texts in texts],
        trajectories=trajectories,
    )


class Scenes:
    """Draws and loads the scenes of one split."""

    def __init__(
        self,
        clips: Sequence[Clip],
        settings: SceneSettings,
        seed: int,
        split: str,
        noise: NoiseFiles | str | None = None,
        curriculum: Curriculum | None = None,
    ) -> None:
        self.clips = clips
        self.settings = settings
        self.split = split
        self.curriculum = curriculum
        self.seed_key = [seed, *split.encode()]
        self._noise_files = NoiseFiles(Path(noise)) if isinstance(noise, str) else noise
        self._geometry = None if settings.array is None else Geometry.of(settings.array)
        self._rooms = [
            room for path in settings.responses or () for room in read_rooms(Path(path).resolve(), settings.array)
        ]
        self._speech_cache: LRUCache[tuple[Clip, float], Tensor] = LRUCache(MAX_CACHED_SAMPLES, len)
        self._turn_sampler = TurnSampler(clips)
        max_talker_count = max(settings.talkers)
        if (speaker_count := len(self._turn_sampler.clips_by_speaker)) < max_talker_count:
            raise UserError(
                f"data.{split}: scenes of {max_talker_count} talkers need as many speakers, and there are "
                f"{speaker_count}. Add speakers, or lower data.scenes.talkers."
            )
        setups: Sequence[Setup] = [*self._rooms] or [self._geometry]
        for setup in setups:  # Reject talkers that do not fit in the room now, and not in a worker.
            _draw_acoustics_of_shape([0], settings, setup, max_talker_count, settings.mics[1])

    def get_settings(self, scene_index: int) -> SceneSettings:
        """The ranges that the curriculum has reached at that scene."""
        return self.settings if self.curriculum is None else self.curriculum.interpolate(self.settings, scene_index)

    def _draw_setup(self, rng: Generator) -> Setup:
        return self._rooms[rng.integers(len(self._rooms))] if self._rooms else self._geometry

    def _draw_turns(self, rng: Generator, settings: SceneSettings, talker_count: int) -> tuple[list[Turn], float]:
        """The turns and the scene's duration. A scene of noise alone lasts as long as one with one talker."""
        turns = self._turn_sampler.draw(rng, max(1, talker_count), settings)
        return turns[:talker_count], max(turn.onset + turn.seconds for turn in turns) + TAIL_SECONDS

    def draw_deferred(self, rng: Generator, settings: SceneSettings, name: str, acoustics_key: list[int]) -> Scene:
        """A scene whose acoustics are drawn on first use, from the seed `acoustics_key`."""
        setup = self._draw_setup(rng)
        geometry = setup.geometry if isinstance(setup, MeasuredRoom) else setup
        talker_count = settings.talkers[rng.integers(len(settings.talkers))]
        mic_count = len(geometry.positions) if geometry else int(rng.integers(*settings.mics, endpoint=True))
        factory = partial(_draw_acoustics_of_shape, acoustics_key, settings, setup, talker_count)
        return Scene(name, *self._draw_turns(rng, settings, talker_count), mic_count, factory)

    def sample_scene(self, index: int) -> Scene:
        """The scene that follows from the seed, the split's name and `index`."""
        rng = np.random.default_rng([*self.seed_key, index])
        settings = self.get_settings(index)
        name = f"{self.split}{index:06d}"
        if self.split == "train":
            return self.draw_deferred(rng, settings, name, [*self.seed_key, index, 1])
        # Published scores depend on this order of draws.
        acoustics = _draw_acoustics(rng, settings, self._draw_setup(rng))
        turns, seconds = self._draw_turns(rng, settings, len(acoustics.talker_positions))
        return Scene(name, turns, seconds, len(acoustics.positions), partial(_get_drawn_acoustics, acoustics))

    def _read_speech(self, clip: Clip, speed: float) -> Tensor:
        """(sample,) at unit power. It is cached in half precision, of which a gigabyte holds nine hours."""
        if (speech := self._speech_cache.get((clip, speed))) is None:
            if speed == 1:
                speech = clip.read()[0]
            else:
                speech = resample_waveform(self._read_speech(clip, 1).float(), round(speed * 100) * SAMPLE_RATE // 100)
            speech = (speech / make_safe_denominator(speech.square().mean()).sqrt()).half()
            self._speech_cache[clip, speed] = speech
        return speech

    def _read_noise(self, scenes: Sequence[Scene], sample_count: int) -> Tensor | None:
        if self._noise_files is None:
            return None
        read_excerpt = self._noise_files.read_excerpt
        excerpts = [read_excerpt(scene.acoustics.seed, scene.seconds, scene.sample_count) for scene in scenes]
        return stack_padded(excerpts, sample_count)

    def verify(self, example: Scene) -> None:
        for turn in example.turns:
            for clip in turn.clips:
                self._read_speech(clip, 1)
        self._read_noise([example], example.sample_count)

    def load(self, examples: Sequence[Scene], sample_count: int | None = None) -> DrySceneBatch:
        """The longest scene's noise and reverberation last until `sample_count`, since a model crops to the longest."""
        longest = max(examples, key=lambda scene: scene.seconds)
        if sample_count is not None:
            extended = replace(longest, seconds=sample_count / SAMPLE_RATE)
            examples = [extended if scene is longest else scene for scene in examples]
        lengths = [scene.sample_count for scene in examples]
        sample_count = max(lengths)
        speech = torch.zeros(len(examples), max(1, *(len(scene.turns) for scene in examples)), sample_count)
        for scene_speech, scene in zip(speech, examples, strict=True):
            for talker_speech, turn in zip(scene_speech, scene.turns, strict=False):
                for clip, offset in zip(turn.clips, turn.offsets, strict=True):
                    utterance = self._read_speech(clip, turn.speed)
                    start = round((turn.onset + offset) * SAMPLE_RATE)
                    talker_speech[start : start + len(utterance)] = utterance[: sample_count - start]
        return DrySceneBatch(
            names=[scene.name for scene in examples],
            acoustics=[scene.acoustics for scene in examples],
            speech=speech,
            lengths=torch.tensor(lengths),
            noise=self._read_noise(examples, sample_count),
            labels=_make_labels(examples, sample_count),
        )
