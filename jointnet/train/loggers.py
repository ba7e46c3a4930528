"""Lightning's TensorBoard and Weights & Biases loggers for a run, as its `tracking` section requests."""

import io
import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from pytorch_lightning.loggers import Logger, TensorBoardLogger, WandbLogger

from jointnet.evaluate.run import Evaluation
from jointnet.io.atomic_write import make_directory, write_text
from jointnet.io.audio import SAMPLE_RATE
from jointnet.train.config import Config, TrackingSettings
from jointnet.utils.errors import UserError

WANDB_STEP_METRIC = "trainer/global_step"
WANDB_SETTINGS = {
    "quiet": True,
    "console": "off",
    # The rest keep the host name, user name, command line, package list, code and Git state on this machine.
    "host": "",
    "disable_code": True,
    "disable_git": True,
    "save_code": False,
    "x_disable_machine_info": True,
    "x_disable_meta": True,
    "x_save_requirements": False,
}


def _import_wandb() -> Any:
    os.environ.setdefault("WANDB_ERROR_REPORTING", "false")  # It would send crash reports even in offline mode.
    import wandb

    return wandb


def check_tracking(settings: TrackingSettings) -> None:
    for library in ("tensorboard", "wandb"):
        if getattr(settings, library) and find_spec(library) is None:
            raise UserError(f"tracking.{library}: it is not installed. Install jointnet's extra '{library}'.")
    if settings.wandb == "online" and not _import_wandb().login(prompt=False, verify=False):
        raise UserError("tracking.wandb: there is no API key. Run 'wandb login', or set tracking.wandb=offline.")


@contextmanager
def open_wandb_run(config: Config, run_directory: Path) -> Iterator[Any]:
    """Yield the W&B run, or None if it is not requested. A resumed run keeps its W&B id."""
    settings = config.tracking
    if not settings.wandb:
        yield None
        return
    id_path = make_directory(run_directory / "wandb") / "id"
    if not id_path.exists():
        write_text(id_path, secrets.token_hex(8))
    with _import_wandb().init(
        mode=settings.wandb,
        project=settings.project,
        group=settings.group,
        name=settings.name or run_directory.resolve().name,
        id=id_path.read_text(),
        resume="allow" if settings.wandb == "online" else None,
        dir=run_directory,
        config=config.model_dump(mode="json"),
        settings=WANDB_SETTINGS,
    ) as wandb_run:
        wandb_run.define_metric("*", step_metric=WANDB_STEP_METRIC)
        yield wandb_run


def create_tracking_loggers(settings: TrackingSettings, run_directory: Path, step: int, wandb_run: Any) -> list[Logger]:
    """Return loggers that continue after `step`. TensorBoard discards the events of later steps."""
    loggers: list[Logger] = []
    if settings.tensorboard:
        loggers.append(
            TensorBoardLogger(run_directory, "tensorboard", "", default_hp_metric=False, purge_step=step + 1)
        )
    if wandb_run is not None:
        loggers.append(WandbLogger(experiment=wandb_run))
    return loggers


def log_evaluation(logger: Logger, step: int, evaluation: Evaluation) -> None:
    """Log the test metrics and the plots and audio of the report's examples, and close `logger`."""
    results = evaluation.results
    logger.log_metrics(
        {f"test/{name}": value for name, value in results.items() if isinstance(value, int | float)}, step
    )
    images = {}
    waveforms = {}
    for index, example in enumerate(evaluation.report_examples):
        for name, png in example.plots.items():
            images[f"example{index}/{name}"] = Image.open(io.BytesIO(png)).convert("RGB")
        for name, waveform in example.audio.items():
            waveforms[f"example{index}/{name.partition(',')[0]}"] = waveform
    if isinstance(logger, TensorBoardLogger):
        for name, image in images.items():
            logger.experiment.add_image(name, np.array(image), step, dataformats="HWC")
        for name, waveform in waveforms.items():
            logger.experiment.add_audio(name, waveform, step, SAMPLE_RATE)
    else:
        wandb = _import_wandb()
        media = {name: wandb.Image(image) for name, image in images.items()}
        media |= {name: wandb.Audio(waveform, SAMPLE_RATE) for name, waveform in waveforms.items()}
        logger.log_metrics(media, step)
    logger.finalize("success")
