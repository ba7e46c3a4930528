"""Moving talkers and meetings in the simulator."""

import math
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from jointnet.data import Corpus, DataSettings
from jointnet.data.clips import load_clips
from jointnet.data.scenes import Scenes
from jointnet.evaluate.metrics import compute_si_sdr
from jointnet.localize import SrpPhat
from jointnet.simulate import SceneSettings, render_scenes, sample_acoustics
from jointnet.simulate.moving_sources import PATH_STEP_SAMPLES
from jointnet.spatial import Mixture
from tests.helpers import RING, SPEECH_DIRECTORY, compute_azimuth_error, load_speech

MOVING_SETTINGS = {"talkers": 1, "snr": 80, "hiss": 80, "gain_mismatch": 0, "position_error": 0, "walking": 1}


def sample_moving_scene(**overrides):
    return sample_acoustics(np.random.default_rng(3), SceneSettings(**MOVING_SETTINGS | overrides), RING)


def render_scene(scene, dry_waveform):
    dry_batch = torch.tensor(dry_waveform, dtype=torch.float32)[None, None]
    return render_scenes([scene], dry_batch, torch.tensor([len(dry_waveform)]))


def test_moving_source_matches_static_source_at_same_position():
    scene = sample_moving_scene(rt60=0.3, pace=1)
    step = 12
    impulse = np.zeros(32000)
    impulse[step * PATH_STEP_SAMPLES] = 1
    static_at_start = replace(scene, walking_speeds=np.zeros(1))
    static_at_step = replace(static_at_start, talker_positions=scene.compute_paths(32000)[:, step])
    mixture, targets, _ = render_scene(scene, impulse)
    expected_mixture, expected_targets, _ = render_scene(static_at_step, impulse)
    assert compute_si_sdr(mixture, expected_mixture).min() > 25
    assert compute_si_sdr(targets, expected_targets).min() > 25
    assert compute_si_sdr(mixture, render_scene(static_at_start, impulse)[0]).max() < 0


def test_trajectory_matches_estimated_doa():
    scene = sample_moving_scene(rt60=0, pace=1, height=0)
    mixture, _, array = render_scene(scene, np.random.default_rng(0).normal(size=48000))
    trajectory = np.degrees(scene.compute_trajectories(48000)[0])
    assert compute_azimuth_error(trajectory, trajectory[0]).max() > 20
    for step in range(2, 45, 6):
        directions, _ = SrpPhat(talkers=1)(
            Mixture(mixture[..., (step - 1) * PATH_STEP_SAMPLES : (step + 1) * PATH_STEP_SAMPLES], array)
        )
        assert compute_azimuth_error(math.degrees(directions.azimuth), trajectory[step]) < 1.5


@given(st.integers(0, 10**6))
def test_paths_have_constant_speed_and_avoid_walls_and_array(seed):
    scene = sample_acoustics(np.random.default_rng(seed), SceneSettings(walking=1, talkers=2))
    paths = scene.compute_paths(160000)
    assert ((paths > 0.29) & (paths < scene.size - 0.29)).all()
    assert np.linalg.norm((paths - scene.centre)[..., :2], axis=-1).min() > 0.79
    step_lengths = np.linalg.norm(np.diff(paths, axis=1), axis=-1)
    assert np.median(step_lengths, 1) == pytest.approx(scene.walking_speeds * PATH_STEP_SAMPLES / 16000)


def test_block_labels_follow_trajectory_and_speech_activity():
    table = str(SPEECH_DIRECTORY / "valid.csv")
    settings = DataSettings(train=table, valid=table, scenes=SceneSettings(**MOVING_SETTINGS, rt60=0))
    scenes = Corpus(settings).make_scenes("train", 0)
    scene = scenes.sample_scene(0)
    batch = scenes.load([scene]).to(torch.device("cpu"))
    target = torch.tensor(np.r_[np.zeros(16384), load_speech(0, 0.5) + 1, np.zeros(24000)], dtype=torch.float32)
    trajectory = torch.from_numpy(scene.acoustics.compute_trajectories(len(target)))[None]
    labels = replace(batch.labels, targets=target[None, None], trajectories=trajectory)
    oracle = labels.make_oracle_directions(
        Mixture(target.expand(1, batch.waveform.shape[1], -1), batch.array), block_frames=8
    )
    assert (oracle.activity_logit[0, 0] > 0).nonzero()[:, 0].tolist() == list(range(8, 14))
    assert torch.equal(oracle.azimuth[0, 0, :5], trajectory[0, 0, 1:10:2])


@pytest.fixture(scope="module")
def clips():
    return load_clips([SPEECH_DIRECTORY / "valid.csv"])


@given(st.integers(0, 10**6), st.integers(1, 8), st.sampled_from([0, 0.4, 1]))
def test_meeting_includes_every_talker_with_at_most_two_active(clips, index, talker_count, overlap):
    settings = SceneSettings(talkers=talker_count, meeting=12, overlap=[0, overlap], min_gap=10)
    scene = Scenes(clips, settings, 0, "train").sample_scene(index)
    times = np.arange(0.0005, scene.seconds, 0.01)

    def count_active_utterances(turn):
        utterances = zip(turn.clips, turn.offsets, strict=True)
        return sum(
            (times > turn.onset + offset) & (times < turn.onset + offset + clip.seconds) for clip, offset in utterances
        )

    activity = np.array([count_active_utterances(turn) for turn in scene.turns])
    assert activity.max(1).tolist() == [1] * talker_count
    assert activity.sum(0).max() == (2 if overlap and talker_count > 1 else 1)
    assert 12 <= scene.seconds < 16
