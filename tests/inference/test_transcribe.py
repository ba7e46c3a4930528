"""`transcribe` on short recordings, from Python and from the command line."""

import json

import meeteval
import numpy as np
import pytest
import soundfile as sf
import torch
from scipy.signal import resample_poly

import jointnet
from jointnet.evaluate.metrics import compute_si_sdr, count_word_errors
from jointnet.inference.speaker_streams import scale_to_mixture
from jointnet.inference.vad import compute_envelope, find_speech_spans, is_near_speech_level
from jointnet.utils.errors import UserError
from tests.helpers import RING, SQUARE, compute_azimuth_error, load_speech, run_jointnet, simulate_anechoic, write_wav

SEGMENT_KEYS = {"session_id", "speaker", "start_time", "end_time", "words", "azimuth", "audio", "timed_words"}


@pytest.fixture(scope="module")
def model():
    return jointnet.load("an4")


@pytest.fixture(scope="module")
def scene():
    return simulate_anechoic([40, 200], RING, seconds=3, noise=0.1)


@pytest.fixture
def audio_path(scene, tmp_path):
    return write_wav(tmp_path / "réunion 1.wav", scene[0])


def get_azimuths(transcript):
    return sorted({segment["azimuth"] for segment in transcript})


def test_transcribe_writes_seglst_and_speaker_audio(model, scene, audio_path, tmp_path):
    output_directory = tmp_path / "out"
    output_directory.mkdir()
    (output_directory / "earlier.json").write_text("[]")
    assert (
        run_jointnet("transcribe", audio_path, "--array", "libricss", "--model", "an4", "--out", output_directory) == 0
    )
    segments = json.loads((output_directory / "réunion 1.json").read_text(encoding="utf-8"))
    assert segments == model.transcribe(audio_path, "libricss")
    assert len(meeteval.io.SegLST.load(output_directory / "réunion 1.json")) == len(segments)
    assert (output_directory / "earlier.json").exists()
    assert compute_azimuth_error(get_azimuths(segments), [40, 200]).max() < 3
    for segment in segments:
        assert segment.keys() == SEGMENT_KEYS
        assert 0 <= segment["start_time"] < segment["end_time"] <= 3
        waveform, rate = sf.read(output_directory / segment["audio"], dtype="float32")
        image = scene[1][int(segment["azimuth"] > 100), 0]
        assert (rate, waveform.shape) == (16000, (48000,))
        assert compute_si_sdr(torch.tensor(waveform), image) > 8
        assert waveform.std() == pytest.approx(image.std().item(), rel=0.15)


def test_transcribe_reads_channel_order_from_adjacent_array_file(model, scene, tmp_path):
    path = write_wav(tmp_path / "a.b.wav", torch.cat([torch.zeros(1, 48000), scene[0].flip(0)]))
    (tmp_path / "a.b.array.json").write_text(
        json.dumps({"positions": RING.tolist(), "channels": [7, 6, 5, 4, 3, 2, 1]})
    )
    assert get_azimuths(model.transcribe(path)) == get_azimuths(model.transcribe(scene[0].numpy(), RING))


@pytest.mark.parametrize("talker_count", [1, 2, 3])
def test_transcribe_returns_given_talker_count_without_recognizer(audio_path, tmp_path, talker_count):
    options = ["--talkers", talker_count, "--recognizer", "none", "--array", "libricss"]
    assert run_jointnet("transcribe", audio_path, *options, "--out", tmp_path) == 0
    segments = json.loads((tmp_path / "réunion 1.json").read_text(encoding="utf-8"))
    assert len({segment["speaker"] for segment in segments}) == talker_count
    assert {segment["words"] for segment in segments} == {""}


def test_transcribe_uses_recognizer_of_other_model(audio_path, tiny_run, model, tmp_path):
    options = ["--array", "libricss", "--model", "an4", "--recognizer", tiny_run]
    assert run_jointnet("transcribe", audio_path, *options, "--out", tmp_path) == 0
    segments = json.loads((tmp_path / "réunion 1.json").read_text(encoding="utf-8"))
    assert segments == model.transcribe(audio_path, RING, recognizer=jointnet.load(tiny_run).recognizer)
    assert segments != model.transcribe(audio_path, RING)


@pytest.mark.parametrize(
    "audio",
    [
        np.zeros((7, 16000)),
        np.full((7, 16000), 0.1),
        np.zeros((7, 0)),
        1e-3 * np.random.default_rng(0).normal(size=(7, 48000)),
    ],
    ids=["zeros", "offset", "empty", "hiss"],
)
def test_transcribe_returns_no_segments_for_silence(audio, tmp_path):
    assert (
        run_jointnet("transcribe", write_wav(tmp_path / "a.wav", audio), "--array", "libricss", "--out", tmp_path) == 0
    )
    assert json.loads((tmp_path / "a.json").read_text()) == []


@pytest.mark.parametrize("gain", [1e-4, 32768])
def test_transcribe_is_gain_invariant_and_does_not_clip(model, scene, gain):
    unscaled = model.transcribe(scene[0], RING)
    scaled = model.transcribe(scene[0] * gain, RING)
    assert [segment["words"] for segment in scaled] == [segment["words"] for segment in unscaled]
    assert get_azimuths(scaled) == pytest.approx(get_azimuths(unscaled), abs=0.02)
    assert all(waveform.abs().max() < 1 for waveform in scaled.waveforms.values())


def test_transcribe_resamples_input(model, scene):
    transcript = model.transcribe(resample_poly(scene[0], 3, 1, axis=1), RING, sample_rate=48000)
    assert get_azimuths(transcript) == pytest.approx(get_azimuths(model.transcribe(scene[0], RING)), abs=0.5)


def test_transcribe_logs_and_masks_faulty_channels(model, scene, caplog):
    mixture = scene[0].clone()
    mixture[5] = torch.randn(48000) * mixture.std()
    mixture[0] = 0
    mixture[2] /= 32
    transcript = model.transcribe(mixture, RING)
    working_mics = [1, 3, 4, 6]
    assert "channel 0 (silent), channel 2 (30 dB too quiet), channel 5 (noise only)" in caplog.text
    assert get_azimuths(transcript) == pytest.approx(
        get_azimuths(model.transcribe(mixture[working_mics], RING[working_mics])), abs=0.02
    )
    assert compute_azimuth_error(get_azimuths(transcript), [40, 200]).max() < 4


def test_transcribe_restores_training_mode(scene):
    model = jointnet.load("an4")
    expected = model.transcribe(scene[0], RING)
    model.recognizer.train()
    assert model.transcribe(scene[0], RING) == expected
    assert (model.recognizer.encoder.training, model.localizer.training) == (True, False)


def test_transcribe_rejects_invalid_input_before_writing(audio_path, scene, tmp_path, refused, monkeypatch):
    def get_error(*arguments):
        return refused("transcribe", audio_path, *arguments, "--out", tmp_path / "out")

    (tmp_path / "page.wav").write_text("<html>")
    (tmp_path / "other").mkdir()
    array_option = ["--array", "libricss"]
    assert "page.wav: not readable" in get_error(tmp_path / "page.wav", *array_option)
    assert "gone.wav: no such" in get_error(tmp_path / "gone.wav", *array_option)
    assert "nan.wav: some samples are NaN" in get_error(write_wav(tmp_path / "nan.wav", scene[0] / 0), *array_option)
    assert "two of the recordings" in get_error(
        write_wav(tmp_path / "other" / audio_path.name, scene[0]), *array_option
    )
    assert "has 7 channels, but the array has 4" in get_error("--array", "kinect", "--model", "any_array")
    assert "réunion 1.array.json" in get_error("--model", "any_array")
    assert "1 to 3" in get_error(*array_option, "--talkers", 4, "--model", "any_array")
    assert "not a model" in get_error(*array_option, "--model", "nothing")
    assert "unrecognized arguments" in get_error(*array_option, "--modle=x")
    monkeypatch.setattr("jointnet.inference.recording.MAX_HOURS", 0.0005)
    assert "the limit is 0.0005 h" in get_error(*array_option)
    assert not (tmp_path / "out").exists()


def test_transcribe_rejects_transposed_samples(model, scene):
    with pytest.raises(UserError, match=r"\(channel, sample\)"):
        model.transcribe(scene[0].T, RING)


def test_find_speech_spans_skips_pauses_and_splits_long_speech():
    waveform = torch.tensor(
        np.concatenate([np.zeros(32000), load_speech(0, 30), np.zeros(48000), load_speech(1, 1)]), dtype=torch.float32
    )
    energy = compute_envelope(waveform[None])
    *long_spans, last_span = (np.array(find_speech_spans(energy[0], is_near_speech_level(energy)[0])) / 50).tolist()
    assert [long_spans[0][0], long_spans[-1][1], *last_span] == pytest.approx([1.7, 32.3, 34.7, 36], abs=0.15)
    assert [span[1] for span in long_spans[:-1]] == [span[0] for span in long_spans[1:]]
    assert all(2 <= end - start <= 12 for start, end in long_spans)


def test_scale_to_mixture_restores_source_level():
    first, second = 0.1 * torch.randn(2, 16000)
    torch.testing.assert_close(scale_to_mixture(-50 * first, first + second), first, rtol=0.05, atol=0)


def test_an4_model_recognizes_two_real_talkers_in_anechoic_scene(model, real_data):
    sources = [sf.read(real_data / "an4" / "test" / f"{name}.flac")[0] for name in ("an407-fcaw-b", "cen7-mjwl-b")]
    texts = dict(line.split(",")[::2] for line in (real_data / "an4" / "test.csv").read_text().splitlines())
    sources = [np.pad(waveform / waveform.std(), (0, max(map(len, sources)) - len(waveform))) for waveform in sources]
    transcript = model.transcribe(simulate_anechoic([10, 130], SQUARE, sources=sources)[0], SQUARE)
    error_count, word_count, _ = count_word_errors(
        [texts["test/an407-fcaw-b.flac"], texts["test/cen7-mjwl-b.flac"]], [segment["words"] for segment in transcript]
    )
    assert error_count <= word_count / 4
