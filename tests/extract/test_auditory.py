"""SSF, the two-microphone masks and binaural output, against NumPy implementations of their equations."""

import subprocess
import sys

import numpy as np
import pytest
import sofar
import soundfile as sf
import torch
import yaml
from hypothesis import given
from hypothesis import strategies as st
from scipy import signal

import jointnet
from jointnet.evaluate.metrics import compute_si_sdr
from jointnet.extract import CoherenceWeighting, EqualizationCancellation, Mpdr, Pdcw, Ssf, Stereo
from jointnet.extract.auditory import GammatoneFilterbank, smooth_exponentially
from jointnet.extract.interaural_mask import compute_interaural_cues
from jointnet.extract.stereo import select_ear_mics
from jointnet.inference.model import InferenceModel
from jointnet.layers.gammatone import compute_erb_centres
from jointnet.model import Description, JointModel
from jointnet.spatial import Geometry, Mixture, Signal, Stft, Streams
from jointnet.utils.resources import list_shipped_configs
from tests.helpers import (
    RING,
    ROOT,
    SPEECH_DIRECTORY,
    build_array,
    build_directions,
    build_mixture,
    compute_azimuth_error,
    load_speech,
    run_jointnet,
    simulate_anechoic,
    write_wav,
)

PAIR = np.array([[0, 0.02, 0], [0, -0.02, 0]])
EARS = PAIR * 4.5
FREQUENCIES = np.fft.rfftfreq(512, 1 / 16000)
CUE_TOLERANCES = [25, 1]
"""For the ITD in microseconds and the ILD in decibels."""


def apply_lowpass(values, time_constant):
    decay = np.exp(-0.016 / time_constant)
    return signal.lfilter([1 - decay], [1, -decay], values)


def measure_gain(extractor, mixture, *degrees):
    """Return the gain (talker, freq, frame) that `extractor` applies to the previous streams."""
    unit_streams = Streams.mono(torch.ones_like(mixture.spectrum[:, :1]).expand(1, len(degrees), -1, -1), mixture)
    return extractor(mixture, build_directions(*degrees), unit_streams)[0].signal.spectrum[0, :, 0].real.numpy()


@pytest.fixture(scope="module")
def pair_mixture():
    return build_mixture(simulate_anechoic([10, 45], PAIR, noise=0.05)[0], PAIR)


@pytest.fixture(scope="module")
def spectrum(pair_mixture):
    return pair_mixture.spectrum[0].numpy().astype(complex)


@pytest.fixture(scope="module")
def responses(pair_mixture):
    return GammatoneFilterbank(pair_mixture, 40).responses.numpy()


@given(st.integers(1, 100), st.integers(1, 100), st.floats(0.002, 2))
def test_smooth_exponentially_matches_scipy_across_chunks(head_length, tail_length, time_constant):
    values = torch.rand(3, head_length + tail_length, generator=torch.Generator().manual_seed(head_length))
    head, state = smooth_exponentially(values[:, :head_length], time_constant, Stft())
    tail, _ = smooth_exponentially(values[:, head_length:], time_constant, Stft(), state)
    np.testing.assert_allclose(torch.cat([head, tail], 1), apply_lowpass(values.numpy(), time_constant), atol=1e-5)


def test_ssf_matches_equations(pair_mixture, spectrum, responses):
    energy = np.einsum("cf,mft->mct", responses**2, np.abs(spectrum) ** 2)
    mean_energy = apply_lowpass(energy, 0.02)
    gains = np.minimum(np.maximum(energy - mean_energy, 0.05 * mean_energy) / energy, 1) ** 0.5
    expected = spectrum * np.einsum("cf,mct->mft", responses, gains) / responses.sum(0)[:, None]
    np.testing.assert_allclose(Ssf(0.02, 0.05)(pair_mixture)[0].spectrum[0], expected, atol=1e-4)


def test_ssf_passes_onset_and_attenuates_steady_tone():
    time = torch.arange(16000) / 16000
    mixture = build_mixture((torch.sin(2000 * torch.pi * time) * (time > 0.256)).expand(2, -1), PAIR)
    gain = (Ssf(0.05, 0.02, exponent=1)(mixture)[0].spectrum / mixture.spectrum)[0, 0, 32].abs()
    assert gain[16] == pytest.approx(np.exp(-0.016 / 0.05), abs=1e-3)
    assert gain[50] == pytest.approx(0.02, abs=2e-3)


def test_shared_ssf_preserves_interchannel_differences(pair_mixture, spectrum):
    filtered = Ssf(shared=True)(pair_mixture)[0].spectrum[0].numpy()
    np.testing.assert_allclose(filtered[0] / filtered[1], spectrum[0] / spectrum[1], rtol=1e-4)


def test_hard_pdcw_matches_itd_threshold(pair_mixture, spectrum, responses):
    target_delay, max_delay = 0.04 * np.sin(np.radians([10, 17])) / 343
    angular_frequencies = 2 * np.pi * FREQUENCIES[:, None]
    phase_error = np.abs(np.angle(spectrum[0] * spectrum[1].conj() * np.exp(-1j * angular_frequencies * target_delay)))
    is_selected = phase_error <= angular_frequencies * max_delay
    magnitude = np.abs(spectrum).sum(0)
    fractions = apply_lowpass(responses @ (is_selected * magnitude), 0.02) / apply_lowpass(responses @ magnitude, 0.02)
    expected = 0.05 + 0.95 * responses.T @ fractions / responses.sum(0)[:, None]
    gain = measure_gain(Pdcw(reach=17, sharpness=1e4, memory=0.02, floor=0.05), pair_mixture, 10)[0]
    assert np.abs(gain - expected)[32:].mean() < 0.005  # Below 1 kHz, `MISMATCH_FLOOR` affects the threshold.


def test_cdr_matches_coherence_based_estimator(pair_mixture, spectrum):
    cross_power = apply_lowpass(spectrum[0] * spectrum[1].conj(), 0.05)
    coherence = cross_power / apply_lowpass((np.abs(spectrum) ** 2).mean(0), 0.05)
    direct = np.exp(2j * np.pi * FREQUENCIES * 0.04 * np.sin(np.radians(10)) / 343)[:, None]
    diffuse = np.sinc(2 * FREQUENCIES * 0.04 / 343)[:, None]
    cdr = np.maximum((direct.conj() * (diffuse - coherence)).real / ((direct.conj() * coherence).real - 1), 0)
    gain = measure_gain(CoherenceWeighting(memory=0.05, caution=2, floor=0), pair_mixture, 10)[0]
    np.testing.assert_allclose(gain[32:], (cdr / (cdr + 2))[32:], atol=3e-3)


@pytest.mark.parametrize("cdr", [0.5, 4])
def test_cdr_estimates_plane_wave_fraction_in_diffuse_field(cdr):
    spacing = np.linalg.norm(RING[:, None] - RING, axis=-1)
    mixing = np.linalg.cholesky(np.sinc(2 * FREQUENCIES[:, None, None] * spacing / 343) + 1e-9 * np.eye(7))
    noise = np.random.default_rng(0).standard_normal((257, 8, 300, 2)) @ [1, 1j]
    direct = np.exp(2j * np.pi * FREQUENCIES[:, None] * RING[:, 1] / 343)[..., None] * noise[:, 7:] * cdr**0.5
    spectrum = torch.tensor((mixing @ noise[:, :7] + direct).transpose(1, 0, 2), dtype=torch.complex64)
    mixture = Mixture(spectrum[None], build_array(RING), torch.tensor([299 * 256]))
    gain = measure_gain(CoherenceWeighting(memory=3, floor=0), mixture, 90)
    assert gain[0, 10:, -1].mean() == pytest.approx(cdr / (1 + cdr), abs=0.01)


def test_hard_equalization_cancellation_selects_greatest_attenuation(pair_mixture, spectrum, responses):
    phases = 2 * np.pi * FREQUENCIES * 0.04 * np.sin(np.radians([[10], [45]])) / 343
    residual = np.abs(spectrum[0] - np.exp(1j * phases)[..., None] * spectrum[1]) ** 2 / 2
    diffuse_fraction = (1 - np.sinc(2 * FREQUENCIES * 0.04 / 343) * np.cos(phases)) / 2
    diffuse_residual = (np.abs(spectrum) ** 2).sum(0) * diffuse_fraction[..., None]
    attenuation_db = 10 * np.log10((responses**2 @ diffuse_residual) / (responses**2 @ residual))
    is_selected = (attenuation_db > 6) & (attenuation_db == attenuation_db.max(0))
    expected = responses.T @ is_selected / responses.sum(0)[:, None]
    gain = measure_gain(EqualizationCancellation(drop=6, sharpness=1e3, floor=0, channels=40), pair_mixture, 10, 45)
    assert np.abs(gain - expected)[:, 32:].mean() < 0.005
    assert 0.2 < expected.mean() < 0.5


@pytest.mark.parametrize("positions", [PAIR, RING], ids=["pair", "ring"])
@pytest.mark.parametrize("extractor", [Pdcw(), CoherenceWeighting(0.01, 3), EqualizationCancellation()], ids=type)
def test_ratio_mask_extractor_separates_talkers(extractor, positions):
    waveform, images = simulate_anechoic([0, 60], positions, seconds=2, noise=0.003)
    outputs = extractor(build_mixture(waveform, positions), build_directions(0, 60))[0].signal.waveform[0, :, 0]
    assert (compute_si_sdr(outputs, images[:, 0]) - compute_si_sdr(waveform[0], images[:, 0])).min() > 6


def test_pdcw_scales_previous_streams():
    waveform, images = simulate_anechoic([0, 60], seconds=2, noise=0.03)
    mixture = build_mixture(waveform)
    beams, _ = Mpdr()(mixture, build_directions(0, 60))
    streams, _ = Pdcw()(mixture, build_directions(0, 60), beams)
    expected = beams.signal.spectrum[0, :, 0].numpy() * measure_gain(Pdcw(), mixture, 0, 60)
    np.testing.assert_allclose(streams.signal.spectrum[0, :, 0], expected, atol=1e-6)
    assert compute_si_sdr(streams.signal.waveform[0, :, 0], images[:, 0]).min() > 8


def test_compute_interaural_cues_is_relative_to_talker_doa():
    waveform = simulate_anechoic([20], EARS, sources=[np.random.default_rng(1).standard_normal(16000)], noise=0)[0]
    mixture = build_mixture(waveform * torch.tensor([[2], [1]]), EARS)
    cues, _ = compute_interaural_cues(mixture, build_directions(5), GammatoneFilterbank(mixture, 32))
    cosine, sine, level_difference = cues[:, 0, 0, :, 2:-2].mean(-1)
    delay = 0.18 * (np.sin(np.radians(20)) - np.sin(np.radians(5))) / 343
    compensated = torch.complex(cosine, sine) * torch.exp(-2j * torch.pi * compute_erb_centres(32, 100, 8000) * delay)
    assert compensated.angle().abs().max() < 0.06
    assert level_difference.mean() == pytest.approx(3 / 5, abs=0.01)


@given(st.lists(st.tuples(st.integers(-9, 9), st.integers(-9, 9)), min_size=2, max_size=6, unique=True), st.randoms())
def test_select_ear_mics_is_independent_of_channel_order(coordinates_cm, random):
    positions = np.array([[x / 100, y / 100, 0] for x, y in coordinates_cm])
    shuffled = np.array(random.sample(list(positions), len(positions)))
    left, right = positions[select_ear_mics(build_array(positions))[0]]
    np.testing.assert_array_equal(shuffled[select_ear_mics(build_array(shuffled))[0]], [left, right])
    assert left[1] > right[1] or left[0] < right[0]


def measure_cues(binaural):
    """Return the ITD in microseconds (the cross-correlation's peak below 1.5 kHz) and the ILD in dB (2 to 4 kHz)."""
    spectra = np.fft.rfft(np.asarray(binaural))
    frequencies = np.fft.rfftfreq(binaural.shape[1], 1 / 16000)
    lags = np.arange(-900, 901, 5)
    cross_spectrum = (spectra[0] * spectra[1].conj())[frequencies < 1500]
    correlation = (np.exp(-2j * np.pi * 1e-6 * lags[:, None] * frequencies[frequencies < 1500]) @ cross_spectrum).real
    energy = (np.abs(spectra[:, (frequencies > 2000) & (frequencies < 4000)]) ** 2).sum(1)
    return np.array([lags[correlation.argmax()], 10 * np.log10(energy[0] / energy[1])])


def measure_cue_errors(binaural, image):
    return np.abs(measure_cues(binaural) - measure_cues(image))


def build_front_end(config_name, **overrides):
    description = yaml.safe_load(list_shipped_configs()[config_name].read_bytes())["model"]
    return JointModel(Description(**description | {"localizer": None, "recognizer": None} | overrides))


def test_stereo_preserves_ild_missing_from_steering_vectors():
    images = simulate_anechoic([40, 310], EARS, seconds=2)[1] * torch.tensor([[1, 0.7], [0.7, 1]])[..., None]
    waveform = images.sum(0)
    model = build_front_end("stereo")
    output, _ = model(model.mixture(waveform[None], build_array(EARS)), choose=lambda _: build_directions(40, 310))
    for binaural, image in zip(output.streams.signal.waveform[0], images, strict=True):
        assert (measure_cue_errors(binaural, image) < CUE_TOLERANCES).all()
        assert (measure_cue_errors(waveform, image) > [100, 1]).any()
        assert (compute_si_sdr(binaural, image) - compute_si_sdr(waveform, image)).min() > 3


@pytest.mark.parametrize("cues", ["heard", "steered"])
def test_stereo_preserves_measured_hrtf_cues(real_data, cues):
    """Prints the figures of docs/extractors.md."""
    path = real_data / "binaural" / "mit_kemar_normal_pinna.sofa"
    hrtf = sofar.read_sofa(str(path), verify=False, verbose=False)
    array = Geometry.of(path).array()
    model = build_front_end("stereo", extractors=["gsc", "equalization_cancellation", {"name": "stereo", "cues": cues}])
    sources = np.stack([load_speech(voice, 3) for voice in (0, 1)])[:, None]
    mixture_scores = []
    output_scores = []
    for degrees in [(0, 60), (30, 330), (90, 0), (300, 20), (45, 270)]:
        indices = [np.abs(hrtf.SourcePosition[:, :2] - [azimuth, 0]).sum(1).argmin() for azimuth in degrees]
        impulse_responses = signal.resample_poly(hrtf.Data_IR[indices], 160, 441, axis=-1)
        images = torch.tensor(signal.fftconvolve(sources, impulse_responses, axes=-1)).float()
        waveform = images.sum(0)
        output, _ = model(
            model.mixture(waveform[None], array), choose=lambda _, degrees=degrees: build_directions(*degrees)
        )
        for binaural, image in zip(output.streams.signal.waveform[0], images, strict=True):
            mixture_scores.append([*measure_cue_errors(waveform, image), compute_si_sdr(waveform, image).mean()])
            output_scores.append([*measure_cue_errors(binaural, image), compute_si_sdr(binaural, image).mean()])
    mixture_means = np.mean(mixture_scores, 0)
    output_means = np.mean(output_scores, 0)
    print(f"ITD error (µs), ILD error, SI-SDR (dB): mixture {mixture_means.round(1)}, {cues} {output_means.round(1)}")
    assert (output_means[:2] < CUE_TOLERANCES).all()
    assert output_means[2] > mixture_means[2] + 5


def test_steered_stereo_reconstructs_source_image():
    waveform, images = simulate_anechoic([40, 160], seconds=1)
    mixture = build_mixture(waveform)
    oracle_streams = Streams(Signal(images[None, :, :1]))
    binaural = Stereo("steered", ambience=0.1)(mixture, build_directions(40, 160), oracle_streams)[0].signal.waveform[0]
    assert select_ear_mics(mixture.array).tolist() == [[2, 6]]
    assert compute_si_sdr(binaural, 0.9 * images[:, [2, 6]] + 0.1 * waveform[[2, 6]]).min() > 35


@pytest.mark.parametrize(
    ("name", "localizer"),
    [("stereo", None), ("stereo_tracking", {"name": "accdoa", "block": 1})],
    ids=["given", "accdoa"],
)
def test_stereo_streams_per_hop_within_30_ms(name, localizer):
    model = build_front_end(name, localizer=localizer)
    waveform = simulate_anechoic([40, 310], EARS, seconds=0.4)[0][None]
    array = build_array(EARS)
    stft = model.description.stft
    assert stft.size / 16000 + model.lookahead <= 0.03

    @torch.no_grad()
    def run_model(mixture, state=None):
        output, state = model(mixture, state, choose=lambda candidates: candidates or build_directions(40, 310))
        return output.streams.signal, state

    delay = stft.size - stft.hop
    model_state = None
    analysis_state = None
    synthesis_state = None
    chunks = []
    for samples in waveform.split(stft.hop, -1):
        frame, analysis_state = stft.analyze_next(samples, analysis_state)
        stream, model_state = run_model(model.mixture(frame, array, torch.tensor([stft.hop - delay])), model_state)
        chunk, synthesis_state = stft.synthesize_next(stream.spectrum, synthesis_state)
        chunks.append(chunk)
    expected = run_model(model.mixture(waveform, array))[0].waveform
    torch.testing.assert_close(torch.cat(chunks, -1)[..., delay:], expected[..., :-delay], atol=1e-4, rtol=0)


def test_transcribe_writes_stereo_and_mono_files(tmp_path):
    waveform, images = simulate_anechoic([140, 230], EARS, seconds=2)
    (tmp_path / "talk.array.json").write_text(Geometry.of(EARS).model_dump_json())
    options = ["--model", "stereo", "--recognizer", "none", "--talkers", 2, "--out", tmp_path]
    assert run_jointnet("transcribe", write_wav(tmp_path / "talk.wav", waveform), *options) == 0
    for speaker_index, image in enumerate(images):
        mono = torch.tensor(sf.read(tmp_path / f"talk.speaker{speaker_index}.wav")[0])
        binaural = torch.tensor(sf.read(tmp_path / f"talk.speaker{speaker_index}.stereo.wav")[0].T)
        assert (mono.shape, binaural.shape) == ((32000,), (2, 32000))
        assert (measure_cue_errors(binaural, image) < CUE_TOLERANCES).all()
        assert compute_si_sdr(mono, image[0]) > compute_si_sdr(waveform[0], image[0]) + 5
        assert 0.5 < binaural.std() / image.std() < 1.1


def test_transcribe_joins_stereo_chunks_without_discontinuity_or_clipping():
    waveform = simulate_anechoic([140], EARS, seconds=21)[0] * torch.tensor([[30], [15]])
    model = InferenceModel(Description(extractors=["delay_and_sum", {"name": "stereo", "ambience": 1}]))
    transcript = model.transcribe(waveform, EARS, direction=140)
    assert list(transcript.stereo) == ["audio.speaker0.stereo.wav", "audio.beam.stereo.wav"]
    binaural = transcript.stereo["audio.beam.stereo.wav"].waveform()
    assert binaural.abs().max() == pytest.approx(0.99)
    assert compute_si_sdr(binaural.flatten(), (waveform - waveform.mean(1, keepdim=True)).flatten()) > 55


@pytest.mark.parametrize(
    "name", ["pdcw", "ssf", "ssf_pdcw", "cdr", "equalization_cancellation", "gsc", "gev", "mwf", "wpd"]
)
def test_training_free_config_separates_talkers(name):
    waveform, images = simulate_anechoic([40, 160], seconds=2, noise=0.01)
    transcript = jointnet.load(name).transcribe(waveform, RING, talkers=2, recognizer=False)
    assert (compute_azimuth_error(sorted({segment["azimuth"] for segment in transcript}), [40, 160]) < 8).all()
    si_sdr = compute_si_sdr(torch.stack(list(transcript.waveforms.values()))[:, None], images[:, 0])
    assert (si_sdr.diagonal() > si_sdr.flip(1).diagonal() + (1 if name == "ssf" else 8)).all()
    assert not transcript.stereo


@pytest.mark.slow
def test_two_microphones_recipe_writes_comparison_table(tmp_path):
    command = [sys.executable, ROOT / "recipes/baselines/two_microphones.py", SPEECH_DIRECTORY / "valid.csv"]
    subprocess.run([*command, "--recognizer", "an4", "--utterances", "2", "--out", tmp_path], check=True)
    rows = [line.split("|") for line in (tmp_path / "TWO_MICROPHONES.md").read_text("utf-8").splitlines()]
    assert len([float(cell.split()[0]) for row in rows if len(row) == 5 for cell in row[2:4] if "." in cell[:5]]) == 14
