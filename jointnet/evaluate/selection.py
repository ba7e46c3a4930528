"""Selecting the best of several arrays by envelope variance (Wolf and Nadeu, 2014)."""

from collections.abc import Sequence

import torch
from torch import Tensor

from jointnet.inference.recording import Recording
from jointnet.spatial import Stft
from jointnet.spatial.numerics import make_safe_denominator, power

FIRST_BIN = 4
BAND_COUNT = 20
BINS_PER_BAND = 6
POWER_FLOOR = 1e-6


def _compute_envelope_variance(waveform: Tensor) -> Tensor:
    """(band,) for (mic, sample): the variance of the cube-root envelopes, which reverberation and noise both lower."""
    bin_power = power(Stft().analyze(waveform))[:, FIRST_BIN : FIRST_BIN + BAND_COUNT * BINS_PER_BAND]
    band_power = bin_power.unflatten(1, (BAND_COUNT, -1)).sum(2)
    log_envelope = (band_power / make_safe_denominator(band_power.mean(-1, keepdim=True)) + POWER_FLOOR).log() / 3
    return (log_envelope - log_envelope.mean(-1, keepdim=True)).exp().var(-1, correction=0).log1p().quantile(0.5, 0)


def select_best_array(recordings: Sequence[Recording], sample_ranges: Sequence[range]) -> Recording:
    """The recording with the highest envelope variance in `sample_ranges`, relative to each band's maximum."""
    if len(recordings) == 1 or not sample_ranges:
        return recordings[0]
    variances = torch.stack(
        [
            torch.stack([_compute_envelope_variance(recording.read(samples)) for samples in sample_ranges])
            for recording in recordings
        ]
    )
    return recordings[int((variances / make_safe_denominator(variances.amax(0))).mean((1, 2)).argmax())]
