"""Transducer predictors, which map tokens (stream, token) to (stream, token, width). The initial state is None."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from jointnet.recognize.tokens import BLANK


class StatelessPredictor(nn.Module):
    """Depends only on the last `context_size` tokens (Ghodsi et al., 2020). The state is the token history."""

    def __init__(self, vocabulary_size: int, width: int, context_size: int) -> None:
        super().__init__()
        self.context_size = context_size
        self.embedding = nn.Embedding(vocabulary_size, width)
        self.mix = nn.Linear(context_size * width, width)

    def forward(self, tokens: Tensor, state: Tensor | None = None) -> tuple[Tensor, Tensor]:
        if state is None:
            history = F.pad(tokens, (self.context_size - 1, 0), value=BLANK)
        else:
            history = torch.cat([state, tokens], 1)
        windows = self.embedding(history.unfold(1, self.context_size, 1)).flatten(2)
        return F.relu(self.mix(windows)), history[:, tokens.shape[1] :]


class LstmPredictor(nn.Module):
    """A single-layer LSTM. The state (stream, 2, width) holds its hidden and cell states."""

    def __init__(self, vocabulary_size: int, width: int) -> None:
        super().__init__()
        self.embedding = nn.Embedding(vocabulary_size, width)
        self.lstm = nn.LSTM(width, width, batch_first=True)

    def forward(self, tokens: Tensor, state: Tensor | None = None) -> tuple[Tensor, Tensor]:
        lstm_state = None if state is None else state.transpose(0, 1).contiguous().chunk(2)
        outputs, lstm_state = self.lstm(self.embedding(tokens), lstm_state)
        return outputs, torch.cat(lstm_state).transpose(0, 1)
