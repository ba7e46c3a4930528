"""Arrays, angles, signals and spatial covariance matrices (SCMs): data types and pure functions.

Axes are (batch, mic, freq, frame) and (batch, talker, freq, frame); SCMs and beamformer weights have their
microphone axes last. Angles are in radians. Lengths stay on the CPU.
"""

from jointnet.spatial.array import Array
from jointnet.spatial.directions import Directions, Grid
from jointnet.spatial.geometry import Geometry
from jointnet.spatial.signal import Mixture, Signal, Streams
from jointnet.spatial.stft import Stft

__all__ = ["Array", "Directions", "Geometry", "Grid", "Mixture", "Signal", "Stft", "Streams"]
