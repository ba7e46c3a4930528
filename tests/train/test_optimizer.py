"""MuonAdamW against closed forms and against torch's AdamW."""

import copy

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from jointnet.train.optimizer import NEWTON_SCHULZ_COEFFICIENTS, MuonAdamW, orthogonalize


def orthogonalize_by_svd(matrix):
    left, values, right = torch.linalg.svd(matrix.double(), full_matrices=False)
    a, b, c = NEWTON_SCHULZ_COEFFICIENTS
    values = values / values.norm()
    for _ in range(5):
        values = a * values + b * values**3 + c * values**5
    return (left * values @ right).float()


def make_optimizer(muon_parameters, adamw_parameters):
    return MuonAdamW([{"params": muon_parameters, "orthogonal": True}, {"params": adamw_parameters}], 0.01, 0.1)


def make_parameters():
    return [torch.nn.Parameter(torch.randn(shape)) for shape in [(16, 40), (40, 16), (16, 40), (16, 4, 3, 2), (7,)]]


@given(st.integers(2, 60), st.integers(2, 60), st.floats(0, 6), st.integers(0, 99))
def test_orthogonalize_applies_polynomial_to_singular_values(row_count, column_count, decades, seed):
    torch.manual_seed(seed)
    left, values, right = torch.linalg.svd(torch.randn(row_count, column_count), full_matrices=False)
    matrix = left * torch.logspace(0, -decades, len(values)) @ right
    expected = orthogonalize_by_svd(matrix)
    assert (orthogonalize([matrix[None]])[0][0] - expected).norm() < 0.01 * expected.norm()


def test_step_matches_muon_equations_and_torch_adamw():
    actual = make_parameters()
    expected = copy.deepcopy(actual)
    optimizer = make_optimizer(actual[:-1], actual[-1:])
    adamw = torch.optim.AdamW(expected[-1:], 0.01, (0.9, 0.98), weight_decay=0.1)
    momenta = [torch.zeros_like(parameter) for parameter in expected[:-1]]
    for _ in range(3):
        for parameter, reference in zip(actual, expected, strict=True):
            parameter.grad = torch.randn_like(parameter)
            reference.grad = parameter.grad.clone()
        optimizer.step()
        adamw.step()
        for parameter, momentum in zip(expected, momenta, strict=False):
            momentum.mul_(0.9).add_(0.1 * parameter.grad)
            direction = (0.1 * parameter.grad + 0.9 * momentum).flatten(1)
            update = 0.2 * max(direction.shape) ** 0.5 * orthogonalize_by_svd(direction).view_as(parameter)
            parameter.data.mul_(1 - 0.01 * 0.1).sub_(0.01 * update)
    torch.testing.assert_close(actual, expected)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_step_with_found_inf_changes_neither_parameters_nor_state(device):
    parameters = [torch.nn.Parameter(parameter.detach().to(device)) for parameter in make_parameters()]
    optimizer = make_optimizer(parameters[:-1], parameters[-1:])
    for parameter in parameters:
        parameter.grad = torch.randn_like(parameter)
    optimizer.step()
    expected = copy.deepcopy((parameters, optimizer.state_dict()["state"]))
    for parameter in parameters:
        parameter.grad.fill_(torch.nan)
    optimizer.found_inf = torch.ones((), device=device)
    optimizer.step()
    torch.testing.assert_close((parameters, optimizer.state_dict()["state"]), expected, rtol=0, atol=0)


def test_step_divides_gradients_by_grad_scale():
    actual = make_parameters()
    expected = copy.deepcopy(actual)
    scaled_optimizer = make_optimizer(actual[:-1], actual[-1:])
    optimizer = make_optimizer(expected[:-1], expected[-1:])
    for scale in (1024.0, 2.0):
        for parameter, reference in zip(actual, expected, strict=True):
            reference.grad = torch.randn_like(parameter)
            parameter.grad = scale * reference.grad
        scaled_optimizer.grad_scale = torch.tensor(scale)
        scaled_optimizer.step()
        optimizer.step()
    torch.testing.assert_close(actual, expected)
