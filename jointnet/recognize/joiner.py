"""The transducer's joiner, evaluated on a list of lattice nodes in slices of bounded memory."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from jointnet.layers.linear import linear
from jointnet.recognize.tokens import BLANK
from jointnet.spatial.numerics import full_precision

CPU_SLICE_LOGITS = 2**19
GPU_SLICE_LOGITS = 2**26
MIN_RELATIVE_GRADIENT = 1e-6
"""A node whose gradient is below this fraction of the largest is within the rounding error of the float32 sums."""


class LatticeNodes(NamedTuple):
    """Every field is (node,)."""

    frame_indices: Tensor
    state_indices: Tensor
    next_tokens: Tensor

    @property
    def transition_tokens(self) -> Tensor:
        """(node, 2): the blank and the next token."""
        return torch.stack([torch.full_like(self.next_tokens, BLANK), self.next_tokens], 1)


def _make_node_slices(node_count: int, weight: Tensor) -> list[slice]:
    step = max(256, (CPU_SLICE_LOGITS if weight.is_cpu else GPU_SLICE_LOGITS) // len(weight))
    return [slice(start, start + step) for start in range(0, node_count, step)]


def _compute_hidden(frames: Tensor, states: Tensor, nodes: LatticeNodes, node_slice: slice) -> Tensor:
    hidden = frames.index_select(0, nodes.frame_indices[node_slice])
    return hidden.add_(states.index_select(0, nodes.state_indices[node_slice])).relu_()


class _TransitionLogProbs(torch.autograd.Function):
    """Keeps two log-probabilities per node, and recomputes the logits in the backward pass."""

    @staticmethod
    @full_precision
    def forward(ctx: Any, frames: Tensor, states: Tensor, weight: Tensor, bias: Tensor, nodes: LatticeNodes) -> Tensor:
        ctx.save_for_backward(frames, states, weight, bias, *nodes)
        tokens = nodes.transition_tokens
        log_probs = weight.new_empty(tokens.shape)
        weight = weight.to(frames.dtype)
        bias = bias.to(frames.dtype)
        for node_slice in _make_node_slices(len(tokens), weight):
            logits = linear(_compute_hidden(frames, states, nodes, node_slice), weight, bias)
            torch.gather(logits.log_softmax(-1, log_probs.dtype), 1, tokens[node_slice], out=log_probs[node_slice])
        return log_probs

    @staticmethod
    @full_precision
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        frames, states, weight, bias, *node_fields = ctx.saved_tensors
        # Selecting the nodes would synchronize a GPU with the host, and break a compiled graph.
        if grad_output.is_cpu and not torch.compiler.is_compiling():
            magnitude = grad_output.abs().sum(1)
            selected = (~(magnitude < MIN_RELATIVE_GRADIENT * magnitude.max())).nonzero()[:, 0]
            node_fields = [field[selected] for field in node_fields]
            grad_output = grad_output[selected]
        nodes = LatticeNodes(*node_fields)
        tokens = nodes.transition_tokens
        softmax_scale = -grad_output.sum(1, True)
        grad_frames, grad_states, grad_weight, grad_bias = (
            weight.new_zeros(tensor.shape) for tensor in (frames, states, weight, bias)
        )
        weight = weight.to(frames.dtype)
        bias = bias.to(frames.dtype)
        for node_slice in _make_node_slices(len(tokens), weight):
            hidden = _compute_hidden(frames, states, nodes, node_slice)
            grad_logits = linear(hidden, weight, bias).softmax(-1, grad_output.dtype).mul_(softmax_scale[node_slice])
            grad_bias += grad_logits.scatter_add_(1, tokens[node_slice], grad_output[node_slice]).sum(0)
            grad_logits = grad_logits.to(frames.dtype)
            grad_weight += grad_logits.T @ hidden
            grad_hidden = (grad_logits @ weight).mul_(hidden.sign_()).to(grad_output.dtype)
            grad_frames.index_add_(0, nodes.frame_indices[node_slice], grad_hidden)
            grad_states.index_add_(0, nodes.state_indices[node_slice], grad_hidden)
        return grad_frames, grad_states, grad_weight, grad_bias, None


class Joiner(nn.Module):
    """logits = W relu(frame + state) + b, for encoder frames and predictor states projected to `width`."""

    def __init__(self, width: int, vocabulary_size: int, fast_emit: float = 0.0) -> None:
        super().__init__()
        self.output = nn.Linear(width, vocabulary_size)
        self.fast_emit = fast_emit

    def forward(self, frames: Tensor, states: Tensor) -> Tensor:
        return self.output(F.relu(frames + states))

    def compute_transition_log_probs(self, frames: Tensor, states: Tensor, nodes: LatticeNodes) -> Tensor:
        """Compute the log-probabilities (node, 2) of the blank and the next token, from inputs of shape (n, width)."""
        return _TransitionLogProbs.apply(frames, states.to(frames.dtype), self.output.weight, self.output.bias, nodes)
