"""Dilated residual convolutions over time, and mel features of an STFT, for networks that work on blocks of frames."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torchaudio.functional import melscale_fbanks

from jointnet.io.audio import SAMPLE_RATE
from jointnet.spatial import Stft
from jointnet.spatial.numerics import compute_relative_level, full_precision

MEL_RANGE_HZ = 70.0, 7600.0


class TemporalNetwork(nn.Module):
    """Pre-norm residual blocks of kernel size 3 on (..., step, width), one per dilation."""

    def __init__(self, width: int, dilations: tuple[int, ...]) -> None:
        super().__init__()
        self.dilations = dilations
        self.norms = nn.ModuleList(nn.LayerNorm(width) for _ in dilations)
        self.convolutions = nn.ModuleList(
            nn.Sequential(nn.Linear(3 * width, width), nn.SiLU(), nn.Linear(width, width)) for _ in dilations
        )
        self.output_norm = nn.LayerNorm(width)

    def forward(self, hidden: Tensor, step_mask: Tensor) -> Tensor:
        """`step_mask` (..., step, 1) is false in the padding."""
        for dilation, norm, convolution in zip(self.dilations, self.norms, self.convolutions, strict=True):
            normalized = (norm(hidden) * step_mask).to(hidden.dtype)
            padded = F.pad(normalized, (0, 0, dilation, dilation))
            taps = [padded[..., : -2 * dilation, :], normalized, padded[..., 2 * dilation :, :]]
            hidden = hidden + convolution(torch.cat(taps, -1))
        return self.output_norm(hidden)


class RelativeLogMel(nn.Module):
    """Log-mel energies relative to their mean over the utterance, floored at `floor` and scaled to about unit range."""

    filters: Tensor

    def __init__(self, stft: Stft, mel_count: int, floor: float) -> None:
        super().__init__()
        self.floor = floor
        filters = melscale_fbanks(stft.bins, *MEL_RANGE_HZ, mel_count, SAMPLE_RATE, mel_scale="slaney")
        self.register_buffer("filters", filters.T.contiguous(), persistent=False)

    @full_precision
    def forward(self, energy: Tensor, frame_counts: Tensor) -> Tensor:
        """Map (batch, ..., freq, frame), which is zero in the padding, to (batch, ..., mel, frame)."""
        return compute_relative_level(self.filters @ energy, frame_counts, self.floor) / 3 + 1
