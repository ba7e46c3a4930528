"""Linear layers that use oneDNN for large matrix products on a CPU with AVX-512.

Torch's BLAS does not use AVX-512 on AMD processors. There oneDNN, which torch also bundles, computes the same float32
product twice as fast, but it copies its input and output and builds a plan per shape, so small products use the BLAS.
`linear` is the only function that chooses between the two.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from jointnet.spatial.control import shortcut

HAS_ONEDNN_AVX512 = torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability() == "AVX512"
MIN_ONEDNN_FEATURES = 96
MIN_ONEDNN_MULTIPLICATIONS = 2**25


class _OneDnnLinear(torch.autograd.Function):
    """The built-in gradient of these calls would save a second copy of the input, and a copy of the output."""

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.needs_parameter_grad = any(ctx.needs_input_grad[1:])
        ctx.save_for_backward(inputs if ctx.needs_parameter_grad else None, weight, bias)
        return F.linear(inputs.to_mkldnn(), weight, bias).to_dense()

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, Tensor | None, Tensor | None]:
        inputs, weight, bias = ctx.saved_tensors
        packed_grad = grad_output.to_mkldnn()
        grad_inputs = grad_weight = grad_bias = None
        if ctx.needs_input_grad[0]:
            input_shape = (len(grad_output), weight.shape[1])
            grad_inputs = torch.ops.aten.mkldnn_linear_backward_input(input_shape, packed_grad, weight).to_dense()
        if ctx.needs_parameter_grad:
            grad_weight, grad_bias = torch.mkldnn_linear_backward_weights(
                packed_grad, inputs.to_mkldnn(), weight, bias is not None
            )
        return grad_inputs, grad_weight, None if bias is None else grad_bias


def linear(values: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Compute `F.linear`, with oneDNN where that is faster. Autocast, compilation and export always use `F.linear`."""
    if (
        HAS_ONEDNN_AVX512
        and weight.is_cpu
        and weight.dtype == torch.float32
        and not torch.is_autocast_enabled("cpu")
        and not torch.compiler.is_compiling()
        and shortcut(min(weight.shape) >= MIN_ONEDNN_FEATURES)
        and values.numel() * len(weight) >= MIN_ONEDNN_MULTIPLICATIONS
    ):
        return _OneDnnLinear.apply(values.reshape(-1, weight.shape[1]), weight, bias).view(*values.shape[:-1], -1)
    return F.linear(values, weight, bias)


class Linear(nn.Linear):
    """An `nn.Linear` that computes its output with `linear`."""

    def forward(self, values: Tensor) -> Tensor:
        return linear(values, self.weight, self.bias)


def replace_linear_layers(network: nn.Module) -> None:
    """Replace every plain `nn.Linear` in `network` with a `Linear` that has the same parameters and state-dict keys.

    Subclasses and layers with forward hooks, such as weight normalization, are not replaced.
    """
    replacements: dict[nn.Module, Linear] = {}
    for name, module in list(network.named_modules(remove_duplicate=False)):
        if type(module) is not nn.Linear or module._forward_pre_hooks or module._forward_hooks:
            continue
        if module not in replacements:
            replacement = Linear(module.in_features, module.out_features, device="meta").train(module.training)
            replacement.weight = module.weight
            replacement.bias = module.bias
            replacements[module] = replacement
        network.set_submodule(name, replacements[module])
