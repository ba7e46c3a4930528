import gzip
import shutil

import pytest
from lhotse import CutSet, fastcopy

from jointnet.data import Corpus, DataSettings
from jointnet.data.clips import load_clip_set, load_clips
from jointnet.data.table import read_table
from jointnet.io.audio import read_audio
from jointnet.io.audio_decoder import DamagedAudioError
from jointnet.utils.errors import UserError
from tests.data.helpers import truncate_file, write_noise, write_table
from tests.helpers import SPEECH_DIRECTORY, run_jointnet


def write_cuts(directory, cuts):
    CutSet.from_cuts(cuts).to_file(directory / "cuts.jsonl.gz")
    return directory


@pytest.mark.parametrize(
    "content",
    [b"<html>", b"\x1f\x8b\x08", gzip.compress(b'{"id": "a"}'), gzip.compress(b"[1]"), b""],
    ids=["html", "truncated", "no_type", "list", "empty"],
)
def test_load_clips_rejects_a_corrupt_manifest(tmp_path, content):
    (tmp_path / "cuts.jsonl.gz").write_bytes(content)
    with pytest.raises(UserError, match=r"cuts\.jsonl\.gz"):
        load_clips([tmp_path])


@pytest.fixture
def prepared_directory(audio_directory, tmp_path):
    shutil.copy(audio_directory / "two.wav", tmp_path)
    assert run_jointnet("prepare", "table", write_table(tmp_path, "audio\ntwo.wav"), "--out", tmp_path) == 0
    return tmp_path


@pytest.mark.parametrize("name", ["recordings", "supervisions"])
def test_load_clips_rejects_other_manifest_types(prepared_directory, name):
    with pytest.raises(UserError, match="not a Lhotse cut manifest"):
        load_clips([prepared_directory / f"{name}.jsonl.gz"])


def test_load_clips_names_missing_audio(prepared_directory):
    (prepared_directory / "two.wav").unlink()
    with pytest.raises(UserError, match=r"audio is missing.*two\.wav"):
        load_clips([prepared_directory])


@pytest.mark.parametrize("name", ["a.wav", "a.flac"])
def test_clip_detects_audio_that_was_truncated_after_loading(tmp_path, name):
    path = write_noise(tmp_path / name, 2, seed=0)
    (clip,) = load_clips([write_table(tmp_path, f"audio\n{name}")])
    clip.verify()
    truncate_file(path)
    for method in (clip.read, clip.verify):
        with pytest.raises(DamagedAudioError, match=name):
            method()


def test_overhanging_text_is_left_out_of_training_and_rejected_for_scoring(audio_directory, tmp_path):
    cuts = read_table(write_table(audio_directory, "audio,text,start,end\nroom.wav,a b c,0,3\nroom.wav,d,3,4"))
    directory = write_cuts(tmp_path, cuts.cut_into_windows(2))
    clip_set = load_clip_set(directory)
    assert [clip.talkers[0].text for clip in clip_set.clips] == ["d"]
    assert len(clip_set.skipped) == 2
    with pytest.raises(UserError, match="extends beyond the cut's audio"):
        Corpus(DataSettings(test=str(directory))).make_held_out_batches("test")


def test_load_clips_ignores_a_duplicate_supervision(audio_directory, tmp_path):
    (cut,) = read_table(write_table(audio_directory, "audio,speaker,text\nroom.wav,a,hello"))
    cut.supervisions.append(fastcopy(cut.supervisions[0], id="copy"))
    assert load_clips([write_cuts(tmp_path, [cut])])[0].talkers[0].text == "hello"


def test_load_clips_leaves_out_mono_cuts_with_cross_talk(audio_directory, tmp_path):
    rows = {"first": "a,0,1", "second": "b,0.5,1.5", "clean": "a,1.5,2"}
    cuts = [
        cut.with_id(name)
        for name, row in rows.items()
        for cut in read_table(write_table(audio_directory, f"audio,speaker,start,end\ntwo.wav,{row}"))
    ]
    assert [clip.name for clip in load_clips([write_cuts(tmp_path, cuts)])] == ["clean"]


def test_quickstart_speech_is_small_and_its_splits_are_disjoint():
    assert sum(path.stat().st_size for path in SPEECH_DIRECTORY.rglob("*") if path.is_file()) < 3e6
    files = [
        {clip.files for clip in load_clips([SPEECH_DIRECTORY / f"{split}.csv"])} for split in ("train", "valid", "test")
    ]
    assert len(set.union(*files)) == sum(map(len, files))
    assert read_audio(min(files[2])[0]).isfinite().all()
