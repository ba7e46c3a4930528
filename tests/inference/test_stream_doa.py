import pytest
import torch

from jointnet.inference.stream_doa import StreamLocalizer
from tests.helpers import RING, SQUARE, build_array, compute_azimuth_error, simulate_anechoic

AZIMUTHS = [47, 201]
CHANNEL_FAULTS = {
    "swapped": lambda waveform: waveform[[0, 2, 1, *range(3, len(waveform))]],
    "inverted": lambda waveform: torch.cat([waveform[:-1], -waveform[-1:]]),
}


def localize_streams(positions, change_channels=lambda waveform: waveform):
    waveform, images = simulate_anechoic(AZIMUTHS, positions)
    localizer = StreamLocalizer(build_array(positions))
    channel_mask = torch.ones(len(positions), dtype=torch.bool)
    azimuths = localizer.estimate_azimuths(change_channels(waveform)[None], channel_mask, images[:, 0])
    return azimuths.rad2deg(), localizer.is_geometry_contradicted()


@pytest.mark.parametrize("positions", [RING, SQUARE], ids=["ring", "square"])
def test_stream_localizer_finds_plane_waves_and_accepts_the_geometry(positions):
    azimuths, is_contradicted = localize_streams(positions)
    assert compute_azimuth_error(azimuths, AZIMUTHS).max() < 2
    assert not is_contradicted


@pytest.mark.parametrize("fault", CHANNEL_FAULTS)
@pytest.mark.parametrize("positions", [RING, SQUARE], ids=["ring", "square"])
def test_stream_localizer_detects_a_contradicted_geometry(positions, fault):
    assert localize_streams(positions, CHANNEL_FAULTS[fault])[1]
