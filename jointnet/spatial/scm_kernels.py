"""Kernels for SCMs, quadratic forms and beamforming, with analytic gradients.

They take y as (row, mic, frame), where a row is one frequency bin of one example. Complex values are viewed as real
ones, with the real and imaginary parts interleaved along time. A Hermitian matrix Φ is packed into the real matrix
Re Φ + Im Φ, whose symmetric and skew-symmetric parts recover Φ; this halves the arithmetic.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from jointnet.spatial.control import is_exporting, primitive
from jointnet.spatial.numerics import full_precision

CACHE_BYTES = 2**21
PACKING_FACTOR = 0.5 - 0.5j
"""The real matrix product of PACKING_FACTOR · w · y with y equals (Re + Im) / 2 of Σ w y yᴴ."""


def make_cache_slices(rows: Tensor, copy_count: int = 1) -> list[slice]:
    """Split the first axis so that `copy_count` temporaries of a slice fit the CPU cache. A GPU gets one slice."""
    if torch.compiler.is_compiling() or is_exporting():
        return [slice(None)]
    row_bytes = copy_count * rows[0].numel() * rows.element_size()
    step = torch.get_num_threads() * max(2, CACHE_BYTES // row_bytes) if rows.is_cpu else len(rows)
    return [slice(start, start + step) for start in range(0, len(rows), step)]


def view_as_interleaved(values: Tensor) -> Tensor:
    """View complex (..., n) as real (..., 2n)."""
    return torch.view_as_real(values).flatten(-2)


@primitive
def _sum_weighted_outer_products(y: Tensor, weights: Tensor, include_unweighted: bool) -> Tensor:
    """Compute Σₜ wₖ y yᴴ as (row, k, mic, mic). The weighted copies of y are allocated for one cache slice only."""
    row_count, mic_count, frame_count = y.shape
    if include_unweighted:
        weights = F.pad(weights, (0, 0, 0, 1), value=1.0)
    scm_count = weights.shape[1]
    row_slices = make_cache_slices(y, scm_count)
    packed = weights.new_empty(row_count, scm_count * mic_count, mic_count)
    scratch = y.new_empty(len(y[row_slices[0]]), scm_count, mic_count, frame_count)
    for rows in row_slices:
        y_slice = y[rows]
        weighted = scratch[: len(y_slice)]
        torch.mul(y_slice[:, None], weights[rows, :, None] * PACKING_FACTOR, out=weighted)
        torch.bmm(view_as_interleaved(weighted.flatten(1, 2)), view_as_interleaved(y_slice).mT, out=packed[rows])
    packed = packed.view(row_count, -1, mic_count, mic_count)
    return torch.complex(packed + packed.mT, packed - packed.mT)


@primitive
def _compute_half_quadratic_forms(y: Tensor, hermitian: Tensor) -> Tensor:
    """Compute yᴴHₖy / 2 as (row, k, frame)."""
    row_count, mic_count, frame_count = y.shape
    matrix_count = hermitian.shape[1]
    packed = (hermitian.real + hermitian.imag).flatten(1, 2)
    interleaved = packed.new_empty(row_count, matrix_count, 2 * frame_count)
    for rows in make_cache_slices(y, matrix_count):
        products = torch.bmm(packed[rows], view_as_interleaved(y[rows]))
        products = products.view(-1, matrix_count, mic_count, 2 * frame_count)
        torch.sum(products.mul_(view_as_interleaved(y[rows, None] * PACKING_FACTOR)), 2, out=interleaved[rows])
    return interleaved[..., ::2] + interleaved[..., 1::2]


def _sum_weighted_matrix_products(y: Tensor, hermitian: Tensor, weights: Tensor) -> Tensor:
    """Compute Σₖ wₖHₖy, shaped like y. Matrices beyond `weights.shape[1]` have weight 1."""
    total = torch.empty_like(y)
    for rows in make_cache_slices(y, hermitian.shape[1]):
        products = hermitian[rows] @ y[rows, None]
        products[:, : weights.shape[1]] *= weights[rows, :, None]
        torch.sum(products, 1, out=total[rows])
    return total


class WeightedOuterProducts(torch.autograd.Function):
    """Σₜ wₖ y yᴴ as (row, k, mic, mic) for real w of (row, k, frame). `include_unweighted` appends Σₜ y yᴴ."""

    @staticmethod
    def forward(ctx: Any, y: Tensor, weights: Tensor, include_unweighted: bool) -> Tensor:
        ctx.save_for_backward(y, weights)
        return _sum_weighted_outer_products(y, weights, include_unweighted)

    @staticmethod
    @full_precision
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, Tensor | None, None]:
        y, weights = ctx.saved_tensors
        hermitian = grad_output + grad_output.mH
        grad_y = grad_weights = None
        if ctx.needs_input_grad[0]:
            grad_y = _sum_weighted_matrix_products(y, hermitian, weights)
        if ctx.needs_input_grad[1]:
            grad_weights = _compute_half_quadratic_forms(y, hermitian[:, : weights.shape[1]])
        return grad_y, grad_weights, None


class QuadraticForms(torch.autograd.Function):
    """Re yᴴAₖy as (row, k, frame) for A of (row, k, mic, mic): the adjoint of `WeightedOuterProducts`."""

    @staticmethod
    def forward(ctx: Any, y: Tensor, matrices: Tensor) -> Tensor:
        hermitian = matrices + matrices.mH
        ctx.save_for_backward(y, hermitian)
        return _compute_half_quadratic_forms(y, hermitian)

    @staticmethod
    @full_precision
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, Tensor | None]:
        y, hermitian = ctx.saved_tensors
        grad_y = grad_matrices = None
        if ctx.needs_input_grad[0]:
            grad_y = _sum_weighted_matrix_products(y, hermitian, grad_output)
        if ctx.needs_input_grad[1]:
            grad_matrices = _sum_weighted_outer_products(y, grad_output, include_unweighted=False)
        return grad_y, grad_matrices


class BeamformerProduct(torch.autograd.Function):
    """`weights @ y` for a few rows of weights. The built-in gradient would copy y in order to conjugate it."""

    @staticmethod
    def forward(ctx: Any, weights: Tensor, y: Tensor) -> Tensor:
        ctx.save_for_backward(weights, y)
        return weights @ y

    @staticmethod
    @full_precision
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, Tensor | None]:
        weights, y = ctx.saved_tensors
        grad_weights = grad_y = None
        if ctx.needs_input_grad[0]:
            conjugate = grad_output.new_empty(grad_output.shape).copy_(grad_output.conj())
            grad_weights = (conjugate @ y.mT).conj()
        if ctx.needs_input_grad[1]:
            grad_y = weights.mH @ grad_output
        return grad_weights, grad_y
