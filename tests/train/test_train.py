import re
import shutil

import pytest
import torch

import jointnet
from jointnet.layers.registry import COMPONENTS
from jointnet.train.config_loader import load_config
from jointnet.train.model_init import check_model_overrides, resolve_model_description
from jointnet.train.run_directory import is_finished
from jointnet.utils.errors import UserError
from tests.helpers import SPEECH_DIRECTORY, run_jointnet
from tests.train.runs import (
    has_equal_weights,
    load_weights,
    read_checkpoint_step,
    read_column,
    read_metrics,
    read_results,
    read_stored_config,
    train_run,
    write_speech_table,
)

TERMS = ["doa", "activity", "mask", "signal", "ctc"]
NAN_LOSS_PLUGIN = """
import torch
from jointnet.layers import register

@register("loss", "broken")
def compute_nan_loss(step):
    level = step.output.streams.signal.waveform.sum((1, 2, 3))
    return level * float("nan"), torch.ones_like(level)
"""


@pytest.fixture
def train(tiny_config, tmp_path):
    return lambda *options, name="run": train_run(tiny_config, tmp_path / name, *options)


def test_train_writes_all_outputs(tiny_run):
    expected = {"config.yaml", "metrics.csv", "last.ckpt", "model", "results.json", "scores.csv", "report.html"}
    assert {path.name for path in tiny_run.glob("[!.]*")} == expected
    results = read_results(tiny_run)
    assert all(isinstance(results[key], float) for key in ("cpwer", "mixture_si_sdr"))
    assert {"angle_error", "si_sdr"} <= results.keys()
    assert all(float(read_metrics(tiny_run)[0][f"loss/{name}"]) for name in TERMS)
    assert [row["step"] for row in read_metrics(tiny_run)] == ["1", "2", "2", "3"]
    page = (tiny_run / "report.html").read_text()
    assert all(source.startswith("data:") for source in re.findall(r'(?:src|href)="([^"]*)"', page))
    assert all(part in page for part in ("<audio", "<del>", "Direction posteriors", "Spectrograms", "Training"))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--loss.dao=1"], "loss.dao"),
        (["--loss.transducer=2"], "no transducer head"),
        (["--stages.filters.lr=0.1"], "has no filters"),
        (["--data.train=nowhere.csv"], "nowhere.csv"),
        (["--data.test=nowhere.csv"], "nowhere.csv"),
        (["--data.scenes.talkers=4"], "model.localizer.talkers"),
        (["--data.scenes.distance=30"], "do not fit"),
        (["--data.scenes.array=libriccs"], "libricss"),
        (["--trainer.precision=12"], "trainer"),
        (["--trainer.devices=many"], "trainer"),
        (["--trainer.num_nodes=2"], "srun or torchrun"),
        (["--trainer.callbacks=[EarlyStoping]"], "Did you mean 'EarlyStopping'"),
        (["--trainer.callbacks=[EarlyStopping]"], "monitor"),
        (["--trainer.callbacks=[pathlib.Path]"], "not a subclass"),
        (["--model.recognizer=null", "--early_stopping.metric=cpwer"], "needs a model with a recognizer"),
        (["--model.recognizer.width=18"], "even multiple"),
        (["--init=nowhere"], "not a model"),
        ([f"--loss.{name}=0" for name in TERMS], "all are 0"),
        (["--loss.ctc=0", "--stages.localizer.frozen=true", "--stages.extractors.frozen=true"], "reaches a stage"),
    ],
)
def test_train_rejects_invalid_options_before_writing(tiny_config, tmp_path, refused, monkeypatch, options, message):
    monkeypatch.delenv("MASTER_ADDR", raising=False)
    assert message in refused("train", tiny_config, *options, "--out", tmp_path / "run")
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("name", TERMS)
def test_train_omits_terms_with_zero_weight(train, name):
    row = read_metrics(train(f"--loss.{name}=0", "--trainer.max_steps=1"))[0]
    expected = {f"loss/{term}" for term in ("total", *TERMS) if term != name}
    assert {key for key in row if key.startswith("loss/")} == expected


def test_train_applies_stage_freezing_and_learning_rates(train, tiny_run):
    options = ["--stages.localizer.frozen=true", "--stages.extractors.lr=1e-7", "--trainer.max_steps=1"]
    run = train(f"--init={tiny_run}", *options)
    initial = load_weights(tiny_run)
    change = {
        stage: max((weight - initial[name]).abs().max() for name, weight in load_weights(run, stage).items())
        for stage in ("localizer", "extractors", "recognizer")
    }
    assert change["localizer"] == 0 < change["extractors"] < 1e-6 < 1e-3 < change["recognizer"]


def test_init_overrides_config_files_and_config_yaml_states_it(tiny_config, tiny_run, tmp_path, caplog):
    (tmp_path / "other.yaml").write_text("model: {recognizer: {attention_heads: 2}, stft: {hop: 128}}")
    options = [tmp_path / "other.yaml", f"--init={tiny_run}", "--model.recognizer.dropout=0.3", "--trainer.max_steps=0"]
    run = train_run(tiny_config, tmp_path / "run", *options)
    description = jointnet.load(run).description
    assert (description.recognizer["attention_heads"], description.recognizer["dropout"]) == (4, 0.3)
    assert description.stft.hop == 256
    assert has_equal_weights(load_weights(run), load_weights(tiny_run))
    assert "model.recognizer differs" in caplog.text
    assert "model.stft differs" in caplog.text
    stored = read_stored_config(run)
    assert stored["model"] == description.model_dump(mode="json")
    assert (stored["trainer"]["precision"], stored["trainer"]["devices"]) == ("32-true", 1)
    assert (stored["loss"]["ctc"], stored["loss"]["transducer"]) == (1, 0)
    train_run(tiny_config, run, *options)
    train_run(run / "config.yaml", run)


@pytest.mark.parametrize(
    ("key", "value", "conflict"),
    [
        ("model.extractors", "[mpdr]", r"model.extractors=\['mask_network'"),
        ("model.extractors", "[mask_network, mpdr, post_filter]", "model.extractors.1=souden_mvdr"),
        ("model.extractors.1.loading", "0.5", "model.extractors.1.loading="),
        ("model.localizer", "music", "model.localizer=any_array"),
        ("model.recognizer", "null", "model.recognizer=conformer"),
        ("model", "{recognizer: {layers: 7}}", "model.recognizer.layers=4"),
        ("model.stft.hop", "128", "model.stft.hop=256"),
    ],
)
def test_check_model_overrides_rejects_options_that_init_discards(key, value, conflict):
    overrides = [("init", "an4"), (key, value)]
    with pytest.raises(UserError, match=conflict):
        check_model_overrides(load_config(["quickstart"], overrides).resolved(), overrides)


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("model.extractors", "[mask_network, souden_mvdr, post_filter]"),
        ("model.recognizer", "conformer"),
        ("model.recognizer.dropout", "2e-1"),
        ("model.filters", "[wpe]"),
        ("model.passes", "2"),
    ],
)
def test_check_model_overrides_accepts_options_that_take_effect(key, value):
    overrides = [("init", "an4"), (key, value)]
    config = load_config(["quickstart"], overrides).resolved()
    check_model_overrides(config, overrides)
    assert resolve_model_description(config).recognizer["layers"] == 4


def test_train_rejects_model_option_that_init_discards(tiny_config, tmp_path, refused):
    assert "cannot take effect" in refused(
        "train", tiny_config, "--init=an4", "--model.localizer=music", "--out", tmp_path
    )


def test_init_resets_heads_for_new_vocabulary_of_equal_size(train, tiny_config, tiny_run, tmp_path, caplog, refused):
    table = write_speech_table(tmp_path / "other.csv", lambda text: text.replace("z", "q"))
    options = [f"--init={tiny_run}", f"--data.train={table}", "--trainer.max_steps=0"]
    run = train(*options, "--seed=1")
    assert len(jointnet.load(run).recognizer.tokenizer) == len(jointnet.load(tiny_run).recognizer.tokenizer)
    assert has_equal_weights(load_weights(run, "recognizer.encoder"), load_weights(tiny_run))
    key = "recognizer.heads.ctc.output.weight"
    assert (load_weights(run)[key] != load_weights(tiny_run)[key]).all()
    assert "resetting its heads" in caplog.text
    assert "'q'" in refused("train", tiny_config, *options, "--tokens=null", "--out", tmp_path / "kept")


STAGE_COMBINATIONS = {
    "oracle_directions": ["--model.localizer=null"],
    "classical": ["--model.localizer=music", "--model.filters=[wpe]", "--model.extractors=[lcmp]"],
    "localizer_only": ["--model.extractors=[]", "--model.recognizer=null"],
    "causal_recognizer_only": [
        "--model.localizer=null",
        "--model.extractors=[]",
        "--model.recognizer.chunk=2",
        "--tokens.kind=char",
    ],
    "noise_and_bf16": ["--data.scenes.talkers=[0, 0, 3]", "--optimizer.name=adamw", "--trainer.precision=bf16-mixed"],
    "transducer": [
        "--model.recognizer.heads=[{name: transducer, width: 16, prune: 3}, ctc]",
        *(f"--loss.{name}=0" for name in ("doa", "signal", "mask")),
    ],
}


@pytest.mark.parametrize("name", STAGE_COMBINATIONS)
def test_train_supports_absent_and_replaced_stages(train, name):
    assert all(weight.isfinite().all() for weight in load_weights(train(*STAGE_COMBINATIONS[name])).values())


def test_train_mixes_text_only_recordings_with_simulated_scenes(train, tiny_config, tmp_path):
    assert run_jointnet("simulate", tiny_config, "--count", 3, "--out", tmp_path / "scenes") == 0
    rows = [f"scenes/test00000{index}.wav,{speaker},left" for index in range(3) for speaker in "ab"]
    table = tmp_path / "real.csv"
    table.write_text("\n".join(["audio,speaker,text", *rows]))
    run = train(
        f"--data.train=[{SPEECH_DIRECTORY / 'valid.csv'}, {table}]", f"--data.test={table}", "--trainer.max_steps=2"
    )
    simulated, recorded = read_metrics(run)[:2]
    assert (bool(simulated["loss/doa"]), bool(recorded["loss/doa"]), bool(recorded["loss/ctc"])) == (True, False, True)
    results = read_results(run)
    assert (results["angle_error"], results["si_sdr"], results["words"]) == (None, None, 6)


def test_train_skips_non_finite_steps_up_to_a_limit(train, tiny_config, tmp_path, caplog, refused, monkeypatch):
    monkeypatch.setitem(COMPONENTS, "loss", dict(COMPONENTS["loss"]))
    monkeypatch.setattr("jointnet.train.step_log.MAX_CONSECUTIVE_SKIPS", 3)
    (tmp_path / "broken_loss.py").write_text(NAN_LOSS_PLUGIN)
    options = [f"--plugins=[{tmp_path / 'broken_loss.py'}]", "--loss.broken=1"]
    skipped_run = train(*options, "--trainer.max_steps=2")
    assert has_equal_weights(load_weights(skipped_run), load_weights(train("--trainer.max_steps=0", name="initial")))
    assert re.search(r"loss broken of train\d+", caplog.text)
    assert "3 steps in a row" in refused("train", tiny_config, *options, "--out", tmp_path / "longer")


def test_early_stopping_finishes_the_run(train, tiny_config):
    options = ["--trainer.max_steps=50", "--early_stopping={metric: loss, patience: 1, min_delta: 1000}"]
    run = train(*options)
    assert read_checkpoint_step(run) == 4
    assert [step for step, _ in read_column(run, "valid/loss")] == [2, 4]
    overrides = [tuple(option[2:].split("=")) for option in options]
    assert is_finished(run, load_config([str(tiny_config)], overrides).resolved())
    assert read_checkpoint_step(train(*options)) == 4


def test_best_checkpoints_keep_their_ranking_across_a_move(train, tmp_path):
    options = ["--trainer.val_check_interval=1", "--best_checkpoints={metric: loss, count: 2}"]
    shutil.move(train(*options, "--trainer.max_steps=2"), tmp_path / "moved")
    run = train(*options, "--trainer.max_steps=4", name="moved")
    best_steps = [step for step, _ in sorted(read_column(run, "valid/loss"), key=lambda item: item[1])[:2]]
    assert {path.name for path in (run / "best").iterdir()} == {f"step={step}.ckpt" for step in best_steps}
    best_path = run / "best" / f"step={best_steps[0]}.ckpt"
    assert run_jointnet("export", best_path, "--out", tmp_path / "bundle") == 0
    expected = torch.load(best_path, weights_only=True)["state_dict"]
    assert has_equal_weights({f"model.{k}": v for k, v in load_weights(tmp_path / "bundle").items()}, expected)


def test_train_runs_callbacks_named_in_the_config(train):
    run = train("--trainer.callbacks=[{class_path: LearningRateMonitor, init_args: {logging_interval: step}}]")
    assert len(read_column(run, "lr-MuonAdamW/recognizer/muon")) == 3


def test_train_names_a_monitored_metric_that_is_not_logged(tiny_config, tmp_path, refused):
    option = "--trainer.callbacks=[{class_path: EarlyStopping, init_args: {monitor: valid/cpwr}}]"
    assert "Did you mean 'valid/cpwer'" in refused("train", tiny_config, option, "--out", tmp_path)


@pytest.mark.slow
def test_train_converges_in_bfloat16(train, caplog):
    run = train("--trainer.precision=bf16-mixed", "--trainer.max_steps=200", "--trainer.val_check_interval=200")
    totals = [total for _, total in read_column(run, "loss/total")]
    assert "not finite" not in caplog.text
    assert sum(totals[-20:]) < sum(totals[:20]) / 2
