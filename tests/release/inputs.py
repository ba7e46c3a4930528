"""Inputs of the frozen outputs: plane waves of the quick start's synthetic speech.

This module imports nothing from jointnet or from other tests, so no change there can alter the inputs.
"""

import csv
from functools import cache
from pathlib import Path

import numpy as np
import soundfile as sf
from lhotse import CutSet, MultiCut, Recording, SupervisionSegment

SPEECH_DIRECTORY = Path(__file__).parents[2] / "data_prep" / "quickstart"
SAMPLE_RATE = 16000
SPEED_OF_SOUND = 343


def make_circular_array(mic_count, radius):
    angles = np.arange(mic_count) * 2 * np.pi / mic_count
    return (radius * np.stack([np.cos(angles), np.sin(angles), np.zeros(mic_count)], 1)).round(6)


FOUR_MIC_POSITIONS = make_circular_array(4, 0.045)
TWO_MIC_POSITIONS = make_circular_array(2, 0.08)


@cache
def _read_speaker(speaker):
    """The speaker's waveform, and the sample range of every word in it."""
    with (SPEECH_DIRECTORY / "test.csv").open() as file:
        rows = [row for row in csv.DictReader(file) if row["speaker"] == speaker]
    word_ranges = {
        row["text"]: slice(round(float(row["start"]) * SAMPLE_RATE), round(float(row["end"]) * SAMPLE_RATE))
        for row in rows
    }
    return sf.read(SPEECH_DIRECTORY / "audio" / f"{speaker}.opus")[0], word_ranges


def render_turn(turn, positions, sample_count):
    """The image (mic, sample) of one turn: (speaker, azimuth in degrees, start in seconds, text)."""
    speaker, azimuth, start, text = turn
    waveform, word_ranges = _read_speaker(speaker)
    speech = np.concatenate([np.pad(waveform[word_ranges[word]], 400) for word in text.split()])
    speech = np.pad(0.03 * speech / speech.std(), (round(start * SAMPLE_RATE), 0))[:sample_count]
    direction = np.array([np.cos(np.radians(azimuth)), np.sin(np.radians(azimuth)), 0])
    advances = positions @ direction / SPEED_OF_SOUND
    fft_size = sample_count + 256
    phase_shifts = np.exp(2j * np.pi * np.fft.rfftfreq(fft_size, 1 / SAMPLE_RATE) * advances[:, None])
    return np.fft.irfft(np.fft.rfft(speech, fft_size) * phase_shifts, fft_size)[:, :sample_count]


def render_scene(turns, positions, seconds):
    """The mixture (mic, sample) with sensor noise at -30 dB, and the turns' images (turn, mic, sample)."""
    images = np.stack([render_turn(turn, positions, round(seconds * SAMPLE_RATE)) for turn in turns])
    noise = 0.001 * np.random.RandomState(0).standard_normal(images.shape[1:])  # NumPy never changes this generator.
    return (images.sum(0) + noise).astype(np.float32), images.astype(np.float32)


def write_single_cut_manifest(directory, turns, positions, seconds):
    """A prepared directory of one array recording with every label, so that any sampler gives the same batches."""
    directory.mkdir(parents=True)
    name = directory.name
    mixture, images = render_scene(turns, positions, seconds)
    sf.write(directory / f"{name}.wav", mixture.T, SAMPLE_RATE, "FLOAT")
    channels = list(range(len(positions)))
    supervisions = []
    for (speaker, azimuth, _, text), image in zip(turns, images, strict=True):
        sf.write(directory / f"{speaker}.wav", image[0], SAMPLE_RATE, "FLOAT")
        labels = {"azimuth": azimuth, "elevation": 0, "target": f"{speaker}.wav"}
        supervisions.append(
            SupervisionSegment(f"{name}-{speaker}", name, 0, seconds, channels, text, speaker=speaker, custom=labels)
        )
    recording = Recording.from_file(directory / f"{name}.wav")
    custom = {"array": {"positions": positions.tolist()}}
    cut = MultiCut(name, 0, seconds, channels, supervisions, recording=recording, custom=custom)
    CutSet.from_cuts([cut]).to_file(directory / "cuts.jsonl.gz")
    return directory
