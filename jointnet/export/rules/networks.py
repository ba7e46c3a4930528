"""The layers of `torch.nn`, in evaluation mode."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from jointnet.export.graph import Value, op, ops
from jointnet.export.rules.shapes import listed
from jointnet.export.tracer import OPERATORS, REWRITES, Untraceable, is_traced, value


def _optional(tensor: Tensor | None) -> Value | None:
    return None if tensor is None else value(tensor)


def _per_axis(setting: Any, axes: int) -> list[int]:
    return [int(item) for item in (listed([setting]) * axes)[:axes]]


@OPERATORS.of("linear")
def _linear(result: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Value:
    if is_traced(weight):
        product = op("MatMul", value(x), op("Transpose", value(weight), perm=[1, 0]))
    else:
        product = op("Layer", value(x), weight=weight.detach().numpy().T)
    return product if bias is None else op("Add", product, value(bias))


@REWRITES.of("conv1d")
def _pointwise(x: Tensor, weight: Tensor, bias: Any = None, stride: Any = 1, padding: Any = 0, *rest: Any) -> Tensor:
    """As a linear layer, so that int8 covers it."""
    if weight.shape[1:] != (x.shape[1], 1) or stride not in (1, (1,)) or padding not in (0, (0,)):
        return NotImplemented
    return F.linear(x.mT, weight[..., 0], bias).mT


@OPERATORS.of("conv1d conv2d conv3d")
def _convolve(
    result: Tensor,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Value:
    strides, dilations = (_per_axis(setting, x.ndim - 2) for setting in (stride, dilation))
    if padding == "same":
        totals = [step * (kernel - 1) for step, kernel in zip(dilations, weight.shape[2:], strict=True)]
        pads = [total // 2 for total in totals] + [total - total // 2 for total in totals]
    else:
        pads = 2 * _per_axis(0 if padding == "valid" else padding, x.ndim - 2)
    inputs = value(x), value(weight), _optional(bias)
    return op("Conv", *inputs, strides=strides, pads=pads, dilations=dilations, group=groups)


@OPERATORS.of("conv_transpose1d conv_transpose2d")
def _convolve_transposed(result: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None, *settings: Any) -> Value:
    strides, pads, extra, (groups, *_), dilations = (_per_axis(setting, x.ndim - 2) for setting in settings)
    attributes = {"strides": strides, "pads": 2 * pads, "output_padding": extra, "dilations": dilations}
    return op("ConvTranspose", value(x), value(weight), _optional(bias), group=groups, **attributes)


@OPERATORS.of("max_pool1d max_pool2d")
def _pool(result: Tensor, x: Tensor, kernel_size: Any, stride: Any = None, padding: Any = 0, **rest: Any) -> Value:
    settings = kernel_size, stride or kernel_size, padding, rest.get("dilation", 1)
    kernel, strides, pads, dilations = (_per_axis(setting, x.ndim - 2) for setting in settings)
    attributes = {"strides": strides, "pads": 2 * pads, "dilations": dilations, "ceil_mode": rest.get("ceil_mode", 0)}
    return op("MaxPool", value(x), kernel_shape=kernel, **attributes)


def _standardized(x: Tensor, dims: Any, eps: float) -> Tensor:
    centred = x - x.mean(dims, True)
    return centred * (centred.square().mean(dims, True) + eps).rsqrt()


def _per_channel(x: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
    shape = (-1, *[1] * (x.ndim - 2))
    x = x if weight is None else x * weight.view(shape)
    return x if bias is None else x + bias.view(shape)


@REWRITES.of("layer_norm")
def _plain_layer_norm(x: Tensor, shape: Sequence[int], weight: Any, bias: Any, eps: float) -> Tensor:
    return _standardized(x, list(range(-len(shape), 0)), eps) if weight is None else NotImplemented


@OPERATORS.of("layer_norm")
def _layer_norm(result: Tensor, x: Tensor, shape: Sequence[int], weight: Tensor, bias: Any, eps: float) -> Value:
    return op("LayerNormalization", value(x), value(weight), _optional(bias), axis=-len(shape), epsilon=eps)


@REWRITES.of("group_norm")
def _group_norm(x: Tensor, groups: int, weight: Any, bias: Any, eps: float) -> Tensor:
    return _per_channel(_standardized(x.reshape(len(x), groups, -1), -1, eps).view_as(x), weight, bias)


@REWRITES.of("batch_norm")
def _batch_norm(x: Tensor, mean: Tensor, variance: Tensor, weight: Any, bias: Any, eps: float, **_: Any) -> Tensor:
    scale = (variance + eps).rsqrt()
    return _per_channel(_per_channel(x, scale, -mean * scale), weight, bias)


@REWRITES.of("scaled_dot_product_attention")
def _attend(
    query: Tensor,
    key: Tensor,
    values: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
) -> Tensor:
    scores = (query * (scale or query.shape[-1] ** -0.5)) @ key.mT
    mask = torch.ones(scores.shape[-2:], dtype=torch.bool).tril() if is_causal else attn_mask
    if mask is not None:
        scores = scores + (torch.where(mask, 0, torch.finfo().min) if mask.dtype == torch.bool else mask)
    return scores.softmax(-1) @ values


def _recur(operator: str, gates: list[int], result: Any, x: Tensor, start: Any, weights: Any, *flags: Any) -> list:
    """`gates` is ONNX's order of torch's gates."""
    has_bias, layers, _, _, both_ways, batch_first = flags
    if both_ways or not has_bias or len(weights) != 4 * layers:
        raise Untraceable(f"its {operator} runs both ways, or has no bias or a projection")

    def swapped(steps: Value) -> Value:
        return op("Transpose", steps, perm=[1, 0, 2]) if batch_first else steps

    steps, starts, ends = swapped(value(x)), listed([start]), []
    attributes = {"hidden_size": starts[0].shape[-1]} | ({"linear_before_reset": 1} if operator == "GRU" else {})
    for layer in range(layers):
        given = [
            weight.unflatten(0, (len(gates), -1))[gates].flatten(0, 1)[None] for weight in weights[4 * layer :][:4]
        ]
        inputs = *map(value, (*given[:2], torch.cat(given[2:], 1))), None
        memory = [op("Gather", value(initial_state), value([layer])) for initial_state in starts]
        steps, *memory = ops(1 + len(starts), operator, steps, *inputs, *memory, **attributes)
        steps = op("Squeeze", steps, value([1]))
        ends.append(memory)
    return [swapped(steps), *(op("Concat", *final_states, axis=0) for final_states in zip(*ends, strict=True))]


@OPERATORS.of("glu")
def _gated(result: Tensor, x: Tensor, dim: int = -1) -> Value:
    values, gates = ops(2, "Split", value(x), axis=dim, num_outputs=2)
    return op("Mul", values, op("Sigmoid", gates))


OPERATORS |= {
    "lstm": partial(_recur, "LSTM", [0, 3, 1, 2]),
    "gru": partial(_recur, "GRU", [1, 0, 2]),
    "silu": lambda result, x: op("Mul", value(x), op("Sigmoid", value(x))),
    "gelu": lambda result, x, approximate="none": op("Gelu", value(x), approximate=approximate),
    "elu": lambda result, x, alpha=1.0: op("Elu", value(x), alpha=alpha),
    "leaky_relu": lambda result, x, negative_slope=0.01: op("LeakyRelu", value(x), alpha=negative_slope),
}
REWRITES |= {
    "dropout": lambda x, *_, **__: x,
    "prelu": lambda x, weight: torch.where(x > 0, x, _per_channel(x, weight, None)),
    "softplus": lambda x: x.relu() + (-x.abs()).exp().log1p(),
    "log_sigmoid": lambda x: -F.softplus(-x),
    "normalize": lambda x, p, dim, eps: x / x.norm(p, dim, True).clamp(min=eps),
}
