"""The batched tracker, against a scalar implementation of the same rules."""

import math

import torch
from hypothesis import given
from hypothesis import strategies as st

from jointnet.localize.tracker import (
    ASSOCIATION_GATE_RAD,
    COST_PER_LOGIT_RAD,
    MAX_ASSOCIATION_GATE_RAD,
    TRACK_BIRTH_LOGIT,
    TRACK_CONTINUE_LOGIT,
    VELOCITY_SMOOTHING,
    Peaks,
    Tracks,
    update_tracks,
)


def update_scalar_tracks(tracks, peaks):
    """`tracks` is a list of (azimuth, velocity, silent_block_count), and `peaks` a list of (logit, azimuth)."""
    next_tracks = [(azimuth, velocity, silent_block_count + 1) for azimuth, velocity, silent_block_count in tracks]
    peak_indices = [-1] * len(tracks)
    offsets = {
        (slot, peak): math.remainder(azimuth - track[0], math.tau)
        for slot, track in enumerate(tracks)
        for peak, (logit, azimuth) in enumerate(peaks)
        if logit > TRACK_CONTINUE_LOGIT and track[2] < math.inf
    }
    for slot, peak in sorted(offsets, key=lambda pair: abs(offsets[pair]) - COST_PER_LOGIT_RAD * peaks[pair[1]][0]):
        _, velocity, silent_block_count = next_tracks[slot]
        offset = offsets[slot, peak]
        gate = min(ASSOCIATION_GATE_RAD + 2 * abs(velocity) * silent_block_count, MAX_ASSOCIATION_GATE_RAD)
        if peak_indices[slot] < 0 and peak not in peak_indices and abs(offset) <= gate:
            velocity = VELOCITY_SMOOTHING * velocity + (1 - VELOCITY_SMOOTHING) * offset / silent_block_count
            next_tracks[slot] = peaks[peak][1], velocity, 0
            peak_indices[slot] = peak
    for peak, (logit, azimuth) in enumerate(peaks):
        free_slots = [slot for slot, peak_index in enumerate(peak_indices) if peak_index < 0]
        if peak not in peak_indices and free_slots and logit > -math.inf:
            slot = max(free_slots, key=lambda slot: next_tracks[slot][2])
            if logit > TRACK_BIRTH_LOGIT:
                next_tracks[slot] = azimuth, 0, 0
                peak_indices[slot] = peak
            elif next_tracks[slot][2] == math.inf:
                peak_indices[slot] = peak
    return next_tracks, peak_indices


def make_peaks(degrees, logit=3.0):
    logits = torch.tensor([[logit] * len(degrees) + [-math.inf]], dtype=torch.float64)
    return Peaks(logits, torch.tensor([[*degrees, 0]], dtype=torch.float64).deg2rad())


def track_blocks(blocks):
    tracks = Tracks.make_empty(1, 2)
    for degrees in blocks:
        tracks, _ = update_tracks(tracks, make_peaks(degrees))
    return tracks


@given(st.integers(0, 2**32), st.integers(1, 4))
def test_update_tracks_matches_scalar_implementation(seed, slot_count):
    torch.manual_seed(seed)
    tracks = Tracks.make_empty(4, slot_count)
    for _ in range(15):
        logits = (2 * torch.randn(4, slot_count + 1).double() - 1.5).sort(descending=True).values
        azimuth = (torch.randn(4, slot_count + 1).double() / 2) % math.tau
        peaks = Peaks(logits.masked_fill(logits < -3, -math.inf), azimuth)
        expected = map(update_scalar_tracks, torch.stack(tracks, -1).tolist(), torch.stack(peaks, -1).tolist())
        expected_tracks, expected_indices = zip(*expected, strict=True)
        tracks, peak_indices = update_tracks(tracks, peaks)
        assert peak_indices.tolist() == list(expected_indices)
        torch.testing.assert_close(torch.stack(tracks, -1), torch.tensor(expected_tracks, dtype=torch.float64))


def test_update_tracks_keeps_slots_through_pause():
    assert track_blocks([[355], [100, 2], [], [], [95]]).azimuth.rad2deg().round().tolist() == [[2, 95]]


def test_update_tracks_reuses_longest_silent_slot():
    assert track_blocks([[355], [100, 2], [], [], [95], [95, 200]]).azimuth.rad2deg().round().tolist() == [[200, 95]]


def test_update_tracks_ignores_weak_peak():
    _, peak_indices = update_tracks(track_blocks([[200, 95]]), make_peaks([95], logit=-3.0))
    assert peak_indices.tolist() == [[-1, -1]]
