"""The learning rate schedule: linear warmup, a constant phase, and linear decay to 0."""

from typing import Any

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler


class TrapezoidLR(LRScheduler):
    """`warmup` and `cooldown` are fractions of `step_count`. With a `cooldown` of 0 the rate never decays."""

    def __init__(self, optimizer: Optimizer, step_count: int, warmup: float, cooldown: float) -> None:
        self.step_count = step_count
        self.warmup = warmup
        self.cooldown = cooldown
        super().__init__(optimizer)

    def get_lr(self) -> list[Any]:
        scale = min(1.0, (self.last_epoch + 1) / max(self.warmup * self.step_count, 1))
        if self.cooldown:
            scale = min(scale, max(0, self.step_count - self.last_epoch) / max(self.cooldown * self.step_count, 1))
        return [base_lr * scale for base_lr in self.base_lrs]

    def seek(self, step: int, step_count: int, cooldown: float) -> None:
        """Set the learning rates to those of `step` in a schedule that may have been extended since it was saved."""
        self.last_epoch = step
        self.step_count = step_count
        self.cooldown = cooldown
        self._last_lr = self.get_lr()
        for group, lr in zip(self.optimizer.param_groups, self._last_lr, strict=True):
            group["lr"] = lr
