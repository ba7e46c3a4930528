from collections import Counter
from itertools import combinations
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from jointnet.data import Corpus, DataSettings
from jointnet.data.batching import FixedBatches, TrainingBatches
from jointnet.data.buckets import choose_bucket_lengths
from jointnet.data.clips import Clip, Talker, load_clips
from jointnet.data.recordings import Recordings
from jointnet.data.scenes import Scenes
from jointnet.data.settings import Curriculum
from jointnet.evaluate.metrics import compute_si_sdr
from jointnet.simulate import SceneSettings
from jointnet.train.config_loader import load_config
from jointnet.train.model_init import build_model
from jointnet.train.objective import Objective
from tests.data.helpers import CPU, write_table
from tests.helpers import SPEECH_DIRECTORY, perturb_parameters

DURATIONS = st.lists(st.floats(0.2, 30), min_size=1, max_size=50)


def make_clips(durations):
    """Clips without audio, which planning does not read."""
    return [
        Clip(str(index), (), 0, seconds, [0] * (1 + index % 2), None, (Talker(str(index % 9), "a", 0, 0, None),))
        for index, seconds in enumerate(durations)
    ]


def plan_batches(batches, count):
    return [batches.plan_batch(index)[1] for index in range(count)]


def get_shape(plan):
    (shape,) = {(max(1, example.shape[0]), example.shape[1]) for example in plan.examples}
    return len(plan.examples), *shape, plan.sample_count


@given(st.lists(st.integers(1, 12), min_size=1, max_size=20), st.integers(1, 4))
def test_bucket_lengths_match_exhaustive_search(lengths, bucket_count):
    def compute_padded_total(bucket_lengths):
        return sum(min(bucket for bucket in bucket_lengths if bucket >= length) for length in lengths)

    actual = choose_bucket_lengths({"group": lengths}, bucket_count)["group"]
    assert len(actual) <= bucket_count
    options = [(*others, max(lengths)) for others in combinations(range(1, 13), bucket_count - 1)]
    assert compute_padded_total(actual) == min(map(compute_padded_total, options))


@given(DURATIONS, st.floats(1, 60))
def test_fixed_batches_hold_each_example_once(durations, batch_seconds):
    clips = make_clips(durations)
    batches = list(FixedBatches([(SimpleNamespace(load=list), clips)], batch_seconds))
    assert Counter(clip for batch in batches for clip in batch) == Counter(clips)
    assert all(
        len(batch) == 1 or len(batch) * max(clip.seconds for clip in batch) <= batch_seconds for batch in batches
    )


@given(DURATIONS, st.floats(1, 60))
def test_recording_sampler_uses_every_clip_equally_often(durations, batch_seconds):
    clips = make_clips(durations)
    plans = plan_batches(TrainingBatches([Recordings(clips, 0)], batch_seconds), 3 * len(clips))
    counts = Counter(clip for plan in plans for clip in plan.examples)
    assert len(counts) == len(clips)
    assert max(counts.values()) - min(counts.values()) <= 3
    assert all(round(clip.seconds * 16000) <= plan.sample_count for plan in plans for clip in plan.examples)


@pytest.mark.parametrize("is_simulated", [False, True])
def test_training_batch_depends_on_the_seed_and_index_alone(is_simulated):
    clips = make_clips(np.random.default_rng(0).uniform(1, 5, 300))

    def list_durations(seed, indices):
        source = Scenes(clips, SceneSettings(), seed, "train") if is_simulated else Recordings(clips, seed)
        batches = TrainingBatches([source], 20)
        return [[example.seconds for example in batches.plan_batch(index)[1].examples] for index in indices]

    expected = list_durations(0, [3, 4, 10**9])
    assert list_durations(0, [10**9, 4, 3]) == expected[::-1]
    assert list_durations(1, [3]) != expected[:1]


@pytest.mark.parametrize("is_simulated", [False, True])
def test_large_config_has_few_shapes_and_little_padding(is_simulated):
    data = load_config(["large"]).data
    clips = make_clips(np.random.default_rng(0).gamma(5, 1.5, 5000))
    source = Scenes(clips, data.scenes, 0, "train") if is_simulated else Recordings(clips, 0)
    plans = plan_batches(TrainingBatches([source], data.batch_seconds), 200)
    seconds = sum(example.seconds for plan in plans for example in plan.examples)
    assert len(set(map(get_shape, plans))) <= 32
    assert 1 - seconds * 16000 / sum(len(plan.examples) * plan.sample_count for plan in plans) <= 0.15
    assert seconds / 200 == pytest.approx(data.batch_seconds, rel=0.05)


def test_scene_sampler_keeps_the_distribution_of_scenes():
    scenes = Scenes(make_clips([1, 2, 3, 5, 8, 13] * 3), SceneSettings(talkers=[0, 1, 2, 2], mics=(4, 6)), 0, "train")
    actual = [scene for plan in plan_batches(TrainingBatches([scenes], 20), 1000) for scene in plan.examples]
    expected = [scenes.sample_scene(index) for index in range(4000)]
    for describe in (lambda scene: scene.shape, lambda scene: int(scene.seconds)):
        actual_counts = Counter(map(describe, actual))
        for key, count in Counter(map(describe, expected)).items():
            assert actual_counts[key] / len(actual) == pytest.approx(count / len(expected), abs=0.04)


def test_scene_sampler_follows_the_curriculum():
    curriculum = Curriculum(scenes=100, snr=(40, 40), overlap=(0, 0))
    scenes = Scenes(make_clips([2] * 9), SceneSettings(talkers=2, snr=(0, 0)), 0, "train", curriculum=curriculum)
    batches = TrainingBatches([scenes], 10.75)  # Five scenes of 2.15 s at the final overlap.
    first_scenes = [batches.plan_batch(index)[1].examples[0] for index in (0, 10, 25)]
    assert [scene.acoustics.snr for scene in first_scenes] == pytest.approx([40, 20, 0], abs=0.5)
    assert 4 < first_scenes[0].seconds <= batches.plan_batch(0)[1].sample_count / 16000


@pytest.mark.parametrize("is_simulated", [False, True])
def test_one_long_clip_does_not_inflate_a_batch(is_simulated):
    clips = make_clips([1.0] * 99 + [25.0])
    source = Scenes(clips, SceneSettings(talkers=1), 0, "train") if is_simulated else Recordings(clips, 0)
    plans = plan_batches(TrainingBatches([source], 30), 32)
    assert max(len(plan.examples) * plan.sample_count for plan in plans) < 45 * 16000


def test_training_batches_mix_two_sources_after_the_warmup():
    sources = [Recordings(make_clips([1.0]), 0), Recordings(make_clips([2.0]), 0)]
    batches = TrainingBatches(sources, 4, second_fraction=0.25, warmup_count=10)
    indices = [index for index in range(30) if batches.plan_batch(index)[0] is sources[1]]
    assert indices == [13, 17, 21, 25, 29]


def test_recording_batch_is_zero_padded_to_its_bucket(audio_directory):
    clips = load_clips([write_table(audio_directory, "audio,start,end\nroom.wav,0,1\nroom.wav,2,2.5")])
    batch = Recordings(clips, 0).load(clips, 20000)
    assert batch.waveform.shape == (2, 4, 20000)
    assert batch.lengths.tolist() == [16000, 8000]
    assert batch.waveform[..., :16000].equal(Recordings(clips, 0).load(clips).waveform)
    assert not batch.waveform[..., 16000:].any()


def test_bucket_padding_changes_neither_the_scene_nor_the_losses(tiny_config):
    config = load_config([str(tiny_config)]).resolved()
    corpus = Corpus(DataSettings(train=str(SPEECH_DIRECTORY / "train.csv"), scenes=config.data.scenes))
    scenes = corpus.make_scenes("train", 0)
    examples = [scenes.sample_scene(index) for index in range(3)]
    tight_batch = scenes.load(examples).to(CPU)
    sample_count = tight_batch.waveform.shape[-1]
    padded_batch = scenes.load(examples, sample_count + 5000).to(CPU)
    assert padded_batch.lengths.max() == padded_batch.waveform.shape[-1] == sample_count + 5000
    is_padded = tight_batch.lengths < sample_count
    assert padded_batch.lengths[is_padded].equal(tight_batch.lengths[is_padded])
    assert not padded_batch.waveform[is_padded, :, sample_count:].any()
    actual_waveform = padded_batch.waveform[is_padded, :3, :sample_count]
    assert compute_si_sdr(actual_waveform, tight_batch.waveform[is_padded, :3]).min() > 55
    objective = Objective(perturb_parameters(build_model(config, corpus.get_clips("train"))), config.loss)
    expected = objective(tight_batch)
    assert len(expected) > 2
    for name, (losses, _) in objective(padded_batch).items():
        torch.testing.assert_close(losses[is_padded], expected[name][0][is_padded], rtol=2e-3, atol=2e-3)
