"""Convolutional subsampling of feature frames by a factor of 4."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from jointnet.layers.linear import Linear
from jointnet.spatial.numerics import ceil_divide

SUBSAMPLING_FACTOR = 4
CACHE_FRAMES = 3


class Subsampling(nn.Module):
    """Two 3 x 3 convolutions of stride 2. Output frame t depends on input frames 4t - 3 to 4t + 3."""

    def __init__(self, feature_count: int, channel_count: int, width: int) -> None:
        super().__init__()
        self.first = nn.Conv2d(1, channel_count // 2, 3, stride=2, padding=(0, 1))
        self.second = nn.Conv2d(channel_count // 2, channel_count, 3, stride=2, padding=(0, 1))
        self.project = Linear(channel_count * ceil_divide(feature_count, SUBSAMPLING_FACTOR), width)

    def forward(self, features: Tensor, lengths: Tensor, state: Tensor | None = None) -> tuple[Tensor, Tensor, Tensor]:
        """Map zero-padded `features` (stream, frame, feature) to (stream, frame / 4, width).

        Also returns the output lengths and the state, which is the last `CACHE_FRAMES` input frames.
        """
        stream_count, frame_count, feature_count = features.shape
        cache = features.new_zeros(stream_count, CACHE_FRAMES, feature_count) if state is None else state
        features = F.pad(torch.cat([cache, features], 1), (0, 0, 0, -frame_count % SUBSAMPLING_FACTOR))
        hidden = F.relu(self.first(features[..., None].permute(0, 3, 1, 2)))
        hidden = F.relu(self.second(hidden.contiguous(memory_format=torch.channels_last)))
        output = self.project(hidden.permute(0, 2, 3, 1).flatten(2))
        return output, ceil_divide(lengths, SUBSAMPLING_FACTOR), features[:, -CACHE_FRAMES:]
