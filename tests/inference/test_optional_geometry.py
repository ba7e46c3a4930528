"""Opening a recording for a model that needs no geometry."""

import json

import pytest
import torch

from jointnet.inference.recording import open_recording
from jointnet.utils.errors import UserError
from tests.helpers import SQUARE, write_wav


@pytest.mark.parametrize("channel_count", [1, 2, 64])
def test_open_recording_uses_all_channels_without_a_geometry(channel_count, tmp_path):
    waveform = 0.1 * torch.randn(channel_count, 4000)
    for audio in (waveform, write_wav(tmp_path / "talk.wav", waveform)):
        recording = open_recording(audio, None, is_blind=True)
        assert recording.geometry is None
        torch.testing.assert_close(recording.read(range(4000)), waveform - waveform.mean(1, True))
        assert [mask.tolist() for mask in recording.chunks.values()] == [[True] * channel_count]


def test_open_recording_reads_a_sidecar_if_there_is_one(tmp_path):
    path = write_wav(tmp_path / "talk.wav", 0.1 * torch.randn(5, 4000))
    (tmp_path / "talk.array.json").write_text(json.dumps({"positions": SQUARE.tolist(), "channels": [1, 2, 3, 4]}))
    recording = open_recording(path, None, is_blind=True)
    assert (len(recording.get_geometry().tensor()), recording.channels) == (4, [1, 2, 3, 4])


def test_open_recording_drops_a_geometry_with_another_channel_count(caplog):
    recording = open_recording(torch.randn(3, 4000), "libricss", is_blind=True)
    assert (recording.geometry, recording.channels) == (None, [0, 1, 2])
    assert "without azimuths" in caplog.text


def test_open_recording_rejects_sectors_without_a_geometry_and_too_many_channels():
    with pytest.raises(UserError, match="Pass --array"):
        open_recording(torch.randn(2, 4000), None, is_blind=True).within("0:90")
    with pytest.raises(UserError, match="the limit is 64"):
        open_recording(torch.randn(65, 4000), None, is_blind=True)
