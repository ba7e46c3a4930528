import shutil

import numpy as np
import pytest

from jointnet.data import Corpus, DataSettings
from jointnet.data.noise_files import NoiseFiles
from jointnet.data.table import read_table
from tests.data.helpers import CPU, corrupt_file, truncate_file, write_noise, write_table
from tests.helpers import SPEECH_DIRECTORY


def write_flac_table(directory, channel_count):
    """Five files of 2 s, each with its own speaker and its stem as its text, in table.csv and cuts.jsonl.gz."""
    paths = [write_noise(directory / f"f{index}.flac", 2, index, channel_count) for index in range(5)]
    rows = "".join(f"{path.name},{path.stem},{path.stem}\n" for path in paths)
    read_table(write_table(directory, f"audio,speaker,text\n{rows}")).to_file(directory / "cuts.jsonl.gz")


def test_held_out_scenes_ignore_the_seed():
    corpus = Corpus(DataSettings(train=str(SPEECH_DIRECTORY / "train.csv")))
    assert len({corpus.make_scenes("valid", seed).sample_scene(3).acoustics.rt60 for seed in (0, 1)}) == 1
    assert len({corpus.make_scenes("train", seed).sample_scene(3).acoustics.rt60 for seed in (0, 1)}) == 2


def test_held_out_simulates_from_mono_files_and_keeps_array_recordings(audio_directory):
    path = write_table(audio_directory, "audio,speaker\nroom.wav,a\ntwo.wav,b")
    batches = Corpus(
        DataSettings(test=str(path), test_count=1, scenes={"talkers": 1, "mics": 3})
    ).make_held_out_batches("test")
    assert [batches[index].to(CPU).waveform.shape[:2] for index in range(len(batches))] == [(1, 4), (1, 3)]


def test_first_validation_batches_are_a_fixed_sample():
    settings = DataSettings(
        valid=str(SPEECH_DIRECTORY / "valid.csv"), valid_count=60, batch_seconds=0.1, scenes={"talkers": 1}
    )
    first_run, second_run = (
        [batch[0].seconds for batch in Corpus(settings).make_held_out_batches("valid").examples] for _ in "12"
    )
    assert first_run == second_run
    assert min(first_run[:15]) < np.quantile(first_run, 0.3) < np.quantile(first_run, 0.7) < max(first_run[:15])


@pytest.mark.parametrize(
    ("option", "message"),
    [("--data.max_seconds=601", "less than or equal to 600"), ("--model.localizer.talkers=12", "the limit is 8")],
)
def test_train_rejects_settings_past_the_limits(tiny_config, tmp_path, refused, option, message):
    assert message in refused("train", tiny_config, option, "--out", tmp_path)


def test_train_rejects_an_example_with_too_many_talkers(audio_directory, tiny_config, tmp_path, refused):
    rows = "".join(f"\nroom.wav,s{index},0,hi" for index in range(9))
    options = (
        f"--data.train={write_table(audio_directory, 'audio,speaker,azimuth,text' + rows)}",
        "--model.localizer=null",
    )
    assert "the limit is 8" in refused("train", tiny_config, *options, "--out", tmp_path)


def test_train_rejects_a_test_example_that_is_too_long(audio_directory, tiny_config, tmp_path, refused, monkeypatch):
    monkeypatch.setattr("jointnet.data.corpus.MAX_EXAMPLE_SECONDS", 3)
    path = write_table(audio_directory, "audio\nroom.wav")
    assert "room-0: longer than 3 s" in refused("train", tiny_config, f"--data.test={path}", "--out", tmp_path)


@pytest.mark.parametrize("channel_count", [1, 4])
@pytest.mark.parametrize("damage", [truncate_file, corrupt_file])
@pytest.mark.parametrize("batch_seconds", [2, 6])
def test_training_skips_damaged_audio_deterministically(tmp_path, caplog, channel_count, damage, batch_seconds):
    write_flac_table(tmp_path, channel_count)
    damage(tmp_path / "f2.flac")
    scenes = {"talkers": 1, "mics": 2, "rt60": 0}
    settings = DataSettings(
        train=str(tmp_path), valid=str(SPEECH_DIRECTORY / "valid.csv"), scenes=scenes, batch_seconds=batch_seconds
    )
    batches = Corpus(settings).make_training_batches(0)
    texts = [batches[index].labels.texts for index in range(30)]
    assert {text for batch_texts in texts for (text,) in batch_texts} == {"f0", "f1", "f3", "f4"}
    assert caplog.text.count("Skipping damaged audio (1 so far") == caplog.text.count("f2.flac") == 1
    resumed_batches = Corpus(settings).make_training_batches(0)
    assert [resumed_batches[index].labels.texts for index in reversed(range(30))] == texts[::-1]


@pytest.mark.parametrize("damage", [truncate_file, corrupt_file])
@pytest.mark.parametrize("source", ["table.csv", "cuts.jsonl.gz"])
def test_held_out_counts_damaged_recordings_as_unscored(tmp_path, damage, source):
    write_flac_table(tmp_path, channel_count=4)
    damage(tmp_path / "f2.flac")
    batches = Corpus(DataSettings(test=str(tmp_path / source))).make_held_out_batches("test")
    assert batches[0].to(CPU).names == ["f0-0", "f1-0", "f3-0", "f4-0"]
    (reason,) = batches.unscored.values()
    assert "f2.flac" in reason


def test_held_out_counts_scenes_with_damaged_speech_as_unscored(tmp_path):
    write_flac_table(tmp_path, channel_count=1)
    corrupt_file(tmp_path / "f2.flac")
    batches = Corpus(DataSettings(test=str(tmp_path), test_count=20, scenes={"talkers": 1})).make_held_out_batches(
        "test"
    )
    assert 0 < len(batches.unscored) == 20 - sum(map(len, batches.examples))


def test_fingerprint_survives_a_move_and_follows_the_table(tmp_path):
    def compute_fingerprint(directory):
        return Corpus(DataSettings(train=str(directory / "table.csv"), noise=str(directory))).compute_fingerprint()

    (tmp_path / "a" / "project").mkdir(parents=True)
    write_flac_table(tmp_path / "a" / "project", channel_count=4)
    expected = compute_fingerprint(tmp_path / "a" / "project")
    moved_directory = shutil.move(tmp_path / "a", tmp_path / "b") / "project"
    assert compute_fingerprint(moved_directory) == expected
    write_table(moved_directory, (moved_directory / "table.csv").read_text().replace(",f3\n", ",other\n"))
    actual = compute_fingerprint(moved_directory)
    assert [key for key in expected if actual[key] != expected[key]] == ["data.train[0] (table.csv)"]


def test_noise_files_skip_hidden_and_damaged_files(tmp_path, caplog):
    path = write_noise(tmp_path / "fan.wav", 1, seed=0)
    for name in ("._fan.wav", "page.wav", "notes.txt"):
        (tmp_path / name).write_bytes(b"\0\5\x16\7" + bytes(100))
    assert NoiseFiles(tmp_path).durations == [(path, 1)]
    assert "leaving out 1 file(s)" in caplog.text
