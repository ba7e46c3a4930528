"""Attributing errors to stages: scores with oracle DOAs or activity, with oracle signals, and with perturbed DOAs."""

import math
from collections import defaultdict
from typing import Any

import torch

from jointnet.data import Batch
from jointnet.evaluate.aggregation import Score, summarize_scores
from jointnet.evaluate.scoring import score_batch, score_words
from jointnet.model import JointModel
from jointnet.spatial import Signal

INJECTED_ERRORS_DEGREES = (0, 2, 5, 10, 20, 40)
INJECTION_EXAMPLE_COUNT = 64
"""About this many examples are scored with injected errors, spread evenly over the batches."""
SUMMARY_KEYS = ("cpwer", "wer", "cer", "si_sdr", "si_sdri", "examples")


def _summarize_briefly(scores: list[Score]) -> dict[str, Any]:
    summary = summarize_scores(scores)
    return {key: summary[key] for key in SUMMARY_KEYS}


class OracleAnalysis:
    """Accumulates batches, of `example_count` examples in all. An oracle is reported only if all have its labels."""

    def __init__(self, model: JointModel, example_count: int, normalizer: str) -> None:
        self._model = model
        self._example_count = example_count
        self._normalizer = normalizer
        self._oracle_scores: dict[str, list[Score]] = defaultdict(list)
        self._injection_scores: dict[int, list[Score]] = defaultdict(list)
        self._processed_count = 0

    def _score_with_doa_error(self, batch: Batch, degrees: float) -> list[Score]:
        """The sign of each talker's error is random, and the same for all `degrees`."""
        generator = torch.Generator().manual_seed(self._processed_count)
        signs = 2 * torch.randint(2, batch.labels.azimuth.shape, generator=generator).to(self._model.device) - 1
        doa_error = signs * math.radians(degrees)
        return score_batch(self._model, batch, normalizer=self._normalizer, oracle_directions=True, doa_error=doa_error)

    @torch.no_grad()
    def _score_target_signals(self, batch: Batch) -> list[Score]:
        recognizer = self._model.recognizer
        targets = batch.labels.targets
        assert recognizer is not None and targets is not None
        talker_count = targets.shape[1]
        lengths = batch.lengths.repeat_interleave(talker_count)
        encoded, _ = recognizer(Signal(targets.flatten(0, 1), lengths, self._model.description.stft))
        texts = recognizer.decode(encoded)
        scores = [Score(name) for name in batch.names]
        for index, (score, references) in enumerate(zip(scores, batch.labels.texts, strict=True)):
            if references is not None:
                hypotheses = texts[index * talker_count :][: len(references)]
                identity = [(talker, talker) for talker in range(len(references))]
                score_words(score, references, hypotheses, identity, self._normalizer)
        return scores

    def add_batch(self, batch: Batch) -> None:
        labels = batch.labels
        if self._model.is_blind:
            if self._model.extractors and labels.has_targets.all():
                self._oracle_scores["activity"] += score_batch(
                    self._model, batch, normalizer=self._normalizer, oracle_directions=True
                )
        elif self._model.extractors and labels.has_azimuth.all():
            exact_scores = self._score_with_doa_error(batch, 0)
            self._oracle_scores["directions"] += exact_scores
            injection_quota = INJECTION_EXAMPLE_COUNT * self._processed_count / self._example_count
            if len(self._injection_scores[0]) <= injection_quota:
                for degrees in INJECTED_ERRORS_DEGREES:
                    scores = self._score_with_doa_error(batch, degrees) if degrees else exact_scores
                    self._injection_scores[degrees] += scores
        if self._model.recognizer is not None and labels.targets is not None and labels.has_targets.all():
            self._oracle_scores["signals"] += self._score_target_signals(batch)
        self._processed_count += len(batch.names)

    def summarize(self) -> dict[str, Any]:
        """The `oracle` and `direction_error` sections of results.json."""
        return {
            "oracle": {
                name: _summarize_briefly(scores)
                for name, scores in self._oracle_scores.items()
                if len(scores) == self._processed_count
            },
            "direction_error": {
                str(degrees): _summarize_briefly(scores) for degrees, scores in self._injection_scores.items()
            },
        }
