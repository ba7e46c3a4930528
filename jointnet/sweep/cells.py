"""The units of a sweep: a cell per setting, and in it a run per seed."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from jointnet.evaluate.run import RESULTS_FILENAME
from jointnet.sweep.grid import Setting
from jointnet.train.config import Config
from jointnet.train.run_directory import is_finished
from jointnet.utils.validation import read_json


@dataclass(frozen=True)
class Run:
    directory: Path
    config_values: dict[str, Any]
    """The stacked config, before defaults are filled in."""
    config: Config

    @property
    def is_finished(self) -> bool:
        return is_finished(self.directory, self.config)

    @property
    def config_path(self) -> Path:
        """The file that holds `config_values`, so that editing the user's config does not affect pending runs."""
        return self.directory.with_suffix(".yaml")

    @property
    def log_path(self) -> Path:
        return self.directory.with_suffix(".log")

    @property
    def device_count(self) -> int:
        """`trainer.devices` if that is a count, otherwise 1."""
        devices = self.config.trainer.get("devices")
        return devices if isinstance(devices, int) and devices > 0 else 1

    def read_results(self) -> dict[str, Any]:
        return read_json(self.directory / RESULTS_FILENAME)


@dataclass(frozen=True)
class Cell:
    setting: Setting
    runs: list[Run]

    @property
    def config(self) -> Config:
        """That of the first seed."""
        return self.runs[0].config


def list_pending_runs(cells: Sequence[Cell]) -> list[Run]:
    """The runs that need a job, with every cell's first seed first.

    Results without a `normalizer` have earlier metric definitions, such as an SI-SDR that omits missed talkers. Such
    runs are tested again, unless the sweep consists of them alone.
    """
    runs = [run for seed_runs in zip(*(cell.runs for cell in cells), strict=True) for run in seed_runs]
    has_current_scores = {run.directory: "normalizer" in run.read_results() for run in runs if run.is_finished}
    if len(has_current_scores) == len(runs) and not any(has_current_scores.values()):
        return []
    return [run for run in runs if not has_current_scores.get(run.directory)]
