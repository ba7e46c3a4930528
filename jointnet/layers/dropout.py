"""Dropout with a fast path for the CPU, where sampling one float per element costs more than the adjacent layer.

The CPU path samples one random byte per element, so it rounds the rate to a multiple of 1/256.
"""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from jointnet.layers.linear import linear
from jointnet.spatial.numerics import ceil_divide

BYTE_LEVELS = 256
DROP_OFFSET = 1e4


def _sample_drop_flags(like: Tensor, rate: float) -> tuple[Tensor, float]:
    """Sample int8 flags shaped like `like`, -1 to drop and 0 to keep, and return the gain that preserves the mean."""
    dropped_levels = min(max(round(rate * BYTE_LEVELS), 1), BYTE_LEVELS - 1)
    generator = np.random.SFC64(int(torch.randint(2**62, ())))
    random_bytes = torch.from_numpy(generator.random_raw(ceil_divide(like.numel(), 8)).view(np.int8))
    threshold = dropped_levels - BYTE_LEVELS // 2
    flags = random_bytes[: like.numel()].clamp_(threshold - 1, threshold).sub_(threshold)
    return flags.view(like.shape), BYTE_LEVELS / (BYTE_LEVELS - dropped_levels)


class Dropout(nn.Module):
    def __init__(self, rate: float) -> None:
        super().__init__()
        self.rate = rate

    def _uses_cpu_path(self, values: Tensor) -> bool:
        return self.training and self.rate > 0 and values.is_cpu and not torch.compiler.is_compiling()

    def forward(self, values: Tensor) -> Tensor:
        if not self._uses_cpu_path(values):
            return F.dropout(values, self.rate, self.training)
        flags, gain = _sample_drop_flags(values, self.rate)
        return values * flags.add_(1).to(values.dtype).mul_(gain)

    def apply_feed_forward(self, input_layer: nn.Linear, output_layer: nn.Linear, values: Tensor) -> Tensor:
        """Compute output_layer(dropout(silu(input_layer(values)))).

        SiLU and its derivative are both 0 at large negative inputs, so the CPU path drops a unit by subtracting
        `DROP_OFFSET` from it, and stores no mask for the backward pass.
        """
        hidden = input_layer(values)
        if not self._uses_cpu_path(values):
            return output_layer(self(F.silu(hidden)))
        flags, gain = _sample_drop_flags(hidden, self.rate)
        hidden.detach().add_(flags, alpha=DROP_OFFSET)
        return linear(F.silu(hidden), output_layer.weight * gain, output_layer.bias)
