"""The configs of the published systems, and the training features that they use."""

import csv
import json
import math
from dataclasses import replace

import numpy as np
import pytest
import safetensors.torch
import torch
from hypothesis import given
from hypothesis import strategies as st

import jointnet
from jointnet.data import Corpus
from jointnet.model import JointModel, Output
from jointnet.recognize import Tokenizer
from jointnet.spatial import Directions, Grid, Mixture
from jointnet.train.config_loader import load_config
from jointnet.train.losses import Step
from jointnet.train.losses.directions import compute_emd_loss, compute_uniform_loss
from jointnet.train.losses.signals import compute_snr_loss
from jointnet.train.model_init import build_model
from jointnet.train.objective import Objective
from jointnet.train.regions import Regions, convert_to_regions
from jointnet.utils.errors import UserError
from tests.helpers import ROOT, SPEECH_DIRECTORY, SQUARE, compute_azimuth_error, run_jointnet, simulate_anechoic

SYSTEMS = [path.stem.removesuffix("_paper") for path in sorted((ROOT / "configs").glob("*/*_paper.yaml"))]
UNTRAINED_PREFIXES = {"dbnet": ("recognizer.", "localizer.network.activity.")}
"""DBnet has no recognition loss, and its localizer does not count talkers."""


def load_batch(config, example_count):
    scenes = Corpus(config.data).make_scenes("train", 0)
    return scenes.load([scenes.sample_scene(index) for index in range(example_count)]).to(torch.device("cpu"))


def load_weights(run_directory):
    return safetensors.torch.load_file(run_directory / "model" / "weights.safetensors")


def count_parameters(config_name):
    model = JointModel(load_config(["quickstart", config_name]).resolved().model, Tokenizer.train(["a"]))
    return sum(parameter.numel() for parameter in model.parameters())


def test_paper_configs_cover_all_systems():
    assert len(SYSTEMS) == 11


@pytest.mark.parametrize("name", SYSTEMS)
def test_system_trains_all_weights_and_detects_talkers(name, tiny_config, tmp_path):
    """Without weight decay, only a gradient changes a weight."""
    overrides = [("data.scenes.talkers", "2"), ("optimizer.weight_decay", "0"), ("trainer.max_steps", "4")]
    options = [f"--{key}={value}" for key, value in overrides] + ["--data.valid_count=1", "--data.test_count=1"]
    assert run_jointnet("train", tiny_config, name, *options, "--out", tmp_path) == 0
    config = load_config([str(tiny_config), name], overrides).resolved()
    torch.manual_seed(config.seed)
    initial_weights = build_model(config, Corpus(config.data).get_clips("train")).state_dict()
    unchanged_keys = {
        key for key, weight in load_weights(tmp_path).items() if torch.equal(weight, initial_weights[key])
    }
    assert unchanged_keys == {key for key in initial_weights if key.startswith(UNTRAINED_PREFIXES.get(name, ()))}
    results = json.loads((tmp_path / "results.json").read_text())
    assert (results["talkers"], results["misses"]) == (2, 0)
    assert math.isfinite(results["si_sdr"])


@pytest.mark.parametrize("name", SYSTEMS)
def test_paper_config_builds_larger_model(name):
    assert count_parameters(f"{name}_paper") > 1.1 * count_parameters(name)


@pytest.mark.parametrize(
    ("name", "overrides"),
    [
        ("d_asr", []),
        ("d_asr", [("model.localizer", "{name: any_array, talkers: 2}")]),
        ("d_asr", [("model.extractors", "[localization_masks, steering_mvdr]")]),
        ("d_asr", [("model.extractors", "[lcmp]")]),
        ("dbnet", []),
    ],
)
def test_system_without_doa_loss_ignores_doa_labels(name, overrides, tiny_config):
    """Arithmetic on the NaN labels would give NaN, and a PIT permutation from the flipped labels other gradients."""
    config = load_config([str(tiny_config), name], overrides).resolved()
    batch = load_batch(config, 4)
    model = build_model(config, Corpus(config.data).get_clips("train")).eval()

    def compute_localizer_gradients(labels):
        terms = Objective(model, config.loss)(replace(batch, labels=labels))
        assert terms.keys() == ({"ctc", "choice"} if name == "d_asr" else {"signal"})
        loss = sum(losses.sum() for losses, _ in terms.values())
        return torch.autograd.grad(loss, list(model.localizer.parameters()), materialize_grads=True)

    labels = batch.labels
    nan_labels = replace(labels, azimuth=labels.azimuth * math.nan, elevation=labels.elevation * math.nan)
    if name == "d_asr":
        nan_labels = replace(nan_labels, targets=labels.targets * math.nan)
    expected = compute_localizer_gradients(labels)
    assert max(gradient.abs().max() for gradient in expected) > 0
    for corrupted_labels in (nan_labels, replace(labels, azimuth=labels.azimuth.flip(1))):
        torch.testing.assert_close(compute_localizer_gradients(corrupted_labels), expected, rtol=0, atol=0)


def test_fixed_array_model_accepts_only_training_array(tiny_config, tmp_path):
    options = ["--data.scenes.array=respeaker_usb_4_mic_array", "--trainer.max_steps=0", "--out", tmp_path]
    assert run_jointnet("train", tiny_config, "d_asr", *options) == 0
    model = jointnet.load(tmp_path)
    waveform = simulate_anechoic([40, 200], SQUARE)[0]
    assert len({segment["speaker"] for segment in model.transcribe(waveform, SQUARE + 1)}) == 2
    with pytest.raises(UserError, match="one array of 4 microphones"):
        model.transcribe(waveform, SQUARE * 1.2)


def make_step(doa_logits, batch):
    grid = Grid.circle(doa_logits.shape[-1])
    directions = Directions.from_logits(grid, doa_logits[:, :, None], doa_logits[..., :1], None)
    output = Output(Mixture(batch.waveform, batch.array), directions, directions, directions, None, None)
    return Step(output, batch.labels, None)


@pytest.fixture(scope="module")
def one_talker_batch(tiny_config):
    return load_batch(load_config([str(tiny_config)], [("data.scenes", "{talkers: 1, array: ring6}")]), 1)


@given(st.integers(0, 359), st.integers(-150, 150))
def test_emd_loss_matches_closed_form_around_circle(one_talker_batch, true_degrees, error_degrees):
    """Moving a Gaussian of standard deviation s by d costs E|d + n| - E|n|, for normal n of variance 2s²."""
    labels = replace(one_talker_batch.labels, azimuth=torch.tensor([[math.radians(true_degrees)]]))
    estimate = torch.tensor([[math.radians(true_degrees + error_degrees)]])
    logits = Grid.circle(360).compute_gaussian_logits(estimate, math.radians(2.5))
    noise = np.linspace(-6, 6, 2001) * 2.5 * math.sqrt(2)
    expected = np.average(np.abs(error_degrees + noise) - np.abs(noise), weights=np.exp(-((noise / 2.5) ** 2) / 4))
    losses, _ = compute_emd_loss(make_step(logits, replace(one_talker_batch, labels=labels)))
    assert math.degrees(losses) == pytest.approx(expected, abs=0.1)


def test_uniform_loss_matches_kl_divergence(one_talker_batch):
    logits = torch.randn(1, 1, 36)
    expected = torch.nn.functional.kl_div(logits.log_softmax(-1), torch.full_like(logits, 1 / 36), reduction="sum")
    assert compute_uniform_loss(make_step(logits, one_talker_batch))[0].item() == pytest.approx(expected.item(), 1e-5)


def test_circular_mean_wraps_at_zero():
    logits = torch.full((1, 1, 1, 72), -1e4)
    logits[..., [1, 71]] = 0
    azimuth = Directions.from_logits(Grid.circle(72), logits.requires_grad_(), logits[..., 0], None).azimuth
    assert compute_azimuth_error(azimuth.rad2deg().item(), 0) < 0.01
    assert torch.autograd.grad(azimuth.sum(), logits)[0].isfinite().all()


def test_circular_mean_has_finite_gradient_for_uniform_posterior():
    logits = torch.zeros(1, 1, 1, 72, requires_grad=True)
    azimuth = Directions.from_logits(Grid.circle(72), logits, logits[..., 0], None).azimuth
    assert torch.autograd.grad(azimuth.sum(), logits)[0].isfinite().all()


def test_region_target_sums_talkers_inside_region(tiny_config):
    batch = load_batch(load_config([str(tiny_config)], [("data.scenes", "{talkers: [2, 3], array: ring6}")]), 12)
    talkers = batch.labels
    regions = convert_to_regions(batch, Regions(width=[10, 150], anywhere=0.4)).labels
    occupancy_counts = set()
    for example, talker_count in enumerate(talkers.counts.tolist()):
        region_degrees = regions.azimuth[example, :talker_count, None].rad2deg()
        distances = compute_azimuth_error(region_degrees, talkers.azimuth[example, :talker_count].rad2deg())
        is_inside = torch.tensor(distances) <= regions.beamwidth[example, :talker_count, None].rad2deg() / 2
        for slot, talker_mask in enumerate(is_inside):
            expected = talkers.targets[example, :talker_count][talker_mask].sum(0)
            torch.testing.assert_close(regions.targets[example, slot], expected)
            occupancy_counts.add(int(talker_mask.sum()))
        assert (regions.texts[example] is not None) == torch.equal(is_inside, torch.eye(talker_count).bool())
    assert occupancy_counts >= {0, 1, 2}


@pytest.mark.parametrize(("target_gain", "expected"), [(0, 0), (0.9, 10 * math.log10(0.011))])
def test_snr_loss_is_defined_for_silent_target(one_talker_batch, target_gain, expected):
    model = JointModel(load_config([]).model)
    output, _ = model(model.mixture(one_talker_batch.waveform, one_talker_batch.array))
    labels = replace(one_talker_batch.labels, targets=target_gain * one_talker_batch.waveform[:, :1])
    assert compute_snr_loss(Step(output, labels, None))[0].item() == pytest.approx(expected, abs=0.01)


def test_curriculum_interpolates_training_scenes_only(tiny_config):
    overrides = [("data.curriculum", "{scenes: 10, snr: 30, overlap: 0}"), ("data.scenes", "{snr: 0, talkers: 2}")]
    corpus = Corpus(load_config([str(tiny_config)], overrides).data)
    scenes = [corpus.make_scenes("train", 0).sample_scene(index) for index in (0, 5, 10, 50)]
    assert [scene.acoustics.snr for scene in scenes] == [30, 15, 0, 0]
    for scene, expected_fraction in zip(scenes, (0, 0.5, 1, 1), strict=True):
        overlap = min(turn.onset + turn.seconds for turn in scene.turns) - max(turn.onset for turn in scene.turns)
        assert overlap / min(turn.seconds for turn in scene.turns) == pytest.approx(expected_fraction, abs=1e-6)
    assert corpus.make_scenes("valid", 0).sample_scene(0).acoustics.snr == 0


def test_loss_schedule_scales_term_and_skips_it_at_zero(tiny_config, tmp_path):
    options = [f"--loss.{name}=0" for name in ("mask", "signal", "ctc")] + ["--loss.doa=2", "--trainer.max_steps=4"]
    assert run_jointnet("train", tiny_config, *options, "--schedule.doa={0: 1, 0.5: 0}", "--out", tmp_path) == 0
    with (tmp_path / "metrics.csv").open() as file:
        rows = [row for row in csv.DictReader(file) if row["loss/total"]]
    doa_weights = [
        (float(row["loss/total"]) - float(row["loss/activity"])) / float(row["loss/doa"]) for row in rows[:2]
    ]
    assert doa_weights == pytest.approx([2, 1], abs=1e-3)
    assert [row["loss/doa"] for row in rows[2:]] == ["", ""]


def test_loss_schedule_rejects_disabled_term(tiny_config, tmp_path, refused):
    assert "schedule.ctc" in refused("train", tiny_config, "--loss.ctc=0", "--schedule.ctc={0: 1}", "--out", tmp_path)


def test_checkpoint_averaging_saves_mean_of_last_checkpoints(tiny_config, tmp_path):
    def train(run_name, *options):
        common_options = ["--optimizer={warmup: 0, cooldown: 0}", f"--data.test={SPEECH_DIRECTORY / 'valid.csv'}"]
        assert run_jointnet("train", tiny_config, *common_options, *options, "--out", tmp_path / run_name) == 0
        return load_weights(tmp_path / run_name)

    step_4_weights = train("unaveraged", "--trainer.max_steps=4")
    step_5_weights = train("unaveraged", "--trainer.max_steps=5")
    train("averaged", "--average=2", "--trainer.max_steps=3")
    averaged = train("averaged", "--average=2", "--trainer.max_steps=5")
    torch.testing.assert_close(averaged, {key: (step_4_weights[key] + step_5_weights[key]) / 2 for key in averaged})
    assert run_jointnet("export", tmp_path / "averaged", "--out", tmp_path / "exported" / "model") == 0
    torch.testing.assert_close(load_weights(tmp_path / "exported"), averaged)
