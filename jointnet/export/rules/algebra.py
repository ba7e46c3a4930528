"""Fourier transforms as matrix products, and solves and factorizations as loops, for matrices of any size."""

import math
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from jointnet.export.graph import constant
from jointnet.export.numbers import variable
from jointnet.export.tracer import COMPLEX, REWRITES
from jointnet.spatial.control import scan
from jointnet.spatial.covariance import compute_trace
from jointnet.spatial.numerics import make_safe_denominator


def _waves(points: int) -> tuple[Tensor, Tensor]:
    """Cosines and sines (sample, freq). The graph computes them as it loads, so they take no room in its file."""
    points = variable(int(points), constant(int(points)))
    turns = (torch.arange(points)[:, None] * torch.arange(points // 2 + 1) % points).double() / points
    return (math.tau * turns).cos(), (math.tau * turns).sin()


@REWRITES.of("fft_rfft")
def _forward_transform(x: Tensor, n: int | None = None) -> Tensor:
    cosines, sines = (basis[: x.shape[-1]] if n else basis for basis in _waves(n or x.shape[-1]))
    x = x[..., :n]
    return torch.complex(x @ cosines.to(x.dtype), x @ (-sines).to(x.dtype))


@COMPLEX.of("fft_irfft")
def _inverse_transform(z: Tensor, n: int | None = None) -> Tensor:
    points = int(n or 2 * z.shape[-1] - 2)
    gain = torch.where(2 * torch.arange(points // 2 + 1) % points == 0, 1, 2).double() / points
    cosines, sines = ((basis * gain).T[: int(z.shape[-1])].to(z.real.dtype) for basis in _waves(points))
    return z.real @ cosines - z.imag @ sines


@REWRITES.of("stft")
def _short_time_transform(x: Tensor, n_fft: int, hop_length: int, window: Tensor, **options: Any) -> Tensor:
    if options["normalized"] or options["onesided"] is False:
        return NotImplemented
    padded = F.pad(x, (n_fft // 2, n_fft // 2), options["pad_mode"]) if options["center"] else x
    spare = n_fft - len(window)
    return torch.fft.rfft(padded.unfold(-1, n_fft, hop_length) * F.pad(window, (spare // 2, spare - spare // 2))).mT


def _eliminate(matrices: Tensor, right: Tensor) -> Tensor:
    """A⁻¹B by Gauss-Jordan without pivoting, which is stable for positive definite and for triangular A.

    The real rows lie over the imaginary ones, so that a turn is one real product. Each turn drops the column it clears.
    """
    size, scale = matrices.shape[-1], matrices.diagonal(dim1=-2, dim2=-1).abs().amax(-1)[..., None, None]
    right = right / scale
    both = torch.cat([(matrices / scale).expand(*right.shape[:-1], -1), right], -1).to(torch.complex128)

    def clear_column(rows: Tensor, index: Tensor, unit: Tensor) -> tuple[Tensor, list[Tensor]]:
        pivot_row = torch.complex(rows[..., index, :], rows[..., index + size, :])
        pivot_row = pivot_row[..., 1:] / pivot_row[..., :1]
        real, imaginary = rows[..., :size, :1] - unit[:, None], rows[..., size:, :1]
        factors = torch.cat([torch.cat([real, -imaginary], -1), torch.cat([imaginary, real], -1)], -2)
        return rows[..., 1:] - factors @ torch.stack([pivot_row.real, pivot_row.imag], -2), []

    rows, _ = scan(clear_column, torch.cat([both.real, both.imag], -2), torch.arange(size), torch.eye(size))
    return torch.complex(*rows.chunk(2, -2)).to(matrices.dtype)


def _cholesky(matrices: Tensor) -> Tensor:
    indices = torch.arange(matrices.shape[-1])

    def next_column(rest: Tensor, index: Tensor) -> tuple[Tensor, list[Tensor]]:
        column = rest[..., index] * (indices >= index)
        column = column / column[..., index, None].real.sqrt()
        return rest - column[..., None] * column[..., None, :].conj(), [column]

    return scan(next_column, matrices, indices)[1][0].movedim(0, -1)


@COMPLEX.of("sum_weighted_outer_products")
def _outer_sums(y: Tensor, weights: Tensor, include_unweighted: bool) -> Tensor:
    """With the packing of `spatial.scm_kernels`: Re + Im of the result takes two real products, not four."""
    weights = F.pad(weights, (0, 0, 0, int(include_unweighted)), value=1.0)[:, :, None] / 2
    first, second = (((y.imag + sign * y.real)[:, None] * weights).flatten(1, 2) for sign in (1, -1))
    packed = (first @ y.real.mT + second @ y.imag.mT).unflatten(1, (weights.shape[1], -1))
    return torch.complex(packed + packed.mT, packed - packed.mT)


@COMPLEX.of("compute_half_quadratic_forms")
def _half_forms(y: Tensor, hermitian: Tensor) -> Tensor:
    packed = (hermitian.real + hermitian.imag).flatten(1, 2) / 2
    first, second = ((packed @ part).unflatten(1, (hermitian.shape[1], -1)) for part in (y.real, y.imag))
    return (first * (y.imag + y.real)[:, None] + second * (y.imag - y.real)[:, None]).sum(2)


@COMPLEX.of("apply_diagonal_loading")
@REWRITES.of("apply_diagonal_loading")
def _loaded(matrices: Tensor, loading: float) -> Tensor:
    double = matrices.to(torch.complex128)
    return double + loading * make_safe_denominator(compute_trace(double)) * torch.eye(double.shape[-1])


_FACTORIZATIONS: dict[str, Callable] = {
    "linalg_solve_ex": lambda *system: SimpleNamespace(result=_eliminate(*system)),
    "linalg_solve_triangular": lambda matrices, right, upper: _eliminate(matrices, right),
    "linalg_cholesky_ex": lambda matrices: SimpleNamespace(L=_cholesky(matrices)),
}
REWRITES |= _FACTORIZATIONS
COMPLEX |= _FACTORIZATIONS
