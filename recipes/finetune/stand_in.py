"""Simulate a user's recordings: one mismatched device in one hall, with text as the only label.

The RIRs come from pyroomacoustics, not from jointnet's simulator. Unlike `any_array`'s training scenes, the
microphones are narrowband, differ in frequency response and are displaced from their nominal positions, and a fan hums.
"""

import argparse
import sys
from pathlib import Path

import numpy as np
import soundfile as sf
from scipy.signal import butter, fftconvolve, sosfilt

sys.path.append(str(Path(__file__).resolve().parents[2]))

from jointnet.data.clips import Clip, load_clips
from jointnet.io.atomic_write import make_directory, write_json
from jointnet.io.audio import SAMPLE_RATE
from recipes.common import add_noise, compute_offset, group_by_speaker, simulate_rirs, stack_rirs, write_csv

NOMINAL_MIC_POSITIONS = np.array([[-0.04, 0, 0], [0.04, 0, 0], [0, 0.05, 0]])
MIC_POSITION_ERRORS = np.array([[0.003, -0.002, 0], [-0.002, 0.002, 0], [0.002, -0.003, 0]])
MIC_PASSBANDS_HZ = [(250, 3600), (300, 3400), (200, 3900)]
ROOM_SIZE = [9.0, 7.0, 4.0]
RT60 = 0.8
ARRAY_CENTRE = np.array([4.0, 3.2, 0.8])
FAN_POSITION = np.array([3.2, 2.4, 0.4])
SEAT_COUNT = 8
SEAT_DISTANCE = 1.6
SNR_DB = 12.0
MIN_UTTERANCE_SECONDS = 2.5
MAX_UTTERANCE_SECONDS = 8.0
DEFAULT_RECORDING_COUNTS = {"train": 200, "valid": 8, "test": 40}


def compute_hall_rirs() -> np.ndarray:
    """Return (source, mic, sample): one source per seat, and then the fan."""
    azimuths = np.linspace(0, 2 * np.pi, SEAT_COUNT, endpoint=False) + 0.2
    seat_positions = [ARRAY_CENTRE + compute_offset(azimuth, SEAT_DISTANCE, 0.4) for azimuth in azimuths]
    mic_positions = ARRAY_CENTRE + NOMINAL_MIC_POSITIONS + MIC_POSITION_ERRORS
    return stack_rirs(simulate_rirs(ROOM_SIZE, RT60, mic_positions, [*seat_positions, FAN_POSITION]), RT60)


def render_recording(rng: np.random.Generator, rirs: np.ndarray, clips: list[Clip]) -> np.ndarray:
    """Return the (mic, sample) mixture of `clips` at random seats."""
    waveforms = [clip.read()[0].numpy() for clip in clips]
    sample_count = max(map(len, waveforms)) + SAMPLE_RATE // 4

    def render_image(waveform: np.ndarray, source_index: int) -> np.ndarray:
        offset = int(rng.integers(sample_count - len(waveform) + 1))
        delayed = np.pad(waveform / waveform.std(), (offset, sample_count))[:sample_count]
        return fftconvolve(delayed[None], rirs[source_index], axes=1)[:, :sample_count]

    seat_indices = rng.choice(SEAT_COUNT, len(waveforms), replace=False)
    speech = np.sum(list(map(render_image, waveforms, seat_indices)), axis=0)
    times = np.arange(sample_count) / SAMPLE_RATE
    hum = sum(np.sin(2 * np.pi * 120 * harmonic * times) for harmonic in range(1, 9))
    airflow = sosfilt(butter(1, 800, fs=SAMPLE_RATE, output="sos"), rng.standard_normal(sample_count))
    mixture = add_noise(speech, render_image(airflow + 0.1 * hum, SEAT_COUNT), SNR_DB)
    filters = [butter(3, passband, "bandpass", fs=SAMPLE_RATE, output="sos") for passband in MIC_PASSBANDS_HZ]
    sensor_noise = rng.standard_normal(mixture.shape) * mixture.std() / 100
    recording = np.stack(list(map(sosfilt, filters, mixture))) + sensor_noise
    return 0.5 * recording / np.abs(recording).max()


def write_split(table: Path, speech: str, recording_count: int, rirs: np.ndarray) -> None:
    rng = np.random.default_rng(list(table.stem.encode()))
    clips_by_speaker = group_by_speaker(
        clip
        for clip in load_clips([speech])
        if MIN_UTTERANCE_SECONDS <= clip.seconds <= MAX_UTTERANCE_SECONDS and clip.talkers[0].text
    )
    rows = []
    for index in range(recording_count):
        speakers = rng.choice(list(clips_by_speaker), 2, replace=False)
        clips = [clips_by_speaker[speaker][rng.integers(len(clips_by_speaker[speaker]))] for speaker in speakers]
        audio_name = f"{table.stem}{index:04d}.flac"
        sf.write(table.parent / audio_name, render_recording(rng, rirs, clips).T, SAMPLE_RATE)
        rows += [[audio_name, clip.talkers[0].speaker, clip.talkers[0].text] for clip in clips]
    write_csv(table, ["audio", "speaker", "text"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for split, recording_count in DEFAULT_RECORDING_COUNTS.items():
        parser.add_argument(split, help=f"mono speech with text for {split}.csv, as a table or a prepared directory")
        parser.add_argument(f"--{split}-count", type=int, default=recording_count)
    parser.add_argument("--out", type=Path, required=True)
    arguments = vars(parser.parse_args())
    output_directory = make_directory(arguments["out"])
    write_json(output_directory / "array.json", {"positions": NOMINAL_MIC_POSITIONS.tolist()})
    rirs = compute_hall_rirs()
    for split in DEFAULT_RECORDING_COUNTS:
        write_split(output_directory / f"{split}.csv", arguments[split], arguments[f"{split}_count"], rirs)


if __name__ == "__main__":
    main()
