"""Upgrading the content of a bundle that an earlier format version stored."""

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor


class StoredModel(NamedTuple):
    description: dict[str, Any]
    weights: dict[str, Tensor]


MIGRATIONS: dict[int, Callable[[StoredModel], StoredModel]] = {}
"""`MIGRATIONS[n]` converts format n to n + 1. A change that renames a stored config key or weight, or alters a
default, increments `FORMAT_VERSION` and adds an entry."""


def migrate_model(stored: StoredModel, format_version: int) -> StoredModel:
    """Apply the migrations from `format_version` onwards, in order. The bundle on disk is not changed."""
    for version in sorted(MIGRATIONS):
        if version >= format_version:
            stored = MIGRATIONS[version](stored)
    return stored
