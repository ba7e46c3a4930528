"""Helpers for tests that train."""

import csv
import json

import torch
import yaml

import jointnet
from tests.helpers import SPEECH_DIRECTORY, run_jointnet


def train_run(config, run_directory, *options):
    assert run_jointnet("train", config, *options, "--out", run_directory) == 0
    return run_directory


def load_weights(run_directory, prefix=""):
    weights = jointnet.load(run_directory).state_dict()
    return {name: weight for name, weight in weights.items() if name.startswith(prefix)}


def has_equal_weights(actual, expected):
    return bool(actual) and all(torch.equal(actual[name], expected[name]) for name in actual)


def read_metrics(run_directory):
    with (run_directory / "metrics.csv").open() as file:
        return [row | {"seconds": ""} for row in csv.DictReader(file)]


def read_column(run_directory, column):
    return [(int(row["step"]), float(row[column])) for row in read_metrics(run_directory) if row[column]]


def read_results(run_directory):
    return json.loads((run_directory / "results.json").read_text())


def read_stored_config(run_directory):
    return yaml.safe_load((run_directory / "config.yaml").read_text())


def read_checkpoint_step(run_directory):
    return torch.load(run_directory / "last.ckpt", weights_only=True)["global_step"]


def write_speech_table(path, transform_text=str):
    """Write the shipped validation table with absolute audio paths."""
    header, *rows = csv.reader((SPEECH_DIRECTORY / "valid.csv").read_text().splitlines())
    rows = [[SPEECH_DIRECTORY / audio, speaker, transform_text(text), *times] for audio, speaker, text, *times in rows]
    with path.open("w", newline="") as file:
        csv.writer(file).writerows([header, *rows])
    return path
