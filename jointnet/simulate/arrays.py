"""Random microphone array geometries."""

import numpy as np
from numpy.random import Generator

from jointnet.simulate.settings import ArrayShape
from jointnet.spatial.presets import CENTRE, make_ring_positions

IRREGULAR_LAYOUT_CANDIDATES = 8
SCATTERED_APERTURE_METRES = 0.4, 1.6


def _compute_pairwise_distances(positions: np.ndarray) -> np.ndarray:
    first, second = np.triu_indices(positions.shape[-2], 1)
    return np.linalg.norm(positions[..., first, :] - positions[..., second, :], axis=-1)


def _sample_layout(rng: Generator, shape: ArrayShape, mic_count: int) -> np.ndarray:
    """Sample positions (mic, 3) at an arbitrary scale. An irregular layout maximizes the minimum spacing."""
    if shape == "centred_ring" and mic_count > 3:
        return np.array(CENTRE + make_ring_positions(mic_count - 1, 1.0))
    if shape in ("ring", "centred_ring"):
        return np.array(make_ring_positions(mic_count, 1.0))
    if shape == "line":
        spacings = np.ones(mic_count) if rng.random() < 0.5 else rng.uniform(0.25, 1, mic_count)
        return spacings.cumsum()[:, None] * [1.0, 0.0, 0.0]
    height_scale = 0.6 if shape == "solid" else 0.0
    candidates = rng.uniform(-1, 1, (IRREGULAR_LAYOUT_CANDIDATES, mic_count, 3)) * [1, 1, height_scale]
    return candidates[_compute_pairwise_distances(candidates).min(-1).argmax()]


def sample_array(rng: Generator, shape: ArrayShape, mic_count: int, aperture: float) -> np.ndarray:
    """Sample centred positions (mic, 3) that span `aperture` metres, with a random rotation and channel order."""
    if mic_count == 1:
        return np.zeros((1, 3))
    if shape == "scattered":
        aperture = rng.uniform(*SCATTERED_APERTURE_METRES)
    positions = rng.permutation(_sample_layout(rng, shape, mic_count))
    angle = rng.uniform(0, 2 * np.pi)
    positions = positions @ [[np.cos(angle), np.sin(angle), 0], [-np.sin(angle), np.cos(angle), 0], [0, 0, 1]]
    return (positions - positions.mean(0)) * aperture / _compute_pairwise_distances(positions).max()
