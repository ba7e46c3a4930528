"""The callbacks that a config asks for: `trainer.callbacks`, `best_checkpoints` and `early_stopping`."""

import logging
import pkgutil
from pathlib import Path
from typing import Any

import pytorch_lightning.callbacks
from lightning_fabric.utilities.exceptions import MisconfigurationException
from pytorch_lightning import Callback, Trainer
from pytorch_lightning.callbacks import EarlyStopping, ModelCheckpoint

from jointnet.evaluate.aggregation import METRICS
from jointnet.layers.registry import COMPONENTS
from jointnet.model import Description
from jointnet.train.config import Config
from jointnet.train.trainer_options import CallbackSpec, parse_trainer_options
from jointnet.utils.errors import UserError, suggest_closest_name

log = logging.getLogger(__name__)

BEST_DIRECTORY = "best"
REQUIRED_STAGES = {
    **dict.fromkeys(["cpwer", "wer", "cer"], "recognizer"),
    **dict.fromkeys(["angle_error", "counted_right"], "localizer"),
}
"""By metric, the stage without which it has no value."""


def _get_monitor_arguments(metric: str) -> dict[str, Any]:
    is_minimized = metric == "loss" or METRICS[metric].lower_is_better
    return {"monitor": f"valid/{metric}", "mode": "min" if is_minimized else "max"}


class _SkipUndefinedMetric(Callback):
    """A metric such as the DOA error has no value while the model detects no talker."""

    monitor: Any

    def on_validation_end(self, trainer: Trainer, module: Any) -> None:
        if self.monitor.removeprefix("valid/") in module.metrics:
            super().on_validation_end(trainer, module)
        elif trainer.is_global_zero and not trainer.sanity_checking:
            log.warning("%s has no value at step %d, so it is not monitored there", self.monitor, trainer.global_step)


class _ValidationEarlyStopping(_SkipUndefinedMetric, EarlyStopping):
    pass


class _BestCheckpoints(_SkipUndefinedMetric, ModelCheckpoint):
    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Rebase the stored paths, because Lightning discards the ranking if the run directory has moved."""

        def rebase_path(path: str) -> str:
            return path and str(Path(str(self.dirpath), Path(path).name))

        paths = {key: rebase_path(state[key]) for key in ("best_model_path", "kth_best_model_path")}
        ranking = {rebase_path(path): score for path, score in state["best_k_models"].items()}
        super().load_state_dict(state | paths | {"dirpath": self.dirpath, "best_k_models": ranking})


class _MonitorCheck(Callback):
    """Turns the traceback of a callback whose metric was not logged into one line."""

    def __init__(self, monitors: list[str]) -> None:
        self.monitors = monitors

    def on_validation_end(self, trainer: Trainer, module: Any) -> None:
        logged_names = trainer.callback_metrics.keys()
        if not trainer.sanity_checking and (missing := sorted(set(self.monitors) - logged_names)):
            if all(name.startswith("loss") for name in missing) and "loss/total" not in logged_names:
                return  # A resumed run validates before its first step.
            hint = suggest_closest_name(missing[0], logged_names)
            raise UserError(f"trainer.callbacks: monitor={missing[0]} has no value in this run. {hint}")


def _build_callback(spec: CallbackSpec) -> Callback:
    classes = {name: getattr(pytorch_lightning.callbacks, name) for name in pytorch_lightning.callbacks.__all__}
    classes |= COMPONENTS.get("callback", {})
    name = spec.class_path
    if name not in classes and "." not in name:
        raise UserError(f"trainer.callbacks: no callback is named '{name}'. {suggest_closest_name(name, classes)}")
    try:
        callback_class = classes.get(name) or pkgutil.resolve_name(name)
        if not (isinstance(callback_class, type) and issubclass(callback_class, Callback)):
            raise TypeError("not a subclass of pytorch_lightning.Callback")
        return callback_class(**spec.init_args)
    except (ImportError, AttributeError, TypeError, ValueError, MisconfigurationException) as error:
        raise UserError(f"trainer.callbacks: {name}: {' '.join(str(error).split())}") from None


def check_monitored_metrics(config: Config, description: Description) -> None:
    for key in ("best_checkpoints", "early_stopping"):
        if (settings := getattr(config, key)) is not None:
            stage = REQUIRED_STAGES.get(settings.metric)
            if stage and not getattr(description, stage):
                raise UserError(f"{key}.metric: {settings.metric} needs a model with a {stage}. Choose another metric.")


def build_configured_callbacks(config: Config, run_directory: Path) -> list[Callback]:
    callbacks = [_build_callback(spec) for spec in parse_trainer_options(config.trainer).callbacks]
    required = [callback for callback in callbacks if getattr(callback, "strict", True)]
    if monitors := list_monitors(required):
        callbacks.insert(0, _MonitorCheck(monitors))
    if (stopping := config.early_stopping) is not None:
        arguments = _get_monitor_arguments(stopping.metric)
        callbacks.append(
            _ValidationEarlyStopping(patience=stopping.patience, min_delta=stopping.min_delta, **arguments)
        )
    if (best := config.best_checkpoints) is not None:
        arguments = _get_monitor_arguments(best.metric)
        directory = run_directory / BEST_DIRECTORY
        callbacks.append(
            _BestCheckpoints(directory, "{step}", save_top_k=best.count, enable_version_counter=False, **arguments)
        )
    return callbacks


def list_monitors(callbacks: list[Callback]) -> list[str]:
    return [monitor for callback in callbacks if isinstance(monitor := getattr(callback, "monitor", None), str)]
