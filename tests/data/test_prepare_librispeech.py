import lhotse
import pytest

from jointnet.data.clips import load_clips
from tests.helpers import load_speech, run_jointnet, write_wav


@pytest.fixture
def librispeech(tmp_path):
    for part, speaker in (("dev-clean", 11), ("test-other", 22)):
        chapter = tmp_path / "LibriSpeech" / part / str(speaker) / "5"
        chapter.mkdir(parents=True)
        (chapter / f"{speaker}-5.trans.txt").write_text(f"{speaker}-5-0000 SHE DIDN'T\n{speaker}-5-0001 WAIT\n")
        for index in range(2):
            write_wav(chapter / f"{speaker}-5-000{index}.flac", 0.1 * load_speech(0), subtype="PCM_16")
    return tmp_path / "LibriSpeech"


@pytest.mark.parametrize("root", [".", "..", "dev-clean"])
def test_prepare_librispeech_finds_parts_from_any_root(librispeech, tmp_path, root):
    assert run_jointnet("prepare", "librispeech", librispeech / root, "--out", tmp_path / "out") == 0
    talkers = [clip.talkers[0] for clip in load_clips([tmp_path / "out" / "dev-clean"])]
    assert [(talker.speaker, talker.text) for talker in talkers] == [("11", "SHE DIDN'T"), ("11", "WAIT")]


def test_prepare_librispeech_names_missing_audio(librispeech, tmp_path, refused):
    (librispeech / "test-other/22/5/22-5-0001.flac").unlink()
    assert "22-5-0001" in refused("prepare", "librispeech", librispeech, "--out", tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_prepare_librispeech_rejects_an_empty_directory(tmp_path, refused):
    assert "holds no" in refused("prepare", "librispeech", tmp_path, "--out", tmp_path / "out")


def test_prepare_librispeech_agrees_with_lhotse(real_data, tmp_path):
    assert run_jointnet("prepare", "librispeech", real_data / "LibriSpeech", "--out", tmp_path) == 0
    manifests = lhotse.recipes.prepare_librispeech(real_data / "LibriSpeech", dataset_parts="test-other")["test-other"]
    expected = {(item.id, item.speaker, item.text, item.duration) for item in manifests["supervisions"]}
    clips = load_clips([tmp_path / "test-other"])
    assert {(clip.name, clip.talkers[0].speaker, clip.talkers[0].text, clip.seconds) for clip in clips} == expected
