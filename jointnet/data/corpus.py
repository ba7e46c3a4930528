"""A config's data: its splits, loaded and checked, as batches."""

import logging
from collections.abc import Sequence
from functools import cached_property
from itertools import combinations
from pathlib import Path

from jointnet.data.batching import FixedBatches, TrainingBatches
from jointnet.data.clips import OVERHANG_REASON, Clip, ClipSet, load_clip_set
from jointnet.data.fingerprint import describe_clip, hash_records
from jointnet.data.noise_files import NoiseFiles
from jointnet.data.recordings import Recordings
from jointnet.data.scenes import Scenes
from jointnet.data.settings import MAX_EXAMPLE_SECONDS, DataSettings
from jointnet.data.source import Example, Source, partition_by_damage
from jointnet.data.splits import hold_out_validation, remove_repeated_utterances, split_by_kind, warn_about_overlap
from jointnet.utils.errors import UserError, format_truncated_list

log = logging.getLogger(__name__)

SPLITS = "train", "valid", "test"
HELD_OUT_SEED = 0
"""Validation and test scenes do not depend on the run's seed, so that all runs are scored on the same ones."""


class Corpus:
    def __init__(self, settings: DataSettings) -> None:
        self.settings = settings
        self._clip_sets_by_path: dict[str, ClipSet] = {}
        self._clip_sets_by_split: dict[str, ClipSet] = {}

    def _load_path(self, path: str) -> ClipSet:
        if path not in self._clip_sets_by_path:
            self._clip_sets_by_path[path] = load_clip_set(Path(path), self.settings.array)
        return self._clip_sets_by_path[path]

    def _load_listed(self, split: str) -> ClipSet:
        """Everything that `data.SPLIT` lists."""
        if (paths := getattr(self.settings, split)) is None:
            raise UserError(f"data.{split}: missing. Name a table or a prepared directory, or start from 'quickstart'.")
        clip_sets = [self._load_path(path) for path in paths]
        skipped = {
            name if len(paths) == 1 else f"data.{split}[{index}]: {name}": reason
            for index, clip_set in enumerate(clip_sets)
            for name, reason in clip_set.skipped.items()
        }
        return ClipSet([clip for clip_set in clip_sets for clip in clip_set.clips], skipped)

    @cached_property
    def _default_split(self) -> tuple[list[Clip], ClipSet]:
        """It depends on `data.train` and on the held-out scenes' talker count, and on no setting of training."""
        talker_count = max(1, *self.settings.get_held_out_scene_settings().talkers)
        return hold_out_validation(self._load_listed("train").clips, talker_count)

    def _load_training_set(self) -> ClipSet:
        clips = self._default_split[0] if self.settings.valid is None else self._load_listed("train").clips
        max_seconds = self.settings.max_seconds
        skipped = [clip.name for clip in clips if clip.seconds > max_seconds]
        if len(skipped) == len(clips):
            raise UserError(
                f"data.train: every utterance is longer than data.max_seconds, {max_seconds:g} s. "
                "Give 'start' and 'end' per utterance, or raise the limit."
            )
        if skipped:
            names = format_truncated_list(skipped)
            log.warning("Leaving out %d utterances over data.max_seconds: %s", len(skipped), names)
        return ClipSet([clip for clip in clips if clip.seconds <= max_seconds], {})

    def _load_held_out_set(self, split: str) -> ClipSet:
        clip_set = self._default_split[1] if getattr(self.settings, split) is None else self._load_listed(split)
        if overhanging := [name for name, reason in clip_set.skipped.items() if reason == OVERHANG_REASON]:
            raise UserError(
                f"data.{split}: the text of {format_truncated_list(overhanging)} extends beyond the cut's audio, so "
                "its words cannot be scored once. Cut where no one is speaking, as 'jointnet prepare table' does."
            )
        return remove_repeated_utterances(clip_set, split)

    def _load_split(self, split: str) -> ClipSet:
        if split == "test" and self.settings.test is None:
            split = "valid"
        if split not in self._clip_sets_by_split:
            clip_set = self._load_training_set() if split == "train" else self._load_held_out_set(split)
            self._clip_sets_by_split[split] = clip_set
        return self._clip_sets_by_split[split]

    @cached_property
    def _noise_files(self) -> NoiseFiles | None:
        return None if self.settings.noise is None else NoiseFiles(Path(self.settings.noise))

    def get_clips(self, split: str) -> list[Clip]:
        """The clips of `train`, `valid` or `test`."""
        return self._load_split(split).clips

    def compute_fingerprint(self) -> dict[str, str]:
        """A hash per input, under keys such as `data.train[0] (my.csv)` and `data.noise (noises)`.

        A hash covers the examples' spans and labels, and does not change when the project is moved.
        """
        fingerprint = {}
        for split in SPLITS:
            for index, path in enumerate(getattr(self.settings, split) or []):
                key = f"data.{split}[{index}] ({Path(path).name})"
                fingerprint[key] = hash_records(map(describe_clip, self._load_path(path).clips))
        if (noise_files := self._noise_files) is not None:
            records = [(path.name, seconds) for path, seconds in noise_files.durations]
            fingerprint[f"data.noise ({noise_files.directory.name})"] = hash_records(records)
        return fingerprint

    def make_scenes(self, split: str, seed: int, speech: Sequence[Clip] | None = None) -> Scenes:
        """Simulated scenes of `speech`, which defaults to the split's mono clips."""
        speech = split_by_kind(self.get_clips(split))[0] if speech is None else speech
        if not speech:
            raise UserError(f"data.{split}: has no mono speech to simulate from. Name a table of single talkers.")
        if split == "train":
            return Scenes(speech, self.settings.scenes, seed, split, self._noise_files, self.settings.curriculum)
        return Scenes(speech, self.settings.get_held_out_scene_settings(), HELD_OUT_SEED, split, self._noise_files)

    def make_training_batches(self, seed: int) -> TrainingBatches:
        """The training batches. Any overlap between the splits that the settings list is logged."""
        settings = self.settings
        speech, recordings = split_by_kind(self.get_clips("train"))
        listed_splits = [split for split in SPLITS if getattr(settings, split) is not None]
        for other_split, split in combinations(listed_splits, 2):
            warn_about_overlap(split, self.get_clips(split), other_split, self._load_listed(other_split).clips)
        sources: list[Scenes | Recordings] = []
        if speech:
            sources.append(self.make_scenes("train", seed, speech))
        if recordings:
            sources.append(Recordings(recordings, seed))
        return TrainingBatches(sources, settings.batch_seconds, settings.recorded_share, settings.simulated_first)

    def make_held_out_batches(self, split: str) -> FixedBatches:
        """The fixed scenes and all the recordings of `valid` or `test`. Their audio is verified now.

        Validation batches are in a fixed random order, so that the first N of them are a sample.
        """
        clip_set = self._load_split(split)
        if too_long := [clip.name for clip in clip_set.clips if clip.seconds > MAX_EXAMPLE_SECONDS]:
            raise UserError(
                f"data.{split}: {format_truncated_list(too_long)}: longer than {MAX_EXAMPLE_SECONDS} s, the limit of "
                "one example. Give 'start' and 'end' per utterance."
            )
        speech, recordings = split_by_kind(clip_set.clips)
        parts: list[tuple[Source, Sequence[Example]]] = [(Recordings(recordings, HELD_OUT_SEED), recordings)]
        if speech:
            scenes = self.make_scenes(split, HELD_OUT_SEED, speech)
            scene_count = self.settings.valid_count if split == "valid" else self.settings.test_count
            parts.append((scenes, [scenes.sample_scene(index) for index in range(scene_count)]))
        readable_parts, damaged = _remove_damaged_examples(parts, split)
        shuffle_seed = HELD_OUT_SEED if split == "valid" else None
        return FixedBatches(readable_parts, self.settings.batch_seconds, clip_set.skipped | damaged, shuffle_seed)


def _remove_damaged_examples(
    parts: Sequence[tuple[Source, Sequence[Example]]], split: str
) -> tuple[list[tuple[Source, list[Example]]], dict[str, str]]:
    """The parts with their readable examples, and the error of each other example by its name."""
    readable_parts = []
    errors: dict[str, str] = {}
    for source, examples in parts:
        readable_examples, part_errors = partition_by_damage(source, examples)
        errors |= part_errors
        readable_parts.append((source, readable_examples))
    causes = format_truncated_list(list(dict.fromkeys(errors.values())), 3)
    if not any(examples for _, examples in readable_parts):
        raise UserError(f"data.{split}: no example is readable: {causes}")
    if errors:
        log.warning("data.%s: leaving out %d example(s) with damaged audio: %s", split, len(errors), causes)
    return readable_parts, errors
