"""Each kind of torch call, traced at one shape and run in onnxruntime at others."""

import math

import numpy as np
import onnx
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from jointnet.export.lowering import tracing
from jointnet.export.runner import Graph
from jointnet.export.tracer import Untraceable, as_input, port
from jointnet.export.trees import tensors_in
from jointnet.export.writer import write_graph
from jointnet.spatial.control import if_else, longest, repeat_while, scan, shortcut
from jointnet.spatial.covariance import (
    compute_inverse_and_logdet,
    compute_quadratic_form,
    compute_scm,
    solve_regularized,
)


def export_function(function, path, *examples, int8=False):
    """Export `function`, and return a function that runs the graph."""
    inputs = {f"in{index}": as_input(tensor) for index, tensor in enumerate(examples)}
    with tracing():
        outputs = tensors_in(function(*inputs.values()))
    input_ports = {name: port(tensor) for name, tensor in inputs.items()}
    output_ports = {f"out{index}": port(tensor) for index, tensor in enumerate(outputs)}
    write_graph(path, input_ports, output_ports, int8)
    onnx.checker.check_model(path, full_check=True)
    graph = Graph(path, threads=1)
    return lambda *tensors: list(graph({name: x.numpy() for name, x in zip(inputs, tensors, strict=True)})[0].values())


def to_complex(x):
    return torch.complex(x, x.flip(-1).roll(1, 1))


def assign_in_place(x):
    y = x.clone()
    y[:, 1:, ::2] = 7
    y[0] = y[0] + x[-1]
    y[y > 1] = 0
    return y.mul_(2)


def halve_until_small(x):
    return repeat_while(lambda y: (y / 2, [y.sum()], y.abs().max() > 0.1), x)


def wrap_module(module, prepare=lambda x: x[..., :8]):
    module.eval().requires_grad_(False)
    return lambda x: module(prepare(x))


def to_image(x):
    return x[:, :2, :, None] * torch.arange(6)


CALLS = {
    "arithmetic": lambda x: [2 - x, 1 / (3 + x * x), x % 0.7, x // 0.3, 2**x, x.add(x, alpha=0.5), x.clamp(-1, 0.5)],
    "integers": lambda x: [(n := (9 * x).long()) // 4, n % -3, n / 2, (n > 0) | ~(n != -2), n.cumsum(-1)],
    "functions": lambda x: [x.double().cos(), x.sinc(), torch.atan2(x, x.flip(0) * (x > 0)), F.logsigmoid(9 * x)],
    "sizes": lambda x: [x / len(x), x[..., : max(3, x.shape[2] // 2)], x * x.shape[1] ** -0.5, x[: -x.numel() % 7]],
    "constructors": lambda x: [
        torch.eye(x.shape[1]),
        x.new_ones(len(x), 2),
        torch.arange(-len(x), 3, 2),
        x.tril(-1),
        x.triu(),
    ],
    "layout": lambda x: [x.movedim(0, -1), x.flatten(1), x.repeat(2, 1, 2, 1), x.repeat_interleave(3, 1), x.mT.diff()],
    "splits": lambda x: [x.split([1, x.shape[1] - 1], 1), x[..., :8].chunk(2, -1), x.unfold(2, 6, 4), x.roll(-2, 2)],
    "pads": lambda x: [F.pad(x, (2, 1), mode) for mode in ("reflect", "replicate", "circular")],
    "indices": lambda x: [x[..., None, -1], x[:, [1, 0]], x[x > 0], x[:, x[0, :, 0] > 0], x[0, :, x[0, 0].argsort()]],
    "index pairs": lambda x: [x[torch.arange(len(x))[:, None], x.argmax(1) * 0], x[[0, 0], :, [2, 5]], x[:, [1], [2]]],
    "reductions": lambda x: [x.max(1), x.min(), x.topk(2), (x > 0).max(-1), (x > 0).all(1), x.norm(dim=-1), x.sort()],
    "coincidental shapes": lambda x: [torch.broadcast_tensors(y := x[:1, 0, :1], x[:1, 0, 11:]), y],
    "non-finite values": lambda x: [
        (x.log() / (x < 1)).nan_to_num(posinf=2),
        x.hypot(x + 1),
        x.diff(prepend=x[..., :1]),
    ],
    "scatter": lambda x: [x.scatter_add(2, (x > 0).long(), x), torch.fft.irfft(to_complex(x)[..., :5], 32)],
    "in place": assign_in_place,
    "complex": lambda x: [
        to_complex(x) * to_complex(2 * x).conj() / (to_complex(x) + 9j),
        to_complex(x).angle(),
        to_complex(x).sgn(),
        to_complex(x) @ to_complex(x).mH,
        to_complex(x).exp(),
    ],
    "transforms": lambda x: [
        torch.fft.rfft(x[..., :7]),
        torch.fft.rfft(x, 64),
        torch.fft.irfft(to_complex(x)[..., :5]),
    ],
    "stft": lambda x: torch.stft(x[:, 0], 8, 2, 6, torch.hann_window(6), return_complex=True),
    "covariances": lambda x: [
        sums := compute_scm(to_complex(x)[:, :, None], x[:, :2, None].sigmoid(), include_unweighted=True),
        compute_quadratic_form(to_complex(x)[:, :, None], sums),
        compute_inverse_and_logdet(sums, 1e-2),
    ],
    "loops": lambda x: [
        scan(lambda total, row: (total + to_complex(row), [total]), to_complex(x[0]), x),
        halve_until_small(x),
    ],
    "branches": lambda x: [
        if_else(x[0, 0, 0] > 0, lambda: x[:1], lambda: x.sum(0, True)),
        x if shortcut(len(x) == 2) else x + 0,
        x[..., : longest((x[:, 0] > 0).sum(-1))],
    ],
    "lstm": wrap_module(nn.LSTM(8, 5, 2, batch_first=True)),
    "gru": wrap_module(nn.GRU(8, 5)),
    "norms": wrap_module(
        nn.Sequential(nn.GroupNorm(2, 2), nn.BatchNorm2d(2), nn.PReLU(2), nn.LayerNorm(6), nn.GLU()), to_image
    ),
    "convolutions": wrap_module(
        nn.Sequential(
            nn.Conv2d(2, 4, 3, padding="same", dilation=(2, 1)), nn.GELU(), nn.ConvTranspose2d(4, 2, 3, 2, 1)
        ),
        to_image,
    ),
    "attention": lambda x: [
        F.scaled_dot_product_attention(x, x, x, is_causal=is_causal) for is_causal in (False, True)
    ],
}


@pytest.mark.parametrize("name", CALLS)
def test_exported_call_matches_torch_at_other_shapes(name, tmp_path):
    run = export_function(CALLS[name], tmp_path / "call.onnx", torch.randn(2, 3, 12))
    for x in (torch.randn(1, 2, 9), torch.randn(5, 4, 31), -torch.randn(5, 4, 31)):
        for actual, expected in zip(run(x), tensors_in(CALLS[name](x)), strict=True):
            torch.testing.assert_close(torch.from_numpy(actual), expected, rtol=2e-4, atol=2e-4)


@pytest.fixture(scope="module")
def solver(tmp_path_factory):
    def solve(matrices, right):
        return solve_regularized(torch.view_as_complex(matrices), torch.view_as_complex(right), 1e-6)

    examples = torch.eye(3).double()[..., None] * torch.tensor([1, 0]), torch.ones(3, 2, 2).double()
    return export_function(solve, tmp_path_factory.mktemp("solve") / "solve.onnx", *examples)


@given(st.integers(1, 20), st.integers(1, 30), st.integers(-8, 12))
def test_exported_solve_matches_numpy_at_any_size_rank_and_gain(solver, size, frame_count, gain_exponent):
    y = torch.randn(size, frame_count, dtype=torch.complex128)
    right = torch.randn(size, 3, dtype=torch.complex128)
    matrix = 10.0**gain_exponent * y @ y.mH
    real, imaginary = solver(torch.view_as_real(matrix), torch.view_as_real(right))
    expected = np.linalg.solve((matrix + 1e-6 * matrix.trace() * torch.eye(size)).numpy(), right.numpy())
    np.testing.assert_allclose(real + 1j * imaginary, expected, atol=1e-6 * np.abs(expected).max())


def modify_through_view(x):
    y = x + 1
    y[0].add_(1)
    return y


def copy_into_constant(x):
    y = torch.zeros(4, 3)
    y[:2].copy_(x)
    return y + x[0]


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: x if x.sum() > 0 else -x, "decides in Python"),
        (lambda x: x * x.tolist()[0][0], "decides in Python"),
        (lambda x: x.digamma(), "no ONNX rule for its call of 'digamma'"),
        (lambda x: torch.fft.rfft(x, dim=0), "does not take the arguments"),
        (modify_through_view, "through a view"),
        (copy_into_constant, "through a view"),
    ],
)
def test_tracer_rejects_untraceable_code(function, message, tmp_path):
    builtins = len, min, max
    with pytest.raises(Untraceable, match=message):
        export_function(function, tmp_path / "call.onnx", torch.randn(2, 3))
    assert (len, min, max) == builtins


def test_int8_graph_has_quarter_size_and_small_error(tmp_path):
    linear = nn.Linear(512, 600, bias=False).requires_grad_(False)
    x = torch.randn(40, 512)
    linear.weight *= torch.logspace(-3, 3, 600)[:, None]
    sizes = []
    for int8 in (False, True):
        (actual,) = export_function(linear, tmp_path / "layer.onnx", x[:2], int8=int8)(x)
        sizes.append(sum(file.stat().st_size for file in tmp_path.iterdir()))
        errors = (torch.from_numpy(actual) - linear(x)).norm(dim=0) / linear(x).norm(dim=0)
        assert errors.max() < (0.03 if int8 else 1e-5)
    assert math.isclose(sizes[1] / sizes[0], 0.25, rel_tol=0.02)
