"""Measure how much a spatial prior reduces the DOA error of an array by a wall or in a corner."""

import argparse
import sys
from collections import defaultdict
from itertools import product
from pathlib import Path

import numpy as np
import torch
from scipy.signal import oaconvolve

sys.path.append(str(Path(__file__).resolve().parents[2]))

import jointnet
from jointnet.io.atomic_write import write_text
from jointnet.io.audio import SAMPLE_RATE, inspect_audio, read_audio
from jointnet.io.directories import list_files
from jointnet.localize import SrpPhat
from jointnet.spatial import Geometry, Mixture
from jointnet.utils.progress import track_progress
from recipes.common import compute_azimuth_error, convert_db_to_gain, format_markdown_table, simulate_rirs, stack_rirs

GEOMETRY = Geometry.of("libricss")
SECTORS = {"wall": "270:90", "corner": "0:90"}
ARRAY_WALL_DISTANCE = 0.2
MIN_SOURCE_WALL_DISTANCE = 0.5
NOISE_SNR_DB = 0.0
SENSOR_SNR_DB = 40.0
SPEECH_SECONDS = 3
WINDOW_SAMPLES = 4096
WINDOW_COUNT = 6
TOLERANCE_DEGREES = 5.0
RESAMPLE_COUNT = 2000

METHOD_TEMPLATE = f"""\
# Spatial priors: a device by a wall and in a corner

```sh
python recipes/baselines/priors.py LibriSpeech/test-other
```

{{room_count}} rooms per placement, simulated by pyroomacoustics: 4 to 7 m by 4 to 6 m, with an RT60 of 0.3 to 0.6 s.
The `libricss` array is {ARRAY_WALL_DISTANCE} m from one wall or from two. One talker speaks up to {SPEECH_SECONDS} s
of a test-other utterance, 1 to 3 m away and at least {MIN_SOURCE_WALL_DISTANCE} m from every wall. The interfering
source plays pink noise at {NOISE_SNR_DB:g} dB SNR from a position drawn in the same way, so it is inside the prior too.
Sensor noise is {SENSOR_SNR_DB:g} dB below the speech.

The prior is what a user would give: `--sectors {SECTORS["wall"]}` by the wall, and `{SECTORS["corner"]}` in the
corner. SRP-PHAT searches 0.5 to 8 kHz in steps of 2°. `any_array` is the shipped model's localizer alone, without its
dereverberation and its second pass. The estimate is the DOA of the most active slot, for the whole utterance or for
each of the talker's {WINDOW_COUNT} loudest windows of 256 ms. The change is that of the mean error, with a 95%
bootstrap interval over the rooms.

Swietojanski and Miksik report that a user's prior about halves SRP-PHAT's mean error in windows of 256 ms.

"""
HEADER = ["Localizer", "Input", "Device", "Noise", "Mean error", "with prior", "Change", "Within ±5°", "with prior"]


def sample_room(rng: np.random.Generator, placement: str) -> tuple[np.ndarray, float]:
    """Return the (source, mic, sample) RIRs of the talker and the noise, and the talker's azimuth in degrees."""
    room_size = rng.uniform([4, 4, 2.5], [7, 6, 3])
    rt60 = rng.uniform(0.3, 0.6)
    centre_y = ARRAY_WALL_DISTANCE if placement == "corner" else room_size[1] * rng.uniform(0.35, 0.65)
    centre = np.array([ARRAY_WALL_DISTANCE, centre_y, rng.uniform(0.75, 1)])
    margin = MIN_SOURCE_WALL_DISTANCE
    candidates = rng.uniform([margin, margin, 1.1], [*room_size[:2] - margin, 1.7], (256, 3))
    distances = np.linalg.norm((candidates - centre)[:, :2], axis=1)
    source_positions = candidates[(distances > 1) & (distances < 3)][:2]
    rirs = simulate_rirs(room_size, rt60, centre + GEOMETRY.tensor().numpy(), source_positions)
    x, y, _ = source_positions[0] - centre
    return stack_rirs(rirs), np.degrees(np.arctan2(y, x))


def render_mixtures(rng: np.random.Generator, speech: np.ndarray, rirs: np.ndarray) -> dict[str, np.ndarray]:
    """Return (mic, sample) mixtures by the table's Noise column: without and with the interfering source."""
    sample_count = len(speech)
    frequencies = np.fft.rfftfreq(sample_count, 1 / SAMPLE_RATE).clip(min=100)
    pink_noise = np.fft.irfft(np.fft.rfft(rng.standard_normal(sample_count)) / np.sqrt(frequencies), sample_count)
    speech_image = oaconvolve(rirs[0], speech[None])[:, :sample_count]
    noise_image = oaconvolve(rirs[1], pink_noise[None])[:, :sample_count]
    sensor_noise = rng.standard_normal(speech_image.shape) * convert_db_to_gain(-SENSOR_SNR_DB)
    mixture = speech_image / speech_image.std() + sensor_noise
    return {"no": mixture, "yes": mixture + noise_image / noise_image.std() * convert_db_to_gain(-NOISE_SNR_DB)}


def make_excerpt_batches(mixture: np.ndarray, speech: np.ndarray) -> dict[str, torch.Tensor]:
    """Return (excerpt, mic, sample) batches by excerpt length."""
    waveform = torch.tensor(mixture).float()
    energy = torch.tensor(speech).unfold(0, WINDOW_SAMPLES, WINDOW_SAMPLES).square().sum(-1)
    windows = waveform.unfold(1, WINDOW_SAMPLES, WINDOW_SAMPLES).transpose(0, 1)
    return {"256 ms": windows[energy.topk(WINDOW_COUNT).indices], f"{SPEECH_SECONDS} s": waveform[None]}


def estimate_azimuths(localizer: torch.nn.Module, batch: torch.Tensor, geometry: Geometry) -> np.ndarray:
    """Return the azimuth in degrees of each excerpt's most active slot."""
    slots, _ = localizer(Mixture(batch, Geometry.stack([geometry] * len(batch))))
    return slots.select(slots.max_activity_logit.argmax(-1, True)).azimuth.ravel().rad2deg().numpy()


@torch.no_grad()
def measure_errors(files: list[Path]) -> dict[tuple[str, ...], np.ndarray]:
    """Return errors in degrees as (room, without or with the prior, excerpt), by the table's first four columns."""
    shipped_localizer = jointnet.load("any_array").localizer
    assert shipped_localizer is not None
    localizers = {"SRP-PHAT": SrpPhat(1, 180, 500, 8000), "`any_array`": shipped_localizer}
    errors = defaultdict(list)
    rooms = list(product(enumerate(SECTORS), enumerate(files)))
    for (placement_index, placement), (file_index, path) in track_progress(rooms, "Rooms"):
        rng = np.random.default_rng([placement_index, file_index])
        speech = read_audio(path, 0, SPEECH_SECONDS)[0].numpy()
        rirs, true_azimuth = sample_room(rng, placement)
        geometries = GEOMETRY, GEOMETRY.within(SECTORS[placement])
        for has_noise, mixture in render_mixtures(rng, speech, rirs).items():
            batches = make_excerpt_batches(mixture, speech)
            for (length, batch), (name, localizer) in product(batches.items(), localizers.items()):
                azimuths = np.array([estimate_azimuths(localizer, batch, geometry) for geometry in geometries])
                errors[name, length, placement, has_noise].append(compute_azimuth_error(azimuths, true_azimuth))
    return {key: np.array(errors[key]) for key in sorted(errors)}


def format_error_cells(errors: np.ndarray) -> list[str]:
    room_errors = errors.mean(2)
    indices = np.random.default_rng(0).integers(len(room_errors), size=(RESAMPLE_COUNT, len(room_errors)))
    resampled_errors = room_errors[indices].mean(1)
    low, high = np.quantile(resampled_errors[:, 1] / resampled_errors[:, 0] - 1, [0.025, 0.975])
    error_without_prior, error_with_prior = room_errors.mean(0)
    change = f"{error_with_prior / error_without_prior - 1:+z.0%} ({low:+z.0%} to {high:+z.0%})"
    accuracies = (f"{fraction:.0%}" for fraction in (errors <= TOLERANCE_DEGREES).mean((0, 2)))
    return [f"{error_without_prior:.1f}°", f"{error_with_prior:.1f}°", change, *accuracies]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("speech", type=Path, help="a directory of test-other's FLAC files")
    parser.add_argument("--count", type=int, default=50, help="rooms per placement, each with a different utterance")
    parser.add_argument("--out", type=Path, default=Path(__file__).with_name("PRIORS.md"))
    arguments = parser.parse_args()
    files = [
        path for path in list_files(arguments.speech) if path.suffix == ".flac" and inspect_audio(path).seconds >= 2
    ]
    if not files:
        parser.error(f"{arguments.speech} holds no FLAC files of 2 s or more")
    files = files[:: max(1, len(files) // arguments.count)][: arguments.count]
    rows = [[*key, *format_error_cells(errors)] for key, errors in measure_errors(files).items()]
    write_text(
        arguments.out, METHOD_TEMPLATE.format(room_count=len(files)) + format_markdown_table(HEADER, rows, 4) + "\n"
    )


if __name__ == "__main__":
    main()
