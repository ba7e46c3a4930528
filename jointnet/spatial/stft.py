"""The short-time Fourier transform (STFT) of the front end."""

from typing import Any, Self

import torch
import torch.nn.functional as F
from pydantic import PositiveInt, model_validator
from torch import Tensor

from jointnet.io.audio import SAMPLE_RATE
from jointnet.spatial.numerics import ceil_divide
from jointnet.utils.validation import Settings


class Stft(Settings):
    """A causal STFT with a square-root Hann window: frame t ends at sample (t + 1) * hop."""

    size: PositiveInt = 512
    hop: PositiveInt = 256

    @model_validator(mode="after")
    def _check_invertible(self) -> Self:
        if self.size % self.hop or self.size == self.hop or self.size % 2:
            raise ValueError(f"size={self.size} must be even and span two or more whole hops of hop={self.hop}.")
        return self

    @property
    def bins(self) -> int:
        return self.size // 2 + 1

    def frequencies(self, device: torch.device | None = None) -> Tensor:
        """Return the bin frequencies (freq,) in Hz."""
        return torch.fft.rfftfreq(self.size, 1 / SAMPLE_RATE, device=device)

    def band(self, low_hz: float, high_hz: float) -> slice:
        """Return the bins of the interval [low_hz, high_hz), with both limits rounded to the nearest bin."""
        start = round(low_hz * self.size / SAMPLE_RATE)
        return slice(start, min(round(high_hz * self.size / SAMPLE_RATE), self.bins))

    def frames(self, sample_count: Any) -> Any:
        """Count the frames that overlap `sample_count` samples (an integer or a tensor)."""
        return ceil_divide(sample_count, self.hop) + self.size // self.hop - 1

    def _make_window(self, device: torch.device) -> Tensor:
        return torch.hann_window(self.size, device=device).sqrt()

    def analyze(self, waveform: Tensor) -> Tensor:
        """Transform (..., sample) to (..., freq, frame)."""
        sample_count = waveform.shape[-1]
        padded = F.pad(waveform, (self.size - self.hop, self.frames(sample_count) * self.hop - sample_count))
        return torch.fft.rfft(padded.unfold(-1, self.size, self.hop) * self._make_window(waveform.device)).mT

    def synthesize(self, spectrum: Tensor, sample_count: int) -> Tensor:
        """Transform (..., freq, frame) to (..., sample) by overlap-add: the exact inverse of `analyze`."""
        overlap = self.size // self.hop
        frames = torch.fft.irfft(spectrum.mT) * (self._make_window(spectrum.device) * 2 / overlap)
        hop_count = spectrum.shape[-1] - overlap + 1
        shifted = [
            segment.narrow(-2, overlap - 1 - index, hop_count)
            for index, segment in enumerate(frames.chunk(overlap, -1))
        ]
        return sum(shifted[1:], shifted[0]).flatten(-2)[..., :sample_count]

    def analyze_next(self, waveform: Tensor, cache: Tensor | None) -> tuple[Tensor, Tensor]:
        """Streaming `analyze`: return one frame per hop of `waveform`, and the `cache` of samples for the next call."""
        cached_samples = self.size - self.hop
        edge_frames = self.size // self.hop - 1
        extended = F.pad(waveform, (cached_samples, 0)) if cache is None else torch.cat([cache, waveform], -1)
        return self.analyze(extended)[..., edge_frames:-edge_frames], extended[..., -cached_samples:]

    def synthesize_next(self, spectrum: Tensor, cache: Tensor | None) -> tuple[Tensor, Tensor]:
        """Streaming `synthesize`: return one hop per frame, and the `cache` of frames for the next call.

        The output is delayed by `size - hop` samples.
        """
        cached_frames = self.size // self.hop - 1
        extended = F.pad(spectrum, (cached_frames, 0)) if cache is None else torch.cat([cache, spectrum], -1)
        waveform = self.synthesize(extended, spectrum.shape[-1] * self.hop)
        if cache is None:  # Zero the samples that precede the start of the stream.
            waveform = waveform * (torch.arange(waveform.shape[-1], device=waveform.device) >= self.size - self.hop)
        return waveform, extended[..., -cached_frames:]
