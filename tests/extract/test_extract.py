"""Beamformers, the mask network and WPE, against other libraries and closed forms."""

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pyroomacoustics as pra
import pytest
import scipy.linalg
import torch
import torchaudio.functional as taf
from nara_wpe.wpe import build_y_tilde
from nara_wpe.wpe import wpe as nara_wpe

from jointnet.evaluate.metrics import compute_si_sdr
from jointnet.extract import (
    CdUnet,
    DelayAndSum,
    Gev,
    Lcmp,
    Lcmv,
    MaskNetwork,
    Mpdr,
    MultichannelWiener,
    SidelobeCanceller,
    SoudenMvdr,
    SteeringMvdr,
    Superdirective,
    Wpd,
    Wpe,
)
from jointnet.extract.talker_axis import compute_talker_posteriors, sum_over_interferers
from jointnet.spatial import Directions, Mixture, Signal, Streams
from jointnet.spatial.numerics import power
from tests.helpers import (
    RING,
    SQUARE,
    build_array,
    build_directions,
    build_mixture,
    load_speech,
    perturb_parameters,
    simulate_anechoic,
    simulate_plane_wave,
)

ROOM_ARRAY = RING[1:5]


class Scene(NamedTuple):
    mixture: Mixture
    directions: Directions
    streams: Streams
    """With oracle masks."""
    targets: torch.Tensor

    @property
    def first_mask(self):
        return self.streams.mask_logits[0, 0].sigmoid()


@pytest.fixture(scope="module")
def scene():
    waveform, images = simulate_anechoic([40, 160], seconds=2, noise=0.1)
    mixture = build_mixture(waveform)
    target_spectra = Signal(images[None, :, 0]).spectrum
    logits = ((power(target_spectra) + 1e-12) / (power(mixture.reference.spectrum - target_spectra) + 1e-12)).log()
    return Scene(mixture, build_directions(40, 160), Streams.mono(target_spectra, mixture, logits), images[:, 0])


@pytest.fixture(scope="module")
def soft_mask_scene(scene):
    """Both streams have the first talker's mask, clamped so that neither SCM is ill-conditioned."""
    logits = scene.first_mask.clamp(0.05, 0.95).logit().expand(1, 2, -1, -1)
    return scene._replace(streams=replace(scene.streams, mask_logits=logits))


def run_extractor(extractor, scene):
    return extractor(scene.mixture, scene.directions, scene.streams)[0]


def compute_weights(beamformer, scene):
    """Return (talker, freq, mic)."""
    return run_extractor(beamformer, scene).weights[0, :, 0].numpy()


def compute_steering(scene):
    """Return (talker, freq, mic), relative to the first microphone."""
    azimuth = np.radians([40, 160])
    lead_seconds = (RING - RING[0])[:, :2] @ np.stack([np.cos(azimuth), np.sin(azimuth)]) / 343
    return np.exp(2j * np.pi * scene.mixture.frequencies.numpy()[None, :, None] * lead_seconds.T[:, None])


def compute_torchaudio_scm(scene, mask=None):
    return taf.psd(scene.mixture.spectrum[0].to(torch.complex128), mask)


def compute_unnormalized_scms(spectrum, mask):
    """Return the target and interference SCMs of `spectrum` (mic, freq, frame)."""
    spectrum = torch.as_tensor(spectrum).cdouble()
    return [taf.psd(spectrum, weights, normalize=False).numpy() for weights in (mask, 1 - mask)]


def add_diagonal_loading(scms, loading):
    return scms + loading * np.trace(scms, axis1=1, axis2=2)[:, None, None] * np.eye(scms.shape[1])


def compute_principal_eigenvectors(target_scms, noise_scms):
    return np.array([scipy.linalg.eigh(*pair)[1][:, -1] for pair in zip(target_scms, noise_scms, strict=True)])


def compute_relative_error(actual, expected):
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


def test_compute_talker_posteriors_leaves_mass_for_noise():
    odds = torch.tensor([1.0, 2.0, 0.0]).view(1, 3, 1, 1)
    torch.testing.assert_close(compute_talker_posteriors(odds.log()), odds / 4)


def test_sum_over_interferers_weights_other_talkers_by_activity():
    actual = sum_over_interferers(torch.tensor([[1.0, 10.0, 100.0]]), torch.tensor([[1.0, 0.5, 0.0]]))
    assert actual.tolist() == [[5, 1, 6]]


@pytest.mark.parametrize("beamformer_class", [DelayAndSum, Superdirective, Mpdr, SteeringMvdr])
def test_beamformer_is_distortionless(beamformer_class, scene):
    response = (compute_weights(beamformer_class(), scene).conj() * compute_steering(scene)).sum(-1)
    np.testing.assert_allclose(response, 1, atol=1e-3)


def test_delay_and_sum_has_maximum_white_noise_gain(scene):
    np.testing.assert_allclose((np.abs(compute_weights(DelayAndSum(), scene)) ** 2).sum(-1), 1 / 7, rtol=1e-5)


def test_superdirective_matches_closed_form(scene):
    spacing = np.linalg.norm(RING[:, None] - RING, axis=-1)
    coherence = np.sinc(2 * scene.mixture.frequencies.numpy()[:, None, None] * spacing / 343) + 0.07 * np.eye(7)
    steering = compute_steering(scene)
    numerator = np.linalg.solve(coherence, steering[..., None])[..., 0]
    expected = numerator / (steering.conj() * numerator).sum(-1, keepdims=True)
    np.testing.assert_allclose(compute_weights(Superdirective(loading=0.01), scene), expected, atol=1e-4)


@pytest.mark.parametrize("beamformer_class", [Mpdr, SteeringMvdr])
def test_steered_beamformer_matches_torchaudio(beamformer_class, scene):
    noise_scm = compute_torchaudio_scm(scene, 1 - scene.first_mask if beamformer_class.needs_masks else None)
    expected = taf.mvdr_weights_rtf(torch.tensor(compute_steering(scene)[0]), noise_scm, 0, diag_eps=1e-3, eps=0)
    np.testing.assert_allclose(compute_weights(beamformer_class(1e-3), scene)[0], expected, atol=2e-3)


def test_souden_mvdr_matches_torchaudio(soft_mask_scene):
    target_scm = compute_torchaudio_scm(soft_mask_scene, soft_mask_scene.first_mask)
    noise_scm = compute_torchaudio_scm(soft_mask_scene, 1 - soft_mask_scene.first_mask)
    expected = taf.mvdr_weights_souden(target_scm, noise_scm, 0, diag_eps=1e-3, eps=0)
    np.testing.assert_allclose(compute_weights(SoudenMvdr(1e-3), soft_mask_scene)[0], expected, atol=2e-3)


@pytest.mark.parametrize("mic_count", [2, 7])
def test_souden_mvdr_preserves_talker_without_interference(mic_count):
    waveform = simulate_anechoic([40], RING[:mic_count], seconds=6, noise=1e-6)[0]
    mixture = build_mixture(waveform, RING[:mic_count])
    streams = Streams(mixture.reference, torch.full_like(mixture.reference.spectrum.real, 14))
    output = SoudenMvdr()(mixture, build_directions(40), streams)[0].signal.waveform[0, 0, 0]
    assert (output - waveform[0]).norm() < 0.03 * waveform[0].norm()


@pytest.mark.parametrize("normalization", ["reference", "blind"])
def test_gev_matches_scipy(soft_mask_scene, normalization):
    target_scms, noise_scms = compute_unnormalized_scms(soft_mask_scene.mixture.spectrum[0], soft_mask_scene.first_mask)
    noise_scms = add_diagonal_loading(noise_scms, 1e-3)
    eigenvectors = compute_principal_eigenvectors(target_scms, noise_scms)
    transfer_function = np.einsum("fmn,fn->fm", noise_scms, eigenvectors)
    response = (eigenvectors.conj() * transfer_function).sum(-1, keepdims=True)
    if normalization == "reference":
        gain = transfer_function[:, :1].conj()
    else:
        mean_magnitude = np.sqrt((np.abs(transfer_function) ** 2).mean(-1, keepdims=True))
        gain = mean_magnitude * np.exp(-1j * np.angle(transfer_function[:, :1]))
    actual = compute_weights(Gev(normalization, 12, 1e-3), soft_mask_scene)[0]
    np.testing.assert_allclose(actual, eigenvectors * gain / response, atol=2e-3)


def test_gev_is_parallel_to_speechbrain(soft_mask_scene):
    from speechbrain.processing.decomposition import gevd

    def pack_upper_triangle(scms):
        return torch.view_as_real(torch.tensor(scms[None, None, 1:-1, *np.triu_indices(7)])).mT

    target_scms, noise_scms = compute_unnormalized_scms(soft_mask_scene.mixture.spectrum[0], soft_mask_scene.first_mask)
    eigenvectors = gevd(pack_upper_triangle(target_scms), pack_upper_triangle(add_diagonal_loading(noise_scms, 1e-3)))[
        0
    ]
    expected = torch.view_as_complex(eigenvectors[0, 0, :, :, -1].contiguous())
    actual = torch.tensor(compute_weights(Gev(loading=1e-3), soft_mask_scene)[0, 1:-1])
    similarity = (actual.conj() * expected).sum(-1).abs() / (actual.norm(dim=-1) * expected.norm(dim=-1))
    assert similarity.quantile(0.1) > 0.999


@pytest.mark.parametrize("suppression", [1, 4])
def test_multichannel_wiener_matches_least_squares(soft_mask_scene, suppression):
    """The cost is the distortion under the mask, plus `suppression` times the output power under its complement."""
    spectrum = soft_mask_scene.mixture.spectrum[0].permute(1, 2, 0).numpy()
    mask = soft_mask_scene.first_mask.numpy()
    weights = compute_weights(MultichannelWiener(suppression, loading=1e-9), soft_mask_scene)[0]
    for bin_index in range(30, 257, 25):
        target_rows = np.sqrt(mask[bin_index, :, None]) * spectrum[bin_index]
        noise_rows = np.sqrt(suppression * (1 - mask[bin_index, :, None])) * spectrum[bin_index]
        desired = np.r_[target_rows[:, 0], np.zeros(len(noise_rows))]
        expected = np.linalg.lstsq(np.vstack([target_rows, noise_rows]), desired, rcond=None)[0]
        np.testing.assert_allclose(weights[bin_index].conj(), expected, atol=2e-3)


def test_gsc_matches_pyroomacoustics_nlms(scene):
    spectrum = 1e3 * scene.mixture.spectrum[0, :, 20:].numpy()
    steering = compute_steering(scene)[0].T[:, 20:, None]
    beam = (steering.conj() * spectrum).mean(0)
    blocked = spectrum - steering * beam
    nlms = pra.adaptive.SubbandLMS(7, len(beam), mu=0.3)
    errors = []
    for frame in range(spectrum.shape[-1]):
        nlms.X[:-1] = blocked[1:, :, frame]  # Its tap axis holds the microphones.
        nlms.update(blocked[0, :, frame], beam[:, frame])
        errors.append(nlms.E / 1e3)
    streams, _ = SidelobeCanceller(step=0.3, caution=0, memory=1e9)(scene.mixture, scene.directions)
    assert compute_relative_error(streams.signal.spectrum[0, 0, 0, 20:].numpy(), np.transpose(errors)) < 1e-3


def test_gsc_keeps_filters_through_digital_silence():
    waveform, images = simulate_anechoic([40, 160], seconds=3, noise=0.02)
    mixture = build_mixture(torch.cat([waveform, torch.zeros(7, 32000), waveform], 1))
    beam = DelayAndSum()(mixture, build_directions(40))[0].signal.waveform[0, 0, 0]
    output = SidelobeCanceller()(mixture, build_directions(40))[0].signal.waveform[0, 0, 0]
    before_silence = compute_si_sdr(output[:48000], images[0, 0])
    after_silence = compute_si_sdr(output[-48000:], images[0, 0])
    assert after_silence > before_silence > compute_si_sdr(beam[:48000], images[0, 0]) + 3


def test_lcmp_passes_target_and_nulls_interferer(scene):
    responses = np.einsum("kfm,jfm->fkj", compute_weights(Lcmp(slack=1e-6), scene).conj(), compute_steering(scene))
    np.testing.assert_allclose(responses[20:], np.broadcast_to(np.eye(2), responses[20:].shape), atol=5e-3)


def test_lcmv_passes_target_and_nulls_interferer():
    mixture = build_mixture(torch.randn(4, 4000), SQUARE)
    directions = build_directions(30, 170)
    weights = Lcmv(slack=1e-6)(mixture, directions)[0].weights[0, :, 0, 30:100]
    steering = directions.steering(mixture.array, mixture.frequencies)[0, :, 0, 30:100]
    responses = torch.einsum("afm,bfm->fab", weights.conj().cfloat(), steering)
    torch.testing.assert_close(responses, torch.eye(2).cfloat().expand_as(responses), atol=1e-3, rtol=0)


def test_lcmp_ignores_inactive_talker(scene):
    one_talker_scene = scene._replace(directions=scene.directions.with_presence(torch.tensor([[True, False]])))
    actual = compute_weights(Lcmp(slack=1e-7), one_talker_scene)[0]
    np.testing.assert_allclose(actual, compute_weights(Mpdr(), scene)[0], atol=1e-4)


@pytest.mark.parametrize(
    "beamformer", [Mpdr(), Lcmp(), SteeringMvdr(), SoudenMvdr(), Gev(), MultichannelWiener(), Wpd(taps=1)], ids=type
)
def test_adaptive_beamformer_separates_talkers(beamformer, scene):
    assert compute_si_sdr(run_extractor(beamformer, scene).signal.waveform[0, :, 0], scene.targets).min() > 8


@pytest.fixture(scope="module")
def moving_scene():
    """The first talker jumps from 40° to 160° at the midpoint."""
    source = load_speech(0, 2.048)
    midpoint = len(source) // 2
    image = np.hstack(
        [simulate_plane_wave(source, 40, RING)[:, :midpoint], simulate_plane_wave(source, 160, RING)[:, midpoint:]]
    )
    mixture = build_mixture(
        torch.tensor(image + simulate_plane_wave(load_speech(1, 2.048), 280, RING), dtype=torch.float32)
    )
    trajectory = torch.tensor([[[40.0, 160, 160], [280, 280, 280]]]).deg2rad()
    grid = build_directions(0).grid
    logits = grid.compute_gaussian_logits(trajectory, 0.02)
    directions = Directions.from_logits(grid, logits, torch.full_like(trajectory, 9), 0.1, midpoint // mixture.stft.hop)
    return Scene(mixture, directions, None, torch.tensor(image[0], dtype=torch.float32))


def test_beamformer_follows_moving_talker(moving_scene):
    tracking = run_extractor(Lcmp(), moving_scene).signal.waveform[0, 0, 0]
    static = run_extractor(Lcmp(), moving_scene._replace(directions=build_directions(40, 280))).signal.waveform[0, 0, 0]
    assert compute_si_sdr(tracking, moving_scene.targets) > max(8, compute_si_sdr(static, moving_scene.targets) + 4)


def test_mask_network_accepts_block_directions(moving_scene):
    assert run_extractor(MaskNetwork(), moving_scene).mask_logits.shape[-1] == moving_scene.mixture.spectrum.shape[-1]


def test_mask_network_depends_on_beamwidth(scene):
    network = perturb_parameters(MaskNetwork())
    azimuth = scene.directions.azimuth[..., 0]
    narrow = network(scene.mixture, Directions.at(azimuth, beamwidth=math.radians(10)))[0].mask_logits
    wide = network(scene.mixture, Directions.at(azimuth, beamwidth=math.radians(50)))[0].mask_logits
    assert (narrow - wide).abs().mean() > 0.1


def test_mask_network_is_equivariant_to_talker_order(scene):
    network = perturb_parameters(MaskNetwork())
    expected = network(scene.mixture, build_directions(40, 160))[0].mask_logits.flip(1)
    torch.testing.assert_close(network(scene.mixture, build_directions(160, 40))[0].mask_logits, expected)


def test_cdunet_chunked_output_matches_offline():
    mixture = build_mixture(simulate_anechoic([40, 200], SQUARE)[0], SQUARE)
    network = CdUnet()
    state = None
    outputs = []
    for chunk in mixture.spectrum.split(20, -1):
        lengths = torch.tensor([(chunk.shape[-1] - 1) * 256])
        streams, state = network(Mixture(chunk, build_array(SQUARE), lengths), build_directions(40), None, state)
        outputs.append(streams.signal.spectrum)
    expected = network(mixture, build_directions(40))[0].signal.spectrum
    torch.testing.assert_close(torch.cat(outputs, -1), expected, atol=1e-4, rtol=0)


@pytest.fixture(scope="module")
def reverberant_recording():
    """The microphones' signals at an RT60 of 0.6 s, and the first one's direct path with 50 ms of reflections."""
    absorption, max_order = pra.inverse_sabine(0.6, [6, 5, 3])
    room = pra.ShoeBox([6, 5, 3], fs=16000, materials=pra.Material(absorption), max_order=max_order)
    room.add_microphone_array((ROOM_ARRAY + np.array([3, 2.2, 1])).T)
    room.add_source([1.2, 3.5, 1.5], signal=load_speech(0, 6))
    room.simulate()
    waveform = room.mic_array.signals[:, :96000]
    rir = room.rir[0][0]
    early_target = np.convolve(load_speech(0, 6), rir[: np.abs(rir).argmax() + 800])[:96000]
    waveform = waveform + 0.03 * waveform.std() * np.random.default_rng(0).standard_normal(waveform.shape)
    return torch.tensor(waveform, dtype=torch.float32), torch.tensor(early_target, dtype=torch.float32)


@pytest.fixture(scope="module")
def reverberant_scene(reverberant_recording):
    waveform, early_target = reverberant_recording
    mixture = build_mixture(waveform, ROOM_ARRAY)
    target_spectrum = Signal(early_target[None, None]).spectrum
    logits = (power(target_spectrum) / power(mixture.reference.spectrum - target_spectrum)).log().clamp(-4, 4)
    return Scene(mixture, build_directions(0), Streams(mixture.reference, logits), early_target)


def run_nara_wpe(mixture, tap_count):
    return nara_wpe(mixture.spectrum[0].transpose(0, 1).numpy().astype(complex), tap_count, 2, 3).transpose(1, 0, 2)


def test_wpe_matches_nara_wpe(reverberant_scene):
    actual = Wpe(taps=5, delay=2, iterations=3, floor=1e-8)(reverberant_scene.mixture)[0].spectrum[0].numpy()
    assert compute_relative_error(actual, run_nara_wpe(reverberant_scene.mixture, 5)) < 0.002


@pytest.mark.parametrize(("floor", "tolerance"), [(1e-5, 0.05), (1e-6, 0.05), (1e-10, 0.002)])
def test_wpe_matches_nara_wpe_with_many_taps_and_low_floor(reverberant_recording, floor, tolerance):
    mixture = build_mixture(reverberant_recording[0][:, :48000], ROOM_ARRAY)
    actual = Wpe(taps=14, floor=floor, loading=1e-14)(mixture)[0].spectrum[0].numpy()
    assert compute_relative_error(actual, run_nara_wpe(mixture, 14)) < tolerance


def test_wpe_caution_preserves_short_dry_recording():
    mixture = build_mixture(torch.randn(7, 24000))
    assert compute_si_sdr(Wpe(floor=1, caution=0)(mixture)[0].waveform, mixture.waveform).max() < 6
    assert compute_si_sdr(Wpe(floor=1, caution=1)(mixture)[0].waveform, mixture.waveform).min() > 12


@pytest.mark.parametrize("frame_count", [2, 20, 60, 150])
def test_wpe_preserves_short_example_in_batch_with_long_one(frame_count):
    mixture = Mixture(torch.randn(2, 7, 64000), build_array(RING, RING), torch.tensor([frame_count * 256, 64000]))
    assert compute_si_sdr(Wpe(taps=9, floor=1, caution=0.7)(mixture)[0].waveform[0], mixture.waveform[0]).min() > 6


def test_wpe_dereverberates_equally_after_digital_silence(reverberant_recording):
    waveform, early_target = reverberant_recording
    repeated = torch.cat([waveform, torch.zeros(4, 32000), waveform], 1)
    output = Wpe()(build_mixture(repeated, ROOM_ARRAY))[0].waveform[0, 0]
    before_silence = compute_si_sdr(output[:96000], early_target)
    after_silence = compute_si_sdr(output[-96000:], early_target)
    assert before_silence > compute_si_sdr(waveform[0], early_target) + 1.5
    assert abs(after_silence - before_silence) < 0.5


def test_wpd_matches_joint_solve_over_all_taps(reverberant_scene, monkeypatch):
    monkeypatch.setattr("jointnet.extract.mask_beamformers.WPD_SQUARING_COUNT", 14)
    mask = reverberant_scene.first_mask
    spectrum = reverberant_scene.mixture.spectrum[0].transpose(0, 1).numpy().astype(complex)
    target_power = mask.numpy() * (np.abs(spectrum) ** 2).sum(1)
    relative_power = target_power / target_power.mean(-1, keepdims=True) + 0.01
    stacked = np.hstack([spectrum, build_y_tilde(spectrum, 4, 2)])
    stacked_scm = (stacked / relative_power[:, None]) @ stacked.conj().swapaxes(1, 2)
    filters = np.linalg.solve(stacked_scm[:, 4:, 4:], stacked_scm[:, 4:, :4])
    dereverberated = spectrum - filters.conj().swapaxes(1, 2) @ stacked[:, 4:]
    target_scms, noise_scms = compute_unnormalized_scms(dereverberated.swapaxes(0, 1), mask)
    transfer_function = np.einsum("fmn,fn->fm", target_scms, compute_principal_eigenvectors(target_scms, noise_scms))
    steering = torch.tensor(np.pad(transfer_function / transfer_function[:, :1], ((0, 0), (0, 16))))
    weights = taf.mvdr_weights_rtf(steering, torch.tensor(stacked_scm), 0, diagonal_loading=False, eps=0)
    expected = np.einsum("fm,fmt->ft", weights.numpy().conj(), stacked)[10:]
    actual = run_extractor(Wpd(4, 2, loading=1e-10), reverberant_scene).signal.spectrum[0, 0, 0, 10:].numpy()
    assert compute_relative_error(actual, expected) < 0.01


def test_wpd_outperforms_gev_in_reverberation(reverberant_scene):
    wpd_output = run_extractor(Wpd(), reverberant_scene).signal.waveform
    gev_output = run_extractor(Gev(), reverberant_scene).signal.waveform
    assert compute_si_sdr(wpd_output, reverberant_scene.targets) > compute_si_sdr(gev_output, reverberant_scene.targets)
