"""Vary the direction, signal and CTC weights on AN4, and write RESULTS.md with its plot. Run again, it resumes."""

import argparse
from collections import defaultdict
from pathlib import Path
from statistics import median

from jointnet.evaluate.aggregation import HEADLINES, METRICS
from jointnet.io.atomic_write import read_rows
from jointnet.sweep.grid import settings_of
from jointnet.sweep.local import run_locally
from jointnet.sweep.plan import Cell, plan
from jointnet.sweep.run import plots, sweep
from jointnet.sweep.table import Row
from jointnet.train.config_loader import stack_configs

GRID = {"loss.doa": ["1", "0", "0.1"], "loss.signal": ["0.1", "0", "1"], "loss.ctc": ["1", "0", "5"]}


def markdown(header: list[str], lines: list[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(cells)} |" for cells in [header, ["--:"] * len(header), *lines])


def figure(row: Row, name: str) -> str:
    mean, _, high = row.estimates[name]
    change = row.differences.get(name)
    return f"{mean:.1f}" + (f" ± {high - mean:.1f}" if high else "") + (f" (p = {change.p:.3f})" if change else "")


def pulls(baseline: Cell) -> list[list[str]]:
    """Each gradient norm and cosine, as the median over the second half of the baseline's runs."""
    values = defaultdict(list)
    for run in baseline.runs:
        for row in read_rows(run.folder / "metrics.csv"):
            for column, value in row.items():
                if value and column.count("/") == 2 and 2 * int(row["step"]) > run.config.trainer["max_steps"]:
                    values[column].append(float(value))
    return [[*column.split("/"), f"{median(each):.2f}"] for column, each in values.items()]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other --key=value options go to every run.")
    parser.add_argument("an4", type=Path, help="the folder with AN4's train.csv")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--out", type=Path, default=Path("runs/loss_weights"))
    arguments, options = parser.parse_known_args()
    overrides = [("data.train", str(arguments.an4 / "train.csv")), *(each[2:].split("=", 1) for each in options)]
    base, out = stack_configs([str(Path(__file__).with_name("study.yaml"))], overrides), arguments.out
    cells = plan(base, settings_of(GRID, arguments.seeds, one_at_a_time=True), arguments.seeds, out)
    rows = sweep(cells, GRID, out, run_locally)
    if failed := [log for row in rows for log in row.failures]:
        raise SystemExit(f"A run failed: see {failed[0]}")
    (out / "weights.png").write_bytes(plots(rows, GRID)["against_keys"])
    scores = [[*row.setting.values(), *(figure(row, name) for name in HEADLINES)] for row in rows]
    parts = [
        "# Results",
        "Written by `run.py`; [README.md](README.md) has the method. The first row is the baseline.",
        markdown([*(f"`{key}`" for key in GRID), *(METRICS[name].heading for name in HEADLINES)], scores),
        "![Each metric against each weight](weights.png)",
        "## The baseline's gradients",
        markdown(["Measure", "Stage", "Terms", "Median"], pulls(cells[0])),
    ]
    (out / "RESULTS.md").write_text("\n\n".join(parts) + "\n", encoding="utf-8")
    print(parts[2])


if __name__ == "__main__":
    main()
