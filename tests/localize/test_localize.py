"""The training-free localizers, `masked_srp` and `ipdnet`, against other libraries and closed forms."""

import csv
import json
import subprocess
import sys

import numpy as np
import pyroomacoustics as pra
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.linalg import eigh

import jointnet
from jointnet.localize import Capon, Duet, GccPhat, IpdNet, MaskedSrp, Music, NearField, SrpPhat, SvdPhat, Tops
from jointnet.localize.gcc import UPSAMPLING_FACTOR, compute_gcc_phat
from jointnet.localize.grid_search import pick_peaks
from jointnet.localize.music import NOISE_LOADING, estimate_noise_scm
from jointnet.model import select_active_slots
from jointnet.spatial import Array, Grid, Mixture
from jointnet.spatial.array import MASKED_LOGIT
from jointnet.utils.errors import UserError
from tests.helpers import (
    LINE,
    RING,
    ROOT,
    SQUARE,
    build_array,
    build_mixture,
    compute_azimuth_error,
    load_speech,
    run_jointnet,
    simulate_anechoic,
    simulate_plane_wave,
    write_wav,
)

GRID_SEARCHES = ["gcc_phat", "srp_phat", "svd_phat", "capon", "music", "gevd_music", "gsvd_music", "tops", "duet"]
LEARNED_LOCALIZERS = {"masked_srp": MaskedSrp, "ipdnet": IpdNet}
ALL_LOCALIZERS = [*GRID_SEARCHES, *LEARNED_LOCALIZERS]


def build_localizer(name):
    """Return a shipped config's localizer, or an untrained learned one, which behaves like a grid search."""
    return LEARNED_LOCALIZERS[name]() if name in LEARNED_LOCALIZERS else jointnet.load(name).localizer


def estimate_degrees(localizer, mixture, talker_count=None):
    """Return the azimuths of the most active slots."""
    with torch.no_grad():
        return select_active_slots(localizer(mixture)[0], talker_count).azimuth[0, :, 0].rad2deg().numpy()


@pytest.fixture(scope="module", params=[*GRID_SEARCHES, "an4"])
def shipped_localizer(request):
    return build_localizer(request.param)


@pytest.fixture(scope="module")
def noisy_mixture():
    return build_mixture(simulate_anechoic([40, 200], noise=0.3)[0])


@pytest.fixture(scope="module")
def two_talker_waveform():
    return simulate_anechoic([40, 200], seconds=2, noise=0.1)[0]


@pytest.mark.parametrize("degrees", [0, 90, 180, 270, 359])
def test_localizer_azimuth_is_independent_of_array_origin(shipped_localizer, degrees):
    mixture = build_mixture(simulate_anechoic([degrees], SQUARE)[0], SQUARE + np.array([1, -1, 0.5]))
    assert compute_azimuth_error(estimate_degrees(shipped_localizer, mixture, 1), degrees) < 2


def test_localizer_resolves_two_talkers(shipped_localizer):
    mixture = build_mixture(simulate_anechoic([40, 200], seconds=2)[0])
    assert compute_azimuth_error(np.sort(estimate_degrees(shipped_localizer, mixture, 2)), [40, 200]).max() < 4


@pytest.mark.parametrize("degrees", [60, -60])
def test_localizer_reports_one_side_of_linear_array(shipped_localizer, degrees):
    mixture = build_mixture(simulate_anechoic([degrees], LINE)[0], LINE)
    assert compute_azimuth_error(estimate_degrees(shipped_localizer, mixture, 1), 60) < 3
    assert (np.sin(np.radians(estimate_degrees(shipped_localizer, mixture, 2))) > -1e-3).all()


def compute_numpy_statistics(mixture, localizer):
    """Return the spectra (freq, mic, frame) in the localizer's band, their SCMs, and steering (freq, mic, point)."""
    band = mixture.stft.band(localizer.low, localizer.high)
    azimuth = np.radians(np.arange(360))
    spectra = mixture.spectrum[0, :, band].transpose(0, 1).numpy().astype(complex)
    lead_seconds = (RING - RING.mean(0))[:, :2] @ np.stack([np.cos(azimuth), np.sin(azimuth)]) / 343
    steering = np.exp(2j * np.pi * mixture.frequencies[band, None, None].numpy() * lead_seconds)
    return spectra, spectra @ spectra.conj().transpose(0, 2, 1), steering


def assert_proportional(scores, expected, tolerance):
    actual = scores[0].numpy()
    np.testing.assert_allclose(actual / actual.max(), expected / expected.max(), atol=tolerance)


@pytest.mark.parametrize(
    ("localizer", "algorithm"), [(SrpPhat(), "SRP"), (Music(), "NormMUSIC"), (Music(normalized=False), "MUSIC")]
)
def test_scores_match_pyroomacoustics(noisy_mixture, localizer, algorithm):
    reference = pra.doa.algorithms[algorithm](RING[:, :2].T, 16000, noisy_mixture.stft.size, num_src=2, n_grid=360)
    spectrum = noisy_mixture.spectrum[0].numpy().astype(complex)
    reference.locate_sources(spectrum, freq_range=[localizer.low, localizer.high])
    assert_proportional(localizer.scores(noisy_mixture), reference.grid.values, 2e-3)


def test_tops_matches_pyroomacoustics(noisy_mixture):
    """The reference's phase shifts are correct only for a band that starts at bin 0, and it omits the last bin."""
    reference = pra.doa.algorithms["TOPS"](RING[:, :2].T, 16000, 512, num_src=2, n_grid=90)
    reference.locate_sources(noisy_mixture.spectrum[0].numpy().astype(complex), freq_bins=np.arange(65))
    assert_proportional(Tops(points=90, low=0, high=2000).scores(noisy_mixture), reference.grid.values, 2e-3)


def test_tops_with_projection_matches_formula(noisy_mixture):
    localizer = Tops(high=1500, projects=True)
    spectra, scms, steering = compute_numpy_statistics(noisy_mixture, localizer)
    eigenvectors = np.linalg.eigh(scms)[1]
    loudest_bin = abs(spectra).sum((1, 2)).argmax()
    expected = []
    for vectors in steering.transpose(2, 0, 1)[..., None]:
        transformed = vectors / vectors[loudest_bin] * eigenvectors[loudest_bin, :, -2:]
        transformed -= vectors * (vectors.conj() * transformed).mean(1, keepdims=True)
        blocks = transformed.conj().transpose(0, 2, 1) @ eigenvectors[..., :-2]
        expected.append(1 / np.linalg.svd(np.hstack(blocks), compute_uv=False)[-1])
    assert_proportional(localizer.scores(noisy_mixture), np.array(expected), 2e-3)


def test_compute_gcc_phat_matches_speechbrain(noisy_mixture):
    from speechbrain.processing import multi_mic

    cross_spectra = multi_mic.Covariance()(torch.view_as_real(noisy_mixture.spectrum).permute(0, 3, 2, 4, 1))[:, :1]
    first_mics, second_mics = torch.triu_indices(7, 7)
    correlations = multi_mic.GccPhat._gcc_phat(cross_spectra)[:, 0, 1:, first_mics != second_mics]
    expected = correlations.mT.flip(-1)  # SpeechBrain's lags have the opposite sign.
    upsampled = compute_gcc_phat(noisy_mixture, slice(0, 257))
    actual = UPSAMPLING_FACTOR * upsampled[..., UPSAMPLING_FACTOR::UPSAMPLING_FACTOR]
    torch.testing.assert_close(actual, expected, atol=3e-3, rtol=0)  # Upsampling counts the Nyquist bin twice.


def test_gcc_phat_interpolates_correlations_at_tdoa(noisy_mixture):
    _, scms, steering = compute_numpy_statistics(noisy_mixture, GccPhat())
    phases = scms / abs(scms) - np.eye(7)
    expected = (steering.conj() * (phases @ steering)).sum((0, 1)).real
    assert_proportional(GccPhat().scores(noisy_mixture), expected, 2e-3)


def test_svd_phat_approaches_srp_phat_at_low_tolerance(noisy_mixture):
    exact = SrpPhat().scores(noisy_mixture)[0]
    high_rank = 2 * SvdPhat(tolerance=1e-5).scores(noisy_mixture)[0]
    low_rank = 2 * SvdPhat(tolerance=0.05).scores(noisy_mixture)[0]
    assert (exact - high_rank).std() < 2e-3 * exact.std() < (exact - low_rank).std()


def test_capon_matches_formula(noisy_mixture):
    _, scms, steering = compute_numpy_statistics(noisy_mixture, Capon())
    loaded_scms = scms + 1e-3 * np.einsum("fmm->f", scms)[:, None, None] * np.eye(7)
    spectra = 1 / (steering.conj() * np.linalg.solve(loaded_scms, steering)).sum(1).real
    assert_proportional(Capon().scores(noisy_mixture), (spectra / spectra.max(1, keepdims=True)).sum(0), 1e-3)


@pytest.mark.parametrize("decomposition", ["gevd", "gsvd"])
@pytest.mark.parametrize("noise", ["quiet", "diffuse"])
def test_generalized_music_matches_scipy(noisy_mixture, decomposition, noise):
    localizer = Music(decomposition=decomposition, noise=noise)
    spectra, scms, steering = compute_numpy_statistics(noisy_mixture, localizer)
    if noise == "quiet":
        quiet_frames = spectra[..., (abs(spectra) ** 2).sum((0, 1)).argsort()[:13]]
        noise_scms = quiet_frames @ quiet_frames.conj().transpose(0, 2, 1)
    else:
        frequencies = noisy_mixture.frequencies[noisy_mixture.stft.band(localizer.low, localizer.high)].numpy()
        noise_scms = np.sinc(2 * frequencies[:, None, None] * np.linalg.norm(RING[:, None] - RING, axis=-1) / 343)
    expected = 0
    for scm, noise_scm, vectors in zip(scms, noise_scms, steering, strict=True):
        loaded_scm = noise_scm + NOISE_LOADING * np.trace(noise_scm) * np.eye(7)
        if decomposition == "gevd":
            projections = abs(eigh(scm, loaded_scm)[1].conj().T @ vectors) ** 2
        else:
            projections = abs(np.linalg.svd(np.linalg.solve(loaded_scm, scm))[2][::-1] @ vectors) ** 2
        spatial_spectrum = projections.sum(0) / projections[:-2].sum(0)
        expected += spatial_spectrum / spatial_spectrum.max()
    assert_proportional(localizer.scores(noisy_mixture), expected, 2e-3)


@pytest.mark.parametrize("decomposition", ["gevd", "gsvd"])
@pytest.mark.parametrize("noise", ["quiet", "diffuse"])
def test_generalized_music_ignores_padding_gain_and_masked_channels(decomposition, noise):
    localizer = Music(decomposition=decomposition, noise=noise)
    waveform = simulate_anechoic([40, 200], SQUARE, noise=0.2)[0]
    batch = torch.randn(2, 7, 24000)
    batch[0, :4, :16000] = 1e-4 * waveform
    batch_scores = localizer.scores(Mixture(batch, build_array(SQUARE, RING), torch.tensor([16000, 24000])))
    assert_proportional(batch_scores, localizer.scores(build_mixture(waveform, SQUARE))[0].numpy(), 1e-3)


def test_estimate_noise_scm_ignores_zero_frames(noisy_mixture):
    padded = torch.nn.functional.pad(noisy_mixture.spectrum, (40, 40))
    torch.testing.assert_close(estimate_noise_scm(padded), estimate_noise_scm(noisy_mixture.spectrum))


@pytest.mark.parametrize(("decomposition", "expected"), [("evd", 200), ("gevd", 40), ("gsvd", 40)])
def test_generalized_music_localizes_burst_in_louder_stationary_noise(decomposition, expected):
    burst, stationary_noise = np.random.default_rng(1).standard_normal((2, 32000))
    sources = [burst * (np.arange(32000) > 16000), 2 * stationary_noise]
    mixture = build_mixture(simulate_anechoic([40, 200], sources=sources)[0])
    assert (
        compute_azimuth_error(estimate_degrees(Music(subspace=1, decomposition=decomposition), mixture, 1), expected)
        < 3
    )


@pytest.fixture(scope="module")
def underdetermined_mixture():
    positions = np.array([[0.02, 0, 0], [-0.02, 0, 0]])
    return build_mixture(simulate_anechoic([45, 90, 130], positions, seconds=3)[0], positions)


def test_duet_matches_histogram_of_bin_delays(underdetermined_mixture):
    band = underdetermined_mixture.stft.band(1000, 4000)
    frequencies = underdetermined_mixture.frequencies[band, None].numpy()
    front, back = underdetermined_mixture.spectrum[0, :, band].numpy()
    cosines = np.angle(front * back.conj()) / (2 * np.pi * frequencies) * 343 / 0.04
    is_valid = abs(cosines) < 1
    offsets = np.arange(30, 150)[:, None] - np.degrees(np.arccos(cosines[is_valid]))
    expected = np.exp(-0.5 * (offsets / 4) ** 2) @ (abs(front) ** 2 + abs(back) ** 2)[is_valid] ** 0.25
    assert_proportional(Duet(strictness=0, low=1000).scores(underdetermined_mixture)[:, 30:150], expected, 0.02)


def test_duet_localizes_more_talkers_than_microphones(underdetermined_mixture):
    assert compute_azimuth_error(np.sort(estimate_degrees(Duet(), underdetermined_mixture, 3)), [45, 90, 130]).max() < 3


@pytest.mark.parametrize("name", GRID_SEARCHES)
@pytest.mark.parametrize("degrees", [[300], [40, 200]])
def test_grid_search_config_counts_and_localizes_talkers(name, degrees, tmp_path):
    audio_path = write_wav(tmp_path / "a.wav", simulate_anechoic(degrees, seconds=2, noise=0.1)[0])
    options = ["--array", "libricss", "--model", name, "--recognizer", "none", "--out", tmp_path]
    assert run_jointnet("transcribe", audio_path, *options) == 0
    azimuths = {segment["speaker"]: segment["azimuth"] for segment in json.loads((tmp_path / "a.json").read_text())}
    assert sorted(azimuths.values()) == pytest.approx(degrees, abs=4)


@pytest.mark.parametrize("name", GRID_SEARCHES)
def test_grid_search_detects_no_talker_in_silence(name):
    directions, _ = build_localizer(name)(build_mixture(torch.zeros(7, 4000)))
    assert (directions.max_activity_logit < 0).all()


@pytest.mark.parametrize("name", ALL_LOCALIZERS)
def test_localizer_output_is_finite_for_one_microphone(name):
    directions, _ = build_localizer(name)(build_mixture(torch.randn(1, 4000), RING[:1]))
    assert (directions.azimuth + directions.activity_logit).isfinite().all()


def test_grid_search_rejects_band_without_bins(noisy_mixture):
    with pytest.raises(UserError, match="no STFT bin lies between low=9000 and high=12000"):
        SrpPhat(low=9000, high=12000)(noisy_mixture)


@pytest.mark.parametrize(
    ("localizer_class", "arguments", "message"),
    [
        (SrpPhat, {"low": 500, "high": 400}, "low=500 and high=400"),
        (SrpPhat, {"points": 2}, "points=2 must be at least talkers=3"),
        (NearField, {"step": 0.01}, "step=0.01 gives 115351 grid positions"),
    ],
)
def test_localizer_rejects_invalid_grid(localizer_class, arguments, message):
    with pytest.raises(UserError, match=message):
        localizer_class(**arguments)


def make_prior_batch(waveform, *priors):
    """Return a batch with one copy of `waveform` per prior, which is a function from degrees to log weights."""

    class ArrayWithPriors(Array):
        def log_prior(self, azimuth):
            return torch.stack([prior(azimuth.rad2deg()) for prior in priors])

    array = build_array(*[RING] * len(priors))
    return Mixture(waveform.expand(len(priors), -1, -1), ArrayWithPriors(array.positions, array.channel_mask))


def make_sector_prior(start, end, outside_log_weight=MASKED_LOGIT):
    return lambda degrees: torch.where((degrees >= start) & (degrees <= end), 0.0, outside_log_weight)


@pytest.mark.parametrize("name", ALL_LOCALIZERS)
@pytest.mark.parametrize("outside_log_weight", [MASKED_LOGIT, -3.0], ids=["excluded", "unlikely"])
def test_localizer_selects_talker_by_prior(name, two_talker_waveform, outside_log_weight):
    if name in LEARNED_LOCALIZERS:  # They add the log prior to their logits instead of scaling peak heights.
        outside_log_weight *= 10
    priors = make_sector_prior(0, 120, outside_log_weight), make_sector_prior(120, 300, outside_log_weight)
    directions, _ = build_localizer(name)(make_prior_batch(two_talker_waveform, *priors))
    assert compute_azimuth_error(directions.azimuth[:, 0, 0].detach().rad2deg(), [40, 200]).max() < 6


def test_near_field_selects_talker_by_prior(two_talker_waveform):
    mixture = make_prior_batch(two_talker_waveform, make_sector_prior(0, 120), make_sector_prior(120, 300))
    directions, _ = NearField()(mixture)
    assert compute_azimuth_error(directions.azimuth.flatten().rad2deg(), [40, 200]).max() < 15


@pytest.mark.parametrize("name", GRID_SEARCHES)
def test_grid_search_skips_excluded_azimuths_without_changing_result(name, two_talker_waveform):
    localizer = build_localizer(name)
    skipping = make_prior_batch(two_talker_waveform, make_sector_prior(150, 240))
    exhaustive = make_prior_batch(two_talker_waveform, make_sector_prior(150, 240), make_sector_prior(0, 360))
    assert localizer.scores(skipping).shape[1] in (110, 111)
    actual = localizer(skipping)[0].azimuth[0, 0]
    torch.testing.assert_close(actual, localizer(exhaustive)[0].azimuth[0, 0], atol=1e-4, rtol=0)


@pytest.mark.parametrize(("sector_start", "expected"), [(50, [200]), (42, [43, 200])], ids=["slope", "peak"])
def test_grid_search_distinguishes_slope_from_peak_at_sector_edge(two_talker_waveform, sector_start, expected):
    mixture = make_prior_batch(two_talker_waveform, make_sector_prior(sector_start, 300))
    assert np.sort(estimate_degrees(SrpPhat(threshold=0.2), mixture)) == pytest.approx(expected, abs=2)


@given(seed=st.integers(0, 999), start=st.integers(0, 71), width=st.integers(3, 72))
def test_pick_peaks_stays_in_allowed_sector(seed, start, width):
    log_prior = torch.where(torch.arange(72) < width, 0.0, MASKED_LOGIT).roll(start)[None]
    scores = torch.randn(1, 72, generator=torch.Generator().manual_seed(seed))
    point_indices = (pick_peaks(scores, Grid.circle(72), log_prior, 3, 0.5).azimuth.rad2deg() / 5).round().long() % 72
    assert (log_prior[0, point_indices] == 0).all()


@pytest.mark.parametrize("name", ALL_LOCALIZERS)
def test_localizer_uses_custom_steering_gains_and_phases(name):
    """The steering vectors differ from a free field's, as an HRTF's do: directional microphones, rotated by 90°."""
    orientations = torch.arange(7) * 0.9

    class DirectionalArray(Array):
        def steering(self, frequencies, azimuth, elevation, distance=None):
            gains = 2 + (azimuth[..., None, None] - orientations).cos()
            return gains * super().steering(frequencies, azimuth + np.pi / 2, elevation, distance)

    gains = 2 + (np.radians(70) - orientations).cos()
    waveform = gains[:, None] * torch.tensor(simulate_plane_wave(load_speech(0), 160, RING)).float()
    array = build_array(RING)
    noisy_waveform = waveform[None] + 0.05 * torch.randn(waveform.shape)
    directions, _ = build_localizer(name)(
        Mixture(noisy_waveform, DirectionalArray(array.positions, array.channel_mask))
    )
    assert compute_azimuth_error(directions.azimuth[0, 0].detach().rad2deg(), 70) < 3


@pytest.mark.parametrize("localizer_class", [GccPhat, SrpPhat, SvdPhat, Capon])
def test_azimuth_gradient_predicts_source_rotation(localizer_class):
    waveform = simulate_anechoic([40], noise=0.3)[0].requires_grad_()
    rotation_delta = simulate_anechoic([42], noise=0.3)[0] - waveform.detach()
    localizer_class()(build_mixture(waveform))[0].azimuth[0, 0].backward()
    assert 1 < (waveform.grad * rotation_delta).sum().rad2deg() < 3


@pytest.mark.slow
@pytest.mark.parametrize("name", LEARNED_LOCALIZERS)
def test_learned_localizer_learns_to_count_and_localize(name, tmp_path):
    """Half of the test scenes have one talker and half have two, so a constant count would score 50%."""
    configs = ["quickstart", name, ROOT / "recipes/baselines/localizers.yaml"]
    options = ["--model.recognizer=null", "--data.batch_seconds=6", "--data.test_count=60"]
    options += ["--data.test_scenes.talkers=[1,2]", "--trainer.max_steps=100"]
    assert run_jointnet("train", *configs, *options, "--out", tmp_path) == 0
    results = json.loads((tmp_path / "results.json").read_text())
    rows = csv.DictReader((tmp_path / "metrics.csv").read_text().splitlines())
    first_loss, *later_losses = (float(row["loss/doa"]) for row in rows if row["loss/doa"])
    assert np.mean(later_losses) < 0.9 * first_loss
    assert results["counted_right"] > 70
    assert results["angle_error"] < 8


@pytest.mark.slow
def test_localizers_recipe_writes_comparison_table(real_data, tmp_path):
    write_wav(tmp_path / "a.wav", simulate_anechoic([40, 200], noise=0.1)[0])
    (tmp_path / "a.array.json").write_text(json.dumps({"positions": RING.tolist()}))
    (tmp_path / "truth.json").write_text(json.dumps([{"id": "a", "talkers": [{"azimuth": 200}, {"azimuth": 70}]}]))
    directories = [tmp_path, *(real_data / name for name in ("recordings", "read_speech", "noise"))]
    options = ["--steps=1", "--data.valid_count=1", "--data.test_count=1", "--data.batch_seconds=4", "--out", tmp_path]
    subprocess.run([sys.executable, ROOT / "recipes/baselines/localizers.py", *directories, *options], check=True)
    report = (tmp_path / "LOCALIZERS.md").read_text()
    assert all(report.count(f"| `{name}` |") == 2 for name in [*ALL_LOCALIZERS, "any_array"])
    angle_error, recall, count_accuracy = report.split("| `music` | ")[1].split(" | ")[:3]
    assert (float(angle_error[:-1]), recall, count_accuracy) == (pytest.approx(15, abs=0.5), "50%", "100%")
