import pytest
import torch
import torch.nn.functional as F
from torch import nn

from jointnet.layers.dropout import Dropout


def test_dropout_drops_at_its_rate_and_preserves_the_mean():
    output = Dropout(0.1)(torch.ones(999, 301))
    assert float((output == 0).float().mean()) == pytest.approx(0.1, abs=0.004)
    assert float(output.mean()) == pytest.approx(1, abs=0.004)


def test_dropout_is_identity_in_evaluation_mode():
    values = torch.randn(99, 31)
    assert torch.equal(Dropout(0.1).eval()(values), values)


def test_fused_feed_forward_matches_unfused_outputs_and_gradients():
    input_layer = nn.Linear(5, 40)
    output_layer = nn.Linear(40, 3)
    dropout = Dropout(0.3)
    values = torch.randn(9, 5, requires_grad=True)
    leaves = [values, *input_layer.parameters(), *output_layer.parameters()]

    def run_with_gradients(forward):
        torch.manual_seed(1)
        output = forward()
        return [output, *torch.autograd.grad(output.square().sum(), leaves)]

    actual = run_with_gradients(lambda: dropout.apply_feed_forward(input_layer, output_layer, values))
    expected = run_with_gradients(lambda: output_layer(dropout(F.silu(input_layer(values)))))
    torch.testing.assert_close(actual, expected)
