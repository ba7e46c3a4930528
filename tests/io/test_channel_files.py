import numpy as np
import pytest

from jointnet.io.channel_files import get_recording_name, group_channels
from jointnet.utils.errors import UserError
from tests.helpers import write_wav


def write_files(directory, stems, durations=None):
    durations = durations or [0.01] * len(stems)
    return [
        write_wav(directory / f"{stem}.wav", np.zeros(round(seconds * 16000)))
        for stem, seconds in zip(stems, durations, strict=True)
    ]


@pytest.mark.parametrize(
    ("stem", "recording"),
    [
        ("mic{channel}_take{take}", "take{take}"),
        ("take{take}_mic{channel}", "take{take}"),
        ("talk.CH{channel}.part {take}", "talk.part {take}"),
        ("ch{channel}_2024010{take}", "2024010{take}"),
        ("ch{channel}-meeting{take}", "meeting{take}"),
        ("S0{take}_U01.CH{channel}", "S0{take}_U01"),
        ("ES2004a.Array{take}-0{channel}", "ES2004a.Array{take}"),
    ],
)
def test_group_channels_separates_takes(tmp_path, stem, recording):
    paths = write_files(tmp_path, [stem.format(take=take, channel=channel) for channel in (3, 1, 2) for take in (1, 2)])
    actual = {get_recording_name(group[0]): [path.stem for path in group] for group in group_channels(paths)}
    assert actual == {
        recording.format(take=take): [stem.format(take=take, channel=channel) for channel in (1, 2, 3)]
        for take in (1, 2)
    }


def test_group_channels_does_not_join_numbered_takes(tmp_path):
    paths = write_files(tmp_path, ["take1", "take2", "talk_part1", "talk_part2"])
    assert group_channels(paths) == [[path] for path in paths]


def test_group_channels_joins_the_channels_of_one_device(tmp_path):
    paths = write_files(tmp_path, ["mic1_01", "mic1_02"])
    assert group_channels(paths) == [paths]


def test_group_channels_rejects_two_candidate_numbers(tmp_path):
    with pytest.raises(UserError, match="either number"):
        group_channels(write_files(tmp_path, ["mic1_01", "mic1_02", "mic2_01", "mic2_02"]))


def test_group_channels_rejects_unlabelled_files_of_different_lengths(tmp_path):
    with pytest.raises(UserError, match=r"last from 1\.0 to 4\.0 s"):
        group_channels(write_files(tmp_path, ["interview1", "interview2", "interview3"], [1, 4, 2]))
