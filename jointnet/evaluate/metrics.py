"""SI-SDR and cpWER."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from meeteval.wer import cp_word_error_rate
from torch import Tensor

from jointnet.data.text_normalizers import DEFAULT_NORMALIZER, NORMALIZERS
from jointnet.evaluate.numerals import match_numerals
from jointnet.spatial.numerics import make_safe_denominator

SI_SDR_EPSILON = 1e-6


def _compute_safe_norm(waveform: Tensor) -> Tensor:
    return make_safe_denominator(waveform.square().sum(-1)).sqrt()


def compute_si_sdr(estimate: Tensor, target: Tensor) -> Tensor:
    """Scale-invariant signal-to-distortion ratio over the last axis (Le Roux et al., 2019), within ±60 dB."""
    cosine = (estimate * target).sum(-1) / (_compute_safe_norm(estimate) * _compute_safe_norm(target))
    target_fraction = cosine.square().clamp(max=1)
    return 10 * torch.log10((target_fraction + SI_SDR_EPSILON) / (1 - target_fraction + SI_SDR_EPSILON))


class WordErrors(NamedTuple):
    error_count: int
    word_count: int
    """Of the references."""
    pairs: list[tuple[str, str]]
    """The (reference, hypothesis) texts under the best assignment, with "" for an unmatched side."""


def normalize_transcripts(
    references: Sequence[str], hypotheses: Sequence[str], normalizer: str
) -> tuple[list[str], list[str]]:
    """Apply the named normalizer to both sides. The default one also matches the hypotheses' numerals."""
    references = list(map(NORMALIZERS[normalizer], references))
    hypotheses = list(map(NORMALIZERS[normalizer], hypotheses))
    if normalizer == DEFAULT_NORMALIZER:
        hypotheses = [match_numerals(hypothesis, references) for hypothesis in hypotheses]
    return references, hypotheses


def count_cpwer_errors(references: list[str], hypotheses: list[str]) -> WordErrors:
    """cpWER's counts for normalized texts, one per talker and per stream. A missing stream counts as deletions."""
    references = references or [""]
    hypotheses = hypotheses or [""]
    result = cp_word_error_rate(references, hypotheses, reference_sort=False, hypothesis_sort=False)
    pairs = [
        ("" if talker is None else references[int(talker)], "" if stream is None else hypotheses[int(stream)])
        for talker, stream in result.assignment
    ]
    return WordErrors(result.errors, result.length, pairs)


def count_word_errors(
    references: Sequence[str], hypotheses: Sequence[str], normalizer: str = DEFAULT_NORMALIZER
) -> WordErrors:
    """`count_cpwer_errors` for texts that are not normalized yet."""
    return count_cpwer_errors(*normalize_transcripts(references, hypotheses, normalizer))
