"""Stopping a run between two optimizer steps, on all ranks together, after a signal or at `trainer.max_time`."""

import math
import signal
import threading
import time
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
from pytorch_lightning import Trainer
from pytorch_lightning.callbacks import Checkpoint
from torch import Tensor

from jointnet.train.callbacks.last_checkpoint import LastCheckpoint
from jointnet.train.cluster import get_spawned_ranks
from jointnet.utils.errors import Interrupted

TIME_LIMIT_REQUEST = 1
"""A stop request is 0 for none, this, or the number of a signal, which is larger."""
REPEATED_SIGNAL_SECONDS = 2.0
"""Launchers deliver one signal several times. A later Ctrl-C is the user's request to stop without saving."""


class TimeLimitReached(Exception):
    """The run has been saved at `trainer.max_time`."""


def _start_read(value: Tensor) -> Callable[[], int]:
    """Start copying a scalar to the host. The returned function waits for that copy, not for later kernels."""
    host_value = value.to("cpu", non_blocking=True)
    event = torch.cuda.current_stream(value.device).record_event() if value.is_cuda else None

    def finish_read() -> int:
        if event is not None:
            event.synchronize()
        return int(host_value)

    return finish_read


class GracefulStop(Checkpoint):
    """Saves, then raises `Interrupted` or `TimeLimitReached`. `max_time` counts from this process's first step.

    It replaces Lightning's handling, which saves nothing, runs a collective inside the signal handler, and stores the
    elapsed time, so that a resumed run is out of time at once.
    """

    def __init__(self, last_checkpoint: LastCheckpoint, max_time: timedelta | None) -> None:
        self.last_checkpoint = last_checkpoint
        self.max_seconds = math.inf if max_time is None else max_time.total_seconds()
        self._deadline = math.inf
        self._signal_number = 0
        self._signal_time = 0.0
        self._step = 0
        self._has_stopped = False
        self._read_previous_request: Callable[[], int] = lambda: 0

    def on_train_start(self, trainer: Trainer, module: Any) -> None:
        self._deadline = time.monotonic() + self.max_seconds
        self._step = trainer.global_step
        if threading.current_thread() is threading.main_thread():
            for signal_number in (signal.SIGTERM, signal.SIGINT):  # Lightning restores both when `fit` ends.
                signal.signal(signal_number, lambda number, _: self._record_signal(trainer, number))
        # Under DDP, Lightning polls for its own handler with a host synchronization at every step.
        trainer.fit_loop.epoch_loop._broadcast_sigterm_tensor = lambda: None  # type: ignore[method-assign]

    def _record_signal(self, trainer: Trainer, signal_number: int) -> None:
        if not self._signal_number:
            self._signal_number = signal_number
            self._signal_time = time.monotonic()
            for process in get_spawned_ranks(trainer):
                process.terminate()
        elif signal_number == signal.SIGINT and time.monotonic() > self._signal_time + REPEATED_SIGNAL_SECONDS:
            raise Interrupted(signal_number, "the steps since the last checkpoint are not saved")

    def on_train_batch_end(self, trainer: Trainer, *args: Any) -> None:
        if trainer.global_step == self._step:  # Gradients are being accumulated.
            return
        self._step = trainer.global_step
        request = self._signal_number or (TIME_LIMIT_REQUEST if time.monotonic() >= self._deadline else 0)
        if trainer.world_size > 1:  # The ranks act one step late, so that the host need not wait for the device.
            read_request = self._reduce_request(trainer, request)
            request = self._read_previous_request()
            self._read_previous_request = read_request
        if request > TIME_LIMIT_REQUEST or (request and trainer.global_step < trainer.max_steps):
            self._stop(trainer, request)

    def on_validation_batch_end(self, *args: Any) -> None:
        if self._signal_number:
            raise StopIteration  # Ends the validation loop of this rank.

    def on_validation_epoch_end(self, trainer: Trainer, module: Any) -> None:
        if request := self._reduce_request(trainer, self._signal_number)():
            self._stop(trainer, request)

    def on_train_end(self, trainer: Trainer, module: Any) -> None:
        self.on_validation_epoch_end(trainer, module)

    def on_exception(self, trainer: Trainer, module: Any, exception: BaseException) -> None:
        """After an error on the first rank, kill those that it has started: they would wait in a collective."""
        if not self._has_stopped:
            processes = get_spawned_ranks(trainer)
            while processes:  # Lightning kills this process too if one that is still in its list fails.
                processes.pop().kill()

    def _reduce_request(self, trainer: Trainer, request: int) -> Callable[[], int]:
        local_request = torch.full((), request, device=trainer.strategy.root_device)
        return _start_read(trainer.strategy.reduce(local_request, reduce_op="max"))

    def _stop(self, trainer: Trainer, request: int) -> None:
        self.last_checkpoint.save(trainer)
        self._has_stopped = True
        outcome = (
            f"saved {self.last_checkpoint.path} at step {trainer.global_step} of {trainer.max_steps}. "
            "Run the same command to resume"
        )
        if request == TIME_LIMIT_REQUEST:
            raise TimeLimitReached(f"trainer.max_time is reached, and the run is unfinished: {outcome}.")
        raise Interrupted(self._signal_number or request, outcome)
