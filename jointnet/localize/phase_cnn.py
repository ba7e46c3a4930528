"""The localizer of D-ASR (Subramanian et al., 2021): convolutions over phase, then temporal pooling per talker."""

import torch
from einops import rearrange
from pydantic import PositiveInt
from torch import nn

from jointnet.layers import Localizer, State, register
from jointnet.layers.fixed_array import FixedArray
from jointnet.layers.recurrent import BidirectionalLstm
from jointnet.spatial import Directions, Geometry, Grid, Mixture, Stft
from jointnet.spatial.directions import ACTIVE_LOGIT

CONVOLUTION_COUNT = 3


def _build_mic_convolutions(mic_count: int, channel_count: int) -> nn.Sequential:
    """Return convolutions that reduce (batch, 2, mic, bin) to (batch, channel, 1, bin)."""
    convolutions = []
    for index in range(CONVOLUTION_COUNT):
        kernel_size = 1 + len(range(index, mic_count - 1, CONVOLUTION_COUNT))
        convolutions.append(nn.Conv2d(channel_count if index else 2, channel_count, (kernel_size, 1)))
    for convolution in convolutions:  # With PyTorch's default initialization, the biases would dominate the phases.
        nn.init.kaiming_normal_(convolution.weight)
        nn.init.zeros_(convolution.get_parameter("bias"))
    return nn.Sequential(*(layer for convolution in convolutions for layer in (convolution, nn.SiLU())))


@register("localizer", "phase_cnn")
class PhaseCnn(Localizer):
    """For a fixed array. Reads every `stride`-th frequency up to `high` hertz.

    The azimuth is the circular mean of the posterior. If `counts` is false, all slots are active.
    """

    def __init__(
        self,
        talkers: PositiveInt = 2,
        points: PositiveInt = 36,
        channels: PositiveInt = 16,
        width: PositiveInt = 64,
        stride: PositiveInt = 2,
        high: PositiveInt = 4000,
        counts: bool = True,
        *,
        array: Geometry | None,
        stft: Stft | None = None,
    ) -> None:
        super().__init__()
        self.talkers = talkers
        self.point_count = points
        self.array = FixedArray(array)
        self.bins = slice(1, max(2, (stft or Stft()).band(0, high).stop), stride)
        self.collapse = _build_mic_convolutions(self.array.mic_count, channels)
        feature_count = len(range(self.bins.stop)[self.bins]) * (channels + 2 * self.array.mic_count)
        self.project = nn.Sequential(nn.Linear(feature_count, width), nn.LayerNorm(width), nn.SiLU())
        self.recurrent = BidirectionalLstm(width, width)
        self.weights = nn.Linear(2 * width, talkers * width)
        self.classes = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, points))
        self.activity = nn.Linear(width, 1) if counts else None

    def forward(self, mixture: Mixture, state: State = None) -> tuple[Directions, State]:
        phases = self.array.compute_phase_differences(mixture)[:, :, self.bins]
        phase_maps = torch.view_as_real(rearrange(phases, "batch mic freq frame -> batch mic (frame freq)")).movedim(
            -1, 1
        )
        bin_features = torch.cat([self.collapse(phase_maps).flatten(1, 2), phase_maps.flatten(1, 2)], 1)
        features = self.project(
            rearrange(bin_features, "batch feature (frame freq) -> batch frame (freq feature)", freq=phases.shape[2])
        )
        weights = self.weights(self.recurrent(features, mixture.frame_mask)).sigmoid().unflatten(-1, (self.talkers, -1))
        weights = weights * mixture.frame_mask[..., None, None]
        pooled = (weights * features[:, :, None]).sum(1) / (weights.sum(1) + 1e-3)
        if self.activity is None:
            activity_logit = torch.full_like(pooled[..., :1], ACTIVE_LOGIT)
        else:
            activity_logit = self.activity(pooled)
        grid = Grid.circle(self.point_count, device=mixture.device)
        logits = self.classes(pooled).float() + mixture.array.log_prior(grid.azimuth)[:, None]
        return Directions.from_logits(grid, logits[:, :, None], activity_logit, None), None
