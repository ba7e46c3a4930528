"""`jointnet sweep`: execute the pending runs, and write table.csv and report.html."""

import csv
import logging
from collections.abc import Callable, Generator, Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial
from pathlib import Path

from jointnet.evaluate.aggregation import HEADLINES, METRICS
from jointnet.evaluate.run import REPORT_FILENAME
from jointnet.io.atomic_write import make_directory, write_table, write_text
from jointnet.io.outputs import OutputSet
from jointnet.sweep.cells import Cell, Run, list_pending_runs
from jointnet.sweep.figures import render_plots
from jointnet.sweep.grid import Grid
from jointnet.sweep.jobs import JobResult
from jointnet.sweep.statistics import SIGNIFICANCE_LEVEL
from jointnet.sweep.table import Row, format_table_rows, list_measured_metrics, tabulate_cells
from jointnet.train.config_loader import parse_yaml
from jointnet.train.run_directory import check_empty_directory, lock_directory, write_yaml
from jointnet.utils.html_templates import render_page

log = logging.getLogger(__name__)

GRID_FILENAME = "grid.yaml"
TABLE_FILENAME = "table.csv"

Runner = Callable[[Sequence[Run]], Generator[JobResult, None, None]]
"""Starts a job per run, and yields each job's result as it ends."""


def _is_legacy_output(grid: Grid, path: Path) -> bool:
    """Whether a sweep over the keys of `grid` wrote this file without a journal."""
    if not any(path.parent.glob("*/seed*.yaml")):
        return False
    text = path.read_text("utf-8", "replace")
    if path.name == GRID_FILENAME:
        stored_grid = parse_yaml(text, str(path))
        return isinstance(stored_grid, dict) and stored_grid.keys() == grid.keys()
    if path.name == TABLE_FILENAME:
        return set(next(csv.reader(text.splitlines()), [])) >= {*grid, "status", "seeds", "cpwer_p"}
    return "Every run is tested on the same examples." in text


def _execute_runs(runs: Sequence[Run], sweep_directory: Path, runner: Runner) -> dict[Path, str]:
    """Return the cause of each failure, by run directory."""
    for run in runs:
        make_directory(run.directory.parent)
        write_yaml(run.config_path, run.config_values)
    errors = {}
    with closing(runner(runs)) as results:
        for ended_count, (run, error) in enumerate(results, 1):
            if error is not None:
                errors[run.directory] = error
                outcome = f"FAILED: {error}"
            else:
                outcome = "done" if run.is_finished else "unfinished, stopped by trainer.max_time"
            log.info("%d of %d, %s: %s", ended_count, len(runs), run.directory.relative_to(sweep_directory), outcome)
    return errors


def _render_report(cells: Sequence[Cell], rows: Sequence[Row], grid: Grid, sweep_directory: Path) -> str:
    report_links = [
        [
            (run.directory / REPORT_FILENAME).relative_to(sweep_directory).as_posix()
            for run in cell.runs
            if run.is_finished
        ]
        for cell in cells
    ]
    return render_page(
        "sweep/report.html",
        title=sweep_directory.resolve().name,
        keys=list(grid),
        rows=rows,
        report_links=report_links,
        metrics={name: METRICS[name] for name in list_measured_metrics(rows) if name in (*HEADLINES, "counted_right")},
        plots=render_plots(rows, grid),
        significance_level=SIGNIFICANCE_LEVEL,
    )


def run_sweep(cells: Sequence[Cell], grid: Grid, sweep_directory: Path, runner: Runner) -> list[Row]:
    """A sweep directory belongs to one set of grid keys. Values and seeds may be added to it."""
    if not (sweep_directory / GRID_FILENAME).is_file():
        check_empty_directory(sweep_directory, "a sweep")
    grid_output = OutputSet(sweep_directory, "sweep", sorted(grid), [GRID_FILENAME], partial(_is_legacy_output, grid))
    result_outputs = replace(grid_output, patterns=[TABLE_FILENAME, REPORT_FILENAME])
    grid_output.check()
    result_outputs.check()
    with lock_directory(sweep_directory):
        with grid_output.stage() as staging_directory:
            write_yaml(staging_directory / GRID_FILENAME, grid)
        pending_runs = list_pending_runs(cells)
        run_count = sum(len(cell.runs) for cell in cells)
        log.info("%d settings, %d runs, %d of them finished", len(cells), run_count, run_count - len(pending_runs))
        if rescored_count := sum(run.is_finished for run in pending_runs):
            log.info("%d runs were scored with earlier metric definitions, and are tested again", rescored_count)
        errors = _execute_runs(pending_runs, sweep_directory, runner) if pending_runs else {}
        rows = tabulate_cells(cells, errors)
        with result_outputs.stage() as staging_directory:
            write_table(staging_directory / TABLE_FILENAME, format_table_rows(rows))
            write_text(staging_directory / REPORT_FILENAME, _render_report(cells, rows, grid, sweep_directory))
    return rows
