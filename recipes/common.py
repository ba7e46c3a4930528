"""What the recipe scripts share: command lines, room simulation, and CSV and Markdown tables.

The scripts run by path, so each appends the repository root to `sys.path` before it imports this module.
"""

import csv
import json
from argparse import ArgumentParser
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from jointnet.data.clips import Clip
from jointnet.io.atomic_write import atomic_write_path
from jointnet.io.audio import SAMPLE_RATE
from jointnet.utils.job_queue import Command

RECIPES_DIRECTORY = Path(__file__).parent
AN4_SCENES_CONFIG = RECIPES_DIRECTORY / "an4" / "data.yaml"
SPEECH_RANGE_DB = 25
ROOMS_HELP = "a directory with truth.json, and ID.wav and ID.array.json per scene"


def make_training_parser(description: str | None, recipe_name: str) -> ArgumentParser:
    """Return a parser with `--out`. Call its `parse_known_args`, and pass the remaining options to every run."""
    parser = ArgumentParser(description=description, epilog="Other --key=value options are passed to every run.")
    parser.add_argument("--out", type=Path, default=Path("runs", recipe_name))
    return parser


def make_train_command(run_directory: Path, *arguments: str | Path) -> Command:
    return ["-m", "jointnet", "train", *map(str, arguments), f"--out={run_directory}"]


def format_list_option(key: str, paths: Iterable[Path]) -> str:
    return f"--{key}={json.dumps([str(path) for path in paths])}"


def make_stage_init_options(runs_directory: Path, *stages: str) -> list[str]:
    """Initialize each stage from the run of the same name."""
    return [f"--stages.{stage}.init={runs_directory / stage}" for stage in stages]


def read_scenes(rooms_directory: Path) -> list[dict[str, Any]]:
    """Return truth.json: per scene its `id` and `talkers`, and per talker its `azimuth` and `dry` audio file."""
    return json.loads((rooms_directory / "truth.json").read_bytes())


def group_by_speaker(clips: Iterable[Clip]) -> dict[str, list[Clip]]:
    """Return single-talker clips by speaker, with the speakers sorted."""
    clips_by_speaker = defaultdict(list)
    for clip in clips:
        clips_by_speaker[clip.talkers[0].speaker].append(clip)
    return dict(sorted(clips_by_speaker.items()))


def simulate_rirs(
    room_size: ArrayLike,
    rt60: float,
    mic_positions: np.ndarray,
    source_positions: Iterable[ArrayLike],
    max_order: int | None = None,
) -> list[list[np.ndarray]]:
    """Return pyroomacoustics' image-source RIRs as [source][mic], of unequal lengths. `rt60=0` is anechoic."""
    import pyroomacoustics as pra  # Deferred: the training recipes do not need it.

    absorption, order = pra.inverse_sabine(rt60, room_size) if rt60 else (1.0, 0)
    order = order if max_order is None else min(order, max_order)
    room = pra.ShoeBox(room_size, fs=SAMPLE_RATE, materials=pra.Material(absorption), max_order=order)
    room.add_microphone_array(mic_positions.T)
    for position in source_positions:
        room.add_source(position)
    room.compute_rir()
    return [list(source_rirs) for source_rirs in zip(*room.rir, strict=True)]


def stack_rirs(rirs: list[list[np.ndarray]], seconds: float | None = None) -> np.ndarray:
    """Return (source, mic, sample), truncated to `seconds`, or by default to the shortest RIR."""
    shortest_length = min(len(rir) for source_rirs in rirs for rir in source_rirs)
    sample_count = shortest_length if seconds is None else round(seconds * SAMPLE_RATE)
    return np.array([[rir[:sample_count] for rir in source_rirs] for source_rirs in rirs])


def compute_offset(azimuth_radians: float, distance: float, height: float = 0.0) -> np.ndarray:
    """Return (x, y, z) in metres, for a horizontal `distance`."""
    return np.array([distance * np.cos(azimuth_radians), distance * np.sin(azimuth_radians), height])


def convert_db_to_gain(decibels: Any) -> Any:
    return 10 ** (decibels / 20)


def add_noise(speech: np.ndarray, noise: np.ndarray, snr_db: float) -> np.ndarray:
    return speech + noise * speech.std() / noise.std() * convert_db_to_gain(-snr_db)


def compute_speech_activity(speech: np.ndarray, frame_length: int) -> np.ndarray:
    """Return whether each whole frame of clean `speech` is within `SPEECH_RANGE_DB` of the loudest one."""
    frames = speech[: len(speech) // frame_length * frame_length].reshape(-1, frame_length)
    rms = np.sqrt(np.square(frames).mean(1))
    return rms > rms.max() * convert_db_to_gain(-SPEECH_RANGE_DB)


def compute_azimuth_error(estimated_degrees: np.ndarray, true_degrees: np.ndarray | float) -> np.ndarray:
    return np.abs((estimated_degrees - true_degrees + 180) % 360 - 180)


def write_csv(path: Path, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Write a speech table. Unlike `write_table`, it leaves text that starts like a spreadsheet formula as it is."""
    with atomic_write_path(path) as temporary_path, temporary_path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([header, *rows])


def format_markdown_table(header: Sequence[str], rows: Iterable[Sequence[object]], label_column_count: int = 1) -> str:
    """The first `label_column_count` columns are left-aligned, and the others right-aligned."""
    lines = [f"| {' | '.join(map(str, cells))} |" for cells in [header, *rows]]
    separator = "|" + "---|" * label_column_count + "--:|" * (len(header) - label_column_count)
    return "\n".join([lines[0], separator, *lines[1:]])
