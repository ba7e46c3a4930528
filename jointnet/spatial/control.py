"""Data-dependent and size-dependent control flow, in forms that the ONNX export can trace.

The export traces a single forward pass, so a Python `if` would record one branch and a Python `for` a fixed iteration
count. Outside an export, these functions behave as the plain Python statements.
"""

from collections.abc import Callable, Sequence
from functools import wraps
from typing import Any, ParamSpec, TypeVar

import torch
from torch import Tensor
from torch.overrides import handle_torch_function, has_torch_function_unary

P = ParamSpec("P")
R = TypeVar("R")
Carry = TypeVar("Carry")
"""Loop state: tensors, optionally nested in tuples. Shapes may change between iterations, dtypes may not."""


def primitive(function: Callable[P, R]) -> Callable[P, R]:
    """Trace `function` as a single operation. Its name is the key of its ONNX rule in `jointnet.export`."""

    @wraps(function)
    def wrapper(*args: P.args, **kwargs: P.kwargs) -> R:
        if has_torch_function_unary(None):  # True only while a TorchFunctionMode is active.
            return handle_torch_function(wrapper, (None,), *args, **kwargs)
        return function(*args, **kwargs)

    return wrapper


@primitive
def is_exporting() -> bool:
    return False


def shortcut(condition: Tensor | bool) -> bool:
    """Evaluate the condition of a fast path or an input check. False during an export.

    Under `torch.compile` a tensor condition is false too, since reading it would break the graph.
    """
    if isinstance(condition, Tensor) and torch.compiler.is_compiling():
        return False
    return not is_exporting() and bool(condition)


def longest(lengths: Tensor) -> Any:
    """Return the maximum of `lengths` as a Python number. Unlike `int`, `item` keeps it symbolic during an export."""
    return lengths.max().item()


@primitive
def if_else(condition: Tensor, then: Callable[[], R], otherwise: Callable[[], R]) -> R:
    """Run one of two branches. Both must return tensors of the same dtypes, optionally nested in tuples."""
    return then() if condition else otherwise()


def _stack_outputs(step_outputs: list[Sequence[Tensor]]) -> list[Tensor]:
    return [torch.stack(values) for values in zip(*step_outputs, strict=True)]


@primitive
def repeat_while(
    step: Callable[[Carry], tuple[Carry, Sequence[Tensor], Tensor]], carry: Carry
) -> tuple[Carry, list[Tensor]]:
    """Run a do-while loop, where `step(carry)` returns the next carry, its outputs and the continuation condition.

    Returns the final carry, and every output stacked over the iterations along a new first axis.
    """
    step_outputs = []
    while True:
        carry, outputs, should_continue = step(carry)
        step_outputs.append(outputs)
        if not should_continue:
            return carry, _stack_outputs(step_outputs)


@primitive
def scan(
    step: Callable[..., tuple[Carry, Sequence[Tensor]]], carry: Carry, *sequences: Tensor
) -> tuple[Carry, list[Tensor]]:
    """Loop over the first axis of `sequences`, where `step(carry, *rows)` returns the next carry and its outputs.

    Returns the final carry, and every output stacked over the iterations along a new first axis.
    """
    step_outputs = []
    for rows in zip(*sequences, strict=True):
        carry, outputs = step(carry, *rows)
        step_outputs.append(outputs)
    return carry, _stack_outputs(step_outputs)
