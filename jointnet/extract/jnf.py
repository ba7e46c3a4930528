"""The joint non-linear filter, steered through the initial state of its first layer (Tesch and Gerkmann, 2023)."""

from einops import rearrange
from pydantic import PositiveInt
from torch import nn

from jointnet.layers import Extractor, State, register
from jointnet.layers.cross_band import fold_bands, unfold_bands
from jointnet.layers.doa_encoding import DOA_ENCODING_SIZE, encode_doa, make_complex_mask
from jointnet.layers.fixed_array import FixedArray
from jointnet.layers.recurrent import BidirectionalLstm
from jointnet.spatial import Directions, Geometry, Mixture, Streams


@register("extractor", "jnf")
class Jnf(Extractor):
    """For a fixed array: a BLSTM over bands of `fold` frequencies, a BLSTM over time, and a complex mask."""

    is_steered = True

    def __init__(
        self,
        frequency_width: PositiveInt = 32,
        time_width: PositiveInt = 16,
        fold: PositiveInt = 8,
        *,
        array: Geometry | None,
    ) -> None:
        super().__init__()
        self.bins_per_band = fold
        self.array = FixedArray(array)
        self.start = nn.Linear(DOA_ENCODING_SIZE, frequency_width)
        self.over_frequency = BidirectionalLstm(fold * (2 * self.array.mic_count + 1), frequency_width)
        self.over_time = BidirectionalLstm(2 * frequency_width, time_width)
        self.decode = nn.Linear(2 * time_width, 3 * fold)

    def forward(
        self, mixture: Mixture, directions: Directions, streams: Streams | None = None, state: State = None
    ) -> tuple[Streams, State]:
        features = fold_bands(self.array.compute_features(mixture, directions), self.bins_per_band)
        batch_size, talker_count, band_count, frame_count, _ = features.shape
        initial_state = self.start(encode_doa(directions, frame_count)).expand(-1, -1, frame_count, -1).flatten(0, 2)
        hidden = rearrange(features, "batch talker band frame feature -> (batch talker frame) band feature")
        hidden = self.over_frequency(hidden, None, initial_state)
        hidden = rearrange(hidden, "(stream frame) band width -> (stream band) frame width", frame=frame_count)
        hidden = self.over_time(hidden, mixture.frame_mask.repeat_interleave(talker_count * band_count, 0))
        band_outputs = self.decode(hidden).unflatten(0, (batch_size, talker_count, band_count))
        masks = make_complex_mask(unfold_bands(band_outputs, self.bins_per_band, mixture.stft.bins))
        return Streams.mono(mixture.reference.spectrum * masks, mixture), None
