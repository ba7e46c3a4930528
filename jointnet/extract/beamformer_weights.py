"""The beamformers' equations.

Steering vectors d and weights w end in (mic,), and spatial covariance matrices (SCMs) Φ in (mic, mic). `reference` is
the one-hot vector u of the reference microphone. `loading` is relative to the trace of the SCM that is inverted.
"""

import torch
from torch import Tensor

from jointnet.spatial.covariance import compute_scm, compute_trace, solve_regularized
from jointnet.spatial.numerics import full_precision, make_safe_denominator

# The interference SCM is a difference of two float32 sums, and could be indefinite where only the target is active.
# So it keeps a fraction of the mixture's SCM, and a fraction of that SCM's trace on its diagonal.
MIXTURE_SCM_FRACTION = 1e-5
ROUNDING_LOADING = 4e-7


def compute_masked_scms(spectrum: Tensor, masks: Tensor) -> tuple[Tensor, Tensor]:
    """Return the target and interference SCMs (batch, talker, freq, mic, mic), under `masks` and 1 − `masks`.

    `spectrum` is (batch, mic, freq, frame), and is read once. `masks` is (batch, talker, freq, frame).
    """
    target_scm, mixture_scm = compute_scm(spectrum, masks, include_unweighted=True).split([masks.shape[1], 1], 1)
    identity = torch.eye(mixture_scm.shape[-1], device=mixture_scm.device)
    diagonal_floor = ROUNDING_LOADING * compute_trace(mixture_scm).detach() * identity
    return target_scm, (1 + MIXTURE_SCM_FRACTION) * mixture_scm + diagonal_floor - target_scm


def compute_mvdr_weights(steering: Tensor, scm: Tensor, loading: float) -> Tensor:
    """Return Φ⁻¹d / dᴴΦ⁻¹d, which minimizes the output power subject to wᴴd = 1."""
    numerator = solve_regularized(scm, steering[..., None], loading)[..., 0]
    return numerator / make_safe_denominator((steering.conj() * numerator).sum(-1, keepdim=True).real)


@full_precision
def compute_lcmv_weights(constraints: Tensor, scm: Tensor, loading: float, slack: float) -> Tensor:
    """Return Φ⁻¹C (CᴴΦ⁻¹C)⁻¹ for `constraints` C (..., mic, talker): a column passes one talker and nulls the rest.

    `slack` is the loading of CᴴΦ⁻¹C, which is singular at DC and for two talkers with the same DOA.
    """
    solution = solve_regularized(scm, constraints, loading)
    return solve_regularized(constraints.mH.to(solution.dtype) @ solution, solution.mH, slack).mH


def _select_reference_column(matrices: Tensor, reference: Tensor) -> Tensor:
    """Return Au / tr A."""
    return (matrices * reference[..., None, :]).sum(-1) / make_safe_denominator(compute_trace(matrices)[..., 0])


def compute_souden_weights(target_scm: Tensor, interference_scm: Tensor, reference: Tensor, loading: float) -> Tensor:
    """Return Φᵢ⁻¹Φₛu / tr(Φᵢ⁻¹Φₛ), the MVDR beamformer of Souden, Benesty and Affes (2010)."""
    return _select_reference_column(solve_regularized(interference_scm, target_scm, loading), reference)


@full_precision
def compute_principal_eigenvector(
    target_scm: Tensor, interference_scm: Tensor, reference: Tensor, loading: float, squaring_count: int
) -> Tensor:
    """Return the principal eigenvector of Φᵢ⁻¹Φₛ, scaled to reproduce the target at the reference microphone.

    It is a column of the projector to which powers of that matrix converge. Unlike an eigendecomposition, repeated
    squaring has a finite gradient at repeated eigenvalues.
    """
    matrix_power = solve_regularized(interference_scm, target_scm, loading)
    for _ in range(squaring_count):
        matrix_power = matrix_power / make_safe_denominator(compute_trace(matrix_power))
        matrix_power = matrix_power @ matrix_power
    return _select_reference_column(matrix_power, reference)
