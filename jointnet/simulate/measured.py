"""Measured rooms: a SOFA file, or a directory of RIRs with a table of their directions."""

from collections import defaultdict
from dataclasses import dataclass, replace
from functools import cache, cached_property
from pathlib import Path

import numpy as np
import torch
from numpy.random import Generator

from jointnet.io.audio import inspect_audio, read_blocks
from jointnet.io.csv_tables import read_user_rows
from jointnet.simulate.acoustics import Acoustics, MeasuredRir, sample_static_scene
from jointnet.simulate.settings import SceneSettings
from jointnet.spatial import Geometry
from jointnet.spatial.measured_rir import PRE_ONSET_TAPS, MeasuredRirSet, resample_rirs
from jointnet.spatial.sofa import SOFA_SUFFIX, read_sofa
from jointnet.utils.errors import UserError

TABLE_FILENAME = "responses.csv"
ARRAY_FILENAME = "array.json"
MAX_RIR_SECONDS = 10
MAX_SAMPLING_ATTEMPTS = 256
LEAD_IN_SAMPLES = 4 * PRE_ONSET_TAPS
"""The samples kept before the direct path. Earlier samples are the latency of the measurement system."""
ELEVATION_TOLERANCE = np.radians(1)


@dataclass(frozen=True, eq=False)
class MeasuredRoom:
    geometry: Geometry
    measurements: MeasuredRirSet

    @cached_property
    def _resolved_azimuths(self) -> np.ndarray:
        """(source,): the azimuths after resolving a linear array's front-back ambiguity."""
        return self.geometry.array().resolve_front_back(torch.from_numpy(self.measurements.azimuth)[None])[0].numpy()

    @cached_property
    def _prior_weights(self) -> np.ndarray:
        """(source,): the weights of the array's sector prior."""
        degrees = np.degrees(self.measurements.azimuth).round().astype(int)
        weights = self.geometry.weights
        return np.ones(len(degrees)) if weights is None else weights[degrees % len(weights)]

    def _sample_sources(self, rng: Generator, settings: SceneSettings, talker_count: int) -> list[int]:
        """Sample the source indices of the talkers, then of the noise, which is distinct if an unused source remains.

        Talkers are limited to the elevations that `height` and `distance` span, or to the nearest measured ones.
        """
        elevation = self.measurements.elevation
        min_elevation, max_elevation = np.arctan2(settings.height, settings.distance[0])
        offsets = np.abs(elevation - elevation.clip(min(min_elevation, 0), max(max_elevation, 0)))
        initial_weights = self._prior_weights * (offsets <= offsets.min() + ELEVATION_TOLERANCE)
        indices = np.arange(len(elevation))
        for _ in range(MAX_SAMPLING_ATTEMPTS):
            weights = initial_weights
            sources: list[int] = []
            while len(sources) < talker_count and weights.any():
                source = int(rng.choice(len(weights), p=weights / weights.sum()))
                sources.append(source)
                differences = self._resolved_azimuths - self._resolved_azimuths[source]
                separations = np.abs((differences + np.pi) % (2 * np.pi) - np.pi)
                weights = weights * (separations >= np.radians(settings.min_gap) - 1e-6) * (indices != source)
            if len(sources) == talker_count:
                return [*sources, int(rng.choice(np.setdiff1d(indices, sources).tolist() or sources))]
        raise UserError(
            f"{self.measurements.name}: has no {talker_count} directions that are min_gap={settings.min_gap:g}° apart. "
            "Reduce data.scenes.talkers or data.scenes.min_gap."
        )

    def sample_scene(self, rng: Generator, settings: SceneSettings) -> Acoustics:
        """Sample a scene. Only directions are known, so the sources are positioned 1 m from an array at the origin."""
        sources = self._sample_sources(rng, settings, settings.talkers[rng.integers(len(settings.talkers))])
        mic_positions = self.geometry.tensor().numpy()
        scene = sample_static_scene(
            rng,
            settings,
            room_size=np.zeros(3),
            rt60=np.nan,
            centre=np.zeros(3),
            mic_positions=mic_positions - mic_positions.mean(0),
            source_positions=self.measurements.unit_vectors[sources],
        )
        return replace(scene, geometry=self.geometry, measured=list(map(self._trim_latency, sources)))

    def _trim_latency(self, source: int) -> MeasuredRir:
        onsets = self.measurements.onsets[source]
        start = max(0, int(onsets.min()) - LEAD_IN_SAMPLES)
        return MeasuredRir(self.measurements.rirs[source][:, start:], float(onsets[0]) - start)


def _read_rir(path: Path, geometry: Geometry) -> np.ndarray:
    info = inspect_audio(path)
    if not 0 < info.seconds <= MAX_RIR_SECONDS:
        raise UserError(f"{path}: lasts {info.seconds:.3g} s. Expected an RIR of at most {MAX_RIR_SECONDS} s.")
    samples = next(read_blocks(path, info.samples))[geometry.resolve_channels(info.channels, str(path))]
    return resample_rirs(samples, info.rate)


def _read_rir_directory(directory: Path, geometry: Geometry) -> list[MeasuredRirSet]:
    rows_by_room = defaultdict(list)
    for row in read_user_rows(directory / TABLE_FILENAME, ["audio", "azimuth"], ["elevation", "room"], strict=True):
        rows_by_room[row.cells.get("room", "")].append(row)
    return [
        MeasuredRirSet(
            f"{directory}, room {room}" if room else str(directory),
            geometry.tensor().numpy(),
            [_read_rir(row.resolve_audio_path(directory), geometry) for row in rows],
            *np.radians(
                [[row.parse_number(angle, "degrees") or 0 for row in rows] for angle in ("azimuth", "elevation")]
            ),
        ).correct_orientation()
        for room, rows in rows_by_room.items()
    ]


@cache
def read_rooms(path: Path, array: str | None = None) -> list[MeasuredRoom]:
    """Read a SOFA file or a directory of RIRs. `array` overrides the SOFA file's geometry or the array.json."""
    if path.suffix == SOFA_SUFFIX:
        geometry = Geometry.of(array or path)
        measurements = read_sofa(path)
        if len(geometry.positions) != len(measurements.positions):
            raise UserError(
                f"{path}: has {len(measurements.positions)} receivers, but data.scenes.array has "
                f"{len(geometry.positions)} microphones. Specify the array that was measured, or unset it."
            )
        return [MeasuredRoom(geometry, measurements)]
    if not (path / TABLE_FILENAME).is_file():
        raise UserError(f"data.scenes.responses: {path} is neither a SOFA file nor a directory with {TABLE_FILENAME}.")
    geometry = Geometry.of(array or path / ARRAY_FILENAME)
    return [MeasuredRoom(geometry, measurements) for measurements in _read_rir_directory(path, geometry)]
