"""Losses and skipped steps, buffered on the device so that a training step needs no host synchronization."""

import logging
import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from jointnet.utils.errors import UserError, format_truncated_list

log = logging.getLogger(__name__)

MAX_CONSECUTIVE_SKIPS = 20


@dataclass(frozen=True)
class BatchLosses:
    names: list[str]
    per_example: dict[str, Tensor]
    """By term, (batch,)."""
    means: dict[str, Tensor]
    """By term, the mean per label. `total` is their weighted sum."""


def _list_non_finite_losses(batches: list[BatchLosses]) -> list[str]:
    return [
        f"{term} of {batch.names[index]}"
        for batch in batches
        for term, losses in batch.per_example.items()
        for index in (~losses.isfinite()).nonzero()[:, 0].tolist()
    ]


class StepLog:
    """Only `pop_mean_losses` and `state_dict` read from the device."""

    def __init__(self) -> None:
        self.has_gradient_scaler = False
        """A scaler finds its scale by overflowing, so a skipped step with finite losses is not reported."""
        self._batches: list[BatchLosses] = []
        self._steps: list[tuple[int, list[BatchLosses], Tensor]] = []
        self._losses: dict[str, list[float]] = {}
        self._skip_count = 0
        self._fatal_cause: str | None = None

    def add_batch(self, losses: BatchLosses) -> None:
        self._batches.append(losses)

    def end_step(self, step: int, is_skipped: Tensor) -> None:
        self._steps.append((step, self._batches, is_skipped))
        self._batches = []

    def pop_mean_losses(self) -> dict[str, float]:
        """Return the mean of each term's finite values since the last call, and report the skipped steps."""
        self._read_steps()
        if self._fatal_cause is not None:
            raise UserError(
                f"optimizer.lr: {MAX_CONSECUTIVE_SKIPS} steps in a row were not finite, the last in "
                f"{self._fatal_cause}. Lower the learning rate, or check those examples."
            )
        means = {name: sum(values) / len(values) for name, values in self._losses.items()}
        self._losses = {}
        return means

    def state_dict(self) -> dict[str, Any]:
        self._read_steps()
        return {"losses": self._losses, "skip_count": self._skip_count}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._losses = state["losses"]
        self._skip_count = state["skip_count"]

    def _read_steps(self) -> None:
        if not self._steps:
            return
        means = [item for _, batches, _ in self._steps for batch in batches for item in batch.means.items()]
        values = torch.stack([mean.float() for _, mean in means]).tolist()
        for (name, _), value in zip(means, values, strict=True):
            if math.isfinite(value):
                self._losses.setdefault(name, []).append(value)
        skip_flags = torch.stack([is_skipped for _, _, is_skipped in self._steps]).tolist()
        for (step, batches, _), is_skipped in zip(self._steps, skip_flags, strict=True):
            self._skip_count = self._skip_count + 1 if is_skipped else 0
            if is_skipped:
                self._report_skip(step, batches)
        self._steps = []

    def _report_skip(self, step: int, batches: list[BatchLosses]) -> None:
        if non_finite_losses := _list_non_finite_losses(batches):
            cause = f"loss {format_truncated_list(non_finite_losses)}"
        else:
            names = format_truncated_list([name for batch in batches for name in batch.names])
            cause = f"the gradient of {names} (or that of another rank)"
        if non_finite_losses or not self.has_gradient_scaler:
            log.warning("Skipping step %d: %s is not finite", step, cause)
        if self._skip_count >= MAX_CONSECUTIVE_SKIPS:
            self._fatal_cause = cause
