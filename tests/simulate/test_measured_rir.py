"""HRTFs and measured rooms. The synthetic HRTF has closed-form interaural time and level differences."""

import json
import pickle
import shutil
from dataclasses import replace

import numpy as np
import pytest
import scipy.signal
import sofar
import torch
from hypothesis import given
from hypothesis import strategies as st

import jointnet
from jointnet.bundle import save_bundle
from jointnet.data.clips import load_clips
from jointnet.data.scenes import Scenes
from jointnet.evaluate.metrics import compute_si_sdr
from jointnet.localize import Music, SrpPhat
from jointnet.model import Description, JointModel
from jointnet.simulate import SceneSettings, render_scenes, sample_acoustics
from jointnet.simulate.measured import read_rooms
from jointnet.simulate.noise import compute_diffuse_mixing, generate_coherent_noise
from jointnet.spatial import Geometry, Mixture
from jointnet.spatial.hrtf import Hrtf
from jointnet.spatial.sofa import read_sofa
from jointnet.utils.errors import UserError
from jointnet.utils.validation import validate
from tests.helpers import (
    SPEECH_DIRECTORY,
    SQUARE,
    compute_azimuth_error,
    load_speech,
    run_jointnet,
    simulate_plane_wave,
    write_wav,
)

CPU = torch.device("cpu")
SOFA_SAMPLE_RATE = 48000
EAR_POSITIONS = np.array([[0, 0.09, 0], [0, -0.09, 0]])
MEASURED_DEGREES = np.arange(0, 360, 10)
CLEAN_SETTINGS = {"talkers": 1, "snr": 100, "hiss": 100, "gain_mismatch": 0, "position_error": 0}
FREQUENCIES = torch.linspace(200, 6000, 30)
INTERPOLATION_TOLERANCE = 0.1
"""Linear interpolation of delays 10° apart has an error of up to 2.5 µs, which is 0.095 radians at 6 kHz."""
LATENCY_SAMPLES = 3000
EARLY_ECHO_SAMPLES = 400
LATE_ECHO_SAMPLES = 1200


def compute_synthetic_hrtf(degrees, frequencies):
    """Compute (..., freq, ear). The left ear is louder for frontal sources, which resolves front and back."""
    azimuth = np.radians(degrees)[..., None, None]
    sides = np.array([1, -1])
    gain = 1 + sides * (0.4 * np.sin(azimuth) + 0.2 * np.cos(azimuth))
    return gain * np.exp(2j * np.pi * np.asarray(frequencies)[:, None] * sides * np.sin(azimuth) * 3.3e-4)


def write_sofa(path, degrees=MEASURED_DEGREES, stated_degrees=None, **fields):
    frequencies = np.fft.rfftfreq(256, 1 / SOFA_SAMPLE_RATE)
    delay = np.exp(-2j * np.pi * frequencies * 0.002)
    stated_degrees = degrees if stated_degrees is None else stated_degrees
    sofa = sofar.Sofa("SimpleFreeFieldHRIR")
    sofa.Data_IR = np.fft.irfft(
        compute_synthetic_hrtf(degrees, frequencies).swapaxes(1, 2) * delay * np.hanning(257)[128:]
    )
    sofa.SourcePosition = np.c_[stated_degrees % 360, 0 * degrees, 1 + 0 * degrees]
    for name, value in {"Data_SamplingRate": SOFA_SAMPLE_RATE, "ReceiverPosition": EAR_POSITIONS, **fields}.items():
        setattr(sofa, name, value)
    sofar.write_sofa(path, sofa)
    return path


def write_rir_directory(directory, azimuth_sign=1):
    """Write two rooms of six directions, with echoes at 25 and 75 ms. The second room's echoes are negated."""
    rows = ["audio,azimuth,room"]
    for room in (0, 1):
        rir = np.zeros(5000)
        rir[LATENCY_SAMPLES + np.array([0, EARLY_ECHO_SAMPLES, LATE_ECHO_SAMPLES])] = 1, 0.5 - room, 0.25 - room / 2
        for degrees in range(30 * room, 360, 60):
            write_wav(directory / f"{degrees}.wav", 0.1 * simulate_plane_wave(rir, degrees, SQUARE)[::-1])
            rows.append(f"{degrees}.wav,{azimuth_sign * degrees},{room}")
    (directory / "responses.csv").write_text("\n".join(rows))
    (directory / "array.json").write_text(json.dumps({"positions": SQUARE.tolist(), "channels": [3, 2, 1, 0]}))
    return str(directory)


@pytest.fixture(scope="module")
def sofa_path(tmp_path_factory):
    return write_sofa(tmp_path_factory.mktemp("hrtf") / "head.sofa")


@pytest.fixture(scope="module")
def clips():
    return load_clips([SPEECH_DIRECTORY / "valid.csv"])


def compute_interaural_ratio(array, degrees):
    """Compute the ratio (freq,) of the left ear's steering vector to the right ear's."""
    steering = array.steering(FREQUENCIES, torch.tensor([[float(degrees)]]).deg2rad(), torch.zeros(1, 1))[0, 0]
    return steering[:, 0] / steering[:, 1]


def assert_matches_synthetic_hrtf(array, degrees):
    left, right = compute_synthetic_hrtf(degrees, FREQUENCIES).T
    np.testing.assert_allclose(compute_interaural_ratio(array, degrees), left / right, rtol=INTERPOLATION_TOLERANCE)


def render_binaural_speech(degrees):
    transfer = compute_synthetic_hrtf(degrees, np.fft.rfftfreq(16000, 1 / 16000)).T
    return torch.tensor(0.03 * np.fft.irfft(np.fft.rfft(load_speech(0)) * transfer)).float()


def estimate_degrees(waveform, array, localizer_class=SrpPhat):
    return localizer_class(1)(Mixture(waveform, array))[0].azimuth.rad2deg().ravel().numpy()


@given(degrees=st.floats(-360, 720))
def test_hrtf_steering_matches_closed_form_between_measurements(sofa_path, degrees):
    assert_matches_synthetic_hrtf(Geometry.of(sofa_path).array(), degrees)


def test_hrtf_steering_gradient_matches_closed_form(sofa_path):
    azimuth = torch.tensor([[0.6]], requires_grad=True)
    steering = Geometry.of(sofa_path).array().steering(torch.tensor([1000.0]), azimuth, torch.zeros(1, 1))[0, 0, 0]
    (steering[0] / steering[1]).angle().backward()
    assert float(azimuth.grad) == pytest.approx(2 * np.pi * 1000 * 6.6e-4 * np.cos(0.6), rel=0.03)


def test_hrtf_diffuse_coherence_and_noise_match_mean_over_directions(sofa_path):
    array = Geometry.of(sofa_path).array()
    frequencies = np.fft.rfftfreq(256, 1 / 16000)[3:90]
    left, right = np.moveaxis(compute_synthetic_hrtf(np.arange(360), frequencies), -1, 0)
    expected = (left * right.conj()).real.mean(0) / (np.abs(left) ** 2).mean(0)
    coherence = array.compute_diffuse_coherence(torch.tensor(frequencies))[0, :, 0, 1]
    np.testing.assert_allclose(coherence, expected, atol=0.02)
    noise = generate_coherent_noise(compute_diffuse_mixing(array), torch.tensor([[1]]), 400000)[0, 0].numpy()
    auto_power, cross_power = (scipy.signal.csd(noise[0], channel, nperseg=256)[1].real[3:90] for channel in noise)
    np.testing.assert_allclose(cross_power / auto_power, expected, atol=0.08)


@pytest.mark.parametrize("degrees", [35, 145, 215, 325])
def test_hrtf_resolves_front_and_back(sofa_path, degrees):
    array = Geometry.of(sofa_path).array()
    assert compute_azimuth_error(estimate_degrees(render_binaural_speech(degrees)[None], array, Music), degrees) < 2
    assert array.compute_angular_distance(torch.tensor([0.0]), torch.tensor([np.pi])) > 3


@pytest.mark.parametrize(
    ("overrides", "warning"),
    [
        ({"stated_degrees": -MEASURED_DEGREES}, "clockwise"),
        ({"ReceiverPosition": -EAR_POSITIONS}, "first ear"),
        ({"stated_degrees": -MEASURED_DEGREES, "ReceiverPosition": 0 * EAR_POSITIONS}, "clockwise"),
        ({"stated_degrees": MEASURED_DEGREES + 90, "ListenerView": [0, 1, 0]}, ""),
    ],
    ids=["clockwise", "swapped_ears", "no_ear_positions", "rotated_listener"],
)
def test_read_sofa_corrects_orientation_from_arrival_times(tmp_path, caplog, overrides, warning):
    geometry = Geometry.of(write_sofa(tmp_path / "a.sofa", **overrides))
    assert_matches_synthetic_hrtf(geometry.array(), 60)
    assert geometry.positions == EAR_POSITIONS.tolist()
    assert warning in caplog.text
    assert bool(caplog.text) == bool(warning)


def test_read_sofa_applies_data_delay(tmp_path):
    impulses = np.tile(np.eye(1, 64, 10), (36, 2, 1))
    delays = 20 - 16 * np.sin(np.radians(MEASURED_DEGREES))[:, None] * [1, -1]
    array = Geometry.of(write_sofa(tmp_path / "a.sofa", Data_IR=impulses, Data_Delay=delays)).array()
    expected = np.exp(2j * np.pi * FREQUENCIES.numpy() * 16 / SOFA_SAMPLE_RATE)
    np.testing.assert_allclose(compute_interaural_ratio(array, 30), expected, atol=0.03)


def test_prior_excludes_unmeasured_directions(tmp_path):
    geometry = Geometry.of(write_sofa(tmp_path / "front.sofa", np.arange(-90, 91, 10)))
    np.testing.assert_array_equal(geometry.weights, Geometry.of("ring6").within("270:90").weights)
    with pytest.raises(UserError, match="no measurements within the sectors"):
        geometry.within("120:240")


def test_sofa_path_is_relative_to_array_file(sofa_path, tmp_path):
    shutil.copy(sofa_path, tmp_path / "copy.sofa")
    array_path = tmp_path / "array.json"
    array_path.write_text(json.dumps({"sofa": "copy.sofa", "channels": [2, 0]}))
    assert Geometry.of(array_path).resolve_channels(3, "a.wav") == [2, 0]
    assert_matches_synthetic_hrtf(Geometry.of(array_path).array(), 100)


def test_geometry_rejects_invalid_sofa_files_and_names_them(sofa_path, tmp_path):
    (tmp_path / "html.sofa").write_text("<html>")
    (tmp_path / "truncated.sofa").write_bytes(sofa_path.read_bytes()[:5000])
    sofar.write_sofa(tmp_path / "spectra.sofa", sofar.Sofa("GeneralTF"))
    write_sofa(tmp_path / "sparse.sofa", np.arange(0, 360, 90))
    write_sofa(tmp_path / "silent.sofa", Data_IR=np.zeros((36, 2, 8)))
    messages = {
        "missing": "no such",
        "html": "not readable",
        "truncated": "not readable",
        "spectra": "type TF",
        "sparse": "too few",
        "silent": "silent",
    }
    for name, message in messages.items():
        with pytest.raises(UserError, match=f"{name}.sofa: .*{message}"):
            Geometry.of(tmp_path / f"{name}.sofa")


def test_geometry_rejects_positions_that_differ_from_receiver_count(sofa_path):
    with pytest.raises(UserError, match="has 2 receivers"):
        Geometry.of({"sofa": str(sofa_path), "positions": SQUARE.tolist()})


def test_batch_mixes_hrtf_with_larger_free_field_array(sofa_path):
    geometries = [Geometry.of("kinect"), Geometry.of(sofa_path)]
    azimuth = torch.tensor([[1.0, 4.0]])
    batch = Geometry.stack(geometries)
    steering = batch.steering(FREQUENCIES, azimuth, 0 * azimuth)
    coherence = batch.compute_diffuse_coherence(FREQUENCIES)
    for index, geometry in enumerate(geometries):
        array = geometry.array()
        mics = slice(len(geometry.positions))
        torch.testing.assert_close(steering[index, ..., mics], array.steering(FREQUENCIES, azimuth, 0 * azimuth)[0])
        torch.testing.assert_close(coherence[index, :, mics, mics], array.compute_diffuse_coherence(FREQUENCIES)[0])
    assert not steering[1, ..., 2:].any()
    assert batch.is_reportable(azimuth[0]).tolist() == [[True, False], [True, True]]


def test_bundle_loads_without_sofa_file(tmp_path):
    path = write_sofa(tmp_path / "deleted.sofa")
    save_bundle(JointModel(Description(array=str(path), localizer="phase_cnn")), tmp_path / "model")
    path.unlink()
    assert "deleted" not in (tmp_path / "model" / "model.json").read_text()
    assert jointnet.load(tmp_path / "model").description.array.positions == EAR_POSITIONS.tolist()


@pytest.mark.parametrize("degrees", [0, 63, 200])
def test_anechoic_binaural_scene_matches_closed_form(sofa_path, degrees):
    scene = sample_acoustics(np.random.default_rng(0), SceneSettings(**CLEAN_SETTINGS, rt60=0), Geometry.of(sofa_path))
    direction = np.array([[np.cos(np.radians(degrees)), np.sin(np.radians(degrees)), 0]])
    scene = replace(scene, talker_positions=scene.centre + 1.2 * direction)
    mixture, targets, _ = render_scenes([scene], torch.eye(1, 1600)[None], torch.tensor([1600]))
    spectrum = torch.fft.rfft(mixture[0])[:, 20:601:20]
    left, right = compute_synthetic_hrtf(degrees, FREQUENCIES).T
    np.testing.assert_allclose(spectrum[0] / spectrum[1], left / right, rtol=INTERPOLATION_TOLERANCE)
    assert int(mixture[0].abs().argmax(-1).float().mean()) == pytest.approx(1.2 / 343 * 16000, abs=3)
    torch.testing.assert_close(targets[0, 0], mixture[0, 0], atol=1e-4, rtol=0)


def test_binaural_scene_has_late_reverberation_of_free_field_scene(sofa_path):
    def measure_late_energy_db(scene):
        energy = render_scenes([scene], torch.eye(1, 8000)[None], torch.tensor([8000]))[0].square()
        return float(10 * torch.log10(energy[..., 1200:].sum() / energy.sum()))

    scene = sample_acoustics(
        np.random.default_rng(1), SceneSettings(**CLEAN_SETTINGS, rt60=0.4), Geometry.of(sofa_path)
    )
    assert measure_late_energy_db(scene) == pytest.approx(measure_late_energy_db(replace(scene, geometry=None)), abs=1)


def test_binaural_scene_follows_moving_source(sofa_path):
    settings = SceneSettings(**CLEAN_SETTINGS, rt60=0, walking=1, pace=1)
    scene = sample_acoustics(np.random.default_rng(1), settings, Geometry.of(sofa_path))
    mixture, _, array = render_scenes([scene], torch.randn(1, 1, 24000), torch.tensor([24000]))
    start, end = np.degrees(scene.compute_trajectories(24000)[0, [0, 20]])
    assert (
        compute_azimuth_error(estimate_degrees(mixture[..., 19456:21504], array, Music), end)
        < 5
        < compute_azimuth_error(start, end)
    )


@pytest.mark.parametrize("azimuth_sign", [1, -1], ids=["anticlockwise", "clockwise"])
def test_measured_scene_doas_match_labels(clips, tmp_path, azimuth_sign):
    settings = SceneSettings(**CLEAN_SETTINGS, responses=write_rir_directory(tmp_path, azimuth_sign))
    scenes = Scenes(clips, settings, 0, "train")
    batch = pickle.loads(pickle.dumps(scenes.load([scenes.sample_scene(index) for index in range(8)]))).to(CPU)
    labels = batch.labels.azimuth.rad2deg().ravel().numpy()
    assert len(set(labels.round())) > 3
    assert compute_azimuth_error(estimate_degrees(batch.waveform, batch.array), labels).max() < 2


def test_measured_target_has_50_ms_of_reflections_and_no_latency(clips, tmp_path):
    scenes = Scenes(clips, SceneSettings(**CLEAN_SETTINGS, responses=write_rir_directory(tmp_path)), 0, "valid")
    mixture, targets, _ = render_scenes(
        [scenes.sample_scene(0).acoustics], torch.eye(1, 4000)[None], torch.tensor([4000])
    )
    arrival = int(mixture[0, 0].abs().argmax())
    assert arrival < 100
    torch.testing.assert_close(targets[0, 0, : arrival + 790], mixture[0, 0, : arrival + 790], atol=1e-4, rtol=0)
    assert targets[0, 0, arrival + 810 :].abs().max() < 1e-5 < 0.05 < mixture[0, 0, arrival + LATE_ECHO_SAMPLES].abs()


@pytest.fixture
def measured_scenes(clips, tmp_path, sofa_path):
    settings = SceneSettings(talkers=[0, 1, 3], min_gap=100, responses=[write_rir_directory(tmp_path), str(sofa_path)])
    return Scenes(clips, settings, 0, "train")


def test_measured_talkers_share_a_room_and_respect_min_gap(measured_scenes):
    examples = map(measured_scenes.sample_scene, range(40))
    triples = [np.degrees(example.azimuth).round() for example in examples if example.shape == (3, 4)]
    assert triples
    assert {tuple(triple % 120) for triple in triples} <= {(offset,) * 3 for offset in (0, 30, 60, 90)}


def test_measured_scenes_of_different_arrays_share_a_batch(measured_scenes):
    examples = [measured_scenes.sample_scene(index) for index in range(10)]
    assert {example.shape[1] for example in examples} == {2, 4}
    for waveform, example in zip(measured_scenes.load(examples).to(CPU).waveform, examples, strict=True):
        expected = measured_scenes.load([example]).to(CPU).waveform[0]
        assert compute_si_sdr(waveform[: len(expected), : expected.shape[1]], expected).min() > 55


@pytest.mark.parametrize(
    ("table", "settings", "message"),
    [
        (None, {"responses": "absent"}, "neither a SOFA file nor a directory"),
        (None, {"talkers": 3, "min_gap": 130}, "has no 3 directions"),
        (None, {"walking": 0.5}, "moving talkers are not supported"),
        (None, {"array": "libricss"}, "has 4 channels"),
        ("audio,azimuth\n", {}, "but no rows"),
        ("audio,azimut\n0.wav,0", {}, "'azimuth' is missing"),
        ("audio,azimuth\n0.wav,", {}, "line 2: the 'azimuth' cell is empty"),
        ("audio,azimuth,elevaton\n0.wav,0,30", {}, "'elevaton' is unknown.*elevation"),
        ("audio,azimuth\n0.wav,north", {}, "line 2: azimuth"),
        ("audio,azimuth\nabsent.wav,0", {}, "no such audio file"),
        ("audio,azimuth\n0.wav,180\n60.wav,240\n120.wav,300", {}, "furthest from a source first"),
    ],
)
def test_scenes_reject_invalid_rir_directory_at_construction(clips, tmp_path, table, settings, message):
    values = {"responses": write_rir_directory(tmp_path), **settings}
    if table:
        (tmp_path / "responses.csv").write_text(table)
    with pytest.raises(UserError, match=message):
        Scenes(clips, validate(SceneSettings, values), 0, "train")


def test_read_rooms_accepts_spreadsheet_csv_dialect(tmp_path):
    for name in ("standard", "spreadsheet"):
        (tmp_path / name).mkdir()
        write_rir_directory(tmp_path / name)
    table = tmp_path / "spreadsheet" / "responses.csv"
    _, *rows = (line.split(",") for line in table.read_text().splitlines())
    lines = ["Audio;AZIMUTH;Room", *(f".\\{audio};{azimuth},0;{room}\r\n;;" for audio, azimuth, room in rows)]
    table.write_text("\r\n".join(lines), encoding="utf-8-sig")
    expected, actual = (
        [(room.measurements.azimuth, room.measurements.rirs) for room in read_rooms(tmp_path / name)]
        for name in ("standard", "spreadsheet")
    )
    assert len(actual) == 2
    np.testing.assert_equal(actual, expected)


def test_simulate_records_sofa_file_in_manifest_and_sidecar(sofa_path, tiny_config, tmp_path):
    assert run_jointnet("simulate", tiny_config, f"--data.scenes.responses={sofa_path}", "--out", tmp_path) == 0
    assert {clip.geometry.sofa for clip in load_clips([tmp_path])} == {str(sofa_path)}
    assert Geometry.from_sidecar(tmp_path / "test000000.wav") == Geometry.of(sofa_path)


def test_kemar_interpolation_beats_nearest_neighbour(real_data):
    measurements = read_sofa(real_data / "binaural" / "mit_kemar_normal_pinna.sofa")
    horizontal = np.flatnonzero(np.abs(measurements.elevation) < 1e-6)
    retained = horizontal[::2]
    azimuth = torch.tensor(measurements.azimuth[horizontal[1::2]])
    subset = replace(
        measurements,
        rirs=[measurements.rirs[index] for index in retained],
        azimuth=measurements.azimuth[retained],
        elevation=measurements.elevation[retained],
    )
    sparse_hrtf = Hrtf.from_rirs(subset)
    expected = Hrtf.from_rirs(measurements).compute_steering(FREQUENCIES, azimuth, 0 * azimuth)

    def measure_error(azimuth_offset):
        steering = sparse_hrtf.compute_steering(FREQUENCIES, azimuth + azimuth_offset, 0 * azimuth)
        return 1 - ((steering * expected.conj()).sum(-1).abs() / 2).square().mean()

    assert measure_error(0) < measure_error(np.radians(5)) / 2  # The nearest retained measurement is 5° away.


@pytest.mark.parametrize("name", ["mit_kemar_normal_pinna", "surrey_room_a"])
def test_real_hrtf_has_earlier_and_louder_left_ear_for_left_source(real_data, clips, tmp_path, name):
    path = real_data / "binaural" / f"{name}.sofa"
    array_path = tmp_path / "left.json"
    array_path.write_text(json.dumps({"sofa": str(path), "sectors": "30:70"}))
    for responses in (None, str(path)):
        settings = SceneSettings(
            **CLEAN_SETTINGS, rt60=0.2, height=0, min_turn=1.5, array=str(array_path), responses=responses
        )
        scenes = Scenes(clips, settings, 0, "valid")
        batch = scenes.load([scenes.sample_scene(index) for index in range(4)]).to(CPU)
        left_energy, right_energy = batch.waveform.diff().square().sum(-1).T
        assert (left_energy > 1.3 * right_energy).all()
        labels = batch.labels.azimuth.rad2deg().ravel().numpy()
        estimates = estimate_degrees(batch.waveform, Geometry.stack([Geometry.of(path)] * 4))
        errors = np.minimum(compute_azimuth_error(estimates, labels), compute_azimuth_error(estimates, 180 - labels))
        assert errors.max() < 6  # Front-back confusions are allowed.
        assert (estimate_degrees(batch.waveform, Geometry.stack([Geometry.of(EAR_POSITIONS)] * 4)) < 170).all()
