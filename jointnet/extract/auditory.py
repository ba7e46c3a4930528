"""Building blocks of the auditory stages: a gammatone filterbank over STFT bins, and causal smoothing."""

import math

import torch
from torch import Tensor

from jointnet.io.audio import SAMPLE_RATE
from jointnet.layers.gammatone import compute_gammatone_weights
from jointnet.spatial import Signal, Stft
from jointnet.spatial.control import scan
from jointnet.spatial.covariance import split_into_blocks

LOWEST_CENTRE_HZ = 100.0
SLICE_FRAME_COUNT = 32


class GammatoneFilterbank:
    """The magnitude responses |H| (channel, freq) of `channel_count` gammatone filters at the bins of `signal`."""

    def __init__(self, signal: Signal, channel_count: int) -> None:
        self.responses = compute_gammatone_weights(signal.frequencies, channel_count, LOWEST_CENTRE_HZ, SAMPLE_RATE / 2)

    def compute_channel_energy(self, bin_energy: Tensor) -> Tensor:
        """Map (..., freq, frame) to (..., channel, frame) by Σ |H|² x over frequencies."""
        return self.responses.square() @ bin_energy

    def interpolate_to_bins(self, channel_values: Tensor) -> Tensor:
        """Map (..., channel, frame) to (..., freq, frame) by Σ |H| x / Σ |H| over channels."""
        return (self.responses / self.responses.sum(0)).T @ channel_values


def smooth_exponentially(
    values: Tensor, time_constant: float, stft: Stft, state: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Return mₜ = λ mₜ₋₁ + (1 − λ) xₜ over (..., frame), and the last m as the next state.

    λ decays by a factor of e in `time_constant` seconds. A `time_constant` of 0 returns `values`.
    """
    decay = math.exp(-stft.hop / SAMPLE_RATE / time_constant) if time_constant else 0.0
    frame_indices = torch.arange(SLICE_FRAME_COUNT, device=values.device).float()
    lags = frame_indices - frame_indices[:, None]
    impulse_responses = (1 - decay) * decay ** lags.abs() * (lags >= 0)
    state_decay = decay ** (frame_indices + 1)

    def add_state_response(previous_mean: Tensor, zero_state_response: Tensor) -> tuple[Tensor, list[Tensor]]:
        means = zero_state_response + previous_mean * state_decay
        return means[..., -1:], [means]

    slice_responses = (split_into_blocks(values, SLICE_FRAME_COUNT) @ impulse_responses).movedim(-2, 0)
    initial_state = torch.zeros_like(values[..., :1]) if state is None else state
    _, (means,) = scan(add_state_response, initial_state, slice_responses)
    means = means.movedim(0, -2).flatten(-2)[..., : values.shape[-1]]
    return means, means[..., -1:]
