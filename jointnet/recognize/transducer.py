"""The transducer head (RNN-T; Graves, 2012): a predictor, a joiner, batched greedy decoding and beam search."""

import math
from collections.abc import Sequence
from typing import Annotated, Literal

import torch
import torch.nn.functional as F
from pydantic import Field, NonNegativeFloat, PositiveInt
from torch import Tensor

from jointnet.layers import State, register
from jointnet.layers.linear import Linear
from jointnet.recognize.interface import Encoded, Head, Tokens, pad_tokens
from jointnet.recognize.joiner import Joiner
from jointnet.recognize.predictors import LstmPredictor, StatelessPredictor
from jointnet.recognize.search import PRUNING_MARGIN, Beam, Hypothesis, merge_hypothesis
from jointnet.recognize.tokens import BLANK
from jointnet.recognize.transducer_loss import compute_additive_loss, compute_exact_loss, compute_pruned_loss
from jointnet.recognize.words import Emission
from jointnet.spatial.control import repeat_while
from jointnet.spatial.numerics import ceil_divide, make_length_mask

ADDITIVE_LOSS_WEIGHT = 0.5
GREEDY_WINDOW_FRAMES = 8
"""Greedy decoding evaluates the joiner on this many frames at once, since most frames emit a blank."""

PredictorCache = dict[tuple[int, ...], tuple[Tensor, Tensor]]
"""Maps a token prefix to the predictor's projected output and state."""


@register("head", "transducer")
class TransducerHead(Head):
    """With `prune`, the joiner is trained on that many tokens per frame, selected by an auxiliary additive joiner.

    Decoding emits at most `max_symbols` tokens per frame. `fast_emit` scales the gradient of label transitions by
    1 + `fast_emit`, which reduces the emission latency of a streaming model (FastEmit; Yu et al., 2021).
    """

    def __init__(
        self,
        width: PositiveInt = 320,
        predictor: Literal["stateless", "lstm"] = "stateless",
        context: PositiveInt = 2,
        prune: Annotated[int, Field(ge=2)] | None = None,
        max_symbols: PositiveInt = 8,
        fast_emit: NonNegativeFloat = 0.0,
        *,
        inputs: int,
        vocabulary: int,
    ) -> None:
        super().__init__()
        self.prune = prune
        self.max_symbols = max_symbols
        self.predictor = (
            LstmPredictor(vocabulary, width) if predictor == "lstm" else StatelessPredictor(vocabulary, width, context)
        )
        self.project_frames = Linear(inputs, width)
        self.project_states = Linear(width, width)
        self.joiner = Joiner(width, vocabulary, fast_emit)
        if prune:
            self.frame_logits = Linear(inputs, vocabulary)
            self.state_logits = Linear(width, vocabulary)

    def count_required_frames(self, tokens: Sequence[int]) -> int:
        return ceil_divide(len(tokens), min(self.max_symbols, self.prune - 1) if self.prune else self.max_symbols)

    def loss(self, encoded: Encoded, tokens: Tokens) -> Tensor:
        targets, target_lengths = pad_tokens(tokens, encoded.features.device)
        predictions, _ = self.predictor(F.pad(targets, (1, 0), value=BLANK))
        frames = self.project_frames(encoded.features)
        states = self.project_states(predictions)
        labels = (targets, encoded.lengths, target_lengths)
        if self.prune is None:
            return compute_exact_loss(self.joiner, frames, states, *labels)
        auxiliary_loss, occupancy = compute_additive_loss(
            self.frame_logits(encoded.features), self.state_logits(predictions), *labels
        )
        main_loss = compute_pruned_loss(self.joiner, frames, states, *labels, occupancy, self.prune)
        return main_loss + ADDITIVE_LOSS_WEIGHT * auxiliary_loss

    def _step_predictor(self, tokens: Tensor, predictor_state: Tensor | None) -> tuple[Tensor, Tensor]:
        predictions, predictor_state = self.predictor(tokens[:, None], predictor_state)
        return self.project_states(predictions[:, 0]), predictor_state

    def _decode_greedily(self, encoded: Encoded, state: State) -> tuple[list[Tensor], State]:
        """Advance every stream, per step, to its next token or past `GREEDY_WINDOW_FRAMES` blanks.

        Returns the tokens, their frame indices and their probabilities, each (stream, step), and the state.
        """
        frames = self.project_frames(encoded.features)
        stream_count, frame_count, _ = frames.shape
        device = frames.device
        frame_mask = make_length_mask(encoded.lengths, frame_count + GREEDY_WINDOW_FRAMES, device)
        streams = torch.arange(stream_count, device=device)
        window_offsets = torch.arange(GREEDY_WINDOW_FRAMES, device=device)
        frames = F.pad(frames, (0, 0, 0, GREEDY_WINDOW_FRAMES))

        def step(carry: tuple[Tensor, ...]) -> tuple[tuple[Tensor, ...], list[Tensor], Tensor]:
            frame_index, symbol_count, prediction, predictor_state = carry
            window = (streams[:, None], frame_index[:, None] + window_offsets)
            logits = self.joiner(frames[window], prediction[:, None])
            window_tokens = logits.argmax(-1).masked_fill(~frame_mask[window], BLANK)
            has_token, offset = (window_tokens != BLANK).max(-1)
            token = window_tokens[streams, offset]
            outputs = [token, frame_index + offset, logits[streams, offset].float().softmax(-1).amax(-1)]
            symbol_count = torch.where(has_token, torch.where(offset == 0, symbol_count, 0) + 1, 0)
            advance = torch.where(has_token, offset, GREEDY_WINDOW_FRAMES) + (symbol_count == self.max_symbols)
            frame_index = (frame_index + advance).clamp(max=frame_count)
            next_prediction, next_state = self._step_predictor(token, predictor_state)
            prediction = torch.where(has_token[:, None], next_prediction, prediction)
            state_mask = has_token.view(-1, *[1] * (predictor_state.ndim - 1))
            predictor_state = torch.where(state_mask, next_state, predictor_state)
            carry = (frame_index, symbol_count % self.max_symbols, prediction, predictor_state)
            return carry, outputs, frame_mask[streams, frame_index].any()

        state = state or self._step_predictor(torch.full((stream_count,), BLANK, device=device), None)
        carry, outputs = repeat_while(step, (torch.zeros_like(streams), torch.zeros_like(streams), *state))
        return [output.T for output in outputs], carry[2:]

    @torch.no_grad()
    def emit(self, encoded: Encoded, state: State = None) -> tuple[list[list[Emission]], State]:
        """Decode greedily. The state is the predictor's last output and its own state."""
        outputs, state = self._decode_greedily(encoded, state)
        emissions = []
        for tokens, frames, probabilities in zip(*(output.tolist() for output in outputs), strict=True):
            steps = map(Emission, tokens, frames, [frame + 1 for frame in frames], probabilities)
            emissions.append([emission for emission in steps if emission.token != BLANK])
        return emissions, state

    def best_tokens(self, encoded: Encoded, state: State = None) -> tuple[Tensor, State]:
        outputs, state = self._decode_greedily(encoded, state)
        return outputs[0], state

    def _predict_cached(self, hypotheses: Sequence[Hypothesis], cache: PredictorCache) -> Tensor:
        """Return the predictor outputs (hypothesis, width), running the predictor only for prefixes not in `cache`."""
        if prefixes := [hypothesis.tokens for hypothesis in hypotheses if hypothesis.tokens not in cache]:
            states = torch.cat([cache[prefix[:-1]][1] for prefix in prefixes])
            last_tokens = torch.tensor([prefix[-1] for prefix in prefixes], device=states.device)
            predictions, states = self._step_predictor(last_tokens, states)
            cache.update(zip(prefixes, zip(predictions.split(1), states.split(1), strict=True), strict=True))
        return torch.cat([cache[hypothesis.tokens][0] for hypothesis in hypotheses])

    @torch.no_grad()
    def search_stream(self, features: Tensor, beam: Beam) -> list[Emission]:
        """Time-synchronous beam search. Within a frame, a hypothesis is extended while it could enter the beam."""
        hypotheses = [Hypothesis()]
        cache: PredictorCache = {(): self._step_predictor(torch.full((1,), BLANK, device=features.device), None)}
        for frame_index, frame in enumerate(self.project_frames(features)):
            advanced: dict[tuple[int, ...], Hypothesis] = {}
            active = hypotheses
            for symbol_count in range(self.max_symbols + 1):
                scores = self.joiner(frame, self._predict_cached(active, cache)).float().log_softmax(-1)
                for parent, log_prob in zip(active, scores[:, BLANK].tolist(), strict=True):
                    merge_hypothesis(advanced, parent._replace(acoustic=parent.acoustic + log_prob))
                hypotheses = beam.prune(advanced.values())
                worst_score = hypotheses[-1].score if len(hypotheses) == beam.size else -math.inf
                threshold = max(hypotheses[0].score - PRUNING_MARGIN, worst_score)
                top_scores, top_indices = scores[:, 1:].topk(min(beam.size, scores.shape[1] - 1))
                active = beam.prune(
                    beam.extend(parent, index + 1, frame_index, log_prob)
                    for parent, indices, log_probs in zip(
                        active, top_indices.tolist(), top_scores.tolist(), strict=True
                    )
                    for index, log_prob in zip(indices, log_probs, strict=True)
                    if parent.score + log_prob > threshold and symbol_count < self.max_symbols
                )
                if not active:
                    break
        return beam.select_best(hypotheses)
