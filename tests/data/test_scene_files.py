from jointnet.data.clips import load_clips
from jointnet.io.outputs import JOURNAL_FILENAME
from tests.helpers import SPEECH_DIRECTORY, run_jointnet


def test_simulate_keeps_a_prepared_directory(tiny_config, tmp_path, refused):
    assert run_jointnet("prepare", "table", SPEECH_DIRECTORY / "valid.csv", "--out", tmp_path) == 0
    expected = {path: path.read_bytes() for path in tmp_path.iterdir()}
    message = refused("simulate", tiny_config, f"--data.test={tmp_path}", "--count", 1, "--out", tmp_path)
    assert "not written by 'jointnet simulate'" in message
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == expected


def test_simulate_replaces_only_its_earlier_scenes(tiny_config, tmp_path):
    (tmp_path / "notes.wav").touch()
    for scene_count in (2, 1):
        assert run_jointnet("simulate", tiny_config, "--count", scene_count, "--out", tmp_path) == 0
    assert sorted(path.name for path in tmp_path.glob("*.wav")) == ["notes.wav", "test000000.wav"]
    (clip,) = load_clips([tmp_path])
    assert clip.read().shape[1] == round(clip.seconds * 16000)


def test_simulate_recognizes_its_scenes_without_a_journal(tiny_config, tmp_path, refused):
    arguments = "simulate", tiny_config, "--count", 2, "--out", tmp_path
    assert run_jointnet(*arguments) == 0
    (tmp_path / JOURNAL_FILENAME).unlink()
    assert "for this input" in refused(*arguments, f"--data.test={SPEECH_DIRECTORY / 'test.csv'}")
    assert run_jointnet(*arguments) == 0
