"""Ratio masks that measure how much of the mixture every extracted stream explains."""

import torch
from torch import Tensor

from jointnet.spatial.numerics import compute_mean_energy, make_safe_denominator, power
from jointnet.spatial.signal import Mixture, Signal

POWER_FLOOR = 1e-6


def estimate_ratio_masks(mixture: Mixture, streams: Signal) -> tuple[Tensor, Tensor]:
    """Scale `streams` (batch, talker, channel, ...) to the reference microphone by least squares, and compare them.

    Returns the power of every stream relative to the reference microphone's mean power, and the mask logits
    log(stream power / residual power). Both are (batch, talker, freq, frame).
    """
    estimates = streams.spectrum.mean(2)
    reference = mixture.reference.spectrum
    estimate_power = power(estimates)
    correlation = (estimates * reference.conj()).real.sum((2, 3), keepdim=True)
    gain = correlation / make_safe_denominator(estimate_power.sum((2, 3), keepdim=True))
    normalization = make_safe_denominator(compute_mean_energy(power(reference), mixture.frames)).reciprocal()
    target_power = estimate_power * (gain.square() * normalization)
    residual_power = power(reference - estimates * gain) * normalization
    return target_power, torch.log((target_power + POWER_FLOOR) / (residual_power + POWER_FLOOR))
