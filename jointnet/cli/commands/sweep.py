"""Run an ablation: train each setting with each seed, and tabulate the results."""

from __future__ import annotations

import signal
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import TYPE_CHECKING

from jointnet.cli.options import add_config_arguments, add_output_argument, parse_positive_int
from jointnet.cli.printing import HEADLINES
from jointnet.utils.errors import Interrupted, SweepRunsError

if TYPE_CHECKING:
    from jointnet.sweep.table import Row


def _parse_sbatch_options(text: str) -> dict[str, str]:
    pairs = [option.lstrip("-").partition("=") for option in text.split()]
    if not all(key and value for key, _, value in pairs):
        raise ArgumentTypeError(f"{text!r} is not like 'partition=gpu gpus-per-node=1'")
    return {key: value for key, _, value in pairs}


def add_arguments(parser: ArgumentParser) -> None:
    add_config_arguments(parser)
    parser.add_argument(
        "--grid", action="append", default=[], metavar="KEY=V1,V2", help="a key's values; the first is the baseline's"
    )
    parser.add_argument(
        "--seeds", type=parse_positive_int, default=1, metavar="N", help="runs per setting (default: %(default)s)"
    )
    parser.add_argument("--one-at-a-time", action="store_true", help="vary each key alone, instead of crossing them")
    parser.add_argument(
        "--jobs",
        type=parse_positive_int,
        metavar="N",
        help="concurrent runs, which may share a GPU (default: one per GPU or core)",
    )
    parser.add_argument(
        "--slurm",
        type=_parse_sbatch_options,
        nargs="?",
        const={},
        metavar="OPTIONS",
        help="run on Slurm, with sbatch's options, such as 'partition=gpu gpus-per-node=1'",
    )
    add_output_argument(parser, "for the runs, table.csv and report.html")


@contextmanager
def _raise_on_sigterm() -> Iterator[None]:
    """Unwind the stack at the first SIGTERM, which stops the jobs. A repeated one must not abort their checkpoints."""

    def handle_sigterm(signal_number: int, frame: object) -> None:
        signal.signal(signal.SIGTERM, lambda *_: None)
        raise Interrupted(signal_number, "the same command resumes the sweep")

    previous_handler = signal.signal(signal.SIGTERM, handle_sigterm)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous_handler)


def _print_rows(rows: list[Row]) -> None:
    labels = [" ".join(f"{key}={value}" for key, value in row.setting.items()) for row in rows]
    label_width = max(map(len, labels))
    for label, row in zip(labels, rows, strict=True):
        fields = [
            HEADLINES[metric].format(row.estimates[metric].mean) for metric in HEADLINES if metric in row.estimates
        ]
        if row.oracle_inputs:
            fields.append(f"with oracle {' and '.join(row.oracle_inputs)}")
        if row.status != "done":
            fields.append(row.status)
        print(f"{label:{label_width}}  {', '.join(fields)}")


def run(arguments: Namespace) -> None:
    from jointnet.sweep.grid import expand_grid, parse_grid

    grid = parse_grid(arguments.grid)
    settings = expand_grid(grid, arguments.seeds, arguments.one_at_a_time)
    from jointnet.sweep.local import run_locally
    from jointnet.sweep.plan import plan_cells
    from jointnet.sweep.run import REPORT_FILENAME, TABLE_FILENAME, Runner, run_sweep
    from jointnet.sweep.slurm import check_slurm, run_on_slurm
    from jointnet.train.config_loader import stack_configs

    directory = arguments.out
    runner: Runner = partial(run_locally, job_count=arguments.jobs)
    if arguments.slurm is not None:
        check_slurm()
        runner = partial(
            run_on_slurm, sweep_directory=directory, sbatch_options=arguments.slurm, job_count=arguments.jobs
        )
    base_values = stack_configs(arguments.configs, arguments.overrides)
    cells = plan_cells(base_values, settings, arguments.seeds, directory, arguments.overrides)
    with _raise_on_sigterm():
        rows = run_sweep(cells, grid, directory, runner)
    _print_rows(rows)
    print(f"Table:  {directory / TABLE_FILENAME}\nReport: {directory / REPORT_FILENAME}")
    if failures := [failure for row in rows for failure in row.failures.items()]:
        log_path, cause = failures[0]
        raise SweepRunsError(f"{len(failures)} run(s) failed, which the same command retries. {log_path}: {cause}")
    if unfinished_count := sum(row.unfinished_count for row in rows):
        raise SweepRunsError(f"trainer.max_time stopped {unfinished_count} run(s). The same command resumes them.")
