"""The STFT, steering vectors, angles and SCMs, against SciPy and closed forms."""

import math

import numpy as np
import pytest
import scipy.signal
import torch
from hypothesis import given
from hypothesis import strategies as st

from jointnet.spatial import Directions, Grid, Signal, Stft
from jointnet.spatial.angles import to_degrees
from jointnet.spatial.covariance import SteeredPower, apply_weights, compute_scm, solve_regularized
from jointnet.spatial.numerics import power
from tests.helpers import LINE, RING, build_array, build_mixture, compute_azimuth_error, simulate_anechoic

ANGLES = st.floats(-720, 720)


def to_radians(*degrees):
    return torch.tensor([degrees], dtype=torch.float32).deg2rad()


@given(st.integers(1, 3000), st.sampled_from([(512, 256), (512, 128), (1024, 512), (400, 100)]))
def test_stft_round_trips_any_length(sample_count, size_and_hop):
    size, hop = size_and_hop
    stft = Stft(size=size, hop=hop)
    waveform = torch.randn(2, sample_count)
    torch.testing.assert_close(stft.synthesize(stft.analyze(waveform), sample_count), waveform, atol=1e-5, rtol=0)


def test_stft_matches_scipy():
    waveform = np.random.default_rng(0).standard_normal(2000)
    reference = scipy.signal.ShortTimeFFT(np.sqrt(scipy.signal.get_window("hann", 512)), 256, 16000, phase_shift=None)
    actual = Stft(size=512, hop=256).analyze(torch.tensor(waveform, dtype=torch.float32))
    np.testing.assert_allclose(actual, reference.stft(waveform), atol=1e-4)


def test_signal_zeroes_padding_in_waveform_and_spectrum():
    signal = Signal(torch.ones(2, 5000), torch.tensor([5000, 1000]))
    assert signal.waveform[1].sum() == 1000
    assert signal.spectrum[1, :, signal.frames[1] - 1].abs().sum() > 0
    assert signal.spectrum[1, :, signal.frames[1] :].abs().sum() == 0


def test_steering_phase_leads_at_microphone_nearer_the_source():
    array = build_array(np.array([[0.05, 0, 0], [-0.05, 0, 0]]))
    steering = array.steering(torch.tensor([1000.0]), to_radians(0, 90), to_radians(0, 0))[0, :, 0]
    phase = math.tau * 1000 * 0.05 / 343
    torch.testing.assert_close(steering.angle(), torch.tensor([[phase, -phase], [0, 0]]))


def test_near_field_steering_matches_spherical_wave():
    azimuth = to_radians(30)
    elevation = to_radians(40)
    direction = [math.cos(azimuth) * math.cos(elevation), math.sin(azimuth) * math.cos(elevation), math.sin(elevation)]
    path_lengths = np.linalg.norm(0.3 * np.array(direction) - RING, axis=1)
    expected = 0.3 / path_lengths * np.exp(-2j * np.pi * 2000 * (path_lengths - 0.3) / 343)
    actual = build_array(RING).steering(torch.tensor([2000.0]), azimuth, elevation, torch.tensor([[0.3]]))[0, 0, 0]
    np.testing.assert_allclose(actual, expected, atol=1e-4)


def test_near_field_steering_converges_to_far_field():
    array = build_array(RING)
    arguments = (torch.tensor([2000.0]), to_radians(30), to_radians(40))
    actual = array.steering(*arguments, torch.tensor([[50.0]]))
    torch.testing.assert_close(actual, array.steering(*arguments), atol=3e-3, rtol=0)


@given(ANGLES, ANGLES)
def test_angular_distance_is_the_shorter_arc(first, second):
    distance = build_array(RING).compute_angular_distance(to_radians(first), to_radians(second)).rad2deg()
    assert float(distance) == pytest.approx(compute_azimuth_error(first, second), abs=1e-3)


@given(ANGLES, st.floats(0, 360))
def test_angular_distance_of_linear_array_equates_mirror_images(offset, axis):
    axis_direction = np.array([np.cos(np.radians(axis)), np.sin(np.radians(axis)), 0])
    array = build_array(LINE[:, :1] * axis_direction + 1)
    assert array.compute_angular_distance(to_radians(axis + offset), to_radians(axis - offset)) < 1e-4
    distance = array.compute_angular_distance(to_radians(axis + 60), to_radians(axis - 100))
    assert float(distance.rad2deg()) == pytest.approx(40, abs=1e-2)


@given(st.floats(0, 6.28), st.floats(-1.2, 1.2))
def test_cone_projection_preserves_steering_and_applies_only_to_horizontal_linear_arrays(azimuth, elevation):
    array = build_array(LINE[:, [1, 0, 2]], RING, LINE + np.array([[0, 0, 0.03]] + [[0, 0, 0]] * 3))
    angles = (torch.full((3, 1), azimuth), torch.full((3, 1), elevation))
    projected = array.project_to_cone_angle(*angles)
    frequencies = torch.tensor([1000.0])
    expected = array.steering(frequencies, *angles)
    torch.testing.assert_close(array.steering(frequencies, *projected), expected, atol=1e-4, rtol=0)
    assert projected[1][0] == 0
    assert torch.equal(torch.stack(projected)[:, 1:], torch.stack(angles)[:, 1:])


@given(ANGLES)
def test_to_degrees_wraps_to_0_360(degrees):
    actual = to_degrees(math.radians(degrees))
    assert 0 <= actual < 360
    assert compute_azimuth_error(actual, degrees) < 0.006


@given(st.floats(0, 360))
def test_from_logits_interpolates_between_grid_points_and_across_zero(degrees):
    grid = Grid.circle(72)
    logits = grid.compute_gaussian_logits(to_radians(degrees), math.radians(4))[:, :, None]
    directions = Directions.from_logits(grid, logits, torch.zeros(1, 1, 1), math.radians(15))
    assert compute_azimuth_error(float(directions.azimuth.rad2deg()), degrees) < 0.05


def test_from_logits_has_finite_gradient_for_uniform_posterior():
    logits = torch.zeros(1, 1, 1, 72, requires_grad=True)
    Directions.from_logits(Grid.circle(72), logits, torch.zeros(1, 1, 1), 0.3).azimuth.sum().backward()
    assert logits.grad.isfinite().all()
    assert logits.grad.abs().sum() > 0


@given(st.integers(1, 3), st.integers(1, 9), st.integers(1, 3), st.integers(1, 40))
def test_scm_matches_einsum(batch_size, mic_count, mask_count, frame_count):
    y = torch.randn(batch_size, mic_count, 5, frame_count, dtype=torch.complex64)
    weights = torch.rand(batch_size, mask_count, 5, frame_count)
    expected = np.einsum("bkft,bmft,bnft->bkfmn", weights, y, y.conj().resolve_conj())
    np.testing.assert_allclose(compute_scm(y, weights), expected, atol=1e-4)


def test_analytic_gradients_pass_gradcheck(monkeypatch):
    monkeypatch.setattr("jointnet.spatial.scm_kernels.CACHE_BYTES", 1)
    y = torch.randn(2, 3, 5, 4, dtype=torch.complex128, requires_grad=True)
    masks = torch.rand(2, 2, 5, 4, dtype=torch.float64, requires_grad=True)
    beamformer_weights = torch.randn(2, 2, 2, 5, 3, dtype=y.dtype, requires_grad=True)
    assert torch.autograd.gradcheck(compute_scm, (y, masks))
    assert torch.autograd.gradcheck(compute_scm, (y, masks, True))
    assert torch.autograd.gradcheck(compute_scm, (y,))
    assert torch.autograd.gradcheck(apply_weights, (beamformer_weights, y, 3))
    assert torch.autograd.gradcheck(solve_regularized, (compute_scm(y), y.transpose(1, 2)[:, None], 0.1))
    assert torch.autograd.gradcheck(power, (y,))


@pytest.mark.parametrize("gain", [1e-8, 1, 1e9])
def test_diagonal_loading_is_relative_to_trace(gain):
    matrix = gain * torch.diag(torch.tensor([3.0, 1.0]))
    expected = torch.tensor([[1 / 5], [1 / 3]], dtype=torch.complex128)
    torch.testing.assert_close(solve_regularized(matrix, torch.ones(2, 1), 0.5) * gain, expected, rtol=1e-6, atol=0)


def test_steered_power_matches_einsum():
    steering = torch.randn(2, 7, 6, 4, dtype=torch.complex64)
    y = torch.randn(2, 4, 6, 9, dtype=torch.complex64)
    beam_power = np.abs(np.einsum("bpfm,bmft->bfpt", steering.conj().resolve_conj(), y)) ** 2
    expected = beam_power.sum(-1).reshape(2, 3, 2, 7).sum(2)
    np.testing.assert_allclose(SteeredPower(steering, 3)(compute_scm(y))[:, 0], expected, rtol=1e-4)


def test_apply_weights_uses_each_block_for_its_frames():
    weights = torch.randn(1, 2, 3, 5, 4, dtype=torch.complex64)
    y = torch.randn(1, 4, 5, 10, dtype=torch.complex64)
    frame_weights = weights.repeat_interleave(4, 2)[:, :, :10]
    torch.testing.assert_close(apply_weights(weights, y, 4), torch.einsum("bktfm,bmft->bkft", frame_weights.conj(), y))


def test_steering_similarity_is_high_only_at_the_true_doa():
    noise = np.random.default_rng(1).standard_normal(8000)
    whitened = build_mixture(simulate_anechoic([100], sources=[noise], noise=0)[0]).whitened
    steering = whitened.steering(to_radians(100, 200)[..., None], to_radians(0, 0)[..., None])
    similarity = whitened.compute_steering_similarity(steering)[0, :, 20:-20]
    assert similarity[0].median() > 0.99
    assert similarity[1].median() < 0.2
