"""Permutation-invariant training (PIT): one assignment of talkers to streams per example, for all loss terms.

The permutation is searched and applied on the device, so a step does not wait for it.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import fields, replace
from functools import cache
from itertools import permutations, product
from typing import Any

import torch
from torch import Tensor

from jointnet.data import Labels
from jointnet.evaluate.metrics import compute_si_sdr
from jointnet.recognize import Encoded, Head
from jointnet.spatial import Directions
from jointnet.spatial.control import shortcut
from jointnet.train.lazy_texts import Texts, replace_texts_lazily
from jointnet.train.losses.recognition import BatchTokens

MAX_ACTIVITY_BONUS = 5.0
"""The limit in nats on how much a slot's activity logit lowers its cost in the assignment."""
TIE_TOLERANCE = 1e-5
"""Costs within this fraction of each other differ by rounding alone."""


@cache
def _list_assignments(row_count: int, column_count: int, device: torch.device) -> Tensor:
    """(assignment, row): every choice of distinct columns, in lexicographic order."""
    return torch.tensor(list(permutations(range(column_count), row_count))).to(device)


def _sum_assignment_costs(costs: Tensor, assignments: Tensor) -> Tensor:
    """(batch, assignment), from `costs` (batch, row, column)."""
    return costs[:, torch.arange(costs.shape[1], device=costs.device), assignments].sum(-1)


def find_best_permutation(costs: Tensor) -> Tensor:
    """The distinct columns (batch, row) of least total `costs` (batch, row, column). Ties go to the first."""
    assignments = _list_assignments(costs.shape[1], costs.shape[2], costs.device)
    return assignments[_sum_assignment_costs(costs, assignments).argmin(-1)]


@torch.no_grad()
def assign_slots(
    candidates: Directions, labels: Labels, compute_costs: Callable[[Directions], Tensor], use_labels: Tensor
) -> Tensor:
    """(batch, talker): the localizer's slots to extract.

    Where the host mask `use_labels` (batch,) is set, entry k is the slot of talker k. Elsewhere no label is read:
    the slots are the most active ones, and a `PermutationSearch` has yet to assign the talkers to them.
    """
    activity_logit = candidates.max_activity_logit
    most_active_slots = activity_logit.argsort(dim=-1, descending=True, stable=True)[:, : labels.azimuth.shape[1]]
    if shortcut(~use_labels.any()):
        return most_active_slots
    activity_bonus = activity_logit[:, None].clamp(-MAX_ACTIVITY_BONUS, MAX_ACTIVITY_BONUS)
    costs = compute_costs(candidates) - activity_bonus
    matched_slots = find_best_permutation(costs * labels.present[..., None])
    if shortcut(use_labels.all()):
        return matched_slots
    return torch.where(use_labels.to(costs.device, non_blocking=True)[:, None], matched_slots, most_active_slots)


@torch.no_grad()
def compute_signal_costs(streams: Tensor, targets: Tensor) -> Tensor:
    """(batch, stream, talker): negative SI-SDR between `streams` and `targets`, both (batch, talker, sample)."""
    return -compute_si_sdr(streams[:, :, None], targets[:, None])


@torch.no_grad()
def compute_text_costs(head: Head, encoded: Encoded, tokens: BatchTokens, examples: Sequence[int]) -> Tensor:
    """(batch, stream, talker): the head's loss for every pair within `examples`, in one call, and 0 elsewhere."""
    talker_count = len(encoded.lengths) // len(tokens)
    pairs = [
        (example * talker_count + stream, talker, tokens[example][talker])
        for example in examples
        for stream, talker in product(range(len(tokens[example])), repeat=2)
    ]
    streams, talkers, sequences = zip(*pairs, strict=True)
    losses = head.loss(encoded.select(streams), sequences)
    indices = (torch.tensor(streams) * talker_count + torch.tensor(talkers)).to(losses.device, non_blocking=True)
    costs = losses.new_zeros(len(encoded.lengths) * talker_count).scatter_(0, indices, losses)
    return costs.view(len(tokens), talker_count, talker_count)


class PermutationSearch:
    """Finds each example's permutation of least cost. Costs that are set later replace those set earlier.

    Example b may permute its first `permutable_counts[b]` talkers, of `talker_count` with the padding. The counts and
    every `example_mask` are on the host.
    """

    def __init__(self, permutable_counts: Tensor, talker_count: int, device: torch.device) -> None:
        host_permutations = _list_assignments(talker_count, talker_count, torch.device("cpu"))
        positions = torch.arange(talker_count)
        is_fixed = (host_permutations == positions) | (positions < permutable_counts[:, None, None])
        is_allowed = is_fixed.all(-1)
        is_candidate = is_allowed.any(0)
        self._permutations = host_permutations[is_candidate].to(device, non_blocking=True)
        self._is_allowed = is_allowed[:, is_candidate].to(device, non_blocking=True)
        self._costs = torch.zeros(self._is_allowed.shape, device=device)

    def _set_costs(self, costs: Tensor, example_mask: Tensor) -> None:
        self._costs = torch.where(example_mask.to(costs.device, non_blocking=True)[:, None], costs, self._costs)

    def set_pairwise_costs(self, costs: Tensor, example_mask: Tensor) -> None:
        """Use `costs` (batch, stream, talker) for the examples of `example_mask`."""
        self._set_costs(_sum_assignment_costs(costs, self._permutations), example_mask)

    def set_cost_function(self, compute_costs: Callable[[Tensor], Tensor]) -> None:
        """Use `compute_costs`, which maps a permutation (batch, stream) to (batch,), where its value depends on that.

        It runs once per permutation, each time with the same random draws.
        """
        device = self._costs.device
        permutation_costs = []
        for permutation in self._permutations:
            with torch.random.fork_rng([device] if device.type == "cuda" else []):
                permutation_costs.append(compute_costs(permutation.expand(len(self._costs), -1)).detach())
        costs = torch.stack(permutation_costs, 1)
        identity_costs = costs[:, :1]
        is_different = (costs - identity_costs).abs() > TIE_TOLERANCE * identity_costs.abs()
        self._set_costs(costs, (is_different & self._is_allowed).any(1))

    def find_best(self) -> Tensor:
        """(batch, stream): each stream's talker. An example without costs keeps its order."""
        return self._permutations[torch.where(self._is_allowed, self._costs, math.inf).argmin(1)]


def _gather_talkers(values: Tensor, permutation: Tensor) -> Tensor:
    return values[torch.arange(len(values), device=values.device)[:, None], permutation]


def permute_labels(labels: Labels, permutation: Tensor) -> Labels:
    """`labels` with talker `permutation[b, k]` at index k."""

    def permute_texts() -> Texts:
        rows = zip(labels.texts, permutation.tolist(), strict=True)
        return [texts and [texts[talker] for talker in talkers[: len(texts)]] for texts, talkers in rows]

    permuted: dict[str, Any] = {
        field.name: _gather_talkers(values, permutation)
        for field in fields(labels)
        if isinstance(values := getattr(labels, field.name), Tensor) and values.ndim > 1
    }
    return replace_texts_lazily(replace(labels, **permuted), permute_texts)


def sort_streams_by_talker(encoded: Encoded, permutation: Tensor) -> Encoded:
    """`encoded` in the original order of the labels, whose tokens stay on the host. Its lengths are per example."""
    features = _gather_talkers(encoded.features.unflatten(0, permutation.shape), permutation.argsort(1))
    return Encoded(features.flatten(0, 1), encoded.lengths)
