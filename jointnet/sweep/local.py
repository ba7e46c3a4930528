"""Running a sweep on this machine: a process per run, with its assigned GPUs and a fraction of the cores."""

import logging
import os
import subprocess
import time
from collections import deque
from collections.abc import Collection, Generator, Sequence
from contextlib import suppress

import psutil
import torch

from jointnet.sweep.cells import Run
from jointnet.sweep.jobs import JobResult, LoggedProcess, build_train_command

log = logging.getLogger(__name__)

MEMORY_BYTES_PER_RUN = 3 * 2**30
POLL_SECONDS = 0.1
CHECKPOINT_TIMEOUT_SECONDS = 300


def allocate_job_slots(runs: Sequence[Run], job_count: int | None) -> list[dict[str, str]]:
    """The environment variables of each concurrent job. With more jobs than GPUs, these are assigned round-robin."""
    device_count = max(run.device_count for run in runs)
    core_count = torch.get_num_threads()
    is_cpu_only = all(run.config.trainer.get("accelerator") == "cpu" for run in runs)
    gpu_count = 0 if is_cpu_only else torch.cuda.device_count()
    gpu_ids = os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(gpu_count)))).split(",")
    gpu_groups = [
        ",".join(gpu_ids[start : start + device_count])
        for start in range(0, gpu_count - device_count + 1, device_count)
    ]
    cpu_capacity = min(core_count, psutil.virtual_memory().available // MEMORY_BYTES_PER_RUN) // device_count
    job_count = min(len(runs), job_count or len(gpu_groups) or max(1, cpu_capacity))
    threads = {"OMP_NUM_THREADS": str(max(1, core_count // (job_count * device_count)))}
    if not gpu_groups:
        return [threads] * job_count
    return [threads | {"CUDA_VISIBLE_DEVICES": gpu_groups[index % len(gpu_groups)]} for index in range(job_count)]


def run_locally(runs: Sequence[Run], job_count: int | None = None) -> Generator[JobResult, None, None]:
    """Yield each job's result as it ends. Closing the generator checkpoints and stops the running jobs."""
    pending_runs = deque(runs)
    free_slots = allocate_job_slots(runs, job_count)
    running_jobs: dict[LoggedProcess, tuple[Run, dict[str, str]]] = {}
    try:
        while pending_runs or running_jobs:
            while pending_runs and free_slots:
                run = pending_runs.popleft()
                slot = free_slots.pop()
                running_jobs[LoggedProcess(build_train_command(run), run.log_path, slot)] = run, slot
            time.sleep(POLL_SECONDS)
            for process in [process for process in running_jobs if process.poll() is not None]:
                run, slot = running_jobs.pop(process)
                free_slots.append(slot)
                yield JobResult(run, process.wait_for_error())
    finally:
        if running_jobs:
            _stop_processes(running_jobs)


def _stop_processes(processes: Collection[LoggedProcess]) -> None:
    """Send SIGTERM, at which a run saves a checkpoint. Kill what remains after the timeout or at Ctrl-C."""
    deadline = time.monotonic() + CHECKPOINT_TIMEOUT_SECONDS
    try:
        for process in processes:
            process.terminate()
        log.info("Waiting for %d run(s) to save a checkpoint. Press Ctrl-C to kill them.", len(processes))
        for process in processes:
            with suppress(subprocess.TimeoutExpired):
                process.wait(deadline - time.monotonic())
    finally:
        for process in processes:
            _kill_process_tree(process)


def _kill_process_tree(process: LoggedProcess) -> None:
    """Kill a run's process with its other ranks and its data loader workers."""
    if process.poll() is None:
        parent = psutil.Process(process.pid)
        for member in [*parent.children(recursive=True), parent]:
            with suppress(psutil.NoSuchProcess):
                member.kill()
    process.wait()
