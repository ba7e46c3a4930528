"""Guided source separation, GSS (Boeddeker et al., 2018): a cACGMM whose prior is the diarization."""

from pydantic import PositiveFloat, PositiveInt
from torch import Tensor

from jointnet.extract.cacgmm import MixtureModel
from jointnet.layers import register
from jointnet.spatial import Mixture, Streams


@register("extractor", "gss")
class GuidedSeparation(MixtureModel):
    """Uses each talker's activity over time, and no DOA. A talker's class is excluded from its inactive blocks.

    Talkers who are active in exactly the same blocks cannot be separated. Oracle activity is given per `block` frames.
    """

    needs_masks = False
    needs_turns = True
    is_steered = True

    def __init__(self, steps: PositiveInt = 10, loading: PositiveFloat = 1e-4, block: PositiveInt = 4) -> None:
        super().__init__(steps, loading)
        self.block_frames = block

    def get_prior_logits(self, mixture: Mixture, streams: Streams | None) -> Tensor:
        return mixture.frequencies.new_zeros(len(mixture.frequencies), mixture.frame_mask.shape[1])
