"""Numerical helpers that keep results finite, and invariant to gain and padding."""

from collections.abc import Callable
from functools import wraps
from typing import Any, ParamSpec, TypeVar

import torch
from torch import Tensor

from jointnet.spatial.control import primitive

P = ParamSpec("P")
R = TypeVar("R")

NEGLIGIBLE_ENERGY = 1e-24
"""Energies up to this value are treated as zero."""
LEVEL_FLOOR = 1e-5


def full_precision(function: Callable[P, R]) -> Callable[P, R]:
    """Run `function` without autocast and without TF32 matrix products."""

    @wraps(function)
    def wrapper(*args: P.args, **kwargs: P.kwargs) -> R:
        with torch.autocast("cuda" if torch.is_autocast_enabled("cuda") else "cpu", enabled=False):
            if torch.compiler.is_compiling() or not torch.backends.cuda.matmul.allow_tf32:
                return function(*args, **kwargs)
            torch.backends.cuda.matmul.allow_tf32 = False
            try:
                return function(*args, **kwargs)
            finally:
                torch.backends.cuda.matmul.allow_tf32 = True

    return wrapper


def make_safe_denominator(scale: Tensor) -> Tensor:
    """Replace the zeros of a non-negative divisor with 1. Unlike adding an epsilon, this is gain-invariant."""
    return torch.threshold(scale, NEGLIGIBLE_ENERGY, 1.0)


def make_length_mask(lengths: Tensor, size: int, device: torch.device) -> Tensor:
    """Make a mask (batch, size) that is true at indices below `lengths`."""
    return torch.arange(size, device=device) < lengths.to(device, non_blocking=True)[:, None]


def broadcast_per_example(values: Tensor, like: Tensor) -> Tensor:
    """Reshape `values` (batch, n) to broadcast against `like`, which is (batch, ..., n)."""
    return values.reshape(len(values), *[1] * (like.ndim - 2), values.shape[-1])


def ceil_divide(dividend: Any, divisor: int) -> Any:
    """Divide an integer or an integer tensor, rounding up."""
    return (dividend + divisor - 1) // divisor


class _SquaredMagnitude(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: Tensor) -> Tensor:
        ctx.save_for_backward(values)
        squares = torch.view_as_real(values.resolve_conj()).square()
        return squares[..., 0] + squares[..., 1]

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> Tensor:
        return ctx.saved_tensors[0] * (2 * grad_output)


@primitive
def power(values: Tensor) -> Tensor:
    """Compute |z|² of complex values, without the square root of `abs` and its singular gradient at 0."""
    return _SquaredMagnitude.apply(values)


def compute_mean_energy(energy: Tensor, frame_counts: Tensor) -> Tensor:
    """Average zero-padded `energy` (batch, ..., freq, frame) over its valid bins. Returns (batch, ..., 1, 1)."""
    frame_counts = broadcast_per_example(frame_counts.to(energy.device, non_blocking=True)[:, None], energy)
    return energy.sum((-2, -1), keepdim=True) / (frame_counts * energy.shape[-2])


def compute_relative_level(energy: Tensor, frame_counts: Tensor, floor: float = LEVEL_FLOOR) -> Tensor:
    """Compute log(energy / mean energy + floor), with the mean of `compute_mean_energy`."""
    return torch.log(energy / make_safe_denominator(compute_mean_energy(energy, frame_counts)) + floor)


def normalize_complex(values: Tensor, axis: int | None = None) -> Tensor:
    """Scale complex vectors along `axis` to unit norm, or every element if `axis` is None. Zeros remain zero."""
    energy = power(values) if axis is None else power(values).sum(axis, keepdim=True)
    return values * make_safe_denominator(energy).rsqrt()
