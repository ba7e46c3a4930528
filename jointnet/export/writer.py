"""A traced graph as an ONNX file. What no output needs is left out, and what was computed twice is written once."""

from collections import ChainMap
from collections.abc import Iterable, Mapping
from hashlib import sha256
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from jointnet import __version__
from jointnet.export.graph import TYPES, Body, Node, Port, Value, ancestors

OPSET, IR_VERSION = 20, 9
EXTERNAL_BYTES = 2**20
"""Larger tensors go to a file beside the graph, which itself cannot exceed 2 GB."""
LEAST_ROUNDED = 4096
"""Layers of fewer weights stay in float: they cost little, and often carry a stage's decisions."""
LEVELS = 64
"""Rounded weights lie within ± this. More would overflow the 16-bit sums of CPUs without VNNI."""


class _Weights:
    def __init__(self, file: Path) -> None:
        self.file, self.tensors = file, dict[Any, TensorProto]()
        file.unlink(missing_ok=True)

    def name_of(self, array: np.ndarray) -> str:
        content = array.tobytes()
        key = array.dtype, array.shape, sha256(content).digest()
        if key not in self.tensors:
            is_small = len(content) < EXTERNAL_BYTES
            self.tensors[key] = numpy_helper.from_array(array) if is_small else self._external(array, content)
            self.tensors[key].name = f"w{len(self.tensors)}"
        return self.tensors[key].name

    def _external(self, array: np.ndarray, content: bytes) -> TensorProto:
        tensor = TensorProto(
            dims=array.shape, data_type=helper.np_dtype_to_tensor_dtype(array.dtype), data_location=TensorProto.EXTERNAL
        )
        with self.file.open("ab") as file:
            for key, value in {"location": self.file.name, "offset": file.tell(), "length": len(content)}.items():
                tensor.external_data.add(key=key, value=str(value))
            file.write(content)
        return tensor


class _Scope:
    """One graph or subgraph. `known` holds its own and the enclosing graphs' names, by node and by computation."""

    def __init__(self, weights: _Weights, int8: bool, numbers: Any, known: ChainMap) -> None:
        self.weights, self.int8, self.numbers, self.known = weights, int8, numbers, known
        self.nodes: list[onnx.NodeProto] = []

    def graph(self, inputs: Mapping[str, Port], outputs: Mapping[str, Port]) -> onnx.GraphProto:
        self.known.update({port.value.node: [name] for name, port in inputs.items()})
        for node in ancestors([port.value for port in outputs.values()], self.known.__contains__):
            self.known[node] = self._write(node)
        self.nodes += [helper.make_node("Identity", [self._name(port.value)], [name]) for name, port in outputs.items()]
        given, made = [
            [helper.make_tensor_value_info(name, TYPES[port.dtype], port.axes) for name, port in ports.items()]
            for ports in (inputs, outputs)
        ]
        return helper.make_graph(self.nodes, self._fresh(), given, made)

    def _fresh(self) -> str:
        return f"v{next(self.numbers)}"

    def _name(self, value: Value | None) -> str:
        return "" if value is None else self.known[value.node][value.index]

    def _subgraph(self, body: Body) -> onnx.GraphProto:
        inputs, outputs = ({self._fresh(): port for port in ports} for ports in (body.inputs, body.outputs))
        return _Scope(self.weights, self.int8, self.numbers, self.known.new_child()).graph(inputs, outputs)

    def _add(self, operator: str, inputs: Iterable[str], outputs: int = 1, **attributes: Any) -> list[str]:
        key = operator, tuple(inputs), outputs, repr(attributes)
        if key not in self.known or operator in ("If", "Loop"):
            given = {
                name: self._subgraph(attribute) if isinstance(attribute, Body) else attribute
                for name, attribute in attributes.items()
            }
            self.known[key] = [self._fresh() for _ in range(outputs)]
            self.nodes.append(helper.make_node(operator, key[1], self.known[key], **given))
        return self.known[key]

    def _write(self, node: Node) -> list[str]:
        inputs = list(map(self._name, node.inputs))
        if node.operator == "Constant":
            return [self.weights.name_of(node.attributes["value"])]
        if node.operator == "Layer":
            return self._layer(inputs[0], node.attributes["weight"])
        return self._add(node.operator, inputs, node.outputs, **node.attributes)

    def _layer(self, values: str, weight: np.ndarray) -> list[str]:
        """For weights (input, output). In int8 each output has its own step, and values are rounded as they come."""
        if not self.int8 or weight.size < LEAST_ROUNDED:
            return self._add("MatMul", [values, self.weights.name_of(weight)])
        steps = np.maximum(np.abs(weight).max(0) / LEVELS, np.finfo(np.float32).tiny)
        rounded, step, zero = self._add("DynamicQuantizeLinear", [values], 3)
        sums = self._add(
            "MatMulInteger", [rounded, self.weights.name_of((weight / steps).round().astype(np.int8)), zero]
        )
        scale = self._add("Mul", [step, self.weights.name_of(steps)])
        return self._add("Mul", [*self._add("Cast", sums, to=TensorProto.FLOAT), *scale])


def write_graph(path: Path, inputs: Mapping[str, Port], outputs: Mapping[str, Port], int8: bool = False) -> None:
    weights = _Weights(path.with_suffix(".weights"))
    graph = _Scope(weights, int8, count(), ChainMap()).graph(inputs, outputs)
    graph.name = path.stem
    graph.initializer.extend(weights.tensors.values())
    about = {"producer_name": "jointnet", "producer_version": __version__, "ir_version": IR_VERSION}
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", OPSET)], **about), path)
