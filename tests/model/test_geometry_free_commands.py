"""The commands other than `transcribe` on a model that estimates no DOA."""

import json

import pytest
import torch

from jointnet.bundle import load_bundle, save_bundle
from jointnet.data import Corpus
from jointnet.train.config_loader import load_config
from jointnet.train.module import JointModule
from tests.geometry_free import build_geometry_free_model
from tests.helpers import SQUARE, run_jointnet, simulate_anechoic, write_wav

ARRAY = "respeaker_usb_4_mic_array"
DOA_METRICS = ("angle_error", "recall", "precision", "wer")


@pytest.fixture
def bundle(tmp_path):
    return save_bundle(build_geometry_free_model(recognizer=True), tmp_path / "bundle")


@pytest.fixture
def text_table(tmp_path):
    write_wav(tmp_path / "talk.wav", simulate_anechoic([40, 200], SQUARE)[0])
    path = tmp_path / "talk.csv"
    path.write_text("audio,speaker,text\ntalk.wav,a,left\ntalk.wav,b,right")
    return path


def run_evaluation(output_directory, *argv):
    assert run_jointnet("evaluate", *argv, "--out", output_directory) == 0
    return json.loads((output_directory / "results.json").read_text())


def test_evaluate_reports_counting_but_no_doa(bundle, tiny_config, tmp_path, capsys):
    results = run_evaluation(
        tmp_path / "scores", bundle, tiny_config, "--data.test_count=1", "--data.test_scenes.talkers=2"
    )
    assert [results[name] for name in DOA_METRICS] == [None] * 4
    assert results["counted_right"] == 100
    assert None not in (results["cpwer"], results["si_sdr"])
    assert (set(results["oracle"]), results["direction_error"]) == ({"activity", "signals"}, {})
    assert not [line for line in capsys.readouterr().out.splitlines() if "°" in line and not line.startswith("  ref")]
    assert "Direction posteriors" not in (tmp_path / "scores" / "report.html").read_text()


def test_evaluate_oracle_activity_requires_targets(bundle, text_table, tmp_path, refused):
    options = ["--array", ARRAY, "--oracle-directions", "--out", tmp_path / "scores"]
    assert "needs their target signals" in refused("evaluate", bundle, text_table, *options)


def test_predict_step_returns_no_azimuth(tiny_config):
    config = load_config([str(tiny_config)])
    module = JointModule(str(tiny_config), model=build_geometry_free_model()).eval()
    predictions = module.predict_step(Corpus(config.data).make_held_out_batches("test")[0].to(module.device))
    assert {talker["azimuth"] for prediction in predictions for talker in prediction["talkers"]} == {None}
    assert "doa" not in module.objective.weights


def test_text_alone_trains_the_localizer_and_the_extractor(bundle, text_table, tmp_path):
    options = [f"--data.{split}={text_table}" for split in ("train", "valid", "test")]
    options += [f"--data.array={ARRAY}", "--data.batch_seconds=1", "--trainer.max_steps=2", "--trainer.accelerator=cpu"]
    (tmp_path / "config.yaml").write_text(f"init: {bundle}\nloss: {{activity: 0}}\noptimizer: {{weight_decay: 0}}")
    assert run_jointnet("train", tmp_path / "config.yaml", *options, "--out", tmp_path / "run") == 0
    initial = load_bundle(bundle).state_dict()
    trained = load_bundle(tmp_path / "run" / "model").state_dict()
    changed_keys = [key for key in initial if not torch.equal(initial[key], trained[key])]
    for prefix, is_trained in {"localizer.": True, "extractors.0.": True, "extractors.2.": False}.items():
        assert any(key.startswith(prefix) for key in changed_keys) == is_trained
    assert json.loads((tmp_path / "run" / "results.json").read_text())["angle_error"] is None


def test_export_refuses_onnx_before_writing(bundle, tmp_path, refused):
    message = refused("export", bundle, "--onnx", "--out", tmp_path / "graphs")
    assert "('spatial_vad'): cannot be exported" in message
    assert "'any_array'" in message
    assert not (tmp_path / "graphs").exists()


def test_stream_refuses_the_model_before_asking_for_an_array(bundle, refused):
    assert "cannot stream, as localizer needs the whole utterance" in refused("stream", "--model", bundle)


def test_check_reports_faulty_channels_without_an_array(tmp_path, capsys):
    waveform = simulate_anechoic([40], SQUARE)[0]
    waveform[2] = 0
    assert run_jointnet("check", write_wav(tmp_path / "talk.wav", waveform)) == 0
    output = capsys.readouterr().out
    assert "Channel 2: " in output
    assert "Pass --array" in output
