"""Simulated RIRs against pyroomacoustics, and the sampling and rendering of scenes."""

import math
from dataclasses import replace
from unittest.mock import Mock

import numpy as np
import pyroomacoustics as pra
import pytest
import scipy.signal
import torch
from hypothesis import given
from hypothesis import strategies as st
from pyroomacoustics.experimental import measure_rt60

from jointnet.data.batching import TrainingBatches
from jointnet.data.clips import load_clips
from jointnet.data.scenes import Scenes
from jointnet.evaluate.metrics import compute_si_sdr
from jointnet.localize import SrpPhat
from jointnet.simulate import Rooms, SceneSettings, compute_rirs, render_scenes, sample_acoustics
from jointnet.simulate.noise import compute_diffuse_mixing, generate_coherent_noise
from jointnet.spatial import Array, Mixture
from jointnet.utils.errors import UserError
from tests.helpers import RING, SPEECH_DIRECTORY, SQUARE, compute_azimuth_error, write_wav

CPU = torch.device("cpu")
MIC_POSITIONS = RING + np.array([2.7, 2.2, 1.1])
SOURCE_POSITIONS = np.array([[1.2, 3.3, 1.5], [4.3, 1.4, 1.7], [3.4, 3.1, 1.2]])
ARRIVAL_SAMPLES = np.linalg.norm(SOURCE_POSITIONS[:, None] - MIC_POSITIONS, axis=-1) / 343 * 16000
SIZES_AND_RT60S = [((6, 5, 3), 0.6), ((5, 4, 2.7), 0.25), ((8, 6, 3.4), 0.4)]


def simulate_rirs(room_size, rt60, source_positions=SOURCE_POSITIONS):
    mic_positions = torch.tensor(MIC_POSITIONS, dtype=torch.float32)[None]
    rooms = Rooms(
        size=torch.tensor([room_size], dtype=torch.float32),
        rt60=torch.tensor([rt60]),
        sources=torch.tensor(source_positions, dtype=torch.float32)[None],
        mics=Array(mic_positions, torch.ones(mic_positions.shape[:2], dtype=torch.bool)),
        seeds=torch.tensor([1]),
    )
    return compute_rirs(rooms)[0].numpy()


def simulate_reference_rirs(room_size, rt60, use_eyring):
    """Run pyroomacoustics with its default absorption for `rt60` (Sabine), or with ours (Eyring)."""
    absorption, max_order = pra.inverse_sabine(rt60, room_size)
    if use_eyring:
        absorption = 1 - math.exp(-absorption)
    room = pra.ShoeBox(room_size, fs=16000, materials=pra.Material(absorption), max_order=max_order)
    room.add_microphone_array(MIC_POSITIONS.T)
    for position in SOURCE_POSITIONS:
        room.add_source(position)
    room.compute_rir()
    start = pra.constants.get("frac_delay_length") // 2
    end = min(len(rir) for mic_rirs in room.rir for rir in mic_rirs)
    return np.array([[mic_rirs[source][start:end] for mic_rirs in room.rir] for source in range(len(SOURCE_POSITIONS))])


@pytest.fixture(scope="module", params=SIZES_AND_RT60S, ids=str)
def rir_pair(request):
    """Our RIRs and those of pyroomacoustics, for the same walls."""
    return simulate_rirs(*request.param), simulate_reference_rirs(*request.param, use_eyring=True)


def measure_mean_rt60(rirs):
    return np.mean([measure_rt60(rir, 16000, 30) for rir in rirs[:, 0]])


def remove_direct_path(rirs):
    return rirs * (np.arange(rirs.shape[-1]) > ARRIVAL_SAMPLES[..., None] + 40)


def estimate_coherence(first, second):
    frequencies, cross_power = scipy.signal.csd(first, second, 16000, nperseg=64)
    first_power, second_power = (
        scipy.signal.welch(signal, 16000, nperseg=64)[1].reshape(-1, 33).sum(0) for signal in (first, second)
    )
    return frequencies[1:-1], (cross_power.real.reshape(-1, 33).sum(0) / np.sqrt(first_power * second_power))[1:-1]


def test_direct_path_delay_and_gain_match_pyroomacoustics(rir_pair):
    for (source, mic), arrival in np.ndenumerate(ARRIVAL_SAMPLES):
        window = slice(int(arrival) - 20, int(arrival) + 20)
        actual, expected = (scipy.signal.resample_poly(rirs[source, mic, window], 20, 1) for rirs in rir_pair)
        assert actual.argmax() / 20 + window.start == pytest.approx(arrival, abs=0.06)
        assert abs(actual.argmax() - expected.argmax()) <= 1
        assert actual.max() == pytest.approx(expected.max(), rel=0.06)


@pytest.mark.parametrize(("room_size", "rt60"), SIZES_AND_RT60S)
def test_rt60_matches_setting_and_pyroomacoustics(room_size, rt60):
    actual = measure_mean_rt60(simulate_rirs(room_size, rt60))
    reference = measure_mean_rt60(simulate_reference_rirs(room_size, rt60, use_eyring=False))
    assert actual == pytest.approx(rt60, rel=0.03)
    assert actual == pytest.approx(reference, rel=0.15)  # A pure image-source decay deviates from its target RT60.


def test_large_room_realizes_short_rt60():
    assert measure_mean_rt60(simulate_rirs((7, 8, 3.6), 0.14)) == pytest.approx(0.14, rel=0.15)


def test_direct_to_reverberant_ratio_matches_pyroomacoustics(rir_pair):
    actual, expected = (
        10 * np.log10((rirs**2).sum(-1) / (remove_direct_path(rirs) ** 2).sum(-1) - 1) for rirs in rir_pair
    )
    assert np.abs((actual - expected).mean(1)).max() < 0.7


@pytest.mark.parametrize(("start", "tolerance"), [(0, 0.04), (800, 0.09)], ids=["whole", "after_50_ms"])
def test_reverberation_coherence_matches_pyroomacoustics(rir_pair, start, tolerance):
    actual, expected = (
        estimate_coherence(*np.split(remove_direct_path(rirs)[:, 1:, start:], 2, 1))[1] for rirs in rir_pair
    )
    assert np.abs(actual - expected).mean() < tolerance


def test_diffuse_noise_has_unit_power_and_sinc_coherence():
    mixing = compute_diffuse_mixing(Array.stack([torch.tensor(RING)]))
    noise = generate_coherent_noise(mixing, torch.tensor([[3, 4]]), 200000)[0].numpy()
    np.testing.assert_allclose(noise.std(-1), 1, atol=0.02)
    frequencies, coherence = estimate_coherence(noise[0, 1], noise[0, 4])
    np.testing.assert_allclose(coherence, np.sinc(2 * frequencies * 0.085 / 343), atol=0.05)
    assert np.abs(estimate_coherence(noise[0, 1], noise[1, 1])[1]).max() < 0.05


@pytest.mark.parametrize(
    ("position", "message"), [([7, 1, 1], "outside"), (MIC_POSITIONS[2], "within 0.01 m of a microphone")]
)
def test_rooms_reject_invalid_source_position(position, message):
    with pytest.raises(UserError, match=message):
        simulate_rirs((6, 5, 3), 0.3, np.array([position]))


def test_scene_sampling_rejects_infeasible_ranges():
    with pytest.raises(UserError, match="do not fit in the rooms"):
        sample_acoustics(np.random.default_rng(0), SceneSettings(distance=20))


@given(st.integers(0, 2**32))
def test_sampled_scene_respects_ranges(seed):
    scene = sample_acoustics(np.random.default_rng(seed), SceneSettings(talkers=3, min_gap=25))
    assert ((scene.talker_positions > 0) & (scene.talker_positions < scene.size)).all()
    assert 0.06 <= np.linalg.norm(scene.positions[:, None] - scene.positions, axis=-1).max() <= 0.2
    distances = np.linalg.norm((scene.talker_positions - scene.centre)[:, :2], axis=1)
    assert ((distances >= 1) & (distances <= 2.5)).all()
    azimuth = torch.tensor(scene.azimuth)[None]
    array = Array.stack([torch.tensor(scene.positions)])
    assert array.compute_angular_distance(azimuth, azimuth.roll(1)).min() >= math.radians(25)


def make_anechoic_scene(degrees, **overrides):
    settings = SceneSettings(talkers=1, rt60=0, snr=100, hiss=100, gain_mismatch=0, position_error=0)
    scene = sample_acoustics(np.random.default_rng(0), settings, SQUARE + 1)
    direction = np.array([[np.cos(np.radians(degrees)), np.sin(np.radians(degrees)), 0]])
    return replace(scene, talker_positions=scene.centre + 1.2 * direction, **overrides)


@pytest.mark.parametrize("degrees", [0, 90, 180, 270, 359])
def test_labels_and_steering_share_azimuth_convention(degrees):
    scene = make_anechoic_scene(degrees)
    mixture, targets, array = render_scenes([scene], torch.randn(1, 1, 8000), torch.tensor([8000]))
    assert compute_azimuth_error(np.degrees(scene.azimuth), degrees) < 1e-6
    assert compute_azimuth_error(SrpPhat(1)(Mixture(mixture, array))[0].azimuth.rad2deg(), degrees) < 0.5
    torch.testing.assert_close(targets[0, 0], mixture[0, 0], atol=1e-4, rtol=0)


@pytest.mark.parametrize("point_share", [0, 0.5, 1])
def test_rendered_snr_matches_scene(point_share):
    scene = make_anechoic_scene(10, snr=7.0, point_share=point_share)
    mixture, targets, _ = render_scenes([scene], torch.randn(1, 1, 32000), torch.tensor([32000]))
    noise = mixture[0, 0] - targets[0, 0]
    assert float(10 * torch.log10(targets.square().sum() / noise.square().sum())) == pytest.approx(7, abs=0.25)


def test_target_ends_50_ms_after_direct_path():
    scene = make_anechoic_scene(10, rt60=0.5)
    impulse = torch.eye(1, 8000)[None]
    mixture, targets, _ = render_scenes([scene], impulse, torch.tensor([8000]))
    end = math.ceil(np.linalg.norm(scene.talker_positions[0] - scene.centre - scene.positions[0]) / 343 * 16000) + 800
    torch.testing.assert_close(targets[0, 0, :end], mixture[0, 0, :end], atol=1e-5, rtol=0)
    assert targets[0, 0, end:].abs().max() < 1e-6 < 1e-3 < mixture[0, 0, end:].abs().max()


@pytest.fixture(scope="module")
def clips():
    return load_clips([SPEECH_DIRECTORY / "valid.csv"])


def test_scene_is_determined_by_seed_and_index_in_any_batch(clips):
    settings = SceneSettings(talkers=[0, 1, 2, 3], min_turn=1, speeds=[0.9, 1.1])
    scenes = Scenes(clips, settings, 5, "train")
    independent_scenes = Scenes(clips, settings, 5, "train")
    batch = scenes.load([scenes.sample_scene(index) for index in range(8)]).to(CPU)
    for index in reversed(range(8)):
        single = independent_scenes.load([independent_scenes.sample_scene(index)]).to(CPU)
        _, mic_count, sample_count = single.waveform.shape
        waveform = batch.waveform[index]
        assert compute_si_sdr(waveform[:mic_count, :sample_count], single.waveform[0]).min() > 55
        assert waveform[mic_count:].abs().sum() == waveform[:, sample_count:].abs().sum() == 0
        assert batch.labels.texts[index] == single.labels.texts[0]


def test_scenes_are_distinct_across_indices_seeds_and_splits(clips):
    sources = [Scenes(clips, SceneSettings(), seed, split) for seed in (0, 1) for split in ("train", "valid")]
    assert len({scenes.sample_scene(index).acoustics.rt60 for scenes in sources for index in range(50)}) == 200


def test_training_batch_samples_acoustics_only_for_its_examples(clips, monkeypatch):
    scenes = Scenes(clips, SceneSettings(talkers=[0, 1, 2, 3]), 0, "train")
    spy = Mock(wraps=sample_acoustics)
    monkeypatch.setattr("jointnet.data.scenes.sample_acoustics", spy)
    examples = TrainingBatches([scenes], 4).plan_batch(3)[1].examples
    scenes.load(examples)
    assert spy.call_count == len(examples)
    for scene in map(scenes.sample_scene, range(20)):
        assert scene.shape == (len(scene.acoustics.talker_positions), len(scene.acoustics.positions))


@pytest.mark.parametrize("overlap", [0, 0.4, 1])
def test_turns_have_configured_overlap_and_distinct_speakers(clips, overlap):
    scenes = Scenes(clips, SceneSettings(talkers=2, overlap=overlap, min_turn=1), 0, "train")
    for first, second in (scenes.sample_scene(index).turns for index in range(10)):
        overlap_end = min(first.onset + first.seconds, second.onset + second.seconds)
        overlap_seconds = overlap_end - max(first.onset, second.onset)
        assert overlap_seconds / min(first.seconds, second.seconds) == pytest.approx(overlap, abs=1e-6)
        assert first.clips[0].talkers[0].speaker != second.clips[0].talkers[0].speaker


def test_point_source_plays_recorded_noise(clips, tmp_path):
    write_wav(tmp_path / "tone.wav", np.sin(2 * np.pi * 1000 * np.arange(3200) / 16000))
    scenes = Scenes(clips, SceneSettings(talkers=0, point_share=1, snr=10), 0, "train", str(tmp_path))
    waveform = scenes.load([scenes.sample_scene(0)]).to(CPU).waveform[0, 0]
    peak_frequency = np.fft.rfftfreq(len(waveform), 1 / 16000)[np.abs(np.fft.rfft(waveform)).argmax()]
    assert peak_frequency == pytest.approx(1000, abs=5)
