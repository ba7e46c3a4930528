import shutil

import pytest

from jointnet.data import Corpus, DataSettings
from tests.data.helpers import write_noise, write_table
from tests.helpers import SPEECH_DIRECTORY


def list_names(corpus, split):
    return [clip.name for clip in corpus.get_clips(split)]


def list_stems(corpus, split):
    return {clip.files[0].stem for clip in corpus.get_clips(split)}


@pytest.fixture(scope="module")
def meetings(tmp_path_factory):
    """Six meetings on two devices, each with three utterances of 0.2, 0.3 and 0.4 s."""
    directory = tmp_path_factory.mktemp("meetings")
    rows = ["audio,speaker,text,start,end"]
    for meeting in range(6):
        for device in range(2):
            path = write_noise(directory / f"m{meeting}_d{device}.wav", 1.5, 2 * meeting + device, channel_count=4)
            rows += [f"{path},ana,word{meeting}{index},{index / 2},{0.6 * index + 0.2}" for index in range(3)]
    return write_table(directory, "\n".join(rows))


def test_default_split_holds_out_speakers():
    corpus = Corpus(DataSettings(train=str(SPEECH_DIRECTORY / "train.csv")))
    train, valid = ({clip.talkers[0].speaker for clip in corpus.get_clips(split)} for split in ("train", "valid"))
    assert (len(train), len(valid), train & valid) == (58, 6, set())


def test_default_split_holds_out_a_recording_on_all_devices(meetings):
    corpus = Corpus(DataSettings(train=str(meetings)))
    (meeting,) = {stem[:2] for stem in list_stems(corpus, "valid")}
    assert len(corpus.get_clips("valid")) == 6
    assert not any(stem.startswith(meeting) for stem in list_stems(corpus, "train"))


def test_default_split_of_one_recording_holds_out_an_utterance_on_all_devices(meetings, tmp_path, caplog):
    path = write_table(tmp_path, "\n".join(meetings.read_text().splitlines()[:7]))
    corpus = Corpus(DataSettings(train=str(path)))
    train, valid = ([clip.talkers[0].text for clip in corpus.get_clips(split)] for split in ("train", "valid"))
    assert (len(train), len(valid), set(train) & set(valid)) == (4, 2, set())
    assert "is one recording" in caplog.text


def test_default_split_ignores_training_settings(meetings):
    common = {"train": [str(meetings), str(SPEECH_DIRECTORY / "valid.csv")], "test_scenes": {"talkers": 2}}
    expected = list_names(Corpus(DataSettings(**common)), "test")
    for settings in ({"max_seconds": 0.35}, {"scenes": {"talkers": 1}}, {"batch_seconds": 3}):
        assert list_names(Corpus(DataSettings(**common, **settings)), "test") == expected


def test_corpus_warns_about_recordings_in_two_splits(meetings, tmp_path, caplog):
    shutil.copy(meetings.parent / "m0_d0.wav", tmp_path / "copy.wav")
    shutil.copy(meetings.parent / "m0_d0.array.json", tmp_path / "copy.array.json")
    write_noise(tmp_path / "new.wav", 1.5, seed=99, channel_count=4)
    test_table = write_table(tmp_path, "audio\ncopy.wav\nnew.wav")
    Corpus(DataSettings(train=str(meetings), test=str(test_table))).make_training_batches(0)
    assert "data.test: the recordings of 1 of its 2 utterances (copy-0) are also in data.train" in caplog.text


def test_corpus_warns_about_speakers_in_two_splits(audio_directory, caplog):
    train = write_table(audio_directory, "audio,speaker\ntwo.wav,ana", name="train.csv")
    valid = write_table(audio_directory, "audio,speaker\none é.wav,ana", name="valid.csv")
    Corpus(DataSettings(train=str(train), valid=str(valid), scenes={"talkers": 1})).make_training_batches(0)
    assert "data.valid: 1 of its 1 speakers (ana) are also in data.train" in caplog.text


def test_corpus_accepts_disjoint_splits_silently(caplog):
    Corpus(
        DataSettings(**{split: str(SPEECH_DIRECTORY / f"{split}.csv") for split in ("train", "valid", "test")})
    ).make_training_batches(0)
    assert not caplog.records


def test_held_out_scores_each_utterance_once_across_tables(audio_directory):
    header = "audio,speaker,text,start,end\n"
    first = write_table(audio_directory, f"{header}room.wav,a,x,0,1\nroom.wav,a,y,2,3", name="first.csv")
    second = write_table(audio_directory, f"{header}room.wav,a,x,0,1\nroom.wav,a,y,2,3\nroom.wav,b,z,2.5,4")
    batches = Corpus(DataSettings(test=[str(first), str(second)])).make_held_out_batches("test")
    assert sorted(talker.text for batch in batches.examples for clip in batch for talker in clip.talkers) == ["x", "y"]
    assert list(batches.unscored.values()) == ["shares an utterance with an earlier example"]
