"""Measure a streaming model's cpWER, latency and real-time factor on one core, and an offline model's cpWER."""

import argparse
import sys
import time
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

sys.path.append(str(Path(__file__).resolve().parents[2]))

import jointnet
from jointnet.cli.process import configure_process
from jointnet.data import Corpus
from jointnet.evaluate.metrics import count_word_errors
from jointnet.io.audio import SAMPLE_RATE
from jointnet.train.config_loader import load_config
from recipes.common import AN4_SCENES_CONFIG, compute_speech_activity

PUSH_SAMPLES = 160
ENDPOINT_FRAME_SAMPLES = 320
TRAILING_SILENCE_SECONDS = 0.5


@dataclass
class StreamLog:
    final_updates: list[Any] = field(default_factory=list)
    last_token_times: dict[str, float] = field(default_factory=dict)
    """By speaker, when the last partial update would arrive if the audio were pushed in real time."""
    compute_seconds: float = 0.0


def run_stream(stream: Any, waveform: torch.Tensor) -> StreamLog:
    """Push (mic, sample) through `stream` in blocks of `PUSH_SAMPLES`, and then finish it."""
    stream_log = StreamLog()
    simulated_time = 0.0
    for offset in [*range(0, waveform.shape[-1], PUSH_SAMPLES), None]:
        start_time = time.perf_counter()
        if offset is None:
            updates = stream.finish()
        else:
            updates = stream.push(waveform[:, offset : offset + PUSH_SAMPLES])
            simulated_time = max(simulated_time, (offset + PUSH_SAMPLES) / SAMPLE_RATE)
        elapsed_seconds = time.perf_counter() - start_time
        stream_log.compute_seconds += elapsed_seconds
        simulated_time += elapsed_seconds
        for update in updates:
            if update["final"]:
                stream_log.final_updates.append(update)
            else:
                stream_log.last_token_times[update["speaker"]] = simulated_time
    return stream_log


def join_words_by_speaker(segments: Iterable[Mapping[str, Any]]) -> dict[str, str]:
    texts_by_speaker = defaultdict(list)
    for segment in segments:
        texts_by_speaker[segment["speaker"]].append(segment["words"])
    return {speaker: " ".join(texts) for speaker, texts in texts_by_speaker.items()}


def find_speech_end(target: torch.Tensor) -> float:
    """Return the end of the last active frame, in seconds."""
    active_frames = np.flatnonzero(compute_speech_activity(target.numpy(), ENDPOINT_FRAME_SAMPLES))
    return float(active_frames[-1] + 1) * ENDPOINT_FRAME_SAMPLES / SAMPLE_RATE


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", type=Path, help="AN4's test.csv, or its train.csv with --split valid")
    parser.add_argument("--split", choices=["valid", "test"], default="test")
    parser.add_argument("--model", default="an4_streaming")
    parser.add_argument("--offline", default="an4")
    parser.add_argument("--count", type=int, default=200)
    arguments = parser.parse_args()
    configure_process(threads=1)
    table_key = "data.test" if arguments.split == "test" else "data.train"
    overrides = [(table_key, str(arguments.table)), ("data.test_scenes.array", "libricss")]
    scenes = Corpus(load_config([str(AN4_SCENES_CONFIG)], overrides).data).make_scenes(arguments.split, 0)
    streaming_model = jointnet.load(arguments.model)
    offline_model = jointnet.load(arguments.offline)
    counts = {"Streaming": np.zeros(2), "Offline": np.zeros(2)}
    latencies = []
    compute_seconds = 0.0
    audio_seconds = 0.0
    for scene in map(scenes.sample_scene, range(arguments.count)):
        batch = scenes.load([replace(scene, seconds=scene.seconds + TRAILING_SILENCE_SECONDS)]).to(torch.device("cpu"))
        references = batch.labels.texts[0]
        assert references is not None and batch.labels.targets is not None
        stream_log = run_stream(streaming_model.stream("libricss"), batch.waveform[0])
        compute_seconds += stream_log.compute_seconds
        audio_seconds += batch.waveform.shape[-1] / SAMPLE_RATE
        hypotheses = join_words_by_speaker(stream_log.final_updates)
        error_count, word_count, matched_texts = count_word_errors(references, list(hypotheses.values()))
        counts["Streaming"] += error_count, word_count
        targets = dict(zip(map(str.lower, references), batch.labels.targets[0], strict=True))
        speakers = {text: speaker for speaker, text in hypotheses.items()}
        for reference, hypothesis in matched_texts:
            if reference and speakers.get(hypothesis) in stream_log.last_token_times:
                latencies.append(
                    stream_log.last_token_times[speakers[hypothesis]] - find_speech_end(targets[reference])
                )
        offline_hypotheses = join_words_by_speaker(offline_model.transcribe(batch.waveform[0], "libricss"))
        counts["Offline"] += count_word_errors(references, list(offline_hypotheses.values()))[:2]
    for name, (total_errors, total_words) in counts.items():
        print(f"{name} cpWER {100 * total_errors / total_words:.1f}% of {total_words:.0f} words")
    median_ms, percentile_90_ms = 1000 * np.percentile(latencies, [50, 90])
    print(f"Latency: median {median_ms:.0f} ms, 90th percentile {percentile_90_ms:.0f} ms, of {len(latencies)} talkers")
    print(f"Real-time factor {compute_seconds / audio_seconds:.3f}")


if __name__ == "__main__":
    main()
