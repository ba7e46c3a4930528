import struct
from contextlib import suppress
from fractions import Fraction

import av
import numpy as np
import pytest
import soundfile as sf
import torch
from scipy.signal import resample_poly

from jointnet.evaluate.metrics import compute_si_sdr
from jointnet.io.audio import inspect_audio, read_audio, read_blocks, write_audio
from jointnet.io.audio_decoder import DamagedAudioError, open_decoder, probe_audio
from jointnet.utils.errors import UserError
from tests.helpers import load_speech, write_wav

RATE = 16000
LAYOUTS = {1: "mono", 2: "stereo", 4: "4.0", 6: "5.1", 8: "7.1"}
CODECS = {"a.m4a": "aac", "a.mp4": "aac", "a.aac": "aac", "alac.m4a": "alac", "a.webm": "libopus", "a.mkv": "flac"}


def encode_audio(path, samples):
    """Write (channel, sample) with libsndfile, or with FFmpeg in the containers that libsndfile lacks."""
    if path.name not in CODECS:
        sf.write(path, samples.T, RATE, **({"format": "OGG", "subtype": "OPUS"} if path.suffix == ".opus" else {}))
        return path
    layout = LAYOUTS[len(samples)]
    with av.open(path, "w") as container:
        video = container.add_stream("mpeg4", rate=1, width=16, height=16) if path.suffix == ".mp4" else None
        audio = container.add_stream(CODECS[path.name], rate=RATE, layout=layout)
        frame = av.AudioFrame.from_ndarray(samples.T.astype(np.float32).reshape(1, -1), "flt", layout)
        frame.sample_rate = RATE
        frame.pts = 0
        frame.time_base = Fraction(1, RATE)
        container.mux([*audio.encode(frame), *audio.encode()])
        if video is not None:
            container.mux([*video.encode(av.VideoFrame(16, 16, "yuv420p")), *video.encode()])
    return path


def decode_samples(path, start=0, sample_count=None):
    with open_decoder(path) as decoder:
        return decoder.read(start, sample_count)


def make_noise(channel_count, sample_count):
    return np.random.default_rng(0).uniform(-0.5, 0.5, (channel_count, sample_count))


@pytest.mark.parametrize(
    ("name", "subtype"),
    [
        *(("a.wav", subtype) for subtype in ("PCM_U8", "PCM_16", "PCM_24", "PCM_32", "FLOAT", "DOUBLE", "ULAW")),
        *((name, "PCM_24") for name in ("a.flac", "a.aiff", "a.caf", "a.rf64", "a.w64", "a.au")),
        ("take:1 é.nist", "PCM_16"),
    ],
)
def test_decoder_matches_libsndfile_bit_for_bit(tmp_path, name, subtype):
    path = write_wav(tmp_path / name, make_noise(7, 40001), subtype=subtype)
    expected = sf.read(path, dtype="float32")[0].T
    assert inspect_audio(path) == (7, 40001, RATE)
    assert not probe_audio(path).is_truncated
    np.testing.assert_array_equal(decode_samples(path), expected)
    np.testing.assert_array_equal(decode_samples(path, 31234, 20000), expected[:, 31234:])


@pytest.mark.parametrize("name", ["a.ogg", "a.opus", "a.mp3"])
@pytest.mark.parametrize("seconds", [0.1, 0.5, 3.0001])
def test_read_audio_matches_libsndfile_on_lossy_files(tmp_path, name, seconds):
    path = encode_audio(tmp_path / name, 0.1 * load_speech(1, seconds)[None])
    expected = torch.tensor(sf.read(path, dtype="float32")[0])
    assert inspect_audio(path).seconds == pytest.approx(seconds, abs=1e-3)
    assert not probe_audio(path).is_truncated
    actual = read_audio(path)[0]
    assert compute_si_sdr(actual, (expected - expected.mean())[: len(actual)]) > 30


@pytest.mark.parametrize("name", ["a.wav", "a.flac", "a.ogg", "a.opus", "a.mp3", *CODECS])
def test_decoder_seeks_to_the_exact_sample(tmp_path, name):
    path = encode_audio(tmp_path / name, 0.1 * load_speech(1, 8)[None])
    expected = decode_samples(path)
    assert inspect_audio(path).samples == expected.shape[1]
    assert not probe_audio(path).is_truncated
    for start in [*np.random.default_rng(0).integers(expected.shape[1], size=12).tolist(), expected.shape[1] - 1]:
        # AAC's noise substitution draws other random numbers after a seek. A shift by one sample gives errors of 0.1.
        tolerance = 0.02 if CODECS.get(name) == "aac" else 1e-3
        np.testing.assert_allclose(decode_samples(path, start, 9000), expected[:, start : start + 9000], atol=tolerance)


@pytest.mark.parametrize(
    ("name", "channel_count"),
    [
        *((name, count) for name in ("a.ogg", "a.opus", "a.flac") for count in range(2, 9)),
        *((name, 12) for name in ("a.ogg", "a.opus", "a.wav")),
        *((name, count) for name in ("a.m4a", "alac.m4a") for count in (2, 4, 6)),
        *((name, count) for name in ("a.webm", "a.mkv") for count in (6, 8)),
    ],
)
def test_decoder_keeps_the_channel_order(tmp_path, name, channel_count):
    frequencies = 40 + 6 * np.arange(channel_count)  # Low enough to pass a surround codec's LFE channel.
    path = encode_audio(tmp_path / name, 0.3 * np.sin(2 * np.pi * frequencies[:, None] * np.arange(RATE) / RATE))
    assert np.abs(np.fft.rfft(read_audio(path), RATE)).argmax(1).tolist() == frequencies.tolist()


def test_decoder_seeks_in_a_flac_file_with_multibyte_frame_numbers(tmp_path):
    path = encode_audio(tmp_path / "a.flac", make_noise(1, 140 * 4096))
    np.testing.assert_array_equal(decode_samples(path, 500000), sf.read(path, dtype="float32")[0][None, 500000:])


@pytest.mark.parametrize("data_size", [0, 8000, 0x7FFFF000, 0xFFFFFFFF])
def test_decoder_reads_past_an_unfinished_wav_header(tmp_path, data_size):
    path = write_wav(tmp_path / "a.wav", make_noise(4, 50000), subtype="PCM_16")
    expected = decode_samples(path)
    content = bytearray(path.read_bytes())
    struct.pack_into("<I", content, 4, min(data_size + 36, 0xFFFFFFFF))
    struct.pack_into("<I", content, content.index(b"data") + 4, data_size)
    path.write_bytes(content + b"\1")  # The last sample is incomplete.
    assert inspect_audio(path).samples == 50000
    assert not probe_audio(path).is_truncated
    np.testing.assert_array_equal(decode_samples(path, 45000), expected[:, 45000:])


def test_decoder_reads_past_an_unfinished_rf64_header(tmp_path):
    path = write_wav(tmp_path / "a.rf64", make_noise(4, 50000), subtype="PCM_16")
    content = bytearray(path.read_bytes())
    content[20:44] = bytes(24)  # The sizes in the ds64 chunk.
    path.write_bytes(content)
    assert inspect_audio(path).samples == decode_samples(path).shape[1] == 50000


@pytest.mark.parametrize("trailer", [b"LIST\x0c\0\0\0INFO" + bytes(8), b"TAG" + bytes(125)])
def test_decoder_excludes_trailing_wav_metadata(tmp_path, trailer):
    path = write_wav(tmp_path / "a.wav", make_noise(1, 1000), subtype="PCM_16")
    path.write_bytes(path.read_bytes() + trailer)
    assert inspect_audio(path).samples == 1000


@pytest.mark.parametrize("declared_count", [0, 30000])
def test_decoder_reads_past_an_unfinished_flac_header(tmp_path, declared_count):
    path = encode_audio(tmp_path / "a.flac", make_noise(4, 90000))
    expected = decode_samples(path)
    content = bytearray(path.read_bytes())
    content[22:42] = struct.pack(">I", declared_count) + bytes(16)
    path.write_bytes(content)
    assert inspect_audio(path).samples == 90000
    np.testing.assert_array_equal(decode_samples(path, 70001), expected[:, 70001:])


@pytest.mark.parametrize("name", ["a.wav", "a.flac", "a.ogg", "a.opus", "a.mp3", "a.aiff"])
def test_inspect_audio_reports_a_truncated_file(tmp_path, caplog, name):
    path = encode_audio(tmp_path / name, 0.1 * load_speech(1, 8)[None])
    expected = decode_samples(path)
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    info = inspect_audio(path)
    assert 1 < info.seconds < 5
    assert f"{name}: is truncated" in caplog.text
    actual = decode_samples(path)
    assert actual.shape[1] == info.samples
    np.testing.assert_allclose(actual[:, : info.rate], expected[:, : info.rate], atol=1e-6)


@pytest.mark.parametrize("name", ["a.flac", "a.ogg", "a.opus", "a.m4a"])
def test_read_audio_rejects_damage_inside_a_file(tmp_path, name):
    path = encode_audio(tmp_path / name, 0.1 * load_speech(1, 8)[None])
    content = bytearray(path.read_bytes())
    middle = len(content) // 2
    content[middle : middle + 600] = np.random.default_rng(0).bytes(600)
    path.write_bytes(content)
    with pytest.raises(DamagedAudioError, match=f"{name}: "):
        read_audio(path)


def test_decoder_never_returns_shifted_flac_samples(tmp_path):
    path = encode_audio(tmp_path / "a.flac", 0.1 * load_speech(1, 6)[None])
    expected = decode_samples(path)
    content = path.read_bytes()
    rng = np.random.default_rng(0)
    for offset in rng.integers(100, len(content), size=60).tolist():
        garbage = rng.bytes(rng.choice([1, 100, 9000])) if offset % 2 else bytes(int(rng.choice([100, 9000])))
        path.write_bytes(content[:offset] + garbage + content[offset + len(garbage) :])
        for start in (0, 40000):
            with suppress(DamagedAudioError):
                actual = decode_samples(path, start)
                np.testing.assert_array_equal(actual, expected[:, start : start + actual.shape[1]], f"offset {offset}")


@pytest.mark.parametrize("content", [b"", b"<html>", b"RIFF\0\0\0\0WAVE", b"fLaC", b"OggS", bytes(5000)])
@pytest.mark.parametrize("name", ["a.wav", "a.flac", "a.mp3"])
def test_inspect_audio_rejects_other_content(tmp_path, name, content):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(DamagedAudioError, match=f"{name}: not readable as audio"):
        inspect_audio(tmp_path / name)


def test_inspect_audio_accepts_tags_that_are_not_utf8(tmp_path):
    with sf.SoundFile(tmp_path / "a.wav", "w", RATE, 1) as file:
        file.title = "cafe"
        file.write(np.zeros(100))
    (tmp_path / "a.wav").write_bytes((tmp_path / "a.wav").read_bytes().replace(b"cafe", b"caf\xe9"))
    assert inspect_audio(tmp_path / "a.wav").samples == 100


def test_inspect_audio_distinguishes_a_missing_file_from_damage(tmp_path):
    with pytest.raises(UserError, match="no such audio file") as raised:
        inspect_audio(tmp_path / "a.wav")
    assert not isinstance(raised.value, DamagedAudioError)


def test_read_audio_accepts_a_file_without_samples(tmp_path):
    path = write_wav(tmp_path / "a.wav", np.zeros((2, 0)))
    assert inspect_audio(path) == (2, 0, RATE)
    assert read_audio(path).shape == (2, 0)


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
def test_read_audio_rejects_non_finite_samples(tmp_path, value):
    with pytest.raises(DamagedAudioError, match="NaN or infinite"):
        read_audio(write_wav(tmp_path / "a.wav", np.array([0, value, 0.5])))


@pytest.mark.parametrize("block_size", [1000, 4096, 30000, 30001])
def test_read_blocks_splits_at_the_block_size(tmp_path, block_size):
    path = encode_audio(tmp_path / "a.flac", make_noise(2, 30000))
    expected = [block.T for block in sf.blocks(path, block_size, dtype="float32")]
    for actual_block, expected_block in zip(read_blocks(path, block_size), expected, strict=True):
        np.testing.assert_array_equal(actual_block, expected_block)


@pytest.mark.parametrize(
    ("rate", "subtype"),
    [(16000, "PCM_16"), (44100, "PCM_24"), (44101, "PCM_16"), (48000, "PCM_32"), (96000, "FLOAT")],
)
def test_read_audio_resamples_and_removes_dc_offset(tmp_path, rate, subtype):
    expected = 0.05 * resample_poly(resample_poly(load_speech(0), 3, 4), 4, 3)
    path = write_wav(tmp_path / "a.wav", resample_poly(expected, rate, RATE) + 0.2, rate, subtype)
    assert compute_si_sdr(read_audio(path)[0], torch.tensor(expected - expected.mean(), dtype=torch.float32)) > 40


@pytest.mark.parametrize(("name", "rate"), [("a b.flac", 8000), ("é.WAV", 22050), ("c.flac", 96000)])
def test_read_audio_resamples_narrow_band_files(tmp_path, name, rate):
    expected = 0.05 * resample_poly(resample_poly(load_speech(0), 3, 8), 8, 3)
    path = write_wav(tmp_path / name, resample_poly(expected, rate, RATE) - 0.1, rate, "PCM_24")
    assert compute_si_sdr(read_audio(path)[0], torch.tensor(expected - expected.mean(), dtype=torch.float32)) > 35


def test_write_audio_rounds_and_clips_to_16_bits(tmp_path):
    waveform = torch.tensor(3 * make_noise(3, 500), dtype=torch.float32)
    write_audio(tmp_path / "a.wav", waveform)
    np.testing.assert_allclose(sf.read(tmp_path / "a.wav")[0].T, waveform.clamp(-1, 1 - 2**-15), atol=2**-16)
