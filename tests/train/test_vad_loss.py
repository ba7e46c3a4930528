"""Activity targets and the `vad` loss, on talkers that are tones in known blocks."""

import math
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from jointnet.data import Labels
from jointnet.spatial import Directions, Mixture, Stft
from jointnet.spatial.directions import Anchors
from jointnet.train.losses import Step
from jointnet.train.losses.activity_targets import ActivityTargets
from jointnet.train.losses.diarization import compute_vad_loss
from tests.helpers import SQUARE, build_array

STFT = Stft(size=512, hop=256)
BLOCK_SAMPLES = 4 * STFT.hop
BLOCK_COUNT = 40
SAMPLE_COUNT = BLOCK_COUNT * BLOCK_SAMPLES - STFT.size


def make_tone(frequency, first_block, end_block):
    samples = torch.arange(SAMPLE_COUNT)
    is_active = (samples >= first_block * BLOCK_SAMPLES) & (samples < end_block * BLOCK_SAMPLES - STFT.size)
    return 0.1 * (samples * (math.tau * frequency / 16000)).sin() * is_active


@pytest.fixture
def scene():
    """Talker 0 speaks in blocks 4 to 19, and talker 1 in blocks 14 to 29."""
    targets = torch.stack([make_tone(2000, 4, 20), make_tone(3000, 14, 30)])[None]
    angles = torch.zeros(1, 2)
    labels = Labels(torch.tensor([2]), angles, angles, torch.tensor([False]), targets, torch.tensor([True]), [None])
    mixture = Mixture(targets.sum(1, keepdim=True), build_array(SQUARE[:1]), stft=STFT)
    directions = Directions.without_doa(torch.zeros(1, 3, BLOCK_COUNT), 4)
    return labels, mixture, directions


def test_activity_targets_follow_the_target_signals(scene):
    targets = ActivityTargets(*scene)
    assert [row.nonzero()[:, 0].tolist() for row in targets.activity[0]] == [list(range(2, 22)), list(range(12, 32))]
    expected_shares = torch.tensor([[0, 1 / 1.04, 1 / 2.08, 0], [0, 0, 1 / 2.08, 1 / 1.04]])
    torch.testing.assert_close(targets.shares[0][:, [0, 8, 16, 25]], expected_shares, atol=0.01, rtol=0)
    assert targets.dominance[0][:, [0, 8, 25]].tolist() == [[0, 1, 0], [0, 0, 1]]


def make_candidates(targets, directions, anchor_blocks=(8, 25)):
    """Return logits at the targets, with talker 0 in slot 2 and talker 1 in slot 0."""
    dominance_logit = targets.dominance.logit(1e-6)
    anchors = Anchors(
        targets.activity.amax(1).logit(1e-6),
        targets.dominance.sum(1).logit(1e-6),
        torch.tensor([anchor_blocks]),
        torch.stack([targets.activity.logit(1e-6), dominance_logit], -1).expand(2, -1, -1, -1, -1),
        torch.tensor([[14.0, -14, 14]]),
    )
    slot_logits = torch.stack([dominance_logit[:, 1], torch.full((1, BLOCK_COUNT), -14.0), dominance_logit[:, 0]], 1)
    return replace(directions, dominance_logit=slot_logits, anchors=anchors)


def compute_loss(labels, mixture, candidates):
    output = SimpleNamespace(candidates=candidates, mixture=mixture)
    return compute_vad_loss(Step(output, labels, torch.tensor([[2, 0]])))


def test_activity_costs_select_the_slot_with_the_talkers_curve(scene):
    targets = ActivityTargets(*scene)
    assert targets.compute_costs(make_candidates(targets, scene[2])).argmin(-1).tolist() == [[2, 0]]


def test_vad_loss_of_zero_logits_has_a_closed_form(scene):
    """Every cross-entropy is log 2, and the curves count with the cubed purity of their two anchors."""
    labels, mixture, directions = scene
    candidates = make_candidates(ActivityTargets(*scene), directions)
    anchors = Anchors(*(values * 0 if values.is_floating_point() else values for values in candidates.anchors))
    anchor_weight = 2 / 1.04**3
    losses, counts = compute_loss(labels, mixture, replace(candidates, anchors=anchors))
    assert float(losses) == pytest.approx(math.log(2) * (2.5 + 4 * anchor_weight / (anchor_weight + 1)), rel=1e-3)
    assert counts.tolist() == [1]


@pytest.mark.parametrize(("anchor_blocks", "is_optimal"), [((8, 25), True), ((25, 8), False)])
def test_vad_loss_is_stationary_when_each_anchor_follows_its_blocks_talker(scene, anchor_blocks, is_optimal):
    labels, mixture, directions = scene
    candidates = make_candidates(ActivityTargets(*scene), directions, anchor_blocks)
    logits = [values.requires_grad_() for values in candidates.anchors if values.is_floating_point()]
    gradients = torch.autograd.grad(compute_loss(labels, mixture, candidates)[0], logits)
    assert (max(gradient.abs().max() for gradient in gradients) < 1e-5) == is_optimal


def test_vad_loss_skips_examples_without_targets(scene):
    labels, mixture, directions = scene
    candidates = make_candidates(ActivityTargets(*scene), directions)
    term = compute_loss(replace(labels, has_targets=torch.tensor([False])), mixture, candidates)
    assert [values.tolist() for values in term] == [[0], [0]]
    assert compute_loss(replace(labels, targets=None), mixture, candidates) is None
