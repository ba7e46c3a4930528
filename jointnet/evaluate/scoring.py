"""Running a model on a labelled batch, and scoring each example of its output."""

from dataclasses import replace
from itertools import compress

import torch
from scipy.optimize import linear_sum_assignment
from torch import Tensor

from jointnet.data import Batch
from jointnet.data.text_normalizers import DEFAULT_NORMALIZER
from jointnet.evaluate.aggregation import Score, Talker
from jointnet.evaluate.edit_distance import compute_edit_distance
from jointnet.evaluate.metrics import compute_si_sdr, count_cpwer_errors, normalize_transcripts
from jointnet.evaluate.quality import SIGNAL_FLOORS, compute_quality_metrics
from jointnet.model import JointModel, Output, select_active_slots
from jointnet.recognize import Encoded
from jointnet.spatial import Directions
from jointnet.spatial.angles import to_degrees
from jointnet.utils.errors import UserError, format_truncated_list

DETECTION_TOLERANCE_DEGREES = 20.0
"""A matched talker counts towards recall and precision if its DOA error is at most this."""

Assignment = list[tuple[int, int]]
"""Pairs of (reference index, hypothesis index)."""


def is_blind_separator(model: JointModel) -> bool:
    """Whether the order of the model's streams is arbitrary, rather than that of their DOAs."""
    is_steered = any(extractor.is_steered for extractor in model.extractors)
    return model.localizer is None and bool(model.extractors) and not is_steered


def list_oracle_inputs(model: JointModel, oracle_directions: bool) -> list[str]:
    """The labels that `run_model` gives to `model` as input. Directions also reveal the number of talkers."""
    if not (oracle_directions or (model.extractors and model.localizer is None)):
        return []
    if model.is_blind:
        return ["activity"]
    return ["directions"] if model.oracle_block_frames is None else ["directions", "activity"]


@torch.no_grad()
def run_model(
    model: JointModel, batch: Batch, oracle_directions: bool = False, doa_error: Tensor | None = None
) -> Output:
    """Run `model` as in inference, or on oracle DOAs if those are requested or its extractors have no localizer.

    `doa_error` (batch, talker) is added to the oracle DOAs, in radians. A geometry-free model gets the oracle activity.
    """
    mixture = model.mixture(batch.waveform, batch.array, batch.lengths)
    if not list_oracle_inputs(model, oracle_directions):
        return model(mixture, choose=select_active_slots)[0]
    labels = batch.labels
    if model.is_blind:
        if unlabelled := list(compress(batch.names, ~labels.has_targets)):
            raise UserError(
                f"{format_truncated_list(unlabelled)}: this model's oracle input is the talkers' activity, which "
                "needs their target signals. Add a 'target' column, or leave out --oracle-directions."
            )
        activity = replace(labels.make_oracle_directions(mixture, model.oracle_block_frames), has_doa=False)
        return model(mixture, choose=lambda _: activity)[0]
    if unlabelled := list(compress(batch.names, ~labels.has_azimuth)):
        raise UserError(
            f"{format_truncated_list(unlabelled)}: true directions are needed but not known. Add an 'azimuth' column."
        )
    if doa_error is not None:
        trajectory = None if labels.trajectories is None else labels.trajectories + doa_error[..., None]
        labels = replace(labels, azimuth=labels.azimuth + doa_error, trajectories=trajectory)
    return model(mixture, choose=lambda _: labels.make_oracle_directions(mixture, model.oracle_block_frames))[0]


@torch.no_grad()
def decode_streams(model: JointModel, encoded: Encoded | None) -> list[str] | None:
    """Each stream's text, or None without a recognizer."""
    return model.recognizer.decode(encoded) if model.recognizer and encoded else None


def _solve_assignment(costs: Tensor) -> Assignment:
    return list(zip(*linear_sum_assignment(costs.nan_to_num().cpu().numpy()), strict=True))


def score_doas(score: Score, errors: Tensor) -> Assignment:
    """Add the DOA and counting metrics, from the `errors` (reference, hypothesis) in degrees."""
    reference_count, hypothesis_count = errors.shape
    assignment = _solve_assignment(errors)
    matched_errors = [float(errors[pair]) for pair in assignment]
    detection_count = sum(error <= DETECTION_TOLERANCE_DEGREES for error in matched_errors)
    score.add_values("angle_error", *matched_errors)
    score.add_percentage("recall", detection_count, reference_count)
    score.add_percentage("precision", detection_count, hypothesis_count)
    return assignment


def score_signals(score: Score, streams: Tensor, targets: Tensor, mixture: Tensor, thorough: bool = False) -> None:
    """Add the signal metrics of every talker whose target is not silent. A missed talker is scored as silence.

    `streams` is (hypothesis, sample), `targets` (reference, sample), and `mixture` the reference microphone (sample,).
    """
    floor = SIGNAL_FLOORS["si_sdr"]
    targets = targets[targets.any(-1)]
    si_sdr = compute_si_sdr(streams, targets[:, None]).clamp(min=floor)
    mixture_si_sdr = compute_si_sdr(mixture, targets).clamp(min=floor).tolist()
    stream_of_talker = dict(_solve_assignment(-si_sdr))
    for talker, target in enumerate(targets):
        stream = stream_of_talker.get(talker)
        talker_si_sdr = floor if stream is None else float(si_sdr[talker, stream])
        score.add_values("si_sdr", talker_si_sdr)
        score.add_values("si_sdri", talker_si_sdr - mixture_si_sdr[talker])
        score.add_values("mixture_si_sdr", mixture_si_sdr[talker])
        if thorough:
            estimate = torch.zeros_like(target) if stream is None else streams[stream]
            for metric, value in compute_quality_metrics(estimate, target).items():
                score.add_values(metric, value)


def score_words(
    score: Score,
    references: list[str],
    hypotheses: list[str],
    doa_assignment: Assignment | None = None,
    normalizer: str = DEFAULT_NORMALIZER,
) -> None:
    """Add cpWER and CER under cpWER's assignment, and WER under `doa_assignment` if there is one."""
    references, hypotheses = normalize_transcripts(references, hypotheses, normalizer)
    error_count, word_count, score.text_pairs = count_cpwer_errors(references, hypotheses)
    score.add_percentage("cpwer", error_count, word_count)
    for pair in score.text_pairs:
        reference, hypothesis = (list("".join(text.split())) for text in pair)
        score.add_percentage("cer", compute_edit_distance(reference, hypothesis), len(reference))
    if doa_assignment is None:
        return
    reference_words = dict(enumerate(text.split() for text in references))
    hypothesis_words = dict(enumerate(text.split() for text in hypotheses))
    matched_errors = sum(
        compute_edit_distance(reference_words.pop(talker), hypothesis_words.pop(stream))
        for talker, stream in doa_assignment
    )
    unmatched_errors = sum(map(len, [*reference_words.values(), *hypothesis_words.values()]))
    score.add_percentage("wer", matched_errors + unmatched_errors, word_count)


def _compute_doa_errors(batch: Batch, output: Output, estimate: Directions) -> Tensor:
    """(batch, talker, slot) in degrees; for time-varying DOAs, the mean while the talker is active."""
    reference = batch.labels.make_oracle_directions(output.mixture, estimate.block_frames)
    errors = batch.array.compute_angular_distance(reference.azimuth[:, :, None], estimate.azimuth[:, None]).rad2deg()
    return (errors * reference.activity_logit.softmax(-1)[:, :, None]).sum(-1)


def _list_talkers(count: int, azimuth: Tensor | None, texts: list[str] | None) -> list[Talker]:
    return [
        Talker(None if azimuth is None else to_degrees(float(azimuth[index])), texts[index] if texts else None)
        for index in range(count)
    ]


@torch.no_grad()
def score_output(
    batch: Batch,
    output: Output,
    texts: list[str] | None,
    *,
    normalizer: str = DEFAULT_NORMALIZER,
    thorough: bool = False,
    is_blind: bool = False,
) -> list[Score]:
    """Score each example, given the decoded `texts` of all streams. Oracle DOAs are input, and so are not scored.

    `thorough` adds SDR, STOI and PESQ. `is_blind` says that the streams do not follow the order of the DOAs.
    """
    labels = batch.labels
    directions = output.directions
    streams = output.streams.waveform
    estimate = None if output.has_oracle_directions else directions
    has_doa = directions is None or directions.has_doa
    doa_errors = _compute_doa_errors(batch, output, estimate) if estimate is not None and has_doa else None
    mixtures = torch.einsum("bm,bms->bs", batch.array.reference, batch.waveform)
    talker_gaps = batch.array.compute_angular_distance(labels.azimuth[:, :, None], labels.azimuth[:, None]).rad2deg()
    reported_azimuth = batch.array.resolve_front_back(labels.azimuth)
    scores = []
    for index, (name, talker_count) in enumerate(zip(batch.names, labels.counts.tolist(), strict=True)):
        slots = [0] if directions is None else (directions.max_activity_logit[index] > 0).nonzero()[:, 0].tolist()
        references = labels.texts[index]
        hypotheses = None if texts is None else [texts[index * streams.shape[1] + slot] for slot in slots]
        has_azimuth = bool(labels.has_azimuth[index])
        reference_azimuth = reported_azimuth[index] if has_azimuth else None
        hypothesis_azimuth = directions.peak_azimuth[index, slots] if directions and has_doa and not is_blind else None
        score = Score(
            name,
            _list_talkers(talker_count, reference_azimuth, references),
            _list_talkers(len(slots), hypothesis_azimuth, hypotheses),
            slots,
        )
        doa_assignment = [(0, 0)] if has_doa and talker_count == len(slots) == 1 else None
        if estimate is not None:
            score.add_percentage("counted_right", len(slots) == talker_count, 1)
            if doa_errors is not None and has_azimuth:
                doa_assignment = score_doas(score, doa_errors[index, :talker_count, slots])
        elif output.has_oracle_directions and not is_blind:
            doa_assignment = [(slot, hypothesis) for hypothesis, slot in enumerate(slots)]
        if has_azimuth and talker_count > 1:
            score.conditions["gap"] = float(talker_gaps[index, :talker_count, :talker_count].sort().values[:, 1].min())
        if labels.targets is not None and labels.has_targets[index]:
            samples = slice(int(batch.lengths[index]))
            targets = labels.targets[index, :talker_count, samples]
            score_signals(score, streams[index, slots, samples], targets, mixtures[index, samples], thorough)
        if references is not None and hypotheses is not None:
            score_words(score, references, hypotheses, doa_assignment, normalizer)
        scores.append(score)
    return scores


def score_batch(
    model: JointModel,
    batch: Batch,
    *,
    normalizer: str = DEFAULT_NORMALIZER,
    oracle_directions: bool = False,
    doa_error: Tensor | None = None,
) -> list[Score]:
    """Run, decode and score. The last two parameters are those of `run_model`."""
    output = run_model(model, batch, oracle_directions, doa_error)
    texts = decode_streams(model, output.encoded)
    return score_output(batch, output, texts, normalizer=normalizer, is_blind=is_blind_separator(model))
