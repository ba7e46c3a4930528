"""Gain-invariant log-mel features, and the framing and mean normalization that all feature types share."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torchaudio.functional import melscale_fbanks

from jointnet.io.audio import SAMPLE_RATE
from jointnet.layers import State
from jointnet.spatial import Signal
from jointnet.spatial.numerics import ceil_divide, full_precision, make_length_mask, make_safe_denominator, power

WINDOW_SAMPLES = 400
HOP_SAMPLES = 160
BIN_COUNT = WINDOW_SAMPLES // 2 + 1
ENERGY_FLOOR = 1e-3
WARP_KNEE = 0.85
"""The fraction of the bandwidth that a vocal-tract-length warp scales linearly. The Nyquist frequency is fixed."""


class FeatureState(NamedTuple):
    cached_samples: Tensor
    frame_count: int
    energy_sum: Tensor | float
    feature_sum: Tensor | float
    compression_state: State = ()


def make_mel_filters(band_count: int) -> Tensor:
    """Make a mel filterbank (freq, band) from 60 to 7,600 Hz."""
    return melscale_fbanks(BIN_COUNT, 60.0, 7600.0, band_count, SAMPLE_RATE, mel_scale="slaney")


def warp_filters(filters: Tensor, warps: Tensor) -> Tensor:
    """Warp `filters` (freq, band) to (stream, freq, band), so that frequency f is analyzed as f * `warps` (stream,)."""
    nyquist = BIN_COUNT - 1
    warps = warps.to(filters.device, non_blocking=True)[:, None]
    bins = torch.arange(BIN_COUNT, device=filters.device)
    knee = WARP_KNEE * nyquist / warps.clamp(min=1)
    above_knee = nyquist - (nyquist - bins) * (nyquist - warps * knee) / (nyquist - knee)
    warped_bins = torch.where(bins < knee, warps * bins, above_knee)
    lower_bins = warped_bins.long().clamp(max=nyquist - 1)
    return torch.lerp(filters[lower_bins], filters[lower_bins + 1], (warped_bins - lower_bins)[..., None])


class _PowerSpectrum(torch.autograd.Function):
    """|rfft|² of frames of even length. The built-in gradient of `rfft` runs a complex FFT of the full length."""

    @staticmethod
    def forward(ctx: Any, frames: Tensor) -> Tensor:
        spectrum = torch.fft.rfft(frames)
        ctx.save_for_backward(spectrum)
        return power(spectrum)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> Tensor:
        grad_spectrum = ctx.saved_tensors[0] * grad_output
        grad_spectrum[..., :: grad_spectrum.shape[-1] - 1] *= 2  # `irfft` counts every other bin twice.
        return torch.fft.irfft(grad_spectrum, norm="forward")


class Features(nn.Module):
    """`size` mean-normalized features per frame (25 ms, every 10 ms) from the energies of `filters` (freq, band).

    The means are computed over the utterance, or cumulatively if `causal`.
    """

    window: Tensor
    filters: Tensor
    preemphasis = 0.97

    def __init__(self, filters: Tensor, size: int, causal: bool) -> None:
        super().__init__()
        self.size = size
        self.causal = causal
        self.register_buffer("window", torch.hann_window(WINDOW_SAMPLES), persistent=False)
        self.register_buffer("filters", filters, persistent=False)

    @full_precision
    def compute_energies(self, waveform: Tensor, warps: Tensor | None = None) -> Tensor:
        """Compute the pre-emphasized band energies (stream, frame, band) of the complete frames of (stream, sample)."""
        emphasized = waveform[:, 1:] - self.preemphasis * waveform[:, :-1]
        filters = self.filters if warps is None else warp_filters(self.filters, warps)
        return _PowerSpectrum.apply(emphasized.unfold(-1, WINDOW_SAMPLES, HOP_SAMPLES) * self.window) @ filters

    def compress(self, energies: Tensor, mean_energy: Tensor, lengths: Tensor, state: State) -> tuple[Tensor, State]:
        """Map band energies to unnormalized features. `mean_energy` is the mean over bands and frames, and nonzero."""
        raise NotImplementedError

    def forward(
        self, signal: Signal, state: FeatureState | None = None, warps: Tensor | None = None
    ) -> tuple[Tensor, Tensor, FeatureState]:
        """Compute zero-padded features (stream, frame, size), their lengths and the state. Frame t ends at hop t + 1.

        `warps` (stream,) scales the frequency axis; a factor above 1 simulates a shorter vocal tract.
        """
        waveform = signal.waveform
        lengths = ceil_divide(signal.lengths, HOP_SAMPLES)
        state = state or FeatureState(waveform.new_zeros(len(waveform), WINDOW_SAMPLES - HOP_SAMPLES + 1), 0, 0.0, 0.0)
        samples = F.pad(torch.cat([state.cached_samples, waveform], -1), (0, -waveform.shape[-1] % HOP_SAMPLES))
        energies = self.compute_energies(samples, warps)
        frame_mask = make_length_mask(lengths, energies.shape[1], energies.device)[..., None].float()

        def accumulate(values: Tensor, initial: Tensor | float) -> Tensor:
            masked = values * frame_mask
            return initial + (masked.cumsum(1) if self.causal else masked.sum(1, keepdim=True))

        frame_counts = accumulate(frame_mask, state.frame_count).clamp(min=1)
        energy_sum = accumulate(energies.mean(-1, keepdim=True), state.energy_sum)
        mean_energy = make_safe_denominator(energy_sum / frame_counts)
        features, compression_state = self.compress(energies, mean_energy, lengths, state.compression_state)
        feature_sum = accumulate(features, state.feature_sum)
        next_state = FeatureState(
            samples[:, -state.cached_samples.shape[1] :],
            state.frame_count + features.shape[1],
            energy_sum[:, -1:],
            feature_sum[:, -1:],
            compression_state,
        )
        return (features - feature_sum / frame_counts) * frame_mask / 2, lengths, next_state


class LogMel(Features):
    """Log-mel energies, floored at 30 dB below the mean band energy."""

    def __init__(self, band_count: int, causal: bool = False) -> None:
        super().__init__(make_mel_filters(band_count), band_count, causal)

    def compress(self, energies: Tensor, mean_energy: Tensor, lengths: Tensor, state: State) -> tuple[Tensor, State]:
        return torch.log(energies / mean_energy + ENERGY_FLOOR), state
