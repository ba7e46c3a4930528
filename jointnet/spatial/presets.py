"""Named array geometries, in metres and in file channel order. docs/arrays.md lists their sources."""

import math
from typing import Any

CENTRE = [[0.0, 0.0, 0.0]]


def make_ring_positions(
    mic_count: int, radius: float, start_degrees: float = 0.0, clockwise: bool = False
) -> list[list[float]]:
    """Make the positions of a uniform circular array whose first microphone has the azimuth `start_degrees`."""
    sign = -1 if clockwise else 1
    angles = [math.radians(start_degrees) + sign * math.tau * index / mic_count for index in range(mic_count)]
    return [[round(radius * math.cos(angle), 6), round(radius * math.sin(angle), 6), 0.0] for angle in angles]


_FIRST_7_OF_8_CHANNELS = {"channels": list(range(7)), "file_channels": 8}

PRESETS: dict[str, dict[str, Any]] = {
    "ami": {"positions": make_ring_positions(8, 0.10)},
    "chime4": {
        "positions": [
            [-0.10, 0.095, 0],
            [0, 0.095, -0.02],
            [0.10, 0.095, 0],
            [-0.10, -0.095, 0],
            [0, -0.095, 0],
            [0.10, -0.095, 0],
        ]
    },
    "dipco": {"positions": make_ring_positions(6, 0.035) + CENTRE},
    "kinect": {"positions": [[x, 0, 0] for x in (-0.113, 0.036, 0.076, 0.113)]},
    "libricss": {"positions": CENTRE + make_ring_positions(6, 0.0425)},
    "matrix_creator": {"positions": make_ring_positions(8, 0.0525, 292.5, clockwise=True)},
    "matrix_voice": {"positions": CENTRE + make_ring_positions(7, 0.0383, 174.6, clockwise=True)},
    "minidsp": {"positions": CENTRE + make_ring_positions(6, 0.043, 90, clockwise=True), **_FIRST_7_OF_8_CHANNELS},
    "notsofar1": {"positions": CENTRE + make_ring_positions(6, 0.0425)},
    "pepper": {"positions": [[x, y, 0] for x in (-0.0267, 0.0313) for y in (0.0343, -0.0343)]},
    "pseye": {"positions": [[0, y, 0] for y in (-0.03, 0.01, -0.01, 0.03)]},
    "respeaker": {"positions": CENTRE + make_ring_positions(6, 0.032, 120), **_FIRST_7_OF_8_CHANNELS},
    "respeaker_4_mic_array": {"positions": make_ring_positions(4, 0.0405, 180, clockwise=True)},
    "respeaker_6_mic_array": {
        "positions": make_ring_positions(6, 0.0463, 120),
        "channels": list(range(6)),
        "file_channels": 8,
    },
    "respeaker_usb_4_mic_array": {
        "positions": make_ring_positions(4, 0.032, 180),
        "channels": [1, 2, 3, 4],
        "file_channels": 6,
    },
    "ring6": {"positions": make_ring_positions(6, 0.05)},
    "xmos": {"positions": CENTRE + make_ring_positions(6, 0.043, 240, clockwise=True), **_FIRST_7_OF_8_CHANNELS},
}
