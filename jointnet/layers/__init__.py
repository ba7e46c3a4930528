"""The stage interfaces, the component registry, and network blocks that several stages share."""

from jointnet.layers.registry import register
from jointnet.layers.stage import Extractor, Filter, Localizer, Stage, State

__all__ = ["Extractor", "Filter", "Localizer", "Stage", "State", "register"]
