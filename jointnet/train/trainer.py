"""The Trainer of `jointnet train`: one infinite epoch, on one device or with DDP."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from lightning_fabric.utilities.exceptions import MisconfigurationException
from pytorch_lightning import Callback, Trainer
from pytorch_lightning.loggers.logger import DummyLogger
from pytorch_lightning.strategies import DDPStrategy

from jointnet.train.callbacks.configured import build_configured_callbacks
from jointnet.train.callbacks.graceful_stop import GracefulStop
from jointnet.train.callbacks.last_checkpoint import LastCheckpoint
from jointnet.train.callbacks.progress import ConsoleProgress
from jointnet.train.checkpoint_io import AtomicCheckpointIO
from jointnet.train.cluster import check_world_size, resolve_cluster_options
from jointnet.train.config import Config
from jointnet.train.trainer_options import TrainerOptions, parse_trainer_options
from jointnet.utils.errors import UserError


def select_hardware_options(options: TrainerOptions) -> dict[str, str]:
    """Select CUDA or the CPU (Apple's GPUs lack float64), and bfloat16 only on GPUs that do not emulate it."""
    uses_cuda = options.accelerator != "cpu" and torch.cuda.is_available()
    has_bfloat16 = uses_cuda and torch.cuda.is_bf16_supported(including_emulation=False)
    return {
        "accelerator": "cuda" if uses_cuda or options.accelerator in ("gpu", "cuda") else "cpu",
        "precision": options.precision or ("bf16-mixed" if has_bfloat16 else "32-true"),
    }


def create_trainer(
    config: Config, run_directory: Path, has_unused_parameters: Callable[[], bool] = lambda: True
) -> Trainer:
    """Return a Trainer without loggers. Its last callback is the run's `LastCheckpoint`.

    `has_unused_parameters` is called only for DDP, and decides whether it finds_unused for them at every step.
    """
    options = parse_trainer_options(config.trainer)
    cluster_options = resolve_cluster_options(options)
    interval = min(options.val_check_interval, options.max_steps or 1)
    last_checkpoint = LastCheckpoint(run_directory, interval, config.average)
    callbacks: list[Callback] = [
        ConsoleProgress(options.enable_progress_bar),
        *build_configured_callbacks(config, run_directory),
        GracefulStop(last_checkpoint, options.max_time),
        last_checkpoint,
    ]
    arguments: dict[str, Any] = {name: value for name, value in options if value is not None and name != "max_time"}
    arguments |= select_hardware_options(options) | cluster_options
    arguments |= {
        "val_check_interval": interval * options.accumulate_grad_batches,
        "check_val_every_n_epoch": None,
        "max_epochs": -1,
        "callbacks": callbacks,
        "plugins": [AtomicCheckpointIO(), *cluster_options["plugins"]],
        "default_root_dir": run_directory,
        "logger": DummyLogger(),
        "enable_progress_bar": False,
        "enable_autolog_hparams": False,
    }
    try:
        trainer = Trainer(**arguments)
        check_world_size(trainer, cluster_options)
        if isinstance(trainer.strategy, DDPStrategy):
            is_automatic = options.strategy in ("auto", "ddp")
            finds_unused = has_unused_parameters() if is_automatic else options.strategy.endswith("true")
            arguments["strategy"] = DDPStrategy(find_unused_parameters=finds_unused, broadcast_buffers=False)
            trainer = Trainer(**arguments)
    except UserError:
        raise
    except (MisconfigurationException, TypeError, ValueError) as error:
        raise UserError(f"trainer: {' '.join(str(error).split())}") from None
    return trainer
