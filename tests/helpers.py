"""Shared test signals and utilities. Scenes are simulated independently of `jointnet.simulate`."""

import csv
import socket
from functools import cache
from pathlib import Path

import numpy as np
import soundfile as sf
import torch

from jointnet.cli import main
from jointnet.spatial import Array, Directions, Mixture
from jointnet.spatial.presets import PRESETS

ROOT = Path(__file__).parents[1]
SPEECH_DIRECTORY = ROOT / "data_prep" / "quickstart"
RING = np.array(PRESETS["libricss"]["positions"])
SQUARE = np.array(PRESETS["respeaker_usb_4_mic_array"]["positions"])
LINE = np.array(PRESETS["kinect"]["positions"], dtype=float)


def run_jointnet(*argv):
    try:
        return main([str(argument) for argument in argv])
    finally:
        torch.set_flush_denormal(False)  # The command enables it for the whole process.


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


@cache
def _load_voice(voice):
    name = f"valid{voice:02d}"
    with (SPEECH_DIRECTORY / "valid.csv").open() as file:
        rows = [row for row in csv.DictReader(file) if row["speaker"] == name]
    return sf.read(SPEECH_DIRECTORY / "audio" / f"{name}.opus")[0], rows


def load_speech(voice, seconds=1.0):
    """Return synthetic speech at unit power. Each voice starts at a different word."""
    waveform = np.roll(_load_voice(voice)[0], -voice * 23000)
    waveform = np.resize(waveform, round(seconds * 16000))
    return waveform / waveform.std()


def load_words(voice, words):
    """Return the space-separated `words` in `voice`, at unit power."""
    waveform, rows = _load_voice(voice)
    spans = {row["text"]: slice(round(float(row["start"]) * 16000), round(float(row["end"]) * 16000)) for row in rows}
    waveform = np.concatenate([np.pad(waveform[spans[word]], 600) for word in words.split()])
    return waveform / waveform.std()


def simulate_plane_wave(waveform, degrees, positions):
    """Return (mic, sample): `waveform` arriving from the azimuth `degrees`, delayed in the frequency domain."""
    direction = np.array([np.cos(np.radians(degrees)), np.sin(np.radians(degrees)), 0])
    advance_seconds = (positions - positions.mean(0)) @ direction / 343
    fft_size = len(waveform) + 256
    shift = np.exp(2j * np.pi * np.fft.rfftfreq(fft_size, 1 / 16000) * advance_seconds[:, None])
    return np.fft.irfft(np.fft.rfft(waveform, fft_size) * shift, fft_size)[:, : len(waveform)]


def simulate_anechoic(degrees, positions=RING, seconds=1.0, noise=0.02, sources=None):
    """Return the mixture (mic, sample) and each talker's image (talker, mic, sample)."""
    sources = [load_speech(voice, seconds) for voice in range(len(degrees))] if sources is None else sources
    images = np.stack(
        [simulate_plane_wave(waveform, angle, positions) for waveform, angle in zip(sources, degrees, strict=True)]
    )
    mixture = images.sum(0) + noise * np.random.default_rng(0).standard_normal(images.shape[1:])
    return torch.tensor(0.03 * mixture, dtype=torch.float32), torch.tensor(0.03 * images, dtype=torch.float32)


def build_array(*positions):
    return Array.stack([torch.tensor(mic_positions) for mic_positions in positions])


def build_mixture(waveform, positions=RING):
    return Mixture(waveform[None], build_array(positions))


def build_directions(*degrees):
    return Directions.at(torch.tensor([degrees], dtype=torch.float32).deg2rad())


def compute_azimuth_error(first, second):
    return np.abs((np.asarray(first) - np.asarray(second) + 180) % 360 - 180)


def write_wav(path, waveform, rate=16000, subtype="FLOAT"):
    sf.write(path, np.asarray(waveform).T, rate, subtype)
    return path


def perturb_parameters(module):
    """Add noise to every parameter, so that zero-initialized layers affect the output."""
    with torch.no_grad():
        for parameter in module.parameters():
            parameter.add_(0.03 * torch.randn_like(parameter))
    return module.eval()
