"""Saving a run's last.ckpt, and resuming from it exactly."""

from pathlib import Path
from typing import Any

import torch
from pytorch_lightning import Trainer
from pytorch_lightning.callbacks import Checkpoint

from jointnet.bundle.resolution import CHECKPOINT_FILENAME
from jointnet.evaluate.run import RESULTS_FILENAME
from jointnet.train.average import CheckpointAverage
from jointnet.utils.errors import UserError


class LastCheckpoint(Checkpoint):
    """Saves between two optimizer steps, before and after each validation and at the end.

    The first save protects the training steps from a failure in validation. The second adds the state of the callbacks
    that monitor it. A run that resumes from the first repeats the validation.
    """

    def __init__(self, run_directory: Path, interval: int, average_count: int) -> None:
        self.path = run_directory / CHECKPOINT_FILENAME
        self.interval = interval
        self.average = CheckpointAverage(average_count)
        self.is_validation_pending = False
        self.has_stopped_early = False
        self._saved_step = 0
        self._is_saving = False
        self._max_steps = 0

    def restore(self, checkpoint: dict[str, Any]) -> None:
        stored = checkpoint["jointnet"]
        self.average.state = stored["average"]
        self.is_validation_pending = stored.get("is_validation_pending", False)
        self.has_stopped_early = stored.get("has_stopped_early", False)
        self._saved_step = checkpoint["global_step"]

    def save(self, trainer: Trainer) -> None:
        """Save the current step, unless it is saved. Every rank must call this."""
        step = trainer.global_step
        if step != self._saved_step:
            module: Any = trainer.lightning_module
            self.average.update(module.model, step, self.interval, trainer.max_steps)
            self.is_validation_pending = trainer.enable_validation and step % self.interval == 0
            self._write(trainer)

    def _write(self, trainer: Trainer) -> None:
        self.has_stopped_early = trainer.should_stop and trainer.global_step >= (trainer.min_steps or 0)
        self._is_saving = True
        try:
            trainer.save_checkpoint(self.path, weights_only=False)
        finally:
            self._is_saving = False
        self._saved_step = trainer.global_step
        if trainer.is_global_zero:
            self.path.with_name(RESULTS_FILENAME).unlink(missing_ok=True)  # They are those of an earlier step.

    def on_save_checkpoint(self, trainer: Trainer, module: Any, checkpoint: dict[str, Any]) -> None:
        if self._is_saving:  # Other callbacks' checkpoints stand for the weights of their step, not for the average.
            checkpoint["jointnet"] = {
                "average": self.average.state,
                "is_validation_pending": self.is_validation_pending,
                "has_stopped_early": self.has_stopped_early,
            }

    def on_fit_start(self, trainer: Trainer, module: Any) -> None:
        self._max_steps = trainer.max_steps
        if self.is_validation_pending:  # At the last step, Lightning would return before `on_train_start`.
            trainer.fit_loop.epoch_loop.max_steps += 1

    def on_train_start(self, trainer: Trainer, module: Any) -> None:
        trainer.fit_loop.epoch_loop.max_steps = self._max_steps
        if len(trainer.strategy.all_gather(torch.tensor(trainer.global_step, device=module.device)).unique()) > 1:
            raise UserError("--out: the ranks resumed from different steps. Choose a directory that all nodes share.")
        if self.is_validation_pending:
            validation_loop = trainer.fit_loop.epoch_loop.val_loop
            validation_loop.restarting = False
            trainer.validating = True
            validation_loop.run()
            trainer.training = True

    def on_train_batch_end(self, trainer: Trainer, *args: Any) -> None:
        if trainer.global_step % self.interval == 0 or trainer.global_step == trainer.max_steps:
            self.save(trainer)

    def on_validation_end(self, trainer: Trainer, module: Any) -> None:
        if self.is_validation_pending and not trainer.sanity_checking:
            self.is_validation_pending = False
            self._write(trainer)

    def on_train_end(self, trainer: Trainer, module: Any) -> None:
        self.save(trainer)
