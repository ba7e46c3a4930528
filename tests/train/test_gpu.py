"""Components, training and commands on a CUDA GPU, with the command's TF32 setting. No test needs the network.

With JOINTNET_TEST_DEVICE=cpu the same tests run on the CPU, which checks the tests themselves.
"""

import json
import math
import os
import warnings
from functools import cache

import pytest
import torch
from pytorch_lightning import Callback, Trainer
from torch.utils.data import DataLoader

from jointnet.data import Corpus, DataSettings
from jointnet.model import JointModel
from jointnet.recognize import Tokenizer
from jointnet.spatial.covariance import compute_scm
from jointnet.train import JointDataModule, JointModule
from jointnet.train.config import DEFAULT_WEIGHTS
from jointnet.train.config_loader import resolve_config
from jointnet.train.objective import Objective
from jointnet.train.optimizer import orthogonalize
from jointnet.utils.resources import list_shipped_configs
from tests.helpers import SPEECH_DIRECTORY, SQUARE, perturb_parameters, run_jointnet, simulate_anechoic, write_wav
from tests.model.test_contract import DESCRIPTIONS

DEVICE = os.environ.get("JOINTNET_TEST_DEVICE", "cuda")
ARRAY = "respeaker_usb_4_mic_array"
TABLE = str(SPEECH_DIRECTORY / "valid.csv")
BOTH_HEADS = {"model.recognizer.heads": [{"name": "transducer", "width": 16}, "ctc"]}

pytestmark = [pytest.mark.gpu] if DEVICE == "cuda" else []


@pytest.fixture(autouse=True)
def _enable_tf32():
    torch.backends.cuda.matmul.allow_tf32 = True
    yield
    torch.backends.cuda.matmul.allow_tf32 = False


@cache
def load_batch(talker_count=2):
    settings = {"array": ARRAY, "talkers": talker_count, "min_turn": 1.5}
    scenes = Corpus(DataSettings(train=TABLE, valid=TABLE, scenes=settings)).make_scenes("train", 0)
    return scenes.load([scenes.sample_scene(index) for index in range(2)])


@pytest.fixture(scope="module")
def tokenizer():
    return Tokenizer.train(clip.talkers[0].text for clip in Corpus(DataSettings(train=TABLE)).get_clips("train"))


def create_trainer(step_count, **options):
    return Trainer(
        accelerator=DEVICE,
        devices=1,
        max_steps=step_count,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        num_sanity_val_steps=0,
        **{"limit_val_batches": 0, "log_every_n_steps": 1} | options,
    )


def fit_module(config, overrides, step_count, loader=None, **options):
    """Train, assert that the losses are finite and that the weights have changed, and return the module."""
    module = JointModule(config, overrides)
    initial_weights = torch.nn.utils.parameters_to_vector(module.parameters()).detach()
    create_trainer(step_count, **options).fit(
        module, loader or JointDataModule(config, overrides, batches_per_epoch=-1)
    )
    weights = torch.nn.utils.parameters_to_vector(module.parameters()).cpu()
    assert math.isfinite(module.mean_losses["total"])
    assert weights.isfinite().all()
    assert not torch.equal(weights, initial_weights)
    return module


def test_simulation_matches_cpu():
    expected = load_batch().to(torch.device("cpu")).labels.targets
    actual = load_batch().to(torch.device(DEVICE)).labels.targets.cpu()
    assert (actual - expected).norm() < 1e-3 * expected.norm()


def test_scm_and_its_gradient_ignore_tf32():
    spectrum = torch.randn(2, 8, 16, 256, dtype=torch.complex128)
    weights = torch.rand(2, 2, 16, 256, dtype=torch.float64)
    results = []
    for inputs in ((spectrum, weights), (spectrum.to(DEVICE, torch.complex64), weights.to(DEVICE, torch.float32))):
        scm = compute_scm(inputs[0], inputs[1].requires_grad_())
        results.append((scm, *torch.autograd.grad(scm.abs().sum(), inputs[1])))
    for expected, actual in zip(*results, strict=True):
        assert (actual.cpu() - expected).norm() < 1e-5 * expected.norm()


def test_orthogonalize_bounds_low_rank_matrices_under_tf32():
    matrices = (torch.randn(4, 288, 2) @ torch.randn(4, 2, 1152)).to(DEVICE)
    assert torch.linalg.matrix_norm(orthogonalize([matrices])[0].cpu(), 2).max() < 1.3


@pytest.mark.parametrize("name", DESCRIPTIONS)
def test_component_losses_match_cpu(name, tokenizer):
    description = DESCRIPTIONS[name]
    if not description.extractors and not description.localizer:
        description = description.model_copy(update={"extractors": ["delay_and_sum"]})
    model = perturb_parameters(JointModel(description, tokenizer))
    batch = load_batch(1 if name == "near_field" else 2).to(torch.device("cpu"))
    results = []
    for device in ("cpu", DEVICE):
        with torch.no_grad():
            terms = Objective(model.to(device), DEFAULT_WEIGHTS)(batch.to(torch.device(device)))
        results.append({term: float(losses.sum()) / float(counts.sum()) for term, (losses, counts) in terms.items()})
    expected, actual = results
    assert expected
    assert actual == pytest.approx(expected, rel=0.02, abs=0.02)


class SynchronizationDetector(Callback):
    """Makes CUDA warn of every host synchronization in the third and fourth step."""

    def on_train_batch_end(self, trainer, *_):
        if DEVICE == "cuda":
            torch.cuda.set_sync_debug_mode("warn" if 2 <= trainer.global_step < 4 else "default")


def test_steady_step_does_not_synchronize(tiny_config):
    overrides = BOTH_HEADS | {"loss.ctc": 0}  # Torch's CTC loss copies the lengths synchronously.
    with warnings.catch_warnings(record=True) as records:
        warnings.simplefilter("always")
        fit_module(tiny_config, overrides, 5, callbacks=[SynchronizationDetector()], log_every_n_steps=5)
    synchronizations = [record for record in records if "called a synchronizing" in str(record.message)]
    assert {f"{record.filename}:{record.lineno}" for record in synchronizations} == set()


@pytest.mark.parametrize("precision", ["bf16-mixed", "16-mixed"])
def test_mixed_precision_trains_with_accumulation(tiny_config, precision):
    # A gradient scaler halves its scale from 2¹⁶ at every skipped step.
    fit_module(tiny_config, BOTH_HEADS, 16, precision=precision, accumulate_grad_batches=2)


def test_workers_load_the_same_batches_as_the_main_process(tiny_config):
    expected, actual = (fit_module(tiny_config, {"data.workers": count}, 3).mean_losses for count in (0, 2))
    assert actual == pytest.approx(expected, rel=0.02, abs=0.02)


@pytest.mark.slow
@pytest.mark.parametrize("batches_per_step", [1, 2], ids=["cuda_graphs", "accumulation"])
def test_compiled_training_matches_eager(tiny_config, batches_per_step):
    overrides = {"model.recognizer.dropout": 0, "model.recognizer.layers": 2, "model.passes": 2, "gradients": 4}
    loader = DataLoader([load_batch().to(torch.device("cpu"))] * 14, batch_size=None)  # One shape, so graphs replay.
    options = {"accumulate_grad_batches": batches_per_step, "loader": loader}
    expected, actual = (
        fit_module(tiny_config, overrides | {"compile": is_compiled}, 7, **options).mean_losses
        for is_compiled in (False, True)
    )
    assert actual == pytest.approx(expected, rel=0.05, abs=0.05)


@pytest.mark.parametrize("name", list_shipped_configs())
def test_shipped_config_trains_and_validates(name):
    """Pretrained recognizers, which would be downloaded, are replaced or removed."""
    overrides = {"data": {"train": TABLE, "valid": TABLE, "test": None, "batch_seconds": 2, "valid_count": 1}}
    overrides["data"]["workers"] = 0
    if name == "finetune":
        overrides |= {"init": "an4", "model.recognizer": {"name": "conformer"}, "tokens.kind": "char"}
    elif "recognizer: pretrained" in list_shipped_configs()[name].read_text():
        overrides["model.recognizer"] = None
    config = resolve_config(["quickstart", name], overrides)
    module = JointModule(config)
    data_module = JointDataModule(config, batches_per_epoch=-1)
    trainer = create_trainer(2, limit_val_batches=1, precision="bf16-mixed" if DEVICE == "cuda" else "32-true")
    if module.get_trainable_parameters():
        trainer.fit(module, data_module)
        assert math.isfinite(module.mean_losses["total"])
        assert all(parameter.isfinite().all() for parameter in module.parameters())
    trainer.validate(module, data_module, verbose=False)
    assert module.metrics


def test_train_resumes_and_its_run_evaluates_and_exports(tiny_config, tmp_path):
    run_directory = tmp_path / "run"
    for step_count in (2, 4):
        options = [f"--trainer.accelerator={DEVICE}", f"--trainer.max_steps={step_count}"]
        assert run_jointnet("train", tiny_config, *options, "--out", run_directory) == 0
    assert run_jointnet("simulate", tiny_config, "--out", tmp_path / "scenes") == 0
    assert run_jointnet("evaluate", run_directory, tmp_path / "scenes", "--out", tmp_path / "scores") == 0
    assert json.loads((tmp_path / "scores" / "results.json").read_text())["examples"] == 3
    assert run_jointnet("export", run_directory, "--out", tmp_path / "bundle") == 0


@pytest.mark.parametrize("seconds", [3, 25], ids=["whole", "chunked"])
@pytest.mark.parametrize("model", [["an4"], ["any_array", "--recognizer=none"]], ids=["an4", "any_array"])
def test_transcribe_finds_both_talkers(model, seconds, tmp_path):
    audio_path = write_wav(tmp_path / "a.wav", simulate_anechoic([40, 200], SQUARE, seconds)[0])
    assert run_jointnet("transcribe", audio_path, "--array", ARRAY, "--model", *model, "--out", tmp_path / "o") == 0
    azimuths = {segment["speaker"]: segment["azimuth"] for segment in json.loads((tmp_path / "o/a.json").read_text())}
    assert sorted(azimuths.values()) == pytest.approx([40, 200], abs=10)


def test_remaining_commands_succeed(tmp_path):
    audio_path = write_wav(tmp_path / "a.wav", simulate_anechoic([40, 200], SQUARE, 3)[0])
    thread_count = torch.get_num_threads()
    assert run_jointnet("stream", audio_path, "--array", ARRAY) == 0
    torch.set_num_threads(thread_count)
    assert run_jointnet("check", audio_path, "--array", ARRAY) == 0
    assert run_jointnet("prepare", "table", TABLE, "--out", tmp_path / "prepared") == 0
    assert run_jointnet("list") == 0


@pytest.mark.slow
def test_sweep_runs_two_jobs_on_one_device(tiny_config, tmp_path):
    options = [f"--trainer.accelerator={DEVICE}", "--grid", "loss.doa=1,0.5", "--jobs=2"]
    assert run_jointnet("sweep", tiny_config, *options, "--out", tmp_path / "sweep") == 0
