import numpy as np
import pytest
import scipy
import torch
import torchaudio
from hypothesis import given, settings
from hypothesis import strategies as st
from spafe.features import pncc as spafe_pncc
from spafe.features.gfcc import gfcc
from spafe.utils.preprocessing import SlidingWindow
from torchaudio.compliance.kaldi import vtln_warp_freq

from jointnet.bundle import load_bundle, save_bundle
from jointnet.layers.gammatone import compute_erb_centres, compute_gammatone_weights
from jointnet.model import Description, JointModel
from jointnet.recognize import ConformerRecognizer, Tokenizer, make_features
from jointnet.recognize.augment import SpecAugment
from jointnet.recognize.features import BIN_COUNT, ENERGY_FLOOR, WARP_KNEE, LogMel, warp_filters
from jointnet.recognize.recognizer import CEPSTRA_CLASSES
from jointnet.spatial import Signal
from jointnet.utils.errors import UserError
from tests.helpers import load_speech, perturb_parameters

TOKENIZER = Tokenizer.train(["left right"])
WAVEFORM = torch.tensor(load_speech(0) + 0.03 * np.random.default_rng(0).standard_normal(16000), dtype=torch.float32)[
    None
]
PADDED_WAVEFORM = torch.nn.functional.pad(WAVEFORM, (241, 0))
parametrize_kinds = pytest.mark.parametrize("kind", CEPSTRA_CLASSES)


def subtract_mean(values):
    return np.asarray(values) - np.asarray(values).mean(0)


def compute_unliftered_cepstra(extractor):
    """Compute the mean-normalized cepstra of `WAVEFORM`, without the lifter and the output scale."""
    return (2 * extractor(Signal(WAVEFORM))[0][0] / extractor.lifter).numpy()


def compute_torchaudio_mel(waveform):
    transform = torchaudio.transforms.MelSpectrogram(
        16000, 400, hop_length=160, f_min=60, f_max=7600, n_mels=40, center=False, mel_scale="slaney"
    )
    return transform(torchaudio.functional.preemphasis(waveform)[:, 1:])


def test_mel_energies_match_torchaudio():
    waveform = torch.tensor(load_speech(0), dtype=torch.float32)[None]
    expected = compute_torchaudio_mel(waveform).mT
    torch.testing.assert_close(LogMel(40).compute_energies(waveform), expected, rtol=1e-3, atol=1e-4)


def test_mfcc_and_deltas_match_torchaudio():
    extractor = make_features("mfcc", 40)
    mel = compute_torchaudio_mel(PADDED_WAVEFORM)[0]
    dct_basis = torchaudio.functional.create_dct(13, 40, None) / 80
    orders = [((mel + ENERGY_FLOOR * mel.mean()).log().T @ dct_basis * extractor.lifter).T]
    for _ in range(2):
        orders.append(torchaudio.functional.compute_deltas(orders[-1]))
    np.testing.assert_allclose(2 * extractor(Signal(WAVEFORM))[0][0], subtract_mean(torch.cat(orders).T), atol=1e-3)


def test_gammatone_weights_match_scipy():
    frequencies = np.linspace(0, 8000, 257)
    weights = compute_gammatone_weights(torch.tensor(frequencies), 12, 200, 6000)
    for actual, centre in zip(weights, compute_erb_centres(12, 200, 6000).tolist(), strict=True):
        taps = scipy.signal.gammatone(centre, "fir", numtaps=2000, fs=16000)
        np.testing.assert_allclose(actual, abs(scipy.signal.freqz(*taps, frequencies, fs=16000)[1]), atol=3e-3)


def test_gammatone_cepstra_match_spafe_with_same_filters():
    extractor = make_features("gammatone", 32, deltas=0)
    samples = PADDED_WAVEFORM[0, 1:].double().numpy()
    window = SlidingWindow(win_type="hanning")
    expected = gfcc(samples, window=window, nfilts=32, nfft=400, fbanks=extractor.filters.T.numpy())
    expected = subtract_mean(expected) * np.r_[2**0.5, np.ones(12)]
    actual = compute_unliftered_cepstra(extractor)
    # spafe's window is one sample shorter.
    np.testing.assert_allclose(actual / actual.std(), expected / expected.std(), atol=0.03)


@pytest.mark.parametrize("kind", ["plp", "rasta_plp"])
def test_plp_matches_all_pole_cepstra_from_scipy(kind):
    """spafe cannot be the reference: it weights loudness by energy, not frequency, and applies RASTA across bands."""
    frequencies = np.linspace(0, 8000, 201)
    bark_centres = (np.arange(21) + 0.5) * 6 * np.arcsinh(8000 / 600) / 21
    offsets = bark_centres - 6 * np.arcsinh(frequencies / 600)[:, None]
    masking = np.select([offsets < -0.5, offsets > 0.5], [10 ** (2.5 * (offsets + 0.5)), 10 ** (0.5 - offsets)], 1)
    omega = 1200 * np.pi * np.sinh(bark_centres / 6)
    loudness = (omega**2 + 56.8e6) * omega**4 / ((omega**2 + 6.3e6) ** 2 * (omega**2 + 0.38e9))
    frames = np.lib.stride_tricks.sliding_window_view(PADDED_WAVEFORM[0, 1:].numpy(), 400)[::160]
    energies = abs(np.fft.rfft(frames * scipy.signal.get_window("hann", 400))) ** 2 @ masking * loudness
    energies = energies / energies.mean() + ENERGY_FLOOR
    if kind == "rasta_plp":
        deltas = scipy.signal.savgol_filter(np.log(energies), 5, 1, deriv=1, axis=0, mode="nearest")
        energies = np.exp(scipy.signal.lfilter([1], [1, -0.94], deltas, axis=0)) * np.maximum(loudness, ENERGY_FLOOR)
    expected = []
    for lags in scipy.fft.dct(np.cbrt(energies))[:, :13]:
        coefficients = scipy.linalg.solve_toeplitz(lags[:-1], lags[1:])
        spectrum = (lags[0] - coefficients @ lags[1:]) / abs(np.fft.rfft(np.r_[1, -coefficients], 1024)) ** 2
        expected.append(np.fft.irfft(np.log(spectrum))[:13])
    actual = compute_unliftered_cepstra(make_features(kind, 21, deltas=0))
    np.testing.assert_allclose(actual, subtract_mean(expected), atol=1e-4)


def test_pncc_matches_composition_of_spafe_steps():
    extractor = make_features("pncc", 40, deltas=0)
    energies = extractor.compute_energies(PADDED_WAVEFORM)[0].double().numpy()
    medium_power = spafe_pncc.medium_time_power_calculation(np.pad(energies, ((2, 2), (0, 0)), "edge"))[2:-2]

    def track_envelope(power):
        """spafe's filter starts from zero, so a prepended frame sets the standard initial value."""
        return spafe_pncc.asymmetric_lowpass_filtering(np.r_[900 * power[:1], power])[1:]

    noise = track_envelope(medium_power)
    rectified = np.maximum(medium_power - noise, 0)
    floor = track_envelope(rectified)
    masked = np.maximum(spafe_pncc.temporal_masking(rectified), floor)
    gains = np.where(medium_power >= 2 * noise, masked, floor) / medium_power
    smoothed = np.stack([gains[:, max(0, band - 4) : band + 5].mean(1) for band in range(40)], 1)
    expected = scipy.fft.dct((energies * smoothed / energies.mean() + 1e-8) ** (1 / 15))[:, :13] / 80
    np.testing.assert_allclose(compute_unliftered_cepstra(extractor), subtract_mean(expected), atol=1e-5)


def test_rasta_removes_channel_change_that_plp_retains():
    original = WAVEFORM.repeat(1, 3)
    filtered = torch.cat([original[:, :16000], torchaudio.functional.preemphasis(original, 0.6)[:, 16000:]], 1)

    def measure_steady_state_shift(kind):
        extractor = make_features(kind, 21, deltas=0)
        difference = (extractor(Signal(filtered))[0] - extractor(Signal(original))[0])[0, :, 1:]
        return (difference[200:].mean(0) - difference[:90].mean(0)).norm()

    assert measure_steady_state_shift("rasta_plp") < 0.2 * measure_steady_state_shift("plp")


@parametrize_kinds
@pytest.mark.parametrize("causal", [False, True])
def test_features_are_invariant_to_padding_and_gain(kind, causal):
    extractor = make_features(kind, 24, causal=causal)
    batch = torch.randn(3, 20000)
    batch[0, :16000] = WAVEFORM * 2**-13
    batch[1, :16000] = WAVEFORM * 2**15
    actual, lengths, _ = extractor(Signal(batch, torch.tensor([15990, 15990, 20000])))
    expected = extractor(Signal(WAVEFORM[:, :15990]))[0]
    torch.testing.assert_close(actual[:2, :100], expected.expand(2, -1, -1), atol=1e-4, rtol=0)
    assert lengths.tolist() == [100, 100, 125]
    assert not actual[:2, 100:].any()
    assert 0.5 < expected[..., :13].std() < 2


@parametrize_kinds
@settings(max_examples=8)
@given(hop_counts=st.lists(st.integers(1, 12), min_size=1, max_size=5), last_size=st.integers(1, 800))
def test_causal_features_are_invariant_to_chunking(kind, hop_counts, last_size):
    extractor = make_features(kind, 24, causal=True)
    sizes = [160 * hop_count for hop_count in hop_counts] + [last_size]
    waveform = WAVEFORM[:, 4000 : 4000 + sum(sizes)]
    state = None
    outputs = []
    for segment in waveform.split(sizes, 1):
        output, _, state = extractor(Signal(segment), state)
        outputs.append(output)
    torch.testing.assert_close(torch.cat(outputs, 1), extractor(Signal(waveform))[0], atol=1e-4, rtol=0)


@parametrize_kinds
def test_features_pass_gradcheck(kind):
    extractor = make_features(kind, 16, 6).double()
    waveform = WAVEFORM[:, 4000:5600].double().requires_grad_()
    assert torch.autograd.gradcheck(lambda samples: extractor(Signal(samples))[0], waveform, fast_mode=True)


@parametrize_kinds
@pytest.mark.parametrize("causal", [False, True])
def test_features_and_gradients_are_finite_for_silence_in_half_precision(kind, causal):
    is_second_half = torch.arange(16000) > 8000
    rows = [0 * WAVEFORM, 1e-4 * WAVEFORM * is_second_half, 32768 * WAVEFORM * ~is_second_half, WAVEFORM]
    waveform = torch.cat(rows).requires_grad_()
    with torch.autocast("cpu", torch.float16):
        output = make_features(kind, 24, causal=causal)(Signal(waveform, torch.tensor([16000, 16000, 16000, 1])))[0]
    (output * torch.randn_like(output)).sum().backward()
    assert output.isfinite().all()
    assert waveform.grad.isfinite().all()


@parametrize_kinds
def test_bundle_round_trips_feature_settings(kind, tmp_path):
    spec = {"name": "conformer", "width": 16, "layers": 1, "mels": 24, "features": kind, "cepstra": 10, "deltas": 1}
    model = perturb_parameters(JointModel(Description(recognizer=spec), TOKENIZER))
    loaded = load_bundle(save_bundle(model, tmp_path)).recognizer
    assert (type(loaded.features), loaded.features.size) == (CEPSTRA_CLASSES[kind], 20)
    assert torch.equal(loaded(Signal(WAVEFORM))[0].features, model.recognizer(Signal(WAVEFORM))[0].features)


def test_make_features_rejects_more_cepstra_than_bands():
    with pytest.raises(UserError, match=r"recognizer\.cepstra=13 exceeds model\.recognizer\.mels=12"):
        make_features("plp", 12)


@given(st.floats(0.7, 1.3))
def test_warp_matches_torchaudio_kaldi_vtln(warp):
    frequencies = torch.linspace(0, 8000, BIN_COUNT)
    expected = vtln_warp_freq(1.0, WARP_KNEE * 8000, 0.0, 8000.0, 1 / warp, frequencies)
    actual = warp_filters(frequencies[:, None], torch.tensor([warp]))[0, :, 0]
    torch.testing.assert_close(actual, expected, atol=0.5, rtol=0)


def test_warp_moves_tone_to_band_of_scaled_frequency():
    extractor = make_features("log_mel", 64)
    tones = torch.sin(2 * np.pi / 16000 * torch.tensor([[2000.0], [2400.0]]) * torch.arange(1000))
    peak_bands = extractor.compute_energies(tones)[:, 0].argmax(-1)
    warped_peak_bands = extractor.compute_energies(tones, torch.tensor([1.2, 1.0]))[:, 0].argmax(-1)
    assert warped_peak_bands[0] == warped_peak_bands[1] == peak_bands[1] > peak_bands[0]


def test_warp_is_sampled_per_stream_and_only_in_training():
    augment = SpecAugment(frequency_masks=0, time_masks_per_second=0, warp=0.1)
    recognizer = ConformerRecognizer(16, 1, dropout=0, augment=augment, tokenizer=TOKENIZER)
    identical_streams = Signal(WAVEFORM.repeat(2, 1))
    assert not torch.allclose(*recognizer.train()(identical_streams)[0].features, atol=1e-3)
    assert torch.allclose(*recognizer.eval()(identical_streams)[0].features, atol=1e-5)
    assert torch.stack(augment.sample_warps(2000).aminmax()).tolist() == pytest.approx([0.9, 1.1], abs=1e-3)


def test_band_energy_gradient_matches_finite_differences():
    features = make_features("log_mel", 8).double()
    features.filters.uniform_()  # Mel filters are zero at DC and at the Nyquist frequency.
    waveform = torch.randn(1, 561, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(features.compute_energies, waveform, eps=1e-3)  # Exact for a quadratic.
