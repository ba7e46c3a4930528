import math
from dataclasses import replace
from itertools import permutations

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.optimize import linear_sum_assignment

from jointnet.data import Batch, Labels
from jointnet.layers import Extractor
from jointnet.layers.registry import COMPONENTS
from jointnet.localize import AnyArrayLocalizer
from jointnet.model import Description, JointModel, Output
from jointnet.recognize import Tokenizer
from jointnet.spatial import Directions, Grid, Mixture, Signal, Streams
from jointnet.train.losses import BUILTIN_TERMS, Step
from jointnet.train.losses.directions import compute_choice_loss
from jointnet.train.losses.doa_targets import DoaTargets
from jointnet.train.objective import Objective
from jointnet.train.pit import PermutationSearch, find_best_permutation, permute_labels
from jointnet.train.regions import Regions, convert_to_regions
from tests.helpers import LINE, RING, build_array, build_directions, perturb_parameters, simulate_anechoic

ALL_TERMS = dict.fromkeys(["doa", "activity", "mask", "signal", "ctc"], 1)
TRUE = torch.tensor([True])
FALSE = torch.tensor([False])
SWAP = torch.tensor([[1, 0]])
THREE_TALKERS = {"degrees": (40, 160, 280), "texts": ("left", "right stop", "stop")}


def build_model(head="ctc"):
    description = Description(
        localizer={"name": "any_array", "width": 16, "layers": 2},
        extractors=[{"name": "mask_network", "width": 8}, "souden_mvdr"],
        recognizer={"name": "conformer", "width": 16, "layers": 1, "heads": [head]},
    )
    return perturb_parameters(JointModel(description, Tokenizer.train(["left right stop"])))


@pytest.fixture
def model():
    return build_model()


@pytest.fixture
def plugin_terms(monkeypatch):
    """`l1` depends on the order of the targets, and `energy` reads no label."""

    def compute_l1_loss(step):
        return (step.output.streams.waveform - step.labels.targets).abs().mean(-1).sum(1), step.talker_mask.sum(1)

    def compute_energy_loss(step):
        energy = step.output.streams.waveform.square().sum((1, 2))
        return energy * (1 + torch.rand_like(energy)), torch.ones_like(energy)

    monkeypatch.setitem(COMPONENTS["loss"], "l1", compute_l1_loss)
    monkeypatch.setitem(COMPONENTS["loss"], "energy", compute_energy_loss)


class FixedSeparator(Extractor):
    """Outputs the given waveforms (batch, talker, sample), whatever the directions."""

    def __init__(self, waveforms):
        super().__init__()
        self.waveforms = waveforms

    def forward(self, mixture, directions, streams=None, state=None):
        return Streams(Signal(self.waveforms[:, :, None], mixture.lengths, mixture.stft)), None


def build_separator_model(waveforms):
    model = JointModel(Description())
    model.extractors.append(FixedSeparator(waveforms))
    return model


def make_batch(degrees=(40, 200), texts=("left", "right stop"), positions=RING, seconds=1.0):
    mixture, images = simulate_anechoic(degrees, positions, seconds, noise=0.1)
    azimuth = torch.tensor([degrees], dtype=torch.float32).deg2rad()
    labels = Labels(torch.tensor([len(degrees)]), azimuth, azimuth * 0, TRUE, images[None, :, 0], TRUE, [list(texts)])
    return Batch(["clip"], mixture[None], torch.tensor([mixture.shape[1]]), build_array(positions), labels)


def replace_labels(batch, **changes):
    return replace(batch, labels=replace(batch.labels, **changes))


def compute_mean_losses(model, batch, weights=ALL_TERMS):
    terms = Objective(model, weights)(batch)
    return {name: (losses.sum() / counts.sum()).item() for name, (losses, counts) in terms.items()}


def test_builtin_terms_lists_every_term_of_the_package():
    registered = {name for name, term in COMPONENTS["loss"].items() if term.__module__.startswith("jointnet.train.")}
    assert registered == BUILTIN_TERMS


@given(st.integers(1, 4), st.integers(0, 2), st.integers(0, 999))
def test_find_best_permutation_matches_scipy(row_count, extra_column_count, seed):
    costs = np.random.default_rng(seed).random((row_count, row_count + extra_column_count))
    assert find_best_permutation(torch.tensor(costs)[None])[0].tolist() == linear_sum_assignment(costs)[1].tolist()


@given(st.lists(st.integers(0, 4), min_size=1, max_size=5), st.integers(0, 999))
def test_permutation_search_matches_scipy_and_keeps_the_padding_in_order(talker_counts, seed):
    costs = np.random.default_rng(seed).random((len(talker_counts), 4, 4))
    search = PermutationSearch(torch.tensor(talker_counts), 4, torch.device("cpu"))
    search.set_pairwise_costs(torch.tensor(costs), torch.ones(len(costs), dtype=torch.bool))
    expected = [
        [*linear_sum_assignment(example_costs[:count, :count])[1], *range(count, 4)]
        for example_costs, count in zip(costs, talker_counts, strict=True)
    ]
    assert search.find_best().tolist() == expected


def test_permute_labels_moves_texts_with_tensors():
    labels = permute_labels(make_batch(**THREE_TALKERS).labels, torch.tensor([[2, 0, 1]]))
    assert labels.azimuth.rad2deg().round().tolist() == [[280, 40, 160]]
    assert list(labels.texts) == [["stop", "left", "right stop"]]


@pytest.mark.parametrize(
    "weights",
    [ALL_TERMS, {"signal": 1, "ctc": 1}, {"l1": 1, "ctc": 1}, {"ctc": 1}],
    ids=["doa", "signal", "plugin", "text"],
)
@pytest.mark.parametrize(
    ("scene", "permutation", "tolerance"), [({}, [1, 0], 1e-5), (THREE_TALKERS, [1, 2, 0], 1e-4)], ids=["two", "three"]
)
def test_objective_is_invariant_to_label_order(model, plugin_terms, weights, scene, permutation, tolerance):
    """With three talkers, the order also changes the rounding of the model's sums over talkers."""
    batch = make_batch(**scene)
    expected = compute_mean_losses(model, batch, weights)
    assert expected.keys() == weights.keys()
    permuted_batch = replace(batch, labels=permute_labels(batch.labels, torch.tensor([permutation])))
    assert compute_mean_losses(model, permuted_batch, weights) == pytest.approx(expected, rel=tolerance)


@pytest.mark.parametrize("weights", [ALL_TERMS, {"signal": 1, "ctc": 1}, {"l1": 1, "ctc": 1}])
def test_objective_applies_the_first_terms_permutation_to_the_texts(model, plugin_terms, weights):
    batch = make_batch()
    crossed_batch = replace_labels(batch, texts=[batch.labels.texts[0][::-1]])
    crossed_loss = compute_mean_losses(model, crossed_batch, weights)["ctc"]
    assert crossed_loss != pytest.approx(compute_mean_losses(model, batch, weights)["ctc"], rel=1e-5)


@pytest.mark.parametrize("permutation", list(permutations(range(3))))
def test_objective_applies_pit_to_a_blind_separator(plugin_terms, permutation):
    batch = make_batch(**THREE_TALKERS)
    model = build_separator_model(batch.labels.targets[:, permutation])
    assert compute_mean_losses(model, batch, {"signal": 1})["signal"] < -50
    assert compute_mean_losses(model, batch, {"l1": 1})["l1"] == 0


def test_objective_holds_a_steered_extractor_to_the_label_order():
    batch = make_batch()
    model = build_separator_model(batch.labels.targets.flip(1))
    model.extractors[0].is_steered = True
    assert compute_mean_losses(model, batch, {"signal": 1})["signal"] > 10


def test_objective_uses_text_pit_beside_a_plugin_term_that_reads_no_label(model, plugin_terms):
    batch = make_batch()
    expected = compute_mean_losses(model, batch, {"ctc": 1})["ctc"]
    for labels in (batch.labels, permute_labels(batch.labels, SWAP)):
        for _ in range(3):
            actual = compute_mean_losses(model, replace(batch, labels=labels), {"energy": 1, "ctc": 1})["ctc"]
            assert actual == pytest.approx(expected, rel=1e-6)


def test_objective_never_reads_labels_of_unweighted_terms(model):
    batch = make_batch()
    nan_batch = replace_labels(batch, azimuth=batch.labels.azimuth * math.nan, targets=batch.labels.targets * math.nan)
    expected = compute_mean_losses(model, batch, {"ctc": 1})
    assert compute_mean_losses(model, nan_batch, {"ctc": 1, "doa": 0, "signal": 0}) == expected


def test_objective_omits_terms_without_labels(model):
    text_only_batch = replace_labels(make_batch(), has_azimuth=FALSE, targets=None, has_targets=FALSE)
    assert compute_mean_losses(model, text_only_batch).keys() == {"activity", "ctc"}
    untranscribed_batch = replace_labels(make_batch(), texts=[None])
    assert compute_mean_losses(model, untranscribed_batch).keys() == {"doa", "activity", "mask", "signal"}


@pytest.mark.parametrize("weights", [ALL_TERMS, {"signal": 1, "ctc": 1}, {"ctc": 1}], ids=["doa", "signal", "text"])
def test_objective_is_invariant_to_padding(model, weights):
    short_batch = make_batch(positions=RING[:5])
    long_batch = make_batch(**THREE_TALKERS, seconds=2)
    waveform = torch.randn(2, 7, 32000)
    waveform[0, :5, :16000] = short_batch.waveform[0]
    waveform[1] = long_batch.waveform[0]
    targets = torch.zeros(2, 3, 32000)
    targets[0, :2, :16000] = short_batch.labels.targets[0]
    targets[1] = long_batch.labels.targets[0]
    azimuth = torch.tensor([[40.0, 200, 0], [40, 160, 280]]).deg2rad()
    has_labels = torch.tensor([True, True])
    texts = short_batch.labels.texts + long_batch.labels.texts
    labels = Labels(torch.tensor([2, 3]), azimuth, azimuth * 0, has_labels, targets, has_labels, texts)
    batch = Batch(["short", "long"], waveform, torch.tensor([16000, 32000]), build_array(RING[:5], RING), labels)
    terms = Objective(model, weights)(batch)
    for index, single_batch in enumerate([short_batch, long_batch]):
        actual = {name: (losses[index] / counts[index]).item() for name, (losses, counts) in terms.items()}
        assert actual == pytest.approx(compute_mean_losses(model, single_batch, weights), rel=1e-4, abs=1e-3)


@pytest.mark.parametrize(
    "names",
    [
        "doa activity mask signal spectrum snr emd uniform transducer",
        "mask signal transducer",
        "l1 transducer",
        "choice transducer",
    ],
    ids=["doa", "signal", "plugin", "text"],
)
def test_objective_reads_no_device_tensor_on_the_host(plugin_terms, names):
    """The meta device has no data, so any synchronization raises."""
    model = build_model({"name": "transducer", "width": 16}).to("meta")
    terms = Objective(model, dict.fromkeys(names.split(), 1))(make_batch().to(torch.device("meta")))
    assert terms.keys() == set(names.split())
    assert all(losses.is_meta for losses, _ in terms.values())


def test_region_training_reads_no_device_tensor_on_the_host():
    batch = convert_to_regions(make_batch().to(torch.device("meta")), Regions())
    losses, _ = Objective(build_separator_model(batch.labels.targets), {"snr": 1})(batch)["snr"]
    assert losses.is_meta


@pytest.mark.parametrize(
    ("text", "seconds", "cause"),
    [
        ("left right stop left", 0.1, "needs 21 frames and its audio gives 3"),
        ("?", 1, "no words"),
        ("zebra", 1, "vocabulary"),
    ],
)
def test_objective_excludes_counts_and_logs_unusable_text(model, caplog, text, seconds, cause):
    objective = Objective(model, ALL_TERMS)
    assert "ctc" not in objective(make_batch([40], [text], seconds=seconds))
    assert objective.excluded_text_count == 1
    assert "clip" in caplog.text
    assert cause in caplog.text


def test_objective_excludes_audio_beyond_the_heads_limit(model, caplog):
    model.recognizer.head("ctc").max_loss_frames = 10
    assert compute_mean_losses(model, make_batch()).keys() == ALL_TERMS.keys() - {"ctc"}
    assert "loss allows 10" in caplog.text


def test_objective_has_finite_gradients_for_a_silent_target_and_equal_doas(model):
    batch = make_batch((40, 40))
    terms = Objective(model, ALL_TERMS)(replace_labels(batch, targets=batch.labels.targets * torch.tensor([[1], [0]])))
    sum(losses.sum() for losses, _ in terms.values()).backward()
    assert terms["signal"][1].tolist() == [1]
    assert all(parameter.grad.isfinite().all() for parameter in model.parameters())


def test_recognition_loss_backpropagates_to_the_localizer(model):
    Objective(model, {"ctc": 1})(make_batch())["ctc"][0].sum().backward()
    assert model.localizer.network.encode.weight.grad.abs().sum() > 0


def compute_doa_divergence(estimate, reference_degrees, positions):
    azimuth = torch.tensor([[reference_degrees]]).deg2rad()
    labels = Labels(torch.tensor([1]), azimuth, 0 * azimuth, TRUE, None, FALSE, [None])
    mixture = Mixture(torch.zeros(1, len(positions), 9), build_array(positions))
    return DoaTargets(labels, mixture).compute_divergence(estimate)[0, 0, 0].item()


def test_doa_divergence_wraps_around_zero():
    expected = compute_doa_divergence(build_directions(99), 101.0, RING)
    assert compute_doa_divergence(build_directions(359), 1.0, RING) == pytest.approx(expected, rel=1e-3)


def test_doa_divergence_ignores_the_front_back_ambiguity_of_a_linear_array():
    estimate, _ = AnyArrayLocalizer()(Mixture(simulate_anechoic([60], LINE)[0][None], build_array(LINE)))
    expected = compute_doa_divergence(estimate, 60.0, LINE)
    assert compute_doa_divergence(estimate, -60.0, LINE) == pytest.approx(expected, rel=1e-4)
    assert compute_doa_divergence(estimate, 2.0, LINE) < 10


def test_choice_loss_weights_examples_by_per_token_likelihood():
    logits = torch.zeros(3, 1, 1, 72).index_fill(-1, torch.tensor([9]), 1.0).requires_grad_()
    estimate = Directions.from_logits(Grid.circle(72), logits, torch.ones(3, 1, 1), 0.1)
    mixture = Mixture(torch.zeros(3, 7, 9), build_array(RING, RING, RING))
    labels = Labels(torch.ones(3, dtype=torch.long), torch.zeros(3, 1), torch.zeros(3, 1), TRUE, None, TRUE, [None] * 3)
    output = Output(mixture, estimate, estimate, estimate, None, None)
    recognition_loss = torch.tensor([4.0, 6.0, 0.0]), torch.tensor([4, 2, 0])
    losses, counts = compute_choice_loss(Step(output, labels, None, recognition_loss))
    assert counts.tolist() == [1, 1, 0]
    assert (losses[0] / losses[1]).item() == pytest.approx(math.exp(3 - 1))
    assert torch.autograd.grad(losses.sum(), logits)[0].flatten(1).argmin(1).tolist()[:2] == [9, 9]
