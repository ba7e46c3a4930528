"""`jointnet evaluate`: score a model on fixed batches, and write results.json, scores.csv and report.html."""

from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from jointnet.data.batching import FixedBatches
from jointnet.data.conditions import get_conditions
from jointnet.data.text_normalizers import DEFAULT_NORMALIZER
from jointnet.evaluate.aggregation import Score, summarize_by_condition, summarize_scores, tabulate_scores
from jointnet.evaluate.oracles import OracleAnalysis
from jointnet.evaluate.report import render_report
from jointnet.evaluate.report_examples import ReportExample, build_report_example
from jointnet.evaluate.scoring import decode_streams, is_blind_separator, list_oracle_inputs, run_model, score_output
from jointnet.evaluate.speed import StageTimer
from jointnet.io.atomic_write import make_directory, write_json, write_table, write_text
from jointnet.io.outputs import OutputSet
from jointnet.model import JointModel
from jointnet.utils.progress import track_progress

SCORES_FILENAME = "scores.csv"
REPORT_FILENAME = "report.html"
RESULTS_FILENAME = "results.json"
OUTPUT_FILENAMES = (SCORES_FILENAME, REPORT_FILENAME, RESULTS_FILENAME)
"""In the order of writing. The last one marks a run as finished."""
REPORT_EXAMPLE_COUNT = 4


@dataclass(frozen=True)
class Evaluation:
    results: dict[str, Any]
    """The content of results.json."""
    scores: list[Score]
    report_examples: list[ReportExample]
    report: Path


def evaluate(
    model: JointModel,
    batches: FixedBatches,
    output: Path | OutputSet,
    *,
    normalizer: str = DEFAULT_NORMALIZER,
    oracle_directions: bool = False,
    thorough: bool = False,
    metrics: Path | None = None,
) -> Evaluation:
    """Score `model`, and write `OUTPUT_FILENAMES` to `output`: a directory that the caller owns, or an `OutputSet`.

    `thorough` adds SDR, STOI, PESQ, the oracle analysis and the timing. `metrics` is a run's metrics.csv, whose
    training curves go into the report.
    """
    model.eval()
    timer = StageTimer(model)
    oracle_analysis = OracleAnalysis(model, sum(map(len, batches.examples)), normalizer)
    is_blind = is_blind_separator(model)
    # The batches are sorted by length, so evenly spaced ones cover all lengths.
    example_batch_indices = {
        len(batches) * (2 * index + 1) // (2 * REPORT_EXAMPLE_COUNT) for index in range(REPORT_EXAMPLE_COUNT)
    }
    scores: list[Score] = []
    report_examples = []
    for batch_index in track_progress(range(len(batches)), "Testing"):
        batch = batches[batch_index].to(model.device)
        if thorough:
            model_output, texts = timer.run_batch(batch, oracle_directions)
            oracle_analysis.add_batch(batch)
        else:
            model_output = run_model(model, batch, oracle_directions)
            texts = decode_streams(model, model_output.encoded)
        batch_scores = score_output(
            batch, model_output, texts, normalizer=normalizer, thorough=thorough, is_blind=is_blind
        )
        for score, example in zip(batch_scores, batches.examples[batch_index], strict=True):
            score.conditions |= get_conditions(example)
        scores += batch_scores
        if batch_index in example_batch_indices:
            report_examples.append(build_report_example(batch, model_output, 0, batch_scores[0]))
    results = summarize_scores(scores) | {
        "unscored": len(batches.unscored),
        "unscored_examples": batches.unscored,
        "normalizer": normalizer,
        "oracle_inputs": list_oracle_inputs(model, oracle_directions),
        "by": summarize_by_condition(scores),
    }
    if thorough:
        results |= oracle_analysis.summarize() | {"speed": timer.summarize()}
    output_directory = output if isinstance(output, Path) else output.directory
    report = render_report(output_directory.resolve().name, results, scores, report_examples, metrics)
    with nullcontext(make_directory(output)) if isinstance(output, Path) else output.stage() as directory:
        write_table(directory / SCORES_FILENAME, tabulate_scores(scores))
        write_text(directory / REPORT_FILENAME, report)
        write_json(directory / RESULTS_FILENAME, results)
    return Evaluation(results, scores, report_examples, output_directory / REPORT_FILENAME)
