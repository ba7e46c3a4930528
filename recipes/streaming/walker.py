"""Measure the DOA tracking error for one talker who walks around the array, with RIRs from pyroomacoustics."""

import argparse
import math
import sys
from pathlib import Path

import numpy as np
import torch
from scipy.signal import fftconvolve

sys.path.append(str(Path(__file__).resolve().parents[2]))

import jointnet
from jointnet.data.clips import load_clips
from jointnet.io.audio import SAMPLE_RATE
from jointnet.spatial import Geometry
from recipes.common import add_noise, compute_azimuth_error, compute_offset, compute_speech_activity, simulate_rirs

SPEED_METRES_PER_SECOND = 1.0
TALKER_DISTANCE = 2.0
RT60 = 0.4
SNR_DB = 15.0
RIR_HOP = 2048
"""The number of samples between two RIRs of the trajectory, which are cross-faded."""
SPEECH_SECONDS = 6
TRAJECTORY_RATE = 10
"""Points per second in a transcript's trajectories."""
MIC_POSITIONS = np.array(Geometry.of("libricss").positions)


def render_moving_talker(rng: np.random.Generator, speech: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the (mic, sample) mixture, with noise from the room's corners, and the azimuth in radians per sample."""
    room_size = rng.uniform([5.6, 5.6, 2.6], [8, 7, 3.2])
    centre = np.r_[room_size[:2] / 2 + rng.uniform(-0.3, 0.3, 2), 1.0]
    height = rng.uniform(0.3, 0.7)
    position_count = len(speech) // RIR_HOP + 2
    swept_angles = np.arange(position_count * RIR_HOP) / SAMPLE_RATE * SPEED_METRES_PER_SECOND / TALKER_DISTANCE
    azimuths = rng.uniform(0, math.tau) + rng.choice([-1, 1]) * swept_angles
    source_positions = [centre + compute_offset(azimuth, TALKER_DISTANCE, height) for azimuth in azimuths[::RIR_HOP]]
    max_x, max_y = room_size[:2] - 0.3
    for x, y in ((0.3, 0.3), (max_x, 0.3), (0.3, max_y), (max_x, max_y)):
        source_positions.append(np.array([x, y, rng.uniform(0.3, 2.2)]))
    rirs = simulate_rirs(room_size, RT60, centre + MIC_POSITIONS, source_positions, max_order=30)

    padded_speech = np.pad(speech, (RIR_HOP, 3 * RIR_HOP))
    window = np.hanning(2 * RIR_HOP + 1)[:-1]
    speech_image = np.zeros((len(MIC_POSITIONS), len(padded_speech) + 2 * SAMPLE_RATE))
    for index, position_rirs in enumerate(rirs[:position_count]):
        offset = index * RIR_HOP
        for mic, rir in enumerate(position_rirs):
            block = fftconvolve(padded_speech[offset : offset + 2 * RIR_HOP] * window, rir)
            speech_image[mic, offset : offset + len(block)] += block

    brown_noise = np.cumsum(rng.normal(size=(4, len(padded_speech))), 1)
    noise_sources = (brown_noise[:, 8:] - brown_noise[:, :-8]) / 3 + rng.normal(size=(4, len(padded_speech) - 8))
    speech_range = slice(RIR_HOP, RIR_HOP + len(speech))
    noise_image = np.zeros((len(MIC_POSITIONS), len(speech)))
    for noise, corner_rirs in zip(noise_sources, rirs[position_count:], strict=True):
        noise_image += [fftconvolve(noise, rir)[speech_range] for rir in corner_rirs]
    return add_noise(speech_image[:, speech_range], noise_image, SNR_DB), azimuths[: len(speech)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("speech", type=Path, help="a table or prepared directory of single talkers")
    parser.add_argument("--model", default="an4_streaming")
    parser.add_argument("--count", type=int, default=12)
    arguments = parser.parse_args()
    model = jointnet.load(arguments.model)
    rng = np.random.default_rng(0)
    clips = [clip for clip in load_clips([arguments.speech]) if clip.seconds >= SPEECH_SECONDS]
    errors: list[float] = []
    is_tracked: list[bool] = []
    speaker_counts = []
    for index in rng.choice(len(clips), arguments.count, replace=False):
        speech = clips[index].read()[0, : SPEECH_SECONDS * SAMPLE_RATE].numpy()
        mixture, true_azimuths = render_moving_talker(rng, speech)
        trajectories = model.transcribe(torch.tensor(mixture), MIC_POSITIONS, recognizer=False).courses
        times, azimuths = np.array(max(trajectories.values(), key=len)).T
        errors.extend(compute_azimuth_error(azimuths, np.degrees(true_azimuths[(times * SAMPLE_RATE).astype(int)])))
        active_frames = np.flatnonzero(compute_speech_activity(speech, SAMPLE_RATE // TRAJECTORY_RATE))
        is_tracked.extend(np.isin(active_frames, (times * TRAJECTORY_RATE).astype(int)))
        speaker_counts.append(len(trajectories))
    coverage = np.mean(is_tracked)
    print(f"Mean error {np.mean(errors):.1f}°, median {np.median(errors):.1f}°, on {coverage:.0%} of the speech")
    print(f"{speaker_counts.count(1)} of {len(speaker_counts)} walks have one speaker.")


if __name__ == "__main__":
    main()
