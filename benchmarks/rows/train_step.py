"""A whole training step on ready batches of mixed lengths, with 7 microphones and 2 talkers, beside ESPnet's.

jointnet runs its default chain with all five losses. Both sides have a Conformer of the same size, CTC, gradient
clipping and fused AdamW, in float32 on a CPU and in bfloat16 with TF32 on a GPU.
"""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from jointnet.data import Batch, Labels
from jointnet.io.audio import SAMPLE_RATE
from jointnet.layers.compilation import compile_regions
from jointnet.model import Description, JointModel
from jointnet.recognize import Tokenizer
from jointnet.recognize.interface import pad_tokens
from jointnet.train.config import DEFAULT_WEIGHTS
from jointnet.train.objective import Objective
from rows.row import RING, Row, Workload, copy_to_host, make_lengths, make_norm_comparison, render_test_scenes

VOCABULARY_SIZE = 500
TOKENS_PER_SECOND = 6
ALPHABET = [chr(0x4E00 + index) for index in range(VOCABULARY_SIZE - 3)]
"""With the blank, the unknown token and the word boundary, one token per character fills the vocabulary."""


@dataclass(frozen=True)
class Setup:
    mixture_count: int
    max_seconds: int
    recognizer: dict[str, Any]

    @property
    def lengths(self) -> Tensor:
        return make_lengths(self.max_seconds * SAMPLE_RATE, self.mixture_count, is_mixed=True)


SMALL = Setup(4, 8, {"width": 144, "layers": 8, "kernel": 31, "mels": 80})
LARGE = Setup(26, 10, {"width": 288, "layers": 14, "kernel": 31, "mels": 80, "channels": 64})
"""The encoder and the seconds per batch of the config `large`."""


def make_batch(lengths: Tensor, positions: np.ndarray = RING) -> Batch:
    waveform, targets, array, azimuth = render_test_scenes(lengths, positions=positions)
    rng = np.random.default_rng(0)
    is_labelled = torch.ones(len(lengths), dtype=torch.bool)
    token_counts = (TOKENS_PER_SECOND * lengths // SAMPLE_RATE - 1).tolist()
    texts = [["".join(rng.choice(ALPHABET, token_count)) for _ in range(2)] for token_count in token_counts]
    labels = Labels(2 * is_labelled.long(), azimuth, 0 * azimuth, is_labelled, targets, is_labelled, texts)
    return Batch([str(index) for index in range(len(lengths))], waveform, lengths, array, labels)


def make_step(
    model: nn.Module, encoder: nn.Module, compute_loss: Callable[[], Tensor], device: torch.device
) -> Workload:
    parameters = list(model.parameters())
    optimizer = torch.optim.AdamW(parameters, 1e-4, fused=True)

    def run_step() -> None:
        optimizer.zero_grad()
        with torch.autocast("cuda", torch.bfloat16, enabled=device.type == "cuda"):
            loss = compute_loss()
        loss.backward()
        nn.utils.clip_grad_norm_(parameters, 5.0, foreach=True)
        optimizer.step()

    def compute_output() -> object:
        """The two models compute different functions, so the check is that both train and have equal encoders."""
        run_step()
        assert all(parameter.isfinite().all() for parameter in parameters)
        return copy_to_host(size=torch.tensor(float(sum(parameter.numel() for parameter in encoder.parameters()))))

    return Workload(run_step, compute_output)


def prepare_jointnet(setup: Setup, is_compiled: bool, device: torch.device) -> Workload:
    description = Description(
        localizer="any_array",
        extractors=["mask_network", "souden_mvdr", "post_filter"],
        recognizer={"name": "conformer", **setup.recognizer},
    )
    model = JointModel(description, Tokenizer.train(ALPHABET)).to(device)
    objective = Objective(model, DEFAULT_WEIGHTS)
    batch = make_batch(setup.lengths).to(device)

    def compute_loss() -> Tensor:
        with compile_regions(use_cuda_graphs=device.type == "cuda") if is_compiled else nullcontext():
            terms = objective(batch).items()
        return sum(objective.weights[name] * losses.sum() / counts.sum() for name, (losses, counts) in terms)

    return make_step(model, model.recognizer.encoder, compute_loss, device)


def prepare_espnet(setup: Setup, device: torch.device) -> Workload:
    from rows.espnet_model import EspnetModel

    model = EspnetModel(setup.recognizer, VOCABULARY_SIZE).to(device)
    batch = make_batch(setup.lengths)
    tokenizer = Tokenizer.train(ALPHABET)
    tokens = pad_tokens([tokenizer.encode(text) for texts in batch.labels.texts for text in texts], device)
    inputs = [tensor.to(device) for tensor in (batch.waveform, batch.lengths, *tokens)]
    return make_step(model, model.encoder.encoders, partial(model, *inputs), device)


def make_row(setup: Setup, is_compiled: bool = False) -> Row:
    """The floor counts the Conformer's arithmetic alone."""
    frame_counts = 25 * setup.lengths.repeat_interleave(2) / SAMPLE_RATE
    width, layer_count = setup.recognizer["width"], setup.recognizer["layers"]
    return Row(
        partial(prepare_jointnet, setup, is_compiled),
        {"ESPnet": partial(prepare_espnet, setup)},
        make_norm_comparison(0.1),  # ESPnet's relative positions add one matrix per layer.
        flop_count=float(6 * layer_count * (frame_counts * (23 * width**2 + 2 * width * frame_counts)).sum()),
        byte_count=4 * 7 * float(setup.lengths.sum()),
        reports_memory=True,
    )
