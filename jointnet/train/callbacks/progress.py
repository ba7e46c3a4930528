"""The progress bar and the validation summaries on stderr."""

import logging
from typing import Any

from pytorch_lightning import Callback, Trainer

from jointnet.train.metrics_file import HEADLINE_METRICS
from jointnet.utils.progress import create_progress_bar

log = logging.getLogger(__name__)


class ConsoleProgress(Callback):
    def __init__(self, show_bar: bool) -> None:
        self._bar = create_progress_bar()
        self._bar.disable |= not show_bar

    def on_train_start(self, trainer: Trainer, module: Any) -> None:
        self._bar.disable |= not trainer.is_global_zero
        self._bar.start()
        self._task = self._bar.add_task("Training", total=None, completed=trainer.global_step, note="")

    def on_train_batch_end(self, trainer: Trainer, module: Any, *args: Any) -> None:
        note = " ".join(f"{name} {value:.2f}" for name, value in module.mean_losses.items())
        self._bar.update(self._task, total=trainer.max_steps, completed=trainer.global_step, note=note)

    def on_validation_end(self, trainer: Trainer, module: Any) -> None:
        if trainer.is_global_zero and not trainer.sanity_checking:
            names = [name for name in (*HEADLINE_METRICS, "loss") if name in module.metrics]
            summary = ", ".join(f"{name} {module.metrics[name]:.1f}" for name in names)
            log.info("Step %d of %d, validation: %s", trainer.global_step, trainer.max_steps, summary)

    def on_train_end(self, *args: Any) -> None:
        self._bar.stop()

    def on_exception(self, *args: Any) -> None:
        self._bar.stop()
