"""Run queues of Python commands in parallel, with the CPU cores divided equally among the queues."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

Command = list[str]
"""The arguments that follow `python`."""


def run_job_queues(*queues: list[Command]) -> None:
    """Run each queue's commands in order. A failure stops its queue, and then exits with the command's status."""
    thread_count = max(1, (os.cpu_count() or 1) // len(queues))
    environment = os.environ | {"OMP_NUM_THREADS": str(thread_count)}

    def run_queue(queue: list[Command]) -> None:
        for command in queue:
            process = subprocess.run([sys.executable, *command], env=environment, stdin=subprocess.DEVNULL)
            if process.returncode:
                raise SystemExit(process.returncode)

    with ThreadPoolExecutor() as pool:
        list(pool.map(run_queue, queues))
