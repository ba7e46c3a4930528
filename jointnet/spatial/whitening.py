"""Diffuse-field whitening, which makes the similarity of a bin to a steering vector comparable across arrays."""

from functools import lru_cache

import torch
from torch import Tensor

from jointnet.spatial.array import Array
from jointnet.spatial.covariance import apply_weights, compute_inverse_cholesky, compute_scm
from jointnet.spatial.numerics import full_precision, make_safe_denominator, power
from jointnet.spatial.scm_kernels import view_as_interleaved
from jointnet.spatial.stft import Stft

DIAGONAL_LOADING = 0.03
BLIND_LOADING = 1e-3
QUIET_BIN_FLOOR = 0.01
"""Bins under this fraction of their frequency's mean energy count less in the blind estimate."""


def _whiten_columns(whitening: Tensor, columns: Tensor) -> tuple[Tensor, Tensor]:
    """Multiply complex `columns` (..., mic, n) by the real matrix `whitening`, as one real product.

    Returns the whitened columns at unit norm, and their energies (..., n) before normalization.
    """
    product = whitening @ view_as_interleaved(columns)
    squares = product.square().sum(-2)
    whitened = torch.view_as_complex(product.unflatten(-1, (-1, 2)))
    energy = squares[..., ::2] + squares[..., 1::2]
    return whitened * make_safe_denominator(energy).rsqrt()[:, :, None], energy


@lru_cache(maxsize=1)
def _compute_whitening_matrix(array: Array, stft: Stft) -> Tensor:
    """Compute (batch, freq, mic, mic). Cached, because streaming requests it several times per second."""
    coherence = array.compute_diffuse_coherence(stft.frequencies(array.channel_mask.device))
    return compute_inverse_cholesky(coherence, DIAGONAL_LOADING).float()


def _whiten_blindly(spectrum: Tensor) -> tuple[Tensor, Tensor]:
    """As `_whiten_columns`, by the coherence of `spectrum` itself, with quiet and loud bins weighted alike.

    Equalizing the microphones' gains is part of it. The energy keeps the spectral shape of the input.
    """
    observed = spectrum.detach()
    energy = power(observed).sum(1, keepdim=True)
    mean_energy = energy.sum(-1, keepdim=True) / (energy > 0).sum(-1, keepdim=True).clamp(min=1)
    scm = compute_scm(observed, 1 / make_safe_denominator(energy + QUIET_BIN_FLOOR * mean_energy))[:, 0]
    variances = scm.diagonal(dim1=-2, dim2=-1).real.double()
    gains = make_safe_denominator(variances).rsqrt()
    whitening = compute_inverse_cholesky(scm * (gains[..., None] * gains[..., None, :]), BLIND_LOADING)
    whitening = whitening * (gains * variances.sum(-1, keepdim=True).sqrt())[..., None, :]
    whitened = whitening.to(spectrum.dtype) @ spectrum.transpose(1, 2)
    whitened_energy = power(whitened).sum(2)
    return whitened * make_safe_denominator(whitened_energy).rsqrt()[:, :, None], whitened_energy


class Whitened:
    """A spectrum whitened by its array's diffuse-field coherence, which makes reverberation spatially white.

    Without a geometry the coherence is estimated from the spectrum, and there are no steering vectors.
    """

    @full_precision
    def __init__(self, spectrum: Tensor, array: Array, stft: Stft) -> None:
        self.array = array
        self.frequencies = stft.frequencies(spectrum.device)
        if array.has_geometry:
            self._whitening = _compute_whitening_matrix(array, stft)
            normalized, energy = _whiten_columns(self._whitening, spectrum.transpose(1, 2))
        else:
            normalized, energy = _whiten_blindly(spectrum)
        self.energy = energy
        """(batch, freq, frame): the energy after whitening."""
        self.unit = normalized.transpose(1, 2)
        """(batch, mic, freq, frame): the whitened vector of every bin, at unit norm."""

    @full_precision
    def steering(
        self, azimuth: Tensor, elevation: Tensor, bins: slice = slice(None), distance: Tensor | None = None
    ) -> Tensor:
        """Compute whitened unit-norm steering vectors (batch, ..., freq, mic) for angles (batch, ...) in radians."""
        steering = self.array.steering(self.frequencies[bins], azimuth, elevation, distance)
        columns = steering.flatten(1, -3).permute(0, 2, 3, 1).contiguous()
        normalized, _ = _whiten_columns(self._whitening[:, bins], columns)
        return normalized.permute(0, 3, 1, 2).reshape(steering.shape)

    def compute_steering_similarity(
        self, steering: Tensor, block_frames: int | None = None, bins: slice = slice(None)
    ) -> Tensor:
        """Compute |dᴴy|² in [0, 1] as (batch, beam, freq, frame), for whitened d of (batch, beam, block, freq, mic)."""
        return power(apply_weights(steering, self.unit[:, :, bins], block_frames))
