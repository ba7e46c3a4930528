"""Tracing: the model's own code runs on example tensors, and each torch call on a traced one leaves ONNX nodes.

Every size of a traced tensor is a variable, so the graph holds for other shapes. Whatever depends on no input is
computed on the spot and becomes a constant. A call is looked up by its name in one of three tables of rules.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from jointnet.export.graph import Port, Value, cast, constant, op
from jointnet.export.numbers import Variable, number_value, variable

F = TypeVar("F", bound=Callable)


class Untraceable(NotImplementedError):
    """The message ends the sentence 'It cannot be exported to ONNX, as ...'."""


class Rules(dict[str, Callable]):
    def of(self, names: str) -> Callable[[F], F]:
        def enter(rule: F) -> F:
            self.update(dict.fromkeys(names.split(), rule))
            return rule

        return enter


OPERATORS, REWRITES, COMPLEX = Rules(), Rules(), Rules()
"""An operator gets the call's result and its arguments, and gives the result's ONNX values. A rewrite gets the
arguments and makes simpler torch calls, which are traced in turn. `COMPLEX` holds the rewrites for complex numbers."""

CONTROL = {"is_exporting", "if_else", "repeat_while", "scan"}
QUERIES = set(
    "dtype device layout ndim dim is_cpu is_cuda is_nested is_sparse is_complex is_floating_point is_contiguous "
    "requires_grad grad_fn element_size result_type hash repr format".split()
)
ALIASES = {"truediv": "div", "floordiv": "floor_divide", "mod": "remainder", "invert": "logical_not", "clip": "clamp"}
REFLECTED = {f"__r{name}__" for name in "add sub mul div truediv floordiv mod pow matmul and or xor".split()}
AUGMENTED = {f"__i{name[3:]}" for name in REFLECTED}


class _Source(NamedTuple):
    value: Any
    """An ONNX value, or for a complex tensor its real and its imaginary part, as tensors."""
    version: int


def bind(tensor: Tensor, value: Any) -> Tensor:
    tensor.__dict__["source"] = _Source(value, tensor._version)
    return tensor


def is_traced(item: Any) -> bool:
    return "source" in item.__dict__ if isinstance(item, Tensor) else isinstance(item, Variable)


def source_of(tensor: Tensor) -> Any:
    if tensor.__dict__["source"].version != tensor._version:
        raise Untraceable("it changes a tensor through a view of it")
    return tensor.__dict__["source"].value


def value(item: Any, dtype: torch.dtype | None = None) -> Value:
    """Of a real tensor or a number, as that type."""
    if not isinstance(item, Tensor):
        return number_value(item, dtype or torch.int64)
    if not is_traced(item):
        return constant(item.detach().to(dtype or item.dtype).numpy())
    return source_of(item) if dtype in (None, item.dtype) else cast(source_of(item), dtype)


def vector(numbers: Sequence[int]) -> Value:
    if not any(map(is_traced, numbers)):
        return value(list(numbers))
    parts = [op("Unsqueeze", value(number), value([0])) if is_traced(number) else value([number]) for number in numbers]
    return parts[0] if len(parts) == 1 else op("Concat", *parts, axis=0)


def size(tensor: Tensor, axis: int) -> int:
    if not is_traced(tensor):
        return tensor.shape[axis]
    return variable(tensor.shape[axis], op("Gather", op("Shape", value(tensor)), value(axis % tensor.ndim)))


def port(tensor: Tensor, axes: Sequence[int | str | None] | None = None) -> Port:
    return Port(value(tensor), tensor.dtype, [None] * tensor.ndim if axes is None else axes)


def as_input(example: Tensor) -> Tensor:
    return bind(example.clone(), op("Input"))


def _leaves(item: Any) -> Iterator[Any]:
    if isinstance(item, list | tuple):
        for child in item:
            yield from _leaves(child)
    else:
        yield from (item.start, item.stop, item.step) if isinstance(item, slice) else (item,)


def _is_complex(item: Any) -> bool:
    kind = item.dtype if isinstance(item, Tensor) else item
    return kind.is_complex if isinstance(kind, torch.dtype) else isinstance(item, complex)


def _apart_from(arguments: list, result: Any) -> Any:
    """A call may return one of its arguments, which must not come to stand for the call's result."""
    if type(result) is tuple:
        return tuple(_apart_from(arguments, item) for item in result)
    return (
        result.detach() if isinstance(result, Tensor) and any(result is argument for argument in arguments) else result
    )


class Tracer(TorchFunctionMode):
    """Within its own methods, and so within operators, torch calls are not traced."""

    def __torch_function__(self, function: Any, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        called = function.__self__.__name__ if function.__name__ == "__get__" else function.__name__
        kwargs, name = dict(kwargs or {}), called.strip("_")
        leaves = list(_leaves([args, list(kwargs.values())]))
        if name in CONTROL:
            return OPERATORS[name](*args, **kwargs)
        if name in QUERIES or not any(map(is_traced, leaves)):
            return function(*args, **kwargs)
        if called in ("__bool__", "__int__", "__float__", "tolist", "numpy", "equal"):
            raise Untraceable("it decides in Python by the values of a tensor")
        if "out" in kwargs and kwargs.pop("out") is not None:
            raise Untraceable(f"it calls {name} with out=")
        kwargs.pop("inplace", None)
        if called in REFLECTED:
            name, args = name[1:], args[::-1]
        name = name[1:] if called in AUGMENTED else name
        name = ALIASES.get(name, name)
        given = args[::-1] if called in REFLECTED else args
        try:
            if called in AUGMENTED or called == "__setitem__" or (called.endswith("_") and not called.endswith("__")):
                return self._in_place(function, name, leaves, args, kwargs)
            return self._apply(name, lambda: function(*given, **kwargs), leaves, args, kwargs)
        except Untraceable:
            raise
        except (TypeError, RuntimeError) as error:
            raise Untraceable(f"the ONNX rule for '{name}' does not take the arguments of its call") from error

    def _apply(self, name: str, run: Callable, leaves: list, args: tuple, kwargs: dict) -> Any:
        is_complex = any(map(_is_complex, leaves))
        if rewrite := (COMPLEX if is_complex else REWRITES).get(name):
            with self:
                if (result := rewrite(*args, **kwargs)) is not NotImplemented:
                    return result
        if name not in OPERATORS or (is_complex and rewrite is None):
            raise Untraceable(f"there is no ONNX rule for its call of '{name}'{' on complex numbers' * is_complex}")
        result = _apart_from(leaves, run())
        made = OPERATORS[name](result, *args, **kwargs)
        if not isinstance(made, Value | list):
            return made
        for tensor, output in zip(_leaves(result), _leaves(made), strict=True):
            bind(tensor, output)
        return result

    def _in_place(self, function: Any, name: str, leaves: list, args: tuple, kwargs: dict) -> Tensor:
        target = args[0]
        new = self._apply(name, lambda: function(target.clone(), *args[1:], **kwargs), leaves, args, kwargs)
        with self:
            new = new.to(target.dtype)
        if target._base is not None and not is_traced(target._base):
            bind(target._base, None)  # So that a later use of it is refused.
        changed = source_of(new)
        return bind(target.copy_(new), changed)
