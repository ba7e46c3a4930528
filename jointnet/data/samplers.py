"""Samplers of training batches in a few fixed shapes. A batch depends on the seed and on its index alone.

A bucket has one padded length, batch size, talker count and microphone count, so only the time axis is padded.
"""

import math
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from numpy.random import Generator

from jointnet.data.buckets import choose_bucket_lengths, compute_padded_length
from jointnet.data.recordings import Recordings
from jointnet.data.scenes import Scene, Scenes
from jointnet.data.source import Example
from jointnet.io.audio import SAMPLE_RATE
from jointnet.simulate import SceneSettings

MAX_BUCKET_COUNT = 30
MIN_BATCHES_PER_BUCKET = 4
"""A small set of recordings gets fewer buckets, so that its batches fill up and vary."""
MIN_BUCKETS_PER_GROUP = 5
PILOT_SCENE_COUNT = 2048
MAX_PILOT_SECONDS = 20 * 3600
OVERFLOW_RATIO = 1.25
"""A scene longer than any in the pilot sample is padded to a power of this."""
MAX_DRAWS_PER_SCENE = 512

Group = tuple[int, int]
"""The size of the talker axis, and the microphone count or 0 where the sampler chooses it."""


class BatchPlan(NamedTuple):
    examples: Sequence[Example]
    sample_count: int
    """The padded length."""


class _Buckets:
    """Buckets fitted to examples, with batch sizes at which a batch holds `batch_seconds` of them on average."""

    def __init__(self, lengths: dict[Group, list[int]], max_count: int, batch_seconds: float) -> None:
        self.lengths = choose_bucket_lengths(lengths, max_count)
        padded_total = sum(self.find_length(group, length) for group in lengths for length in lengths[group])
        self._padded_batch_samples = batch_seconds * SAMPLE_RATE * padded_total / sum(map(sum, lengths.values()))

    def find_length(self, group: Group, length: int) -> int:
        bucket_lengths = self.lengths.get(group, [])
        if (index := bisect_left(bucket_lengths, length)) < len(bucket_lengths):
            return bucket_lengths[index]
        overflow_length = OVERFLOW_RATIO ** math.ceil(math.log(length, OVERFLOW_RATIO))
        return compute_padded_length(overflow_length / SAMPLE_RATE)

    def get_batch_size(self, bucket_length: int) -> int:
        return max(1, round(self._padded_batch_samples / bucket_length))


class RecordingSampler:
    """Every recording equally often. Each bucket cycles through random permutations of its clips."""

    def __init__(self, recordings: Recordings, batch_seconds: float) -> None:
        self._seed = recordings.seed
        keyed_clips = [
            ((max(1, len(clip.talkers)), len(clip.channels)), compute_padded_length(clip.seconds), clip)
            for clip in recordings.clips
        ]
        lengths = defaultdict(list)
        for group, length, _ in keyed_clips:
            lengths[group].append(length)
        batch_count = sum(clip.seconds for clip in recordings.clips) / batch_seconds
        max_count = np.clip(batch_count // MIN_BATCHES_PER_BUCKET, 2 * len(lengths), MAX_BUCKET_COUNT)
        buckets = _Buckets(lengths, int(max_count), batch_seconds)
        clips_by_bucket = defaultdict(list)
        for group, length, clip in keyed_clips:
            clips_by_bucket[group, buckets.find_length(group, length)].append(clip)
        self._clips = list(clips_by_bucket.values())
        self._lengths = [length for _, length in clips_by_bucket]
        self._clip_counts = np.array([len(clips) for clips in self._clips])
        self._batch_sizes = np.minimum([buckets.get_batch_size(length) for length in self._lengths], self._clip_counts)

    def _count_batches(self, epoch_count: int) -> np.ndarray:
        """Each bucket's batches in the first `epoch_count` epochs. Clips that fill no batch carry over."""
        return epoch_count * self._clip_counts // self._batch_sizes

    def sample(self, index: int) -> BatchPlan:
        epoch = max(0, int(index / (self._clip_counts / self._batch_sizes).sum()) - 1)
        while self._count_batches(epoch + 1).sum() <= index:
            epoch += 1
        earlier_counts = self._count_batches(epoch)
        schedule = np.repeat(np.arange(len(self._clips)), self._count_batches(epoch + 1) - earlier_counts)
        np.random.default_rng([self._seed, 0, epoch]).shuffle(schedule)
        position = index - earlier_counts.sum()
        bucket = schedule[position]
        clips = self._clips[bucket]
        batch_size = self._batch_sizes[bucket]
        bucket_batch_index = earlier_counts[bucket] + np.count_nonzero(schedule[:position] == bucket)
        cycle, start = divmod(bucket_batch_index * batch_size, len(clips))
        permutations = [
            np.random.default_rng([self._seed, 1 + bucket, cycle + offset]).permutation(len(clips)) for offset in (0, 1)
        ]
        clip_indices = np.concatenate(permutations)[start : start + batch_size]
        return BatchPlan([clips[clip_index] for clip_index in clip_indices], self._lengths[bucket])


class SceneSampler:
    """Scenes by rejection sampling: a first scene selects the bucket, and more are drawn until enough fall into it.

    Buckets are fitted to a pilot sample. With random arrays, a bucket's scenes get one of only a few microphone
    counts, which are assigned so that the count stays uniform and independent of the talker count.
    """

    def __init__(self, scenes: Scenes, batch_seconds: float) -> None:
        self._scenes = scenes
        settings = scenes.settings
        self._has_random_arrays = settings.array is None and not settings.responses
        rng = np.random.default_rng([*scenes.seed_key, 0, 2])
        lengths = defaultdict(list)
        pilot_seconds: list[float] = []
        total_seconds = 0.0
        while len(pilot_seconds) < PILOT_SCENE_COUNT and total_seconds < MAX_PILOT_SECONDS:
            scene = self._draw_scene(rng, settings)
            lengths[self._get_group(scene)].append(compute_padded_length(scene.seconds))
            pilot_seconds.append(scene.seconds)
            total_seconds += scene.seconds
        self._mean_batch_size = max(1, batch_seconds * len(pilot_seconds) / total_seconds)
        # In each group, every further microphone count splits one bucket in two.
        split_count = settings.mics[1] - settings.mics[0] if self._has_random_arrays else 0
        max_count = max(MAX_BUCKET_COUNT - len(lengths) * split_count, len(lengths) * MIN_BUCKETS_PER_GROUP)
        self._buckets = _Buckets(lengths, max_count, batch_seconds)
        self._mic_quantiles: dict[tuple[Group, int], tuple[float, float]] = {}
        for group, group_lengths in lengths.items():
            padded_lengths = [self._buckets.find_length(group, length) for length in group_lengths]
            quantile = 0.0
            for length in rng.permutation(self._buckets.lengths[group]).tolist():
                probability = padded_lengths.count(length) / len(padded_lengths)
                self._mic_quantiles[group, length] = quantile, quantile + probability
                quantile += probability

    def _draw_scene(self, rng: Generator, settings: SceneSettings) -> Scene:
        return self._scenes.draw_deferred(rng, settings, "", [int(rng.integers(2**63))])

    def _get_group(self, scene: Scene) -> Group:
        return max(1, len(scene.turns)), 0 if self._has_random_arrays else scene.mic_count

    def _find_bucket(self, scene: Scene) -> tuple[Group, int]:
        group = self._get_group(scene)
        return group, self._buckets.find_length(group, compute_padded_length(scene.seconds))

    def sample(self, index: int) -> BatchPlan:
        rng = np.random.default_rng([*self._scenes.seed_key, index, 3])
        settings = self._scenes.get_settings(round(index * self._mean_batch_size))
        # Accepting the first scene with probability 1 / batch size leaves the distribution of scenes unchanged.
        while True:
            first_scene = self._draw_scene(rng, settings)
            group, length = self._find_bucket(first_scene)
            batch_size = self._buckets.get_batch_size(length)
            if rng.random() * batch_size < 1:
                break
        talker_counts = [count for count in settings.talkers if max(1, count) == group[0]]
        settings = settings.model_copy(update={"talkers": talker_counts})
        scenes = [first_scene]
        draw_count = 0
        while len(scenes) < batch_size:
            scene = self._draw_scene(rng, settings)
            draw_count += 1
            scene_group, scene_length = self._find_bucket(scene)
            is_rare_bucket = draw_count > MAX_DRAWS_PER_SCENE * batch_size  # Shorter scenes then fill it.
            if scene_group == group and (scene_length == length or (is_rare_bucket and scene_length < length)):
                scenes.append(scene)
        mic_count = first_scene.mic_count
        if self._has_random_arrays:
            mic_counts = range(settings.mics[0], settings.mics[1] + 1)
            quantile = rng.uniform(*self._mic_quantiles.get((group, length), (0, 1)))
            mic_count = mic_counts[min(int(quantile * len(mic_counts)), len(mic_counts) - 1)]
        prefix = f"{self._scenes.split}{index:06d}"
        return BatchPlan(
            [replace(scene, name=f"{prefix}-{row}", mic_count=mic_count) for row, scene in enumerate(scenes)], length
        )
