"""Acoustic scene simulation: scenes are sampled on the CPU, and rendered in batches on the training device."""

from jointnet.simulate.acoustics import Acoustics, sample_acoustics
from jointnet.simulate.render import render_scenes
from jointnet.simulate.rir import Rooms, compute_rirs
from jointnet.simulate.settings import SceneSettings

__all__ = ["Acoustics", "Rooms", "SceneSettings", "compute_rirs", "render_scenes", "sample_acoustics"]
