"""Fit the speaker encoder's calibration to validation meetings, and print it for model.yaml."""

import argparse
import json
from pathlib import Path

import numpy as np
import torch
from scipy.optimize import linear_sum_assignment

import jointnet
from jointnet.extract.speaker_calibration import SpeakerCalibration
from jointnet.inference.blind_separation import BlindSeparator
from jointnet.inference.recording import open_recording
from jointnet.inference.speaker_streams import SpeakerStream
from jointnet.inference.vad import VAD_FRAME_SAMPLES
from jointnet.io.audio import SAMPLE_RATE
from jointnet.model import JointModel

FRAME_RATE = SAMPLE_RATE / VAD_FRAME_SAMPLES
STEP_SIZES = {
    "half_seconds": 0.5,
    "same_cosine": 0.06,
    "different_cosine": 0.06,
    "cosine_deviation": 0.02,
    "spatial_midpoint": 0.05,
    "spatial_width": 0.03,
    "spatial_nats": 1.0,
    "continuity_nats": 2.0,
    "conflict_nats": 2.0,
    "prior_nats": 1.0,
}
PROBE_COUNT = 120


@torch.no_grad()
def separate_meeting(model: JointModel, path: Path) -> BlindSeparator:
    separator = BlindSeparator(model, open_recording(path, None, is_blind=True), None, None)
    for index, chunk in enumerate(separator.recording.chunks):
        separator.separate_chunk(index, chunk)
    return separator


def read_reference(path: Path, frame_count: int) -> np.ndarray:
    """Return who speaks when, (speaker, frame), from SegLST."""
    segments = json.loads(path.read_text())
    speakers = sorted({segment["speaker"] for segment in segments})
    activity = np.zeros((len(speakers), frame_count))
    for segment in segments:
        frames = slice(round(segment["start_time"] * FRAME_RATE), round(segment["end_time"] * FRAME_RATE))
        activity[speakers.index(segment["speaker"]), frames] = 1
    return activity


def compute_error_rate(separator: BlindSeparator, reference: np.ndarray, calibration: SpeakerCalibration) -> float:
    """Return the missed and the false frames of the best speaker assignment, relative to the reference's speech."""
    speakers = [SpeakerStream(streams, separator.recording.sample_count) for streams in separator.cluster(calibration)]
    hypothesis = np.stack([speaker.gather_frames(lambda stream: stream.is_speech).numpy() for speaker in speakers])
    overlaps = reference @ hypothesis.T
    matched = overlaps[linear_sum_assignment(overlaps, maximize=True)].sum()
    return (reference.sum() + hypothesis.sum() - 2 * matched) / reference.sum()


def fit_calibration(meetings: list[tuple[BlindSeparator, np.ndarray]], start: SpeakerCalibration) -> SpeakerCalibration:
    """Return the mean of the best fifth of random probes. The error is flat in places, and their centre is robust."""
    rng = np.random.default_rng(0)
    centre = np.array([getattr(start, name) for name in STEP_SIZES])
    step_sizes = np.array(list(STEP_SIZES.values()))

    def make_calibration(values: np.ndarray) -> SpeakerCalibration:
        return start.model_copy(update=dict(zip(STEP_SIZES, values.round(3).tolist(), strict=True)))

    for _ in range(2):
        probes = centre + step_sizes * rng.uniform(-1.5, 1.5, (PROBE_COUNT // 2, len(centre)))
        errors = [
            np.mean([compute_error_rate(*meeting, make_calibration(row)) for meeting in meetings]) for row in probes
        ]
        centre = probes[np.argsort(errors)[: len(probes) // 5]].mean(0)
    return make_calibration(centre)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("meetings", type=Path, nargs="+", help="NAME.wav, with its SegLST in truth/NAME.json beside it")
    arguments = parser.parse_args()
    model = jointnet.load(arguments.model, recognizer=False)
    meetings = []
    for path in arguments.meetings:
        separator = separate_meeting(model, path)
        frame_count = -(-separator.recording.sample_count // VAD_FRAME_SAMPLES)
        meetings.append((separator, read_reference(path.parent / "truth" / f"{path.stem}.json", frame_count)))
    print(fit_calibration(meetings, SpeakerCalibration()).model_dump_json())


if __name__ == "__main__":
    main()
