"""What `transcribe` writes, and what it may overwrite."""

import json

import meeteval
import numpy as np
import pytest

from jointnet.inference.model import InferenceModel
from jointnet.io.outputs import JOURNAL_FILENAME
from jointnet.model import Description
from jointnet.utils.errors import UserError
from tests.helpers import SQUARE, load_speech, run_jointnet, simulate_anechoic, write_wav

FORMATS = ["text", "srt", "rttm"]


@pytest.fixture
def model():
    return InferenceModel(Description())


@pytest.fixture
def audio_path(tmp_path):
    return write_wav(tmp_path / "talk [1].wav", 0.05 * load_speech(0))


def read_files(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir() if path.name != JOURNAL_FILENAME}


@pytest.mark.parametrize("suffix", [".json", ".html", ".txt", ".speaker3.wav"])
def test_transcribe_rejects_unrelated_file_before_inference(audio_path, tmp_path, refused, monkeypatch, suffix):
    monkeypatch.delattr(InferenceModel, "transcribe")
    array_path = write_wav(audio_path, simulate_anechoic([40], SQUARE)[0])
    audio_path.with_suffix(suffix).write_text("[]")
    expected = read_files(tmp_path)
    options = ["--array", "respeaker_usb_4_mic_array", "--model", "mwf", "--recognizer", "none", "--format", "text"]
    assert f"{suffix}: exists and was not written" in refused("transcribe", array_path, *options, "--out", tmp_path)
    assert read_files(tmp_path) == expected


def test_transcribe_rerun_deletes_stale_speaker_files(tmp_path):
    path = write_wav(tmp_path / "talk.wav", simulate_anechoic([40, 200], SQUARE)[0])
    options = ["--array", "respeaker_usb_4_mic_array", "--model", "mwf", "--recognizer", "none", "--out", tmp_path]
    for talker_count in (2, 1):
        assert run_jointnet("transcribe", path, *options, "--talkers", talker_count) == 0
        assert len(list(tmp_path.glob("talk.speaker*.wav"))) == talker_count


def test_save_rejects_transcript_of_other_recording_with_same_name(model, audio_path, tmp_path):
    model.transcribe(audio_path).save(tmp_path / "out")
    (tmp_path / "other").mkdir()
    other_path = write_wav(tmp_path / "other" / audio_path.name, 0.05 * load_speech(1))
    with pytest.raises(UserError, match="for this input"):
        model.transcribe(other_path).save(tmp_path / "out")


def test_save_identifies_samples_in_memory_by_content(model, tmp_path):
    for _ in range(2):
        model.transcribe(0.05 * load_speech(0)).save(tmp_path)
    with pytest.raises(UserError, match="for this input"):
        model.transcribe(0.05 * load_speech(1)).save(tmp_path)


@pytest.mark.parametrize("has_journal", [True, False])
@pytest.mark.parametrize(
    ("suffix", "old", "new"), [(".json", '"words": ""', '"words": "hi"'), (".txt", "speaker0", "Ana")]
)
def test_save_replaces_only_unedited_transcript(model, audio_path, tmp_path, has_journal, suffix, old, new):
    transcript = model.transcribe(audio_path)
    for _ in range(2):
        path = transcript.save(tmp_path / "out", FORMATS).with_suffix(suffix)
        if not has_journal:
            (tmp_path / "out" / JOURNAL_FILENAME).unlink()
    path.write_text(path.read_text().replace(old, new))
    expected = read_files(tmp_path / "out")
    with pytest.raises(UserError, match="exists and was"):
        transcript.save(tmp_path / "out", FORMATS)
    assert read_files(tmp_path / "out") == expected


def test_save_rejects_legacy_transcript_of_other_duration(model, audio_path, tmp_path):
    model.transcribe(audio_path).save(tmp_path / "out")
    (tmp_path / "out" / JOURNAL_FILENAME).unlink()
    with pytest.raises(UserError, match="for this input"):
        model.transcribe(write_wav(audio_path, 0.05 * load_speech(0, 1.2))).save(tmp_path / "out")


def test_silent_recording_scores_as_deletions_in_meeteval(model, tmp_path):
    path = model.transcribe(write_wav(tmp_path / "a.wav", np.zeros(16000))).save(tmp_path / "out")
    assert json.loads(path.read_text()) == []
    reference = [{"session_id": "a", "speaker": "ana", "start_time": 0, "end_time": 1, "words": "good morning"}]
    (tmp_path / "reference.json").write_text(json.dumps(reference))
    hypothesis_paths = [str(path) for path in (tmp_path / "out").glob("*.json")]
    error_rate = meeteval.wer.cpwer(str(tmp_path / "reference.json"), hypothesis_paths)["a"]
    assert (error_rate.errors, error_rate.deletions) == (2, 2)
