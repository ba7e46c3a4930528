"""Alternating cross-band and narrow-band blocks, after SpatialNet (Quan and Li, 2024)."""

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor, nn

from jointnet.spatial.numerics import ceil_divide
from jointnet.utils.errors import UserError

HEAD_COUNT = 2
SQUEEZE_FACTOR = 4


def fold_bands(values: Tensor, band_bins: int) -> Tensor:
    """Group the bins of (batch, talker, freq, frame, k) into bands: (batch, talker, band, frame, band_bins · k)."""
    padded = F.pad(values, (0, 0, 0, 0, 0, -values.shape[2] % band_bins))
    return rearrange(padded, "batch talker (band bin) frame k -> batch talker band frame (bin k)", bin=band_bins)


def unfold_bands(values: Tensor, band_bins: int, bin_count: int) -> Tensor:
    """Invert `fold_bands`, and drop its padding."""
    unfolded = rearrange(values, "batch talker band frame (bin k) -> batch talker (band bin) frame k", bin=band_bins)
    return unfolded[:, :, :bin_count]


class _ChannelsLastConv1d(nn.Conv1d):
    """A convolution over the step axis of (batch, step, channel)."""

    def forward(self, values: Tensor) -> Tensor:
        return super().forward(values.mT).mT


class _CrossBandLayer(nn.Module):
    """Convolutions and a linear layer across the bands of every frame, then self-attention over time in every band."""

    def __init__(self, band_count: int, width: int) -> None:
        super().__init__()
        self.neighbours = nn.ModuleList(
            nn.Sequential(nn.LayerNorm(width), _ChannelsLastConv1d(width, width, 3, padding=1), nn.SiLU())
            for _ in range(2)
        )
        self.squeeze = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, width // SQUEEZE_FACTOR), nn.SiLU())
        self.full_band = nn.Linear(band_count, band_count)
        self.unsqueeze = nn.Linear(width // SQUEEZE_FACTOR, width)
        self.project = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.attended = nn.Linear(width, width)
        self.expand = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 2 * width), nn.SiLU())
        self.reduce = _ChannelsLastConv1d(2 * width, width, 3, padding=1)

    def forward(self, hidden: Tensor, frame_mask: Tensor) -> Tensor:
        """`hidden` is (stream, band, frame, width), and `frame_mask` is (stream, frame)."""
        stream_count, band_count = hidden.shape[:2]
        cross = rearrange(hidden, "stream band frame width -> (stream frame) band width")
        cross = cross + self.neighbours[0](cross)
        cross = cross + self.unsqueeze(F.silu(self.full_band(self.squeeze(cross).mT)).mT)
        cross = cross + self.neighbours[1](cross)

        narrow = rearrange(cross, "(stream frame) band width -> (stream band) frame width", stream=stream_count)
        frame_mask = frame_mask.repeat_interleave(band_count, 0)
        queries, keys, values = rearrange(
            self.project(narrow), "row frame (qkv head k) -> qkv row head frame k", qkv=3, head=HEAD_COUNT
        )
        attended = F.scaled_dot_product_attention(queries, keys, values, frame_mask[:, None, None])
        narrow = narrow + self.attended(rearrange(attended, "row head frame k -> row frame (head k)"))
        return (narrow + self.reduce(self.expand(narrow) * frame_mask[..., None])).view_as(hidden)


class CrossBand(nn.Module):
    """Maps features (batch, talker, freq, frame, input) to hidden states (batch, talker, band, frame, width).

    A band is `band_bins` bins. If `condition_count` is nonzero, a projection of the conditions scales the input of
    every layer.
    """

    def __init__(
        self, bin_count: int, input_count: int, width: int, layer_count: int, band_bins: int, condition_count: int = 0
    ) -> None:
        super().__init__()
        if width % SQUEEZE_FACTOR:
            raise UserError(f"model: width={width} of a cross-band network must be a multiple of {SQUEEZE_FACTOR}.")
        self.bin_count = bin_count
        self.band_bins = band_bins
        self.band_count = ceil_divide(bin_count, band_bins)
        self.encode = nn.Linear(band_bins * input_count, width)
        self.band_codes = nn.Parameter(0.1 * torch.randn(self.band_count, 1, width))
        self.layers = nn.ModuleList(_CrossBandLayer(self.band_count, width) for _ in range(layer_count))
        scale_count = layer_count if condition_count else 0
        self.scales = nn.ModuleList(nn.Linear(condition_count, width) for _ in range(scale_count))

    def forward(self, features: Tensor, frame_mask: Tensor, conditions: Tensor | None = None) -> Tensor:
        """`frame_mask` is (batch, frame), and `conditions` is (batch, talker, frame or 1, k)."""
        hidden = (self.encode(fold_bands(features, self.band_bins)) + self.band_codes).flatten(0, 1)
        frame_mask = frame_mask.repeat_interleave(features.shape[1], 0)
        for index, layer in enumerate(self.layers):
            if conditions is not None:
                hidden = hidden * (1 + self.scales[index](conditions).flatten(0, 1)[:, None])
            hidden = layer(hidden, frame_mask)
        return hidden.unflatten(0, features.shape[:2])

    def unfold_outputs(self, outputs: Tensor) -> Tensor:
        """Reshape (batch, talker, band, frame, band_bins · k) to (batch, talker, freq, frame, k)."""
        return unfold_bands(outputs, self.band_bins, self.bin_count)
