"""The definition of a benchmark row, and the inputs that rows share."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from jointnet.io.audio import read_audio
from jointnet.simulate import SceneSettings, render_scenes, sample_acoustics
from jointnet.spatial import Array, Geometry
from jointnet.utils.resources import list_shipped_configs

RING = Geometry.of("libricss").tensor().numpy()


@dataclass(frozen=True)
class Workload:
    run: Callable[[], Any]
    """The timed call."""
    compute_output: Callable[[], Any]
    """Returns the result on the host, for `Row.compare_outputs`."""
    item_count: int = 1
    """The number of times that one call performs the row's task."""


Contender = Callable[[torch.device], Workload]


@dataclass(frozen=True)
class Row:
    jointnet: Contender
    peers: dict[str, Contender]
    compare_outputs: Callable[[str, Any, Any], str]
    """Maps a peer's name, jointnet's output and the peer's output to a summary. Raises if the outputs differ."""
    flop_count: float
    byte_count: float
    """The task's minimum arithmetic and the size of its inputs and outputs, which determine the floor."""
    unranked_peers: dict[str, Contender] = field(default_factory=dict)
    """Timed and shown, but not part of the ratio."""
    reports_memory: bool = False


def copy_to_host(**tensors: Tensor) -> dict[str, np.ndarray]:
    return {name: tensor.detach().cpu().resolve_conj().numpy().copy() for name, tensor in tensors.items()}


def make_norm_comparison(tolerance: float) -> Callable[[str, Any, Any], str]:
    """Make a `Row.compare_outputs` that bounds the relative error of every array in the peer's output."""

    def compare_outputs(peer: str, actual: dict[str, np.ndarray], expected: dict[str, np.ndarray]) -> str:
        norm = np.linalg.norm
        errors = {name: norm(actual[name] - values) / norm(values) for name, values in expected.items()}
        summary = "relative difference of " + ", ".join(f"{name} {error:.0e}" for name, error in errors.items())
        if not all(error < tolerance for error in errors.values()):
            raise AssertionError(f"{peer} differs by more than {tolerance:g}: {summary}")
        return summary

    return compare_outputs


def make_lengths(max_length: int, example_count: int, is_mixed: bool) -> Tensor:
    """Make lengths that are evenly spaced from `max_length` to half of it if `is_mixed`, and otherwise equal."""
    return torch.linspace(max_length, max_length / 2 if is_mixed else max_length, example_count).round().long()


def render_test_scenes(
    lengths: Tensor, talker_count: int = 2, positions: np.ndarray = RING
) -> tuple[Tensor, Tensor, Array, Tensor]:
    """Return mixtures, targets, arrays and azimuths of the quick start's speech in simulated rooms."""
    audio_directory = list_shipped_configs()["quickstart"].parents[2] / "data_prep/quickstart/audio"
    paths = sorted(audio_directory.glob("train*"))[: len(lengths) * talker_count]
    rng = np.random.default_rng(0)
    settings = SceneSettings(talkers=talker_count, rt60=0.4, snr=(10, 20), hiss=30)
    scenes = [sample_acoustics(rng, settings, positions) for _ in lengths]
    waveforms = [np.resize(read_audio(path)[0].numpy(), int(lengths.max())) for path in paths]
    speech = torch.tensor(np.stack(waveforms)).unflatten(0, (-1, talker_count))
    azimuth = torch.tensor(np.stack([scene.azimuth for scene in scenes])).float()
    return *render_scenes(scenes, speech / speech.std(), lengths), azimuth
