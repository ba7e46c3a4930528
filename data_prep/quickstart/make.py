"""Synthesize the quick start's speech with espeak-ng: single words in many synthetic voices.

Run as `python data_prep/quickstart/make.py`, with Debian's espeak-ng installed. Writes one Opus
file per voice and a table per split. No espeak-ng variant is used in more than one split.
"""

import csv
import io
import subprocess
from pathlib import Path

import numpy as np
import soundfile as sf
from scipy.signal import resample_poly

SAMPLE_RATE = 16000
OUTPUT_DIRECTORY = Path(__file__).parent
WORDS = """zero one two three four five six seven eight nine left right forward backward start stop
open close window kitchen music light yellow purple morning evening please cancel robot water""".split()
ACCENTS = ["en-us", "en-gb", "en-gb-x-rp", "en-us-nyc", "en-029", "en-gb-x-gbclan"]
VARIANTS = {
    "train": """m1 m2 m3 m4 m5 m8 f1 f2 f5 klatt klatt2 klatt4 Andy Annie Denis Gene Lee Mario Michael
    adam anika belinda boris david edward grandma iven max paul quincy rob steph""".split(),
    "valid": ["m6", "f4", "benjamin", "aunty"],
    "test": ["m7", "f3", "klatt3", "linda", "john", "Andrea", "robert", "travis"],
}
VOICES_PER_VARIANT = 2


def synthesize_word(word: str, voice: str, pitch: int, words_per_minute: int) -> np.ndarray:
    """Return one word at 16 kHz, with leading and trailing silence trimmed."""
    command = ["espeak-ng", "--stdout", "-v", voice, "-p", str(pitch), "-s", str(words_per_minute), word]
    waveform, espeak_rate = sf.read(io.BytesIO(subprocess.run(command, capture_output=True, check=True).stdout))
    waveform = resample_poly(waveform, SAMPLE_RATE, espeak_rate)
    peak = np.abs(waveform).max()
    active_indices = np.flatnonzero(np.abs(waveform) > 0.01 * peak)
    return 0.7 * waveform[active_indices[0] : active_indices[-1] + 1] / peak


def write_voice(name: str, variant: str, rng: np.random.Generator) -> list[list[str]]:
    """Write one voice's audio file, and return its table rows."""
    voice = f"{rng.choice(ACCENTS)}+{variant}"
    pitch = rng.integers(30, 70)
    waveforms = [synthesize_word(word, voice, pitch + rng.integers(-8, 9), rng.integers(160, 210)) for word in WORDS]
    waveforms = [np.pad(waveform, (80, 80 + -len(waveform) % 16)) for waveform in waveforms]
    path = OUTPUT_DIRECTORY / "audio" / f"{name}.opus"
    sf.write(path, np.concatenate(waveforms), SAMPLE_RATE, "OPUS", format="OGG", compression_level=0.96)
    boundaries = np.cumsum([0, *map(len, waveforms)]) / SAMPLE_RATE
    spans = zip(WORDS, boundaries[:-1], boundaries[1:], strict=True)
    return [[f"audio/{name}.opus", name, word, f"{start:.3f}", f"{end:.3f}"] for word, start, end in spans]


def main() -> None:
    rng = np.random.default_rng(0)
    (OUTPUT_DIRECTORY / "audio").mkdir(exist_ok=True)
    for split, variants in VARIANTS.items():
        with (OUTPUT_DIRECTORY / f"{split}.csv").open("w", newline="") as file:
            writer = csv.writer(file, lineterminator="\n")
            writer.writerow(["audio", "speaker", "text", "start", "end"])
            for index, variant in enumerate(variants * VOICES_PER_VARIANT):
                writer.writerows(write_voice(f"{split}{index:02d}", variant, rng))


if __name__ == "__main__":
    main()
