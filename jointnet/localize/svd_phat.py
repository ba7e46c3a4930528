"""SRP-PHAT through a low-rank factorization of its steering table (Grondin and Glass, 2019)."""

from typing import Annotated

import torch
from pydantic import Field, PositiveInt
from torch import Tensor

from jointnet.layers import register
from jointnet.localize.grid_search import DEFAULT_HIGH_HZ, DEFAULT_LOW_HZ, GridSearch, SearchSpace, list_mic_pairs
from jointnet.localize.srp import compute_phat_scm
from jointnet.spatial import Mixture
from jointnet.spatial.numerics import full_precision
from jointnet.spatial.scm_kernels import view_as_interleaved


def _factorize_steering_table(space: SearchSpace, tolerance: float) -> tuple[Tensor, Tensor]:
    """Return (batch, 2 · freq · pair, rank) and (batch, rank, scored point), whose product approximates the table."""
    phases = space.compute_steering().sgn() * space.point_mask[..., None, None]
    first_mics, second_mics = list_mic_pairs(space.array)
    table = view_as_interleaved((phases[..., first_mics] * phases[..., second_mics].conj()).flatten(2))
    eigenvalues, eigenvectors = torch.linalg.eigh((table @ table.mT).double())
    is_retained = eigenvalues > tolerance * eigenvalues[:, -1:]
    rank = max(1, int(is_retained.sum(-1).max()))
    basis = (eigenvectors * is_retained[:, None])[..., -rank:].float()
    return table.mT @ basis, basis.mT


@register("localizer", "svd_phat")
class SvdPhat(GridSearch):
    """Drops the singular values whose square is below `tolerance` times the square of the largest.

    The factorization is computed once per array. Only the last, small product of a search depends on `points`.
    """

    def __init__(
        self,
        talkers: PositiveInt = 3,
        points: PositiveInt = 360,
        low: float = DEFAULT_LOW_HZ,
        high: float = DEFAULT_HIGH_HZ,
        threshold: float = 0.6,
        tolerance: Annotated[float, Field(ge=1e-6, lt=1)] = 1e-5,
    ) -> None:
        super().__init__(talkers, points, low, high, threshold)
        self.tolerance = tolerance

    @full_precision
    def scores(self, mixture: Mixture) -> Tensor:
        """Return approximately half of the SRP-PHAT spectrum, minus a constant."""
        space = self.get_search_space(mixture)
        first_mics, second_mics = list_mic_pairs(mixture.array)
        projection, basis = space.get_table(_factorize_steering_table, self.tolerance)
        cross_spectra = compute_phat_scm(mixture, space.band)[..., first_mics, second_mics]
        return (view_as_interleaved(cross_spectra.flatten(2)) @ projection @ basis)[:, 0]
