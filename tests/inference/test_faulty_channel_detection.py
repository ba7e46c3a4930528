import torch

from jointnet.inference.channel_faults import detect_faulty_channels
from tests.helpers import load_speech, simulate_anechoic


def test_detect_faulty_channels_finds_silent_quiet_and_noise_channels():
    mixture, _ = simulate_anechoic([30, 200], seconds=3)
    assert detect_faulty_channels(mixture) == {}
    mixture[[0, 3]] = 0
    mixture[4] *= 10 ** (-30 / 20)
    mixture[6] = mixture[6].std() * torch.randn(mixture.shape[1])
    assert detect_faulty_channels(mixture) == {0: "silent", 3: "silent", 4: "30 dB too quiet", 6: "noise only"}


def test_detect_faulty_channels_accepts_stationary_noise():
    assert detect_faulty_channels(torch.randn(4, 32000)) == {}


def test_detect_faulty_channels_accepts_one_loud_channel():
    gains = torch.tensor([[1], [1], [1], [30]])
    assert detect_faulty_channels(torch.tensor(load_speech(0, 2), dtype=torch.float32) * gains) == {}
