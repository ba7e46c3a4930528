"""Datasets whose items are batches: a fixed list for scoring, and an endless sequence for training."""

import logging
import math
from collections.abc import Iterable, Sequence
from contextlib import suppress
from itertools import cycle, islice
from typing import Any

import numpy as np
from torch.utils.data import Dataset

from jointnet.data.recordings import Recordings
from jointnet.data.samplers import BatchPlan, RecordingSampler, SceneSampler
from jointnet.data.scenes import Scenes
from jointnet.data.source import DeferredBatch, Example, Source, partition_by_damage
from jointnet.io.audio_decoder import DamagedAudioError
from jointnet.utils.errors import UserError

log = logging.getLogger(__name__)

LENGTH_CLASS_RATIO = 1.3
MAX_DAMAGED_BATCHES = 100


def _pack_examples(examples: Sequence[Example], batch_seconds: float) -> list[list[Example]]:
    """Batches of similar length and shape, of at most `batch_seconds` with padding. A longer example is alone."""

    def get_sort_key(example: Example) -> tuple[int, tuple[int, int]]:
        return math.floor(math.log(example.seconds, LENGTH_CLASS_RATIO)), example.shape

    batches: list[list[Example]] = []
    max_seconds = 0.0
    for example in sorted(examples, key=get_sort_key):
        max_seconds = max(max_seconds, example.seconds)
        if not batches or (len(batches[-1]) + 1) * max_seconds > batch_seconds:
            batches.append([])
            max_seconds = example.seconds
        batches[-1].append(example)
    return batches


class FixedBatches(Dataset[DeferredBatch]):
    """Each source's examples exactly once. Batches are sorted by length, or shuffled if there is a `shuffle_seed`."""

    def __init__(
        self,
        parts: Sequence[tuple[Source, Sequence[Example]]],
        batch_seconds: float,
        unscored: dict[str, str] | None = None,
        shuffle_seed: int | None = None,
    ) -> None:
        batches = [(source, batch) for source, examples in parts for batch in _pack_examples(examples, batch_seconds)]
        if shuffle_seed is not None:
            batches = [batches[index] for index in np.random.default_rng(shuffle_seed).permutation(len(batches))]
        self._sources = [source for source, _ in batches]
        self.examples: list[list[Any]] = [examples for _, examples in batches]
        self.unscored = unscored or {}
        """The reason for each example of the split that is in no batch, by its name."""

    def __len__(self) -> int:
        return len(self.examples)

    def __getitem__(self, index: int) -> DeferredBatch:
        return self._sources[index].load(self.examples[index])


class TrainingBatches(Dataset[DeferredBatch]):
    """Endless batches of about `batch_seconds` of audio, from one source or two.

    With two, the first `warmup_count` batches come from the first source, and then `second_fraction` of them from the
    second. A batch depends on its source's seed and its index alone, so ranks, workers and restarts share no state.
    """

    def __init__(
        self,
        sources: Sequence[Scenes | Recordings],
        batch_seconds: float,
        second_fraction: float = 0.5,
        warmup_count: int = 0,
    ) -> None:
        self._sources: Sequence[Source] = sources
        self._samplers: list[SceneSampler | RecordingSampler] = [
            (
                SceneSampler(source, batch_seconds)
                if isinstance(source, Scenes)
                else RecordingSampler(source, batch_seconds)
            )
            for source in sources
        ]
        self._second_fraction = second_fraction if len(sources) > 1 else 0.0
        self._warmup_count = warmup_count
        self._logged_errors: set[str] = set()

    def _count_second_batches(self, batch_count: int) -> int:
        return math.floor(max(0, batch_count - self._warmup_count) * self._second_fraction)

    def plan_batch(self, index: int) -> tuple[Source, BatchPlan]:
        """The source, the examples and the padded length of a batch. No audio is read."""
        second_count = self._count_second_batches(index)
        if self._count_second_batches(index + 1) > second_count:
            return self._sources[1], self._samplers[1].sample(second_count)
        return self._sources[0], self._samplers[0].sample(index - second_count)

    def __getitem__(self, index: int) -> DeferredBatch:
        """The batch, with its other examples repeated in place of damaged ones. If all are damaged, the next batch."""
        for offset in range(MAX_DAMAGED_BATCHES):
            source, (examples, sample_count) = self.plan_batch(index + offset)
            with suppress(DamagedAudioError):
                return source.load(examples, sample_count)
            readable_examples, errors = partition_by_damage(source, examples)
            self._log_damage(errors.values())
            if readable_examples:
                return source.load(list(islice(cycle(readable_examples), len(examples))), sample_count)
        raise UserError(
            f"data.train: {MAX_DAMAGED_BATCHES} batches in a row have only damaged audio. Replace the files."
        )

    def _log_damage(self, errors: Iterable[str]) -> None:
        for error in errors:
            if error not in self._logged_errors:
                self._logged_errors.add(error)
                log.warning("Skipping damaged audio (%d so far in this process): %s", len(self._logged_errors), error)
