"""Localizers: from a mixture to `Directions`."""

from jointnet.localize.accdoa import Accdoa
from jointnet.localize.any_array import AnyArrayLocalizer
from jointnet.localize.capon import Capon
from jointnet.localize.cross_band import CrossBandLocalizer
from jointnet.localize.duet import Duet
from jointnet.localize.gcc import GccPhat
from jointnet.localize.ipdnet import IpdNet
from jointnet.localize.masked_srp import MaskedSrp
from jointnet.localize.music import Music
from jointnet.localize.near_field import NearField
from jointnet.localize.phase_cnn import PhaseCnn
from jointnet.localize.spatial_vad import SpatialVad
from jointnet.localize.srp import SrpPhat
from jointnet.localize.steered_cnn import SteeredPhaseCnn
from jointnet.localize.svd_phat import SvdPhat
from jointnet.localize.tops import Tops

__all__ = [
    "Accdoa",
    "AnyArrayLocalizer",
    "Capon",
    "CrossBandLocalizer",
    "Duet",
    "GccPhat",
    "IpdNet",
    "MaskedSrp",
    "Music",
    "NearField",
    "PhaseCnn",
    "SpatialVad",
    "SrpPhat",
    "SteeredPhaseCnn",
    "SvdPhat",
    "Tops",
]
