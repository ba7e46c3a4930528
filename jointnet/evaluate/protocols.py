"""`jointnet evaluate` on a prepared corpus: decode and score each session under the corpus's protocols."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from meeteval.wer import siso_word_error_rate

from jointnet.data.corpora.sessions import Part, Session
from jointnet.data.manifests import Turn
from jointnet.data.text_normalizers import NORMALIZERS
from jointnet.evaluate.diarization_error import DER_COLLAR_SECONDS, measure_diarization_errors
from jointnet.evaluate.meetings import COLLAR_SECONDS, Entries, convert_to_seglst, count_meeting_errors
from jointnet.evaluate.oracle_segmentation import decode_turn, make_sample_range
from jointnet.evaluate.selection import select_best_array
from jointnet.inference.model import InferenceModel
from jointnet.inference.recording import Recording
from jointnet.inference.seglst import make_silence_segment
from jointnet.io.atomic_write import write_json, write_text
from jointnet.io.outputs import OutputSet
from jointnet.utils.errors import UserError, format_truncated_list
from jointnet.utils.html_templates import render_page
from jointnet.utils.progress import track_progress

SELECTION_EXCERPT_COUNT = 40
SELECTION_EXCERPT_SECONDS = 5.0
DURATION_TOLERANCE_SECONDS = 1.0
"""A device that ends within this of the longest one covers the whole session."""

DESCRIPTIONS = {
    "segments": "oracle utterance times and diarization; the best array per utterance",
    "continuous": f"whole sessions from their best array; greedy ORC-WER, tcpWER with a {COLLAR_SECONDS} s collar, "
    f"DER with a {DER_COLLAR_SECONDS} s collar",
    "libricss segments": "utterance-wise: oracle utterance times; the reference selects the better of two streams",
    "chime4 segments": "isolated utterances of one talker, from channels 1, 3, 4, 5 and 6",
}
SEGMENTS_ORACLE_INPUTS = {
    "libricss": ["utterance_times", "stream_selection"],
    "chime4": ["utterance_times", "talker_count"],
    "chime6": ["utterance_times", "diarization"],
    "ami": ["utterance_times", "diarization"],
}
"""What the `segments` protocol takes from the reference. The `continuous` protocol takes nothing."""

Figure = dict[str, Any]
"""One metric on one condition, as results.json lists it."""


@dataclass(frozen=True)
class SessionScore:
    reference: Entries
    hypothesis: Entries
    counts: Mapping[str, tuple[float, float]]
    """The errors and the size of the reference by metric: in seconds for DER, and otherwise in words."""


def _make_entry(session: Session, turn: Turn, words: str) -> dict[str, Any]:
    return {
        "session_id": session.name,
        "speaker": turn.speaker,
        "start_time": turn.start,
        "end_time": turn.end,
        "words": words,
    }


def _score_segments(model: InferenceModel, part: Part, session: Session) -> SessionScore:
    """Score every utterance that has words. `session.scored_from` does not apply."""
    normalize = NORMALIZERS[part.normalization]
    reference = []
    hypothesis = []
    error_count = 0
    word_count = 0
    for turn in session.turns:
        if not (reference_text := turn.text):
            continue
        texts = map(normalize, decode_turn(model, part.corpus, session, turn))
        errors_by_text = {text: siso_word_error_rate(reference_text, text).errors for text in texts}
        best_text = min(errors_by_text, key=errors_by_text.__getitem__)
        reference.append(_make_entry(session, turn, reference_text))
        hypothesis.append(_make_entry(session, turn, best_text))
        error_count += errors_by_text[best_text]
        word_count += len(reference_text.split())
    return SessionScore(reference, hypothesis, {"WER": (error_count, word_count)})


def _select_session_recording(session: Session) -> Recording:
    """Return the best device that covers the whole session, judged on evenly spaced excerpts."""
    seconds = session.seconds - DURATION_TOLERANCE_SECONDS
    recordings = [device.open_recording(session.name) for device in session.devices if device.seconds >= seconds]
    starts = (seconds * index / SELECTION_EXCERPT_COUNT for index in range(SELECTION_EXCERPT_COUNT))
    excerpts = (make_sample_range(start, min(start + SELECTION_EXCERPT_SECONDS, seconds)) for start in starts)
    return select_best_array(recordings, [excerpt for excerpt in excerpts if excerpt])


def _score_continuous(model: InferenceModel, part: Part, session: Session) -> SessionScore:
    """Transcribe the whole session. As in meeteval's UEM filter, a segment counts if it reaches the scored region.

    DER also covers the turns and the segments that have no words.
    """
    turns = [_make_entry(session, turn, turn.text or "") for turn in session.turns]
    segments = model.transcribe(_select_session_recording(session))
    annotations = convert_to_seglst(turns, str)
    transcript = convert_to_seglst(segments, NORMALIZERS[part.normalization])
    reference = [entry for entry in annotations if entry["end_time"] >= session.scored_from]
    hypothesis = [entry for entry in transcript if entry["end_time"] >= session.scored_from]
    diarization_errors = measure_diarization_errors(turns, segments, session.scored_from)
    return SessionScore(
        reference, hypothesis, {**count_meeting_errors(reference, hypothesis), "DER": diarization_errors}
    )


PROTOCOLS: dict[str, Callable[[InferenceModel, Part, Session], SessionScore]] = {
    "segments": _score_segments,
    "continuous": _score_continuous,
}


def _select_protocols(model: InferenceModel, part: Part, requested: str | None) -> list[str]:
    """Return the `requested` protocol, or all that apply to `model` and `part`."""
    if model.recognizer is None:
        raise UserError("model: has no recognizer, and a corpus is scored by WER. Pass --recognizer.")
    if model.extractors and model.localizer is None and not model.needs_turns:
        raise UserError("model: has no localizer, and a corpus has no DOA labels. Use a model that has one, or 'gss'.")
    is_isolated = part.corpus == "chime4"
    if is_isolated and model.needs_turns:
        raise UserError("model: needs oracle diarization, and chime4 has isolated utterances. Use another model.")
    if not is_isolated and not model.needs_turns:
        return [requested] if requested else list(PROTOCOLS)
    if requested == "continuous":
        cause = "chime4 has isolated utterances" if is_isolated else "this model needs oracle diarization"
        raise UserError(f"--protocol=continuous: {cause}. Use 'segments'.")
    return ["segments"]


def _compute_percent(errors: float, reference_size: float) -> float | None:
    return round(100 * errors / reference_size, 2) if reference_size else None


def _pool_percent(figures: Sequence[Figure], metric: str, size_key: str) -> float | None:
    pooled = [figure for figure in figures if (figure["metric"], figure["condition"]) == (metric, "all")]
    return _compute_percent(sum(figure["errors"] for figure in pooled), sum(figure[size_key] for figure in pooled))


def _list_figures(part: Part, protocol: str, scores: Sequence[SessionScore]) -> list[Figure]:
    """Pool the sessions' counts by metric, for each condition and for `all`."""
    pooled_counts: dict[tuple[str, str], list[tuple[float, float, int]]] = defaultdict(list)
    for session, score in zip(part.sessions, scores, strict=True):
        for metric, counts in score.counts.items():
            for condition in {session.condition or "all", "all"}:
                pooled_counts[metric, condition].append((*counts, len(session.turns) - len(score.reference)))
    figures = []
    for metric, condition in sorted(pooled_counts, key=lambda key: (key[0].lower(), key[1])):
        errors, reference_size, unscored_count = map(sum, zip(*pooled_counts[metric, condition], strict=True))
        figures.append(
            {
                "corpus": part.corpus,
                "part": part.name,
                "protocol": protocol,
                "meaning": DESCRIPTIONS.get(f"{part.corpus} {protocol}", DESCRIPTIONS[protocol]),
                "normalization": part.normalization,
                "oracle_inputs": SEGMENTS_ORACLE_INPUTS[part.corpus] if protocol == "segments" else [],
                "partial": None if part.missing is None else bool(part.missing),
                "metric": metric,
                "condition": condition,
                "sessions": len(pooled_counts[metric, condition]),
                "unscored": 0 if metric == "DER" else unscored_count,
                "percent": _compute_percent(errors, reference_size),
                "errors": round(errors, 3),
                "words": None if metric == "DER" else reference_size,
                "seconds": round(reference_size, 3) if metric == "DER" else None,
            }
        )
    return figures


def _join_sessions(part: Part, entries_by_session: Sequence[Entries]) -> Entries:
    """A session without entries gets one without words, since meeteval rejects a file that lacks a session."""
    entries = []
    for session, session_entries in zip(part.sessions, entries_by_session, strict=True):
        entries += session_entries or [make_silence_segment(session.name, session.seconds)]
    return entries


def _get_seglst_names(part: Part, protocol: str) -> tuple[str, str]:
    """Return the file names of the reference and the hypothesis. Only CHiME-6 has a reference per protocol."""
    prefix = f"{part.corpus}.{part.name}"
    reference_prefix = f"{prefix}.segments" if (part.corpus, protocol) == ("chime6", "segments") else prefix
    return f"{reference_prefix}.reference.json", f"{prefix}.{protocol}.json"


def _summarize_figures(parts: Sequence[Part], figures: list[Figure]) -> dict[str, Any]:
    """Return the content of results.json. Its error rates pool the continuous protocol over all parts."""
    return {
        "cpwer": _pool_percent(figures, "cpWER", "words"),
        "tcpwer": _pool_percent(figures, "tcpWER", "words"),
        "der": _pool_percent(figures, "DER", "seconds"),
        "angle_error": None,
        "si_sdr": None,
        "normalizer": ", ".join(sorted({part.normalization for part in parts})),
        "oracle_inputs": sorted({name for figure in figures for name in figure["oracle_inputs"]}),
        "missing": {f"{part.corpus}.{part.name}": part.missing for part in parts if part.missing != []},
        "figures": figures,
    }


def evaluate_corpus(
    model: InferenceModel,
    parts: Sequence[Part],
    output_directory: Path,
    protocol: str | None = None,
    inputs: Sequence[str | Path] = (),
) -> dict[str, Any]:
    """Score `parts` under `protocol`, or under every protocol that applies, and return the content of results.json.

    Also writes report.html and the SegLST files. `inputs` identifies the model and the parts for the overwrite policy.
    """
    labels = [f"{part.corpus} {part.name}" for part in parts]
    if duplicates := sorted({label for label in labels if labels.count(label) > 1}):
        raise UserError(f"DATA: names {format_truncated_list(duplicates)} twice. Score each with its own --out.")
    jobs = [(part, name) for part in parts for name in _select_protocols(model.eval(), part, protocol)]
    seglst_names = [file_name for part, name in jobs for file_name in _get_seglst_names(part, name)]
    outputs = OutputSet(output_directory, "evaluate", inputs, [*seglst_names, "report.html", "results.json"])
    outputs.check()
    figures = []
    seglst_files = {}
    for part, name in jobs:
        scores = [
            PROTOCOLS[name](model, part, session) for session in track_progress(part.sessions, f"{part.name}, {name}")
        ]
        figures += _list_figures(part, name, scores)
        reference_name, hypothesis_name = _get_seglst_names(part, name)
        seglst_files[reference_name] = _join_sessions(part, [score.reference for score in scores])
        seglst_files[hypothesis_name] = _join_sessions(part, [score.hypothesis for score in scores])
    results = _summarize_figures(parts, figures)
    report = render_page(
        "evaluate/corpus.html", title=output_directory.resolve().name, tables=tabulate_figures(figures)
    )
    with outputs.stage() as staging_directory:
        for file_name, content in (seglst_files | {"results.json": results}).items():
            write_json(staging_directory / file_name, content)
        write_text(staging_directory / "report.html", report)
    return results


def tabulate_figures(figures: Sequence[Figure]) -> dict[str, list[list[str]]]:
    """Return one table per part and protocol, by heading: a row of conditions, then a row per metric."""
    completeness_notes = {
        False: "",
        True: ": PARTIAL corpus, not comparable with published scores",
        None: ": approximate text rules and possibly partial, so run 'jointnet prepare' again",
    }
    tables: dict[str, dict[str, dict[str, str]]] = defaultdict(lambda: defaultdict(dict))
    for figure in figures:
        heading = "{corpus} {part}, {protocol} ({meaning}; {normalization} normalizer)".format(**figure)
        cell = "–" if figure["percent"] is None else f"{figure['percent']:.1f}%"
        tables[heading + completeness_notes[figure["partial"]]][figure["metric"]][figure["condition"]] = cell
    return {
        heading: [["", *next(iter(rows.values()))], *([metric, *cells.values()] for metric, cells in rows.items())]
        for heading, rows in tables.items()
    }
