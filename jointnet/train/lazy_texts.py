"""Text labels that depend on a device tensor, which is copied to the host only if they are read."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache
from typing import Any

from jointnet.data import Labels

Texts = list[list[str] | None]


class _LazyTexts(Sequence[list[str] | None]):
    def __init__(self, compute_texts: Callable[[], Texts]) -> None:
        self._compute_texts = cache(compute_texts)

    def __getitem__(self, index: Any) -> Any:
        return self._compute_texts()[index]

    def __len__(self) -> int:
        return len(self._compute_texts())


def replace_texts_lazily(labels: Labels, compute_texts: Callable[[], Texts]) -> Labels:
    """`labels` with the result of `compute_texts` as its texts. The function runs when they are first read."""
    texts: Any = _LazyTexts(compute_texts)
    return replace(labels, texts=texts)
