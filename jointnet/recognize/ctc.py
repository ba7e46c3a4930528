"""Connectionist temporal classification (CTC; Graves et al., 2006)."""

import math
from collections.abc import Sequence
from itertools import groupby, pairwise

import torch
import torch.nn.functional as F
from torch import Tensor

from jointnet.layers import State, register
from jointnet.layers.linear import Linear
from jointnet.recognize.interface import Encoded, Head, Tokens, pad_tokens
from jointnet.recognize.search import PRUNING_MARGIN, Beam, Hypothesis, merge_hypothesis
from jointnet.recognize.tokens import BLANK
from jointnet.recognize.words import Emission
from jointnet.spatial.numerics import make_length_mask


def _decode_best_path(log_probs: Tensor, lengths: Tensor, previous_token: Tensor | None) -> tuple[Tensor, Tensor]:
    """Return the best path (stream, frame) with repeats replaced by blanks, and its last token (stream, 1)."""
    path = log_probs.argmax(-1)
    shifted = F.pad(path, (1, 0), value=BLANK) if previous_token is None else torch.cat([previous_token, path], 1)
    is_new = (path != shifted[:, :-1]) & make_length_mask(lengths, path.shape[1], path.device)
    return torch.where(is_new, path, BLANK), shifted.gather(1, lengths[:, None].to(path.device))


class Ctc(Head):
    """A CTC head without parameters, for an encoder whose output is already logits."""

    def forward(self, encoded: Encoded) -> Tensor:
        """Compute log-probabilities (stream, frame, token)."""
        return encoded.features.float().log_softmax(-1)

    def count_required_frames(self, tokens: Sequence[int]) -> int:
        return len(tokens) + sum(token == next_token for token, next_token in pairwise(tokens))

    def loss(self, encoded: Encoded, tokens: Tokens) -> Tensor:
        targets, target_lengths = pad_tokens(tokens, encoded.features.device)
        log_probs = self(encoded).transpose(0, 1)
        return F.ctc_loss(log_probs, targets, encoded.lengths, target_lengths, BLANK, reduction="none")

    @torch.no_grad()
    def emit(self, encoded: Encoded, state: State = None) -> tuple[list[list[Emission]], State]:
        """Decode greedily. A token's probability is its maximum over its frames; the state is the last token."""
        log_probs = self(encoded)
        collapsed, state = _decode_best_path(log_probs, encoded.lengths, state)
        path_log_probs, paths = log_probs.max(-1)
        emissions = []
        for length, tokens, path, scores in zip(
            encoded.lengths.tolist(), collapsed.tolist(), paths.tolist(), path_log_probs.tolist(), strict=True
        ):
            runs = (list(frames) for _, frames in groupby(range(length), path.__getitem__))
            spans = ((run[0], run[-1] + 1) for run in runs if tokens[run[0]] != BLANK)
            emissions.append(
                [Emission(tokens[start], start, end, math.exp(max(scores[start:end]))) for start, end in spans]
            )
        return emissions, state

    def best_tokens(self, encoded: Encoded, state: State = None) -> tuple[Tensor, State]:
        return _decode_best_path(self(encoded), encoded.lengths, state)

    @torch.no_grad()
    def search_stream(self, features: Tensor, beam: Beam) -> list[Emission]:
        """Run prefix beam search. `blank_scores` holds the log-probability of each prefix's paths that end in blank."""
        log_probs = self(Encoded(features[None], torch.tensor([len(features)])))[0].cpu()
        top_log_probs, top_tokens = log_probs.topk(min(beam.size + 1, log_probs.shape[1]))
        prefixes = [Hypothesis()]
        blank_scores = {Hypothesis().tokens: 0.0}
        for frame, (scores, tokens) in enumerate(zip(top_log_probs.tolist(), top_tokens.tolist(), strict=True)):
            threshold = scores[0] - PRUNING_MARGIN
            candidates = [(token, score) for token, score in zip(tokens, scores, strict=True) if score > threshold]
            merged: dict[tuple[int, ...], Hypothesis] = {}
            next_blank_scores = {}
            for prefix in prefixes:
                blank_score = blank_scores.get(prefix.tokens, -math.inf)
                for token, log_prob in candidates:
                    if token == BLANK:
                        next_blank_scores[prefix.tokens] = prefix.acoustic + log_prob
                        merge_hypothesis(merged, prefix._replace(acoustic=prefix.acoustic + log_prob))
                    elif prefix.tokens[-1:] != (token,):
                        merge_hypothesis(merged, beam.extend(prefix, token, frame, log_prob))
                    else:  # A repeated token extends the prefix only after a blank.
                        if blank_score < prefix.acoustic:
                            non_blank_score = prefix.acoustic + math.log(-math.expm1(blank_score - prefix.acoustic))
                            merge_hypothesis(merged, prefix._replace(acoustic=non_blank_score + log_prob))
                        if blank_score > -math.inf:
                            blank_prefix = prefix._replace(acoustic=blank_score)
                            merge_hypothesis(merged, beam.extend(blank_prefix, token, frame, log_prob))
            prefixes = beam.prune(merged.values())
            blank_scores = next_blank_scores
        return beam.select_best(prefixes)


@register("head", "ctc")
class CtcHead(Ctc):
    """A CTC head with a linear output layer, from `inputs` encoder channels to `vocabulary` tokens."""

    def __init__(self, *, inputs: int, vocabulary: int) -> None:
        super().__init__()
        self.output = Linear(inputs, vocabulary)

    def forward(self, encoded: Encoded) -> Tensor:
        return self.output(encoded.features).float().log_softmax(-1)
