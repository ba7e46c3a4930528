import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.profiler import profile

from jointnet.layers.linear import Linear, linear, replace_linear_layers

pytestmark = pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="this torch build has no oneDNN")


@pytest.fixture(scope="module", autouse=True)
def _force_onednn():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("jointnet.layers.linear.HAS_ONEDNN_AVX512", True)
        patch.setattr("jointnet.layers.linear.MIN_ONEDNN_FEATURES", 1)
        patch.setattr("jointnet.layers.linear.MIN_ONEDNN_MULTIPLICATIONS", 1)
        yield


@given(st.lists(st.integers(0, 9), max_size=3), st.integers(1, 70), st.integers(1, 70), st.booleans(), st.booleans())
def test_linear_matches_double_precision(batch_shape, input_size, output_size, has_bias, is_frozen):
    values = torch.randn(input_size, *batch_shape).movedim(0, -1).requires_grad_()
    layer = nn.Linear(input_size, output_size, has_bias).requires_grad_(not is_frozen)
    grad_output = torch.randn(*batch_shape, output_size)
    arguments = [values, *layer.parameters()]

    def append_gradients(output):
        return [output, *torch.autograd.grad(output, arguments[:1] if is_frozen else arguments, grad_output)]

    actual = append_gradients(linear(*arguments))
    expected = append_gradients(F.linear(*(argument.double() for argument in arguments)).float())
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-5)


@pytest.mark.parametrize("is_frozen", [False, True])
def test_linear_saves_no_more_activations_than_torch(is_frozen):
    def count_saved_elements(function):
        sizes = []
        with torch.autograd.graph.saved_tensors_hooks(lambda tensor: sizes.append(tensor.numel()), lambda _: None):
            function(torch.randn(100, 5, requires_grad=True), torch.randn(7, 5, requires_grad=not is_frozen))
        return sum(sizes)

    assert count_saved_elements(linear) == count_saved_elements(F.linear) == (35 if is_frozen else 535)


def test_linear_respects_autocast():
    with torch.autocast("cpu", torch.bfloat16):
        assert Linear(5, 7)(torch.randn(4, 5)).dtype == torch.bfloat16


def test_linear_compiles_without_graph_breaks():
    layer = Linear(5, 7)
    values = torch.randn(4, 5)
    torch.testing.assert_close(torch.compile(layer, backend="eager", fullgraph=True)(values), layer(values))


def test_replace_linear_layers_runs_the_same_parameters_through_onednn():
    network = nn.Sequential(nn.Linear(5, 7), nn.Sequential(nn.ReLU(), nn.Linear(7, 3, bias=False)))
    values = torch.randn(4, 5)
    expected = network(values)
    parameter_ids = [(name, id(parameter)) for name, parameter in network.named_parameters()]
    replace_linear_layers(network)
    with profile() as profiler:
        torch.testing.assert_close(network(values), expected)
    assert [event.name for event in profiler.events()].count("aten::mkldnn_linear") == 2
    assert [(name, id(parameter)) for name, parameter in network.named_parameters()] == parameter_ids


def test_replace_linear_layers_preserves_sharing_and_the_original_modules():
    shared = nn.Linear(5, 5)
    network = nn.Sequential(shared, shared)
    replace_linear_layers(network)
    assert type(shared) is nn.Linear
    assert type(network[0]) is Linear
    assert network[0] is network[1]


def test_replace_linear_layers_keeps_forward_hooks():
    network = nn.Sequential(nn.Linear(5, 5))
    network[0].register_forward_hook(lambda module, inputs, output: torch.zeros_like(output))
    replace_linear_layers(network)
    assert not network(torch.randn(4, 5)).any()
