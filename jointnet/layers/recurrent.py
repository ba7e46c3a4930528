"""LSTM layers whose output does not depend on padding."""

import torch
from torch import Tensor, nn

from jointnet.spatial.numerics import full_precision

LstmState = tuple[Tensor, Tensor]
"""The hidden state and the cell state."""


class CausalLstm(nn.LSTM):
    """Maps (batch, step, input) to (batch, step, width), in float32 even under autocast."""

    def __init__(self, input_count: int, width: int, layer_count: int = 1) -> None:
        super().__init__(input_count, width, layer_count, batch_first=True)

    @full_precision
    def forward(  # type: ignore[override]
        self, values: Tensor, state: LstmState | None = None
    ) -> tuple[Tensor, LstmState]:
        return super().forward(values.float(), state)


class BidirectionalLstm(nn.Module):
    """Maps (batch, step, input) to (batch, step, 2 · width). The backward direction starts at the last valid step."""

    def __init__(self, input_count: int, width: int, layer_count: int = 1) -> None:
        super().__init__()
        input_sizes = [2 * width if index else input_count for index in range(layer_count)]
        self.onward = nn.ModuleList(CausalLstm(size, width) for size in input_sizes)
        self.backward = nn.ModuleList(CausalLstm(size, width) for size in input_sizes)

    def forward(self, values: Tensor, step_mask: Tensor | None = None, initial_cell: Tensor | None = None) -> Tensor:
        """`step_mask` (batch, step) is false in the padding. `initial_cell` (batch, width) applies to layer 0."""
        steps = torch.arange(values.shape[1], device=values.device)
        lengths = len(steps) if step_mask is None else step_mask.sum(1, keepdim=True)
        reversal = (torch.arange(len(values), device=values.device)[:, None], (lengths - 1 - steps) % len(steps))
        state = None if initial_cell is None else (initial_cell.float().tanh()[None], initial_cell.float()[None])
        for forward_lstm, backward_lstm in zip(self.onward, self.backward, strict=True):
            forward_output, _ = forward_lstm(values, state)
            backward_output, _ = backward_lstm(values[reversal], state)
            values = torch.cat([forward_output, backward_output[reversal]], -1)
            state = None
        return values
