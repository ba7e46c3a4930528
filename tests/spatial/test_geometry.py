"""Array presets and array files."""

import json

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from jointnet.spatial import Geometry
from jointnet.spatial.presets import PRESETS, make_ring_positions
from jointnet.utils.errors import UserError
from tests.helpers import RING, build_array

JSON_SCALARS = st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=8) | st.just("30:90")
JSON_VALUES = st.recursive(
    JSON_SCALARS, lambda children: st.lists(children, max_size=4) | st.dictionaries(st.text(max_size=3), children)
)
NUMBERS = st.floats() | st.floats(-0.5, 0.5) | st.integers()
POSITION_TABLES = st.lists(st.lists(NUMBERS, min_size=2, max_size=3), max_size=4)
GEOMETRY_FIELDS = dict.fromkeys(Geometry.model_fields, JSON_VALUES | POSITION_TABLES)
GEOMETRY_FIELDS["positions"] = POSITION_TABLES | st.just(RING.tolist())


@pytest.mark.parametrize("name", PRESETS)
def test_preset_accepts_device_layout_and_microphones_only(name):
    geometry = Geometry.of(name)
    mic_count = len(geometry.positions)
    assert len(geometry.resolve_channels(geometry.file_channels or mic_count, "a.wav")) == mic_count
    assert geometry.resolve_channels(mic_count, "a.wav") == list(range(mic_count))


@pytest.mark.parametrize(
    ("name", "mic_index", "position"),
    [
        ("respeaker_usb_4_mic_array", 1, (0, -0.032)),
        ("respeaker_4_mic_array", 1, (0, 0.0405)),
        ("minidsp", 2, (0.03724, 0.0215)),
        ("xmos", 2, (-0.043, 0)),
        ("libricss", 2, (0.02125, 0.03681)),
        ("pepper", 1, (-0.0267, -0.0343)),
    ],
)
def test_preset_has_rotation_direction_of_device(name, mic_index, position):
    assert Geometry.of(name).positions[mic_index][:2] == pytest.approx(position, abs=1e-5)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ({"positions": [[0, 0, 0], [0.1, 0, 0], [0, 0, 0]]}, "microphones 0 and 2 have the same position"),
        ({"positions": (RING * 100).tolist()}, "centimetres"),
        ({"positions": (RING * 1000).tolist()}, "millimetres"),
        ({"positions": RING.T.tolist()}, "transposed"),
        ({"positions": RING[:, :2].tolist()}, r"one \[x, y, z\]"),
        ({"positions": [[0, 0, float("nan")]]}, "finite"),
        ({"positions": RING.tolist(), "channels": [0, 1]}, "7 different channels"),
        ({"positions": RING.tolist(), "chanels": [0]}, "Did you mean 'channels'"),
        ({"positions": RING.tolist(), "channels": list(range(1, 8)), "file_channels": 7}, "zero-based"),
        ({}, "positions: missing"),
    ],
)
def test_geometry_rejects_invalid_file_and_names_it(tmp_path, content, message):
    path = tmp_path / "array.json"
    path.write_text(json.dumps(content))
    with pytest.raises(UserError, match=f"array.json.*{message}"):
        Geometry.of(path)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be"])
@pytest.mark.parametrize("bom", ["", "\ufeff"], ids=["no_bom", "bom"])
def test_geometry_reads_windows_encodings(tmp_path, encoding, bom):
    geometry = Geometry.of("respeaker").within("300:120")
    path = tmp_path / "array.json"
    path.write_text(bom + geometry.model_dump_json(indent=1), encoding, newline="\r\n")
    assert Geometry.of(path) == geometry


@settings(max_examples=200)
@given(JSON_VALUES | st.fixed_dictionaries({}, optional=GEOMETRY_FIELDS))
def test_geometry_parses_or_rejects_arbitrary_json(tmp_path_factory, content):
    path = tmp_path_factory.getbasetemp() / "arbitrary.json"
    path.write_text(json.dumps(content))
    try:
        array = Geometry.of(path).array()
    except UserError as error:
        assert str(error).startswith(str(path))
    else:
        assert array.positions.abs().max() <= 2


@given(st.permutations(range(9)), st.tuples(*[st.floats(-100, 100)] * 3))
def test_geometry_is_invariant_to_origin_and_channel_mapping(channels, origin):
    geometry = Geometry.of({"positions": (RING + origin).tolist(), "channels": channels[:7]})
    torch.testing.assert_close(geometry.array().positions, build_array(RING).positions, atol=1e-7, rtol=0)
    assert geometry.resolve_channels(9, "a.wav") == channels[:7]


def test_geometry_enforces_microphone_and_channel_limits():
    largest = Geometry.of({"positions": make_ring_positions(64, 0.2), "channels": list(range(960, 1024))})
    assert len(largest.resolve_channels(1024, "a.wav")) == 64
    with pytest.raises(UserError, match=r"65 microphones\. Specify 1 to 64"):
        Geometry.of(make_ring_positions(65, 0.2))
    with pytest.raises(UserError, match="1025 channels, and the limit is 1024"):
        Geometry.of({"positions": make_ring_positions(2, 0.2), "channels": [0, 1]}).resolve_channels(1025, "a.wav")


def test_channel_count_mismatch_reports_both_counts():
    with pytest.raises(UserError, match=r"has 6 channels, but the array has 4 microphones"):
        Geometry.of("kinect").resolve_channels(6, "a.wav")
    with pytest.raises(UserError, match="has 7 channels"):
        Geometry.of("respeaker_usb_4_mic_array").resolve_channels(7, "a.wav")
