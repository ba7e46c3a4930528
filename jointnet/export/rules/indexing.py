"""Reading and writing by index."""

from typing import Any

import torch
from torch import Tensor

from jointnet.export.graph import Value, op
from jointnet.export.tracer import OPERATORS, REWRITES, value, vector
from jointnet.spatial.control import primitive

END = 2**63 - 1


@primitive
def _slice(x: Tensor, axis: int, part: slice) -> Tensor:
    return x[(*[slice(None)] * axis, part)]


@primitive
def _take(x: Tensor, axis: int, index: Tensor | int) -> Tensor:
    return x[(*[slice(None)] * axis, index)]


@primitive
def _take_at(x: Tensor, indices: Tensor) -> Tensor:
    """`indices` (..., k) index the first k axes."""
    return x[indices.unbind(-1)]


OPERATORS |= {
    "slice": lambda result, x, axis, part: op(
        "Slice",
        value(x),
        *(
            vector([bound])
            for bound in (part.start or 0, END if part.stop is None else part.stop, axis, part.step or 1)
        ),
    ),
    "take": lambda result, x, axis, index: op("Gather", value(x), value(index, torch.int64), axis=axis),
    "take_at": lambda result, x, indices: op("GatherND", value(x), value(indices, torch.int64)),
    "gather": lambda result, x, dim, index: op("GatherElements", value(x), value(index), axis=dim),
    "scatter_add": lambda result, x, dim, index, values: op(
        "ScatterElements", value(x), value(index), value(values), axis=dim, reduction="add"
    ),
    "nonzero": lambda result, x: op("Transpose", op("NonZero", value(x)), perm=[1, 0]),
    "embedding": lambda result, index, weight, *_, **__: op("Gather", value(weight), value(index)),
}


def _per_axis(index: Any, axes: int) -> list:
    """With lists as tensors, masks as the indices of their true entries, and the ellipsis written out."""
    items: list = []
    for entry in index if isinstance(index, tuple) else (index,):
        entry = torch.tensor(entry) if isinstance(entry, list) else entry
        items += entry.nonzero().unbind(1) if isinstance(entry, Tensor) and entry.dtype == torch.bool else [entry]
    rest = [slice(None)] * (axes - sum(entry is not None and entry is not ... for entry in items))
    return [item for entry in items for item in (rest if entry is ... else [entry])]


@REWRITES.of("getitem")
def _read(x: Tensor, index: Any) -> Tensor:
    """As in torch, numbers and slices apply first. The tensors' axes stay in place if they are neighbours."""
    axis, tensors = 0, {}
    for item in _per_axis(index, x.ndim):
        if isinstance(item, int) or (isinstance(item, Tensor) and not item.ndim):
            x = _take(x, axis, item)
            continue
        if isinstance(item, Tensor):
            tensors[axis] = item
        elif item is None:
            x = x.unsqueeze(axis)
        elif item != slice(None):
            x = _slice(x, axis, item)
        axis += 1
    if len(tensors) < 2:
        return _take(x, *tensors.popitem()) if tensors else x
    axes, indices = list(tensors), torch.stack(torch.broadcast_tensors(*tensors.values()), -1)
    taken, new = _take_at(x.movedim(axes, list(range(len(axes)))), indices), list(range(indices.ndim - 1))
    return taken.movedim(new, [new_axis + axes[0] for new_axis in new]) if axes[-1] - axes[0] < len(axes) else taken


@REWRITES.of("setitem")
def _write(x: Tensor, index: Any, new: Any) -> Tensor:
    indices = torch.arange(x.numel()).view_as(x)[index]
    values = (new.to(x.dtype) if isinstance(new, Tensor) else x.new_full((), new)).expand_as(indices)
    return x.flatten().index_copy(0, indices.flatten(), values.flatten()).view_as(x)


@OPERATORS.of("index_copy")
def _write_rows(result: Tensor, x: Tensor, dim: int, index: Tensor, rows: Tensor) -> Value:
    order = list(range(x.ndim))
    order[0], order[dim] = order[dim], 0
    old, new = (op("Transpose", value(tensor), perm=order) for tensor in (x, rows))
    return op("Transpose", op("ScatterND", old, op("Unsqueeze", value(index), value([1])), new), perm=order)
