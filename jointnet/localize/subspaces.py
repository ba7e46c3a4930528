"""Signal and noise subspaces of SCMs, for MUSIC and TOPS."""

import torch
from torch import Tensor

from jointnet.spatial import Array
from jointnet.spatial.covariance import compute_trace
from jointnet.spatial.numerics import make_safe_denominator


def normalize_trace(scm: Tensor) -> Tensor:
    """Return Φ / tr Φ in complex128. A zero matrix stays zero."""
    scm = scm.to(torch.complex128)
    return scm / make_safe_denominator(compute_trace(scm))


def split_subspaces(matrices: Tensor, array: Array, signal_rank: int) -> tuple[Tensor, Tensor]:
    """Return the signal eigenvectors (batch, freq, mic, rank) of Hermitian `matrices`, and the noise projector.

    If an example has no more than `signal_rank` valid microphones, its first eigenvectors are set to zero.
    """
    rank = min(signal_rank, matrices.shape[-1])
    column_mask = torch.arange(rank, 0, -1, device=matrices.device) < array.channel_mask.sum(-1, keepdim=True)
    signal_basis = torch.linalg.eigh(matrices).eigenvectors[..., -rank:] * column_mask[:, None, None]
    identity = torch.diag_embed(array.channel_mask[:, None].to(signal_basis.dtype))
    return signal_basis, identity - signal_basis @ signal_basis.mH
