"""Who speaks, and who dominates, in every block of frames, derived from the target signals."""

import torch
import torch.nn.functional as F
from torch import Tensor

from jointnet.data import Labels
from jointnet.spatial import Directions, Mixture, Signal
from jointnet.spatial.covariance import split_into_blocks
from jointnet.spatial.numerics import full_precision, make_safe_denominator, power

SPEECH_BAND_HZ = 120.0, 5000.0
ACTIVE_RANGE_DB = 32.0
"""A talker is active within this many decibels of their loudest block."""
DILATION_BLOCKS = 2
"""Activity extends this far to either side, and so bridges the gaps between words."""
MAGNITUDE_EXPONENT = 0.3
NOISE_SHARE = 0.04
AGREEMENT_NATS = 40.0
"""Scales agreement to the unit of the slot assignment, in which it outweighs a slot's activity logit."""


class ActivityTargets:
    """Every tensor but `block_mask` (batch, block) is (batch, talker, block), in the blocks of `directions`."""

    @torch.no_grad()
    @full_precision
    def __init__(self, labels: Labels, mixture: Mixture, directions: Directions) -> None:
        assert labels.targets is not None and directions.block_frames is not None
        band = mixture.stft.band(*SPEECH_BAND_HZ)
        observed = mixture.reference.spectrum[:, :, band]
        targets = Signal(labels.targets, mixture.lengths, mixture.stft).spectrum[:, :, band]
        target_power = power(targets)
        noise_power = power(observed - targets.sum(1, keepdim=True))
        ratio_masks = target_power / make_safe_denominator(target_power.sum(1, keepdim=True) + noise_power)
        weights = power(observed) ** MAGNITUDE_EXPONENT
        energy, talker_mass, mass = (
            split_into_blocks(values.sum(2), directions.block_frames).sum(-1)
            for values in (target_power, ratio_masks * weights, weights)
        )
        self.block_mask = mixture.frame_mask[:, :: directions.block_frames]
        is_loud = energy > energy.amax(-1, keepdim=True) * 10 ** (-ACTIVE_RANGE_DB / 10)
        dilated = F.max_pool1d(is_loud.float(), 2 * DILATION_BLOCKS + 1, 1, DILATION_BLOCKS)
        self.activity = dilated * self.block_mask[:, None]
        talker_mass = talker_mass * is_loud
        self.shares = talker_mass / make_safe_denominator(talker_mass.sum(1, keepdim=True) + NOISE_SHARE * mass)
        """Each talker's fraction of the audible speech in a block."""
        self.dominance = ((self.shares - 0.35) / 0.4).clamp(0, 1)
        """A soft label for holding the majority of a block."""

    def compute_agreement(self, candidates: Directions) -> Tensor:
        """Return (batch, talker, slot): the cosine between every talker's shares and every slot's dominance."""
        predicted = F.normalize(candidates.dominance.detach() * self.block_mask[:, None], dim=-1)
        return (F.normalize(self.shares.square(), dim=-1)[:, :, None] * predicted[:, None]).sum(-1)

    def compute_costs(self, candidates: Directions) -> Tensor:
        """Return the cost (batch, talker, slot) of assigning a talker to a slot."""
        return -AGREEMENT_NATS * self.compute_agreement(candidates)
