"""Chunked recordings, one file per channel, and the HTML page."""

import json
import math
import subprocess
import sys
from functools import partial
from html.parser import HTMLParser

import numpy as np
import pytest
import soundfile as sf
import torch
from hypothesis import given
from hypothesis import strategies as st

import jointnet
from jointnet.evaluate.metrics import compute_si_sdr
from jointnet.inference.chunking import split_recording
from jointnet.inference.diarization import cluster_speakers
from jointnet.inference.model import InferenceModel
from jointnet.inference.recording import open_recording
from jointnet.inference.speaker_streams import ChunkStream
from jointnet.inference.transcript_page import render_html
from jointnet.io.channel_files import get_recording_name, group_channels
from jointnet.model import Description
from tests.helpers import RING, SQUARE, compute_azimuth_error, load_speech, run_jointnet, simulate_anechoic, write_wav

ANGLES = [10, 55, 100, 145, 190, 235, 280, 325]


@pytest.fixture(scope="module")
def model():
    return jointnet.load("an4")


@pytest.fixture(scope="module")
def meeting():
    """Eight talkers in turn, each for 4 s and overlapping the previous by 1 s; after a pause, the first again."""
    sources = np.zeros((8, 36 * 16000))
    for talker, start in [*((talker, 3 * talker) for talker in range(8)), (0, 31)]:
        sources[talker, start * 16000 : (start + 4) * 16000] = load_speech(talker, 4)
    return simulate_anechoic(ANGLES, RING, noise=0.05, sources=sources)


def test_diarization_keeps_eight_labels_through_overlaps_and_pauses(meeting):
    transcript = jointnet.load("any_array").transcribe(meeting[0], RING, recognizer=False)
    assert [segment["speaker"][-1] for segment in transcript] == list("012345670")
    assert compute_azimuth_error([segment["azimuth"] for segment in transcript], [*ANGLES, 10]).max() < 3
    assert [segment["start_time"] for segment in transcript] == pytest.approx([*range(0, 24, 3), 31], abs=0.6)
    assert [segment["end_time"] for segment in transcript] == pytest.approx([*range(4, 28, 3), 35], abs=0.6)
    for talker, image in enumerate(meeting[1][:, 0]):
        assert compute_si_sdr(transcript.waveforms[f"audio.speaker{talker}.wav"], image) > 8


@pytest.mark.parametrize("talker_count", [1, 5, 8])
def test_diarization_returns_given_speaker_count(model, meeting, talker_count):
    transcript = model.transcribe(meeting[0][:, : 21 * 16000], RING, talkers=talker_count, recognizer=False)
    assert len({segment["speaker"] for segment in transcript}) == len(transcript.waveforms) == talker_count


def test_chunk_crossfade_reconstructs_input(tmp_path):
    source = torch.tensor(0.05 * load_speech(0, 47.3), dtype=torch.float32)
    transcript = InferenceModel(Description()).transcribe(source)
    torch.testing.assert_close(transcript.waveforms["audio.speaker0.wav"], source - source.mean(), atol=1e-5, rtol=0)
    assert [segment["end_time"] for segment in transcript][:-1] == [segment["start_time"] for segment in transcript][1:]
    transcript.save(tmp_path)
    np.testing.assert_allclose(sf.read(tmp_path / "audio.speaker0.wav")[0], source - source.mean(), atol=1e-4)


def test_chunk_boundaries_neither_drop_nor_repeat_words(model, real_data):
    rows = [line.split(",") for line in (real_data / "an4" / "train.csv").read_text().splitlines()[1:12]]
    source = np.concatenate([np.pad(sf.read(real_data / "an4" / row[0])[0], (0, 16000)) for row in rows])
    for offset_seconds in (0, 1.3, 2.9):
        mixture = simulate_anechoic(
            [70], SQUARE, sources=[np.pad(source / source.std(), (round(offset_seconds * 16000), 0))], noise=0.05
        )[0]
        assert len(open_recording(mixture, SQUARE).chunks) > 3
        transcript = model.transcribe(mixture, SQUARE)
        assert " ".join(segment["words"] for segment in transcript) == " ".join(row[2] for row in rows).lower()


@given(st.integers(0, 10**8))
def test_split_recording_covers_every_sample_once(sample_count):
    chunks = split_recording(sample_count)
    assert [chunk.output_range.start for chunk in chunks] == [0, *(chunk.output_range.stop for chunk in chunks[:-1])]
    assert chunks[-1].output_range.stop == chunks[-1].padded_range.stop == sample_count
    assert all(chunk.padded_range.start <= chunk.output_range.start for chunk in chunks)
    assert all(len(chunk.padded_range) <= 20 * 16000 for chunk in chunks)


@given(st.lists(st.lists(st.floats(0, 6.28), max_size=3), max_size=25), st.sampled_from([None, 3, 8]))
def test_cluster_speakers_assigns_each_stream_once_and_one_per_chunk(angles, speaker_count):
    streams_by_chunk = [
        [
            ChunkStream(None, (0,), range(index, index + 1), index, [1.0], [angle], [True], False)
            for angle in chunk_angles
        ]
        for index, chunk_angles in enumerate(angles)
    ]
    speakers = cluster_speakers(streams_by_chunk, speaker_count)
    streams = [stream for chunk_streams in streams_by_chunk for stream in chunk_streams]
    assert sorted(id(stream) for speaker in speakers for stream in speaker) == sorted(map(id, streams))
    assert all(len({stream.start_frame for stream in speaker}) == len(speaker) for speaker in speakers)
    assert len(speakers) == min(speaker_count, len(streams)) if speaker_count else len(speakers) <= 8


def test_cluster_speakers_follows_moving_speaker():
    steps = [np.linspace(index, index + 1, 5) % math.tau for index in range(9)]
    streams_by_chunk = [
        [ChunkStream(None, (0,), range(index, index + 1), index, [], list(step), [True] * 5, True)]
        for index, step in enumerate(steps)
    ]
    assert len(cluster_speakers(streams_by_chunk, None)) == 1


def test_channel_failing_midway_is_logged_once_and_masked(model, meeting, caplog):
    mixture = meeting[0].clone()
    mixture[0, 160000:] = 0
    assert len(model.transcribe(mixture, RING, recognizer=False).waveforms) == 8
    assert caplog.text.count("leaving out channel 0") == 1


def test_channel_files_match_multichannel_file(tmp_path, refused, caplog):
    mixture = simulate_anechoic([40, 200], SQUARE, seconds=3, noise=0.1)[0]
    (tmp_path / "talk.array.json").write_text(json.dumps({"positions": SQUARE.tolist()}))
    paths = [write_wav(tmp_path / f"talk.CH{channel}.wav", source) for channel, source in enumerate(mixture, 8)]

    def transcribe_files(*paths):
        output_directory = tmp_path / f"out{len(paths)}"
        assert run_jointnet("transcribe", *paths, "--model", "an4", "--out", output_directory) == 0
        return json.loads((output_directory / "talk.json").read_text())

    expected = transcribe_files(write_wav(tmp_path / "talk.wav", mixture))
    assert transcribe_files(*sorted(paths)) == expected
    write_wav(paths[1], mixture[1, :-1600])
    assert transcribe_files(*paths) == transcribe_files(write_wav(tmp_path / "talk.wav", mixture[:, :-1600]))
    write_wav(paths[1], mixture[1, :16000])
    assert compute_azimuth_error([segment["azimuth"] for segment in transcribe_files(*paths)], [40, 200]).max() < 4
    assert "talk.CH9.wav: left out, as it ends 2.0 s before" in caplog.text
    assert "no file for channel 9" in refused("transcribe", paths[0], *paths[2:], "--out", tmp_path)
    assert "has 3 channels, but the array has 4" in refused(
        "transcribe", *paths[:3], "--model=any_array", "--out", tmp_path
    )
    write_wav(paths[1], mixture[1], rate=8000)
    assert "talk.CH9.wav: is at 8000 Hz" in refused("transcribe", *paths, "--out", tmp_path)


@pytest.mark.parametrize("thread_count", [1, 2, 5])
@pytest.mark.parametrize("rate", [8000, 16000, 44100, 48000])
def test_open_recording_reads_identical_samples_from_any_layout(tmp_path, request, rate, thread_count):
    request.addfinalizer(partial(torch.set_num_threads, torch.get_num_threads()))
    torch.set_num_threads(thread_count)
    mixture = 0.1 * torch.randn(4, 100_000) + 0.01
    paths = [write_wav(tmp_path / f"talk.CH{channel}.wav", source, rate) for channel, source in enumerate(mixture)]
    inputs = mixture, paths, write_wav(tmp_path / "talk.wav", mixture, rate)
    in_memory, *from_files = (open_recording(audio, SQUARE, rate).reader(0, 20) for audio in inputs)
    assert all(torch.equal(waveform, in_memory) for waveform in from_files)


def test_group_channels_groups_by_file_name(tmp_path):
    names = ["ES2004a.Array1-01", "ES2004a.Array1-02", "ES2004a.Array2-01", "lunch1", "mic 1", "mic 2", "solo"]
    groups = group_channels([write_wav(tmp_path / f"{name}.wav", np.zeros(9)) for name in names])
    expected = [("ES2004a.Array1", 2), ("ES2004a.Array2", 1), ("lunch", 1), (tmp_path.name, 2), ("solo", 1)]
    assert [(get_recording_name(group[0]), len(group)) for group in groups] == expected


def test_render_html_escapes_text_and_plots_trajectory():
    class TagCollector(HTMLParser):
        def handle_starttag(self, tag, attributes):
            tags.append((tag, dict(attributes)))

    segment = {"speaker": "speaker0", "start_time": 5, "end_time": 6, "words": "<b>hi</b>", "azimuth": 90}
    segment["audio"] = 'a "#1".wav'
    tags = []
    page = render_html("<i>", 10, [segment], {"speaker0": [(5, 90)]})
    TagCollector().feed(page)
    assert not {"b", "i"} & {tag for tag, _ in tags}
    assert [attributes["src"] for tag, attributes in tags if tag == "audio"] == ["./a%20%22%231%22.wav"]
    assert '"M460 202h0"' in page
    assert '"M460.0 0h92.0"' in page


@pytest.mark.slow
def test_transcribe_peak_memory_is_independent_of_duration(meeting, tmp_path):
    peaks = []
    for minutes in (2, 60):
        with sf.SoundFile(path := tmp_path / "long.wav", "w", 16000, 7) as file:
            for _ in range(minutes * 2):
                file.write(meeting[0][:, :480000].T.numpy())
        argv = ["transcribe", str(path), "--array=libricss", "--model=an4", f"--out={tmp_path}"]
        program = f"from jointnet.cli import main; main({argv}); print(open('/proc/self/status').read())"
        status = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True).stdout
        peaks.append(int(status.partition("VmHWM:")[2].split()[0]))
    segments = json.loads((tmp_path / "long.json").read_text())
    assert (len({segment["speaker"] for segment in segments}), round(segments[-1]["start_time"] / 60)) == (8, 60)
    assert peaks[1] <= 1.25 * peaks[0]
