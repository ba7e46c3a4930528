"""Steered response power with the phase transform, SRP-PHAT (DiBiase, 2000)."""

from torch import Tensor

from jointnet.layers import register
from jointnet.localize.grid_search import GridSearch, SearchSpace
from jointnet.spatial import Mixture
from jointnet.spatial.covariance import SteeredPower, compute_scm
from jointnet.spatial.numerics import normalize_complex


def compute_phat_scm(mixture: Mixture, band: slice) -> Tensor:
    """Return the SCM (batch, 1, freq, mic, mic) of the unit-magnitude spectrum at the frequencies `band`."""
    return compute_scm(normalize_complex(mixture.spectrum[:, :, band]))


def _build_broadband_power(space: SearchSpace) -> SteeredPower:
    """Return the steered power summed over frequency, for steering vectors with unit-magnitude entries."""
    return SteeredPower(space.compute_steering().sgn())


@register("localizer", "srp_phat")
class SrpPhat(GridSearch):
    def scores(self, mixture: Mixture) -> Tensor:
        """Return the sum over all bins y of |dᴴ (y / |y|)|²."""
        space = self.get_search_space(mixture)
        return space.get_table(_build_broadband_power)(compute_phat_scm(mixture, space.band))[:, 0, 0]
