"""Defects of the recording chain: mains hum, and the bandwidth of a lower sample rate."""

import math
from typing import NamedTuple

import numpy as np
import torch
from numpy.random import Generator
from torch import Tensor

from jointnet.io.audio import SAMPLE_RATE
from jointnet.simulate.rir import find_fft_size
from jointnet.simulate.settings import SceneSettings

HARMONIC_COUNT = 12
HUM_LEVEL_DB = -15.0, 12.0
"""Of the fundamental, relative to the speech."""
NARROWBAND_CUTOFF_HZ = 3400.0, 4000.0
TRANSITION_HZ = 25.0


class Degradations(NamedTuple):
    hum_frequency: float = 0.0
    hum_amplitudes: np.ndarray | None = None
    """(harmonic,), relative to the RMS of the speech."""
    cutoff_frequency: float | None = None


def draw_degradations(rng: Generator, settings: SceneSettings) -> Degradations:
    degradations = Degradations()
    if settings.hum and rng.random() < settings.hum:
        levels_db = rng.uniform(*HUM_LEVEL_DB) - rng.uniform(6, 30) * np.log2(np.arange(1, HARMONIC_COUNT + 1))
        amplitudes = 2**0.5 * 10 ** ((levels_db + rng.normal(0, 3, HARMONIC_COUNT)) / 20)
        degradations = Degradations(float(rng.choice([50, 60])), amplitudes)
    if settings.narrowband and rng.random() < settings.narrowband:
        degradations = degradations._replace(cutoff_frequency=rng.uniform(*NARROWBAND_CUTOFF_HZ))
    return degradations


def apply_degradations(degradations: Degradations, mixture: Tensor, targets: Tensor, speech_power: Tensor) -> None:
    """Degrade one scene in place. Hum is electrical, so it is equal on all channels of `mixture` (mic, sample)."""
    sample_count = mixture.shape[-1]
    if degradations.hum_amplitudes is not None:
        amplitudes = torch.from_numpy(degradations.hum_amplitudes).float().to(mixture.device, non_blocking=True)
        samples = torch.arange(sample_count, device=mixture.device) % SAMPLE_RATE
        harmonics = torch.arange(1, HARMONIC_COUNT + 1, device=mixture.device)[:, None]
        phases = harmonics * samples * (math.tau * degradations.hum_frequency / SAMPLE_RATE) + harmonics.square()
        mixture += amplitudes @ phases.sin() * speech_power.sqrt()
    if degradations.cutoff_frequency is not None:
        size = find_fft_size(sample_count)
        frequencies = torch.fft.rfftfreq(size, 1 / SAMPLE_RATE, device=mixture.device)
        gain = ((degradations.cutoff_frequency - frequencies) / TRANSITION_HZ).sigmoid()
        for signals in (mixture, targets):
            signals.copy_(torch.fft.irfft(torch.fft.rfft(signals, size) * gain, size)[:, :sample_count])
