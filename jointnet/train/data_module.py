"""The LightningDataModule: a config's splits as data loaders of whole batches."""

import math
import multiprocessing
import os
import signal
import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from itertools import count, islice
from typing import Any

import numpy as np
import torch
from pytorch_lightning import LightningDataModule, Trainer
from torch.utils.data import DataLoader, Dataset, DistributedSampler

from jointnet.data import Batch, Corpus
from jointnet.data.batching import FixedBatches, TrainingBatches
from jointnet.data.source import DeferredBatch
from jointnet.train.config_loader import ConfigSource, resolve_config
from jointnet.utils.errors import UserError

VALIDATION_ORDER_SEED = 0


class _RankSampler(DistributedSampler[int]):
    """The batch indices of this rank. Lightning leaves a `DistributedSampler` in place."""

    def __init__(self, trainer: Trainer | None) -> None:
        self.trainer = trainer
        self.rank = trainer.global_rank if trainer else 0
        self.num_replicas = trainer.world_size if trainer else 1
        self.epoch = 0


class _HeldOutSampler(_RankSampler):
    def __init__(self, trainer: Trainer | None, order: Sequence[int]) -> None:
        super().__init__(trainer)
        # Lightning skips the evaluation hooks on a rank without batches, which would deadlock the other ranks.
        # JointModule discards the repeated batch.
        self.indices = order[self.rank :: self.num_replicas] or order[:1]

    def __iter__(self) -> Iterator[int]:
        return iter(self.indices)

    def __len__(self) -> int:
        return len(self.indices)


class _TrainingSampler(_RankSampler):
    """Continues the infinite stream of batches at the position given by the Trainer's progress, so it has no state."""

    def __init__(self, trainer: Trainer | None, epoch_length: int | None) -> None:
        super().__init__(trainer)
        self.epoch_length = epoch_length

    def __iter__(self) -> Iterator[int]:
        if self.trainer is None:
            consumed_count = self.epoch * (self.epoch_length or 0)
        elif self.trainer.overfit_batches:  # type: ignore[attr-defined]
            consumed_count = 0
        else:
            consumed_count = self.trainer.fit_loop.total_batch_idx + 1
        return islice(count(consumed_count * self.num_replicas + self.rank, self.num_replicas), self.epoch_length)

    def __len__(self) -> int:
        if self.epoch_length is None:
            raise TypeError("an infinite sampler has no length")
        return self.epoch_length


class _ResumableLoader(DataLoader[DeferredBatch]):
    """Implements Lightning's protocol for loaders that can resume within an epoch."""

    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """The sampler derives its position from the Trainer's progress."""


def _exit_on_sigterm_from_parent() -> None:
    parent = multiprocessing.parent_process()
    while parent is not None and signal.sigwaitinfo({signal.SIGTERM}).si_pid != parent.pid:
        pass
    os._exit(0)


def _ignore_external_stop_signals(worker_index: int) -> None:
    """A scheduler or a terminal signals every process of a job, but the main process needs its workers to end a step.

    SIGTERM from the main process must still work: it sends one when it exits, and then waits.
    """
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    if sys.platform == "linux":
        signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})
        threading.Thread(target=_exit_on_sigterm_from_parent, daemon=True).start()


@contextmanager
def leave_inference_mode() -> Iterator[None]:
    """Stages cache tensors, such as steering vectors, and a later `fit` could not differentiate through those made
    in the inference mode of `Trainer.validate`."""
    with torch.inference_mode(False), torch.no_grad():
        yield


class JointDataModule(LightningDataModule):
    """The training, validation and test batches of a config.

    Args:
        config: A shipped config's name, a YAML file, a list of those to merge, or a mapping.
        overrides: Values by dotted key, such as ``{"data.batch_seconds": 60}``.
        batches_per_epoch: The length of an epoch on each rank, or -1 for one infinite epoch. By default, an epoch has
            the duration of the training data.
    """

    def __init__(
        self, config: ConfigSource, overrides: dict[str, Any] | None = None, batches_per_epoch: int | None = None
    ) -> None:
        super().__init__()
        if batches_per_epoch is not None and batches_per_epoch < 1 and batches_per_epoch != -1:
            raise UserError(f"batches_per_epoch={batches_per_epoch}: must be positive, or -1 for an infinite epoch.")
        self.config = resolve_config(config, overrides)
        self.batches_per_epoch = batches_per_epoch
        self.corpus = Corpus(self.config.data)

    @cached_property
    def training_batches(self) -> TrainingBatches:
        return self.corpus.make_training_batches(self.config.seed)

    @cached_property
    def validation_batches(self) -> FixedBatches:
        return self.corpus.make_held_out_batches("valid")

    @cached_property
    def test_batches(self) -> FixedBatches:
        return self.corpus.make_held_out_batches("test")

    def train_dataloader(self) -> DataLoader[DeferredBatch]:
        epoch_length = self.batches_per_epoch
        if epoch_length is None:
            seconds_per_batch = self.config.data.batch_seconds * (self.trainer.world_size if self.trainer else 1)
            epoch_length = math.ceil(sum(clip.seconds for clip in self.corpus.get_clips("train")) / seconds_per_batch)
        sampler = _TrainingSampler(self.trainer, None if epoch_length == -1 else epoch_length)
        return self._create_loader(self.training_batches, sampler, _ResumableLoader)

    def val_dataloader(self) -> DataLoader[DeferredBatch]:
        """The batches are sorted by length, so they are shuffled to make `limit_val_batches` a seeded sample."""
        order = np.random.default_rng(VALIDATION_ORDER_SEED).permutation(len(self.validation_batches)).tolist()
        return self._create_loader(self.validation_batches, _HeldOutSampler(self.trainer, order))

    def test_dataloader(self) -> DataLoader[DeferredBatch]:
        return self._create_loader(self.test_batches, _HeldOutSampler(self.trainer, range(len(self.test_batches))))

    def predict_dataloader(self) -> DataLoader[DeferredBatch]:
        return self.test_dataloader()

    def transfer_batch_to_device(self, batch: DeferredBatch, device: torch.device, dataloader_idx: int) -> Batch:
        with leave_inference_mode():
            return batch.to(device)

    def _create_loader(
        self, batches: Dataset[DeferredBatch], sampler: _RankSampler, loader_class: type[DataLoader] = DataLoader
    ) -> DataLoader[DeferredBatch]:
        worker_count = self.config.data.workers
        return loader_class(
            batches,
            batch_size=None,
            sampler=sampler,
            num_workers=worker_count,
            persistent_workers=worker_count > 0,
            pin_memory=self.trainer is not None and self.trainer.strategy.root_device.type == "cuda",
            worker_init_fn=_ignore_external_stop_signals,
        )
