"""The `trainer` section of a config: the options of Lightning's Trainer that `jointnet train` supports."""

import re
from contextlib import suppress
from datetime import timedelta
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, PlainValidator, StrictBool

from jointnet.utils.errors import UserError
from jointnet.utils.validation import ListOrScalar, Settings, validate

DEFAULT_TRAINER_OPTIONS = {"max_steps": 10000, "val_check_interval": 500, "log_every_n_steps": 20}
UNSUPPORTED_TRAINER_OPTIONS = {
    "max_epochs": "trainer.max_steps: the training data is an infinite stream",
    "min_epochs": "trainer.min_steps: the training data is an infinite stream",
    "check_val_every_n_epoch": "trainer.val_check_interval, in steps",
    "limit_train_batches": "trainer.max_steps",
    "limit_test_batches": "data.test_count",
    "fast_dev_run": "trainer.max_steps=1",
    "default_root_dir": "--out",
    "logger": "tracking.tensorboard or tracking.wandb",
    "enable_checkpointing": "trainer.val_check_interval, the number of steps between checkpoints",
    "use_distributed_sampler": "trainer.devices: batches are always distributed over the ranks",
    **dict.fromkeys(
        [
            "barebones",
            "enable_autolog_hparams",
            "limit_predict_batches",
            "model_registry",
            "overfit_batches",
            "plugins",
            "reload_dataloaders_every_n_epochs",
        ],
        "JointModule with a Trainer in a script (docs/lightning.md)",
    ),
}
"""For each option, what to use instead."""


def parse_duration(value: Any) -> timedelta:
    """Parse DD:HH:MM:SS, HH:MM:SS, or a mapping of `timedelta` arguments."""
    if isinstance(value, str) and (match := re.fullmatch(r"(?:(\d+):)?(\d+):(\d+):(\d+)", value.strip())):
        days, hours, minutes, seconds = map(int, match.groups("0"))
        return timedelta(days=days, hours=hours, minutes=minutes, seconds=seconds)
    with suppress(TypeError, OverflowError):
        return timedelta(**value)
    raise ValueError(f"{value!r} is not a duration. Write DD:HH:MM:SS, HH:MM:SS or a mapping such as {{hours: 12}}.")


def _require_step_count(minimum: int) -> PlainValidator:
    def check_value(value: Any) -> int:
        if type(value) is not int or value < minimum:
            raise ValueError(f"{value!r} is not a count of steps. Give an integer of at least {minimum}.")
        return value

    return PlainValidator(check_value)


def _check_batch_limit(value: Any) -> float:
    if not ((type(value) is int and value >= 0) or (type(value) is float and 0 <= value <= 1)):
        raise ValueError(f"{value!r} is neither a number of batches nor a fraction from 0 to 1.")
    return value


class CallbackSpec(Settings):
    class_path: str
    """A class of `pytorch_lightning.callbacks`, a name registered as a `callback`, or MODULE.CLASS."""
    init_args: dict[str, Any] = Field(default_factory=dict)


_StepCount = Annotated[int, _require_step_count(0)]
_StepInterval = Annotated[int, _require_step_count(1)]
_Callback = Annotated[
    CallbackSpec, BeforeValidator(lambda spec: {"class_path": spec} if isinstance(spec, str) else spec)
]
_Precision = Annotated[Literal["32-true", "bf16-mixed", "16-mixed", "32", "bf16", "16"], BeforeValidator(str)]


class TrainerOptions(Settings):
    """None selects the default for the hardware, or else Lightning's."""

    max_steps: _StepCount
    val_check_interval: _StepInterval
    log_every_n_steps: _StepInterval
    min_steps: _StepCount | None = None
    max_time: Annotated[timedelta, BeforeValidator(parse_duration)] | None = None
    accumulate_grad_batches: _StepInterval = 1
    limit_val_batches: Annotated[Any, PlainValidator(_check_batch_limit)] | None = None
    num_sanity_val_steps: Annotated[int, _require_step_count(-1)] = 0
    accelerator: Literal["auto", "cpu", "gpu", "cuda"] = "auto"
    strategy: Literal["auto", "ddp", "ddp_find_unused_parameters_true", "ddp_find_unused_parameters_false"] = "auto"
    devices: Any = None
    num_nodes: Annotated[int, Field(strict=True, ge=1)] | None = None
    precision: _Precision | None = None
    gradient_clip_val: Annotated[float, Field(ge=0)] | None = None
    gradient_clip_algorithm: Literal["norm", "value"] | None = None
    callbacks: ListOrScalar[_Callback] = Field(default_factory=list)
    enable_progress_bar: StrictBool = True
    enable_model_summary: StrictBool = False
    deterministic: Literal[True, False, "warn"] | None = None
    benchmark: StrictBool | None = None
    detect_anomaly: StrictBool = False
    sync_batchnorm: StrictBool = False
    inference_mode: StrictBool = True
    profiler: Literal["simple", "advanced", "pytorch"] | None = None


def parse_trainer_options(values: dict[str, Any]) -> TrainerOptions:
    for key in values:
        if key in UNSUPPORTED_TRAINER_OPTIONS:
            raise UserError(f"trainer.{key}: not supported in a config. Use {UNSUPPORTED_TRAINER_OPTIONS[key]}.")
    return validate(TrainerOptions, DEFAULT_TRAINER_OPTIONS | values, prefix="trainer")
