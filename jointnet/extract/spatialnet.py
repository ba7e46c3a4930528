"""Cross-band layers conditioned on a DOA and a beamwidth, after Jing et al. (2025)."""

from pydantic import PositiveInt
from torch import nn

from jointnet.layers import Extractor, State, register
from jointnet.layers.cross_band import CrossBand
from jointnet.layers.doa_encoding import DOA_ENCODING_SIZE, encode_doa, make_complex_mask
from jointnet.layers.fixed_array import FixedArray
from jointnet.spatial import Directions, Geometry, Mixture, Stft, Streams


@register("extractor", "spatialnet")
class SpatialNet(Extractor):
    """For a fixed array: a complex mask on the reference microphone that extracts all sources within the beam."""

    is_steered = True

    def __init__(
        self,
        width: PositiveInt = 24,
        layers: PositiveInt = 2,
        fold: PositiveInt = 8,
        *,
        array: Geometry | None,
        stft: Stft | None = None,
    ) -> None:
        super().__init__()
        self.array = FixedArray(array)
        self.network = CrossBand(
            (stft or Stft()).bins, 2 * self.array.mic_count + 1, width, layers, fold, DOA_ENCODING_SIZE
        )
        self.decode = nn.Linear(width, 3 * fold)

    def forward(
        self, mixture: Mixture, directions: Directions, streams: Streams | None = None, state: State = None
    ) -> tuple[Streams, State]:
        features = self.array.compute_features(mixture, directions)
        hidden = self.network(features, mixture.frame_mask, encode_doa(directions, features.shape[3]))
        masks = make_complex_mask(self.network.unfold_outputs(self.decode(hidden)))
        return Streams.mono(mixture.reference.spectrum * masks, mixture), None
