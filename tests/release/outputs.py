"""Computes the frozen outputs, through the documented interface only, so that every version can run it."""

import csv
import json
from contextlib import suppress
from unittest.mock import patch

import numpy as np
import torch
from pytorch_lightning import Trainer

import jointnet
from jointnet.cli import main
from tests.release.inputs import FOUR_MIC_POSITIONS, TWO_MIC_POSITIONS, render_scene, write_single_cut_manifest

MODELS = ["any_array", "an4", "an4_streaming"]
SHORT_TURNS = [("test00", 40, 0.2, "one two three four"), ("test05", 200, 0.8, "seven six five")]
LONG_TURNS = [
    ("test00", 40, 0.5, "one two three four five six"),
    ("test05", 200, 2.0, "nine eight seven six"),
    ("test10", 290, 7.0, "five five two one four six eight"),
    ("test00", 40, 10.5, "three one four one five nine two six"),
    ("test05", 200, 16.0, "two seven one eight two eight"),
    ("test10", 290, 17.5, "six four two"),
]
SCENES = {"short": (SHORT_TURNS, 3.0), "long": (LONG_TURNS, 21.0)}
LIVE_SCENE = ([*SHORT_TURNS, ("test00", 40, 4.0, "five nine")], 5.5)
FINGERPRINT_BLOCK_COUNT = 24

STEP_COUNT = 4
TRAIN_TURNS = [("test00", 40, 0.0, "one two"), ("test05", 160, 0.2, "six")]
VALID_TURNS = [("test10", 70, 0.0, "two"), ("test15", 130, 0.0, "one")]
SYSTEMS = "attention beamwidth bidirectional cdunet d_asr dbnet drn jnf msdet source_splitting transducer".split()
TWO_MIC_CONFIGS = ["interaural_mask", "stereo_tracking"]
SMALL_CONFIGS = [
    *"quickstart small streaming finetune attractors deep_clustering ipdnet masked_srp".split(),
    *TWO_MIC_CONFIGS,
    *SYSTEMS,
]
LARGE_CONFIGS = ["large", *(f"{name}_paper" for name in SYSTEMS)]
DETERMINISTIC_RECOGNIZER = ["--model.recognizer.dropout=0", "--model.recognizer.augment=null", "--tokens.kind=char"]
CONFIG_OPTIONS = {
    "attention_paper": [*DETERMINISTIC_RECOGNIZER, "--model.recognizer.heads.0.dropout=0"],
    "finetune": ["--init=an4", "--model.recognizer={name: conformer, dropout: 0, augment: null}"],  # Not Parakeet.
    "stereo_tracking": [],  # It has no recognizer.
}


def run_command(*argv):
    try:
        return main([str(argument) for argument in argv])
    finally:
        torch.set_flush_denormal(False)


def compute_fingerprint(waveform):
    """Per block of samples, the RMS and a fixed random projection, which also depends on phase and sign."""
    samples = np.asarray(waveform, dtype=np.float64).ravel()
    projected = samples * np.random.RandomState(1).standard_normal(len(samples))
    return {
        "sample_count": len(samples),
        "rms": [round(float(np.sqrt(np.mean(block**2))), 7) for block in _split_blocks(samples)],
        "projection": [round(float(block.sum() / np.sqrt(len(block))), 7) for block in _split_blocks(projected)],
    }


def _split_blocks(samples):
    return np.array_split(samples, FINGERPRINT_BLOCK_COUNT)


def _select_fields(segments):
    keys = ("speaker", "start_time", "end_time", "words", "azimuth")
    return [{key: segment[key] for key in keys} for segment in segments]


def transcribe_scene(model_name, scene_name, talker_count=None):
    turns, seconds = SCENES[scene_name]
    mixture, _ = render_scene(turns, FOUR_MIC_POSITIONS, seconds)
    has_local_recognizer = model_name != "any_array"
    model = jointnet.load(model_name)
    transcript = model.transcribe(mixture, FOUR_MIC_POSITIONS, talkers=talker_count, recognizer=has_local_recognizer)
    return {
        "segments": _select_fields(transcript),
        "streams": {
            segment["speaker"]: compute_fingerprint(transcript.waveforms[segment["audio"]]) for segment in transcript
        },
    }


def transcribe_live_stream():
    """The final updates of `an4_streaming`, for pushes of 0.1 s."""
    turns, seconds = LIVE_SCENE
    mixture, _ = render_scene(turns, FOUR_MIC_POSITIONS, seconds)
    stream = jointnet.load("an4_streaming").stream(FOUR_MIC_POSITIONS)
    updates = [update for block in np.split(mixture, round(seconds * 10), axis=1) for update in stream.push(block)]
    return _select_fields(update for update in [*updates, *stream.finish()] if update["final"])


class _Abort(BaseException):
    """Passes through the command's error handling."""


def train_until(method_name, *argv):
    """Run `jointnet train`, and abort it once that method of Lightning's `Trainer` has returned."""
    original_method = getattr(Trainer, method_name)

    def call_and_abort(*args, **kwargs):
        original_method(*args, **kwargs)
        raise _Abort

    with patch.object(Trainer, method_name, call_and_abort), suppress(_Abort):
        exit_status = run_command("train", *argv)
        raise AssertionError(f"'jointnet train' exited with status {exit_status} before Trainer.{method_name} returned")


def compute_training_losses(config_name, directory):
    """Every loss term's value at each of `STEP_COUNT` optimizer steps on one example, as metrics.csv has them."""
    positions = TWO_MIC_POSITIONS if config_name in TWO_MIC_CONFIGS else FOUR_MIC_POSITIONS
    array_path = directory / "array.json"
    train_directory = write_single_cut_manifest(directory / "train", TRAIN_TURNS, positions, 1.0)
    valid_directory = write_single_cut_manifest(directory / "valid", VALID_TURNS, positions, 0.5)
    array_path.write_text(json.dumps({"positions": positions.tolist()}))
    is_complete = config_name in ("quickstart", "small", "large", "finetune")
    argv = [
        *([config_name] if is_complete else ["quickstart", config_name]),
        *CONFIG_OPTIONS.get(config_name, DETERMINISTIC_RECOGNIZER),
        f"--data={{train: {train_directory}, valid: {valid_directory}, test: null, array: {array_path}}}",
        "--data={batch_seconds: 1, workers: 0}",
        f"--trainer={{max_steps: {STEP_COUNT}, log_every_n_steps: 1, limit_val_batches: 0, accelerator: cpu}}",
    ]
    train_until("fit", *argv, "--out", directory / "run")  # The test and the report take longer than the steps.
    with (directory / "run" / "metrics.csv").open() as file:
        rows = [row for row in csv.DictReader(file) if row["loss/total"]]
    columns = [column for column in rows[0] if column.startswith("loss/") and rows[0][column]]
    return {column.removeprefix("loss/"): [float(row[column]) for row in rows] for column in columns}
