"""The exceptions that end a command with one line, and helpers for their messages."""

import re
import signal
from collections.abc import Iterable, Sequence
from difflib import get_close_matches

OUT_OF_MEMORY_PATTERN = r"out of memory|can't allocate memory|not enough memory|_ALLOC_FAILED|bad_alloc"


class UserError(ValueError):
    """Invalid input. The message names the file or key, the cause and the remedy."""


class SweepRunsError(RuntimeError):
    """Some runs of a sweep failed. The others have finished, and the table is written."""


class ResourceError(RuntimeError):
    """The machine lacks a resource, such as memory. The message names the setting to lower."""


class Interrupted(BaseException):
    """A signal stopped the command. Like `KeyboardInterrupt`, it passes through `except Exception`."""

    def __init__(self, signal_number: int, outcome: str = "") -> None:
        super().__init__(f"stopped by {signal.Signals(signal_number).name}{outcome and ': '}{outcome}.")
        self.exit_status = 128 + signal_number


def is_out_of_memory(error: BaseException) -> bool:
    """Torch reports a failed allocation on the CPU, in cuBLAS or in cuFFT as a plain `RuntimeError`."""
    is_torch_error = isinstance(error, RuntimeError) and re.search(OUT_OF_MEMORY_PATTERN, str(error), re.IGNORECASE)
    return isinstance(error, MemoryError) or bool(is_torch_error) or type(error).__name__ == "OutOfMemoryError"


def suggest_closest_name(name: object, choices: Iterable[str]) -> str:
    """Return the hint for an unknown name: the closest choice, or else all choices."""
    known_names = sorted(choices)
    matches = get_close_matches(str(name), known_names, n=1)
    return f"Did you mean '{matches[0]}'?" if matches else f"Choose from: {', '.join(known_names)}."


def format_truncated_list(names: Sequence[object], limit: int = 5) -> str:
    """Join the first `limit` names, followed by the number of those omitted."""
    suffix = f" and {len(names) - limit} more" if len(names) > limit else ""
    return ", ".join(map(str, names[:limit])) + suffix
