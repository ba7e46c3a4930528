"""Each corpus from `prepare` to a score, on a miniature."""

import json
import shlex
import shutil
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import meeteval
import numpy as np
import pytest
import soundfile as sf
from hypothesis import given
from hypothesis import strategies as st

import jointnet
from jointnet.data import Corpus, DataSettings
from jointnet.data.clips import load_clips
from jointnet.data.corpora.sessions import Part
from jointnet.data.recordings import Recordings
from jointnet.data.text_normalizers import NORMALIZERS
from jointnet.evaluate.meetings import count_meeting_errors
from jointnet.evaluate.oracle_segmentation import decode_turn
from jointnet.evaluate.protocols import evaluate_corpus
from jointnet.evaluate.selection import select_best_array
from jointnet.io.outputs import JOURNAL_FILENAME
from jointnet.recognize import normalize_text
from jointnet.utils.errors import UserError
from tests.data.miniature_corpora import WRITERS, Conversation
from tests.geometry_free import build_geometry_free_model
from tests.helpers import ROOT, SPEECH_DIRECTORY, run_jointnet

TEST_PARTS = {"libricss": "eval", "chime4": "dt05_real", "chime6": "eval", "ami": "test"}


class Miniatures(NamedTuple):
    sources: Path
    prepared: Path
    conversation: Conversation

    def read_part(self, name):
        return Part.read(self.prepared / name)


def prepare_miniatures(root, table):
    conversation = Conversation(table)
    for corpus, write_corpus in WRITERS.items():
        write_corpus(root / corpus, conversation)
        options = [] if corpus == "chime4" else ["--partial"]
        assert run_jointnet("prepare", corpus, root / corpus, *options, "--out", root / "data" / corpus) == 0
    return Miniatures(root, root / "data", conversation)


@pytest.fixture(scope="module")
def miniatures(tmp_path_factory):
    return prepare_miniatures(tmp_path_factory.mktemp("corpora"), SPEECH_DIRECTORY / "test.csv")


@pytest.fixture(scope="module")
def an4_miniatures(tmp_path_factory, real_data):
    return prepare_miniatures(tmp_path_factory.mktemp("corpora"), real_data / "an4" / "test.csv")


@pytest.fixture
def get_prepare_error(refused, tmp_path):
    """Runs a `prepare` that must fail without writing anything, and returns its message."""

    def run_prepare(corpus, source, *options):
        message = refused("prepare", corpus, source, *options, "--out", tmp_path / "refused")
        assert not (tmp_path / "refused").exists()
        return message

    return run_prepare


@pytest.fixture
def silent_model(monkeypatch):
    """A model that outputs no words under either protocol, so that every scored word is a deletion."""
    model = jointnet.load("an4")
    monkeypatch.setattr("jointnet.evaluate.protocols.decode_turn", lambda *arguments: [""])
    monkeypatch.setattr(model, "transcribe", lambda recording: [])
    return model


def index_figures(results):
    return {(figure["protocol"], figure["metric"], figure["condition"]): figure for figure in results["figures"]}


def read_figures(directory):
    return index_figures(json.loads((directory / "results.json").read_text()))


def downgrade_to_format_1(part_directory, **session_fields):
    """Rewrite sessions.json as version 0.1 wrote it, and delete the journal, which that version lacked."""
    part = json.loads((part_directory / "sessions.json").read_text())
    del part["missing"]
    sessions = [session | session_fields for session in part["sessions"]]
    (part_directory / "sessions.json").write_text(json.dumps(part | {"format": 1, "sessions": sessions}))
    (part_directory.parent / JOURNAL_FILENAME).unlink(missing_ok=True)


@pytest.mark.parametrize(("part_name", "session_name"), [("dev", "session0"), ("eval", "session1")])
def test_libricss_splits_by_session_and_distinguishes_0s_from_0l(miniatures, part_name, session_name):
    sessions = miniatures.read_part(f"libricss/{part_name}").sessions
    assert [session.condition for session in sessions] == ["0S", "0L", "OV40"]
    assert all(session_name in session.name for session in sessions)
    assert [turn.text for turn in sessions[0].turns] == miniatures.conversation.texts


def test_libricss_recipe_uses_session_0_for_validation_only():
    commands = (ROOT / "recipes" / "libricss" / "README.md").read_text().split("```")[1].replace("\\\n", " ")
    options = [word for word in shlex.split(commands) if word.startswith("--data.") and "libricss" in word]
    assert options == ["--data.valid=data/libricss/dev"]


def test_chime4_skips_the_headset_and_masks_a_faulty_channel(miniatures):
    clips = load_clips([miniatures.prepared / "chime4" / "dt05_real"])
    assert [path.stem[-3:] for path in clips[0].files] == ["CH5", "CH1", "CH3", "CH4", "CH6"]
    assert clips[0].geometry.positions[0] == [0, -0.095, 0]
    channel_mask = Recordings(clips, 0).load(clips).to("cpu").array.channel_mask
    assert channel_mask.tolist() == [[True, True, False, True, True]] + [[True] * 5] * 3


@pytest.mark.parametrize("part_name", ["dt05_real", "tr05_simu"])
def test_chime4_reads_normalized_text_from_dot_files(miniatures, part_name):
    sessions = miniatures.read_part(f"chime4/{part_name}").sessions
    assert {session.turns[0].text for session in sessions} == {miniatures.conversation.texts[0].upper()}


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (r"two \.POINT five \%PERCENT", "TWO POINT FIVE PERCENT"),
        (r"A\. T\. \&AMPERSAND T\. didn\'t", "A T AMPERSAND T DIDN'T"),
        ("rock `n` roll isn`t", "ROCK 'N' ROLL ISN'T"),
        ("[<door_slam] ~ <and> . [phone_ring/] so [loud_breath]", "AND SO"),
        (r"buy\-out \-\-DASH \,COMMA \(LEFT\-PAREN revo(lution)- *sold*", "BUY-OUT DASH COMMA LEFT-PAREN REVO SOLD"),
    ],
)
def test_chime4_normalizer_keeps_kaldis_words_without_symbols(text, expected):
    assert NORMALIZERS["chime4"](text) == expected


@given(st.text("ab `%&#@$/\\.,;:!?*~\"'()<>[]{}-", max_size=30))
def test_chime4_normalizer_leaves_only_characters_that_a_recognizer_spells(text):
    assert set(normalize_text(NORMALIZERS["chime4"](text))) <= set("ab '")


@given(st.text("abmhuo '.[]<>\\-", max_size=30), st.sampled_from(["libricss", "chime4", "ami"]))
def test_corpus_normalizer_is_idempotent(text, name):
    normalized = NORMALIZERS[name](text)
    assert NORMALIZERS[name](normalized) == normalized


def test_chime6_reads_each_kinect_as_a_device(miniatures):
    s02, s09 = miniatures.read_part("chime6/dev").sessions
    assert [device.name for device in s09.devices] == ["U01", "U02", "U03", "U04", "U06"]
    assert [device.seconds for device in s02.devices] == [6.95] * 5 + [2.95]
    recordings = [device.open_recording("S02") for device in s02.devices[:5]]
    assert select_best_array(recordings, [range(48000, 96000)]).source == "S02, U04"


def test_chime6_parses_both_time_formats_and_drops_invalid_entries(miniatures):
    expected_starts = [utterance.start for utterance in miniatures.conversation.utterances]
    for session in miniatures.read_part("chime6/dev").sessions:
        assert [turn.text for turn in session.turns] == [*miniatures.conversation.texts, None]
        assert [turn.start for turn in session.turns[:3]] == pytest.approx(expected_starts, abs=1e-3)


def test_chime6_cuts_cover_only_what_a_device_recorded(miniatures):
    clips = load_clips([miniatures.prepared / "chime6" / "dev"])
    assert [len(clip.talkers) for clip in clips if clip.name.startswith("S02_U01")] == [1, 2]
    assert [len(clip.talkers) for clip in clips if clip.name.startswith("S02_U06")] == [1]


def test_default_split_holds_out_a_session_on_all_devices(miniatures):
    corpus = Corpus(DataSettings(train=str(miniatures.prepared / "chime6" / "dev")))
    sessions = [{clip.name[:3] for clip in corpus.get_clips(split)} for split in ("train", "valid")]
    assert sessions in ([{"S02"}, {"S09"}], [{"S09"}, {"S02"}])


def test_chime7_eval_requires_the_sessions_of_the_train_archive(miniatures, tmp_path, get_prepare_error):
    ignore_train = shutil.ignore_patterns("CHiME6_train")
    source = shutil.copytree(miniatures.sources / "chime6", tmp_path / "chime6", ignore=ignore_train)
    message = get_prepare_error("chime6", source, "--edition", 7)
    assert "S19_U*.wav (in CHiME6_train)" in message
    assert "S20_U*.wav (in CHiME6_train)" in message


def test_chime7_moves_sessions_to_eval_and_scores_from_the_first_annotation(miniatures, tmp_path):
    options = ["--edition", 7, "--partial", "--out", tmp_path]
    assert run_jointnet("prepare", "chime6", miniatures.sources / "chime6", *options) == 0
    part = Part.read(tmp_path / "eval")
    assert {session.name: session.scored_from for session in part.sessions} == {"S01": 0.3, "S19": 0.3, "S21": 0.3}
    assert part.missing == ["S20_U*.wav (in CHiME6_train)", "S20.json"]
    assert not (tmp_path / "train").exists()


def test_chime8_swaps_reversed_times(miniatures, tmp_path):
    options = ["--edition", 8, "--partial", "--out", tmp_path]
    assert run_jointnet("prepare", "chime6", miniatures.sources / "chime6", *options) == 0
    turn = Part.read(tmp_path / "train").sessions[0].turns[3]
    assert (turn.start, turn.end, turn.text) == (6.7, 6.9, "backwards")


def test_chime6_scoring_start_applies_to_the_continuous_protocol_only(miniatures, silent_model, tmp_path):
    assert [session.scored_from for session in miniatures.read_part("chime6/dev").sessions] == [75, 64]
    figures = index_figures(evaluate_corpus(silent_model, [miniatures.read_part("chime6/eval")], tmp_path))
    word_count = miniatures.conversation.word_count
    assert figures["segments", "WER", "S21"]["words"] == word_count
    assert figures["continuous", "cpWER", "S01"]["words"] == word_count
    assert figures["continuous", "cpWER", "S21"]["words"] == 0
    assert figures["continuous", "cpWER", "S21"]["unscored"] == 4


def test_ami_assigns_every_word_to_a_segment(miniatures):
    (session,) = miniatures.read_part("ami/test").sessions
    assert sorted(turn.text for turn in session.turns) == sorted(map(str.upper, miniatures.conversation.texts))


def test_ami_reads_the_first_channel_of_a_stereo_file(miniatures):
    expected = miniatures.conversation.render_mixture("ami")
    (device,) = miniatures.read_part("ami/test").sessions[0].devices
    np.testing.assert_allclose(device.open_recording("").read(range(112000)), expected, atol=2e-3)
    waveform = load_clips([miniatures.prepared / "ami" / "test"])[0].read()
    np.testing.assert_allclose(waveform, expected[:, 4800 : 4800 + waveform.shape[1]], atol=5e-3)


def test_ami_reads_array2_only_with_a_given_geometry(miniatures, tmp_path):
    assert [device.name for device in miniatures.read_part("ami/train").sessions[0].devices] == ["Array1"]
    options = ["--array", "kinect", "--partial", "--out", tmp_path]
    assert run_jointnet("prepare", "ami", miniatures.sources / "ami", *options) == 0
    devices = Part.read(tmp_path / "test").sessions[0].devices
    assert {device.name: len(device.geometry.positions) for device in devices} == {"Array1": 8, "Array2": 4}


def test_prepare_drops_a_short_channel_with_its_position(miniatures, tmp_path):
    source = shutil.copytree(miniatures.sources / "ami", tmp_path / "ami")
    sf.write(next(source.rglob("ES2004a.Array1-02.wav")), np.zeros(16000), 16000)
    assert run_jointnet("prepare", "ami", source, "--partial", "--out", tmp_path / "out") == 0
    complete = miniatures.read_part("ami/test").sessions[0].devices[0]
    reduced = Part.read(tmp_path / "out" / "test").sessions[0].devices[0]
    assert reduced.geometry.positions == complete.geometry.positions[:1] + complete.geometry.positions[2:]
    expected = complete.open_recording("").read(range(9000))[[0, 2, 3, 4, 5, 6, 7]]
    assert reduced.open_recording("").read(range(9000)).equal(expected)


def test_prepare_follows_nested_links_and_ignores_hidden_files(miniatures, tmp_path):
    for index, archive in enumerate(sorted((miniatures.sources / "chime6").iterdir())):
        (parent := tmp_path / "source" / "disks" / str(index)).mkdir(parents=True)
        (parent / archive.name).symlink_to(archive)
    (hidden := tmp_path / "source" / "z" / ".trash" / "transcriptions" / "dev").mkdir(parents=True)
    (hidden / "S02.json").write_text("not JSON")
    assert run_jointnet("prepare", "chime6", tmp_path / "source", "--partial", "--out", tmp_path / "out") == 0
    assert [len(session.devices) for session in Part.read(tmp_path / "out" / "dev").sessions] == [6, 5]


@pytest.mark.parametrize(
    ("corpus", "source", "options", "expected"),
    [
        ("ami", "nothing", [], "no such directory"),
        ("libricss", "data/ami/test/sessions.json", [], "sessions.json: is a file"),
        ("chime4", "ami", [], "holds no isolated/"),
        ("chime6", "ami", [], "holds no S??_U??.CH?.wav and no transcriptions/"),
        ("libricss", "libricss", [], "lacks OV10 session0"),
        ("ami", "ami", [], "ES2002b.Array1-*.wav"),
        ("ami", "ami", ["--edition", 7], "ami has none"),
        ("ami", "ami", ["--array", "ring6", "--partial"], "no meeting has an Array2 of 6"),
        ("librispeech", "ami", ["--array", "ring6"], "librispeech is mono"),
    ],
)
def test_prepare_rejects_a_wrong_source_or_option(miniatures, get_prepare_error, corpus, source, options, expected):
    assert expected in get_prepare_error(corpus, miniatures.sources / source, *options)


def test_prepare_reports_all_missing_files_at_once(miniatures, tmp_path, get_prepare_error):
    source = shutil.copytree(miniatures.sources / "chime4", tmp_path / "chime4")
    for pattern in ("tr05_real.dot_all", "tr05_bus_simu/*.CH1.wav", "dt05_caf_real/*.CH6.wav"):
        next(source.rglob(pattern)).unlink()
    expected = "lacks tr05_real.dot_all, 011_011C0201_BUS.CH1.wav, F09_011C0201_CAF.CH6.wav."
    assert expected in get_prepare_error("chime4", source)


def test_prepare_librispeech_reports_all_missing_files_unless_partial(tmp_path, get_prepare_error):
    for speaker in ("1", "2", "3"):
        (chapter := tmp_path / "dev-clean" / speaker / "5").mkdir(parents=True)
        sf.write(chapter / f"{speaker}-5-0000.flac", np.full(1600, 0.1), 16000)
        (chapter / f"._{speaker}-5-0000.flac").write_text("AppleDouble")
        if speaker != "3":
            (chapter / f"{speaker}-5.trans.txt").write_text(f"{speaker}-5-0000 YES\n{speaker}-5-0001 NO\n")
    source = tmp_path / "dev-clean"
    assert "lacks 3-5.trans.txt, 1-5-0001.flac, 2-5-0001.flac." in get_prepare_error("librispeech", source)
    assert run_jointnet("prepare", "librispeech", source, "--partial", "--out", tmp_path / "out") == 0
    assert [clip.name for clip in load_clips([tmp_path / "out" / "dev-clean"])] == ["1-5-0000", "2-5-0000"]


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ([{"speaker": "P05", "start_time": {"U01": "0:00:01"}, "end_time": {}, "words": ""}], "as CHiME-5's do"),
        ({"a": 1}, "S02.json: not a transcript"),
    ],
)
def test_chime6_rejects_a_foreign_transcript(miniatures, tmp_path, get_prepare_error, content, expected):
    source = shutil.copytree(miniatures.sources / "chime6", tmp_path / "chime6")
    next(source.rglob("S02.json")).write_text(json.dumps(content))
    assert expected in get_prepare_error("chime6", source, "--partial")


@pytest.mark.parametrize("is_legacy", [False, True])
def test_prepare_replaces_only_its_output_for_the_same_table(tmp_path, refused, is_legacy):
    assert run_jointnet("prepare", "table", SPEECH_DIRECTORY / "valid.csv", "--out", tmp_path) == 0
    if is_legacy:
        (tmp_path / JOURNAL_FILENAME).unlink()
    expected = (tmp_path / "cuts.jsonl.gz").read_bytes()
    assert "for this input" in refused("prepare", "table", SPEECH_DIRECTORY / "test.csv", "--out", tmp_path)
    assert (tmp_path / "cuts.jsonl.gz").read_bytes() == expected
    assert run_jointnet("prepare", "table", SPEECH_DIRECTORY / "valid.csv", "--out", tmp_path) == 0


def test_prepare_upgrades_a_format_1_corpus_of_the_same_edition(miniatures, tmp_path, refused):
    output_directory = shutil.copytree(miniatures.prepared / "chime6", tmp_path / "chime6")
    for part_name in ("train", "dev", "eval"):
        downgrade_to_format_1(output_directory / part_name)
    argv = ["prepare", "chime6", miniatures.sources / "chime6", "--partial", "--out", output_directory]
    assert "for this input" in refused(*argv, "--edition", 7)
    assert run_jointnet(*argv) == 0
    assert Part.read(output_directory / "dev").missing == []


def test_part_read_migrates_format_1(miniatures, tmp_path):
    directory = shutil.copytree(miniatures.prepared / "ami" / "train", tmp_path / "train")
    (array1,) = json.loads((directory / "sessions.json").read_text())["sessions"][0]["devices"]
    downgrade_to_format_1(directory, devices=[array1, array1 | {"name": "Array2"}])
    part = Part.read(directory)
    assert part.missing is None
    assert part.sessions == miniatures.read_part("ami/train").sessions


def test_count_meeting_errors_matches_hand_computed_counts():
    def make_entries(*rows):
        return [
            {"session_id": "s", "speaker": speaker, "start_time": start, "end_time": start + 1, "words": words}
            for speaker, start, words in rows
        ]

    reference = make_entries(("a", 0, "one two"), ("b", 2, "three"), ("a", 30, "four five"))
    wrong_speaker = make_entries(("x", 0, "one two"), ("y", 2, "three"), ("y", 30, "four five"))
    wrong_time = make_entries(("y", 0, "one two"), ("x", 2, "three"), ("y", 50, "four five"))
    assert count_meeting_errors(reference, wrong_speaker) == {"cpWER": (4, 5), "ORC-WER": (0, 5), "tcpWER": (4, 5)}
    assert count_meeting_errors(reference, wrong_time) == {"cpWER": (0, 5), "ORC-WER": (0, 5), "tcpWER": (4, 5)}
    assert set(count_meeting_errors(reference, []).values()) == {(5, 5)}
    assert set(count_meeting_errors([], reference).values()) == {(5, 0)}


def test_evaluate_corpus_writes_seglst_that_meeteval_scores_for_silent_sessions(miniatures, silent_model, tmp_path):
    results = evaluate_corpus(silent_model, [miniatures.read_part("libricss/eval")], tmp_path, "continuous")
    paths = [str(tmp_path / f"libricss.eval.{name}.json") for name in ("reference", "continuous")]
    error_rate = meeteval.wer.combine_error_rates(meeteval.wer.cpwer(*paths))
    assert error_rate.deletions == 3 * miniatures.conversation.word_count
    assert (results["cpwer"], results["tcpwer"]) == (100, 100)


@pytest.mark.parametrize(("part_name", "is_partial"), [("ami/test", True), ("chime6/eval", False)])
def test_evaluate_corpus_marks_a_partial_part(miniatures, silent_model, tmp_path, part_name, is_partial):
    results = evaluate_corpus(silent_model, [miniatures.read_part(part_name)], tmp_path)
    assert {figure["partial"] for figure in results["figures"]} == {is_partial}
    assert bool(results["missing"]) == is_partial
    assert ("PARTIAL" in (tmp_path / "report.html").read_text()) == is_partial


@pytest.mark.parametrize(
    ("protocol", "expected"), [("segments", ["diarization", "utterance_times"]), ("continuous", [])]
)
def test_evaluate_corpus_records_normalizer_and_oracle_inputs(miniatures, silent_model, tmp_path, protocol, expected):
    results = evaluate_corpus(silent_model, [miniatures.read_part("ami/test")], tmp_path, protocol)
    assert results["normalizer"] == "ami"
    assert results["oracle_inputs"] == expected


def test_evaluate_corpus_reports_der_in_seconds(miniatures, silent_model, monkeypatch, tmp_path):
    """One turn of 4 s has 3.5 s outside the collars, and the hypothesis misses the last 1.75 s of those."""
    part = miniatures.read_part("ami/test")
    (session,) = part.sessions
    session = session.model_copy(update={"turns": [replace(session.turns[0], start=1, end=5)]})
    segment = {"session_id": session.name, "speaker": "x", "start_time": 1, "end_time": 3, "words": ""}
    monkeypatch.setattr(silent_model, "transcribe", lambda recording: [segment])
    results = evaluate_corpus(silent_model, [part.model_copy(update={"sessions": [session]})], tmp_path, "continuous")
    figure = index_figures(results)["continuous", "DER", "all"]
    assert (figure["errors"], figure["seconds"], figure["percent"], results["der"]) == (1.75, 3.5, 50, 50)


def test_evaluate_corpus_scores_a_geometry_free_model_under_both_protocols(miniatures, tmp_path):
    model = build_geometry_free_model(recognizer=True)
    results = evaluate_corpus(model, [miniatures.read_part("ami/test")], tmp_path)
    figures = index_figures(results)
    assert figures["segments", "WER", "all"]["words"] == miniatures.conversation.word_count
    assert figures["continuous", "tcpWER", "all"]["words"] == miniatures.conversation.word_count
    assert results["angle_error"] is None


def test_evaluate_corpus_keeps_the_results_of_other_inputs(miniatures, silent_model, tmp_path):
    parts = [miniatures.read_part("ami/test")]
    for _ in range(2):
        evaluate_corpus(silent_model, parts, tmp_path, inputs=["first model"])
    with pytest.raises(UserError, match="for this input"):
        evaluate_corpus(silent_model, parts, tmp_path, inputs=["second model"])


def test_decode_turn_returns_no_words_if_no_device_recorded_the_turn(miniatures):
    session = miniatures.read_part("chime6/eval").sessions[0]
    truncated_session = session.model_copy(update={"devices": session.devices[-1:]})
    assert decode_turn(jointnet.load("an4"), "chime6", truncated_session, session.turns[1]) == [""]


@pytest.mark.parametrize(
    ("model", "part_names", "options", "expected"),
    [
        ("an4", ["chime4/dt05_real"], ["--protocol", "continuous"], "isolated utterances"),
        ("gss", ["ami/test"], ["--protocol", "continuous"], "needs oracle diarization"),
        ("an4", [SPEECH_DIRECTORY / "test.csv"], ["--protocol", "segments"], "has no protocol"),
        ("an4", ["ami"], [], "Name one of its parts: test, train"),
        ("an4", ["ami/test", "ami/test"], [], "names ami test twice"),
        ("d_asr", ["ami/test"], [], "has weights to learn"),
    ],
)
def test_evaluate_rejects_inapplicable_input(miniatures, tmp_path, refused, model, part_names, options, expected):
    paths = [miniatures.prepared / name for name in part_names]
    assert expected in refused("evaluate", model, *paths, *options, "--out", tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_simulated_first_delays_recorded_batches(miniatures):
    train = [str(SPEECH_DIRECTORY / "valid.csv"), str(miniatures.prepared / "ami" / "train")]
    settings = DataSettings(train=train, valid=str(SPEECH_DIRECTORY / "test.csv"), simulated_first=5, batch_seconds=2)
    batches = Corpus(settings).make_training_batches(0)
    assert [index for index in range(9) if isinstance(batches.plan_batch(index)[0], Recordings)] == [6, 8]


@pytest.mark.parametrize(
    ("corpus", "train_parts", "valid_part", "conditions"),
    [
        ("libricss", [], "dev", {"0S", "0L", "OV40"}),
        ("chime4", ["tr05_real"], "dt05_real", {"BUS", "CAF", "PED", "STR"}),
        ("chime6", ["train"], "dev", {"S01", "S21"}),
        ("ami", ["train"], "test", set()),
    ],
    ids=TEST_PARTS,
)
def test_recipe_trains_and_scores(miniatures, tmp_path, capsys, corpus, train_parts, valid_part, conditions):
    """The recipe's config, reduced to three steps and with a small recognizer instead of the pretrained one."""
    directory = miniatures.prepared / corpus
    overrides = {
        "data.train": json.dumps(
            [str(SPEECH_DIRECTORY / "valid.csv"), *(str(directory / name) for name in train_parts)]
        ),
        "data.valid": directory / valid_part,
        "data.simulated_first": 1,
        "data.batch_seconds": 1,
        "data.test": SPEECH_DIRECTORY / "test.csv",
        "data.test_count": 1,
        "model.recognizer": "{name: conformer, width: 16, layers: 1, mels: 16, channels: 4}",
        "trainer": "{max_steps: 3, limit_val_batches: 1, log_every_n_steps: 1, accelerator: cpu}",
    }
    options = [f"--{key}={value}" for key, value in overrides.items()]
    assert run_jointnet("train", ROOT / "recipes" / corpus / "train.yaml", *options, "--out", tmp_path / "run") == 0
    capsys.readouterr()
    scores = tmp_path / "scores"
    assert run_jointnet("evaluate", tmp_path / "run", directory / TEST_PARTS[corpus], "--out", scores) == 0

    word_count = miniatures.conversation.word_count
    if corpus == "chime4":
        expected = {"WER": 4 * len(miniatures.conversation.texts[0].split())}
    else:
        segments_sessions, continuous_sessions = {"libricss": (3, 3), "chime6": (2, 1), "ami": (1, 1)}[corpus]
        expected = dict.fromkeys(("cpWER", "ORC-WER", "tcpWER"), continuous_sessions * word_count)
        expected["DER"] = None
        expected["WER"] = segments_sessions * word_count
    figures = read_figures(scores).values()
    assert {figure["metric"]: figure["words"] for figure in figures if figure["condition"] == "all"} == expected
    assert {figure["condition"] for figure in figures} == conditions | {"all"}
    for text in (capsys.readouterr().out, (scores / "report.html").read_text()):
        assert f"{corpus} {TEST_PARTS[corpus]}, segments (" in text


@pytest.mark.parametrize(
    ("corpus", "model", "max_percent"),
    [("libricss", "an4", 25), ("chime6", "any_array", 25), ("chime6", "gss", 35), ("ami", "gss", 35)],
)
def test_evaluate_recognizes_real_speech(an4_miniatures, tmp_path, corpus, model, max_percent):
    """Of 17 words, the small recognizer gets up to 5 wrong behind any good front end, and 11 on one microphone."""
    part = an4_miniatures.prepared / corpus / TEST_PARTS[corpus]
    assert run_jointnet("evaluate", model, part, "--recognizer", "an4", "--out", tmp_path) == 0
    figures = [figure for figure in read_figures(tmp_path).values() if figure["metric"] != "DER"]
    assert max(figure["percent"] for figure in figures if figure["condition"] == "all") <= max_percent


def test_chime4_recipe_recognizes_real_speech_before_training(an4_miniatures, tmp_path):
    directory = an4_miniatures.prepared / "chime4"
    options = [f"--data.train={directory / 'tr05_real'}", "--stages.recognizer.init=an4", "--trainer.max_steps=0"]
    run_directory = tmp_path / "run"
    assert run_jointnet("train", ROOT / "recipes" / "chime4" / "train.yaml", *options, "--out", run_directory) == 0
    assert run_jointnet("evaluate", run_directory, directory / "dt05_real", "--out", tmp_path / "scores") == 0
    assert read_figures(tmp_path / "scores")["segments", "WER", "all"]["percent"] <= 25
