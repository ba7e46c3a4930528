"""The forward-backward algorithm on the transducer lattice (Graves, 2012).

Node (u, t) has emitted u tokens and consumed t frames. `blank[u, t]` is the log-probability of the transition to
(u, t + 1), and `label[u, t]` that of the transition to (u + 1, t). Both are (stream, token + 1, frame).
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from jointnet.spatial.numerics import make_length_mask

FORBIDDEN_LOG_PROB = -1e4
"""The log-probability of an impossible transition. It is finite, so that cumulative sums can be subtracted."""


def scan_rows(steps: Tensor) -> Tensor:
    """Compute x[0] = 0 and x[u + 1] = logcumsumexp(x[u] + steps[u]), for `steps` of (stream, token, frame)."""
    if steps.is_cuda:
        from jointnet.recognize.lattice_kernel import scan_rows_on_gpu  # Only torch's CUDA builds include Triton.

        return scan_rows_on_gpu(steps)
    rows = [steps.new_zeros(len(steps), steps.shape[2])]
    for step in steps.unbind(1):
        rows.append((rows[-1] + step).logcumsumexp(-1))
    return torch.stack(rows, 1)


def _compute_forward_variables(blank: Tensor, label: Tensor) -> Tensor:
    """Compute the log-probability of reaching every node from (0, 0).

    Subtracting every row's cumulative blank log-probability reduces the recursion to `scan_rows`.
    """
    cumulative_blank = F.pad(blank.cumsum(-1), (1, 0))
    return cumulative_blank + scan_rows(label + cumulative_blank[:, :-1] - cumulative_blank[:, 1:])


def _extend_to_final_node(
    blank: Tensor, label: Tensor, frame_counts: Tensor, token_counts: Tensor
) -> tuple[Tensor, Tensor]:
    """Connect every stream's last node to the last node of the padded lattice by a single path of probability 1."""
    _, row_count, column_count = blank.shape
    is_valid_frame = make_length_mask(frame_counts, column_count, blank.device)[:, None]
    has_next_token = make_length_mask(token_counts, row_count, blank.device)[..., None]
    is_valid_row = make_length_mask(token_counts + 1, row_count, blank.device)[..., None]
    padding_blank = torch.where(is_valid_row & ~has_next_token, 0.0, FORBIDDEN_LOG_PROB)
    blank = torch.where(is_valid_frame & is_valid_row, blank, padding_blank)
    label = torch.where(is_valid_frame & has_next_token, label, FORBIDDEN_LOG_PROB)
    label = torch.cat([label, has_next_token * FORBIDDEN_LOG_PROB], -1)
    return blank.double(), label[:, :-1].double()


class _LatticeLoss(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, blank: Tensor, label: Tensor, frame_counts: Tensor, token_counts: Tensor
    ) -> tuple[Tensor, Tensor]:
        dtype = blank.dtype
        frame_mask = make_length_mask(frame_counts, blank.shape[2], blank.device)[:, None]
        blank, label = _extend_to_final_node(blank, label, frame_counts, token_counts)
        # The backward variables are the forward variables of the flipped lattice, so one scan computes both.
        alpha, flipped_beta = _compute_forward_variables(
            torch.cat([blank, blank.flip(1, 2)]), torch.cat([label, label.flip(1, 2)])
        ).chunk(2)
        log_likelihood = alpha[:, -1:, -1:]
        beta = flipped_beta.flip(1, 2) - log_likelihood
        blank_posterior = (alpha[..., :-1] + blank + beta[..., 1:]).to(dtype).exp() * frame_mask
        label_posterior = F.pad((alpha[:, :-1] + label + beta[:, 1:])[..., :-1].to(dtype).exp(), (0, 0, 0, 1))
        occupancy = blank_posterior + label_posterior
        ctx.save_for_backward(blank_posterior, label_posterior)
        ctx.mark_non_differentiable(occupancy)
        return -log_likelihood[:, 0, 0].to(dtype), occupancy

    @staticmethod
    def backward(ctx: Any, grad_loss: Tensor, _: Tensor) -> tuple[Tensor, Tensor, None, None]:
        grad_blank, grad_label = (posterior * -grad_loss[:, None, None] for posterior in ctx.saved_tensors)
        return grad_blank, grad_label, None, None


def compute_lattice_loss(
    blank: Tensor, label: Tensor, frame_counts: Tensor, token_counts: Tensor
) -> tuple[Tensor, Tensor]:
    """Compute the negative log-likelihood (stream,), and the occupancy: every node's posterior probability.

    `frame_counts` and `token_counts` are (stream,), on the CPU. Values beyond them are ignored.
    """
    return _LatticeLoss.apply(blank, label, frame_counts, token_counts)
