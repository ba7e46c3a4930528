"""A sweep's results, aggregated to one row per setting."""

import logging
import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from jointnet.evaluate.aggregation import HEADLINES, METRICS
from jointnet.evaluate.run import SCORES_FILENAME
from jointnet.io.atomic_write import read_rows
from jointnet.sweep.cells import Cell, Run
from jointnet.sweep.grid import Setting, format_setting
from jointnet.sweep.statistics import Difference, Estimate, adjust_p_values, compare_paired, estimate_mean

log = logging.getLogger(__name__)

METRIC_RANGES = {
    **dict.fromkeys(["cpwer", "wer", "cer"], (0.0, math.inf)),
    **dict.fromkeys(["recall", "precision", "counted_right"], (0.0, 100.0)),
    "angle_error": (0.0, 180.0),
}
"""Of the metrics that a run's test measures; those in dB are unbounded."""
UNBOUNDED = (-math.inf, math.inf)


@dataclass(frozen=True)
class Row:
    setting: Setting
    seed_count: int
    """The number of finished runs, which the figures are computed from."""
    failures: dict[str, str]
    """The cause of each failed run, by the path of its log."""
    unfinished_count: int
    """The number of runs that `trainer.max_time` stopped."""
    oracle_inputs: list[str]
    """The labels that the model was given in its test, such as the directions."""
    estimates: dict[str, Estimate]
    differences: dict[str, Difference]
    """From the baseline. Each p-value is corrected for the number of rows."""

    @property
    def status(self) -> str:
        if self.failures:
            return "partly failed" if self.seed_count else "failed"
        return "unfinished" if self.unfinished_count else "done"


class _CellScores(NamedTuple):
    totals: dict[str, dict[int, np.ndarray]]
    """By metric and seed, each example's sum and count: (example, 2)."""
    test_sets: set[tuple[str, ...]]
    """The distinct lists of example names among the cell's runs."""


def _read_scores(runs: Sequence[Run]) -> _CellScores:
    scores = _CellScores(defaultdict(dict), set())
    for run in runs:
        examples = read_rows(run.directory / SCORES_FILENAME)
        scores.test_sets.add(tuple(example["example"] for example in examples))
        for metric in (metric for metric in METRICS if f"{metric}_sum" in examples[0]):
            totals = np.array([[example[f"{metric}_sum"], example[f"{metric}_count"]] for example in examples], float)
            if np.isfinite(totals).all():
                scores.totals[metric][run.config.seed] = totals
    return scores


def _compare_with_baseline(setting: Setting, scores: _CellScores, baseline: _CellScores) -> dict[str, Difference]:
    if len(scores.test_sets | baseline.test_sets) > 1:
        log.warning("%s: not compared with the baseline, since their test examples differ", format_setting(setting))
        return {}
    differences = {}
    for metric in HEADLINES:
        if seeds := sorted(scores.totals.get(metric, {}).keys() & baseline.totals.get(metric, {}).keys()):
            low, high = METRIC_RANGES.get(metric, UNBOUNDED)
            totals = np.stack([scores.totals[metric][seed] for seed in seeds])
            baseline_totals = np.stack([baseline.totals[metric][seed] for seed in seeds])
            differences[metric] = compare_paired(totals, baseline_totals, high - low)
    return differences


def _correct_for_row_count(rows: Sequence[Row], metric: str) -> None:
    p_values = {
        index: p_value
        for index, row in enumerate(rows)
        if metric in row.differences and (p_value := row.differences[metric].p) is not None
    }
    for index, p_value in zip(p_values, adjust_p_values(list(p_values.values())), strict=True):
        rows[index].differences[metric] = rows[index].differences[metric]._replace(p=p_value)


def tabulate_cells(cells: Sequence[Cell], errors: Mapping[Path, str]) -> list[Row]:
    """A row per cell, of which the first is the baseline. `errors` has each failure's cause, by run directory."""
    rows = []
    baseline: _CellScores | None = None
    for cell in cells:
        failures = {str(run.log_path): errors[run.directory] for run in cell.runs if run.directory in errors}
        finished_runs = [run for run in cell.runs if run.directory not in errors and run.is_finished]
        unfinished_count = len(cell.runs) - len(failures) - len(finished_runs)
        scores = _read_scores(finished_runs)
        estimates = {
            metric: estimate_mean(
                [np.divide(*totals.sum(0)) for totals in totals_by_seed.values()], METRIC_RANGES.get(metric, UNBOUNDED)
            )
            for metric, totals_by_seed in scores.totals.items()
        }
        differences = {} if baseline is None else _compare_with_baseline(cell.setting, scores, baseline)
        oracle_inputs = finished_runs[0].read_results().get("oracle_inputs", []) if finished_runs else []
        rows.append(
            Row(cell.setting, len(finished_runs), failures, unfinished_count, oracle_inputs, estimates, differences)
        )
        baseline = baseline or scores
    for metric in HEADLINES:
        _correct_for_row_count(rows, metric)
    return rows


def list_measured_metrics(rows: Sequence[Row]) -> list[str]:
    """The metrics that any row has, with the headline metrics first."""
    return [metric for metric in dict.fromkeys([*HEADLINES, *METRICS]) if any(metric in row.estimates for row in rows)]


def parse_number(text: str) -> float | int | str:
    """The number that `text` represents, or else `text` itself."""
    for number_type in (int, float):
        with suppress(ValueError):
            return number_type(text)
    return text


def format_table_rows(rows: Sequence[Row]) -> list[dict[str, Any]]:
    """The rows of table.csv, in which a missing figure is an empty field."""
    metrics = dict.fromkeys([*HEADLINES, *list_measured_metrics(rows)])
    table = []
    for row in rows:
        figures: dict[str, float | None] = {}
        for metric in metrics:
            columns = [metric, f"{metric}_low", f"{metric}_high"]
            figures |= zip(columns, row.estimates.get(metric, [None] * 3), strict=True)
            if metric in HEADLINES:
                columns = [f"{metric}_change", f"{metric}_change_low", f"{metric}_change_high", f"{metric}_p"]
                figures |= zip(columns, row.differences.get(metric, [None] * 4), strict=True)
        table.append(
            {key: parse_number(value) for key, value in row.setting.items()}
            | {"status": row.status, "seeds": row.seed_count, "oracle_inputs": " ".join(row.oracle_inputs)}
            | {column: "" if figure is None else round(figure, 4) for column, figure in figures.items()}
        )
    return table
