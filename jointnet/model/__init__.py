"""The three stages composed into one module."""

from jointnet.model.description import Description
from jointnet.model.joint import JointModel, Output
from jointnet.model.slot_selection import select_active_slots

__all__ = ["Description", "JointModel", "Output", "select_active_slots"]
