import numpy as np
import pytest
import torch

from jointnet.simulate import SceneSettings
from jointnet.simulate.degradations import HARMONIC_COUNT, Degradations, apply_degradations, draw_degradations


@pytest.mark.parametrize("frequency", [50, 60])
def test_hum_has_its_harmonic_amplitudes_on_every_channel(frequency):
    amplitudes = np.linspace(1, 0.1, HARMONIC_COUNT)
    mixture = torch.zeros(3, 32000)
    targets = torch.zeros(1, 32000)
    apply_degradations(Degradations(frequency, amplitudes), mixture, targets, torch.tensor([4.0]))
    expected = np.zeros((3, 16001))
    expected[:, 2 * frequency * np.arange(1, HARMONIC_COUNT + 1)] = 2 * amplitudes
    np.testing.assert_allclose(abs(np.fft.rfft(mixture)) / 16000, expected, atol=1e-3)
    assert not targets.any()


def test_narrowband_removes_high_frequencies_from_mixture_and_targets():
    low_tone, high_tone = (2 * torch.pi * torch.tensor([[3000], [4200]]) * torch.arange(16000) / 16000).sin()
    mixture = (low_tone + high_tone).repeat(2, 1)
    targets = mixture[:1].clone()
    apply_degradations(Degradations(cutoff_frequency=3600), mixture, targets, torch.ones(1))
    assert (torch.cat([mixture, targets]) - low_tone)[:, 800:-800].abs().max() < 0.01


def test_degradations_are_drawn_at_their_rates():
    rng = np.random.default_rng(0)
    settings = SceneSettings(hum=0.2, narrowband=0.6)
    draws = [draw_degradations(rng, settings) for _ in range(2000)]
    assert np.mean([draw.hum_amplitudes is not None for draw in draws]) == pytest.approx(0.2, abs=0.03)
    assert np.mean([draw.cutoff_frequency is not None for draw in draws]) == pytest.approx(0.6, abs=0.03)
    assert {draw.hum_frequency for draw in draws} == {0, 50, 60}


def test_default_settings_draw_no_random_numbers():
    rng = np.random.default_rng(0)
    assert draw_degradations(rng, SceneSettings()) == Degradations()
    assert rng.random() == np.random.default_rng(0).random()
