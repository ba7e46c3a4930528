"""Regional compilation: `torch.compile` on the dense, real-valued parts of a training step.

Inductor generates no code for complex operators, and the stages branch on host-side lengths, so the whole forward pass
gains less than it costs to compile. A region is compiled once, with dynamic shapes, for all layers that call it.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache, wraps
from typing import Any, Literal, ParamSpec, TypeVar

import torch

P = ParamSpec("P")
R = TypeVar("R")
Mode = Literal["default", "reduce-overhead"]

_mode: ContextVar[Mode | None] = ContextVar("compilation_mode", default=None)


@contextmanager
def compile_regions(use_cuda_graphs: bool = False) -> Iterator[None]:
    """Run every `dense_region` compiled, for one forward pass. CUDA graphs are recorded once per distinct shape."""
    if use_cuda_graphs:
        torch.compiler.cudagraph_mark_step_begin()
    token = _mode.set("reduce-overhead" if use_cuda_graphs else "default")
    try:
        yield
    finally:
        _mode.reset(token)


def get_compilation_mode() -> Mode | None:
    """Return the mode in which regions are compiled, or None if they are not, or if the caller is being traced."""
    return None if torch.compiler.is_compiling() else _mode.get()


@cache
def _compile(function: Callable[..., Any], mode: Mode) -> Callable[..., Any]:
    return torch.compile(function, dynamic=True, mode=mode)


def dense_region(function: Callable[P, R]) -> Callable[P, R]:
    """Mark a function of real tensors, free of host reads, as one that `compile_regions` compiles."""

    @wraps(function)
    def wrapper(*args: P.args, **kwargs: P.kwargs) -> R:
        mode = get_compilation_mode()
        return (function if mode is None else _compile(function, mode))(*args, **kwargs)

    return wrapper
