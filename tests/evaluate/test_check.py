"""`jointnet check`, the near-field localizer, and guided source separation."""

import json

import numpy as np
import pytest
import torch

from jointnet.evaluate.metrics import compute_si_sdr
from jointnet.evaluate.recording_diagnostics import diagnose_recording
from jointnet.extract import GuidedSeparation, SoudenMvdr
from jointnet.localize import NearField
from jointnet.simulate import SceneSettings, render_scenes, sample_acoustics
from jointnet.spatial import Directions, Geometry, Mixture
from jointnet.spatial.angles import compute_unit_vector
from tests.helpers import RING, build_array, build_mixture, load_speech, run_jointnet, simulate_anechoic, write_wav


def simulate_room(array, sources, seed=0, **scene_settings):
    """The reverberant mixture (mic, sample) of the anechoic `sources`, and the scene's acoustics."""
    positions = Geometry.of(array).tensor().numpy()
    settings = SceneSettings(**{"talkers": len(sources), "rt60": 0.4, "snr": 15} | scene_settings)
    acoustics = sample_acoustics(np.random.default_rng(seed), settings, positions)
    waveforms = torch.tensor(np.array(sources), dtype=torch.float32)[None]
    mixtures = render_scenes([acoustics], waveforms, torch.tensor([len(sources[0])]))[0]
    return mixtures[0], acoustics


@pytest.mark.parametrize(("seed", "array"), list(enumerate(["libricss", "kinect", "ami", "respeaker_4_mic_array"])))
def test_diagnose_recording_proposes_order_for_swapped_channels(array, seed, tmp_path):
    mixture, _ = simulate_room(array, [load_speech(0, 4), load_speech(1, 4)], seed)
    assert diagnose_recording([write_wav(tmp_path / "a.wav", mixture)], array).fits_geometry
    swapped_order = [1, 0, *range(2, len(mixture))]
    path = write_wav(tmp_path / "a.wav", mixture[swapped_order])
    diagnostics = diagnose_recording([path], array)
    assert not diagnostics.fits_geometry
    assert diagnose_recording([path], diagnostics.proposed_array).fits_geometry
    positions = Geometry.of(array).tensor()
    proposed_positions = positions[swapped_order][diagnostics.proposed_array["channels"]]
    torch.testing.assert_close(torch.pdist(proposed_positions), torch.pdist(positions), atol=1e-5, rtol=0)


def test_diagnose_recording_detects_swapped_channels_in_real_recordings(real_data):
    directory = real_data / "recordings"
    for paths in ([directory / "respeaker4" / "two_sources.wav"], sorted((directory / "kinect4").glob("*.wav"))):
        geometry = Geometry.of(paths[0].parent / "array.json")
        diagnostics = diagnose_recording(paths, geometry)
        assert diagnostics.fits_geometry
        first, second, *other_channels = geometry.channels or range(4)
        swapped_array = {"positions": geometry.positions, "channels": [second, first, *other_channels]}
        proposed_score = diagnose_recording(paths, swapped_array).proposed_score
        assert proposed_score == pytest.approx(diagnostics.geometry_score, abs=0.03)


@pytest.fixture
def run_check(tmp_path, capsys):
    """Runs `jointnet check` on a waveform, and returns its output."""

    def run_on_waveform(waveform, array="libricss"):
        path = write_wav(tmp_path / "a.wav", waveform, subtype="PCM_16")
        assert run_jointnet("check", path, "--array", array) == 0
        assert {path.name for path in tmp_path.iterdir()} <= {"a.wav", "small.json"}
        return capsys.readouterr().out

    return run_on_waveform


def test_check_accepts_only_the_right_array_size(run_check, tmp_path):
    mixture, _ = simulate_room("libricss", [load_speech(0, 4)])
    assert "All channels work.\n  It fits the array" in run_check(mixture)
    (tmp_path / "small.json").write_text(json.dumps({"positions": (RING / 3).tolist()}))
    assert "Check the positions and their unit" in run_check(mixture, tmp_path / "small.json")


def test_check_gives_no_geometry_score_for_uncorrelated_noise(run_check):
    assert "cannot be determined" in run_check(0.1 * torch.randn(7, 48000))


def test_check_reports_silent_recording(run_check):
    assert "Channel 6: silent" in run_check(torch.zeros(7, 48000))


def test_check_names_silent_and_clipped_channels(run_check):
    mixture, _ = simulate_room("libricss", [load_speech(0, 4)])
    mixture[2] = 0
    mixture[4] = (8 * mixture[4]).clamp(-1, 1)
    output = run_check(mixture)
    assert all(expected in output for expected in ("Channel 2: silent.", "Channel 4: clipped in", "It fits"))


@pytest.mark.parametrize("seed", range(4))
def test_near_field_localizer_estimates_doa_and_distance(seed):
    mixture, acoustics = simulate_room(
        "chime4", [load_speech(0, 2)], seed, rt60=0.2, snr=5, distance=[0, 0.2], height=[0.2, 0.4]
    )
    array = build_array(acoustics.positions)
    directions, _ = NearField()(Mixture(mixture[None], array))
    source_position = acoustics.talker_positions[0] - acoustics.centre
    distance = np.linalg.norm(source_position)
    estimated_doa = compute_unit_vector(directions.azimuth, directions.elevation).flatten().numpy()
    assert np.degrees(np.arccos(estimated_doa @ source_position / distance)) < 2.5
    assert directions.distance.item() == pytest.approx(distance, rel=0.2)
    noise_directions, _ = NearField()(Mixture(torch.randn(1, 6, 32000), array))
    assert directions.max_activity_logit > 0 > noise_directions.max_activity_logit


def test_guided_separation_separates_from_diarization_alone():
    sources = [np.r_[load_speech(0, 4), np.zeros(64000)], np.r_[np.zeros(32000), load_speech(1, 4), np.zeros(32000)]]
    waveform, images = simulate_anechoic([40, 80], RING, sources=sources)
    mixture = build_mixture(waveform)
    block_times = torch.arange(126) * 4 / 62.5
    activity = torch.stack([block_times < 4, (block_times > 1.9) & (block_times < 6)])[None]
    guide = Directions.at(activity * 0.0, block_frames=4).with_activity(activity)
    streams, _ = GuidedSeparation()(mixture, guide)
    assert streams.mask_logits[0, 0, :, 260:].sigmoid().max() < 1e-3
    overlap_output = SoudenMvdr()(mixture, guide, streams)[0].signal.waveform[0, :, 0, 32000:64000]
    assert compute_si_sdr(overlap_output, images[:, 0, 32000:64000]).min() > 15
