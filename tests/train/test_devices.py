"""The training step on the meta device, where any read on the host fails, and in half precision on the CPU."""

import copy
from contextlib import nullcontext

import pytest
import torch

from jointnet.data import Corpus, DataSettings
from jointnet.model import Description, JointModel
from jointnet.recognize import Tokenizer
from jointnet.recognize.conformer import Conformer
from jointnet.train.config import DEFAULT_WEIGHTS
from jointnet.train.config_loader import load_config
from jointnet.train.model_init import build_model
from jointnet.train.objective import Objective
from tests.helpers import SPEECH_DIRECTORY

WEIGHTS_WITHOUT_CTC = DEFAULT_WEIGHTS | {"ctc": 0}  # Torch's CTC loss copies the lengths synchronously.


@pytest.fixture(scope="module")
def corpus():
    return Corpus(DataSettings(train=str(SPEECH_DIRECTORY / "valid.csv"), valid=str(SPEECH_DIRECTORY / "valid.csv")))


@pytest.fixture(scope="module")
def deferred_batch(corpus):
    scenes = corpus.make_scenes("train", 0)
    return scenes.load([scenes.sample_scene(index) for index in range(4)])


@pytest.fixture(params=[None, 3], ids=["exact", "pruned"])
def model(corpus, request):
    heads = [{"name": "transducer", "width": 16, "prune": request.param}, "ctc"]
    description = Description(
        localizer="any_array",
        extractors=["mask_network", "souden_mvdr", "post_filter"],
        recognizer={"name": "conformer", "width": 32, "layers": 2, "heads": heads},
    )
    return JointModel(description, Tokenizer.train((clip.talkers[0].text for clip in corpus.get_clips("train")), "bpe"))


def run_step(model, batch, weights=DEFAULT_WEIGHTS, precision=None):
    """As in Lightning, autocast covers the forward pass alone."""
    with torch.autocast(model.device.type, precision) if precision else nullcontext():
        terms = Objective(model, weights)(batch)
    means = {name: losses.sum() / counts.sum() for name, (losses, counts) in terms.items()}
    sum(means.values()).backward()
    return means


def test_simulation_and_step_read_nothing_from_the_device(model, deferred_batch):
    losses = run_step(model.to("meta"), deferred_batch.to(torch.device("meta")), WEIGHTS_WITHOUT_CTC)
    assert losses.keys() == WEIGHTS_WITHOUT_CTC.keys() - {"ctc", "attention"}
    assert model.localizer.network.encode.weight.grad.is_meta


def test_gradient_checkpointing_changes_no_gradient():
    initial_encoder = Conformer(16, 2, 2, 5)
    features = torch.randn(2, 20, 16)
    gradients = []
    for checkpointing in (False, True):
        encoder = copy.deepcopy(initial_encoder)
        encoder.checkpointing = checkpointing
        torch.manual_seed(1)
        (encoder(features, torch.tensor([20, 9]))[0] * features).sum().backward()
        gradients.append([parameter.grad for parameter in encoder.parameters()])
    torch.testing.assert_close(*gradients)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_steps_stay_finite_at_extreme_gains(tiny_config, dtype):
    config = load_config([str(tiny_config)], [("data.batch_seconds", "1")]).resolved()
    corpus = Corpus(config.data)
    model = build_model(config, corpus.get_clips("train"))
    batches = corpus.make_training_batches(0)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-3)
    for index in range(200):
        batch = batches[index].to(model.device)
        batch.waveform.mul_([1e-4, 32768][index % 2])
        optimizer.zero_grad()
        losses = run_step(model, batch, precision=dtype)
        assert all(loss.isfinite() for loss in losses.values())
        assert all(weight.grad.isfinite().all() for weight in model.parameters() if weight.grad is not None)
        optimizer.step()


@pytest.mark.slow
def test_traced_objective_matches_eager(model, deferred_batch):
    objective = Objective(model.eval(), DEFAULT_WEIGHTS)
    batch = deferred_batch.to(model.device)
    actual = torch.compile(lambda: objective(batch), backend="eager")()
    torch.testing.assert_close(actual, objective(batch), rtol=1e-3, atol=1e-3)
