import torch

from jointnet.spatial import Mixture
from tests.helpers import SQUARE, build_array, simulate_anechoic


def whiten_blindly(waveform):
    """Return the unit vectors as (freq, mic, frame)."""
    return Mixture(waveform[None], build_array(SQUARE).without_geometry()).whitened.unit[0].transpose(0, 1)


def test_blind_whitening_cancels_microphone_gains():
    """The gains remain in the weights of the coherence estimate only, so the invariance is approximate."""
    waveform = simulate_anechoic([40, 200], SQUARE, 2, noise=0.2)[0]
    scaled = waveform * torch.tensor([[1], [2], [0.5], [1.4]])

    def compute_agreement(first, second):
        return (first.conj() * second).sum(1).abs().square().mean()

    assert compute_agreement(whiten_blindly(waveform), whiten_blindly(scaled)) > 0.99
    with_geometry = [
        Mixture(signal[None], build_array(SQUARE)).whitened.unit[0].transpose(0, 1) for signal in (waveform, scaled)
    ]
    assert compute_agreement(*with_geometry) < 0.9


def test_blind_whitening_reduces_the_coherence_of_correlated_noise():
    """The input's coherence is 0.96 / 1.96. Weighting loud and quiet bins alike underestimates it, so some remains."""
    unit = whiten_blindly((torch.eye(4) + 0.3) @ torch.randn(4, 64000))[1:-1]
    coherence = 4 * (unit @ unit.mH).mean(0) / unit.shape[-1]
    assert (coherence - torch.eye(4)).abs().max() < 0.96 / 1.96 / 3
