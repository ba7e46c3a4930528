"""The recipe's tables: speakers split into training and validation, and their speech cut into short segments."""

from argparse import ArgumentParser
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from jointnet.io.atomic_write import make_directory
from jointnet.io.audio import inspect_audio
from jointnet.io.csv_tables import read_user_rows
from recipes.common import write_csv

MIN_SEGMENT_SECONDS = 2.5
MAX_SEGMENT_SECONDS = 7.0
MAX_TRANSCRIBED_SECONDS = 11.0
VALIDATION_SPEAKER_STRIDE = 5
UNTRANSCRIBED_REPEAT_COUNT = 3
"""The untranscribed speech is a seventh of the audio but has nine tenths of the speakers, so it is oversampled."""


class Utterance(NamedTuple):
    """A table row. The field names are the column names."""

    audio: Path
    speaker: str
    start: float
    end: float
    text: str


def _read_utterances(table: Path) -> Iterator[Utterance]:
    for row in read_user_rows(table, ["audio", "speaker"], ["text"]):
        path = row.resolve_audio_path(table.parent).resolve()
        yield Utterance(path, row.cells["speaker"], 0.0, inspect_audio(path).seconds, row.cells.get("text", ""))


def _cut_segments(utterance: Utterance, rng: np.random.Generator) -> Iterator[Utterance]:
    start = 0.0
    while utterance.end - start >= MIN_SEGMENT_SECONDS:
        end = min(start + rng.uniform(MIN_SEGMENT_SECONDS, MAX_SEGMENT_SECONDS), utterance.end)
        yield utterance._replace(start=round(start, 2), end=round(end, 2), text="")
        start = end


def write_tables(speech_directory: Path, output_directory: Path) -> None:
    """Write pieces.csv (segments without text), sentences.csv (with text), and valid.csv (held-out speakers)."""
    transcribed = list(_read_utterances(speech_directory / "transcribed.csv"))
    untranscribed = list(_read_utterances(speech_directory / "untranscribed.csv"))
    validation_speakers = set(sorted({utterance.speaker for utterance in transcribed})[::VALIDATION_SPEAKER_STRIDE])
    sentences = [utterance for utterance in transcribed if utterance.end <= MAX_TRANSCRIBED_SECONDS]
    rng = np.random.default_rng(0)
    tables = {
        "pieces.csv": [
            segment
            for utterance in transcribed + UNTRANSCRIBED_REPEAT_COUNT * untranscribed
            if utterance.speaker not in validation_speakers
            for segment in _cut_segments(utterance, rng)
        ],
        "sentences.csv": [utterance for utterance in sentences if utterance.speaker not in validation_speakers],
        "valid.csv": [utterance for utterance in sentences if utterance.speaker in validation_speakers],
    }
    for name, rows in tables.items():
        write_csv(make_directory(output_directory) / name, Utterance._fields, rows)


def add_data_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("speech", type=Path, help="the directory with transcribed.csv and untranscribed.csv")
    parser.add_argument("noise", type=Path, help="a directory of noise recordings")


def make_data_options(train_table: Path, noise_directory: Path) -> list[str]:
    """Return the `jointnet train` options for one of the tables of `write_tables`."""
    valid_table = train_table.with_name("valid.csv")
    return [f"--data.train={train_table}", f"--data.valid={valid_table}", f"--data.noise={noise_directory}"]
