"""Cepstral features with deltas: the shared base class, MFCC and gammatone cepstra."""

import math

import torch
from torch import Tensor
from torchaudio.functional import create_dct

from jointnet.io.audio import SAMPLE_RATE
from jointnet.layers import State
from jointnet.layers.gammatone import compute_gammatone_weights
from jointnet.recognize.features import BIN_COUNT, ENERGY_FLOOR, Features, make_mel_filters
from jointnet.spatial.numerics import full_precision

CONTEXT_FRAMES = 5
LIFTER_LENGTH = 22
BIN_FREQUENCIES = torch.linspace(0, SAMPLE_RATE / 2, BIN_COUNT)


def gather_context(values: Tensor, lengths: Tensor, causal: bool, cache: Tensor | None) -> tuple[list[Tensor], Tensor]:
    """Return `CONTEXT_FRAMES` shifted copies of `values` (stream, frame, n), earliest first, and the next `cache`.

    The context is centred on every frame, or ends at it if `causal`. A stream's first and last frames are replicated.
    """
    stream_count, frame_count, _ = values.shape
    device = values.device
    if cache is None:
        left_context = CONTEXT_FRAMES - 1 if causal else CONTEXT_FRAMES // 2
        indices = torch.arange(frame_count + CONTEXT_FRAMES - 1, device=device) - left_context
        last_indices = lengths.to(device, non_blocking=True)[:, None] - 1
        padded = values[torch.arange(stream_count, device=device)[:, None], indices.minimum(last_indices).clamp(min=0)]
    else:
        padded = torch.cat([cache, values], 1)
    return [padded[:, shift : shift + frame_count] for shift in range(CONTEXT_FRAMES)], padded[:, frame_count:]


def compute_deltas(values: Tensor, lengths: Tensor, causal: bool, cache: Tensor | None) -> tuple[Tensor, Tensor]:
    """Compute the least-squares slope over the frames of `gather_context`, and the next `cache`."""
    (first, second, _, fourth, fifth), cache = gather_context(values, lengths, causal, cache)
    return 0.2 * (fifth - first) + 0.1 * (fourth - second), cache


class Cepstra(Features):
    """`cepstrum_count` liftered coefficients from c₀ on, followed by their deltas up to `delta_order`.

    If `causal`, a delta is computed over the last five frames, so every order lags the previous one by 20 ms.
    """

    dct_basis: Tensor
    lifter: Tensor
    scale: float
    """The factor that gives speech a standard deviation of about 1."""

    def __init__(self, band_count: int, cepstrum_count: int = 13, delta_order: int = 2, causal: bool = False) -> None:
        super().__init__(self.make_filterbank(band_count), cepstrum_count * (1 + delta_order), causal)
        self.delta_order = delta_order
        lifter_length = max(LIFTER_LENGTH, cepstrum_count)
        lifter = 1 + lifter_length / 2 * (torch.arange(cepstrum_count) * (math.pi / lifter_length)).sin()
        dct_basis = create_dct(cepstrum_count, band_count, None) / (2 * band_count)
        self.register_buffer("lifter", self.scale * lifter, persistent=False)
        self.register_buffer("dct_basis", dct_basis, persistent=False)

    def make_filterbank(self, band_count: int) -> Tensor:
        """Make the weights (freq, band) that are applied to the power spectrum."""
        raise NotImplementedError

    def compute_cepstra(
        self, energies: Tensor, mean_energy: Tensor, lengths: Tensor, state: State
    ) -> tuple[Tensor, State]:
        """Compute the unliftered cepstra (stream, frame, cepstrum). The initial `state` is None."""
        raise NotImplementedError

    @full_precision
    def compress(self, energies: Tensor, mean_energy: Tensor, lengths: Tensor, state: State) -> tuple[Tensor, State]:
        cepstra_state, *delta_caches = state or [None] * (1 + self.delta_order)
        cepstra, cepstra_state = self.compute_cepstra(energies, mean_energy, lengths, cepstra_state)
        orders = [cepstra * self.lifter]
        next_state = [cepstra_state]
        for cache in delta_caches:
            deltas, next_cache = compute_deltas(orders[-1], lengths, self.causal, cache)
            orders.append(deltas)
            next_state.append(next_cache)
        return torch.cat(orders, -1), tuple(next_state) if self.causal else ()


class Mfcc(Cepstra):
    """The DCT of the log-mel energies (Davis and Mermelstein, 1980)."""

    scale = 1.0

    def make_filterbank(self, band_count: int) -> Tensor:
        return make_mel_filters(band_count)

    def compute_cepstra(
        self, energies: Tensor, mean_energy: Tensor, lengths: Tensor, state: State
    ) -> tuple[Tensor, State]:
        return torch.log(energies / mean_energy + ENERGY_FLOOR) @ self.dct_basis, None


class GammatoneCepstra(Cepstra):
    """The DCT of the cube roots of gammatone energies (Zhao, Shao and Wang, 2012)."""

    scale = 4.0

    def make_filterbank(self, band_count: int) -> Tensor:
        return compute_gammatone_weights(BIN_FREQUENCIES, band_count, 50.0, SAMPLE_RATE / 2).square().T

    def compute_cepstra(
        self, energies: Tensor, mean_energy: Tensor, lengths: Tensor, state: State
    ) -> tuple[Tensor, State]:
        return (energies / mean_energy + ENERGY_FLOOR**2) ** (1 / 3) @ self.dct_basis, None
