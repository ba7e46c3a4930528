"""The loss terms of the recognizer's heads."""

from collections.abc import Mapping

import torch
from torch import Tensor

from jointnet.recognize import Encoded, Head

BatchTokens = list[list[list[int]]]
"""Token IDs by example and talker. An example without a usable text has an empty list."""


def compute_recognition_losses(
    heads: Mapping[str, Head], encoded: Encoded, tokens: BatchTokens
) -> dict[str, tuple[Tensor, Tensor]]:
    """By head, each example's negative log-likelihood and token count. `encoded` is in the order of `tokens`."""
    stream_count = len(encoded.lengths)
    talker_count = stream_count // len(tokens)
    sequences = {
        example * talker_count + talker: sequence
        for example, example_tokens in enumerate(tokens)
        for talker, sequence in enumerate(example_tokens)
    }
    if not sequences:
        return {}
    device = encoded.features.device
    labelled = encoded if len(sequences) == stream_count else encoded.select(list(sequences))
    examples = torch.tensor([stream // talker_count for stream in sequences]).to(device, non_blocking=True)
    token_counts = torch.tensor([sum(map(len, example)) for example in tokens]).to(device, non_blocking=True)
    terms = {}
    for name, head in heads.items():
        losses = head.loss(labelled, list(sequences.values()))
        terms[name] = losses.new_zeros(len(tokens)).index_add(0, examples, losses), token_counts
    return terms
