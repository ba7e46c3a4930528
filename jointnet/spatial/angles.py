"""Angle conventions: azimuth points at the talker, anticlockwise from +x; elevation is upwards from the x-y plane."""

import math

import torch
from torch import Tensor


def wrap_angle(angle: Tensor) -> Tensor:
    """Wrap `angle` to [-π, π)."""
    return torch.remainder(angle + math.pi, math.tau) - math.pi


def to_degrees(azimuth: float) -> float:
    """Convert `azimuth` from radians to the output format: degrees in [0, 360), rounded to two decimals."""
    return round(math.degrees(azimuth) % 360, 2) % 360


def compute_unit_vector(azimuth: Tensor, elevation: Tensor) -> Tensor:
    """Compute the Cartesian unit vector (..., 3) that points at the talker."""
    azimuth, elevation = torch.broadcast_tensors(azimuth, elevation)
    return torch.stack([azimuth.cos() * elevation.cos(), azimuth.sin() * elevation.cos(), elevation.sin()], -1)
