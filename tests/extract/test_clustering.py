"""Deep clustering, deep attractors and the training of the interaural mask."""

import json

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from scipy.cluster.vq import kmeans2

from jointnet.extract import Attractors, DeepClustering
from jointnet.train.losses.clustering import compute_affinity_error
from tests.helpers import (
    SPEECH_DIRECTORY,
    SQUARE,
    build_directions,
    build_mixture,
    perturb_parameters,
    run_jointnet,
    simulate_anechoic,
)

DATA_CONFIG = f"""
data:
  train: {SPEECH_DIRECTORY / "train.csv"}
  test: {SPEECH_DIRECTORY / "valid.csv"}
  batch_seconds: 5
  valid_count: 2
  test_count: 30
  scenes: {{talkers: 2, min_turn: 1, rt60: [0.1, 0.3], snr: [15, 30], min_gap: 40}}
optimizer: {{lr: 0.004}}
"""


@pytest.fixture
def data_config(tmp_path):
    path = tmp_path / "data.yaml"
    path.write_text(DATA_CONFIG)
    return path


@pytest.fixture(scope="module")
def mixture():
    return build_mixture(simulate_anechoic([40, 200], SQUARE)[0], SQUARE)


@given(st.integers(1, 6), st.integers(1, 4), st.integers(1, 40))
def test_clustering_loss_matches_full_affinity_matrix(dimension_count, cluster_count, bin_count):
    torch.manual_seed(bin_count)
    embeddings = F.normalize(torch.randn(2, dimension_count, bin_count), dim=1)
    weights = torch.rand(2, 1, bin_count) / bin_count
    labels = F.one_hot(torch.randint(cluster_count, (2, bin_count)), cluster_count).mT.float()
    expected = (weights.mT * weights * (embeddings.mT @ embeddings - labels.mT @ labels).square()).sum((1, 2))
    torch.testing.assert_close(compute_affinity_error(embeddings, labels, weights), expected)


def test_deep_clustering_matches_scipy_kmeans():
    embeddings = torch.randn(1, 4, 300)
    initial = F.one_hot(torch.arange(300) % 3).T[None].float()
    extractor = DeepClustering(steps=5, sharpness=1e6)
    assignments = extractor.assign_clusters(embeddings, initial, torch.ones(1, 1, 300), torch.zeros_like(initial))
    _, expected = kmeans2(embeddings[0].T.numpy(), (initial[0] @ embeddings[0].T / 100).numpy(), 5, minit="matrix")
    assert assignments[0].argmax(0).tolist() == expected.tolist()


def test_attractors_match_equations():
    embeddings = torch.randn(4, 50)
    masks = torch.rand(3, 50)
    weights = torch.rand(50)
    attractors = torch.stack([(embeddings * mask * weights).sum(1) / (mask * weights).sum() for mask in masks])
    assignments = Attractors().assign_clusters(embeddings[None], masks[None], weights[None, None], torch.zeros(1))
    torch.testing.assert_close(assignments[0], torch.einsum("kd,db->kb", attractors, embeddings).softmax(0))


@pytest.mark.parametrize("extractor_class", [DeepClustering, Attractors])
def test_embedding_extractor_orders_streams_by_direction(extractor_class, mixture):
    extractor = perturb_parameters(extractor_class())
    streams, _ = extractor(mixture, build_directions(40, 200))
    swapped_streams, _ = extractor(mixture, build_directions(200, 40))
    torch.testing.assert_close(streams.mask_logits.sigmoid(), swapped_streams.mask_logits.sigmoid().flip(1))
    assert torch.equal(streams.embeddings, swapped_streams.embeddings)


@pytest.mark.parametrize("extractor_class", [DeepClustering, Attractors])
def test_embedding_extractor_mutes_inactive_talker(extractor_class, mixture):
    directions = build_directions(40, 200).with_presence(torch.tensor([[True, False]]))
    streams, _ = perturb_parameters(extractor_class())(mixture, directions)
    assert streams.mask_logits[0, 1].sigmoid().max() < 1e-3


def test_clustering_loss_is_computed_when_beamformer_follows(data_config, tmp_path):
    model_option = "--model={localizer: null, extractors: [deep_clustering, souden_mvdr]}"
    options = [model_option, "--trainer.max_steps=1", "--data.test_count=1", "--out", tmp_path / "run"]
    assert run_jointnet("train", data_config, "deep_clustering", *options) == 0
    assert "loss/clustering" in (tmp_path / "run" / "metrics.csv").read_text()


@pytest.mark.slow
@pytest.mark.parametrize("name", ["attractors", "interaural_mask", "deep_clustering"])
def test_training_improves_si_sdr_on_unseen_speakers(name, data_config, tmp_path):
    def train_and_score(step_count):
        run_directory = tmp_path / str(step_count)
        options = ["--model.localizer=null", f"--trainer.max_steps={step_count}", "--out", run_directory]
        assert run_jointnet("train", data_config, name, *options) == 0
        return json.loads((run_directory / "results.json").read_text())["si_sdr"]

    assert train_and_score(150) > train_and_score(0) + 0.5
