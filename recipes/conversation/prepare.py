"""Cut speech into phrases at its pauses, and extend a set of noises, as the material for simulated conversations."""

import argparse
import zlib
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import torch
from scipy import ndimage, signal

from jointnet.io.atomic_write import write_table
from jointnet.io.audio import SAMPLE_RATE, read_audio, resample_waveform, write_audio
from jointnet.io.csv_tables import read_user_rows

FRAME_SAMPLES = 160
SPEECH_RANGE_DB = 30
MIN_PAUSE_FRAMES = 12
MARGIN_FRAMES = 4
MIN_PHRASE_FRAMES = 28
MAX_PHRASE_FRAMES = 350
WORD_FRAMES = 30, 70
NOISE_SPEEDS = 0.6, 0.8, 1.0, 1.25, 1.6
SYNTHETIC_NOISE_COUNT = 60
SYNTHETIC_NOISE_SECONDS = 20


def find_phrases(waveform: np.ndarray, rng: np.random.Generator) -> list[tuple[int, int]]:
    """Return frame ranges between pauses. A long phrase is split at an energy minimum, and one word is cut out too."""
    frames = np.diff(waveform)[: (len(waveform) - 1) // FRAME_SAMPLES * FRAME_SAMPLES].reshape(-1, FRAME_SAMPLES)
    level_db = 10 * np.log10(ndimage.uniform_filter1d(frames.var(1), 3) + 1e-12)
    threshold_db = max(np.percentile(level_db, 97) - SPEECH_RANGE_DB, np.percentile(level_db, 3) + 6)
    is_speech = np.pad(level_db > threshold_db, MIN_PAUSE_FRAMES)
    is_speech = ndimage.binary_closing(is_speech, np.ones(MIN_PAUSE_FRAMES))[MIN_PAUSE_FRAMES:-MIN_PAUSE_FRAMES]
    pending = [(run.start, run.stop) for (run,) in ndimage.find_objects(ndimage.label(is_speech)[0])]
    phrases = []
    while pending:
        start, end = pending.pop()
        if end - start > MAX_PHRASE_FRAMES:
            split = start + 60 + int(level_db[start + 60 : end - 60].argmin())
            pending += [(start, split), (split, end)]
        elif end - start >= MIN_PHRASE_FRAMES:
            phrases.append((start, end))
    long_phrases = [phrase for phrase in phrases if phrase[1] - phrase[0] > 2 * WORD_FRAMES[1]]
    if long_phrases:
        start = long_phrases[rng.integers(len(long_phrases))][0]
        phrases.append((start, start + WORD_FRAMES[0] + int(level_db[start:][slice(*WORD_FRAMES)].argmin())))
    loud_db = np.percentile(level_db, 97) - 12  # Breaths and clicks stay below this.
    return [
        (max(0, start - MARGIN_FRAMES), min(len(frames), end + MARGIN_FRAMES))
        for start, end in sorted(phrases)
        if np.percentile(level_db[start:end], 85) > loud_db
    ]


def write_phrases(directory: Path, index: int, source: tuple[Path, str]) -> list[dict]:
    """Write the phrases of one utterance one after another to a WAV file, and return their table rows."""
    path, speaker = source
    waveform = read_audio(path)[0].numpy()
    phrases = find_phrases(waveform, np.random.default_rng(zlib.crc32(path.name.encode())))
    if not phrases:
        return []
    pieces = [waveform[start * FRAME_SAMPLES : end * FRAME_SAMPLES] for start, end in phrases]
    pieces = [piece * signal.windows.tukey(len(piece), 2 * FRAME_SAMPLES / len(piece)) for piece in pieces]
    name = f"speech/{index}.wav"
    write_audio(directory / name, torch.from_numpy(0.9 * np.concatenate(pieces) / np.abs(waveform).max()).float())
    ends = np.cumsum([len(piece) for piece in pieces]) / SAMPLE_RATE
    return [
        {"audio": name, "speaker": speaker, "start": round(start, 2), "end": round(end, 2)}
        for start, end in zip([0.0, *ends[:-1]], ends, strict=True)
    ]


def synthesize_noise(rng: np.random.Generator) -> np.ndarray:
    """Return notes of a random instrument, or knocks and rustles of random resonances."""
    noise = np.zeros((SYNTHETIC_NOISE_SECONDS + 3) * SAMPLE_RATE)
    is_tonal = rng.random() < 0.5
    harmonics = np.arange(1, 20)[:, None]
    timbre = harmonics ** -rng.uniform(0.5, 2) * rng.lognormal(0, 0.7, harmonics.shape)
    mean_seconds, attack_seconds, vibrato = rng.uniform(0.1, 1.2), rng.uniform(0.002, 0.15), rng.uniform(0, 0.012)
    for _ in range(round(SYNTHETIC_NOISE_SECONDS * rng.uniform(1, 6))):
        time = np.arange(int(mean_seconds * rng.uniform(0.3, 2) * SAMPLE_RATE)) / SAMPLE_RATE
        if is_tonal:
            pitch = 65 * 2 ** (rng.integers(48) / 12)
            phase = 2 * np.pi * pitch * (time + vibrato * np.sin(35 * time) / 35)
            event = (timbre * (harmonics * pitch < 7500) * np.sin(harmonics * phase)).sum(0)
            envelope = np.minimum(time / attack_seconds, 1) * (1 - time / time[-1]) ** rng.uniform(0.3, 3)
        else:
            resonance = signal.iirpeak(100 * 70 ** rng.random(), 2 * 60 ** rng.random(), SAMPLE_RATE)
            event = signal.lfilter(*resonance, rng.standard_normal(len(time)) * np.exp(-time * 300 ** rng.random()))
            envelope = 1 - time / time[-1]
        start = rng.integers(SYNTHETIC_NOISE_SECONDS * SAMPLE_RATE)
        noise[start : start + len(time)] += event * envelope / event.std() * rng.lognormal(0, 0.6)
    return noise[: SYNTHETIC_NOISE_SECONDS * SAMPLE_RATE]


def write_noise(directory: Path, index: int, source: Path | None) -> None:
    """Write a recording at every speed, or one synthetic noise."""
    if source is None:
        versions = [torch.from_numpy(synthesize_noise(np.random.default_rng(index))).float()]
    else:
        versions = [resample_waveform(read_audio(source)[0], round(speed * SAMPLE_RATE)) for speed in NOISE_SPEEDS]
    for version_index, noise in enumerate(versions):
        write_audio(directory / f"noise/{index}_{version_index}.wav", 0.9 * noise / noise.abs().max())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--speech", type=Path, nargs="+", required=True, help="tables of mono speech")
    parser.add_argument("--noise", type=Path, nargs="+", required=True, help="noise recordings")
    parser.add_argument("--valid-speakers", nargs="+", required=True, help="the speakers of valid.csv")
    parser.add_argument("--out", type=Path, required=True)
    arguments = parser.parse_args()
    directory = arguments.out
    for name in ("speech", "noise"):
        (directory / name).mkdir(parents=True, exist_ok=True)
    sources = [
        (row.resolve_audio_path(table.parent), f"{table.parent.name}/{row.cells['speaker']}")
        for table in arguments.speech
        for row in read_user_rows(table, ["audio", "speaker"], ["text", "age", "gender"])
    ]
    noises = [*arguments.noise, *[None] * SYNTHETIC_NOISE_COUNT]
    with ProcessPoolExecutor(initializer=torch.set_num_threads, initargs=(1,)) as pool:
        list(pool.map(partial(write_noise, directory), range(len(noises)), noises))
        tables = pool.map(partial(write_phrases, directory), range(len(sources)), sources, chunksize=16)
        rows = [row for table in tables for row in table]
    for name, is_valid in (("train", False), ("valid", True)):
        selected = [row for row in rows if (row["speaker"] in arguments.valid_speakers) == is_valid]
        write_table(directory / f"{name}.csv", selected)


if __name__ == "__main__":
    main()
