"""The gammatone filterbank, as magnitude responses that weight the bins of a spectrum."""

import math

import torch
from torch import Tensor

EAR_Q = 9.26449
MIN_BANDWIDTH_HZ = 24.7
"""The equivalent rectangular bandwidth (ERB) at f is f / EAR_Q + MIN_BANDWIDTH_HZ (Glasberg and Moore, 1990)."""
FILTER_ORDER = 4
BANDWIDTH_IN_ERBS = 1.019


def compute_erb_centres(
    channel_count: int, low_hz: float, high_hz: float, device: torch.device | None = None
) -> Tensor:
    """Compute centre frequencies (channel,) in Hz, equally spaced on the ERB scale in [low_hz, high_hz)."""
    corner_hz = EAR_Q * MIN_BANDWIDTH_HZ
    log_step = math.log((high_hz + corner_hz) / (low_hz + corner_hz)) / channel_count
    return (low_hz + corner_hz) * (torch.arange(channel_count, device=device) * log_step).exp() - corner_hz


def compute_gammatone_weights(frequencies: Tensor, channel_count: int, low_hz: float, high_hz: float) -> Tensor:
    """Compute |H| (channel, freq) of fourth-order filters at the ERB centres: 1 at the centre, and always positive.

    `frequencies` is (freq,) in Hz; a shape of (..., 1, freq) returns (..., channel, freq).
    """
    centres = compute_erb_centres(channel_count, low_hz, high_hz, frequencies.device)[:, None]
    bandwidths = BANDWIDTH_IN_ERBS * (centres / EAR_Q + MIN_BANDWIDTH_HZ)
    return (1 + ((frequencies - centres) / bandwidths).square()) ** (-FILTER_ORDER / 2)
