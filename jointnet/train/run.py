"""`jointnet train`: check, train or resume, save the bundle, test and report."""

import logging
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from lightning_fabric.utilities.exceptions import MisconfigurationException
from pytorch_lightning import Trainer
from pytorch_lightning.loggers import Logger

from jointnet.bundle import check_bundle_directory, save_bundle
from jointnet.bundle.resolution import CHECKPOINT_FILENAME, RUN_BUNDLE_DIRECTORY
from jointnet.data import Corpus
from jointnet.evaluate.run import Evaluation, evaluate
from jointnet.model import JointModel
from jointnet.train.callbacks.configured import check_monitored_metrics, list_monitors
from jointnet.train.callbacks.graceful_stop import TimeLimitReached
from jointnet.train.callbacks.last_checkpoint import LastCheckpoint
from jointnet.train.checkpoint import read_checkpoint, restore_model
from jointnet.train.cluster import is_spawned_rank
from jointnet.train.config import Config
from jointnet.train.config_loader import Overrides
from jointnet.train.data_module import JointDataModule
from jointnet.train.gradients import list_gradient_columns
from jointnet.train.loggers import check_tracking, create_tracking_loggers, log_evaluation, open_wandb_run
from jointnet.train.metrics_file import HEADLINE_METRICS, MetricsFileLogger
from jointnet.train.model_init import build_model
from jointnet.train.module import JointModule
from jointnet.train.run_checks import check_labels, check_trainable, check_training_overrides, has_unused_parameters
from jointnet.train.run_directory import METRICS_FILENAME, check_run_directory, lock_run_directory
from jointnet.train.trainer import create_trainer
from jointnet.utils.errors import Interrupted, ResourceError, UserError, is_out_of_memory

log = logging.getLogger(__name__)

INAPPLICABLE_WARNINGS = (
    r"The '\w+' does not have many workers",  # Scenes are rendered in the main process, on the device.
    r"Found \d+ module\(s\) in eval mode",  # Frozen stages and pretrained recognizers.
    r"The `srun` command is available",  # Ranks are started without it under sbatch.
    r"Checkpoint directory .* exists and is not empty",  # The best checkpoints of a resumed run.
    r"`isinstance\(treespec, LeafSpec\)` is deprecated",  # From torch, about Lightning's code.
)


@dataclass(frozen=True)
class PreparedRun:
    module: JointModule
    data_module: JointDataModule
    checkpoint: dict[str, Any] | None
    """The step and the `jointnet` entry of the checkpoint to resume from."""

    @property
    def step(self) -> int:
        return 0 if self.checkpoint is None else self.checkpoint["global_step"]


def _resume_model(config: Config, path: Path) -> tuple[JointModel, dict[str, Any]]:
    checkpoint = read_checkpoint(path)
    stored_spec = checkpoint["jointnet"]["model"]["recognizer"] or {}
    spec = config.model.recognizer
    source = Path(spec.get("source", "") if isinstance(spec, dict) else "")
    if source.is_absolute() and source.name == Path(stored_spec.get("source", "")).name:
        stored_spec["source"] = str(source)  # A pretrained recognizer's directory moves with the project.
    model = restore_model(checkpoint, path, [config.model])
    return model, {key: checkpoint[key] for key in ("global_step", "jointnet")}


def prepare_run(config: Config, directory: Path, corpus: Corpus, overrides: Overrides = ()) -> PreparedRun:
    """Load or build the model, after every check that needs no training step. Nothing is written.

    `overrides` are the explicit options behind `config`. A new run is refused if one of them would have no effect.
    """
    check_run_directory(directory, config, corpus)
    check_bundle_directory(directory / RUN_BUNDLE_DIRECTORY)
    config.search.check()
    check_tracking(config.tracking)
    clips = corpus.get_clips("train")
    torch.manual_seed(config.seed)
    if (checkpoint_path := directory / CHECKPOINT_FILENAME).exists():
        model, checkpoint = _resume_model(config, checkpoint_path)
    else:
        model = build_model(config, clips, overrides)
        checkpoint = None
    data_module = JointDataModule(config, batches_per_epoch=-1)
    data_module.corpus = corpus
    run = PreparedRun(JointModule(config, model=model, validation_loss=False), data_module, checkpoint)
    if run.step > config.trainer["max_steps"]:
        raise UserError(
            f"{directory}: its run is at step {run.step}, past trainer.max_steps. Raise it, or choose another --out."
        )
    check_labels(model, config, clips)
    check_monitored_metrics(config, model.description)
    if checkpoint is None:
        check_training_overrides(run.module, overrides)
    _ = data_module.training_batches, data_module.validation_batches, data_module.test_batches  # Validates the splits.
    return run


def _resolve_effective_config(module: JointModule, trainer: Trainer) -> Config:
    """Return the config that runs: with the loaded stages' settings, 0 for absent loss terms, and the hardware."""
    config = module.config
    weights = {name: module.objective.weights.get(name, 0.0) for name in config.loss}
    schedule = {name: knots for name, knots in config.schedule.items() if weights[name]}
    hardware = {"devices": trainer.num_devices, "num_nodes": trainer.num_nodes}
    selected = {"accelerator": trainer.strategy.root_device.type, "precision": trainer.precision}
    options = config.trainer | {key: config.trainer.get(key, value) for key, value in hardware.items()} | selected
    return config.model_copy(update={"loss": weights, "schedule": schedule, "trainer": options})


def _create_metrics_logger(run: PreparedRun, directory: Path, monitors: list[str], is_pending: bool) -> Logger:
    terms = list(run.module.objective.weights)
    stages = run.module.get_trainable_parameters() if run.module.config.gradients else {}
    columns = [
        "lr",
        *(f"loss/{name}" for name in ("total", *terms)),
        "left_out",
        *(f"valid/{name}" for name in HEADLINE_METRICS),
        *(monitor for monitor in monitors if monitor.startswith("valid/")),
        *list_gradient_columns(stages, terms),
    ]
    return MetricsFileLogger(directory / METRICS_FILENAME, columns, run.step, is_pending)


@contextmanager
def _explain_errors(config: Config, directory: Path) -> Iterator[None]:
    """Replace the tracebacks of exhausted memory and of rejected Trainer options with one line."""
    try:
        yield
    except MisconfigurationException as error:
        raise UserError(f"trainer: {' '.join(str(error).split())}") from None
    except (RuntimeError, MemoryError) as error:
        if "DataLoader worker (pid" in str(error):
            raise ResourceError(
                f"a data loader worker was killed, usually for lack of memory or shared memory. Lower data.workers "
                f"(now {config.data.workers}), and run the command again to resume."
            ) from None
        if not is_out_of_memory(error):
            raise
        hint = ""
        if (directory / CHECKPOINT_FILENAME).exists():
            hint = f" This makes it a new run: to keep its weights, export {directory} and give the bundle as --init."
        raise ResourceError(
            f"out of memory. Lower data.batch_seconds (now {config.data.batch_seconds:g}), and raise "
            "trainer.accumulate_grad_batches to keep the effective batch size. If a single utterance does not fit, "
            f"lower data.max_seconds (now {config.data.max_seconds:g}).{hint}"
        ) from None


def _save_model(run: PreparedRun, directory: Path, step: int, last_checkpoint: LastCheckpoint) -> None:
    model = run.module.model
    if averaged_weights := last_checkpoint.average.state["weights"]:
        model.load_state_dict(averaged_weights)
    provenance: dict[str, Any] = {"steps": step}
    if last_checkpoint.has_stopped_early:
        provenance["stopped_early"] = True
        log.info("Stopped early at step %d", step)
    save_bundle(model, directory / RUN_BUNDLE_DIRECTORY, provenance)


def _test_model(run: PreparedRun, directory: Path, device: torch.device) -> Evaluation:
    model = run.module.model.to(device)
    config = run.module.config
    if model.recognizer is not None:
        model.recognizer.search = config.search
    if config.data.test is None:
        log.warning("There is no data.test, so the results are those of the validation data")
    batches = run.data_module.test_batches
    return evaluate(model, batches, directory, metrics=directory / METRICS_FILENAME, normalizer=config.normalizer)


def _fit(trainer: Trainer, run: PreparedRun, last_checkpoint: LastCheckpoint) -> bool:
    """Train unless the run is complete, and return whether it is complete afterwards."""
    has_work = run.step < trainer.max_steps or last_checkpoint.is_validation_pending
    if last_checkpoint.has_stopped_early or not has_work:
        return True
    checkpoint_path = None if run.checkpoint is None else last_checkpoint.path
    try:
        trainer.fit(run.module, datamodule=run.data_module, ckpt_path=checkpoint_path, weights_only=True)
    except TimeLimitReached as reason:
        if trainer.is_global_zero:
            log.warning("%s", reason)
        return False
    except Interrupted:
        if is_spawned_rank(trainer):  # Lightning kills the first rank if another exits with a nonzero status.
            return False
        raise
    return True


def train(config: Config, directory: Path, overrides: Overrides = ()) -> Evaluation | None:
    """Train or resume in `directory`. Return the test's evaluation on rank 0, unless `trainer.max_time` stopped it."""
    config = config.resolved()
    with warnings.catch_warnings(), _explain_errors(config, directory), ExitStack() as stack:
        for message in INAPPLICABLE_WARNINGS:
            warnings.filterwarnings("ignore", message)
        corpus = Corpus(config.data)
        run = prepare_run(config, directory, corpus, overrides)
        module = run.module
        batches = run.data_module.training_batches
        if config.trainer["max_steps"]:
            check_trainable(module, batches)
        trainer = create_trainer(config, directory, partial(has_unused_parameters, module, batches))
        module.objective.excluded_text_count = 0  # The checks have counted their examples.
        callbacks: list[Any] = trainer.callbacks  # type: ignore[attr-defined]
        last_checkpoint: LastCheckpoint = callbacks[-1]
        monitors = list_monitors(callbacks)
        module.validation_loss = "valid/loss" in monitors
        if run.checkpoint is not None:
            last_checkpoint.restore(run.checkpoint)
        wandb_run = None
        if trainer.is_global_zero:
            effective_config = _resolve_effective_config(module, trainer)
            stack.enter_context(lock_run_directory(directory, config, effective_config, corpus))
            wandb_run = stack.enter_context(open_wandb_run(effective_config, directory))
            if trainer.max_steps:
                trainer.loggers = [
                    _create_metrics_logger(run, directory, monitors, last_checkpoint.is_validation_pending),
                    *create_tracking_loggers(config.tracking, directory, run.step, wandb_run),
                ]
            parameter_count = sum(parameter.numel() for parameter in module.parameters())
            message = "%.2f M parameters, %d utterances, at step %d of %d"
            log.info(message, parameter_count / 1e6, len(corpus.get_clips("train")), run.step, trainer.max_steps)
        is_complete = _fit(trainer, run, last_checkpoint)
        if not trainer.is_global_zero:
            return None
        step = max(run.step, trainer.global_step)
        _save_model(run, directory, step, last_checkpoint)
        if not is_complete:
            return None
        evaluation = _test_model(run, directory, trainer.strategy.root_device)
        for logger in create_tracking_loggers(config.tracking, directory, step, wandb_run):
            log_evaluation(logger, step, evaluation)
        return evaluation
