"""Perceptual linear prediction (PLP; Hermansky, 1990) and RASTA-PLP (Hermansky and Morgan, 1994)."""

import math

import torch
from torch import Tensor
from torchaudio.functional import lfilter

from jointnet.layers import State
from jointnet.recognize.cepstra import BIN_FREQUENCIES, Cepstra, compute_deltas
from jointnet.recognize.features import ENERGY_FLOOR

RASTA_POLE = 0.94


def _compute_bark_centres(band_count: int) -> Tensor:
    return (torch.arange(band_count) + 0.5) * (6 * (BIN_FREQUENCIES[-1] / 600).asinh() / band_count)


def _compute_equal_loudness_weights(band_count: int) -> Tensor:
    """Compute the power weights (band,) of the 40 dB equal-loudness curve."""
    omega_squared = (math.tau * 600 * (_compute_bark_centres(band_count) / 6).sinh()).square()
    return (omega_squared / (omega_squared + 6.3e6)).square() * (omega_squared + 56.8e6) / (omega_squared + 0.38e9)


def _compute_lpc_cepstra(autocorrelation: Tensor) -> Tensor:
    """Fit an all-pole model to `autocorrelation` (..., order + 1) by Levinson's recursion, and return its cepstra."""
    lags = autocorrelation.movedim(-1, 0).contiguous()
    error = lags[0]
    coefficients = lags[:0]
    for order in range(1, len(lags)):
        reversed_coefficients = coefficients.flip(0)
        reflection = (lags[order] - (reversed_coefficients * lags[1:order]).sum(0)) / error
        coefficients = torch.cat([coefficients - reflection * reversed_coefficients, reflection[None]])
        error = error * (1 - reflection.square())
    weighted_cepstra = lags[:0]  # n · cₙ, by descending n.
    for n in range(1, len(lags)):
        term = n * coefficients[n - 1] + (weighted_cepstra * coefficients[: n - 1]).sum(0)
        weighted_cepstra = torch.cat([term[None], weighted_cepstra])
    cepstra = weighted_cepstra.flip(0).movedim(0, -1) / torch.arange(1, len(lags), device=lags.device)
    return torch.cat([error.log()[..., None], cepstra], -1)


class Plp(Cepstra):
    """Critical bands, equal-loudness weights and a cube root, then the cepstra of an all-pole model."""

    scale = 3.0
    preemphasis = 0.0

    def make_filterbank(self, band_count: int) -> Tensor:
        bark_offsets = 6 * (BIN_FREQUENCIES[:, None] / 600).asinh() - _compute_bark_centres(band_count)
        # The lower skirt is shallower than the upper one, because masking spreads mainly upwards in frequency.
        masking = 10 ** torch.minimum(bark_offsets + 0.5, -2.5 * (bark_offsets - 0.5)).clamp(max=0)
        return masking * _compute_equal_loudness_weights(band_count)

    def compute_cepstra(
        self, energies: Tensor, mean_energy: Tensor, lengths: Tensor, state: State
    ) -> tuple[Tensor, State]:
        return _compute_lpc_cepstra((energies / mean_energy + ENERGY_FLOOR) ** (1 / 3) @ self.dct_basis), None


class RastaPlp(Plp):
    """PLP with every log band energy band-pass filtered over time, which removes the channel's frequency response."""

    loudness_weights: Tensor
    filter_coefficients: Tensor
    scale = 4.0

    def __init__(self, band_count: int, cepstrum_count: int = 13, delta_order: int = 2, causal: bool = False) -> None:
        super().__init__(band_count, cepstrum_count, delta_order, causal)
        loudness_weights = _compute_equal_loudness_weights(band_count).clamp(min=ENERGY_FLOOR)
        self.register_buffer("loudness_weights", loudness_weights, persistent=False)
        self.register_buffer("filter_coefficients", torch.tensor([[1, -RASTA_POLE], [1, 0]]), persistent=False)

    def compute_cepstra(
        self, energies: Tensor, mean_energy: Tensor, lengths: Tensor, state: State
    ) -> tuple[Tensor, State]:
        cache, last_output = state or (None, torch.zeros_like(energies[:, :1]))
        deltas, cache = compute_deltas(torch.log(energies / mean_energy + ENERGY_FLOOR), lengths, self.causal, cache)
        filtered = lfilter(torch.cat([last_output, deltas], 1).mT, *self.filter_coefficients, clamp=False).mT[:, 1:]
        autocorrelation = (filtered.exp() * self.loudness_weights) ** (1 / 3) @ self.dct_basis
        return _compute_lpc_cepstra(autocorrelation), (cache, filtered[:, -1:])
