"""Time the classical localizers, extractors and features against other libraries on the same batch, on the CPU."""

import argparse
import pkgutil
from collections.abc import Callable
from importlib import import_module

import classical_rows
import torch
from measuring import measure_seconds

CPU = torch.device("cpu")


def measure_min_seconds(call: Callable[[], object], budget_seconds: float) -> float:
    """Repeat `call` for `budget_seconds`, and at least twice, since the first call may fill caches."""
    times = [measure_seconds(call, CPU)]
    while len(times) < 2 or sum(times[1:]) < budget_seconds:
        times.append(measure_seconds(call, CPU))
    return min(times)


def main() -> None:
    module_names = [module.name for module in pkgutil.iter_modules(classical_rows.__path__)]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=module_names, default=module_names)
    parser.add_argument("--seconds", type=float, default=0.2, help="how long to repeat each call for")
    arguments = parser.parse_args()
    print("| Task | Peer | jointnet, ms | Peer, ms | Ratio |\n|---|---|--:|--:|--:|")
    with torch.no_grad():
        for name in arguments.only:
            for task, peer, *calls in import_module(f"classical_rows.{name}").generate_rows():
                jointnet_ms, peer_ms = (1000 * measure_min_seconds(call, arguments.seconds) for call in calls)
                print(
                    f"| {task} | {peer} | {jointnet_ms:.1f} | {peer_ms:.1f} | {peer_ms / jointnet_ms:.1f} |", flush=True
                )


if __name__ == "__main__":
    main()
