import csv
import json
from dataclasses import replace

import pytest
import torch

from jointnet.data import Batch, Labels
from jointnet.evaluate.aggregation import Score, summarize_scores
from jointnet.evaluate.report import render_report
from jointnet.evaluate.scoring import list_oracle_inputs, score_batch
from jointnet.model import Description, JointModel
from tests.helpers import LINE, SPEECH_DIRECTORY, SQUARE, build_array, run_jointnet, simulate_anechoic, write_wav

ARRAY_OPTION = "--array=respeaker_usb_4_mic_array"
MONO_TABLE = SPEECH_DIRECTORY / "valid.csv"


def run_evaluation(output_directory, *argv):
    assert run_jointnet("evaluate", *argv, "--out", output_directory) == 0
    return json.loads((output_directory / "results.json").read_text())


def write_array_table(directory, *rows, audio_name="talk.wav"):
    """A table of `speaker,text,start,end` rows on one array recording of 4 s."""
    write_wav(directory / audio_name, simulate_anechoic([40, 200], SQUARE, 4)[0])
    path = directory / "test.csv"
    path.write_text("\n".join(["audio,speaker,text,start,end", *(f"{audio_name},{row}" for row in rows)]))
    return path


def make_batch(degrees, positions):
    mixture, images = simulate_anechoic(degrees, positions, noise=0.1)
    azimuth = torch.tensor([degrees], dtype=torch.float32).deg2rad()
    has_labels = torch.tensor([True])
    targets = images[None, :, 0]
    labels = Labels(torch.tensor([len(degrees)]), azimuth, 0 * azimuth, has_labels, targets, has_labels, [None])
    return Batch(["example"], mixture[None], torch.tensor([mixture.shape[1]]), build_array(positions), labels)


@pytest.fixture(scope="module")
def thorough_evaluation(tmp_path_factory):
    directory = tmp_path_factory.mktemp("scores")
    scenes = "--data.test_scenes={talkers: 2, min_turn: 1.5, min_gap: 60, snr: [12, 28], rt60: 0.25}"
    return directory, run_evaluation(directory, "an4", MONO_TABLE, scenes, "--data.test_count=6")


def test_evaluate_scores_every_stage(thorough_evaluation):
    _, results = thorough_evaluation
    assert results["recall"] > 80
    assert results["sdr"] > results["si_sdr"] > results["mixture_si_sdr"] + 5
    assert results["si_sdri"] == pytest.approx(results["si_sdr"] - results["mixture_si_sdr"], abs=0.02)
    assert 0.7 < results["stoi"] < 1 < results["pesq"] < 4.65
    assert results["wer"] >= results["cpwer"] > 0 < results["cer"]
    assert (results["normalizer"], results["oracle_inputs"], results["unscored"]) == ("standard", [], 0)


def test_evaluate_times_every_stage(thorough_evaluation):
    _, results = thorough_evaluation
    factors = {name: speed["real_time_factor"] for name, speed in results["speed"].items()}
    total_factor = factors.pop("total")
    assert factors.keys() == {"localizer", "extractors", "recognizer"}
    assert 0 < min(factors.values()) < sum(factors.values()) <= total_factor + 1e-4


def test_report_has_every_section(thorough_evaluation):
    directory, _ = thorough_evaluation
    page = (directory / "report.html").read_text()
    expected = [f"<h1>{directory.name}<", "Errors by stage", "oracle signals", "injected DOA", "Angular gap", "Speed"]
    assert [text for text in expected if text not in page] == []


def test_injected_doa_error_lowers_si_sdr(thorough_evaluation):
    _, results = thorough_evaluation
    assert results["direction_error"]["0"] == results["oracle"]["directions"]
    assert results["direction_error"]["40"]["si_sdr"] < results["direction_error"]["2"]["si_sdr"] - 3
    assert results["oracle"]["signals"]["examples"] == 6


def test_condition_bins_add_up_to_the_total(thorough_evaluation):
    _, results = thorough_evaluation
    assert results["by"].keys() == {"snr", "rt60", "gap", "overlap"}
    assert list(results["by"]["rt60"]) == ["0.2 to 0.3"]
    for bins in results["by"].values():
        weighted_sum = sum(summary["cpwer"] * summary["words"] for summary in bins.values())
        assert weighted_sum / results["words"] == pytest.approx(results["cpwer"], abs=0.02)


def test_score_rows_add_up_to_the_total(thorough_evaluation):
    directory, results = thorough_evaluation
    with (directory / "scores.csv").open() as file:
        rows = list(csv.DictReader(file))
    assert all(12 <= float(row["snr"]) <= 28 and float(row["gap"]) > 0 for row in rows)
    total, count = (sum(float(row[f"si_sdr_{suffix}"]) for row in rows) for suffix in ("sum", "count"))
    assert count == results["talkers"]
    assert total / count == pytest.approx(results["si_sdr"], abs=0.01)


def test_oracle_signals_remove_the_front_ends_errors(real_data, tmp_path):
    options = ["--data.test_scenes={talkers: 3, mics: 2, snr: 5, rt60: 0.1}", "--data.test_count=4"]
    results = run_evaluation(tmp_path, "an4", real_data / "an4" / "test.csv", *options)
    assert results["oracle"]["signals"]["cpwer"] < results["cpwer"] / 3


def test_evaluate_gives_null_for_metrics_without_labels(tmp_path):
    table = write_array_table(tmp_path, "a,one,0,3", "b,two,2,4", audio_name="=cmd.wav")
    results = run_evaluation(tmp_path / "scores", "an4", table, ARRAY_OPTION)
    assert (results["oracle"], results["wer"], results["stoi"]) == ({}, None, None)
    assert {name: list(bins) for name, bins in results["by"].items()} == {"overlap": ["20 to 40"]}
    (row,) = csv.DictReader((tmp_path / "scores" / "scores.csv").read_text().splitlines())
    assert row["example"].startswith("'=cmd")
    assert float(row["overlap"]) == 25


def test_evaluate_marks_oracle_directions_and_does_not_score_them(tmp_path, capsys):
    results = run_evaluation(tmp_path, "an4", MONO_TABLE, "--oracle-directions", "--data.test_count=2", "--quick")
    assert [results[name] for name in ("angle_error", "recall", "precision", "counted_right")] == [None] * 4
    assert results["oracle_inputs"] == ["directions"]
    assert results["wer"] >= results["cpwer"]
    assert "2 examples, with oracle directions:" in capsys.readouterr().out
    assert "Oracle input" in (tmp_path / "report.html").read_text()


@pytest.mark.parametrize(("extractors", "oracle_inputs"), [(["delay_and_sum"], ["directions"]), ([], [])])
def test_model_without_localizer_gets_no_doa_metrics(extractors, oracle_inputs):
    model = JointModel(Description(extractors=extractors))
    results = summarize_scores(score_batch(model, make_batch([40, 200], SQUARE)))
    assert [results[name] for name in ("angle_error", "recall", "precision", "counted_right")] == [None] * 4
    assert results["si_sdr"] is not None
    assert list_oracle_inputs(model, oracle_directions=False) == oracle_inputs


def test_scores_count_a_miss_and_ignore_the_front_back_ambiguity():
    model = JointModel(Description(localizer={"name": "srp_phat", "talkers": 1}, extractors=["delay_and_sum"]))
    batch = make_batch([-60], LINE)
    azimuth = torch.tensor([[170.0, -62]]).deg2rad()
    labels = replace(batch.labels, counts=torch.tensor([2]), azimuth=azimuth, elevation=0 * azimuth, targets=None)
    results = summarize_scores(score_batch(model, replace(batch, labels=labels)))
    assert results["angle_error"] == pytest.approx(2, abs=0.5)
    assert (results["misses"], results["false_alarms"], results["cpwer"], results["si_sdr"]) == (1, 0, None, None)


@pytest.mark.parametrize(
    ("options", "normalizer", "word_count"), [([], "standard", 1), (["--normalizer=basic"], "basic", 2)]
)
def test_evaluate_applies_and_records_the_normalizer(tmp_path, options, normalizer, word_count):
    table = write_array_table(tmp_path, "a,[noise] one,0,1")
    results = run_evaluation(tmp_path / "scores", "an4", table, ARRAY_OPTION, "--quick", *options)
    assert (results["normalizer"], results["words"]) == (normalizer, word_count)


def test_evaluate_counts_and_names_unscored_examples(tmp_path, capsys):
    table = write_array_table(tmp_path, "a,one,0,1")
    damaged_path = write_wav(tmp_path / "damaged.flac", simulate_anechoic([40], SQUARE, 4)[0], subtype="PCM_16")
    damaged_path.write_bytes(damaged_path.read_bytes()[:50000])
    table.write_text(table.read_text() + "\ndamaged.flac,a,two,2,4")
    results = run_evaluation(tmp_path / "scores", "an4", table, ARRAY_OPTION, "--quick")
    assert (results["examples"], results["unscored"], results["words"]) == (1, 1, 1)
    assert "damaged.flac" in results["unscored_examples"]["test.csv, line 3"]
    assert "1 unscored: " in capsys.readouterr().out


def test_evaluate_counts_examples_without_text(tmp_path, capsys):
    table = write_array_table(tmp_path, "a,one,0,1", "b,,3,4")
    results = run_evaluation(tmp_path / "scores", "an4", table, ARRAY_OPTION, "--quick")
    assert (results["examples"], results["examples_without_text"], results["words"]) == (2, 1, 1)
    assert "1 examples have no text" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("argv", "expected"),
    [
        (["quickstart", "--model.localizer=music"], "--model: has no effect"),
        (["quickstart", "--model={passes: 1}"], "--model: has no effect"),
        (["quickstart", "--init=any_array"], "--init: has no effect"),
        (["quickstart", "music"], "music: has no effect"),
        (["quickstart", "--seed=1"], "--seed: has no effect"),
        (["quickstart", "--trainer.devices=2"], "--trainer: has no effect"),
        (["quickstart", "--data={test_count: 1, valid_count: 1}"], "--data.valid_count: has no effect"),
        (["quickstart", f"--data.valid={MONO_TABLE}"], "--data.valid: has no effect"),
        (["quickstart", "--data.scenes.talkers=1", "--data.test_scenes.talkers=2"], "data.test_scenes.talkers is 2"),
        (["quickstart", "--recognizer=none", "--search.beam=4"], "--search: has no effect"),
        (["quickstart", "--search.lm_weight=1"], "--search.lm_weight: has no effect"),
        (["quickstart", "--search.word_bonus=1"], "--search.word_bonus: has no effect"),
        (["quickstart", "--normalizer=wisper"], "Did you mean 'whisper'"),
        ([MONO_TABLE, f"--data.test={MONO_TABLE}"], "--data.test: has no effect"),
        ([MONO_TABLE, ARRAY_OPTION, "--data.test_scenes.array=libricss"], "--array is given"),
        ([MONO_TABLE, "--data.array=libricss"], "--data.array: has no effect"),
    ],
)
def test_evaluate_refuses_options_without_effect(refused, tmp_path, argv, expected):
    assert expected in refused("evaluate", "an4", *argv, "--out", tmp_path / "scores")
    assert not (tmp_path / "scores").exists()


def test_evaluate_refuses_simulation_options_for_recordings(refused, tmp_path):
    table = write_array_table(tmp_path, "a,one,0,1")
    message = refused("evaluate", "an4", table, ARRAY_OPTION, "--data.test_scenes.snr=0", "--out", tmp_path / "scores")
    assert "--data.test_scenes: has no effect" in message


def test_evaluate_refuses_another_array_for_prepared_recordings(refused, tmp_path):
    table = write_array_table(tmp_path, "a,one,0,1")
    assert run_jointnet("prepare", "table", table, ARRAY_OPTION, "--out", tmp_path / "data") == 0
    message = refused("evaluate", "an4", tmp_path / "data", "--array=kinect", "--out", tmp_path / "scores")
    assert "--array: has no effect" in message


def test_evaluate_replaces_only_its_results_for_the_same_input(refused, tmp_path):
    options = [write_array_table(tmp_path, "a,one,0,1"), ARRAY_OPTION, "--quick"]
    directory = tmp_path / "scores"
    expected = run_evaluation(directory, "an4", *options)
    assert "for this input" in refused("evaluate", "any_array", *options, "--out", directory)
    assert json.loads((directory / "results.json").read_text()) == expected
    assert run_evaluation(directory, "an4", *options, "--normalizer=basic")["normalizer"] == "basic"


def test_evaluate_keeps_a_users_file_with_the_name_of_an_output(refused, tmp_path):
    (tmp_path / "scores.csv").write_text("mine")
    assert "scores.csv: exists" in refused("evaluate", "an4", "quickstart", "--out", tmp_path)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]


def test_report_escapes_names_and_words():
    score = Score("<script>name</script>", text_pairs=[("<b>reference", "<i>hypothesis")])
    score.add_percentage("cpwer", 1, 1)
    metadata = {"normalizer": "basic", "oracle_inputs": [], "unscored": 1, "unscored_examples": {"<script>": "damaged"}}
    page = render_report("title", summarize_scores([score]) | metadata, [score], [], None)
    assert "<del>&lt;b&gt;reference</del><ins>&lt;i&gt;hypothesis</ins>" in page
    assert "<script>" not in page
