"""Progress bars, on stderr."""

from collections.abc import Iterable, Iterator
from contextlib import nullcontext
from contextvars import ContextVar
from typing import TypeVar

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

T = TypeVar("T")
_ACTIVE_BAR: ContextVar[Progress | None] = ContextVar("active_bar", default=None)


def create_progress_bar() -> Progress:
    """Return a bar whose tasks need a `note` field. It is disabled unless stderr is a terminal."""
    console = Console(stderr=True)
    return Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(20),
        MofNCompleteColumn(),
        TimeRemainingColumn(),
        TextColumn("{task.fields[note]}", markup=False),
        console=console,
        transient=True,
        redirect_stdout=console.is_terminal and Console().is_terminal,
        refresh_per_second=2,
        disable=not console.is_terminal,
    )


def track_progress(items: Iterable[T], description: str) -> Iterator[T]:
    """Iterate with a progress bar. A nested loop adds a line to the enclosing loop's display."""
    outer_bar = _ACTIVE_BAR.get()
    with nullcontext(outer_bar) if outer_bar else create_progress_bar() as bar:
        _ACTIVE_BAR.set(bar)
        task = bar.add_task(description, total=None, note="")
        try:
            yield from bar.track(items, task_id=task)
        finally:
            bar.remove_task(task)
            _ACTIVE_BAR.set(outer_bar)
