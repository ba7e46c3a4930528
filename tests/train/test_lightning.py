"""JointModule and JointDataModule under a user's own Trainer."""

import csv
import re
import subprocess
import sys
from contextlib import nullcontext
from pathlib import Path

import pytest
import torch
from pytorch_lightning import Callback, Trainer
from pytorch_lightning.callbacks import EarlyStopping, ModelCheckpoint
from pytorch_lightning.cli import LightningCLI
from pytorch_lightning.loggers import CSVLogger
from pytorch_lightning.plugins import MixedPrecision
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.data import DataLoader

import jointnet
from jointnet.train import JointDataModule, JointModule
from jointnet.train.schedule import TrapezoidLR
from tests.helpers import ROOT
from tests.release.stored_project import extract_project
from tests.train.runs import has_equal_weights, load_weights, read_results, write_speech_table

pytestmark = pytest.mark.filterwarnings("ignore:The '.*' does not have many workers")


@pytest.fixture
def module(tiny_config):
    return JointModule(tiny_config)


@pytest.fixture
def data_module(tiny_config):
    return JointDataModule(tiny_config, batches_per_epoch=2)


@pytest.fixture
def create_trainer(tmp_path):
    def create(**options):
        defaults = dict.fromkeys(
            ["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False
        )
        return Trainer(accelerator="cpu", default_root_dir=tmp_path, **defaults | {"num_sanity_val_steps": 0} | options)

    return create


def copy_weights(module):
    return {name: weight.clone() for name, weight in module.state_dict().items()}


class StepRecorder(Callback):
    def __init__(self):
        self.names = []
        self.learning_rates = []
        self.gradients = []

    def on_train_batch_start(self, trainer, module, batch, batch_index):
        self.names += batch.names
        self.learning_rates.append(trainer.optimizers[0].param_groups[0]["lr"])

    def on_train_batch_end(self, trainer, module, *args):
        self.gradients = [parameter.grad.flatten() for parameter in module.parameters() if parameter.grad is not None]


def test_fit_with_max_epochs_follows_the_schedule_and_logs(module, data_module, create_trainer, tmp_path):
    recorder = StepRecorder()
    initial = copy_weights(module)
    checkpoint = ModelCheckpoint(monitor="valid/loss")
    callbacks = [recorder, checkpoint, EarlyStopping("valid/cpwer")]
    options = {"logger": CSVLogger(tmp_path), "log_every_n_steps": 2, "enable_checkpointing": True}
    trainer = create_trainer(max_epochs=2, callbacks=callbacks, num_sanity_val_steps=1, **options)
    trainer.fit(module, data_module)
    assert recorder.learning_rates == pytest.approx([0.002, 0.002, 0.002 * 2 / 2.4, 0.002 / 2.4])
    assert len(set(recorder.names)) == len(recorder.names)
    assert not has_equal_weights(module.state_dict(), initial)
    assert {"loss/total", "loss/ctc", "valid/cpwer", "valid/loss"} <= trainer.callback_metrics.keys()
    assert Path(checkpoint.best_model_path).is_file()
    with Path(trainer.logger.log_dir, "metrics.csv").open() as file:
        rows = list(csv.DictReader(file))
    for column in ("loss/total", "valid/cpwer"):
        assert [row["step"] for row in rows if row[column]] == ["2", "4"]


@pytest.mark.parametrize("step", [2, 3])
def test_fit_resumes_exactly_from_a_stock_checkpoint(tiny_config, create_trainer, tmp_path, step):
    def fit(callbacks=(), checkpoint_path=None):
        module = JointModule(tiny_config)
        trainer = create_trainer(
            max_epochs=3, limit_val_batches=0, enable_checkpointing=True, callbacks=list(callbacks)
        )
        trainer.fit(module, JointDataModule(tiny_config, batches_per_epoch=2), ckpt_path=checkpoint_path)
        return module.state_dict()

    expected = fit([ModelCheckpoint(tmp_path, "{step}", every_n_train_steps=1, save_top_k=-1)])
    assert has_equal_weights(fit(checkpoint_path=tmp_path / f"step={step}.ckpt"), expected)


def test_unbounded_fit_keeps_the_peak_learning_rate(module, data_module, create_trainer):
    recorder = StepRecorder()
    stopping = EarlyStopping("loss/total", patience=2, min_delta=1e6, check_on_train_epoch_end=True)
    create_trainer(max_epochs=-1, limit_val_batches=0, callbacks=[recorder, stopping]).fit(module, data_module)
    assert recorder.learning_rates == [0.002] * 6


def test_trapezoid_schedule_matches_closed_form():
    optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)], lr=1)
    scheduler = TrapezoidLR(optimizer, 10, warmup=0.2, cooldown=0.4)
    rates = []
    for _ in range(11):
        rates += scheduler.get_last_lr()
        optimizer.step()
        scheduler.step()
    assert rates == [0.5, 1, 1, 1, 1, 1, 1, 0.75, 0.5, 0.25, 0]


def test_validate_test_and_predict_return_results(tiny_run, data_module, create_trainer):
    module = JointModule.load_from_checkpoint(tiny_run / "last.ckpt")
    trainer = create_trainer(max_steps=1)
    assert {"valid/cpwer", "valid/loss"} <= trainer.validate(module, data_module, verbose=False)[0].keys()
    (metrics,) = trainer.test(module, data_module, verbose=False)
    for name in ("cpwer", "mixture_si_sdr"):
        assert metrics[f"test/{name}"] == pytest.approx(read_results(tiny_run)[name], abs=0.011)
    module.model.localizer = None
    predictions = [example for batch in trainer.predict(module, data_module) for example in batch]
    assert sorted(example["name"] for example in predictions) == ["test000000", "test000001", "test000002"]
    talker = predictions[0]["talkers"][0]
    assert 0 <= talker["azimuth"] < 360
    assert isinstance(talker["words"], str)
    assert talker["waveform"].ndim == 1


def test_fit_works_after_validate(module, data_module, create_trainer):
    trainer = create_trainer(max_steps=1)
    trainer.validate(module, data_module, verbose=False)
    trainer.fit(module, data_module)
    assert trainer.global_step == 1


def test_fit_accepts_a_plain_loader_of_batches(module, data_module, create_trainer):
    loader = DataLoader([data_module.training_batches[0].to(torch.device("cpu"))], batch_size=None)
    trainer = create_trainer(max_epochs=6, limit_val_batches=0)
    (before,) = create_trainer().validate(module, loader, verbose=False)
    trainer.fit(module, loader)
    (after,) = create_trainer().validate(module, loader, verbose=False)
    assert after["valid/loss"] < before["valid/loss"]


@pytest.mark.parametrize(("algorithm", "order"), [("norm", 2), ("value", float("inf"))])
def test_fit_applies_gradient_clip_val(module, data_module, create_trainer, algorithm, order):
    recorder = StepRecorder()
    options = {"gradient_clip_val": 1e-3, "gradient_clip_algorithm": algorithm}
    create_trainer(max_steps=1, limit_val_batches=0, callbacks=[recorder], **options).fit(module, data_module)
    assert float(torch.cat(recorder.gradients).norm(order)) == pytest.approx(1e-3, rel=1e-3)


def test_gradient_scaler_skips_overflows_and_clips_unscaled_gradients(tiny_config, data_module, create_trainer, caplog):
    def fit(scale):
        module = JointModule(tiny_config, {"optimizer.clip": 1e-3})
        scaler = torch.amp.GradScaler("cpu", init_scale=scale)
        options = {"plugins": [MixedPrecision("16-mixed", "cpu", scaler)], "accumulate_grad_batches": 2}
        create_trainer(max_steps=1, limit_val_batches=0, **options).fit(module, data_module)
        return module, scaler.get_scale()

    initial = JointModule(tiny_config).state_dict()
    module, scale = fit(2.0**60)
    assert scale == 2.0**59
    assert has_equal_weights(module.state_dict(), initial)
    assert "Skipping" not in caplog.text
    module, scale = fit(4.0)
    assert scale == 4
    assert not has_equal_weights(module.state_dict(), initial)
    momenta = [state["mean"].flatten() for state in module.trainer.optimizers[0].state.values()]
    assert float(torch.cat(momenta).norm()) == pytest.approx(0.1 * 1e-3 * 3**0.5, rel=0.01)  # Three clipped stages.


class ScalarReadCounter(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.count += function is torch.ops.aten._local_scalar_dense.default
        return function(*args, **kwargs or {})


def test_optimizer_hooks_read_no_scalar_between_logging_intervals(module, data_module, create_trainer, monkeypatch):
    counter = ScalarReadCounter()

    def count_reads(hook):
        def run_hook(self, *args, **kwargs):
            with counter if self.global_step == 1 else nullcontext():
                return hook(self, *args, **kwargs)

        return run_hook

    for name in ("on_before_optimizer_step", "configure_gradient_clipping", "_weight_terms", "log_dict"):
        monkeypatch.setattr(JointModule, name, count_reads(getattr(JointModule, name)))
    create_trainer(max_steps=3, limit_val_batches=0).fit(module, data_module)
    assert counter.count == 0


def test_load_from_checkpoint_needs_neither_data_nor_plugins(tiny_config, create_trainer, tmp_path):
    table = write_speech_table(tmp_path / "train.csv")
    plugin = tmp_path / "plugin.py"
    plugin.touch()
    overrides = {"data.train": table, "plugins": [plugin], "optimizer.lr": 0.01}
    module = JointModule(tiny_config, overrides)
    trainer = create_trainer(max_steps=1, limit_val_batches=0)
    trainer.fit(module, JointDataModule(tiny_config, overrides))
    trainer.save_checkpoint(tmp_path / "saved.ckpt", weights_only=False)
    table.unlink()
    plugin.unlink()
    loaded = JointModule.load_from_checkpoint(tmp_path / "saved.ckpt")
    assert has_equal_weights(loaded.state_dict(), module.state_dict())
    assert loaded.config.optimizer.lr == 0.01


def test_load_from_checkpoint_reads_a_release_checkpoint(tmp_path):
    extract_project(tmp_path)
    module = JointModule.load_from_checkpoint(tmp_path / "run/last.ckpt")
    assert has_equal_weights(module.model.state_dict(), load_weights(tmp_path / "bundle"))


def test_lightning_cli_fits_and_tests(tiny_config, tmp_path, monkeypatch):
    monkeypatch.setattr("sys.argv", ["train.py"])
    configs = [f"--model.config={tiny_config}", f"--data.config={tiny_config}"]
    common = [*configs, f"--trainer.default_root_dir={tmp_path}", "--trainer.accelerator=cpu"]
    options = ["--trainer.max_epochs=1", "--data.batches_per_epoch=1", '--model.overrides={"optimizer.lr": 0.01}']
    cli = LightningCLI(JointModule, JointDataModule, args=["fit", *common, *options])
    checkpoint_path = cli.trainer.checkpoint_callback.best_model_path
    assert JointModule.load_from_checkpoint(checkpoint_path).config.optimizer.lr == 0.01
    cli = LightningCLI(JointModule, JointDataModule, args=["test", *common, f"--ckpt_path={checkpoint_path}"])
    assert "test/cpwer" in cli.trainer.callback_metrics


def test_documented_script_trains_with_its_own_trainer(tmp_path, monkeypatch):
    script = re.findall(r"```python\n(.*?)```", (ROOT / "docs/lightning.md").read_text("utf-8"), re.S)[0]
    assert len(script.splitlines()) <= 20
    monkeypatch.chdir(tmp_path)
    variables = {"__name__": "example"}
    exec(script, variables)
    assert variables["trainer"].global_step > 0
    assert has_equal_weights(jointnet.load("runs/own/model").state_dict(), variables["best"].model.state_dict())


@pytest.mark.skipif(sys.platform != "linux", reason="needs sigwaitinfo")
def test_loader_workers_obey_sigterm_only_from_the_main_process(tiny_config):
    iterator = iter(JointDataModule(tiny_config, {"data.workers": 1}, batches_per_epoch=-1).train_dataloader())
    next(iterator)
    (worker,) = iterator._workers
    subprocess.run(f"kill -TERM {worker.pid}; kill -INT {worker.pid}", shell=True, check=True)
    for _ in range(4):
        next(iterator)
    assert worker.is_alive()
    worker.terminate()
    worker.join(30)
    assert worker.exitcode == 0
