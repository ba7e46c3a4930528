import inspect
from datetime import timedelta

import pytest
from pytorch_lightning import Trainer

from jointnet.layers.registry import COMPONENTS
from jointnet.train.config_loader import load_config
from jointnet.train.trainer_options import UNSUPPORTED_TRAINER_OPTIONS, TrainerOptions, parse_trainer_options
from jointnet.utils.errors import UserError
from jointnet.utils.resources import list_shipped_configs
from tests.helpers import ROOT


def load_resolved(*names, **overrides):
    dotted_overrides = [(key.replace("__", "."), value) for key, value in overrides.items()]
    return load_config([str(name) for name in names], dotted_overrides).resolved()


@pytest.mark.parametrize(
    "path", [*list_shipped_configs().values(), *ROOT.glob("recipes/*/*.yaml")], ids=lambda path: path.stem
)
def test_shipped_configs_are_valid_and_round_trip(path):
    config = load_resolved(path)
    assert type(config).model_validate(config.model_dump(mode="json")).resolved() == config


def test_load_config_merges_layers_in_order(tmp_path):
    (tmp_path / "a.yaml").write_text("model: {recognizer: {layers: 5}}\nloss: {doa: 0}\noptimizer: {lr: 1e-4}")
    config = load_resolved("quickstart", tmp_path / "a.yaml", model__extractors__1__loading="1e-3", loss__ctc="2")
    assert (config.model.recognizer["layers"], config.model.recognizer["width"]) == (5, 96)
    assert config.model.extractors[1] == {"name": "souden_mvdr", "loading": 1e-3}
    assert (config.loss["doa"], config.loss["ctc"], config.loss["mask"], config.optimizer.lr) == (0, 2, 1, 1e-4)


def test_load_config_resets_settings_when_a_component_changes(tmp_path):
    (tmp_path / "a.yaml").write_text("model: {localizer: {name: any_array, points: 36}}")
    assert load_resolved(tmp_path / "a.yaml", model__localizer__name="srp_phat").model.localizer["points"] == 360


def test_load_config_resolves_paths_from_their_file(tmp_path, monkeypatch):
    (tmp_path / "configs").mkdir()
    text = "data:\r\n  train: t.csv\r\n  scenes: {array: libricss}\r\n  array: custom.json\r\n"
    (tmp_path / "configs/a.yaml").write_text(text, encoding="utf-8-sig")
    monkeypatch.chdir(tmp_path)
    data = load_resolved("configs/a.yaml", data__test="u.csv").data
    assert (data.train, data.test) == ([str(tmp_path / "configs/t.csv")], [str(tmp_path / "u.csv")])
    assert (data.scenes.array, data.array) == ("libricss", str(tmp_path / "configs/custom.json"))


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("modle.localizer", "x", "modle: unknown key. Did you mean 'model'"),
        ("data.scenes.rt6", "1", "data.scenes.rt6: unknown key. Did you mean 'rt60'"),
        ("data.test_scenes.snt", "1", "data.test_scenes.snt: unknown key"),
        ("data.scenes.snr", "[20, 5]", "data.scenes.snr: .* runs backwards"),
        ("loss.cts", "1", "loss.cts: unknown key. Did you mean 'ctc'"),
        ("loss.ctc", "-1", "loss.ctc: input should be greater than or equal to 0"),
        ("model.localizer", "srp", "no localizer is named 'srp'"),
        ("model.recognizer.widht", "1", "model.recognizer.widht: unknown key. Did you mean 'width'"),
        ("model.recognizer.heads", "[cts]", "no head is named 'cts'"),
        ("model.extractors", "[souden_mvdr]", "needs masks"),
        ("model.stft.hop", "300", "whole hops"),
        ("trainer.max_step", "1", "trainer.max_step: unknown key. Did you mean 'max_steps'"),
        ("trainer.max_steps", "many", "not a count of steps"),
        ("trainer.max_epochs", "3", "Use trainer.max_steps"),
        ("trainer.max_time", "90", "trainer.max_time: 90 is not a duration"),
        ("trainer.max_time", "{weekends: 1}", "is not a duration"),
        ("trainer.overfit_batches", "1", "trainer.overfit_batches: not supported"),
        ("trainer.precision", "64", "trainer.precision: .*'bf16-mixed'"),
        ("trainer.precision", "bf16-true", "trainer.precision"),
        ("trainer.strategy", "fsdp", "trainer.strategy"),
        ("trainer.limit_val_batches", "all", "neither a number of batches"),
        ("best_checkpoints.metric", "accuracy", "best_checkpoints.metric"),
        ("seed", "!!python/object/apply:os.getpid []", "not valid YAML"),
    ],
)
def test_load_config_names_the_invalid_key(key, value, message):
    with pytest.raises(UserError, match=message):
        load_config(["quickstart"], [(key, value)]).resolved()


def test_load_config_replaces_a_schedule_whole():
    assert load_config(["d_asr"], [("schedule.choice", "{0.1: 0, 1: 1}")]).schedule == {"choice": {0.1: 0, 1: 1}}


def test_load_config_imports_plugins_with_equal_file_names(tmp_path, monkeypatch):
    monkeypatch.setitem(COMPONENTS, "loss", dict(COMPONENTS["loss"]))
    for name in ("first", "second"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "custom.py").write_text(f"import jointnet.layers as l\nl.register('loss', '{name}')(len)")
    load_resolved(plugins=f"[{tmp_path}/first/custom.py, {tmp_path}/second/custom.py]", loss="{first: 1, second: 1}")
    assert {"first", "second"} <= COMPONENTS["loss"].keys()


def test_load_config_distinguishes_init_repositories_from_paths(tmp_path):
    (tmp_path / "runs").mkdir()
    (tmp_path / "a.yaml").write_text("init: someone/model\nstages: {recognizer: {init: runs/later}}")
    config = load_resolved(tmp_path / "a.yaml")
    assert (config.init, config.stages.recognizer.init) == ("someone/model", str(tmp_path / "runs" / "later"))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_load_config_reads_windows_encodings(tmp_path, encoding):
    (tmp_path / "a.YAML").write_bytes("tracking:\r\n  project: Zoë\r\nseed: 3\r\n".encode(encoding))
    assert load_resolved(tmp_path / "a.YAML") == load_resolved(tracking__project="Zoë", seed="3")


def test_load_config_resolves_measured_rir_paths(tmp_path):
    (tmp_path / "a.yaml").write_text("data: {scenes: {responses: rooms}, test_scenes: {responses: [hall.sofa]}}")
    data = load_resolved(tmp_path / "a.yaml").data
    assert (data.scenes.responses, data.get_held_out_scene_settings().responses) == (
        [str(tmp_path / "rooms")],
        [str(tmp_path / "hall.sofa")],
    )


def test_init_name_is_not_shadowed_by_a_directory_without_a_model(tmp_path, monkeypatch):
    (tmp_path / "an4").mkdir()
    monkeypatch.chdir(tmp_path)
    assert load_resolved(init="an4").init == "an4"


@pytest.mark.parametrize(
    ("text", "hours"), [("12:00:00", 12), ("00:12:00:00", 12), ("1:00:00:00", 24), ("{minutes: 30}", 0.5)]
)
def test_max_time_accepts_common_formats(text, hours):
    assert parse_trainer_options(load_resolved(trainer__max_time=text).trainer).max_time == timedelta(hours=hours)


def test_trainer_options_are_parameters_of_lightning():
    parameters = inspect.signature(Trainer).parameters.keys()
    assert TrainerOptions.model_fields.keys() | UNSUPPORTED_TRAINER_OPTIONS.keys() <= parameters
