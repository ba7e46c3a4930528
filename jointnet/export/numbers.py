"""Sizes during a trace: ordinary numbers to Python, which also record the arithmetic done with them."""

import builtins
import math
import operator
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import reduce
from typing import Any
from unittest.mock import patch

import torch

from jointnet.export.graph import Value, cast, constant, op


def floor_divide(first: Value, second: Value) -> Value:
    """Of integers. ONNX's own division rounds towards zero."""
    return op("Div", op("Sub", first, op("Mod", first, second)), second)


def number_value(number: Any, dtype: torch.dtype) -> Value:
    if not isinstance(number, Variable):
        return constant(torch.tensor(number, dtype=dtype).numpy())
    return (
        number.value
        if dtype == (torch.int64 if isinstance(number, int) else torch.float64)
        else cast(number.value, dtype)
    )


def variable(number: float, value: Value) -> Any:
    """`value` is a scalar of 64 bits."""
    made = _Whole(number) if isinstance(number, int) else _Real(number)
    made.value = value
    return made


def _computed(compute: Callable, rule: str | Callable[..., Value], *numbers: Any) -> Any:
    if not all(isinstance(number, int | float) for number in numbers):
        return NotImplemented
    result = compute(*(int(number) if isinstance(number, int) else float(number) for number in numbers))
    values = [number_value(number, torch.int64 if isinstance(result, int) else torch.float64) for number in numbers]
    return variable(result, op(rule, *values) if isinstance(rule, str) else rule(*values))


def _methods(compute: Callable, rule: str | Callable[..., Value]) -> tuple[Callable, Callable]:
    return lambda self, other: _computed(compute, rule, self, other), lambda self, other: _computed(
        compute, rule, other, self
    )


class Variable:
    value: Value
    __add__, __radd__ = _methods(operator.add, "Add")
    __sub__, __rsub__ = _methods(operator.sub, "Sub")
    __mul__, __rmul__ = _methods(operator.mul, "Mul")
    __truediv__, __rtruediv__ = _methods(operator.truediv, "Div")
    __floordiv__, __rfloordiv__ = _methods(operator.floordiv, floor_divide)
    __mod__, __rmod__ = _methods(operator.mod, "Mod")
    __pow__, __rpow__ = _methods(operator.pow, "Pow")

    def __neg__(self) -> Any:
        return _computed(operator.neg, "Neg", self)


class _Whole(Variable, int):
    pass


class _Real(Variable, float):
    pass


class Shape(tuple):
    """In place of `torch.Size`, which would turn variables into plain numbers."""

    __hash__ = None  # type: ignore[assignment]  # einops caches by hashed shape, which would freeze traced sizes.

    def __getitem__(self, index: Any) -> Any:
        return Shape(super().__getitem__(index)) if isinstance(index, slice) else super().__getitem__(index)

    def numel(self) -> int:
        return math.prod(self)


@contextmanager
def variable_builtins() -> Iterator[None]:
    """Meanwhile `len`, `min` and `max` keep a variable a variable. Python lets no class do that for itself."""
    plain_len = len

    def extreme(plain: Callable, rule: str) -> Callable:
        def pick(*args: Any, **kwargs: Any) -> Any:
            if any(isinstance(argument, Variable) for argument in args):
                return reduce(lambda *pair: _computed(plain, rule, *pair), args)
            return plain(*args, **kwargs)

        return pick

    def length(sized: Any) -> int:
        return sized.shape[0] if isinstance(sized, torch.Tensor) else plain_len(sized)

    with patch.multiple(builtins, len=length, min=extreme(min, "Min"), max=extreme(max, "Max")):
        yield
