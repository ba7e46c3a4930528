import pytest
import torch
from torch import nn

from jointnet.layers.convolution import TemporalConvolution


@pytest.mark.parametrize(
    ("dilation", "step_count", "causal"), [(1, 9, False), (4, 9, False), (8, 3, False), (2, 1, False), (2, 9, True)]
)
def test_temporal_convolution_gradients_match_conv2d(dilation, step_count, causal):
    layer = TemporalConvolution(6, dilation, causal)
    hidden = torch.randn(2, step_count, 3, 6, requires_grad=True)
    actual = layer(hidden)
    expected = nn.Conv2d.forward(layer, hidden.permute(0, 3, 1, 2)).permute(0, 2, 3, 1)
    grad_output = torch.randn(actual.shape)
    inputs = [hidden, layer.weight, layer.bias]
    torch.testing.assert_close(*(torch.autograd.grad(output, inputs, grad_output) for output in (actual, expected)))
