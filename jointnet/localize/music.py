"""MUSIC (Schmidt, 1986), with per-frequency normalization (Salvati et al., 2014) and noise whitening (Nakamura et al.,
2012)."""

import math
from typing import Literal

import torch
from pydantic import PositiveInt
from torch import Tensor

from jointnet.layers import register
from jointnet.localize.grid_search import (
    DEFAULT_HIGH_HZ,
    DEFAULT_LOW_HZ,
    GridSearch,
    SearchSpace,
    build_narrowband_power,
)
from jointnet.localize.subspaces import normalize_trace, split_subspaces
from jointnet.spatial import Mixture
from jointnet.spatial.covariance import compute_inverse_cholesky, compute_scm, compute_trace
from jointnet.spatial.numerics import full_precision, make_safe_denominator, power

NOISE_FRAME_FRACTION = 0.2
NOISE_LOADING = 3e-4


def estimate_noise_scm(spectrum: Tensor) -> Tensor:
    """Return the SCM (batch, 1, freq, mic, mic) of the quietest `NOISE_FRAME_FRACTION` of the non-zero frames."""
    energy = power(spectrum).sum((1, 2))
    ranks = energy.masked_fill(energy == 0, math.inf).argsort().argsort()
    is_noise_frame = ranks < NOISE_FRAME_FRACTION * (energy > 0).sum(-1, keepdim=True)
    return compute_scm(spectrum, is_noise_frame[:, None, None].expand(-1, 1, spectrum.shape[2], -1).float())


@register("localizer", "music")
class Music(GridSearch):
    """The signal subspace has `subspace` dimensions per frequency, and at most one fewer than the valid microphones.

    `decomposition` selects how it is computed from the SCM Φ: `evd` takes the eigenvectors of Φ, `gevd` the generalized
    eigenvectors of Φ and the noise SCM K, and `gsvd` the right singular vectors of K⁻¹Φ. `noise` selects K: the SCM of
    the `quiet` frames, or the coherence of a `diffuse` field. It is not differentiable.
    """

    def __init__(
        self,
        talkers: PositiveInt = 3,
        points: PositiveInt = 360,
        low: float = DEFAULT_LOW_HZ,
        high: float = DEFAULT_HIGH_HZ,
        threshold: float = 0.4,
        subspace: PositiveInt = 2,
        normalized: bool = True,
        decomposition: Literal["evd", "gevd", "gsvd"] = "evd",
        noise: Literal["quiet", "diffuse"] = "quiet",
    ) -> None:
        super().__init__(talkers, points, low, high, threshold)
        self.signal_rank = subspace
        self.normalized = normalized
        self.decomposition = decomposition
        self.noise_model = noise

    def _compute_whitening(self, mixture: Mixture, band: slice) -> Tensor:
        """Return W (batch, freq, mic, mic) with WᴴW = K⁻¹."""
        if self.noise_model == "quiet":
            noise_scm = estimate_noise_scm(mixture.spectrum[:, :, band])[:, 0]
        else:
            noise_scm = mixture.array.compute_diffuse_coherence(mixture.frequencies[band])
        return compute_inverse_cholesky(normalize_trace(noise_scm), NOISE_LOADING)

    def _compute_null_spectra(self, mixture: Mixture, space: SearchSpace, scm: Tensor) -> Tensor:
        """Return (batch, freq, scored point): the fraction of each steering vector's energy in the noise subspace."""

        def compute_steered_power(matrices: Tensor) -> Tensor:
            return space.get_table(build_narrowband_power)(matrices[:, None].to(torch.complex64))[:, 0]

        def compute_noise_projector(matrices: Tensor) -> Tensor:
            return split_subspaces(matrices, mixture.array, self.signal_rank)[1]

        if self.decomposition == "evd":
            return compute_steered_power(compute_noise_projector(scm))
        whitening = self._compute_whitening(mixture, space.band)
        inverse_noise_scm = whitening.mH @ whitening
        if self.decomposition == "gsvd":
            return compute_steered_power(compute_noise_projector(scm @ inverse_noise_scm @ inverse_noise_scm @ scm))
        projector = compute_noise_projector(whitening @ scm @ whitening.mH)
        total_power = make_safe_denominator(compute_steered_power(inverse_noise_scm))
        return compute_steered_power(whitening.mH @ projector @ whitening) / total_power

    @torch.no_grad()
    @full_precision
    def scores(self, mixture: Mixture) -> Tensor:
        """Return the sum over frequencies of 1 / (dᴴEEᴴd) for the noise subspace E, each scaled to a maximum of 1 if
        `normalized`."""
        space = self.get_search_space(mixture)
        scm = normalize_trace(compute_scm(mixture.spectrum[:, :, space.band])[:, 0])
        spectra = self._compute_null_spectra(mixture, space, scm).clamp(min=1e-6).reciprocal()
        if self.normalized:
            spectra = space.normalize_spectra(spectra)
        has_signal = compute_trace(scm)[..., 0] > 0
        return (spectra * has_signal).sum(1)
