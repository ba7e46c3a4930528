"""Time jointnet and its peers, interleaved in one run, after checking that all compute the same result.

`python benchmarks/run.py --json FILE` writes {row: fastest peer's time / jointnet's}. See docs/performance.md.
"""

import argparse
import json
import os
import statistics
import time
from dataclasses import dataclass
from pathlib import Path

from environments import Worker, ensure_peer_environment, ensure_project_environment

CPU_ROWS = [
    "rooms",
    "mvdr",
    "srp",
    "wpe",
    "transducer",
    "transducer_pruned",
    "conformer",
    "conformer_equal_lengths",
    "train_step",
]
GPU_ROWS = [*CPU_ROWS, "train_step_large", "train_step_large_compiled"]
JOINTNET = "jointnet"
MIN_ROUND_COUNT = 5
MAX_ROUND_COUNT = 25
SECONDS_PER_ROW = 12


@dataclass
class Result:
    row: str
    seconds: dict[str, float]
    peers: list[str]
    floor_seconds: float
    notes: list[str]

    @property
    def ratio(self) -> float:
        return min(self.seconds[name] for name in self.peers) / self.seconds[JOINTNET]

    def format_table_row(self) -> str:
        times = {name: f"{1000 * seconds:,.1f}" for name, seconds in self.seconds.items()}
        peers = ", ".join(f"{name} {text}" for name, text in times.items() if name != JOINTNET)
        floor = f"{1000 * self.floor_seconds:,.2f}"
        return f"| `{self.row}` | {times[JOINTNET]} | {peers} | **{self.ratio:.1f}x** | {floor} |"


def measure_row(row: str, project_worker: Worker, peer_worker: Worker, rates: dict[str, float]) -> Result:
    description = project_worker.call("describe_row", row)
    peers = description["peers"]
    workers = {JOINTNET: project_worker} | dict.fromkeys(peers + description["unranked_peers"], peer_worker)
    outputs = {name: worker.call("prepare_contender", row, name) for name, worker in workers.items()}
    notes = [
        f"{name}: {project_worker.call('compare_outputs', row, name, outputs[JOINTNET], outputs[name])}"
        for name in peers
    ]
    if description["reports_memory"]:
        peaks = (f"{name} {worker.call('measure_memory', name) / 1e6:.0f} MB" for name, worker in workers.items())
        notes.append(f"peak memory: {', '.join(peaks)}")
    times: dict[str, list[float]] = {name: [] for name in workers}
    start_time = time.monotonic()
    for round_index in range(MAX_ROUND_COUNT):
        if round_index >= MIN_ROUND_COUNT and time.monotonic() - start_time > SECONDS_PER_ROW:
            break
        for name, worker in workers.items():
            time.sleep(0.02)  # The other process's threads spin briefly before they sleep.
            times[name].append(worker.call("measure_time", name))
    project_worker.call("clear_contenders")
    peer_worker.call("clear_contenders")
    floor_seconds = max(
        description["flop_count"] / rates["flop_per_second"], description["byte_count"] / rates["bytes_per_second"]
    )
    medians = {name: statistics.median(samples) for name, samples in times.items()}
    return Result(row, medians, peers, floor_seconds, notes)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", type=Path, metavar="FILE")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--threads", type=int, default=os.cpu_count())
    parser.add_argument("--rows", nargs="+", choices=GPU_ROWS, help="default: all, on a CPU without the large steps")
    arguments = parser.parse_args()
    rows = arguments.rows or (CPU_ROWS if arguments.device == "cpu" else GPU_ROWS)

    project_python = ensure_project_environment()
    peer_python = ensure_peer_environment(project_python)
    options = arguments.device, arguments.threads
    with Worker(project_python, *options) as project_worker, Worker(peer_python, *options) as peer_worker:
        rates = project_worker.call("measure_peak_rates")
        print(
            f"{arguments.device}, {arguments.threads} threads: {rates['flop_per_second'] / 1e9:.0f} GFLOP/s, "
            f"{rates['bytes_per_second'] / 1e9:.0f} GB/s. {peer_worker.call('list_versions')}\n"
        )
        print("| Row | jointnet, ms | Peers, ms | Ratio | Floor, ms |\n|---|--:|---|--:|--:|")
        results = []
        for row in rows:
            results.append(measure_row(row, project_worker, peer_worker, rates))
            print(results[-1].format_table_row(), flush=True)
    print("", *(f"- `{result.row}`, {note}" for result in results for note in result.notes), sep="\n")
    if arguments.json:
        ratios = {result.row: round(result.ratio, 2) for result in results}
        arguments.json.write_text(json.dumps(ratios, indent=1) + "\n")


if __name__ == "__main__":
    main()
