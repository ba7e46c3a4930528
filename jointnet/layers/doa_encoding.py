"""The DOA encoding that steered networks take as input, and the complex mask that they output."""

import torch
from torch import Tensor

from jointnet.spatial import Directions

HARMONIC_COUNT = 4
DOA_ENCODING_SIZE = 2 * HARMONIC_COUNT + 2


def encode_doa(directions: Directions, frame_count: int) -> Tensor:
    """Encode azimuth harmonics, elevation and beamwidth as (batch, talker, frame or 1, DOA_ENCODING_SIZE)."""
    angles = [directions.azimuth * harmonic for harmonic in range(1, HARMONIC_COUNT + 1)]
    features = [*map(torch.cos, angles), *map(torch.sin, angles), directions.elevation, 2 * directions.beamwidth - 1]
    return directions.expand_to_frames(torch.stack(features), frame_count).movedim(0, -1)


def make_complex_mask(outputs: Tensor) -> Tensor:
    """Map network `outputs` (..., 3) to a complex mask (...): a gain in (0, 1) times a complex factor around 1."""
    gain, real, imaginary = outputs.float().unbind(-1)
    return torch.complex(1 + real.tanh(), imaginary.tanh()) * gain.sigmoid()
