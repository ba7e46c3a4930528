"""Elementwise functions, changes of type, and new tensors."""

import math
from functools import partial
from typing import Any

import torch
from torch import Tensor

from jointnet.export.graph import Value, cast, op
from jointnet.export.numbers import floor_divide, variable
from jointnet.export.rules.shapes import listed
from jointnet.export.tracer import OPERATORS, REWRITES, value, vector

SAME_TYPE = "Abs Acos Asin Ceil Erf Exp Floor Log Neg Reciprocal Relu Round Sign Sin Sqrt Tanh MatMul Mul Pow".split()
RENAMED = {"maximum": "Max", "minimum": "Min", "bmm": "MatMul", "mm": "MatMul", "logical_not": "Not"}
LOGIC = {f"{prefix}{name.lower()}": name for name in ("And", "Or", "Xor") for prefix in ("", "logical_")}
COMPARISONS = {"eq": "Equal", "gt": "Greater", "ge": "GreaterOrEqual", "lt": "Less", "le": "LessOrEqual"}


def _plain(operator: str, result: Tensor, *operands: Any) -> Value:
    return op(operator, *(value(operand, result.dtype) for operand in operands))


def _compare(operator: str, result: Tensor, first: Tensor, second: Any) -> Value:
    return op(operator, *(value(operand, torch.result_type(first, second)) for operand in (first, second)))


def _add(operator: str, result: Tensor, first: Any, second: Any, alpha: float = 1) -> Value:
    scaled = value(second, result.dtype) if alpha == 1 else _plain("Mul", result, second, alpha)
    return op(operator, value(first, result.dtype), scaled)


OPERATORS |= {
    name: partial(_plain, operator) for name, operator in ({n.lower(): n for n in SAME_TYPE} | RENAMED | LOGIC).items()
}
OPERATORS |= {name: partial(_compare, operator) for name, operator in COMPARISONS.items()}
OPERATORS["isnan"] = lambda result, x: op("IsNaN", value(x))
OPERATORS |= {"add": partial(_add, "Add"), "sub": partial(_add, "Sub")}
REWRITES |= {
    "ne": lambda first, second: ~(first == second),
    "square": lambda x: x * x,
    "rsqrt": lambda x: x.sqrt().reciprocal(),
    "log10": lambda x: x.log() / math.log(10),
    "log2": lambda x: x.log() / math.log(2),
    "log1p": lambda x: (1 + x).log(),
    "logit": lambda x: (x / (1 - x)).log(),
    "sigmoid": lambda x: (1 + (-x).exp()).reciprocal(),  # onnxruntime's own gives 0 for small masks.
    "sinc": lambda x: torch.where(x == 0, 1, (math.pi * x).sin() / (math.pi * x)),
    "deg2rad": lambda x: x * (math.pi / 180),
    "rad2deg": lambda x: x * (180 / math.pi),
    "hypot": lambda x, y: (x * x + y * y).sqrt(),
    "isinf": lambda x: x.abs() == math.inf,
    "isfinite": lambda x: x.abs() < math.inf,
    "masked_fill": lambda x, mask, filling: torch.where(mask, filling, x).to(x.dtype),
    "addcmul": lambda x, first, second, value=1: x + value * first * second,
    "addmm": lambda x, first, second: x + first @ second,
    "lerp": lambda start, end, weight: start + weight * (end - start),
    "copy": lambda x, other: other.expand_as(x),
    "eye": lambda n, dtype=None, device=None: (torch.arange(n)[:, None] == torch.arange(n)).to(dtype or torch.float32),
}


@OPERATORS.of("to type_as float double long int bool clone detach contiguous cpu resolve_conj conj as_tensor")
def _converted(result: Tensor, x: Tensor, *_: Any, **__: Any) -> Value:
    return value(x, result.dtype)


@OPERATORS.of("item")
def _item(result: Any, x: Tensor) -> Any:
    scalar = op("Reshape", value(x, torch.float64 if x.is_floating_point() else torch.int64), vector([]))
    return variable(result, scalar)


@OPERATORS.of("div")
def _divide(result: Tensor, first: Any, second: Any, rounding_mode: str | None = None) -> Value:
    return _floor_divide(result, first, second) if rounding_mode == "floor" else _plain("Div", result, first, second)


@OPERATORS.of("floor_divide")
def _floor_divide(result: Tensor, first: Any, second: Any) -> Value:
    if result.is_floating_point():
        return op("Floor", _plain("Div", result, first, second))
    return floor_divide(value(first, result.dtype), value(second, result.dtype))


@OPERATORS.of("remainder")
def _remainder(result: Tensor, first: Any, second: Any) -> Value:
    whole = op("Mul", _floor_divide(result, first, second), value(second, result.dtype))
    return op("Sub", value(first, result.dtype), whole)


@OPERATORS.of("cos")
def _cosine(result: Tensor, x: Tensor) -> Value:
    """onnxruntime has no cosine in double precision."""
    return op("Sin", _plain("Add", result, x, math.pi / 2)) if x.dtype == torch.float64 else _plain("Cos", result, x)


@OPERATORS.of("atan")
def _arctangent(result: Tensor, x: Tensor) -> Value:
    return cast(op("Atan", value(x, torch.float32)), result.dtype)


@REWRITES.of("atan2")
def _angle(y: Tensor, x: Tensor) -> Tensor:
    angle = torch.where(y == 0, 0, (y / (x.abs())).atan())
    return torch.where(x < 0, torch.where(y < 0, -math.pi, math.pi) - angle, angle)


@REWRITES.of("nan_to_num")
def _finite(x: Tensor, nan: float = 0.0, posinf: float | None = None, neginf: float | None = None) -> Tensor:
    most = torch.finfo(x.dtype).max
    x = torch.where(x == math.inf, most if posinf is None else posinf, torch.where(x.isnan(), nan, x))
    return torch.where(x == -math.inf, -most if neginf is None else neginf, x)


@OPERATORS.of("clamp")
def _clamp(result: Tensor, x: Tensor, min: Any = None, max: Any = None) -> Value:
    raised = value(x, result.dtype) if min is None else _plain("Max", result, x, min)
    return raised if max is None else op("Min", raised, value(max, result.dtype))


@OPERATORS.of("where")
def _where(result: Tensor, condition: Tensor, first: Any, second: Any) -> Value:
    dtype = torch.int64 if result.dtype == torch.bool else result.dtype
    chosen = op("Where", value(condition), value(first, dtype), value(second, dtype))
    return chosen if dtype == result.dtype else cast(chosen, result.dtype)


@OPERATORS.of("einsum")
def _einsum(result: Tensor, equation: str, *operands: Any) -> Value:
    return op("Einsum", *map(value, listed(operands)), equation=equation.replace(" ", ""))


@OPERATORS.of("arange")
def _arange(result: Tensor, *bounds: Any, **_: Any) -> Value:
    start, end, step = (*((0, *bounds) if len(bounds) == 1 else bounds), 1)[:3]
    return _plain("Range", result, start, end, step)


@OPERATORS.of("full")
def _full(result: Tensor, shape: Any, fill_value: Any, **_: Any) -> Value:
    return op("Expand", value(fill_value, result.dtype), vector(shape))


@OPERATORS.of("full_like")
def _full_like(result: Tensor, x: Tensor, fill_value: Any, **_: Any) -> Value:
    return op("Expand", value(fill_value, result.dtype), op("Shape", value(x)))


def _enter_filled(name: str, filling: int) -> None:
    OPERATORS[name] = lambda result, *shape, **_: _full(result, listed(shape), filling)
    OPERATORS[f"new_{name}"] = lambda result, x, *shape, **_: _full(result, listed(shape), filling)
    OPERATORS[f"{name}_like"] = lambda result, x, **_: _full_like(result, x, filling)


for _name, _filling in {"zeros": 0, "ones": 1, "empty": 0}.items():
    _enter_filled(_name, _filling)
OPERATORS["new_full"] = lambda result, x, shape, fill_value, **_: _full(result, shape, fill_value)
