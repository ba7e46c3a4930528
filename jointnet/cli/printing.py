"""The commands' terminal output."""

from __future__ import annotations

import json
from pathlib import Path
from typing import TYPE_CHECKING

from jointnet.utils.errors import format_truncated_list

if TYPE_CHECKING:
    from jointnet.evaluate.run import Evaluation
    from jointnet.inference.seglst import Update
    from jointnet.inference.transcript import Transcript

PRINTED_EXAMPLE_COUNT = 3
HEADLINES = {
    "cpwer": "cpWER {:.1f}%",
    "angle_error": "angle error {:.1f}°",
    "si_sdr": "SI-SDR {:.1f} dB",
    "si_sdri": "SI-SDRi {:.1f} dB",
}


def _format_talker_line(label: str, azimuth: float | None, text: str) -> str:
    return f"  {label} {'' if azimuth is None else f'{azimuth:.0f}°':>4}  {text}".rstrip()


def print_evaluation(evaluation: Evaluation) -> None:
    """A few examples, and then the headline metrics with whatever qualifies them."""
    for score in sorted(evaluation.scores, key=lambda score: score.name)[:PRINTED_EXAMPLE_COUNT]:
        print(score.name)
        for label, talkers in (("ref", score.references), ("hyp", score.hypotheses)):
            for azimuth, text in sorted(talkers, key=lambda talker: talker.azimuth or 0):
                print(_format_talker_line(label, azimuth, text or ""))
    results = evaluation.results
    if results["unscored"]:
        print(f"{results['unscored']} unscored: {format_truncated_list(list(results['unscored_examples']))}")
    if results["cpwer"] is not None and results["examples_without_text"]:
        print(f"{results['examples_without_text']} examples have no text, and are not in the cpWER")
    metrics = [template.format(results[name]) for name, template in HEADLINES.items() if results[name] is not None]
    oracle_note = f", with oracle {' and '.join(results['oracle_inputs'])}" if results["oracle_inputs"] else ""
    print(f"{results['examples']} examples{oracle_note}: {', '.join(metrics) or 'no labels to score against'}")
    print(f"Report: {evaluation.report}")


def print_transcript(transcript: Transcript, path: Path) -> None:
    print(path if transcript else f"{path}: no one speaks")
    for segment in transcript:
        label = f"{segment['start_time']:7.2f} {segment['end_time']:7.2f}  {segment['speaker']}"
        print(_format_talker_line(label, segment["azimuth"], segment["words"]))


def print_updates(updates: list[Update]) -> None:
    for update in updates:
        print(json.dumps(update), flush=True)


def print_tables(tables: dict[str, list[list[str]]]) -> None:
    for heading, rows in tables.items():
        print(heading, *("".join(f"{cell:>9}" for cell in row) for row in rows), sep="\n")
