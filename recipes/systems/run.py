"""Train every published system on the same scenes for the same steps, and write RESULTS.md. Run again, it resumes."""

import argparse
import json
import math
import time
from pathlib import Path
from statistics import median

import torch

import jointnet
from jointnet.io.audio import SAMPLE_RATE
from jointnet.spatial import Geometry
from jointnet.utils.job_queue import Command, run_job_queues

HERE = Path(__file__).parent
FRONT_ENDS = ["d_asr", "source_splitting", "msdet", "dbnet", "bidirectional", "beamwidth", "drn", "cdunet", "jnf"]
RECOGNIZERS = ["transducer", "attention"]
TIMED_SECONDS = 4
HEADER = "| System | cpWER, % | Angle error, ° | SI-SDR, dB | Parameters, k | Real-time factor | Extractors' latency |"


def real_time_factor(model: torch.nn.Module) -> float:
    """Of `transcribe` for two talkers, or for one region where there is no localizer."""
    geometry, noise, times = Geometry.of("ring6"), torch.randn(6, TIMED_SECONDS * SAMPLE_RATE), []
    choice = {"talkers": 2} if model.localizer else {"direction": 0} if model.extractors else {}
    for _ in range(5):
        began = time.perf_counter()
        model.transcribe(noise, geometry, **choice)
        times.append(time.perf_counter() - began)
    return median(times) / TIMED_SECONDS


def latency(model: torch.nn.Module) -> str:
    """Given the directions. An extractor that declares no look-ahead of its own waits for one STFT frame."""
    seconds = sum(each.lookahead for each in model.extractors) or model.description.stft.size / SAMPLE_RATE
    return "" if not model.extractors else "whole utterance" if math.isinf(seconds) else f"{1000 * seconds:.0f} ms"


def row(name: str, run: Path) -> str:
    results, model = json.loads((run / "results.json").read_text()), jointnet.load(run)
    angle = f"{results['angle_error']:.1f}" if model.localizer else ""
    size = sum(each.numel() for each in model.parameters()) / 1000
    figures = f"{results['cpwer']:.1f} | {angle} | {results['si_sdr']:.1f} | {size:.0f} | {real_time_factor(model):.3f}"
    return f"| {name} | {figures} | {latency(model)} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other --key=value options go to every run.")
    parser.add_argument("--out", type=Path, default=Path("runs/systems"))
    arguments, overrides = parser.parse_known_args()
    out = arguments.out

    def train(name: str, *words: str) -> Command:
        return [
            "-m",
            "jointnet",
            "train",
            "quickstart",
            str(HERE / "budget.yaml"),
            *overrides,
            *words,
            f"--out={out / name}",
        ]

    start = f"--stages.recognizer.init={out / 'recognizer'}"
    unprocessed = train("mixture", start, "--model={localizer: null, extractors: []}", "--trainer.max_steps=0")
    trained = [train(name, name, start) for name in FRONT_ENDS] + [train(name, name) for name in RECOGNIZERS]
    run_job_queues([train("recognizer", str(HERE / "recognizer.yaml")), unprocessed], [trained.pop()])
    run_job_queues(trained[::2], trained[1::2])
    rows = [
        row("One microphone", out / "mixture"),
        *(row(f"`{name}`", out / name) for name in FRONT_ENDS + RECOGNIZERS),
    ]
    text = "\n".join(["# Results", "", "Written by `run.py`; [README.md](README.md) has the method.", "", HEADER])
    (out / "RESULTS.md").write_text("\n".join([text, "|---|--:|--:|--:|--:|--:|--:|", *rows, ""]), encoding="utf-8")
    print(*rows, sep="\n")


if __name__ == "__main__":
    main()
