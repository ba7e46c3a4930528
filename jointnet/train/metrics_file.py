"""A run's metrics.csv, as a Lightning logger that continues the file when the run resumes."""

import csv
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from pytorch_lightning.loggers import Logger

from jointnet.io.atomic_write import atomic_write_path

HEADLINE_METRICS = ("cpwer", "angle_error", "si_sdr", "counted_right")


class MetricsFileLogger(Logger):
    """Rows after `resumed_step` are dropped, because those steps are repeated.

    A key outside `columns` adds a column, except for validation metrics and the epoch, which is always 0.
    """

    def __init__(self, path: Path, columns: Sequence[str], resumed_step: int, repeats_validation: bool) -> None:
        super().__init__()
        self.path = path
        self.columns = ["step", "seconds", *columns]
        rows = [row for row in self._read_rows() if int(row["step"]) <= resumed_step]
        if repeats_validation and rows and int(rows[-1]["step"]) == resumed_step and _is_validation_row(rows[-1]):
            rows.pop()
        self._start_time = time.monotonic() - (float(rows[-1]["seconds"]) if rows else 0)
        self._write_rows(rows)

    @property
    def name(self) -> str:
        return ""

    @property
    def version(self) -> str:
        return ""

    @property
    def save_dir(self) -> str:
        return str(self.path.parent)

    def log_hyperparams(self, params: Any, *args: Any, **kwargs: Any) -> None:
        """They are in config.yaml."""

    def log_metrics(self, metrics: Mapping[str, float], step: int | None = None) -> None:
        values = {
            name: f"{value:.7g}"
            for name, value in metrics.items()
            if name in self.columns or not (name.startswith("valid/") or name == "epoch")
        }
        row = {"step": step, "seconds": round(time.monotonic() - self._start_time, 1), **values}
        if row.keys() - self.columns:
            self._write_rows([*self._read_rows(), row])
            return
        try:
            with self.path.open("a", encoding="utf-8", newline="") as file:
                csv.DictWriter(file, self.columns, lineterminator="\n").writerow(row)
        except OSError as error:
            raise OSError(error.errno, error.strerror, str(self.path)) from None

    def _read_rows(self) -> list[dict[str, Any]]:
        """A line without a line break is the remainder of an interrupted write."""
        lines = self.path.read_text("utf-8").splitlines(keepends=True) if self.path.exists() else []
        return list(csv.DictReader(line for line in lines if line.endswith("\n")))

    def _write_rows(self, rows: list[dict[str, Any]]) -> None:
        self.columns = list(dict.fromkeys([*self.columns, *(name for row in rows for name in row)]))
        with atomic_write_path(self.path) as path, path.open("w", encoding="utf-8", newline="") as file:
            writer = csv.DictWriter(file, self.columns, lineterminator="\n")
            writer.writeheader()
            writer.writerows(rows)


def _is_validation_row(row: dict[str, Any]) -> bool:
    return any(value for name, value in row.items() if name.startswith("valid/"))
