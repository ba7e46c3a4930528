"""The MVDR spatial spectrum (Capon, 1969)."""

import torch
from pydantic import PositiveFloat, PositiveInt
from torch import Tensor

from jointnet.layers import register
from jointnet.localize.grid_search import DEFAULT_HIGH_HZ, DEFAULT_LOW_HZ, GridSearch, build_narrowband_power
from jointnet.spatial import Mixture
from jointnet.spatial.covariance import compute_inverse_and_logdet, compute_scm, compute_trace


@register("localizer", "capon")
class Capon(GridSearch):
    """`loading` is the diagonal loading, relative to the trace of each frequency's SCM."""

    def __init__(
        self,
        talkers: PositiveInt = 3,
        points: PositiveInt = 360,
        low: float = DEFAULT_LOW_HZ,
        high: float = DEFAULT_HIGH_HZ,
        threshold: float = 0.5,
        loading: PositiveFloat = 1e-3,
    ) -> None:
        super().__init__(talkers, points, low, high, threshold)
        self.loading = loading

    def scores(self, mixture: Mixture) -> Tensor:
        """Return the sum over frequencies of 1 / (dᴴΦ⁻¹d), each scaled to a maximum of 1."""
        space = self.get_search_space(mixture)
        scm = compute_scm(mixture.spectrum[:, :, space.band])
        inverse_scm, _ = compute_inverse_and_logdet(scm, self.loading)
        inverse_power = space.get_table(build_narrowband_power)(inverse_scm.to(torch.complex64))[:, 0]
        spectra = space.normalize_spectra(inverse_power.clamp(min=0.5).reciprocal())
        has_signal = compute_trace(scm)[:, 0, :, 0] > 0
        return (spectra * has_signal).sum(1)
