"""Gradient diagnostics: the norm of each loss term's gradient per stage, and the cosines between terms."""

from collections.abc import Iterable, Mapping, Sequence
from itertools import combinations

import torch
from torch import Tensor

from jointnet.spatial.numerics import make_safe_denominator


def list_gradient_columns(stages: Iterable[str], terms: Sequence[str]) -> list[str]:
    """Return every key that `measure_gradients` can produce."""
    columns = []
    for stage in stages:
        columns += [f"norm/{stage}/{term}" for term in terms]
        columns += [f"cosine/{stage}/{first}~{second}" for first, second in combinations(terms, 2)]
    return columns


def measure_gradients(terms: Mapping[str, Tensor], stages: Mapping[str, Sequence[Tensor]]) -> dict[str, float]:
    """Return the norm of each nonzero gradient of a term with respect to a stage, and the pairwise cosines.

    This costs one backward pass per term, and changes neither the graph nor any `.grad`.
    """
    all_parameters = [parameter for parameters in stages.values() for parameter in parameters]
    gradients_by_stage: dict[str, dict[str, Tensor]] = {stage: {} for stage in stages}
    for term, loss in terms.items():
        if not loss.requires_grad:
            continue
        parts = iter(torch.autograd.grad(loss, all_parameters, retain_graph=True, materialize_grads=True))
        for stage, parameters in stages.items():
            gradient = torch.cat([next(parts).flatten().float() for _ in parameters])
            if gradient.any():
                gradients_by_stage[stage][term] = gradient
    statistics: dict[str, float] = {}
    for stage, gradients in gradients_by_stage.items():
        norms = {term: gradient.norm() for term, gradient in gradients.items()}
        cosines = [
            (gradients[first] * gradients[second]).sum() / make_safe_denominator(norms[first] * norms[second])
            for first, second in combinations(norms, 2)
        ]
        columns = list_gradient_columns([stage], list(norms))
        statistics |= zip(columns, map(float, [*norms.values(), *cosines]), strict=True)
    return statistics
