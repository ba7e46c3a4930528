"""Generalized cross-correlation with the phase transform, GCC-PHAT (Knapp and Carter, 1976)."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from jointnet.layers import register
from jointnet.localize.grid_search import GridSearch, SearchSpace, list_mic_pairs
from jointnet.spatial import Mixture
from jointnet.spatial.covariance import compute_scm, compute_trace
from jointnet.spatial.numerics import make_safe_denominator, normalize_complex

UPSAMPLING_FACTOR = 8


def compute_gcc_phat(mixture: Mixture, band: slice) -> Tensor:
    """Return the circular correlations (batch, pair, lag) of `list_mic_pairs`, at `UPSAMPLING_FACTOR` lags per sample.

    A peak at a positive lag means that the sound reaches the pair's first microphone later than its second.
    """
    scm = compute_scm(mixture.spectrum[:, :, band])[:, 0]
    first_mics, second_mics = list_mic_pairs(mixture.array)
    cross_spectra = (scm / make_safe_denominator(compute_trace(scm)))[..., first_mics, second_mics].mT
    padded_phases = F.pad(normalize_complex(cross_spectra), (band.start, 0))
    return torch.fft.irfft(padded_phases, UPSAMPLING_FACTOR * mixture.stft.size)


def _build_interpolation_table(space: SearchSpace, lag_count: int) -> tuple[Tensor, Tensor]:
    """Return the lag indices and weights (batch, pair, scored point, 4) of a Catmull-Rom spline at each azimuth's TDOA.

    The delays come from the mean slope of the steering vector's phase, so they are defined for an HRTF too.
    """
    steering = space.compute_steering()
    first_mics, second_mics = list_mic_pairs(space.array)
    delays = (steering[:, :, :-1] * steering[:, :, 1:].conj()).sum(2).angle() * (lag_count / math.tau)
    lag = (delays[..., first_mics] - delays[..., second_mics]).mT
    lag_indices = (lag.floor().long()[..., None] + torch.arange(-1, 3, device=lag.device)) % lag_count
    t = lag - lag.floor()
    weights = [-t * (1 - t) ** 2, 2 + t**2 * (3 * t - 5), t * (1 + t * (4 - 3 * t)), t**2 * (t - 1)]
    return lag_indices, torch.stack(weights, -1) / 2


@register("localizer", "gcc_phat")
class GccPhat(GridSearch):
    """Unlike SRP-PHAT, it normalizes the cross-spectra after summing them over time, so loud frames dominate."""

    def scores(self, mixture: Mixture) -> Tensor:
        """Return the sum over microphone pairs of their correlation at each azimuth's TDOA."""
        space = self.get_search_space(mixture)
        correlations = compute_gcc_phat(mixture, space.band)
        lag_indices, weights = space.get_table(_build_interpolation_table, correlations.shape[-1])
        return (correlations.gather(-1, lag_indices.flatten(2)).view_as(weights) * weights).sum((1, 3))
