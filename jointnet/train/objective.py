"""One forward pass, one PIT permutation, and every loss term that has a weight."""

import logging
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from jointnet.data import Batch, Labels
from jointnet.evaluate.scoring import is_blind_separator
from jointnet.layers.registry import COMPONENTS
from jointnet.model import JointModel
from jointnet.recognize import Encoded, Head
from jointnet.spatial import Directions
from jointnet.train import pit
from jointnet.train.losses import BUILTIN_TERMS, DOA_TERMS, SIGNAL_TERMS, Step
from jointnet.train.losses.activity_targets import ActivityTargets
from jointnet.train.losses.doa_targets import DoaTargets
from jointnet.train.losses.recognition import BatchTokens, compute_recognition_losses

log = logging.getLogger(__name__)

MAX_TEXT_WARNINGS = 10


def _check_frame_count(heads: list[Head], tokens: list[list[int]], frame_count: int) -> str | None:
    """Why one of `heads` has no loss for one of the `tokens` sequences on `frame_count` frames, or None."""
    min_frame_count = max(head.count_required_frames(sequence) for head in heads for sequence in tokens)
    max_frame_count = min(head.max_loss_frames for head in heads)
    if frame_count < min_frame_count:
        return f"its text needs {min_frame_count} frames and its audio gives {frame_count}"
    if frame_count > max_frame_count:
        return f"its audio gives {frame_count} frames and the recognizer's loss allows {max_frame_count}"
    return None


def _add_registered_terms(
    terms: dict[str, tuple[Tensor, Tensor]], names: list[str], step: Step
) -> dict[str, tuple[Tensor, Tensor]]:
    """Return `terms` and those of `names` that apply. `torch.compile` traces this function as one graph."""
    return terms | {name: term for name in names if (term := COMPONENTS["loss"][name](step)) is not None}


class Objective:
    """Computes the loss terms of a batch, without host synchronization.

    An example's permutation is determined by the first kind of term that has a weight and labels: DOA, signal,
    plugin, text. So a label that no weighted term reads cannot leak in through the permutation.
    """

    def __init__(self, model: JointModel, weights: Mapping[str, float]) -> None:
        self.model = model
        available_terms = {*COMPONENTS["loss"], *(() if model.recognizer is None else model.recognizer.heads)}
        if model.localizer is not None and not model.localizer.needs_geometry:
            available_terms -= DOA_TERMS | {"choice", "uniform"}
        self.weights = {name: weight for name, weight in weights.items() if weight and name in available_terms}
        self.disabled_terms: set[str] = set()
        """The terms whose schedule is at 0 in this step. Their labels are not read."""
        self.excluded_text_count = 0
        """How many examples have been excluded from the recognition loss."""

    @property
    def terms(self) -> list[str]:
        """The names of the terms that have a weight in this step."""
        return [name for name in self.weights if name not in self.disabled_terms]

    @property
    def heads(self) -> dict[str, Head]:
        """The recognizer's heads among `terms`, in the recognizer's order."""
        recognizer = self.model.recognizer
        if recognizer is None:
            return {}
        return {name: recognizer.head(name) for name in recognizer.heads if name in self.terms}

    def __call__(self, batch: Batch) -> dict[str, tuple[Tensor, Tensor]]:
        """By name, each example's unweighted summed loss and label count, for the terms that apply."""
        is_assigned = self._find_assigned_examples(batch.labels)
        step = self._run_model(batch, is_assigned)
        encoded = step.output.encoded
        tokens = self._tokenize_texts(batch, encoded)
        permutation = self._resolve_permutation(step, tokens, batch.labels.counts * ~is_assigned)
        if permutation is not None:
            step = Step(step.output, pit.permute_labels(batch.labels, permutation), step.slots)
            encoded = encoded and pit.sort_streams_by_talker(encoded, permutation)
        heads = self.heads
        terms = {} if encoded is None else compute_recognition_losses(heads, encoded, tokens)
        if terms:
            losses, token_counts = next(iter(terms.values()))
            step = replace(step, recognition_loss=(losses.detach(), token_counts))
        return _add_registered_terms(terms, [name for name in self.terms if name not in heads], step)

    def _find_assigned_examples(self, labels: Labels) -> Tensor:
        """(batch,) on the host: the examples whose streams follow their DOA or activity labels, and so need no PIT."""
        if self.model.localizer is not None and not self.model.localizer.needs_geometry:
            return labels.has_targets & ("vad" in self.terms)
        if self.model.localizer is not None:
            return labels.has_azimuth & (not DOA_TERMS.isdisjoint(self.terms))
        # PIT would let a steered extractor learn to output another talker than the one that it is steered to.
        has_regions = isinstance(labels.beamwidth, Tensor)
        return labels.has_azimuth & (has_regions or not is_blind_separator(self.model))

    def _run_model(self, batch: Batch, is_assigned: Tensor) -> Step:
        labels = batch.labels
        mixture = self.model.mixture(batch.waveform, batch.array, batch.lengths)
        doa_targets = DoaTargets(labels, mixture)
        slots = None
        activity_targets = None

        def select_slots(candidates: Directions | None) -> Directions:
            nonlocal slots, activity_targets
            if candidates is None:
                return labels.make_oracle_directions(mixture, self.model.oracle_block_frames)
            compute_costs: Callable[[Directions], Tensor] = doa_targets.compute_divergence
            if not candidates.has_doa and is_assigned.any():
                activity_targets = ActivityTargets(labels, mixture, candidates)
                compute_costs = activity_targets.compute_costs
            slots = pit.assign_slots(candidates, labels, compute_costs, is_assigned)
            return candidates.select(slots).with_presence(labels.present)

        output, _ = self.model(mixture, choose=select_slots, recognize=bool(self.heads) and any(labels.texts))
        return Step(output, labels, slots, doa_targets=doa_targets, activity_targets=activity_targets)

    def _tokenize_texts(self, batch: Batch, encoded: Encoded | None) -> BatchTokens:
        """Texts that a head cannot learn from are excluded, counted and logged."""
        if self.model.recognizer is None or encoded is None:
            return [[] for _ in batch.names]
        tokenizer = self.model.recognizer.tokenizer
        heads = list(self.heads.values())
        frame_counts = encoded.lengths.view(len(batch.names), -1)[:, 0].tolist()
        batch_tokens: BatchTokens = []
        for name, texts, frame_count in zip(batch.names, batch.labels.texts, frame_counts, strict=True):
            tokens = [tokenizer.encode(text) for text in texts or []]
            cause = _check_frame_count(heads, tokens, frame_count) if tokens else None
            if not all(tokens) or tokenizer.find_missing_characters(" ".join(texts or [])):
                cause = cause or "one of its texts has no words, or characters outside the vocabulary"
            if cause:
                self.excluded_text_count += 1
                if self.excluded_text_count <= MAX_TEXT_WARNINGS:
                    log.warning("%s: left out of the recognition loss, as %s", name, cause)
            batch_tokens.append([] if cause else tokens)
        return batch_tokens

    def _resolve_permutation(self, step: Step, tokens: BatchTokens, permutable_counts: Tensor) -> Tensor | None:
        """(batch, stream): each stream's talker, or None if no example needs PIT."""
        needs_pit = permutable_counts > 1
        if not needs_pit.any():
            return None
        labels = step.labels
        use_signals = needs_pit & labels.has_targets & (not SIGNAL_TERMS.isdisjoint(self.terms))
        needs_other_terms = needs_pit & ~use_signals
        use_texts = needs_other_terms & torch.tensor([bool(example_tokens) for example_tokens in tokens])
        plugin_terms = [name for name in self.terms if name in COMPONENTS["loss"] and name not in BUILTIN_TERMS]
        search = pit.PermutationSearch(permutable_counts, labels.azimuth.shape[1], labels.azimuth.device)
        if step.output.encoded is not None and use_texts.any():
            head = next(iter(self.heads.values()))
            examples = use_texts.nonzero()[:, 0].tolist()
            search.set_pairwise_costs(pit.compute_text_costs(head, step.output.encoded, tokens, examples), use_texts)
        if plugin_terms and needs_other_terms.any():
            search.set_cost_function(partial(self._compute_plugin_costs, plugin_terms, step))
        if labels.targets is not None and use_signals.any():
            search.set_pairwise_costs(
                pit.compute_signal_costs(step.output.streams.waveform, labels.targets), use_signals
            )
        return search.find_best()

    def _compute_plugin_costs(self, names: list[str], step: Step, permutation: Tensor) -> Tensor:
        """(batch,): the weighted sum of the plugin terms `names`, each per label, under `permutation`."""
        permuted_step = Step(step.output, pit.permute_labels(step.labels, permutation), step.slots)
        costs = torch.zeros(len(permutation), device=permutation.device)
        for name in names:
            if (term := COMPONENTS["loss"][name](permuted_step)) is not None:
                losses, label_counts = term
                costs += self.weights[name] * losses.detach() / label_counts.to(costs.device).clamp(min=1)
        return costs
