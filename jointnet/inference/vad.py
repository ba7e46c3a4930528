"""Energy-based voice activity detection (VAD) on separated streams."""

import torch
import torch.nn.functional as F
from torch import Tensor

VAD_FRAME_SAMPLES = 320
"""Samples per VAD frame: 20 ms."""
DYNAMIC_RANGE_DB = 25.0
LEAKAGE_MARGIN_DB = 6.0
NOISE_MARGIN_DB = 1.8
SEGMENT_PADDING_FRAMES = 15
MAX_PAUSE_FRAMES = 50
MAX_REFERENCE_FRAMES = 50
MAX_SEGMENT_FRAMES = 600


def compute_envelope(waveform: Tensor) -> Tensor:
    """Return the energy (stream, frame) of `waveform` (stream, sample), smoothed over 0.1 s."""
    energy = (
        F.pad(waveform.square(), (0, -waveform.shape[1] % VAD_FRAME_SAMPLES))
        .unflatten(1, (-1, VAD_FRAME_SAMPLES))
        .mean(-1)
    )
    return F.avg_pool1d(F.pad(energy, (2, 2)), 5, stride=1)


def is_near_speech_level(energy: Tensor) -> Tensor:
    """Mark frames within `DYNAMIC_RANGE_DB` of the stream's loudest 5%, or of its loudest second if that is shorter."""
    speech_level = energy.topk(min(1 + energy.shape[1] // 20, MAX_REFERENCE_FRAMES)).values[:, -1:]
    return energy >= speech_level * 10 ** (-DYNAMIC_RANGE_DB / 10)


def is_above_leakage(energy: Tensor) -> Tensor:
    """Mark frames at most `LEAKAGE_MARGIN_DB` below the sum of the other streams.

    A quiet talker reaches that level at least once a second, and leakage does not.
    """
    return energy >= (energy.sum(0) - energy) * 10 ** (-LEAKAGE_MARGIN_DB / 10)


def is_above_noise_floor(energy: Tensor) -> Tensor:
    """Mark frames `NOISE_MARGIN_DB` above the 5th percentile, which stationary noise does not reach."""
    return energy > energy.quantile(0.05, 1, keepdim=True) * 10 ** (NOISE_MARGIN_DB / 10)


def _split_long_span(start: int, end: int, energy: Tensor) -> list[tuple[int, int]]:
    spans = []
    while end - start > MAX_SEGMENT_FRAMES:
        search_start = start + MAX_SEGMENT_FRAMES // 3
        search_end = min(start + MAX_SEGMENT_FRAMES, end - MAX_SEGMENT_FRAMES // 6)
        split_frame = search_start + int(energy[search_start:search_end].argmin())
        spans.append((start, split_frame))
        start = split_frame
    return [*spans, (start, end)]


def find_speech_spans(energy: Tensor, is_speech: Tensor) -> list[tuple[int, int]]:
    """Group one stream's speech frames into (start, end) frame spans, padded by 0.3 s.

    A pause of over 1 s ends a span. A span of over 12 s is split at an energy minimum.
    """
    frames = is_speech.nonzero()[:, 0]
    is_pause = frames.diff() > MAX_PAUSE_FRAMES
    starts = (torch.cat([frames[:1], frames[1:][is_pause]]) - SEGMENT_PADDING_FRAMES).clamp(min=0)
    ends = (torch.cat([frames[:-1][is_pause], frames[-1:]]) + 1 + SEGMENT_PADDING_FRAMES).clamp(max=len(energy))
    return [
        span
        for start, end in zip(starts.tolist(), ends.tolist(), strict=True)
        for span in _split_long_span(start, end, energy)
    ]
