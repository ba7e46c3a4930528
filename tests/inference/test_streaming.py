"""Live streams, and the causal components behind them."""

import io
import json
import math
import subprocess
import sys

import numpy as np
import pytest
import soundfile as sf
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.signal import lfilter, resample_poly

import jointnet
from jointnet.evaluate.metrics import compute_si_sdr, count_word_errors
from jointnet.inference.model import InferenceModel
from jointnet.model import Description
from jointnet.recognize import Tokenizer
from jointnet.simulate import SceneSettings, render_scenes, sample_acoustics
from jointnet.spatial import Signal, Stft
from jointnet.spatial.recursive_statistics import MEMORY_FRAMES, compute_running_mean
from jointnet.utils.errors import UserError
from tests.helpers import (
    RING,
    build_array,
    compute_azimuth_error,
    load_speech,
    run_jointnet,
    simulate_anechoic,
    write_wav,
)


@pytest.fixture(scope="module")
def model():
    return jointnet.load("an4_streaming")


@pytest.fixture(scope="module")
def mixture():
    sources = [np.r_[load_speech(0, 2.3), np.zeros(16000)], np.r_[np.zeros(16000), load_speech(1, 2.3)]]
    return simulate_anechoic([40, 200], RING, noise=0.1, sources=sources)[0]


def stream_audio(model, audio, size=4000, **options):
    stream = model.stream(RING, **options)
    return [update for chunk in audio.split(size, -1) for update in stream.push(chunk)] + stream.finish()


def get_final_texts(updates):
    return [(update["speaker"], update["words"]) for update in updates if update["final"]]


@pytest.mark.parametrize("size", [160, 1000, 16001, 10**6])
def test_stream_is_invariant_to_push_size(model, mixture, size):
    updates = stream_audio(model, mixture, size)
    assert updates == stream_audio(model, mixture)
    last_updates = {update["speaker"]: update for update in updates}
    assert all(update["final"] and update["words"] for update in last_updates.values())
    assert compute_azimuth_error([update["azimuth"] for update in last_updates.values()], [40, 200]).max() < 5


def test_stream_matches_offline_forward_pass(model, mixture):
    stream = model.stream(RING)
    audio = mixture[:, : 20 * 2560]
    with torch.no_grad():
        streamed = torch.cat([stream.separate(chunk)[0] for chunk in audio.split(stream.chunk, -1)], -1)
        offline, _ = model(model.mixture(audio[None], build_array(RING)), choose=lambda slots: slots)
    assert compute_si_sdr(streamed[:2, 256:], offline.streams.signal.waveform[0, :2, 0, :-256]).min() > 50


def test_stream_of_recognizer_only_model_matches_offline_text(model):
    recognizer_only = InferenceModel(Description(recognizer=model.description.recognizer), model.tokenizer).eval()
    recognizer_only.recognizer = model.recognizer
    stream = recognizer_only.stream()
    source = torch.tensor(load_speech(0, 1.92), dtype=torch.float32).view(-1, stream.chunk)
    source = (source - source.mean(1, keepdim=True)).view(1, -1)
    delayed = Signal(torch.nn.functional.pad(source, (256, stream.chunk - 256)))
    (expected,) = model.recognizer.decode(model.recognizer(delayed)[0])
    assert get_final_texts(stream.push(source) + stream.finish()) == [("speaker0", expected)]


def test_separation_recovers_after_digital_silence(model):
    speech_mixture, images = simulate_anechoic([40, 200], RING, seconds=1.92, noise=0.1)
    audio = torch.cat([speech_mixture, torch.zeros(7, 20 * 16000), speech_mixture], 1)
    with torch.no_grad():
        streams = model(model.mixture(audio[None], build_array(RING)))[0].streams.signal.waveform[0, :, 0]
    before_silence, after_silence = (
        compute_si_sdr(part[:, None], images[:, 0]).amax(0) for part in (streams[:, :30720], streams[:, -30720:])
    )
    assert (after_silence > before_silence - 0.5).all()
    assert after_silence.min() > 8


def test_stream_endpoints_real_speech_and_keeps_speaker_labels(model, real_data):
    rows = [line.split(",") for line in (real_data / "an4" / "train.csv").read_text().splitlines()[1:]]
    rows = [row for row in rows if 3 <= len(row[2].split()) <= 5][:60:20]
    sources = np.zeros((2, 20 * 16000))
    for turn, row in enumerate(rows):
        source = sf.read(real_data / "an4" / row[0])[0]
        sources[turn % 2, turn * 96000 : turn * 96000 + len(source)] = source / source.std()
    updates = stream_audio(model, simulate_anechoic([300, 100], RING, noise=0.1, sources=sources)[0])
    speakers, texts = zip(*get_final_texts(updates), strict=True)
    assert speakers == ("speaker0", "speaker1", "speaker0")
    assert sum(count_word_errors([row[2]], [text])[0] for row, text in zip(rows, texts, strict=True)) <= 2
    assert all(0.3 < update["time"] - update["end_time"] < 1.3 for update in updates if update["final"])


def test_stream_is_robust_to_gain_offset_rate_and_dead_reference(model, mixture, caplog):
    baseline = stream_audio(model, mixture)
    assert (
        get_final_texts(stream_audio(model, mixture * 1e-4))
        == get_final_texts(stream_audio(model, mixture * 32768))
        == get_final_texts(baseline)
    )
    assert get_final_texts(stream_audio(model, mixture + 0.2)) == get_final_texts(baseline)
    upsampled = torch.tensor(resample_poly(mixture, 3, 1, axis=1))
    without_reference = mixture * (torch.arange(7) > 0)[:, None]
    assert stream_audio(model, upsampled, 777, sample_rate=48000) == stream_audio(model, upsampled, sample_rate=48000)
    for updates in (stream_audio(model, upsampled, sample_rate=48000), stream_audio(model, without_reference)):
        assert compute_azimuth_error([update["azimuth"] for update in updates if update["final"]], [40, 200]).max() < 5
    assert "leaving out channel 0 (silent)" in caplog.text


def test_stream_returns_no_updates_for_silence(model):
    assert stream_audio(model, torch.zeros(7, 16000)) == stream_audio(model, 1e-3 * torch.randn(7, 48000)) == []


def test_stream_command_reads_pipe_raw_file_and_audio_file(model, mixture, tmp_path, capsys):
    pcm = (mixture * 32768).round().short()
    expected = stream_audio(model, pcm / 32768)
    command = [sys.executable, "-m", "jointnet", "stream", "--array", "libricss"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        process.stdin.write(pcm.T.numpy().tobytes())
        process.stdin.flush()
        assert json.loads(process.stdout.readline()) == expected[0]  # While the pipe is still open.
        process.stdin.close()
        assert list(map(json.loads, process.stdout)) == expected[1:]
    (tmp_path / "stream.raw").write_bytes((pcm / 32768).T.numpy().tobytes())
    thread_count = torch.get_num_threads()
    for arguments in (
        [tmp_path / "stream.raw", "--encoding", "f32le"],
        [write_wav(tmp_path / "stream.wav", pcm / 32768)],
    ):
        assert run_jointnet("stream", *arguments, "--array", "libricss") == 0
        assert list(map(json.loads, capsys.readouterr().out.splitlines())) == expected
    torch.set_num_threads(thread_count)


def test_stream_rejects_offline_models_and_invalid_input(model, mixture, tmp_path, refused, monkeypatch):
    monkeypatch.setattr("jointnet.cli.commands.stream.configure_process", lambda threads: None)
    audio_path = write_wav(tmp_path / "a.wav", mixture)
    assert "needs the whole utterance" in refused("stream", audio_path, "--array", "libricss", "--model", "an4")
    assert "has 7 channels, but the array has 4" in refused("stream", audio_path, "--array", "kinect")
    assert "--array: missing" in refused("stream")
    assert "gone.raw: no such file" in refused("stream", tmp_path / "gone.raw", "--array", "kinect")
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(audio_path.read_bytes())))
    assert "starts with a header" in refused("stream", "--array", "libricss")
    attention = Description(recognizer={"name": "conformer", "chunk": 4, "layers": 1, "heads": ["attention"]})
    for description in (attention, Description(array="libricss", localizer="accdoa", extractors=["drn"])):
        with pytest.raises(UserError, match="carries no state between chunks"):
            InferenceModel(description, Tokenizer.train(["a"])).stream(RING)
    stream = model.stream(RING)
    for samples, cause in [(mixture.T, r"Push \(7 channels"), (mixture / 0, "NaN or infinite")]:
        with pytest.raises(UserError, match=cause):
            stream.push(samples)
    assert stream.push(mixture) + stream.finish() == stream_audio(model, mixture)
    with pytest.raises(UserError, match="has been finished"):
        stream.push(mixture)


def test_transcribe_tracks_moving_talker_across_chunks(model):
    settings = SceneSettings(talkers=1, walking=1, pace=1, distance=[1.8, 2.2], rt60=0.4, snr=15, point_share=0)
    scene = sample_acoustics(np.random.default_rng(0), settings, RING)
    dry = torch.tensor(load_speech(2, 22)).float()
    mixture = render_scenes([scene], dry[None, None], torch.tensor([len(dry)]))[0][0]
    (trajectory,) = model.transcribe(mixture, RING, recognizer=False).courses.values()
    times, actual = np.array(trajectory).T
    expected = np.degrees(scene.compute_trajectories(len(dry))[0, (times * 16000 / 1024).round().astype(int)])
    assert compute_azimuth_error(expected, expected[0]).max() > 30
    assert len(times) > 170
    assert compute_azimuth_error(actual, expected).mean() < 5


@given(st.lists(st.integers(1, 400), min_size=1, max_size=5))
def test_running_mean_matches_exponential_filter_and_skips_silence(sizes):
    energy = torch.rand(sum(sizes), dtype=torch.float64) + 0.01
    sums, counts = (
        lfilter([1], [1, -math.exp(-1 / MEMORY_FRAMES)], values) for values in (energy, np.ones(len(energy)))
    )
    state = None
    means = []
    for part in energy.split(sizes):
        mean, state = compute_running_mean(torch.cat([part, torch.zeros(7)]), state)
        means.append(mean[:-7])
    np.testing.assert_allclose(torch.cat(means), sums / counts, rtol=1e-9)


@given(st.lists(st.integers(1, 9), min_size=1, max_size=6), st.sampled_from([Stft(), Stft(size=64, hop=16)]))
def test_streaming_stft_reconstructs_delayed_input(hops, stft):
    source = torch.randn(sum(hops) * stft.hop)
    analysis_state = None
    synthesis_state = None
    output_chunks = []
    for part in source.split([hop_count * stft.hop for hop_count in hops]):
        spectrum, analysis_state = stft.analyze_next(part, analysis_state)
        output_chunk, synthesis_state = stft.synthesize_next(spectrum, synthesis_state)
        output_chunks.append(output_chunk)
    delayed = torch.cat([torch.zeros(stft.size - stft.hop), source])[: len(source)]
    torch.testing.assert_close(torch.cat(output_chunks), delayed, atol=1e-5, rtol=0)
