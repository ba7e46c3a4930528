"""Buffering live samples into fixed-size chunks at 16 kHz."""

from typing import Any

import numpy as np
import soxr
import torch
from torch import Tensor

from jointnet.io.audio import SAMPLE_RATE, check_finite
from jointnet.utils.errors import UserError


class InputBuffer:
    """Selects `channels` out of `channel_count`, resamples, and subtracts the cumulative mean as the DC offset."""

    def __init__(self, channel_count: int, channels: list[int], sample_rate: int, chunk_samples: int) -> None:
        self.channel_count = channel_count
        self.channels = channels
        self.chunk_samples = chunk_samples
        self._resampler = (
            None if sample_rate == SAMPLE_RATE else soxr.ResampleStream(sample_rate, SAMPLE_RATE, len(channels))
        )
        self._pending = np.zeros((0, len(channels)), np.float32)
        self._channel_sums = torch.zeros(len(channels), 1, dtype=torch.float64)
        self._sample_count = 0

    def push(self, samples: Any, is_last: bool = False) -> list[Tensor]:
        """Return the chunks (mic, sample) that `samples` (channel, sample) complete; with `is_last`, the rest too."""
        samples = torch.atleast_2d(torch.as_tensor(samples)).cpu()
        if samples.ndim != 2 or len(samples) != self.channel_count:
            raise UserError(
                f"audio: its shape is {tuple(samples.shape)}. Push ({self.channel_count} channels, sample)."
            )
        check_finite(samples, "audio")
        interleaved = samples[self.channels].float().T.contiguous().numpy()
        if self._resampler is not None:
            interleaved = self._resampler.resample_chunk(interleaved, is_last)
        pending = np.concatenate([self._pending, interleaved])
        ready_count = len(pending) if is_last else len(pending) // self.chunk_samples * self.chunk_samples
        self._pending = pending[ready_count:]
        starts = range(0, ready_count, self.chunk_samples)
        return [self._remove_dc_offset(pending[start : start + self.chunk_samples]) for start in starts]

    def _remove_dc_offset(self, interleaved: np.ndarray) -> Tensor:
        """A channel that is all zeros stays so."""
        chunk = torch.from_numpy(interleaved).T.double()
        self._channel_sums = self._channel_sums + chunk.sum(1, keepdim=True)
        self._sample_count += len(interleaved)
        return torch.where(chunk.any(1, keepdim=True), chunk - self._channel_sums / self._sample_count, 0).float()
