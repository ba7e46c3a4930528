"""Simulate LibriCSS-like meetings from single-talker utterances, with RIRs from pyroomacoustics."""

import argparse
import sys
from pathlib import Path

import numpy as np
import soundfile as sf
from scipy.signal import oaconvolve

sys.path.append(str(Path(__file__).resolve().parents[2]))

from jointnet.data.clips import Clip, load_clips
from jointnet.io.atomic_write import make_directory, write_json
from jointnet.io.audio import SAMPLE_RATE
from jointnet.spatial import Geometry
from recipes.common import add_noise, compute_offset, convert_db_to_gain, group_by_speaker, simulate_rirs, stack_rirs

RT60 = 0.4
SNR_DB = 25.0
MIN_SEPARATION_DEGREES = 15.0
PAUSE_RANGE_SECONDS = 0.1, 1.0
MIC_POSITIONS = np.array(Geometry.of("libricss").positions)


def sample_turns(rng: np.random.Generator, speakers: list[list[Clip]], speech_seconds: float) -> list[tuple[int, Clip]]:
    """Return (speaker index, clip) pairs that total `speech_seconds`.

    Consecutive turns have different speakers, and a speaker repeats an utterance only after using all of them.
    """
    turns: list[tuple[int, Clip]] = []
    unused_indices: list[list[int]] = [[] for _ in speakers]
    turn_counts = np.zeros(len(speakers))
    while sum(clip.seconds for _, clip in turns) < speech_seconds:
        costs = turn_counts + rng.uniform(0, 2, len(speakers))
        if turns:
            costs[turns[-1][0]] = np.inf
        speaker = int(costs.argmin())
        if not unused_indices[speaker]:
            unused_indices[speaker] = rng.permutation(len(speakers[speaker])).tolist()
        turns.append((speaker, speakers[speaker][unused_indices[speaker].pop()]))
        turn_counts[speaker] += 1
    return turns


def schedule_turns(rng: np.random.Generator, durations: np.ndarray, overlap_ratio: float) -> np.ndarray:
    """Return start times such that two talkers overlap for `overlap_ratio` of the speech, and three never do."""
    if not overlap_ratio:
        return np.r_[0, np.cumsum(durations + rng.uniform(*PAUSE_RANGE_SECONDS, len(durations)))[:-1]]
    target_overlap = durations.sum() * overlap_ratio / (1 + overlap_ratio)
    overlaps = np.zeros(len(durations) + 1)
    weights = rng.uniform(0.2, 1, len(durations) - 1)
    for _ in range(2000):
        slack = durations - 0.1 - overlaps[:-1] - overlaps[1:]
        increments = np.minimum(slack[:-1], slack[1:]).clip(0) * weights / 100
        overlaps[1:-1] += increments * min(1, (target_overlap - overlaps.sum()) / max(increments.sum(), 1e-9))
    return np.r_[0, np.cumsum(durations[:-1] - overlaps[1:-1])]


def sample_room(rng: np.random.Generator, talker_count: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the (source, mic, sample) RIRs of the talkers and three noise sources, and the azimuths in degrees."""
    room_size = rng.uniform([6, 5.5, 2.6], [8, 7, 3.2])
    while True:
        azimuths = rng.uniform(0, 360, talker_count)
        if np.diff(np.r_[np.sort(azimuths), azimuths.min() + 360]).min() >= MIN_SEPARATION_DEGREES:
            break
    centre = np.r_[room_size[:2] / 2 + rng.uniform(-0.3, 0.3, 2), 0.9]
    distances = rng.uniform(0.8, 2.1, talker_count)
    source_positions = [
        centre + compute_offset(azimuth, distance, rng.uniform(0.1, 0.6))
        for azimuth, distance in zip(np.radians(azimuths), distances, strict=True)
    ]
    for x, y in ((0.3, 0.3), (room_size[0] - 0.3, 0.3), (room_size[0] / 2, room_size[1] - 0.3)):
        source_positions.append(np.array([x, y, rng.uniform(0.3, 2.2)]))
    return stack_rirs(simulate_rirs(room_size, RT60, centre + MIC_POSITIONS, source_positions), RT60), azimuths


def write_meeting(
    path: Path, rng: np.random.Generator, speakers: list[list[Clip]], seconds: float, overlap_ratio: float
) -> None:
    """Write the audio to `path`, and the SegLST reference to STEM.reference.json."""
    turns = sample_turns(rng, speakers, seconds * (1 + overlap_ratio))
    durations = np.array([clip.seconds for _, clip in turns])
    starts = 0.5 + schedule_turns(rng, durations, overlap_ratio)
    rirs, azimuths = sample_room(rng, len(speakers))
    sample_count = round((starts[-1] + durations[-1] + 1) * SAMPLE_RATE)
    speech = np.zeros((len(MIC_POSITIONS), sample_count))
    reference = []
    for (speaker, clip), start in zip(turns, starts, strict=True):
        image = oaconvolve(clip.read().numpy(), rirs[speaker], axes=1)
        offset = round(start * SAMPLE_RATE)
        speech[:, offset : offset + image.shape[1]] += image / image.std() * convert_db_to_gain(rng.uniform(-2.5, 2.5))
        reference.append(
            {
                "session_id": path.stem,
                "start_time": round(start, 3),
                "end_time": round(start + clip.seconds, 3),
                "speaker": clip.talkers[0].speaker,
                "words": clip.talkers[0].text,
                "azimuth": round(azimuths[speaker], 1),
            }
        )
    noise = np.zeros_like(speech)
    for rir in rirs[len(speakers) :]:
        noise += oaconvolve(rng.normal(size=(1, sample_count)), rir, axes=1)[:, :sample_count]
    mic_gains = convert_db_to_gain(rng.uniform(-1, 1, (len(MIC_POSITIONS), 1)))
    mixture = add_noise(speech, noise, SNR_DB) * mic_gains
    sf.write(path, 0.5 * mixture.T / np.abs(mixture).max(), SAMPLE_RATE)
    write_json(path.with_suffix(".reference.json"), reference)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("speech", type=Path, help="a table or prepared directory of single talkers with text")
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--overlaps", type=int, nargs="+", default=[0, 20, 40], metavar="PERCENT")
    parser.add_argument("--talkers", type=int, default=5)
    parser.add_argument("--seconds", type=float, default=300)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    speakers = list(group_by_speaker(load_clips([arguments.speech])).values())[: arguments.talkers]
    if len(speakers) < 2:
        parser.error(f"a meeting needs at least 2 speakers, but {arguments.speech} and --talkers give {len(speakers)}")
    for percent in arguments.overlaps:
        path = make_directory(arguments.out) / f"overlap{percent:02d}.wav"
        rng = np.random.default_rng([arguments.seed, percent])
        write_meeting(path, rng, speakers, arguments.seconds, percent / 100)


if __name__ == "__main__":
    main()
