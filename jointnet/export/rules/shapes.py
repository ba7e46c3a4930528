"""Sizes, and calls that only move values about."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from jointnet.export.graph import Value, op
from jointnet.export.numbers import Shape
from jointnet.export.tracer import OPERATORS, REWRITES, size, value, vector
from jointnet.spatial.numerics import ceil_divide

PAD_MODES = {"constant": "constant", "reflect": "reflect", "replicate": "edge", "circular": "wrap"}


def listed(arguments: Sequence) -> list:
    """Of f(a, b) or f((a, b))."""
    return list(arguments[0] if len(arguments) == 1 and isinstance(arguments[0], list | tuple) else arguments)


def along(x: Tensor, dim: int, index: Any) -> Tensor:
    return x[(*[slice(None)] * (dim % x.ndim), index)]


@OPERATORS.of("shape size")
def _shape(result: Any, x: Tensor, dim: int | None = None) -> Any:
    return Shape(size(x, axis) for axis in range(x.ndim)) if dim is None else size(x, dim)


@OPERATORS.of("reshape")
def _reshape(result: Tensor, x: Tensor, *shape: Any) -> Value:
    return op("Reshape", value(x), vector(listed(shape)), allowzero=1)


@OPERATORS.of("permute")
def _permute(result: Tensor, x: Tensor, *order: Any) -> Value:
    return op("Transpose", value(x), perm=[axis % x.ndim for axis in listed(order)])


@OPERATORS.of("unsqueeze")
def _unsqueeze(result: Tensor, x: Tensor, dim: int) -> Value:
    return op("Unsqueeze", value(x), value([dim]))


@OPERATORS.of("squeeze")
def _squeeze(result: Tensor, x: Tensor, dim: int) -> Value:
    return value(x) if result.ndim == x.ndim else op("Squeeze", value(x), value([dim]))


@OPERATORS.of("expand broadcast_to")
def _expand(result: Tensor, x: Tensor, *shape: Any) -> Value:
    return op("Expand", value(x), vector([1 if size == -1 else size for size in listed(shape)]))


@OPERATORS.of("broadcast_tensors")
def _broadcast(result: Any, *tensors: Tensor) -> list[Value]:
    spread = [value(tensor) for tensor in tensors]
    for other in tensors:
        spread = [op("Expand", operand, op("Shape", value(other))) for operand in spread]
    return spread


@OPERATORS.of("repeat")
def _repeat(result: Tensor, x: Tensor, *times: Any) -> Value:
    axes = list(range(result.ndim - x.ndim))
    return op("Tile", op("Unsqueeze", value(x), value(axes)) if axes else value(x), vector(listed(times)))


@OPERATORS.of("cat concat")
def _cat(result: Tensor, tensors: Sequence[Tensor], dim: int = 0) -> Value:
    return op("Concat", *(value(tensor, result.dtype) for tensor in tensors), axis=dim)


@OPERATORS.of("pad")
def _pad(result: Tensor, x: Tensor, pad: Sequence[int], mode: str = "constant", **filling: Any) -> Value:
    lead = [0] * (x.ndim - len(pad) // 2)
    amounts = vector([*lead, *pad[-2::-2], *lead, *pad[::-2]])
    return op("Pad", value(x), amounts, value(filling.get("value") or 0, x.dtype), mode=PAD_MODES[mode])


@OPERATORS.of("flip")
def _flip(result: Tensor, x: Tensor, *dims: Any) -> Value:
    last, before_first = [-1] * len(listed(dims)), [-(2**63)] * len(listed(dims))
    return op("Slice", value(x), value(last), value(before_first), value(listed(dims)), value(last))


@REWRITES.of("transpose swapaxes")
def _transpose(x: Tensor, first: int, second: int) -> Tensor:
    order = list(range(x.ndim))
    order[first], order[second] = order[second], order[first]
    return x.permute(order)


@REWRITES.of("movedim")
def _move(x: Tensor, source: Any, destination: Any) -> Tensor:
    return x.permute(*torch.empty(*range(x.ndim)).movedim(source, destination).shape)


@REWRITES.of("flatten")
def _flatten(x: Tensor, start_dim: int = 0, end_dim: int = -1) -> Tensor:
    return x.reshape(*x.shape[:start_dim], -1, *x.shape[end_dim:][1:])


@REWRITES.of("unflatten")
def _unflatten(x: Tensor, dim: int, sizes: Sequence[int]) -> Tensor:
    return x.reshape(*x.shape[:dim], *sizes, *x.shape[dim:][1:])


@REWRITES.of("split")
def _split(x: Tensor, sizes: Any, dim: int = 0) -> tuple[Tensor, ...]:
    sizes = [sizes] * ceil_divide(x.shape[dim], sizes) if isinstance(sizes, int) else sizes
    return tuple(x.narrow(dim, sum(sizes[:index]), size) for index, size in enumerate(sizes))


@REWRITES.of("roll")
def _roll(x: Tensor, shifts: int, dims: int) -> Tensor:
    cut = -shifts % x.shape[dims]
    return torch.cat([along(x, dims, slice(cut, None)), along(x, dims, slice(cut))], dims)


@REWRITES.of("repeat_interleave")
def _repeat_each(x: Tensor, repeats: int, dim: int | None = None) -> Tensor:
    x, dim = (x.flatten(), 0) if dim is None else (x, dim % x.ndim)
    return along(x, dim, torch.arange(x.shape[dim] * repeats) // repeats)


@REWRITES.of("unfold")
def _frames(x: Tensor, dim: int, length: int, step: int) -> Tensor:
    """Gathers whole blocks, which is many times faster than gathering samples."""
    block, frames = math.gcd(length, step), (x.shape[dim] - length) // step + 1
    blocks = x.movedim(dim, -1)[..., : (frames - 1) * step + length].unflatten(-1, (-1, block))
    indices = torch.arange(frames)[:, None] * (step // block) + torch.arange(length // block)
    return blocks[..., indices, :].flatten(-2).movedim(-2, dim % x.ndim)


@REWRITES.of("diagonal")
def _diagonal(x: Tensor, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Tensor:
    """The main one of square matrices."""
    return NotImplemented if offset else x.movedim((dim1, dim2), (-2, -1)).flatten(-2)[..., :: x.shape[dim1] + 1]


@REWRITES.of("diff")
def _steps(x: Tensor, dim: int = -1, prepend: Tensor | None = None) -> Tensor:
    x = x if prepend is None else torch.cat([prepend, x], dim)
    return along(x, dim, slice(1, None)) - along(x, dim, slice(-1))


def _above(x: Tensor) -> Tensor:
    return torch.arange(x.shape[-1]) - torch.arange(x.shape[-2])[:, None]


REWRITES |= {
    "len": lambda x: x.shape[0],
    "numel": lambda x: x.shape.numel(),
    "view": lambda x, *shape: x.reshape(*shape),
    "view_as": lambda x, other: x.reshape(other.shape),
    "reshape_as": lambda x, other: x.reshape(other.shape),
    "expand_as": lambda x, other: x.expand(other.shape),
    "mT": lambda x: x.transpose(-2, -1),
    "mH": lambda x: x.transpose(-2, -1),
    "T": lambda x: x.permute(*reversed(range(x.ndim))),
    "stack": lambda tensors, dim=0: torch.cat([tensor.unsqueeze(dim) for tensor in tensors], dim),
    "unbind": lambda x, dim=0: tuple(along(x, dim, index) for index in range(x.shape[dim])),
    "chunk": lambda x, chunks, dim=0: x.split([ceil_divide(x.shape[dim], chunks)] * chunks, dim),
    "narrow": lambda x, dim, start, length: along(x, dim, slice(start, start + length)),
    "select": along,
    "index_select": along,
    "threshold": lambda x, threshold, replacement: torch.where(x > threshold, x, replacement).to(x.dtype),
    "tril": lambda x, diagonal=0: x.masked_fill(_above(x) > diagonal, 0),
    "triu_indices": lambda rows, columns, offset=0, **_: torch.ones(rows, columns).triu(offset).nonzero().T,
    "triu": lambda x, diagonal=0: x.masked_fill(_above(x) < diagonal, 0),
}
