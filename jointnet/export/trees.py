"""States and other nested records as flat lists of real tensors, which is all that a graph takes and gives."""

import copy
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor


def _mapped(change: Callable[[Tensor], Tensor], tree: Any) -> Any:
    if isinstance(tree, Tensor):
        return torch.complex(change(tree.real), change(tree.imag)) if tree.is_complex() else change(tree)
    if isinstance(tree, int | float) and not isinstance(tree, bool):
        return change(torch.full((), tree)).item()
    if isinstance(tree, dict):
        return {key: _mapped(change, child) for key, child in tree.items()}
    if isinstance(tree, list | tuple):
        return getattr(tree, "_make", type(tree))([_mapped(change, child) for child in tree])
    if hasattr(tree, "__dict__"):
        (tree := copy.copy(tree)).__dict__.update(_mapped(change, vars(tree)))
    return tree


def tensors_in(tree: Any) -> list[Tensor]:
    tensors: list[Tensor] = []

    def keep(tensor: Tensor) -> Tensor:
        tensors.append(tensor)
        return tensor

    _mapped(keep, tree)
    return tensors


def refilled(tree: Any, tensors: Iterable[Tensor]) -> Any:
    """A tree like that one, whose `tensors_in` are these."""
    supply = iter(tensors)
    return _mapped(lambda _: next(supply), tree)
