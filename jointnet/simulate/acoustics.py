"""Sampling of a scene's room, array, source positions and levels."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch
from numpy.random import Generator

from jointnet.io.audio import SAMPLE_RATE
from jointnet.simulate.arrays import sample_array
from jointnet.simulate.degradations import Degradations, draw_degradations
from jointnet.simulate.moving_sources import PATH_STEP_SAMPLES, count_path_steps
from jointnet.simulate.settings import SceneSettings
from jointnet.spatial import Array, Geometry
from jointnet.utils.errors import UserError

WALL_MARGIN_METRES = 0.3
MIC_MARGIN_METRES = 0.05
MIN_PATH_METRES = 1.0
MAX_ROOM_ATTEMPTS = 200
PLACEMENT_CANDIDATES = 32
ENDPOINT_CANDIDATES = 128


class MeasuredRir(NamedTuple):
    response: np.ndarray
    """(mic, sample)."""
    arrival: float
    """The sample at which the direct path reaches microphone 0."""


@dataclass(frozen=True, eq=False)
class Acoustics:
    """All parameters of a scene except its speech. Positions are in metres from a corner of the room.

    `rt60`, `snr`, `point_share`, `hiss`, `colouring` and `early` are values of the `SceneSettings` of the same names.
    """

    size: np.ndarray
    rt60: float
    centre: np.ndarray
    """(3,): the centroid of the array."""
    positions: np.ndarray
    """(mic, 3): the nominal microphone positions that the model receives, relative to `centre`."""
    position_errors: np.ndarray
    mic_gains: np.ndarray
    talker_positions: np.ndarray
    """(talker, 3): the initial positions."""
    levels: np.ndarray
    """(talker,): linear amplitude gains."""
    noise_position: np.ndarray
    snr: float
    point_share: float
    hiss: float
    noise_tilt: float
    """The amplitude of synthetic noise is proportional to frequency ** -noise_tilt."""
    colouring: float
    early: float
    seed: int
    path_endpoints: np.ndarray
    """(talker, 3): a talker walks back and forth between its initial position and this one."""
    walking_speeds: np.ndarray
    """(talker,) in metres per second; 0 for a stationary talker."""
    degradations: Degradations
    geometry: Geometry | None = None
    """The user's description of the array, which supplies its sectors and HRTF."""
    measured: list[MeasuredRir] | None = None
    """The measured RIRs of the talkers, then of the noise. If set, `size` is 0 and `rt60` is NaN."""

    def compute_paths(self, sample_count: int) -> np.ndarray:
        """Compute the talker positions (talker, step, 3) at intervals of `PATH_STEP_SAMPLES` samples."""
        displacement = self.path_endpoints - self.talker_positions
        distance = (
            self.walking_speeds[:, None] * np.arange(count_path_steps(sample_count)) * (PATH_STEP_SAMPLES / SAMPLE_RATE)
        )
        traversals = distance / np.maximum(np.linalg.norm(displacement, axis=-1, keepdims=True), 1e-6)
        return self.talker_positions[:, None] + (1 - np.abs(traversals % 2 - 1))[..., None] * displacement[:, None]

    def compute_trajectories(self, sample_count: int) -> np.ndarray:
        """Compute the azimuths (talker, step) of `compute_paths`, in radians."""
        offsets = self.compute_paths(sample_count) - self.centre
        return np.arctan2(offsets[..., 1], offsets[..., 0]) % (2 * np.pi)

    @property
    def azimuth(self) -> np.ndarray:
        """(talker,): the initial azimuths in radians."""
        return self.compute_trajectories(0)[:, 0]

    @property
    def elevation(self) -> np.ndarray:
        """(talker,): the initial elevations in radians."""
        offsets = self.talker_positions - self.centre
        return np.arctan2(offsets[:, 2], np.hypot(offsets[:, 0], offsets[:, 1]))


def _is_inside_room(positions: np.ndarray, room_size: np.ndarray, margin: float) -> np.ndarray:
    return ((positions > margin) & (positions < room_size - margin)).all((-2, -1))


def _sample_azimuths(rng: Generator, geometry: Geometry | None, shape: int | tuple[int, int]) -> np.ndarray:
    """Sample azimuths in radians from the array's sector prior, or uniformly without one."""
    if geometry is None or (weights := geometry.weights) is None:
        return rng.uniform(0, 2 * np.pi, shape)
    interval_weights = np.minimum(weights, np.roll(weights, -1))
    degrees = rng.choice(len(interval_weights), shape, p=interval_weights / interval_weights.sum())
    return np.radians(degrees + rng.random(shape))


def _sample_positions(
    rng: Generator, settings: SceneSettings, mic_positions: np.ndarray, talker_count: int, geometry: Geometry | None
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Sample by rejection the room size, the array centre, and the positions of the talkers and the noise source."""
    array = Array.stack([torch.from_numpy(mic_positions)]) if geometry is None else geometry.array()
    first, second = np.triu_indices(talker_count, 1)
    shape = (PLACEMENT_CANDIDATES, talker_count)
    for _ in range(MAX_ROOM_ATTEMPTS):
        room_size = rng.uniform(*np.transpose([settings.room_length, settings.room_width, settings.room_height]))
        centre = np.r_[room_size[:2] * rng.uniform(0.35, 0.65, 2), rng.uniform(0.7, 1.3)]
        azimuth = _sample_azimuths(rng, geometry, shape)
        distance = rng.uniform(*settings.distance, shape)
        height = rng.uniform(*settings.height, shape)
        talker_offsets = np.stack([distance * np.cos(azimuth), distance * np.sin(azimuth), height], -1)
        noise_positions = rng.uniform(0, 1, (PLACEMENT_CANDIDATES, 1, 3)) * room_size
        source_positions = np.concatenate([centre + talker_offsets, noise_positions], 1)
        separations = array.compute_angular_distance(
            torch.from_numpy(azimuth[None, :, first]), torch.from_numpy(azimuth[None, :, second])
        )[0]
        is_valid = (
            _is_inside_room(source_positions, room_size, WALL_MARGIN_METRES)
            & _is_inside_room(centre + mic_positions, room_size, MIC_MARGIN_METRES)
            & (np.linalg.norm(talker_offsets[:, :, None] - mic_positions, axis=-1) > MIC_MARGIN_METRES).all((1, 2))
            & (np.linalg.norm(noise_positions[:, 0] - centre, axis=-1) > np.abs(mic_positions).max() + 0.7)
            & (separations.numpy() >= np.radians(settings.min_gap)).all(1)
        )
        if is_valid.any():
            return room_size, centre, source_positions[is_valid.argmax()]
    raise UserError(
        f"data.scenes: {talker_count} talkers with distance={list(settings.distance)} m and "
        f"min_gap={settings.min_gap:g}° do not fit in the rooms. Enlarge the rooms or the sectors, or reduce distance, "
        "height or min_gap."
    )


def _sample_path_endpoint(rng: Generator, settings: SceneSettings, scene: Acoustics, start: np.ndarray) -> np.ndarray:
    """Sample the end of a horizontal path that avoids the array and stays within its sectors, or return `start`."""
    azimuth = _sample_azimuths(rng, scene.geometry, ENDPOINT_CANDIDATES)
    distance = rng.uniform(*settings.distance, ENDPOINT_CANDIDATES)
    offsets = np.c_[distance * np.cos(azimuth), distance * np.sin(azimuth)]
    endpoints = np.c_[scene.centre[:2] + offsets, np.full(ENDPOINT_CANDIDATES, start[2])]
    paths = start + np.linspace(0, 1, 32)[:, None] * (endpoints[:, None] - start)
    array_radius = np.linalg.norm(scene.positions, axis=-1).max()
    clearance = max(0.8 * settings.distance[0], array_radius + 2 * MIC_MARGIN_METRES)
    is_valid = (
        _is_inside_room(endpoints[:, None], scene.size, WALL_MARGIN_METRES)
        & (np.linalg.norm((paths - scene.centre)[..., :2], axis=-1).min(1) >= clearance)
        & (np.linalg.norm(endpoints - start, axis=-1) >= MIN_PATH_METRES)
    )
    if scene.geometry is not None and (weights := scene.geometry.weights) is not None:
        x, y, _ = np.moveaxis(paths - scene.centre, -1, 0)
        is_valid &= weights[np.degrees(np.arctan2(y, x)).round().astype(int)].all(1)
    return endpoints[is_valid.argmax()] if is_valid.any() else start


def _sample_motion(rng: Generator, settings: SceneSettings, scene: Acoustics) -> Acoustics:
    starts = scene.talker_positions
    endpoints = np.array([_sample_path_endpoint(rng, settings, scene, start) for start in starts]).reshape(-1, 3)
    is_walking = (rng.random(len(starts)) < settings.walking) & (endpoints != starts).any(-1)
    speeds = rng.uniform(*settings.pace, len(starts)) * is_walking
    return replace(scene, path_endpoints=endpoints, walking_speeds=speeds)


def sample_static_scene(
    rng: Generator,
    settings: SceneSettings,
    room_size: np.ndarray,
    rt60: float,
    centre: np.ndarray,
    mic_positions: np.ndarray,
    source_positions: np.ndarray,
) -> Acoustics:
    """Sample the levels, microphone errors and noise for given positions. The last source is the point noise."""
    talker_count = len(source_positions) - 1
    return Acoustics(
        size=room_size,
        rt60=rt60,
        centre=centre,
        positions=mic_positions,
        position_errors=rng.normal(0, settings.position_error, mic_positions.shape),
        mic_gains=10 ** (rng.uniform(-1, 1, len(mic_positions)) * settings.gain_mismatch / 20),
        talker_positions=source_positions[:-1],
        levels=10 ** (rng.uniform(*settings.level, talker_count) / 20),
        noise_position=source_positions[-1],
        snr=rng.uniform(*settings.snr),
        point_share=rng.uniform(*settings.point_share),
        hiss=rng.uniform(*settings.hiss),
        noise_tilt=rng.uniform(0, 1),
        colouring=settings.colouring,
        early=settings.early,
        seed=int(rng.integers(2**31)),
        path_endpoints=source_positions[:-1],
        walking_speeds=np.zeros(talker_count),
        degradations=draw_degradations(rng, settings),
    )


def sample_acoustics(rng: Generator, settings: SceneSettings, array: Geometry | np.ndarray | None = None) -> Acoustics:
    """Sample a scene in a simulated room. `array` is a geometry or positions (mic, 3); None samples a random array."""
    geometry = array if isinstance(array, Geometry) else None
    mic_positions = array.tensor().numpy() if isinstance(array, Geometry) else array
    if mic_positions is None:
        shape = settings.shapes[rng.integers(len(settings.shapes))]
        mic_count = int(rng.integers(*settings.mics, endpoint=True))
        mic_positions = sample_array(rng, shape, mic_count, rng.uniform(*settings.aperture))
    mic_positions = mic_positions - mic_positions.mean(0)
    talker_count = settings.talkers[rng.integers(len(settings.talkers))]
    room_size, centre, source_positions = _sample_positions(rng, settings, mic_positions, talker_count, geometry)
    rt60 = rng.uniform(*settings.rt60)
    scene = sample_static_scene(rng, settings, room_size, rt60, centre, mic_positions, source_positions)
    scene = replace(scene, geometry=geometry)
    return _sample_motion(rng, settings, scene) if settings.walking else scene
