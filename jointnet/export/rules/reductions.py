"""Sums, extremes and orders along axes."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from jointnet.export.graph import Value, cast, op, ops
from jointnet.export.rules.shapes import listed
from jointnet.export.tracer import OPERATORS, REWRITES, size, value, vector

REDUCTIONS = {"sum": "Sum", "mean": "Mean", "prod": "Prod", "amax": "Max", "amin": "Min", "any": "Max", "all": "Min"}


def _reduce(operator: str, result: Tensor, x: Tensor, dim: Any = None, keepdim: bool = False, **_: Any) -> Value:
    dtype = torch.float32 if result.dtype == torch.bool else result.dtype
    axes = None if dim is None else value([axis % x.ndim for axis in listed([dim])])
    reduced = op(f"Reduce{operator}", value(x, dtype), axes, keepdims=int(keepdim))
    return reduced if dtype == result.dtype else cast(reduced, result.dtype)


def _as_float(x: Tensor) -> Value:
    return value(x, x.dtype if x.is_floating_point() else torch.float64)


def _place(operator: str, result: Tensor, x: Tensor, dim: int, keepdim: bool = False) -> Value:
    return op(operator, _as_float(x), axis=dim, keepdims=int(keepdim))


def _extreme(kind: str, x: Tensor, dim: Any = None, keepdim: bool = False) -> Any:
    if dim is None or isinstance(dim, Tensor):
        return getattr(x, f"a{kind}")() if dim is None else getattr(x, f"{kind}imum")(dim)
    indices = getattr(x.int() if x.dtype == torch.bool else x, f"arg{kind}")(dim, keepdim)
    return getattr(torch.return_types, kind)((getattr(x, f"a{kind}")(dim, keepdim), indices))


@OPERATORS.of("topk")
def _top(result: Any, x: Tensor, k: int, dim: int = -1, largest: bool = True) -> list[Value]:
    """Equal values keep their order."""
    return ops(2, "TopK", value(x), vector([k]), axis=dim, largest=int(largest))


@OPERATORS.of("sort")
def _sort(result: Any, x: Tensor, dim: int = -1, descending: bool = False, stable: bool = True) -> list[Value]:
    return _top(result, x, size(x, dim), dim, descending)


def _normalized(operator: str, result: Tensor, x: Tensor, dim: int, **_: Any) -> Value:
    return op(operator, value(x, result.dtype), axis=dim)


@REWRITES.of("norm linalg_vector_norm")
def _norm(x: Tensor, p: Any = 2, dim: Any = None, keepdim: bool = False, dtype: None = None) -> Tensor:
    return x.square().sum(dim, keepdim).sqrt() if p in (2, "fro") else NotImplemented


OPERATORS |= {name: partial(_reduce, operator) for name, operator in (REDUCTIONS | {"logsumexp": "LogSumExp"}).items()}
OPERATORS |= {
    "argmax": partial(_place, "ArgMax"),
    "argmin": partial(_place, "ArgMin"),
    "argsort": lambda *args, **kwargs: _sort(*args, **kwargs)[1],
    "cumsum": lambda result, x, dim: op("CumSum", value(x, result.dtype), value(dim)),
    "softmax": partial(_normalized, "Softmax"),
    "log_softmax": partial(_normalized, "LogSoftmax"),
}
REWRITES |= {"max": partial(_extreme, "max"), "min": partial(_extreme, "min")}
