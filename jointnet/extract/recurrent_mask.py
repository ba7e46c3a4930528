"""The post-mask of DBnet (Aroudi and Braun, 2021)."""

import torch
from pydantic import PositiveInt
from torch import nn

from jointnet.layers import Extractor, State, register
from jointnet.layers.recurrent import BidirectionalLstm
from jointnet.spatial import Directions, Mixture, Stft, Streams
from jointnet.spatial.numerics import compute_relative_level, power


@register("extractor", "recurrent_mask")
class RecurrentMask(Extractor):
    """A BLSTM predicts a gain per bin from each stream's log spectrum and its difference from the mixture's."""

    needs_streams = True

    def __init__(self, width: PositiveInt = 64, layers: PositiveInt = 1, *, stft: Stft | None = None) -> None:
        super().__init__()
        bin_count = (stft or Stft()).bins
        self.encode = nn.Linear(2 * bin_count, width)
        self.recurrent = BidirectionalLstm(width, width, layers)
        self.decode = nn.Linear(2 * width, 2 * bin_count)

    def forward(
        self, mixture: Mixture, directions: Directions, streams: Streams | None = None, state: State = None
    ) -> tuple[Streams, State]:
        assert streams is not None
        target_level = compute_relative_level(power(streams.signal.spectrum).mean(2), mixture.frames)
        mixture_level = compute_relative_level(power(mixture.reference.spectrum), mixture.frames)
        level_difference = ((target_level - mixture_level) / 2).tanh()
        hidden = self.encode(torch.cat([target_level / 4 + 1, level_difference], 2).mT).flatten(0, 1)
        hidden = self.recurrent(hidden, mixture.frame_mask.repeat_interleave(target_level.shape[1], 0))
        bias, slope = self.decode(hidden).float().unflatten(0, target_level.shape[:2]).mT.chunk(2, 2)
        return streams.apply_gain((bias + 1 + (slope + 1) * level_difference).sigmoid()), None
