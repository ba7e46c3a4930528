"""The test of orthogonality of projected subspaces, TOPS (Yoon, Kaplan and McClellan, 2006)."""

import torch
from pydantic import PositiveInt
from torch import Tensor

from jointnet.layers import register
from jointnet.localize.grid_search import DEFAULT_HIGH_HZ, DEFAULT_LOW_HZ, GridSearch, build_unit_steering
from jointnet.localize.subspaces import normalize_trace, split_subspaces
from jointnet.spatial import Mixture
from jointnet.spatial.covariance import compute_scm, compute_trace
from jointnet.spatial.numerics import full_precision, make_safe_denominator, power

UNUSED_DIMENSION_PENALTY = 1e6
"""Keeps a zero column of the signal basis from giving the smallest singular value."""


@register("localizer", "tops")
class Tops(GridSearch):
    """Transforms the loudest frequency's signal subspace (`subspace` dimensions) to all others, for each azimuth.

    At a source's azimuth, one vector of the transformed subspace is orthogonal to the noise subspaces of all
    frequencies. If `projects`, the azimuth's steering vector is first projected out. It is not differentiable.
    """

    def __init__(
        self,
        talkers: PositiveInt = 3,
        points: PositiveInt = 360,
        low: float = DEFAULT_LOW_HZ,
        high: float = DEFAULT_HIGH_HZ,
        threshold: float = 0.3,
        subspace: PositiveInt = 2,
        projects: bool = False,
    ) -> None:
        super().__init__(talkers, points, low, high, threshold)
        self.signal_rank = subspace
        self.projects = projects

    @torch.no_grad()
    @full_precision
    def scores(self, mixture: Mixture) -> Tensor:
        """Return 1 / σ_min([U₁ᴴE₁ | U₂ᴴE₂ | ...]), for transformed signal subspaces U and noise subspaces E."""
        space = self.get_search_space(mixture)
        spectrum = mixture.spectrum[:, :, space.band]
        steering = space.get_table(build_unit_steering)
        scm = normalize_trace(compute_scm(spectrum)[:, 0])
        signal_bases, noise_projectors = split_subspaces(scm, mixture.array, self.signal_rank)
        noise_projectors = (noise_projectors * compute_trace(scm)).to(steering.dtype)

        example_indices = torch.arange(len(mixture.lengths), device=mixture.device)
        loudest_bin = power(spectrum).sqrt().sum((1, 3)).argmax(-1)
        basis = signal_bases[example_indices, None, loudest_bin]
        reference_steering = steering[example_indices, :, loudest_bin, :, None].to(basis.dtype)
        penalty = torch.diag_embed(1 - power(basis).sum(-2)) * UNUSED_DIMENSION_PENALTY
        if self.projects:
            basis = basis - reference_steering * (reference_steering.mH @ basis)

        # U = diag(d) T with the same T at every frequency, so T factors out of the sum over frequencies.
        transform = basis * reference_steering.conj() / make_safe_denominator(power(reference_steering))
        summed_rows = [
            (steering[..., mic_index, None].conj() * projector_row[:, None] * steering).sum(2)
            for mic_index, projector_row in enumerate(noise_projectors.unbind(2))
        ]
        gram_matrix = transform.mH @ torch.stack(summed_rows, 2).to(basis.dtype) @ transform
        min_eigenvalue = torch.linalg.eigvalsh(gram_matrix + penalty)[..., 0]
        has_signal = compute_trace(scm).sum(1)[..., 0] > 0
        return min_eigenvalue.clamp(min=1e-6).rsqrt().float() * has_signal
