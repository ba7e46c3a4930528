"""A Transformer decoder (Vaswani et al., 2017) as a head. The blank is both the start and the end token."""

import math
from collections.abc import Sequence
from typing import Annotated

import torch
import torch.nn.functional as F
from pydantic import Field, PositiveInt
from torch import Tensor, nn

from jointnet.layers import State, register
from jointnet.layers.linear import Linear
from jointnet.recognize.interface import Encoded, Head, Tokens, pad_tokens
from jointnet.recognize.search import Beam, Hypothesis, Search
from jointnet.recognize.tokens import BLANK, Vocabulary
from jointnet.recognize.words import Emission
from jointnet.spatial.numerics import make_length_mask
from jointnet.utils.errors import UserError


def _add_positional_encoding(values: Tensor, start: int = 0) -> Tensor:
    """Add sinusoidal encodings to `values` (stream, step, width), whose first step has position `start`."""
    step_count, width = values.shape[1:]
    frequencies = 10000 ** -torch.linspace(0, 1, width // 2, device=values.device)
    angles = torch.arange(start, start + step_count, device=values.device)[:, None] * frequencies
    return values + torch.cat([angles.sin(), angles.cos()], -1)


class _DecoderLayer(nn.Module):
    """Pre-norm self-attention (`own`), cross-attention (`source`) and feed-forward blocks."""

    def __init__(self, width: int, head_count: int, dropout: float) -> None:
        super().__init__()
        self.own = nn.MultiheadAttention(width, head_count, dropout, batch_first=True)
        self.source = nn.MultiheadAttention(width, head_count, dropout, batch_first=True)
        self.own_norm = nn.LayerNorm(width)
        self.source_norm = nn.LayerNorm(width)
        self.dropout = nn.Dropout(dropout)
        self.feed_forward = nn.Sequential(
            nn.LayerNorm(width), Linear(width, 4 * width), nn.SiLU(), Linear(4 * width, width)
        )

    def forward(
        self, hidden: Tensor, memory: Tensor, padding_mask: Tensor | None, cache: Tensor | None
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Process whole sequences, or with `cache` one token. Returns the output, cache and cross-attention weights."""
        queries = self.own_norm(hidden)
        keys = queries if cache is None else torch.cat([cache, queries], 1)
        future_mask = torch.ones(queries.shape[1], keys.shape[1], dtype=torch.bool, device=hidden.device)
        future_mask = future_mask.triu(1 + keys.shape[1] - queries.shape[1])
        hidden = hidden + self.dropout(self.own(queries, keys, keys, attn_mask=future_mask, need_weights=False)[0])
        # In beam search, the queries of all hypotheses form one sequence, so that `memory` is projected only once.
        queries = self.source_norm(hidden).reshape(len(memory), -1, hidden.shape[-1])
        attended, attention_weights = self.source(queries, memory, memory, padding_mask)
        hidden = hidden + self.dropout(attended).view_as(hidden)
        return hidden + self.dropout(self.feed_forward(hidden)), keys, attention_weights


@register("head", "attention")
class AttentionHead(Head):
    """`smoothing` is the label-smoothing coefficient. This head decodes whole utterances only."""

    carries_state = False

    def __init__(
        self,
        width: PositiveInt = 96,
        layers: PositiveInt = 2,
        attention_heads: PositiveInt = 4,
        smoothing: Annotated[float, Field(ge=0, lt=1)] = 0.1,
        dropout: Annotated[float, Field(ge=0, lt=1)] = 0.1,
        *,
        inputs: int,
        vocabulary: int,
    ) -> None:
        super().__init__()
        if width % math.lcm(2, attention_heads):
            raise UserError(
                f"model.recognizer.heads: width={width} must be even and a multiple of "
                f"attention_heads={attention_heads}."
            )
        self.smoothing = smoothing
        self.embedding = nn.Embedding(vocabulary, width)
        self.project = Linear(inputs, width)
        nn.init.normal_(self.embedding.weight, std=0.2)  # A larger embedding would dominate the cross-attention output.
        self.layers = nn.ModuleList(_DecoderLayer(width, attention_heads, dropout) for _ in range(layers))
        self.output = nn.Sequential(nn.LayerNorm(width), Linear(width, vocabulary))

    def count_required_frames(self, tokens: Sequence[int]) -> int:
        return len(tokens)

    def _run_decoder(
        self, tokens: Tensor, memory: Tensor, padding_mask: Tensor | None = None, caches: Sequence[Tensor] = ()
    ) -> tuple[Tensor, list[Tensor], Tensor]:
        """Return the logits, the layers' updated caches, and the last layer's cross-attention weights."""
        hidden = _add_positional_encoding(self.embedding(tokens), caches[0].shape[1] if caches else 0)
        next_caches = []
        for index, layer in enumerate(self.layers):
            hidden, cache, attention_weights = layer(hidden, memory, padding_mask, caches[index] if caches else None)
            next_caches.append(cache)
        return self.output(hidden).float(), next_caches, attention_weights

    def loss(self, encoded: Encoded, tokens: Tokens) -> Tensor:
        device = encoded.features.device
        memory = _add_positional_encoding(self.project(encoded.features))
        targets, target_lengths = pad_tokens([[*sequence, BLANK] for sequence in tokens], device)
        padding_mask = ~make_length_mask(encoded.lengths, memory.shape[1], device)
        logits = self._run_decoder(F.pad(targets[:, :-1], (1, 0), value=BLANK), memory, padding_mask)[0]
        losses = F.cross_entropy(logits.mT, targets, reduction="none", label_smoothing=self.smoothing)
        return (losses * make_length_mask(target_lengths, targets.shape[1], device)).sum(1)

    def emit(self, encoded: Encoded, state: State = None) -> tuple[list[list[Emission]], State]:
        return self.search(encoded, Beam(Search(), Vocabulary())), None

    @torch.no_grad()
    def search_stream(self, features: Tensor, beam: Beam) -> list[Emission]:
        """A token is aligned with the frame of maximum cross-attention, but never before the previous token."""
        memory = _add_positional_encoding(self.project(features[None]))
        active = [Hypothesis()]
        finished: list[Hypothesis] = []
        caches: list[Tensor] = []
        for _ in range(len(features) + 1):
            last_tokens = torch.tensor([parent.tokens[-1:] or (BLANK,) for parent in active], device=features.device)
            logits, caches, attention_weights = self._run_decoder(last_tokens, memory, caches=caches)
            top_log_probs, top_tokens = logits[:, 0].log_softmax(-1).topk(min(beam.size, logits.shape[-1]))
            peak_frames = attention_weights[0].argmax(-1)
            parent_indices = {parent.tokens: index for index, parent in enumerate(active)}
            extended = []
            for parent, tokens, log_probs, peak_frame in zip(
                active, top_tokens.tolist(), top_log_probs.tolist(), peak_frames.tolist(), strict=True
            ):
                frame = max(peak_frame, parent.emissions[-1].start) if parent.emissions else peak_frame
                for token, log_prob in zip(tokens, log_probs, strict=True):
                    if token == BLANK:
                        finished.append(beam.finish(parent._replace(acoustic=parent.acoustic + log_prob)))
                    else:
                        extended.append(beam.extend(parent, token, frame, log_prob))
            active = beam.prune(extended)
            finished = beam.prune(finished)
            if not active or (finished and finished[0].score >= active[0].score):
                break
            cache_indices = [parent_indices[hypothesis.tokens[:-1]] for hypothesis in active]
            caches = [cache[cache_indices] for cache in caches]
        return list(finished[0].emissions) if finished else beam.select_best(active)
