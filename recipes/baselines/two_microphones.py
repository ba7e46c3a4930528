"""Measure the WER of classical two-microphone methods with an interferer at 30°, in anechoic and reverberant rooms."""

import argparse
import math
import sys
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
import pyroomacoustics as pra
import torch
import yaml
from scipy.signal import oaconvolve

sys.path.append(str(Path(__file__).resolve().parents[2]))

import jointnet
from jointnet.cli.process import configure_process
from jointnet.data.clips import Clip, load_clips
from jointnet.evaluate.metrics import count_word_errors
from jointnet.io.atomic_write import make_directory, write_text
from jointnet.io.audio import SAMPLE_RATE
from jointnet.model import Description, JointModel
from jointnet.recognize.pretrained.recognizer import DEFAULT_SOURCE
from jointnet.spatial import Array, Directions, Signal
from jointnet.utils.progress import track_progress
from jointnet.utils.resources import list_shipped_configs
from recipes.common import (
    compute_offset,
    convert_db_to_gain,
    format_markdown_table,
    group_by_speaker,
    simulate_rirs,
    stack_rirs,
)

MIC_POSITIONS = np.array([[0, 0.02, 0], [0, -0.02, 0]])
ROOM_SIZE = [5, 4, 3]
ARRAY_CENTRE = np.array([2.4, 1.9, 1.4])
TALKER_DISTANCE = 1.5
INTERFERER_AZIMUTH_DEGREES = 30
SIR_DB = 10
SENSOR_SNR_DB = 50
RT60S = 0.0, 0.5
RESAMPLE_COUNT = 2000


def read_front_end(config_name: str) -> dict[str, Any]:
    """Return a shipped config's `model` section, without its localizer and recognizer."""
    config = yaml.safe_load(list_shipped_configs()[config_name].read_bytes())
    return config["model"] | {"localizer": None, "recognizer": None}


BASELINE = "One microphone"
SYSTEMS: dict[str, dict[str, Any]] = {
    BASELINE: {},
    "Delay-and-sum": {"extractors": ["delay_and_sum"]},
    "PDCW": read_front_end("pdcw"),
    "SSF": read_front_end("ssf"),
    "SSF at full strength": read_front_end("ssf") | {"filters": [{"name": "ssf", "floor": 0.01, "exponent": 1}]},
    "SSF, then PDCW": read_front_end("ssf_pdcw"),
    "Coherence weighting": read_front_end("cdr"),
}


def compute_talker_rirs(rt60: float) -> np.ndarray:
    """Return the (talker, mic, sample) RIRs of the target, at broadside, and of the interferer."""
    azimuths = 0.0, math.radians(INTERFERER_AZIMUTH_DEGREES)
    talker_positions = [ARRAY_CENTRE + compute_offset(azimuth, TALKER_DISTANCE) for azimuth in azimuths]
    return stack_rirs(simulate_rirs(ROOM_SIZE, rt60, ARRAY_CENTRE + MIC_POSITIONS, talker_positions))


def render_mixtures(clips: list[Clip], rt60: float) -> list[torch.Tensor]:
    """Return a (mic, sample) mixture per clip. A clip has the same interferer at every `rt60`."""
    rng = np.random.default_rng(0)
    rirs = compute_talker_rirs(rt60)
    mixtures = []
    for index, clip in enumerate(clips):
        candidates = [other for other in clips if other.talkers[0].speaker != clip.talkers[0].speaker]
        target = clip.read().numpy()
        interference = np.resize(candidates[rng.integers(len(candidates))].read().numpy(), target.shape)
        images = [oaconvolve(source, rir, axes=1) for source, rir in zip((target, interference), rirs, strict=True)]
        sample_count = target.shape[1] + SAMPLE_RATE // 10
        target_image, interference_image = (image[:, :sample_count] / image.std() for image in images)
        sensor_noise = np.random.default_rng(index).standard_normal(target_image.shape)
        mixture = target_image + interference_image * convert_db_to_gain(-SIR_DB)
        mixtures.append(torch.tensor(0.03 * (mixture + sensor_noise * convert_db_to_gain(-SENSOR_SNR_DB))).float())
    return mixtures


@torch.no_grad()
def count_errors(
    model: JointModel, recognizer: Any, clips: list[Clip], mixtures: list[torch.Tensor], use_bfloat16: bool
) -> np.ndarray:
    """Return (clip, 2): the error count and the word count. The model is given only the target's DOA."""
    array = Array.stack([torch.tensor(MIC_POSITIONS)])
    target_doa = Directions.at(torch.zeros(1, 1))
    counts = []
    for clip, mixture in zip(clips, mixtures, strict=True):
        output, _ = model(model.mixture(mixture[None], array), choose=lambda _: target_doa)
        stream = Signal(output.streams.signal.waveform[:, 0, 0])
        with torch.autocast("cpu", torch.bfloat16, enabled=use_bfloat16):
            (words,) = recognizer.words(recognizer(stream)[0])
        counts.append(count_word_errors([clip.talkers[0].text or ""], [" ".join(word.text for word in words)])[:2])
    return np.array(counts)


def format_wer(counts: np.ndarray, baseline_counts: np.ndarray) -> str:
    """Return the WER, and the 95% bootstrap interval of its difference from the baseline's."""
    wer = f"{100 * counts[:, 0].sum() / counts[:, 1].sum():.1f}"
    if counts is baseline_counts:
        return wer
    indices = np.random.default_rng(0).integers(len(counts), size=(RESAMPLE_COUNT, len(counts)))
    differences = 100 * (counts - baseline_counts)[indices, 0].sum(1) / counts[indices, 1].sum(1)
    low, high = np.quantile(differences, [0.025, 0.975])
    return f"{wer} ({low:+.1f} to {high:+.1f})"


def format_page(
    counts: dict[tuple[str, float], np.ndarray], clips: list[Clip], speech_name: str, recognizer: str
) -> str:
    rows = [[name, *(format_wer(counts[name, rt60], counts[BASELINE, rt60]) for rt60 in RT60S)] for name in SYSTEMS]
    table = format_markdown_table(["Front end", *(f"RT60 {rt60:g} s" for rt60 in RT60S)], rows)
    word_count = counts[BASELINE, RT60S[0]][:, 1].sum()
    minutes = sum(clip.seconds for clip in clips) / 60
    speaker_count = len(group_by_speaker(clips))
    measured_rt60 = pra.experimental.measure_rt60(compute_talker_rirs(RT60S[-1])[0, 0], SAMPLE_RATE, decay_db=30)
    return f"""# Two microphones

WER in percent, generated by `two_microphones.py`. In parentheses is the 95% bootstrap interval, over utterances, of the
difference from one microphone.

{table}

## Method

- **Speech**: {len(clips)} utterances of `{speech_name}`, by {speaker_count} speakers: {word_count} words in
  {minutes:.1f} minutes.
- **Room**: {" x ".join(map(str, ROOM_SIZE))} m, by pyroomacoustics' image-source method, with Sabine's absorption for
  the RT60. The reverberant room measures {measured_rt60:.2f} s. The two microphones are near its centre, 4 cm apart.
- **Talkers**: the target at broadside, and another speaker of the same set at {INTERFERER_AZIMUTH_DEGREES}°, both
  {TALKER_DISTANCE} m away. The interferer speaks throughout, at an SIR of {SIR_DB} dB at the microphones. White sensor
  noise is {SENSOR_SNR_DB} dB below the target.
- **Front ends**: the shipped configs `pdcw`, `ssf`, `ssf_pdcw` and `cdr`, given the target's DOA but not the
  interferer's. Each includes the delay-and-sum beamformer. Their settings were tuned on 12 utterances of LibriSpeech
  train-clean-5 in the same rooms, which gave a weak SSF; full strength is `floor: 0.01` and `exponent: 1`.
- **Recognizer**: {recognizer}, with greedy decoding, and not adapted to any front end.

```sh
jointnet prepare librispeech LibriSpeech --out librispeech
python recipes/baselines/two_microphones.py librispeech/test-other --bfloat16
```
"""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("speech", type=Path, help="a table or prepared manifest of single talkers with text")
    parser.add_argument("--recognizer", default=DEFAULT_SOURCE)
    parser.add_argument("--utterances", type=int, help="the number of evenly spaced utterances (default: all)")
    parser.add_argument("--bfloat16", action="store_true", help="for a pretrained recognizer; faster on recent CPUs")
    parser.add_argument("--out", type=Path, default=Path(__file__).parent)
    arguments = parser.parse_args()
    configure_process()
    clips = sorted(load_clips([arguments.speech]), key=lambda clip: clip.name)
    clip_count = min(arguments.utterances or len(clips), len(clips))
    clips = [clips[index * len(clips) // clip_count] for index in range(clip_count)]
    if len(group_by_speaker(clips)) < 2:
        parser.error(f"{arguments.speech}: has one speaker, and the interferer must be another. Give two or more.")
    recognizer: Any = jointnet.load_recognizer(arguments.recognizer)
    recognizer_label = f"`{arguments.recognizer}`"
    if arguments.bfloat16:
        recognizer.backend.network.bfloat16()
        recognizer_label += " in bfloat16"
    mixtures = {rt60: render_mixtures(clips, rt60) for rt60 in RT60S}
    counts = {}
    for name, rt60 in track_progress(list(product(SYSTEMS, RT60S)), "Scoring"):
        model = JointModel(Description(**SYSTEMS[name]))
        counts[name, rt60] = count_errors(model, recognizer, clips, mixtures[rt60], arguments.bfloat16)
    page = format_page(counts, clips, arguments.speech.stem, recognizer_label)
    write_text(make_directory(arguments.out) / "TWO_MICROPHONES.md", page)
    print(page)


if __name__ == "__main__":
    main()
