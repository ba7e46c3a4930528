"""Choosing the few padded lengths that training batches have."""

import math
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import NamedTuple, TypeVar

import numpy as np

from jointnet.io.audio import SAMPLE_RATE

Group = TypeVar("Group", bound=Hashable)

LENGTH_MULTIPLE = 160
CANDIDATE_RATIO = 1.02
"""Lengths within this ratio always share a bucket, which bounds the cost of the search."""


class _Partition(NamedTuple):
    padded_total: float
    bucket_lengths: list[int]


def compute_padded_length(seconds: float) -> int:
    """The sample count of `seconds`, rounded up to a multiple of `LENGTH_MULTIPLE`."""
    return max(1, math.ceil(round(seconds * SAMPLE_RATE) / LENGTH_MULTIPLE)) * LENGTH_MULTIPLE


def _iterate_partitions(lengths: Sequence[int]) -> Iterator[_Partition]:
    """The partition into 1, 2, ... buckets with the least padding, by dynamic programming."""
    sorted_lengths = np.sort(lengths)
    cells = np.floor(np.log(sorted_lengths) / math.log(CANDIDATE_RATIO))
    cumulative_counts = np.append(np.flatnonzero(np.diff(cells)) + 1, len(cells))
    candidates = sorted_lengths[cumulative_counts - 1]
    # costs[i, j] is the padded total of a bucket that holds the lengths above candidate i, up to candidate j.
    counts = cumulative_counts - cumulative_counts[:, None]
    costs = np.where(counts > 0, counts * candidates, np.inf)
    totals = (cumulative_counts * candidates).astype(float)
    bucket_lengths = [[length] for length in candidates.tolist()]
    while np.isfinite(totals[-1]):
        yield _Partition(totals[-1], bucket_lengths[-1])
        extended_totals = totals[:, None] + costs
        previous_indices = extended_totals.argmin(0)
        totals = extended_totals.min(0)
        bucket_lengths = [
            [*bucket_lengths[index], length]
            for index, length in zip(previous_indices, candidates.tolist(), strict=True)
        ]


def choose_bucket_lengths(lengths: Mapping[Group, Sequence[int]], max_count: int) -> dict[Group, list[int]]:
    """Each group's ascending bucket lengths, which minimize the total padding of `lengths`.

    There are at most `max_count` in all, but at least one per group. A group's last one is its longest length.
    """
    iterators = {group: _iterate_partitions(group_lengths) for group, group_lengths in lengths.items()}
    partitions = {group: next(iterator) for group, iterator in iterators.items()}
    refinements = {group: next(iterator, None) for group, iterator in iterators.items()}
    for _ in range(max_count - len(lengths)):
        options = [(group, refinement) for group, refinement in refinements.items() if refinement is not None]
        if not options:
            break
        group, refinement = max(options, key=lambda option: partitions[option[0]].padded_total - option[1].padded_total)
        partitions[group] = refinement
        refinements[group] = next(iterators[group], None)
    return {group: partition.bucket_lengths for group, partition in partitions.items()}
