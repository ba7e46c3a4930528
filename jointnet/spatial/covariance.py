"""Linear algebra of array processing: spatial covariance matrices (SCMs), diagonal loading, solves, beamforming."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from jointnet.spatial.control import primitive
from jointnet.spatial.numerics import full_precision, make_safe_denominator
from jointnet.spatial.scm_kernels import BeamformerProduct, QuadraticForms, WeightedOuterProducts


def _fold_frequencies(values: Tensor) -> Tensor:
    """Reshape (batch, k, freq, ...) to (batch * freq, k, ...), the layout of the SCM kernels."""
    return values.transpose(1, 2).flatten(0, 1)


@full_precision
def compute_scm(spectrum: Tensor, weights: Tensor | None = None, include_unweighted: bool = False) -> Tensor:
    """Compute the weighted SCMs Σₜ w y yᴴ as (batch, k, freq, mic, mic), not normalized by Σₜ w.

    `spectrum` is (batch, mic, freq, frame) and zero in its padding; `weights` is (batch, k, freq, frame).
    If `include_unweighted` is true, or `weights` is None, the unweighted SCM is appended along k.
    """
    batch_size, _, bin_count, frame_count = spectrum.shape
    y = _fold_frequencies(spectrum.resolve_conj())
    row_weights = y.real.new_empty(len(y), 0, frame_count) if weights is None else _fold_frequencies(weights)
    scms = WeightedOuterProducts.apply(
        y.contiguous(), row_weights.to(y.real.dtype), include_unweighted or weights is None
    )
    return scms.unflatten(0, (batch_size, bin_count)).transpose(1, 2)


def split_into_blocks(values: Tensor, block_frames: int) -> Tensor:
    """Reshape (..., frame) to (..., block, block_frames), zero-padding the last block."""
    return F.pad(values, (0, -values.shape[-1] % block_frames)).unflatten(-1, (-1, block_frames))


def compute_block_scm(spectrum: Tensor, weights: Tensor, block_frames: int) -> Tensor:
    """Apply `compute_scm` to every block of `block_frames` frames. Returns (batch, k, block, freq, mic, mic)."""

    def fold_blocks(values: Tensor) -> Tensor:
        return split_into_blocks(values, block_frames).movedim(3, 1).flatten(0, 1)

    return compute_scm(fold_blocks(spectrum), fold_blocks(weights)).unflatten(0, (len(spectrum), -1)).transpose(1, 2)


@full_precision
def compute_quadratic_form(spectrum: Tensor, matrices: Tensor) -> Tensor:
    """Compute yᴴAy as (batch, k, freq, frame), for Hermitian `matrices` A of shape (batch, k, freq, mic, mic)."""
    batch_size, _, bin_count, _ = spectrum.shape
    y = _fold_frequencies(spectrum.resolve_conj())
    forms = QuadraticForms.apply(y.contiguous(), _fold_frequencies(matrices.to(y.dtype)))
    return forms.unflatten(0, (batch_size, bin_count)).transpose(1, 2)


def compute_trace(matrices: Tensor) -> Tensor:
    """Compute the real part of the trace, as (..., 1, 1)."""
    return matrices.diagonal(dim1=-2, dim2=-1).sum(-1).real[..., None, None]


def _make_identity_like(matrices: Tensor) -> Tensor:
    return torch.eye(matrices.shape[-1], dtype=matrices.dtype, device=matrices.device)


@primitive
def _apply_diagonal_loading(matrices: Tensor, loading: float) -> Tensor:
    loaded = matrices.to(torch.complex128, copy=True)
    diagonal = loaded.diagonal(dim1=-2, dim2=-1)
    diagonal += loading * make_safe_denominator(diagonal.real.sum(-1, keepdim=True))
    return loaded


@full_precision
def solve_regularized(matrices: Tensor, right_hand_side: Tensor, loading: float) -> Tensor:
    """Compute (Φ + loading · tr Φ · I)⁻¹ B in double precision. The trace of a zero Φ is taken as 1."""
    loaded = _apply_diagonal_loading(matrices, loading)
    return torch.linalg.solve_ex(loaded, right_hand_side.to(torch.complex128)).result


def compute_cholesky(coherence: Tensor, loading: float) -> Tensor:
    """Compute L with L Lᴴ = Γ + loading · I, for a coherence matrix Γ whose diagonal is at most 1."""
    return torch.linalg.cholesky_ex(coherence + loading * _make_identity_like(coherence)).L


def compute_inverse_cholesky(coherence: Tensor, loading: float) -> Tensor:
    """Compute L⁻¹ for the L of `compute_cholesky`: the whitening matrix of a sound field with that coherence."""
    factor = compute_cholesky(coherence, loading)
    return torch.linalg.solve_triangular(factor, _make_identity_like(coherence), upper=False)


class _InverseAndLogDeterminant(torch.autograd.Function):
    """Computed from the Cholesky factor, with a closed-form gradient that costs two small matrix products."""

    @staticmethod
    def forward(ctx: Any, coherence: Tensor, loading: float) -> tuple[Tensor, Tensor]:
        whitening = compute_inverse_cholesky(coherence, loading)
        inverse = whitening.mH @ whitening
        ctx.save_for_backward(inverse)
        return inverse, -2 * whitening.diagonal(dim1=-2, dim2=-1).real.log().sum(-1)

    @staticmethod
    def backward(ctx: Any, grad_inverse: Tensor, grad_logdet: Tensor) -> tuple[Tensor, None]:
        (inverse,) = ctx.saved_tensors
        return inverse * grad_logdet[..., None, None] - inverse @ grad_inverse @ inverse, None


def compute_inverse_and_logdet(covariances: Tensor, loading: float) -> tuple[Tensor, Tensor]:
    """Compute the inverse and the log-determinant of Φ / tr Φ + loading · I, in double precision."""
    scms = covariances.to(torch.complex128)
    return _InverseAndLogDeterminant.apply(scms * make_safe_denominator(compute_trace(scms)).reciprocal(), loading)


@full_precision
def apply_weights(weights: Tensor, spectrum: Tensor, block_frames: int | None = None) -> Tensor:
    """Compute the beamformer output wᴴy as (batch, beam, freq, frame), for w of shape (batch, beam, block, freq, mic).

    Every block of `weights` applies to `block_frames` frames; a single block applies to all frames.
    """
    conjugate_weights = weights.to(spectrum.dtype).conj().permute(0, 3, 2, 1, 4).contiguous().resolve_conj()
    y = spectrum.transpose(1, 2)
    if weights.shape[2] == 1 or block_frames is None:
        return BeamformerProduct.apply(conjugate_weights.squeeze(2), y).transpose(1, 2)
    beams = BeamformerProduct.apply(conjugate_weights, split_into_blocks(y, block_frames).transpose(2, 3))
    return beams.permute(0, 3, 1, 2, 4).flatten(-2)[..., : y.shape[-1]]


class SteeredPower:
    """Steered response power Σ_f dᴴΦd in equal-width bands, for steering vectors d of (batch, point, freq, mic).

    Re + Im of every outer product d dᴴ is precomputed, so evaluating an SCM Φ costs one real matrix product.
    """

    def __init__(self, steering: Tensor, band_count: int = 1) -> None:
        real, imaginary = torch.view_as_real(steering).permute(4, 0, 2, 3, 1).contiguous()[:, :, :, :, None]
        outer = ((real + imaginary) * real.transpose(2, 3)).addcmul_(imaginary - real, imaginary.transpose(2, 3))
        self._outer_products = outer.view(len(steering), band_count, -1, steering.shape[1])

    @full_precision
    def __call__(self, covariances: Tensor) -> Tensor:
        """Map SCMs (batch, k, freq, mic, mic) to power (batch, k, band, point)."""
        band_count = self._outer_products.shape[1]
        packed = (covariances.real + covariances.imag).reshape(*covariances.shape[:2], band_count, -1)
        return (packed.transpose(1, 2) @ self._outer_products).transpose(1, 2)
