"""An ONNX graph while it is traced: nodes that point at their inputs, and belong to no list yet."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from itertools import count
from typing import Any, NamedTuple

import numpy as np
import torch
from onnx import TensorProto

TYPES = {
    torch.bool: TensorProto.BOOL,
    torch.int32: TensorProto.INT32,
    torch.int64: TensorProto.INT64,
    torch.float32: TensorProto.FLOAT,
    torch.float64: TensorProto.DOUBLE,
}
now = count().__next__
"""A clock that orders the nodes."""


@dataclass(frozen=True, eq=False)
class Node:
    """Besides ONNX's operators there are `Input`, and `Layer`: a product with learned weights, which int8 rounds."""

    operator: str
    inputs: Sequence["Value | None"]
    attributes: dict[str, Any]
    outputs: int = 1
    time: int = field(default_factory=now)

    @property
    def needs(self) -> list["Value"]:
        """Its inputs, and what its subgraphs read from outside."""
        outer = [value for body in self.attributes.values() if isinstance(body, Body) for value in body.outer]
        return [*filter(None, self.inputs), *outer]


@dataclass(frozen=True)
class Value:
    node: Node
    index: int = 0


class Port(NamedTuple):
    """An input or output of a graph. Each axis has a size, a name, or neither."""

    value: Value
    dtype: torch.dtype
    axes: Sequence[int | str | None]


class Body:
    """A branch, or one turn of a loop. It holds the nodes made after `start`."""

    def __init__(self, start: int, inputs: Sequence[Port], outputs: Sequence[Port]) -> None:
        self.inputs, self.outputs, results = inputs, outputs, [output.value for output in outputs]
        inner = ancestors(results, lambda node: node.time < start)
        self.outer = [
            dependency
            for dependency in (*results, *(v for n in inner for v in n.needs))
            if dependency.node.time < start
        ]


def ancestors(values: Iterable[Value], is_given: Callable[[Node], bool]) -> list[Node]:
    """The nodes that compute those values from the given nodes, in order."""
    visited, pending = set[Node](), [root.node for root in values]
    while pending:
        if (node := pending.pop()) not in visited and not is_given(node):
            visited.add(node)
            pending += [dependency.node for dependency in node.needs]
    return sorted(visited, key=lambda node: node.time)


def op(operator: str, *inputs: Value | None, **attributes: Any) -> Value:
    return Value(Node(operator, inputs, attributes))


def ops(outputs: int, operator: str, *inputs: Value | None, **attributes: Any) -> list[Value]:
    node = Node(operator, inputs, attributes, outputs)
    return [Value(node, index) for index in range(outputs)]


def constant(values: Any) -> Value:
    return op("Constant", value=np.asarray(values))


def cast(value: Value, dtype: torch.dtype) -> Value:
    return op("Cast", value, to=TYPES[dtype])
