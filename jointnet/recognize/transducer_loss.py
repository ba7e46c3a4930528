"""The exact and the pruned transducer loss. Neither allocates a (stream, frame, token, vocabulary) tensor.

`frames` is (stream, frame, width), `states` is (stream, token + 1, width) and `targets` is (stream, token).
`frame_counts` and `token_counts` are (stream,), on the CPU. A lattice has a row per state and a column per frame.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from jointnet.recognize.joiner import Joiner, LatticeNodes
from jointnet.recognize.lattice import FORBIDDEN_LOG_PROB, compute_lattice_loss
from jointnet.recognize.tokens import BLANK
from jointnet.spatial.numerics import full_precision, make_length_mask

CPU = torch.device("cpu")


def _compute_restricted_loss(
    node_indices: Tensor,
    joiner: Joiner,
    frames: Tensor,
    states: Tensor,
    targets: Tensor,
    frame_counts: Tensor,
    token_counts: Tensor,
) -> Tensor:
    """Sum over the alignments that visit only `node_indices`, which index the flattened (stream, row, column)."""
    stream_count, column_count, _ = frames.shape
    row_count = states.shape[1]
    state_indices = node_indices // column_count
    frame_indices = state_indices // row_count * column_count + node_indices % column_count
    nodes = LatticeNodes(frame_indices, state_indices, F.pad(targets, (0, 1)).flatten()[state_indices])
    log_probs = joiner.compute_transition_log_probs(frames.flatten(0, 1), states.flatten(0, 1), nodes)
    lattice = log_probs.new_full((stream_count * row_count * column_count, 2), FORBIDDEN_LOG_PROB)
    blank, label = lattice.index_copy(0, node_indices, log_probs).view(-1, row_count, column_count, 2).unbind(-1)
    if joiner.fast_emit:
        label = label + joiner.fast_emit * (label - label.detach())
    return compute_lattice_loss(blank, label, frame_counts, token_counts)[0]


def compute_exact_loss(
    joiner: Joiner, frames: Tensor, states: Tensor, targets: Tensor, frame_counts: Tensor, token_counts: Tensor
) -> Tensor:
    """Compute the negative log-likelihood (stream,). The joiner is not evaluated on padding."""
    row_mask = make_length_mask(token_counts + 1, states.shape[1], CPU)
    column_mask = make_length_mask(frame_counts, frames.shape[1], CPU)
    node_indices = (row_mask[..., None] & column_mask[:, None]).flatten().nonzero()[:, 0]
    node_indices = node_indices.to(frames.device, non_blocking=True)
    return _compute_restricted_loss(node_indices, joiner, frames, states, targets, frame_counts, token_counts)


@full_precision
def compute_additive_loss(
    frame_logits: Tensor, state_logits: Tensor, targets: Tensor, frame_counts: Tensor, token_counts: Tensor
) -> tuple[Tensor, Tensor]:
    """Compute the loss and the node occupancy of a joiner that adds its inputs, normalized by a matrix product."""
    frame_scores = frame_logits.float().log_softmax(-1)
    state_scores = state_logits.float().log_softmax(-1)
    normalizer = (state_scores.exp() @ frame_scores.exp().mT).clamp(min=1e-30).log()
    next_tokens = F.pad(targets, (0, 1))[..., None]
    blank = state_scores[..., BLANK, None] + frame_scores[:, None, :, BLANK] - normalizer
    state_label_scores = state_scores.gather(2, next_tokens)
    frame_label_scores = frame_scores.mT.gather(1, next_tokens.expand(-1, -1, frame_scores.shape[1]))
    return compute_lattice_loss(blank, state_label_scores + frame_label_scores - normalizer, frame_counts, token_counts)


def find_band_starts(occupancy: Tensor, band_size: int, frame_counts: Tensor, token_counts: Tensor) -> Tensor:
    """Find the first row (stream, frame) of the `band_size` rows with the highest `occupancy` in every frame.

    The starts are then made monotonic, with overlapping consecutive bands, so that a complete alignment exists.
    """
    frame_counts = frame_counts.to(occupancy.device, non_blocking=True)[:, None]
    token_counts = token_counts.to(occupancy.device, non_blocking=True)[:, None]
    max_reachable = torch.arange(occupancy.shape[2], device=occupancy.device) * (band_size - 1)
    final_start = (token_counts + 1 - band_size).clamp(min=0)
    min_required = final_start + max_reachable - (frame_counts - 1) * (band_size - 1)
    starts = occupancy.unfold(1, band_size, 1).sum(-1).argmax(1)
    starts = starts.maximum(min_required).minimum(final_start).minimum(max_reachable).cummax(1).values
    return (starts - max_reachable).flip(1).cummax(1).values.flip(1) + max_reachable


def compute_pruned_loss(
    joiner: Joiner,
    frames: Tensor,
    states: Tensor,
    targets: Tensor,
    frame_counts: Tensor,
    token_counts: Tensor,
    occupancy: Tensor,
    band_size: int,
) -> Tensor:
    """Compute an upper bound on the exact loss from `band_size` rows per frame (Kuang et al., 2022)."""
    column_count = frames.shape[1]
    row_count = states.shape[1]
    band_size = min(band_size, row_count)
    column_mask = make_length_mask(frame_counts, column_count, CPU)
    streams, columns = column_mask.nonzero().to(frames.device, non_blocking=True).T
    band_starts = find_band_starts(occupancy, band_size, frame_counts, token_counts)[streams, columns]
    state_indices = (streams * row_count + band_starts)[:, None] + torch.arange(band_size, device=frames.device)
    node_indices = (state_indices * column_count + columns[:, None]).flatten()
    return _compute_restricted_loss(node_indices, joiner, frames, states, targets, frame_counts, token_counts)
