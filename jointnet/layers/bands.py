"""A sub-band network that maps per-bin features to per-bin outputs."""

from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor, nn

from jointnet.layers.convolution import TemporalConvolution
from jointnet.layers.linear import Linear
from jointnet.layers.stage import State
from jointnet.spatial.control import is_exporting
from jointnet.spatial.numerics import ceil_divide

BAND_BINS = 16
SLICE_STEPS = 1024


def slice_frames(conditions: Tensor, frames: slice) -> Tensor:
    """Slice the frame axis of `conditions` (batch, talker, frame or 1, k), unless it is broadcast."""
    return conditions if conditions.shape[2] == 1 else conditions[:, :, frames]


class _BandBlock(nn.Module):
    """A dilated temporal convolution shared by all bands, followed by a cross-band bottleneck. Both are residual."""

    def __init__(self, band_count: int, width: int, dilation: int, causal: bool) -> None:
        super().__init__()
        self.cache_steps = 2 * dilation if causal else 0
        self.over_time = TemporalConvolution(width, dilation, causal)
        self.over_bands = nn.Sequential(
            nn.LayerNorm(band_count * width),
            Linear(band_count * width, 2 * width),
            nn.SiLU(),
            Linear(2 * width, band_count * width),
        )

    def forward(self, hidden: Tensor, step_mask: Tensor, cache: Tensor | None) -> tuple[Tensor, Tensor | None]:
        """`hidden` is (stream, step, band, width). `cache` holds the last input steps of a causal block."""
        masked = hidden * step_mask
        if self.cache_steps:
            if cache is None:
                masked = F.pad(masked, (0, 0, 0, 0, self.cache_steps, 0))
            else:
                masked = torch.cat([cache, masked], 1)
            cache = masked[:, -self.cache_steps :]
        hidden = hidden + F.relu(self.over_time(masked))
        return hidden + self.over_bands(hidden.flatten(2)).view_as(hidden), cache


class BandNetwork(nn.Module):
    """Processes patches of `BAND_BINS` bins by `stride` frames; one step is `stride` frames.

    The output layers are zero-initialized, so a stage can add the outputs as a residual to a classical estimate.
    A `causal` network uses no future step.
    """

    def __init__(
        self,
        bin_count: int,
        input_count: int,
        output_count: int,
        width: int,
        layer_count: int,
        condition_count: int = 1,
        stride: int = 1,
        causal: bool = False,
    ) -> None:
        super().__init__()
        self.band_count = ceil_divide(bin_count, BAND_BINS)
        dilations = [2 ** (index % 5) for index in range(layer_count)]
        self.stride = stride
        self.context_frames = stride * sum(dilations)
        self.encode = nn.ModuleList(nn.Linear(BAND_BINS * stride, width, bias=False) for _ in range(input_count))
        self.condition = nn.Linear(condition_count, self.band_count * width)
        self.blocks = nn.ModuleList(_BandBlock(self.band_count, width, dilation, causal) for dilation in dilations)
        self.decode = nn.ModuleList(nn.Linear(width, BAND_BINS * stride) for _ in range(output_count))
        nn.init.normal_(self.condition.weight, std=0.1)
        nn.init.normal_(self.condition.bias, std=0.1)
        for parameter in self.decode.parameters():
            nn.init.zeros_(parameter)

    def compute_in_slices(self, compute: Callable[[slice], Tensor], frame_count: int) -> Tensor:
        """Bound the memory on long input: call `compute`, which runs this network, on overlapping slices of frames."""
        if is_exporting():
            return compute(slice(None))
        hop = SLICE_STEPS * self.stride
        outputs = []
        for start in range(0, frame_count, hop):
            left_context = min(start, self.context_frames)
            output = compute(slice(start - left_context, start + hop + self.context_frames))
            outputs.append(output[..., left_context : left_context + hop])
        return outputs[0] if len(outputs) == 1 else torch.cat(outputs, -1)

    def _split_into_patches(self, feature: Tensor, frame_mask: Tensor) -> Tensor:
        if self.stride > 1:  # The last step of an example may include padding frames.
            feature = feature * frame_mask[:, None, None]
        padded = F.pad(feature.mT, (0, -feature.shape[2] % BAND_BINS, 0, -feature.shape[3] % self.stride))
        pattern = "batch talker (step frame) (band bin) -> batch talker step band frame bin"
        return rearrange(padded, pattern, frame=self.stride, bin=BAND_BINS)

    def forward(self, features: Sequence[Tensor], conditions: Tensor, frame_mask: Tensor) -> list[Tensor]:
        """Every feature and output is (batch, talker, freq, frame); `conditions` is (batch, talker, frame or 1, k)."""
        return self.forward_with_state(features, conditions, frame_mask, None)[0]

    def forward_with_state(
        self, features: Sequence[Tensor], conditions: Tensor, frame_mask: Tensor, state: State
    ) -> tuple[list[Tensor], State]:
        """Streaming `forward`: continue a causal network from the `state` of its previous call."""
        batch_size, talker_count, bin_count, frame_count = features[0].shape
        patches = torch.stack([self._split_into_patches(feature, frame_mask) for feature in features], 4).flatten(4)
        hidden = F.linear(patches, torch.cat(list(self.encode.parameters()), 1))
        band_bias = self.condition(conditions[:, :, :: self.stride]).unflatten(-1, (self.band_count, -1))
        hidden = (hidden + band_bias).flatten(0, 1)
        step_mask = frame_mask[:, :: self.stride].repeat_interleave(talker_count, 0)[:, :, None, None].to(hidden.dtype)
        state = list(state or [None] * len(self.blocks))
        for index, block in enumerate(self.blocks):
            hidden, state[index] = block(hidden, step_mask, state[index])
        pattern = "(batch talker) step band (frame bin) -> batch talker (band bin) (step frame)"
        outputs = [rearrange(layer(hidden).float(), pattern, batch=batch_size, bin=BAND_BINS) for layer in self.decode]
        return [output[:, :, :bin_count, :frame_count] for output in outputs], state
