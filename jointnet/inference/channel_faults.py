"""Detecting faulty microphone channels, and the channel mask that excludes them."""

import logging
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from jointnet.spatial.numerics import NEGLIGIBLE_ENERGY

log = logging.getLogger(__name__)

MAX_LEVEL_DROP_DB = 20.0
ENVELOPE_FRAME_SAMPLES = 512
MIN_ENVELOPE_FRAMES = 16

ChannelFaults = dict[int, str]
"""A description of the fault by microphone index."""


def _find_uncorrelated_channels(waveform: Tensor) -> Tensor:
    """Mark channels whose envelope correlates with no other channel's, provided that some pair correlates well."""
    envelope = F.avg_pool1d(waveform.square(), ENVELOPE_FRAME_SAMPLES).sqrt()
    max_correlation = torch.corrcoef(envelope).nan_to_num().fill_diagonal_(0).amax(-1)
    return (max_correlation < 0.4) & (max_correlation.max() > 0.9)


def detect_faulty_channels(waveform: Tensor) -> ChannelFaults:
    """Find the silent, noise-only and attenuated channels of `waveform` (mic, sample)."""
    energy = waveform.square().mean(-1)
    faults = {mic: "silent" for mic, level in enumerate(energy.tolist()) if not level > NEGLIGIBLE_ENERGY}
    if len(waveform) > 2 and waveform.shape[-1] >= MIN_ENVELOPE_FRAMES * ENVELOPE_FRAME_SAMPLES:
        for mic in _find_uncorrelated_channels(waveform).nonzero()[:, 0].tolist():
            faults.setdefault(mic, "noise only")
    if working_mics := [mic for mic in range(len(waveform)) if mic not in faults]:
        median_energy = energy[working_mics].quantile(0.5, interpolation="higher")
        level_drops = (10 * torch.log10(median_energy / energy[working_mics])).tolist()
        for mic, drop in zip(working_mics, level_drops, strict=True):
            if drop > MAX_LEVEL_DROP_DB:
                faults[mic] = f"{drop:.0f} dB too quiet"
    return dict(sorted(faults.items()))


def make_channel_mask(faults: ChannelFaults, mic_count: int) -> Tensor:
    """Return a boolean (mic,) that is false for the faulty channels."""
    return torch.tensor([mic not in faults for mic in range(mic_count)])


def log_channel_faults(faults: ChannelFaults, channels: Sequence[int], source: str) -> None:
    """Warn of `faults` by file channel, unless all channels are faulty, which means silence."""
    if 0 < len(faults) < len(channels):
        descriptions = ", ".join(f"channel {channels[mic]} ({fault})" for mic, fault in faults.items())
        log.warning("%s: leaving out %s", source, descriptions)


def compute_channel_mask(waveform: Tensor, channels: Sequence[int], source: str) -> Tensor:
    """Detect and log the faulty channels of `waveform` (mic, sample), and return the mask that excludes them."""
    faults = detect_faulty_channels(waveform)
    log_channel_faults(faults, channels, source)
    return make_channel_mask(faults, len(channels))
