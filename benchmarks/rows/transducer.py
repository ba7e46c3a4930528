"""Joiner and loss, forward and backward: batch 8, 250 frames, 60 tokens, vocabulary 500, joiner width 320."""

from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn
from torchaudio.functional import rnnt_loss

from jointnet.recognize.joiner import Joiner
from jointnet.recognize.transducer_loss import compute_additive_loss, compute_exact_loss, compute_pruned_loss
from rows.row import Row, Workload, copy_to_host, make_norm_comparison

BATCH_SIZE = 8
WIDTH = 320
VOCABULARY_SIZE = 500
BAND_SIZE = 5


def compute_torchaudio_loss(joiner: Joiner, frames: Tensor, states: Tensor, *labels: Tensor) -> Tensor:
    logits = joiner.output((frames[:, :, None] + states[:, None]).relu_())
    return rnnt_loss(logits, *(label.int().to(logits.device) for label in labels), blank=0, reduction="none")


def prepare_workload(
    compute_loss: Callable[..., Tensor],
    device: torch.device,
    frame_count: int = 250,
    token_count: int = 60,
    batch_size: int = BATCH_SIZE,
) -> Workload:
    joiner = Joiner(WIDTH, VOCABULARY_SIZE).to(device)
    inputs = [
        torch.randn(batch_size, row_count, WIDTH).to(device).requires_grad_()
        for row_count in (frame_count, token_count + 1)
    ]
    targets = torch.randint(1, VOCABULARY_SIZE, (batch_size, token_count)).to(device)
    counts = torch.full((batch_size,), frame_count), torch.full((batch_size,), token_count)

    def run() -> tuple[Tensor, ...]:
        losses = compute_loss(joiner, *inputs, targets, *counts)
        return losses, *torch.autograd.grad(losses.sum(), [*inputs, *joiner.parameters()])

    names = ["loss", "frames' gradient", "states' gradient", "weights' gradient"]
    return Workload(run, lambda: copy_to_host(**dict(zip(names, run(), strict=False))))


def prepare_pruned(device: torch.device) -> Workload:
    """With the additive joiner that selects the band. Its loss contributes gradients, but no value."""
    with torch.random.fork_rng(devices=[]):
        project = nn.Linear(WIDTH, VOCABULARY_SIZE).to(device)

    def compute_loss(joiner: Joiner, frames: Tensor, states: Tensor, *labels: Tensor) -> Tensor:
        additive_loss, occupancy = compute_additive_loss(project(frames), project(states), *labels)
        return compute_pruned_loss(joiner, frames, states, *labels, occupancy, BAND_SIZE) + (
            additive_loss - additive_loss.detach()
        )

    return prepare_workload(compute_loss, device)


def check_upper_bound(peer: str, actual: dict[str, np.ndarray], expected: dict[str, np.ndarray]) -> str:
    excess = actual["loss"] / expected["loss"] - 1
    if not ((excess >= 0) & (excess < 0.1)).all():
        raise AssertionError(f"The pruned loss is not within 10% above {peer}'s: {excess}")
    return f"an upper bound, {excess.mean():.1%} over its exact loss with untrained weights"


def count_joiner_flop(node_count: float) -> float:
    return 6 * node_count * WIDTH * VOCABULARY_SIZE


BYTE_COUNT = 2 * 4 * WIDTH * (BATCH_SIZE * (250 + 61) + VOCABULARY_SIZE)
PEERS = {"torchaudio": partial(prepare_workload, compute_torchaudio_loss)}
EXACT = Row(
    partial(prepare_workload, compute_exact_loss),
    PEERS,
    make_norm_comparison(5e-3),
    count_joiner_flop(BATCH_SIZE * 250 * 61),
    BYTE_COUNT,
    reports_memory=True,
)
PRUNED = Row(
    prepare_pruned,
    PEERS,
    check_upper_bound,
    count_joiner_flop(BATCH_SIZE * (250 * (BAND_SIZE + 1) + 61)),
    BYTE_COUNT,
    reports_memory=True,
)
