"""The branches and loops of `spatial.control` as ONNX's If and Loop. Their rules are given no result."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from jointnet.export.graph import Body, Value, now, ops
from jointnet.export.tracer import OPERATORS, Tracer, as_input, bind, port, value
from jointnet.export.trees import refilled, tensors_in
from jointnet.spatial.control import repeat_while

OPERATORS["is_exporting"] = lambda: True


def _standing_for(tree: Any, values: Sequence[Value]) -> Any:
    tensors = [bind(tensor.clone(), made) for tensor, made in zip(tensors_in(tree), values, strict=True)]
    with Tracer():
        return refilled(tree, tensors)


def _branch(compute: Callable[[], Any]) -> tuple[Any, Body]:
    start = now()
    with Tracer():
        tensors = tensors_in(result := compute())
    return result, Body(start, [], list(map(port, tensors)))


@OPERATORS.of("if_else")
def _if_else(condition: Tensor, then: Callable[[], Any], otherwise: Callable[[], Any]) -> Any:
    (first, yes), (second, no) = _branch(then), _branch(otherwise)
    values = ops(len(yes.outputs), "If", value(condition), then_branch=yes, else_branch=no)
    return _standing_for(first if condition else second, values)


@OPERATORS.of("repeat_while")
def _repeat_while(step: Callable, carry: Any) -> Any:
    with Tracer():
        first = tensors_in(carry)
    start = now()
    inputs = [as_input(tensor) for tensor in (torch.tensor(0), torch.tensor(True), *first)]
    with Tracer():
        after, outputs, goes_on = step(refilled(carry, inputs[2:]))
        tensors = tensors_in([goes_on, after, outputs])
    body = Body(start, list(map(port, inputs)), list(map(port, tensors)))
    values = ops(len(tensors) - 1, "Loop", None, value(True, torch.bool), *map(value, first), body=body)
    return _standing_for(repeat_while(step, carry), values)


@OPERATORS.of("scan")
def _scan(step: Callable, carry: Any, *sequences: Tensor) -> Any:
    def turn(before: tuple[Tensor, Any]) -> tuple[tuple[Tensor, Any], Sequence[Tensor], Tensor]:
        index, after = before
        after, outputs = step(after, *(sequence[index] for sequence in sequences))
        return (index + 1, after), outputs, index + 1 < turns

    with Tracer():
        turns = len(sequences[0])
        (_, last), outputs = repeat_while(turn, (torch.tensor(0), carry))
    return last, outputs
