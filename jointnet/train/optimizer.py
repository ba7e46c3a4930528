"""Muon for hidden matrices and AdamW for the other parameters, as one optimizer."""

from collections import defaultdict
from typing import Any

import torch
from torch import Tensor
from torch.optim.adamw import adamw
from torch.optim.sgd import sgd

from jointnet.spatial.numerics import full_precision

NEWTON_SCHULZ_COEFFICIENTS = (3.4445, -4.7750, 2.0315)
NEWTON_SCHULZ_STEP_COUNT = 5
MOMENTUM = 0.9
MIN_MATRIX_SIDE = 16


def _compute_orthogonalizer(gram: Tensor) -> Tensor:
    """Return the product of the Newton-Schulz factors for X / ‖X‖, divided by ‖X‖, from XXᵀ (batch, row, row)."""
    a, b, c = NEWTON_SCHULZ_COEFFICIENTS
    squared_norm = gram.diagonal(dim1=1, dim2=2).sum(-1).clamp_(min=1e-24)[:, None, None]
    gram = gram / squared_norm
    factor = product = None
    for _ in range(NEWTON_SCHULZ_STEP_COUNT):
        if factor is not None:
            gram = factor @ gram @ factor
        factor = torch.baddbmm(gram, gram, gram, beta=b, alpha=c)
        factor.diagonal(dim1=1, dim2=2).add_(a)
        product = factor * squared_norm.rsqrt() if product is None else product @ factor
    assert product is not None
    return product


@full_precision
def orthogonalize(batches: list[Tensor]) -> list[Tensor]:
    """Map every (batch, row, column) to matrices with the same singular vectors and with singular values near 1.

    A Newton-Schulz step is X ← P(XXᵀ)X for a quadratic polynomial P. All of these factors commute, so the iteration
    runs on the square Gram matrix, once for all matrices with the same short side, and only two products involve the
    long side of X. TF32 could give the Gram matrix negative eigenvalues, from which the iteration diverges.
    """
    is_tall = [matrices.shape[1] > matrices.shape[2] for matrices in batches]
    wide_batches = [matrices.mT if tall else matrices for matrices, tall in zip(batches, is_tall, strict=True)]
    orthogonalizers: dict[int, Tensor] = {}
    for indices in _group_indices([matrices.shape[1] for matrices in wide_batches]):
        gram = torch.cat([wide_batches[index] @ wide_batches[index].mT for index in indices])
        batch_sizes = [len(batches[index]) for index in indices]
        orthogonalizers |= zip(indices, _compute_orthogonalizer(gram).split(batch_sizes), strict=True)
    return [
        matrices @ orthogonalizers[index].mT if is_tall[index] else orthogonalizers[index] @ matrices
        for index, matrices in enumerate(batches)
    ]


def _group_indices(keys: list[Any]) -> list[list[int]]:
    indices_by_key = defaultdict(list)
    for index, key in enumerate(keys):
        indices_by_key[key].append(index)
    return list(indices_by_key.values())


def is_hidden_matrix(name: str, parameter: Tensor) -> bool:
    """Whether Muon updates this parameter: a matrix or a convolution kernel outside the output layers."""
    sides = torch.atleast_2d(parameter).flatten(1).shape
    is_output_layer = ".heads." in f".{name}" and ".layers." not in name  # A decoder's inner layers are hidden.
    return min(sides) >= MIN_MATRIX_SIDE and not is_output_layer


class MuonAdamW(torch.optim.Optimizer):
    """Groups marked `orthogonal` take Muon steps (Jordan et al., 2024), and the others AdamW steps.

    Muon steps are scaled to the size of AdamW's, so one learning rate serves both. As with torch's fused optimizers,
    the caller may set the scalar tensors `grad_scale`, which divides the gradients, and `found_inf`, which skips the
    step if it is 1. Neither is read on the host.
    """

    _step_supports_amp_scaling = True

    def __init__(self, groups: list[dict[str, Any]], lr: float, weight_decay: float) -> None:
        super().__init__(groups, {"lr": lr, "weight_decay": weight_decay, "orthogonal": False})

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        with torch.enable_grad():
            loss = None if closure is None else closure()
        grad_scale = getattr(self, "grad_scale", None)
        for group in self.param_groups:
            parameters = [parameter for parameter in group["params"] if parameter.grad is not None]
            if not parameters:
                continue
            gradients = [parameter.grad for parameter in parameters]
            if grad_scale is not None:
                torch._foreach_div_(gradients, grad_scale)
            update = self._update_with_muon if group["orthogonal"] else self._update_with_adamw
            update(parameters, gradients, group)
        return loss

    def _get_state(self, parameters: list[Tensor], name: str, is_scalar: bool = False) -> list[Tensor]:
        for parameter in parameters:
            if name not in self.state[parameter]:
                self.state[parameter][name] = parameter.new_zeros(()) if is_scalar else torch.zeros_like(parameter)
        return [self.state[parameter][name] for parameter in parameters]

    def _update_with_adamw(self, parameters: list[Tensor], gradients: list[Tensor], group: dict[str, Any]) -> None:
        adamw(
            parameters,
            gradients,
            self._get_state(parameters, "mean"),
            self._get_state(parameters, "square"),
            [],
            self._get_state(parameters, "steps", is_scalar=True),
            fused=True,
            found_inf=getattr(self, "found_inf", None),
            amsgrad=False,
            beta1=MOMENTUM,
            beta2=0.98,
            lr=group["lr"],
            weight_decay=group["weight_decay"],
            eps=1e-8,
            maximize=False,
        )

    def _update_with_muon(self, parameters: list[Tensor], gradients: list[Tensor], group: dict[str, Any]) -> None:
        momenta = self._get_state(parameters, "mean")
        self._descend(momenta, gradients, lr=MOMENTUM - 1, weight_decay=-1.0)  # m ← m + (1 - MOMENTUM)(g - m)
        directions = torch._foreach_lerp(gradients, momenta, MOMENTUM)  # Nesterov momentum.
        index_groups = _group_indices([parameter.shape for parameter in parameters])
        stacks = [torch.stack([directions[index] for index in indices]) for indices in index_groups]
        batches = orthogonalize([stack.flatten(2) for stack in stacks])
        torch._foreach_mul_(batches, [0.2 * max(matrices.shape[1:]) ** 0.5 for matrices in batches])
        updates: dict[int, Tensor] = {}
        for indices, stack, matrices in zip(index_groups, stacks, batches, strict=True):
            updates |= zip(indices, matrices.view_as(stack).unbind(), strict=True)
        self._descend(parameters, [updates[index] for index in sorted(updates)], group["lr"], group["weight_decay"])

    def _descend(self, values: list[Tensor], updates: list[Tensor], lr: float, weight_decay: float) -> None:
        """value ← value - lr · (update + weight_decay · value) in one kernel, unless `found_inf` is set."""
        sgd(
            values,
            updates,
            [None] * len(values),
            fused=True,
            found_inf=getattr(self, "found_inf", None),
            weight_decay=weight_decay,
            momentum=0,
            lr=lr,
            dampening=0,
            nesterov=False,
            maximize=False,
        )
