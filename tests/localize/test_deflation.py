"""The deflation loop and the bin features, against closed forms."""

import math

import torch

from jointnet.localize.bin_features import CONTRAST_FLOOR, compute_contrast, compute_frame_coherence
from jointnet.localize.deflation import DoaEstimate, run_deflation
from jointnet.spatial import Grid


def test_run_deflation_attenuates_bins_and_azimuths_of_earlier_sources():
    """Source k has the k-th unit vector as its steering vector, so its similarity is the energy in microphone k."""
    energy_fractions = torch.tensor([[1.0, 0.0, 0.5], [0.0, 1.0, 0.3], [0.0, 0.0, 0.2]])
    unit_spectrum = energy_fractions.sqrt().cfloat()[None, :, None]
    inputs = []

    def estimate_source(slot, bin_weights, suppression_map):
        inputs.append((bin_weights.flatten(), suppression_map[0]))
        azimuth = torch.tensor([[slot * math.pi]])
        return DoaEstimate(None, None, azimuth, None, torch.eye(3).cfloat()[None, None, slot])

    estimates = run_deflation(estimate_source, 3, Grid.circle(4), unit_spectrum, torch.ones(1, 1, 1, 3), math.pi / 2)
    bin_weights, suppression_maps = map(torch.stack, zip(*inputs, strict=True))
    assert len(estimates) == 3
    torch.testing.assert_close(bin_weights, torch.tensor([[1, 1, 1], [0, 1, 0.5**2], [0, 0, 0.5**2 * 0.7**2]]))
    deviations = torch.tensor([[math.inf] * 4, [0, 1, 2, 1], [0, 1, 0, 1]])
    torch.testing.assert_close(suppression_maps, (-0.5 * deviations.square()).exp())


def test_compute_contrast_is_relative_to_valid_frames_of_each_frequency():
    energy = torch.tensor([[[1.0, 3.0, 0.0], [50.0, 50.0, 0.0]]])
    expected = torch.tensor([[[0.5, 1.5, 0.0], [1.0, 1.0, 0.0]]]) + CONTRAST_FLOOR
    torch.testing.assert_close(compute_contrast(energy, torch.tensor([2])), expected.log())


def test_compute_frame_coherence_ignores_common_phase():
    frames = torch.tensor([[1, 0], [1j, 0], [0.6, 0.8j], [0.8, -0.6j]])
    torch.testing.assert_close(compute_frame_coherence(frames.T[None, :, None]), torch.tensor([[[1, 0.36, 0]]]))
