"""Diarization by voice and position, on synthetic descriptors."""

import pytest
import torch
import torch.nn.functional as F

from jointnet.extract.speaker_calibration import SpeakerCalibration
from jointnet.inference.spatial_signature import compare_signatures
from jointnet.inference.speaker_clustering import StreamDescriptor, cluster_by_voice_and_position

EMBEDDING_WIDTH = 256


def draw_signatures(count, mic_count=4, bin_count=112):
    return F.normalize(torch.randn(count, bin_count, mic_count, dtype=torch.complex64), dim=-1)


def test_compare_signatures_is_1_for_any_phase_and_0_by_chance():
    first, second = draw_signatures(2, bin_count=2000)
    rotated = first * torch.randn(2000, 1, dtype=torch.complex64).sgn()
    expected = torch.tensor([[1.0, 1, 0], [1, 1, 0], [0, 0, 1]])
    torch.testing.assert_close(compare_signatures(torch.stack([first, rotated, second])), expected, atol=0.02, rtol=0)


def test_compare_signatures_counts_only_live_microphones():
    signatures = torch.tensor([[[0.6, 0.8, 0]], [[0.8, -0.6, 0]], [[1, 0, 0]]], dtype=torch.complex64)
    similarity = compare_signatures(signatures)
    assert float(similarity[0, 1]) == pytest.approx(-1)
    assert similarity[2].isnan().all()


def cluster_turns(turns, speaker_count=None, mic_count=4, seconds=5.0):
    """Cluster one stream per (voice, position) of `turns`, and return the groups as sorted lists of voices."""
    voices = torch.eye(EMBEDDING_WIDTH)
    positions = draw_signatures(20, mic_count)
    voice_by_stream = {}
    for chunk_index, (voice, position) in enumerate(turns):
        embedding = F.normalize(voices[voice] + 0.7 * F.normalize(torch.randn(EMBEDDING_WIDTH), dim=0), dim=0)
        voice_by_stream[StreamDescriptor(chunk_index, seconds, embedding, positions[position])] = voice
    signatures = torch.stack([stream.rtf for stream in voice_by_stream])
    groups = cluster_by_voice_and_position(list(voice_by_stream), signatures, SpeakerCalibration(), speaker_count)
    return sorted(sorted(voice_by_stream[stream] for stream in group) for group in groups)


def test_clustering_follows_speakers_who_swap_seats():
    assert cluster_turns([(0, 0), (1, 1)] * 4 + [(0, 1), (1, 0)] * 4) == [[0] * 8, [1] * 8]


@pytest.mark.parametrize("mic_count", [1, 4])
def test_clustering_separates_two_voices_at_one_position(mic_count):
    assert cluster_turns([(0, 0), (1, 0)] * 4, mic_count=mic_count) == [[0] * 4, [1] * 4]


def test_clustering_uses_position_when_speech_is_too_short_for_voice():
    assert cluster_turns([(0, 0), (0, 1)] * 2, seconds=0.2) == [[0, 0], [0, 0]]


@pytest.mark.parametrize("window_streams", [600, 10])
def test_clustering_finds_16_speakers_in_one_or_many_windows(monkeypatch, window_streams):
    monkeypatch.setattr("jointnet.inference.speaker_clustering.WINDOW_STREAMS", window_streams)
    assert cluster_turns([(voice, voice) for voice in range(16)] * 3) == [[voice] * 3 for voice in range(16)]


@pytest.mark.parametrize("window_streams", [600, 5])
@pytest.mark.parametrize("speaker_count", [1, 2, 3, 5])
def test_clustering_returns_a_fixed_count(monkeypatch, speaker_count, window_streams):
    monkeypatch.setattr("jointnet.inference.speaker_clustering.WINDOW_STREAMS", window_streams)
    groups = cluster_turns([(voice, voice) for voice in range(3)] * 4, speaker_count)
    assert (len(groups), sum(map(len, groups))) == (speaker_count, 12)
    assert all(len(set(group)) == 1 for group in groups) == (speaker_count >= 3)
