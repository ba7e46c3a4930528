"""Souden's MVDR beamformer with recursively averaged SCMs, for streaming."""

import torch
from pydantic import PositiveFloat, PositiveInt

from jointnet.extract.beamformer_weights import compute_souden_weights
from jointnet.extract.talker_axis import get_frame_activity
from jointnet.io.audio import SAMPLE_RATE
from jointnet.layers import Extractor, State, register
from jointnet.spatial import Directions, Mixture, Stft, Streams
from jointnet.spatial.covariance import apply_weights, compute_block_scm, split_into_blocks
from jointnet.spatial.numerics import full_precision
from jointnet.spatial.recursive_statistics import compute_recursive_sum


@register("extractor", "recursive_mvdr")
class RecursiveMvdr(Extractor):
    """Updates the weights every `block` frames, from SCMs that decay with a time constant of `memory` seconds.

    An SCM decays in proportion to the mask weight that is added to it, so a talker's SCM survives a long pause.
    """

    needs_masks = True

    def __init__(
        self,
        block: PositiveInt = 10,
        memory: PositiveFloat = 2.0,
        loading: PositiveFloat = 1e-4,
        *,
        stft: Stft | None = None,
    ) -> None:
        super().__init__()
        hop_seconds = (stft or Stft()).hop / SAMPLE_RATE
        self.block_frames = block
        self.lookahead = block * hop_seconds
        self.decay_rate = hop_seconds / memory
        self.loading = loading

    @full_precision
    def forward(
        self, mixture: Mixture, directions: Directions, streams: Streams | None = None, state: State = None
    ) -> tuple[Streams, State]:
        mask_logits = self.get_mask_logits(streams)
        masks = mask_logits.sigmoid() * get_frame_activity(directions, mask_logits.shape[-1])
        bin_weights = torch.cat([masks, 1 - masks], 1) * (mixture.reference.spectrum != 0)
        block_weights = split_into_blocks(bin_weights.detach(), self.block_frames).sum(-1).movedim(-1, 0)
        block_scms = compute_block_scm(mixture.spectrum, bin_weights, self.block_frames).movedim(2, 0)
        scms = compute_recursive_sum(block_scms, (-self.decay_rate * block_weights[..., None, None]).exp(), state)
        target_scm, interference_scm = scms.movedim(0, 2).chunk(2, 1)
        reference = mixture.array.reference[:, None, None, None]
        weights = compute_souden_weights(target_scm, interference_scm, reference, self.loading)
        spectrum = apply_weights(weights, mixture.spectrum, self.block_frames)
        return Streams.mono(spectrum, mixture, mask_logits, weights), scms[-1]
