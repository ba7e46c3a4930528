"""Extractors, which map a mixture and `Directions` to one stream per talker, and the filters that precede them."""

from jointnet.extract.activity_masks import GuidedMaskNetwork, GuidedMvdr
from jointnet.extract.asteroid_separator import AsteroidSeparator
from jointnet.extract.beamformers import DelayAndSum, Lcmp, Lcmv, Mpdr, SoudenMvdr, SteeringMvdr, Superdirective
from jointnet.extract.binaural_masks import CoherenceWeighting, EqualizationCancellation, Pdcw
from jointnet.extract.cacgmm import MixtureModel
from jointnet.extract.cdunet import CdUnet
from jointnet.extract.clustering import Attractors, DeepClustering
from jointnet.extract.drn import Drn
from jointnet.extract.gsc import SidelobeCanceller
from jointnet.extract.gss import GuidedSeparation
from jointnet.extract.interaural_mask import InterauralMask
from jointnet.extract.jnf import Jnf
from jointnet.extract.localization_masks import LocalizationMasks, OwnMasks
from jointnet.extract.mask_beamformers import Gev, MultichannelWiener, Wpd
from jointnet.extract.mask_network import MaskNetwork
from jointnet.extract.post_filter import DetailedPostFilter, PostFilter
from jointnet.extract.recurrent_mask import RecurrentMask
from jointnet.extract.recursive_mvdr import RecursiveMvdr
from jointnet.extract.spatialnet import SpatialNet
from jointnet.extract.speaker_encoder import SpeakerEncoder
from jointnet.extract.ssf import Ssf
from jointnet.extract.stereo import Stereo
from jointnet.extract.wpe import Wpe

__all__ = [
    "AsteroidSeparator",
    "Attractors",
    "CdUnet",
    "CoherenceWeighting",
    "DeepClustering",
    "DelayAndSum",
    "DetailedPostFilter",
    "Drn",
    "EqualizationCancellation",
    "Gev",
    "GuidedMaskNetwork",
    "GuidedMvdr",
    "GuidedSeparation",
    "InterauralMask",
    "Jnf",
    "Lcmp",
    "Lcmv",
    "LocalizationMasks",
    "MaskNetwork",
    "MixtureModel",
    "Mpdr",
    "MultichannelWiener",
    "OwnMasks",
    "Pdcw",
    "PostFilter",
    "RecurrentMask",
    "RecursiveMvdr",
    "SidelobeCanceller",
    "SoudenMvdr",
    "SpatialNet",
    "SpeakerEncoder",
    "Ssf",
    "SteeringMvdr",
    "Stereo",
    "Superdirective",
    "Wpd",
    "Wpe",
]
