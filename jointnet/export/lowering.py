"""Tracing one program into a graph."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import NamedTuple

import torch

from jointnet.export import rules  # noqa: F401  (it fills the tracer's tables)
from jointnet.export.graph import Port
from jointnet.export.numbers import variable_builtins
from jointnet.export.programs import AXES, Program, Tensors
from jointnet.export.tracer import Tracer, as_input, port
from jointnet.export.trees import refilled, tensors_in
from jointnet.spatial.control import if_else


class Traced(NamedTuple):
    inputs: Mapping[str, Port]
    outputs: Mapping[str, Port]


@contextmanager
def tracing() -> Iterator[None]:
    with torch.no_grad(), variable_builtins(), Tracer():
        yield


def _trace_stateful(program: Program, example: Tensors, inputs: Tensors) -> tuple[Tensors, Tensors]:
    """A stream's first call has no state and takes other code paths, so it is traced as a separate branch."""
    with torch.no_grad():
        state = program.run(example, None)[1]
    state_inputs = {f"state{index}": as_input(tensor) for index, tensor in enumerate(tensors_in(state))}
    is_first = as_input(torch.tensor(False))
    with tracing():
        outputs, next_state = if_else(
            is_first,
            lambda: program.run(inputs, None),
            lambda: program.run(inputs, refilled(state, state_inputs.values())),
        )
        outputs |= {f"next_{name}": tensor for name, tensor in zip(state_inputs, tensors_in(next_state), strict=True)}
    return {**inputs, "first": is_first, **state_inputs}, outputs


def lower(program: Program, example: Tensors) -> Traced:
    inputs = {name: as_input(tensor) for name, tensor in example.items()}
    if program.chunk_samples is None:
        with tracing():
            outputs = program.run(inputs, None)[0]
    else:
        inputs, outputs = _trace_stateful(program, example, inputs)
    return Traced(
        {name: port(tensor, AXES.get(name)) for name, tensor in inputs.items()},
        {name: port(tensor) for name, tensor in outputs.items()},
    )
