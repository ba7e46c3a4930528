import csv
import math
import unicodedata

import lhotse
import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st

from jointnet.data.clips import load_clip_set, load_clips
from jointnet.data.recordings import Recordings
from jointnet.data.table import OPTIONAL_COLUMNS, read_table
from jointnet.evaluate.metrics import compute_si_sdr
from jointnet.utils.errors import UserError
from tests.data.helpers import CPU, summarize_clips, truncate_file, write_noise, write_table
from tests.helpers import SPEECH_DIRECTORY, SQUARE, run_jointnet, simulate_anechoic

COLUMNS = "audio", *OPTIONAL_COLUMNS
PLAIN_TABLE = 'audio,speaker,text,start,end\none é.wav,a,"Hello, you",0.5,1.5\ntwo.wav,007,,,\n'
ARRAY_TABLE = """audio,speaker,text,start,end,azimuth
room.wav,a,later,1.6,2,30
room.wav,a,first,0.5,1.5,30
room.wav,b,reply,1,1.8,-160
room.wav,b,alone,3,4,
"""
CELLS = st.sampled_from(
    ["two.wav", "room.wav", "gone.wav", "", "0", "0,5", "1.5", "-1", "1e999", "nan", '"', "é", "\0", "."]
)


@pytest.mark.parametrize(
    "text",
    [
        PLAIN_TABLE,
        PLAIN_TABLE.replace("Hello, you", "Hello,\nyou"),
        unicodedata.normalize("NFD", PLAIN_TABLE),
        "\ufeff" + PLAIN_TABLE.replace("\n", "\r\n"),
        "\nAudio; Speaker ;TEXT;Start;End;\n;;;;\none é.wav;a;Hello, you;0,5;1,5;\n\ntwo.wav;007\n",
        "end\taudio\tnotes\tspeaker\ttext\tstart\n1.5\tone é.wav\tx\ta\t Hello,  you \t.5\n\ttwo.wav\t\t007\t\t\n",
    ],
)
def test_table_accepts_spreadsheet_dialects(audio_directory, text):
    expected = [("one é.wav", 0.5, 1.0, [("a", "Hello, you")]), ("two.wav", 0, 2.0, [("007", None)])]
    assert summarize_clips(load_clips([write_table(audio_directory, text)])) == expected


@given(st.text(st.characters(exclude_categories=["Cs", "Cc"])), st.sampled_from(",;\t"))
@example("\ufffd", ",")
@example('"yes", she said', "\t")
def test_table_preserves_any_text(audio_directory, text, delimiter):
    with (audio_directory / "any.csv").open("w", newline="", encoding="utf-8") as file:
        csv.writer(file, delimiter=delimiter).writerows([["audio", "text"], ["two.wav", text]])
    assert load_clips([audio_directory / "any.csv"])[0].talkers[0].text == (" ".join(text.split()) or None)


def test_tsv_keeps_unbalanced_quotes_as_text(audio_directory):
    texts = ['"good morning', "to all", 'of you"', '"yes" he said']
    rows = "".join(f"two.wav\t{text}\t{index / 2}\t{index / 2 + 0.5}\n" for index, text in enumerate(texts))
    clips = load_clips([write_table(audio_directory, f"audio\ttext\tstart\tend\n{rows}")])
    assert [clip.talkers[0].text for clip in clips] == texts


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("file,text\ntwo.wav,hi", "column 'audio' is missing"),
        ("My recordings\naudio,text\ntwo.wav,hi", "column 'audio' is missing.*my recordings"),
        ("", "column 'audio' is missing"),
        ("audio,text\n", "no rows"),
        ("audio,text,Text\ntwo.wav,a,b", "'text' appears twice"),
        ("audio,text\ntwo.wav,hi\ngone.wav,hi", "line 3.*gone.wav: no such audio file"),
        ("audio\npage.wav", "line 2.*page.wav: not readable as audio"),
        ("audio,text\n,hi", "line 2: the 'audio' cell is empty"),
        ("audio,text\ntwo.wav,well, hi", "line 2: has more cells"),
        ('audio,text\ntwo.wav,"hi\ntwo.wav,there', "line 2.*quotation marks"),
        ('audio,text\ntwo.wav,"hi\ndual.wav,there"', "line 2: a quoted cell runs on to line 3"),
        ("audio,start\ntwo.wav,0:01", "start is '0:01'"),
        ("audio,start,end\ntwo.wav,500,1500", "lasts 2.00 s"),
        ("audio,start,end\ntwo.wav,1,0.5", "with start first"),
        ("audio,speaker\ntwo.wav,Ben\ntwo.wav,ben", "line 3: speaker 'ben' is nearly 'Ben'"),
        ("audio\nunknown.wav", "array is not known.*convert it to mono"),
        ("audio,speaker,text\nroom.wav,a,yes\nroom.wav,a,no", "line 3: .* of line 2, but another text"),
        ("audio,speaker,start,end\ntwo.wav,a,0,0.6\ntwo.wav,b,0.1,0.7", "lines 2, 3 overlap on a file with 1 channel"),
        ("audio,start,end\ntwo.wav,0,0.6\ntwo.wav,0.1,0.7", "lines 2, 3 overlap on a file with 1 channel"),
    ],
)
def test_read_table_rejects_bad_input_by_line(audio_directory, text, message):
    with pytest.raises(UserError, match=message):
        read_table(write_table(audio_directory, text))


@given(
    st.permutations(COLUMNS),
    st.lists(st.lists(CELLS | st.text(max_size=3), max_size=7), max_size=3),
    st.sampled_from(",;\t"),
)
@example(COLUMNS, [["two\0.wav"]], ",")
@example(COLUMNS, [["x" * 300]], ",")
@example(COLUMNS, [["é" * 300]], ",")
def test_table_is_read_or_rejected_by_name(audio_directory, header, rows, delimiter):
    path = write_table(audio_directory, "\n".join(delimiter.join(cells) for cells in [header, *rows]))
    try:
        clips = load_clips([path])
    except UserError as error:
        assert str(path) in str(error)
    else:
        assert all(clip.files[0].is_file() and clip.start >= 0 < clip.seconds for clip in clips)


def test_table_normalizes_unicode_speaker_names(audio_directory):
    clips = load_clips([write_table(audio_directory, "audio,speaker\ntwo.wav,Zo\u00eb\ndual.wav,Zoe\u0308")])
    assert [clip.talkers[0].speaker for clip in clips] == ["Zo\u00eb"] * 2


def test_read_table_rejects_other_encodings(audio_directory):
    with pytest.raises(UserError, match="CSV UTF-8"):
        read_table(write_table(audio_directory, PLAIN_TABLE, "cp1252"))


def test_prepare_groups_overlapping_rows_of_an_array_recording(audio_directory, tmp_path):
    assert run_jointnet("prepare", "table", write_table(audio_directory, ARRAY_TABLE), "--out", tmp_path) == 0
    clips = load_clips([tmp_path])
    expected = [("room.wav", 0.5, 1.5, [("a", "first later"), ("b", "reply")]), ("room.wav", 3, 1, [("b", "alone")])]
    assert summarize_clips(clips) == expected
    batch = Recordings(clips, 0).load(clips).to(CPU)
    assert (
        compute_si_sdr(batch.waveform[0], simulate_anechoic([30, 200], SQUARE, seconds=4)[0][:, 8000:32000]).min() > 40
    )
    assert batch.labels.azimuth[0].tolist() == pytest.approx([math.radians(30), math.radians(200)])
    assert batch.labels.has_azimuth.tolist() == [True, False]
    assert batch.labels.counts.tolist() == [2, 1]
    lhotse.validate(lhotse.load_manifest(tmp_path / "cuts.jsonl.gz"), read_data=True)
    starts = [supervision.start for supervision in lhotse.load_manifest(tmp_path / "supervisions.jsonl.gz")]
    assert starts == pytest.approx([0.5, 1, 1.6, 3])


def test_lhotse_reads_the_same_audio_from_an_opus_cut():
    cut = read_table(SPEECH_DIRECTORY / "valid.csv")[5]
    expected = torch.from_numpy(cut.load_audio())
    assert compute_si_sdr(load_clips([SPEECH_DIRECTORY / "valid.csv"])[5].read(), expected - expected.mean()) > 30


@pytest.mark.parametrize("array", [None, "respeaker_usb_4_mic_array"])
def test_table_reads_identical_channels_as_mono(audio_directory, array):
    mono_clip, dual_clip = load_clips([write_table(audio_directory, "audio\ntwo.wav\ndual.wav")], array)
    assert dual_clip.geometry is None
    assert dual_clip.read().equal(mono_clip.read())


@pytest.mark.parametrize("speaker", ["a", ""])
def test_table_ignores_a_duplicate_row(audio_directory, caplog, speaker):
    text = f"audio,speaker,text,end\nroom.wav,{speaker},good day,\n./room.wav,{speaker},Good  day,4"
    clip_set = load_clip_set(write_table(audio_directory, text))
    assert [[talker.text for talker in clip.talkers] for clip in clip_set.clips] == [["good day"]]
    assert clip_set.skipped == {}
    assert "line 3 (as line 2)" in caplog.text


def test_table_leaves_out_cross_talk_on_a_mono_file(audio_directory):
    rows = "two.wav,a,0,0.6\ntwo.wav,b,0.4,1\ntwo.wav,a,0.98,1.5\ntwo.wav,a,1.3,2"
    clip_set = load_clip_set(write_table(audio_directory, f"audio,speaker,start,end\n{rows}"))
    assert [clip.start for clip in clip_set.clips] == [0.98, 1.3]
    assert list(clip_set.skipped) == ["table.csv, line 2", "table.csv, line 3"]


def test_read_table_warns_about_an_unused_array(audio_directory, caplog):
    read_table(write_table(audio_directory, "audio\ntwo.wav"), "libricss")
    assert "--array has no effect" in caplog.text


def test_read_table_names_all_unusable_files(audio_directory):
    path = write_table(audio_directory, "audio\ngone1.wav\ntwo.wav\npage.wav\ngone2.wav")
    with pytest.raises(UserError, match=r"line 2: gone1.wav.*line 4: page.wav.*line 5: gone2.wav.*--partial"):
        read_table(path)
    assert [cut.id for cut in read_table(path, partial=True)] == ["two-0"]


@pytest.mark.parametrize("name", ["cut.wav", "cut.flac"])
def test_table_keeps_only_the_complete_rows_of_a_truncated_file(tmp_path, caplog, name):
    truncate_file(write_noise(tmp_path / name, 4, seed=0))
    clip_set = load_clip_set(write_table(tmp_path, f"audio,speaker,start,end\n{name},a,0,1\n{name},a,1,3\n{name},a,,"))
    assert [(clip.start, clip.seconds) for clip in clip_set.clips] == [(0, 1)]
    assert list(clip_set.skipped) == ["table.csv, line 3", "table.csv, line 4"]
    assert f"leaving out 2 row(s) without usable audio: line 3: {name}: truncated" in caplog.text
