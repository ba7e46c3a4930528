"""A time-frequency mask per talker from its DOA and beamwidth, for any array."""

import torch
from pydantic import PositiveInt
from torch import Tensor

from jointnet.extract.talker_axis import get_frame_activity, sum_over_interferers
from jointnet.io.audio import SAMPLE_RATE
from jointnet.layers import Extractor, State, register
from jointnet.layers.bands import BandNetwork, slice_frames
from jointnet.layers.energy_normalization import compute_reference_energy
from jointnet.spatial import Directions, Mixture, Stft, Streams
from jointnet.spatial.numerics import LEVEL_FLOOR, power


def _compute_conditions(mixture: Mixture, directions: Directions, edge_steering: Tensor) -> Tensor:
    """Return (4, batch, talker, block): the beamwidth, the isotropic similarity, the expected number of interferers,
    and the largest activity-weighted similarity to an interferer's steering vector.

    `edge_steering` is (batch, 2 · talker, block, freq, mic). Only its first half, the lower beam edges, is read.
    """
    activity = directions.activity
    talker_count = directions.azimuth.shape[1]
    isotropic_similarity = mixture.array.isotropic_similarity[:, None, None].expand_as(activity)
    steering = edge_steering.detach()[:, :talker_count]
    pair_similarity = power((steering[:, :, None].conj() * steering[:, None]).sum(-1)).mean(-1)
    interferer_activity = activity[:, None] * (1 - torch.eye(talker_count, device=activity.device))[..., None]
    interferer_count = interferer_activity.sum(2)
    max_similarity = (pair_similarity * interferer_activity).amax(2)
    return torch.stack([4 * directions.beamwidth, 8 * isotropic_similarity, interferer_count, 4 * max_similarity]) - 1


@register("extractor", "mask_network")
class MaskNetwork(Extractor):
    """One network, shared by all talkers, reads each bin's steering similarity to the target and to the interferers.

    The similarity is averaged over the two edges of the beam, so it broadens with the beamwidth, which is also an
    input. The output stream is the masked reference microphone. The network takes `stride` frames per step. If
    `causal`, its look-ahead is `stride` − 1 frames.
    """

    gives_masks = True
    is_steered = True

    def __init__(
        self,
        width: PositiveInt = 32,
        layers: PositiveInt = 3,
        stride: PositiveInt = 1,
        causal: bool = False,
        *,
        stft: Stft | None = None,
    ) -> None:
        super().__init__()
        stft = stft or Stft()
        self.causal = causal
        self.network = BandNetwork(stft.bins, 3, 3, width, layers, 4, stride, causal)
        if causal:
            self.block_frames = stride
            self.lookahead = (stride - 1) * stft.hop / SAMPLE_RATE

    def forward(
        self, mixture: Mixture, directions: Directions, streams: Streams | None = None, state: State = None
    ) -> tuple[Streams, State]:
        level_state, network_state = state or (None, None)
        whitened = mixture.whitened
        frame_count = mixture.frame_mask.shape[1]
        half_width = directions.beamwidth / 2
        edge_azimuth = torch.cat([directions.azimuth - half_width, directions.azimuth + half_width], 1)
        distance = None if directions.distance is None else directions.distance.repeat(1, 2, 1)
        steering = whitened.steering(edge_azimuth, directions.elevation.repeat(1, 2, 1), distance=distance)
        lower_edge, upper_edge = whitened.compute_steering_similarity(steering, directions.block_frames).chunk(2, 1)
        target_similarity = (lower_edge + upper_edge) / 2
        interference_similarity = sum_over_interferers(target_similarity, get_frame_activity(directions, frame_count))
        mean_energy, level_state = compute_reference_energy(whitened.energy, mixture.frames, self.causal, level_state)
        level = (whitened.energy / mean_energy + LEVEL_FLOOR).log()[:, None] / 4 + 1
        block_conditions = _compute_conditions(mixture, directions, steering)
        conditions = directions.expand_to_frames(block_conditions, frame_count).movedim(0, -1)

        def compute_logits(frames: slice) -> Tensor:
            nonlocal network_state
            target = target_similarity[..., frames]
            interference = interference_similarity[..., frames]
            features = [4 * target - 1, 4 * interference - 1, level[..., frames].expand_as(target)]
            (bias, target_gain, interference_gain), network_state = self.network.forward_with_state(
                features, slice_frames(conditions, frames), mixture.frame_mask[:, frames], network_state
            )
            return (bias - 1.5) + (target_gain + 6) * target + (interference_gain - 5) * interference

        logits = (
            compute_logits(slice(None)) if self.causal else self.network.compute_in_slices(compute_logits, frame_count)
        )
        masked_spectrum = mixture.reference.spectrum * logits.sigmoid()
        return Streams.mono(masked_spectrum, mixture, logits), (level_state, network_state)
