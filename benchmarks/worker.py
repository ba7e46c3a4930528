"""Serves one side of a benchmark. Both sides get the same thread count and the same process settings."""

import os
import pickle
import sys
import warnings
from importlib.metadata import version
from typing import Any

import torch
from measuring import measure_peak_bytes, measure_seconds
from rows import ROWS
from rows.row import Workload

from jointnet.cli.process import configure_process
from jointnet.layers.linear import linear

MIN_TIMED_SECONDS = 0.1
WARM_UP_CALL_COUNT = 3
"""On a GPU. A compiled call compiles, records its CUDA graphs and replays them in three calls."""


class Benchmark:
    def __init__(self, device: str) -> None:
        self.device = torch.device(device)
        self._contenders: dict[str, tuple[Workload, int]] = {}

    def list_versions(self) -> str:
        names = ["torch", "torchaudio", "espnet", "asteroid", "speechbrain", "pyroomacoustics", "nara-wpe", "torchrir"]
        return ", ".join(f"{name} {version(name)}" for name in names)

    def measure_peak_rates(self) -> dict[str, float]:
        """The best rates of a large float32 matrix product and of a large copy, which determine the floors."""
        matrix = torch.ones(2048, 2048, device=self.device)
        source, destination = torch.ones(2, 2**26, device=self.device)
        product_seconds = min(measure_seconds(lambda: linear(matrix, matrix), self.device) for _ in range(20))
        copy_seconds = min(measure_seconds(lambda: destination.copy_(source), self.device) for _ in range(6))
        return {"flop_per_second": 2 * 2048**3 / product_seconds, "bytes_per_second": 2 * source.nbytes / copy_seconds}

    def describe_row(self, name: str) -> dict[str, Any]:
        row = ROWS[name]
        return {
            "peers": list(row.peers),
            "unranked_peers": list(row.unranked_peers),
            "flop_count": row.flop_count,
            "byte_count": row.byte_count,
            "reports_memory": row.reports_memory,
        }

    def prepare_contender(self, row_name: str, contender: str) -> Any:
        """Set up and warm up a contender, and return its output."""
        row = ROWS[row_name]
        torch.manual_seed(0)
        workload = {"jointnet": row.jointnet, **row.peers, **row.unranked_peers}[contender](self.device)
        output = workload.compute_output()
        call_count = WARM_UP_CALL_COUNT if self.device.type == "cuda" else 1
        seconds = min(measure_seconds(workload.run, self.device) for _ in range(call_count))
        self._contenders[contender] = workload, max(1, int(MIN_TIMED_SECONDS / seconds))
        return output

    def compare_outputs(self, row_name: str, peer: str, actual: Any, expected: Any) -> str:
        return ROWS[row_name].compare_outputs(peer, actual, expected)

    def measure_memory(self, contender: str) -> int:
        return measure_peak_bytes(self._contenders[contender][0].run, self.device)

    def measure_time(self, contender: str) -> float:
        workload, repeat_count = self._contenders[contender]
        seconds = sum(measure_seconds(workload.run, self.device) for _ in range(repeat_count))
        return seconds / repeat_count / workload.item_count

    def clear_contenders(self) -> None:
        self._contenders.clear()


def main() -> None:
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # A library's output must not reach the pipe.
    warnings.simplefilter("ignore")
    configure_process()
    benchmark = Benchmark(sys.argv[1])
    while sys.stdin.buffer.peek(1):
        method, *arguments = pickle.load(sys.stdin.buffer)
        pickle.dump(getattr(benchmark, method)(*arguments), replies)
        replies.flush()


if __name__ == "__main__":
    main()
