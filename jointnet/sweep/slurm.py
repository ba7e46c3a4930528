"""Running a sweep as Slurm job arrays, through submitit."""

import subprocess
import time
from collections import defaultdict
from collections.abc import Collection, Generator, Sequence
from importlib.util import find_spec
from pathlib import Path
from shutil import which
from typing import Any

from jointnet.sweep.cells import Run
from jointnet.sweep.jobs import JobResult, LoggedProcess, build_train_command
from jointnet.utils.errors import UserError

DEFAULT_SBATCH_OPTIONS = {"job_name": "jointnet", "time": "24:00:00"}
POLL_SECONDS = 2
MAX_REQUEUE_COUNT = 100


def check_slurm() -> None:
    if find_spec("submitit") is None:
        raise UserError("--slurm: submitit is not installed. Install jointnet's extra 'slurm'.")
    if which("sbatch") is None:
        raise UserError("--slurm: there is no sbatch on this machine. Start the sweep from the cluster's login node.")


class TrainTask:
    """The callable that each rank of a job executes. It returns the cause of a failure, or None."""

    def __call__(self, argv: list[str], log_path: Path) -> str | None:
        return LoggedProcess(argv, log_path, {}).wait_for_error()

    def checkpoint(self, *arguments: Any) -> Any:
        """submitit calls this before a time limit or a preemption, and requeues the result. The run then resumes."""
        from submitit.helpers import DelayedSubmission

        return DelayedSubmission(self, *arguments)


def read_job_error(job: Any) -> str | None:
    """The cause of an ended submitit job's failure in one line, or None if all its ranks succeeded."""
    tasks = [job.task(index) for index in range(job.num_tasks)]
    # A task that Slurm killed has written no result, and `exception` and `results` would wait for one.
    if all(task.paths.result_pickle.exists() for task in tasks) and job.exception() is None:
        return next(filter(None, job.results()), None)
    stderr_lines = (tasks[0].stderr() or "").strip().splitlines()
    return ": ".join([f"Slurm job {job.job_id} was killed or cancelled", *stderr_lines[-1:]])


def run_on_slurm(
    runs: Sequence[Run], sweep_directory: Path, sbatch_options: dict[str, str], job_count: int | None = None
) -> Generator[JobResult, None, None]:
    """Yield each job's result as it ends. Closing the generator cancels the remaining jobs."""
    import submitit

    executor = submitit.SlurmExecutor(sweep_directory / "slurm", max_num_timeout=MAX_REQUEUE_COUNT)
    # submitit spells its defaults with underscores, and a hyphenated key would not replace them.
    options = DEFAULT_SBATCH_OPTIONS | {key.replace("-", "_"): value for key, value in sbatch_options.items()}
    runs_by_shape = defaultdict(list)
    for run in runs:
        runs_by_shape[run.config.trainer.get("num_nodes", 1), run.device_count].append(run)
    runs_by_job: dict[Any, Run] = {}
    try:
        for (node_count, device_count), array_runs in runs_by_shape.items():
            executor.update_parameters(
                nodes=node_count,
                ntasks_per_node=device_count,
                array_parallelism=job_count or len(array_runs),
                additional_parameters=options,
            )
            commands = [build_train_command(run) for run in array_runs]
            jobs = executor.map_array(TrainTask(), commands, [run.log_path.resolve() for run in array_runs])
            runs_by_job |= dict(zip(jobs, array_runs, strict=True))
        while runs_by_job:
            time.sleep(POLL_SECONDS)
            for job in _list_ended_jobs(runs_by_job):
                yield JobResult(runs_by_job.pop(job), read_job_error(job))
    except submitit.core.utils.FailedJobError as error:
        raise UserError(f"--slurm: {' '.join(str(error).split())}") from None
    finally:
        for job in runs_by_job:
            job.cancel(check=False)


def _list_ended_jobs(jobs: Collection[Any]) -> list[Any]:
    """The jobs that squeue no longer lists. submitit would poll sacct, which many small clusters lack, forever."""
    squeue = subprocess.run(["squeue", "--me", "--array", "--noheader", "--format=%i"], capture_output=True, text=True)
    queued_ids = set(squeue.stdout.split())
    return [job for job in jobs if squeue.returncode == 0 and job.job_id not in queued_ids]
