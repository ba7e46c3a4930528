"""The Conformer encoder (Gulati et al., 2020), with rotary position embeddings and layer norm in its convolution.

Between layers the frames of all streams are packed as (frame, width). On a CPU, no linear layer processes padding.
"""

from collections.abc import Sequence
from typing import NamedTuple, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from jointnet.layers.compilation import dense_region, get_compilation_mode
from jointnet.layers.dropout import Dropout
from jointnet.layers.linear import Linear
from jointnet.spatial.control import shortcut
from jointnet.spatial.numerics import make_length_mask
from jointnet.utils.errors import UserError

MIN_PER_STREAM_ATTENTION_FRAMES = 100
"""From this mean length on, one attention call per stream is faster on a CPU than one padded call."""

KeyValueCache = tuple[Tensor, Tensor]


class LayerState(NamedTuple):
    keys: Tensor
    values: Tensor
    convolution_cache: Tensor | None


class EncoderState(NamedTuple):
    frame_count: int
    layers: list[LayerState]


class _Packing(NamedTuple):
    """Converts between padded (stream, frame, width) tensors and rows (row, width).

    With `indices`, the rows are the valid frames. Without, they include the padding, and their count repeats between
    batches.
    """

    frame_mask: Tensor
    indices: Tensor | None

    def pack(self, padded: Tensor) -> Tensor:
        rows = padded.reshape(self.frame_mask.numel(), -1)
        return rows if self.indices is None else rows.index_select(0, self.indices)

    def unpack(self, packed: Tensor) -> Tensor:
        if self.indices is not None:
            packed = packed.new_zeros(self.frame_mask.numel(), packed.shape[1]).index_copy_(0, self.indices, packed)
        return packed.view(*self.frame_mask.shape, -1)

    def unpack_with_zero_padding(self, packed: Tensor) -> Tensor:
        padded = self.unpack(packed)
        return padded * self.frame_mask[..., None] if self.indices is None else padded


def _make_packing(lengths: Tensor, frame_count: int, device: torch.device) -> _Packing:
    """A CPU skips the padding's arithmetic. On a GPU, bucketed padding costs less than the kernels that remove it."""
    frame_mask = make_length_mask(lengths, frame_count, device)
    is_traced = get_compilation_mode() is not None or torch.compiler.is_compiling()
    if device.type != "cpu" or torch.compiler.is_compiling() or (not is_traced and shortcut(frame_mask.all())):
        return _Packing(frame_mask, None)
    return _Packing(frame_mask, frame_mask.flatten().nonzero()[:, 0])


def _rotate_pairs(pairs: Tensor, rotation: Tensor) -> Tensor:
    """Multiply complex numbers that are stored as (..., 2). Inductor fuses the real form, and eager mode has one kernel
    for the complex form."""
    if torch.compiler.is_compiling():
        x, y = pairs.unbind(-1)
        cosine, sine = rotation.unbind(-1)
        return torch.stack([x * cosine - y * sine, x * sine + y * cosine], -1)
    return torch.view_as_real(torch.view_as_complex(pairs) * torch.view_as_complex(rotation))


class _LayerContext(NamedTuple):
    """The inputs that all layers share in one forward pass."""

    packing: _Packing
    rotary_embedding: Tensor
    attention_bias: Tensor | None
    """0 where attention is allowed, and -inf elsewhere."""
    split_lengths: list[int]
    """The stream lengths if attention runs once per stream, and otherwise empty."""


class _FeedForward(nn.Module):
    def __init__(self, width: int, hidden_width: int, dropout: float) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.expand = Linear(width, hidden_width)
        self.reduce = Linear(hidden_width, width)
        self.dropout = Dropout(dropout)

    def forward(self, packed: Tensor) -> Tensor:
        return self.dropout.apply_feed_forward(self.expand, self.reduce, self.norm(packed))


class _SelfAttention(nn.Module):
    def __init__(self, width: int, head_count: int) -> None:
        super().__init__()
        self.head_count = head_count
        self.norm = nn.LayerNorm(width)
        self.project = Linear(width, 3 * width)
        self.output = Linear(width, width)

    def forward(
        self, packed: Tensor, context: _LayerContext, state: LayerState | None
    ) -> tuple[Tensor, KeyValueCache | None]:
        qkv = self.project(self.norm(packed))
        channel_pairs = qkv.float().view(len(packed), 3, self.head_count, -1, 2)
        rotated = _rotate_pairs(channel_pairs, context.rotary_embedding).flatten(1).to(qkv.dtype)
        if context.split_lengths:
            attended = [self._attend(stream[None], None, None)[0] for stream in rotated.split(context.split_lengths)]
            return self.output(torch.cat(attended, 1)[0]), None
        padded, cache = self._attend(context.packing.unpack(rotated), context.attention_bias, state)
        return self.output(context.packing.pack(padded)), cache

    def _attend(self, qkv: Tensor, bias: Tensor | None, state: LayerState | None) -> tuple[Tensor, KeyValueCache]:
        projections = qkv.unflatten(-1, (3, self.head_count, -1)).unbind(2)
        queries, keys, values = (projection.transpose(1, 2) for projection in projections)
        if state is not None:
            keys = torch.cat([state.keys, keys], 2)
            values = torch.cat([state.values, values], 2)
        return F.scaled_dot_product_attention(queries, keys, values, bias).transpose(1, 2).flatten(2), (keys, values)


class _Convolution(nn.Module):
    def __init__(self, width: int, kernel_size: int, causal: bool) -> None:
        super().__init__()
        self.cache_frames = kernel_size - 1 if causal else 0
        padding = 0 if causal else kernel_size // 2
        self.gate = nn.Sequential(nn.LayerNorm(width), Linear(width, 2 * width), nn.GLU())
        self.depthwise = nn.Conv2d(width, width, (1, kernel_size), padding=(0, padding), groups=width)
        self.output = nn.Sequential(nn.LayerNorm(width), nn.SiLU(), Linear(width, width))

    def forward(self, packed: Tensor, packing: _Packing, state: LayerState | None) -> tuple[Tensor, Tensor]:
        gated = packing.unpack_with_zero_padding(self.gate(packed))
        if self.cache_frames:
            cache = None if state is None else state.convolution_cache
            gated = F.pad(gated, (0, 0, self.cache_frames, 0)) if cache is None else torch.cat([cache, gated], 1)
        with torch.autocast("cpu", enabled=False):  # A bfloat16 depthwise convolution hangs on some CPUs.
            image = (gated.to(self.depthwise.weight.dtype) if gated.is_cpu else gated)[:, None].permute(0, 3, 1, 2)
            convolved = self.depthwise(image).permute(0, 2, 3, 1)
        return self.output(packing.pack(convolved)), gated[:, gated.shape[1] - self.cache_frames :]


class _ConformerLayer(nn.Module):
    """Half-step feed-forward (`before`), self-attention, convolution, half-step feed-forward (`after`), layer norm."""

    def __init__(
        self, width: int, head_count: int, hidden_width: int, kernel_size: int, dropout: float, causal: bool
    ) -> None:
        super().__init__()
        self.causal = causal
        self.before = _FeedForward(width, hidden_width, dropout)
        self.attention = _SelfAttention(width, head_count)
        self.convolution = _Convolution(width, kernel_size, causal) if kernel_size else None
        self.after = _FeedForward(width, hidden_width, dropout)
        self.norm = nn.LayerNorm(width)
        self.dropout = Dropout(dropout)

    def forward(
        self, packed: Tensor, context: _LayerContext, state: LayerState | None
    ) -> tuple[Tensor, LayerState | None]:
        packed = packed.add(self.dropout(self.before(packed)), alpha=0.5)
        attended, key_values = self.attention(packed, context, state)
        packed = packed + self.dropout(attended)
        convolution_cache = None
        if self.convolution is not None:
            convolved, convolution_cache = self.convolution(packed, context.packing, state)
            packed = packed + self.dropout(convolved)
        packed = packed.add(self.dropout(self.after(packed)), alpha=0.5)
        if not self.causal or key_values is None:
            return self.norm(packed), None
        keys, values = key_values
        return self.norm(packed), LayerState(keys, values, convolution_cache)


@dense_region
def _run_layer(
    layer: _ConformerLayer, packed: Tensor, context: _LayerContext, state: LayerState | None, use_checkpoint: bool
) -> tuple[Tensor, LayerState | None]:
    if use_checkpoint:
        return checkpoint(layer, packed, context, state, use_reentrant=False)
    return layer(packed, context, state)


class Conformer(nn.Module):
    """A full-context encoder, or with `chunk` (in frames) a streaming one.

    In a streaming encoder a frame attends to its chunk and to `left_chunks` previous chunks, the convolutions are
    causal, and a call may process any number of whole chunks.
    """

    def __init__(
        self,
        width: int,
        layer_count: int,
        head_count: int,
        kernel_size: int,
        expansion: int = 4,
        dropout: float = 0.1,
        chunk: int | None = None,
        left_chunks: int = 4,
        checkpointing: bool = False,
    ) -> None:
        super().__init__()
        if width % (2 * head_count):
            raise UserError(
                f"model.recognizer.width={width} must be an even multiple of the {head_count} attention heads."
            )
        if kernel_size and kernel_size % 2 == 0:
            raise UserError(f"model.recognizer.kernel={kernel_size} must be odd, or 0 to disable the convolution.")
        self.head_width = width // head_count
        self.chunk = chunk
        self.left_chunks = left_chunks
        self.checkpointing = checkpointing
        self.layers = nn.ModuleList(
            _ConformerLayer(width, head_count, expansion * width, kernel_size, dropout, causal=chunk is not None)
            for _ in range(layer_count)
        )

    def _compute_rotary_embedding(self, positions: Tensor) -> Tensor:
        """Compute complex factors (frame, 3, 1, channel pair, 2) that rotate queries and keys, and are 1 for values."""
        channels = torch.arange(0, self.head_width, 2, device=positions.device, dtype=torch.float64)
        angles = positions[:, None] * 10000 ** (-channels / self.head_width)
        rotation = torch.polar(torch.ones_like(angles), angles).to(torch.complex64)
        return torch.view_as_real(torch.stack([rotation, rotation, torch.ones_like(rotation)], 1)[:, :, None])

    def _make_attention_mask(self, lengths: Tensor, positions: Tensor, cached_frames: int) -> Tensor | None:
        """Make a mask (stream, 1, query or 1, key) that is true where attention is allowed, or None if it all is."""
        frame_count = len(positions)
        device = positions.device
        key_mask = make_length_mask(lengths + cached_frames, frame_count + cached_frames, device)[:, None, None]
        if self.chunk is None:
            return None if get_compilation_mode() is None and shortcut(lengths.min() == frame_count) else key_mask
        key_positions = torch.arange(-cached_frames, frame_count, device=device) + positions[0]
        chunk_lag = (positions // self.chunk)[:, None] - key_positions // self.chunk
        # The diagonal keeps the softmax of a padding query finite.
        return (key_mask & (chunk_lag >= 0) & (chunk_lag <= self.left_chunks)) | (positions[:, None] == key_positions)

    def _make_context(self, features: Tensor, lengths: Tensor, start: int, cached_frames: int) -> _LayerContext:
        stream_count, frame_count, _ = features.shape
        positions = torch.arange(start, start + frame_count, device=features.device)
        packing = _make_packing(lengths, frame_count, features.device)
        rotary = self._compute_rotary_embedding(positions)
        packed_rotary = packing.pack(rotary.expand(stream_count, *rotary.shape)).view(-1, *rotary.shape[1:])
        can_split = not self.chunk and packing.indices is not None and get_compilation_mode() is None
        if can_split and shortcut(lengths.sum() >= MIN_PER_STREAM_ATTENTION_FRAMES * stream_count):
            return _LayerContext(packing, packed_rotary, None, lengths.tolist())
        mask = self._make_attention_mask(lengths, positions, cached_frames)
        bias = None if mask is None else mask.to(features.dtype).log()  # Every layer would convert a boolean mask.
        return _LayerContext(packing, packed_rotary, bias, [])

    def forward(
        self, features: Tensor, lengths: Tensor, state: EncoderState | None = None
    ) -> tuple[Tensor, EncoderState | None]:
        """Encode `features` (stream, frame, width) to the same shape, with zeros in the padding."""
        frame_count = features.shape[1]
        start = state.frame_count if state else 0
        cached_frames = state.layers[0].keys.shape[2] if state else 0
        if self.chunk and start % self.chunk:
            raise ValueError(f"Only the last call of a stream may end inside a chunk (chunk={self.chunk} frames).")
        context = self._make_context(features, lengths, start, cached_frames)
        layers = cast(Sequence[_ConformerLayer], self.layers)
        packed = context.packing.pack(features).to(layers[0].norm.weight.dtype)  # The dtype that layers return.
        use_checkpoint = self.checkpointing and self.training
        layer_states = []
        for index, layer in enumerate(layers):
            previous_state = state.layers[index] if state else None
            packed, layer_state = _run_layer(layer, packed, context, previous_state, use_checkpoint)
            if self.chunk and layer_state is not None:
                keys, values, convolution_cache = layer_state
                cache_start = max(0, cached_frames + frame_count - self.chunk * self.left_chunks)
                layer_states.append(LayerState(keys[:, :, cache_start:], values[:, :, cache_start:], convolution_cache))
        next_state = EncoderState(start + frame_count, layer_states) if self.chunk else None
        return context.packing.unpack_with_zero_padding(packed), next_state
