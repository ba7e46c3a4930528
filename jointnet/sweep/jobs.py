"""The `jointnet train` process of a run: starting it, and explaining how it ended."""

import os
import signal
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

from jointnet.sweep.cells import Run

ERROR_PREFIX = "jointnet: "
SIGNAL_NAMES = {int(member): member.name for member in signal.Signals}


class JobResult(NamedTuple):
    run: Run
    error: str | None
    """One line that names the cause, or None if the process exited with status 0."""


def build_train_command(run: Run) -> list[str]:
    config_path = run.config_path.resolve()
    return [sys.executable, "-m", "jointnet", "train", str(config_path), "--out", str(run.directory.resolve())]


class LoggedProcess(subprocess.Popen[bytes]):
    """A process that appends its output to a log, which may already hold the output of earlier attempts."""

    def __init__(self, argv: list[str], log_path: Path, environment: dict[str, str]) -> None:
        self._log_path = log_path
        with log_path.open("ab") as log_file:
            self._log_offset = log_file.tell()
            super().__init__(
                argv, stdin=subprocess.DEVNULL, stdout=log_file, stderr=log_file, env=os.environ | environment
            )

    def wait_for_error(self) -> str | None:
        """Wait for the process to end, and return the cause of its failure in one line, or None if it succeeded."""
        exit_status = self.wait()
        if exit_status == 0:
            return None
        if exit_status < 0:
            signal_name = SIGNAL_NAMES.get(-exit_status, str(-exit_status))
            hint = ", as when memory runs out. Lower --jobs or data.batch_seconds." if signal_name == "SIGKILL" else ""
            return f"killed by signal {signal_name}{hint}"
        lines = self._log_path.read_bytes()[self._log_offset :].decode("utf-8", "replace").strip().splitlines()
        error_lines = [line.removeprefix(ERROR_PREFIX) for line in lines if line.startswith(ERROR_PREFIX)]
        if error_lines:
            return error_lines[-1]
        return f"exit status {exit_status}: {lines[-1] if lines else 'nothing was written to the log'}"
