"""ONNX has no complex arithmetic, so a traced complex tensor stands for two real ones."""

import operator
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from jointnet.export.tracer import COMPLEX, OPERATORS, REWRITES, bind, source_of

PARTWISE = (
    "reshape view view_as flatten unflatten permute transpose movedim mT T unsqueeze squeeze expand expand_as repeat "
    "repeat_interleave getitem narrow select index_select gather split chunk unbind roll flip diagonal unfold diff "
    "tril triu pad sum mean cumsum neg clone new_zeros new_empty zeros_like"
)
"""These do the same to the real and to the imaginary part."""


def _parts(number: Any) -> tuple[Any, Any]:
    """The imaginary part of a real number or tensor is None."""
    if isinstance(number, complex) or (isinstance(number, Tensor) and number.is_complex()):
        return number.real, number.imag
    return number, None


def _both_parts(number: Any) -> tuple[Any, Any]:
    real, imaginary = _parts(number)
    return real, imaginary if imaginary is not None else torch.zeros_like(real) if isinstance(real, Tensor) else 0


@REWRITES.of("complex")
def _broadcast_parts(real: Tensor, imaginary: Tensor) -> Tensor:
    return NotImplemented if real.shape == imaginary.shape else torch.complex(*torch.broadcast_tensors(real, imaginary))


@OPERATORS.of("complex")
def _complex(result: Tensor, real: Tensor, imaginary: Tensor) -> Tensor:
    return bind(result, (real, imaginary))


def _partwise(name: str, z: Tensor, *args: Any, **kwargs: Any) -> Any:
    args = tuple(argument.real if isinstance(argument, Tensor) else argument for argument in args)
    if not z.is_complex():  # Only the tensor whose shape it takes is.
        return getattr(z, name)(*args, **kwargs)
    call = {"getitem": operator.getitem, "pad": F.pad}.get(name) or getattr(Tensor, name, None) or getattr(torch, name)
    real, imaginary = (call(part, *args, **kwargs) if callable(call) else getattr(part, name) for part in _parts(z))
    return tuple(map(torch.complex, real, imaginary)) if isinstance(real, tuple) else torch.complex(real, imaginary)


def _product(multiply: Callable, first: Any, second: Any) -> Tensor:
    (a, b), (c, d) = _parts(first), _parts(second)
    if b is None or d is None:
        return torch.complex(multiply(a, c), multiply(a, d) if b is None else multiply(b, c))
    return torch.complex(multiply(a, c) - multiply(b, d), multiply(a, d) + multiply(b, c))


def _sum(sign: Callable, first: Any, second: Any) -> Tensor:
    (a, b), (c, d) = _both_parts(first), _both_parts(second)
    return torch.complex(sign(a, c), sign(b, d))


@COMPLEX.of("div")
def _quotient(first: Any, second: Any) -> Tensor:
    if _parts(second)[1] is None:
        return torch.complex(first.real / second, first.imag / second)
    return first * (second.conj() / _power(second))


@COMPLEX.of("power")
def _power(z: Tensor) -> Tensor:
    return z.real.square() + z.imag.square()


@COMPLEX.of("eq")
def _equal(first: Any, second: Any) -> Tensor:
    (a, b), (c, d) = _both_parts(first), _both_parts(second)
    return (a == c) & (b == d)


@COMPLEX.of("where")
def _where(condition: Tensor, first: Any, second: Any) -> Tensor:
    (a, b), (c, d) = _both_parts(first), _both_parts(second)
    return torch.complex(torch.where(condition, a, c), torch.where(condition, b, d))


@COMPLEX.of("to type_as")
def _converted(z: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    candidates = [getattr(argument, "dtype", argument) for argument in (*args, *kwargs.values())]
    dtype = next((candidate for candidate in candidates if isinstance(candidate, torch.dtype)), z.dtype)
    parts = [part.to(dtype.to_real()) for part in _both_parts(z)]
    return torch.complex(*parts) if dtype.is_complex else parts[0]


def _assembled(assemble: Callable, tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    return torch.complex(*(assemble(parts, dim) for parts in zip(*map(_both_parts, tensors), strict=True)))


def _stored_part(index: int, result: Tensor, z: Tensor) -> Any:
    return source_of(z)[index]


COMPLEX |= {name: partial(_partwise, name) for name in PARTWISE.split()}
COMPLEX |= {name: REWRITES[name] for name in ("len", "numel", "ne", "square", "eye", "masked_fill")}
COMPLEX |= {
    "real": lambda z: NotImplemented,
    "imag": lambda z: NotImplemented,
    "shape": lambda z: z.real.shape,
    "size": lambda z, *dim: z.real.size(*dim),
    "add": partial(_sum, operator.add),
    "sub": partial(_sum, operator.sub),
    "mul": partial(_product, operator.mul),
    "matmul": partial(_product, operator.matmul),
    "einsum": lambda equation, first, second: _product(partial(torch.einsum, equation), first, second),
    "cat": partial(_assembled, torch.cat),
    "stack": partial(_assembled, torch.stack),
    "conj": lambda z: torch.complex(z.real, -z.imag),
    "mH": lambda z: z.mT.conj(),
    "abs": lambda z: _power(z).sqrt(),
    "sgn": lambda z: z / torch.where(z == 0, 1, z.abs()),
    "angle": lambda z: torch.atan2(z.imag, z.real),
    "exp": lambda z: torch.polar(z.real.exp(), z.imag),
    "ones_like": lambda z: torch.ones_like(z.real).to(z.dtype),
    "view_as_real": lambda z: torch.stack(_parts(z), -1),
    **dict.fromkeys(("contiguous", "detach", "resolve_conj", "cpu"), lambda z: z),
}
OPERATORS |= {"real": partial(_stored_part, 0), "imag": partial(_stored_part, 1)}
REWRITES |= {
    "real": lambda x: x,
    "polar": lambda length, angle: torch.complex(length * angle.cos(), length * angle.sin()),
    "view_as_complex": lambda pairs: torch.complex(*pairs.unbind(-1)),
}
