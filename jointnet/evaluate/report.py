"""report.html: one self-contained file."""

import io
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import soundfile as sf

from jointnet.evaluate import figures
from jointnet.evaluate.aggregation import CONDITIONS, METRICS, Score
from jointnet.evaluate.edit_distance import align_words
from jointnet.evaluate.report_examples import ReportExample
from jointnet.io.atomic_write import read_rows
from jointnet.io.audio import SAMPLE_RATE
from jointnet.utils.html_templates import encode_data_uri, render_page

MAX_LISTED_ERRORS = 100


def _encode_wav_uri(waveform: np.ndarray) -> str:
    file = io.BytesIO()
    sf.write(file, waveform, SAMPLE_RATE, "PCM_16", format="WAV")
    return encode_data_uri(file.getvalue(), "audio/wav")


def _plot_training_curves(metrics_path: Path) -> dict[str, bytes]:
    """A column such as loss/ctc gets a panel, and one such as norm/localizer/ctc a line in the panel norm/localizer."""
    rows = read_rows(metrics_path)
    sections = defaultdict[str, dict[str, figures.Lines]](dict)
    for column in rows[0] if rows else []:
        if "/" in column and (logged_rows := [row for row in rows if row[column]]):
            group, name, line_label = (*column.split("/", 2), "")[:3]
            lines = sections["Gradients" if line_label else "Training"].setdefault(f"{group}/{name}", {})
            lines[line_label] = [float(row["step"]) for row in logged_rows], [float(row[column]) for row in logged_rows]
    return {heading: figures.plot_curves(panels) for heading, panels in sections.items()}


def _plot_doa_sensitivity(summaries: dict[str, dict[str, Any]]) -> bytes | None:
    """cpWER and SI-SDR against the injected DOA errors, which are the keys of `summaries`."""
    degrees = list(map(float, summaries))
    panels = {}
    for metric in ("cpwer", "si_sdr"):
        values = [summary[metric] for summary in summaries.values()]
        if values and None not in values:
            panels[METRICS[metric].heading] = {"": (degrees, values)}
    return figures.plot_curves(panels, "DOA error (°)", column_count=2) if panels else None


def render_report(
    title: str,
    results: dict[str, Any],
    scores: Sequence[Score],
    examples: Sequence[ReportExample],
    metrics_path: Path | None,
) -> str:
    """The HTML for the content of results.json. `metrics_path` is a run's metrics.csv, for its training curves."""
    erroneous_scores = [score for score in scores if score.word_error_count]
    erroneous_scores.sort(key=lambda score: (-score.word_error_count, score.name))
    return render_page(
        "evaluate/report.html",
        title=title,
        results=results,
        metrics={name: metric for name, metric in METRICS.items() if results[name] is not None},
        conditions=CONDITIONS,
        training_plots=_plot_training_curves(metrics_path) if metrics_path and metrics_path.exists() else {},
        sensitivity_plot=_plot_doa_sensitivity(results.get("direction_error", {})),
        examples=examples,
        erroneous_scores=erroneous_scores[:MAX_LISTED_ERRORS],
        erroneous_count=len(erroneous_scores),
        align_words=align_words,
        encode_wav_uri=_encode_wav_uri,
    )
