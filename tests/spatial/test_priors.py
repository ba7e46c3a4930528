"""Sector priors, from parsing to their effect on localizers, commands and the simulator."""

import csv
import json
import runpy
import sys

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import jointnet
from jointnet.data.clips import load_clips
from jointnet.data.recordings import Recordings
from jointnet.layers.registry import COMPONENTS
from jointnet.localize import SrpPhat
from jointnet.model import Description, JointModel
from jointnet.simulate import SceneSettings, sample_acoustics
from jointnet.spatial import Geometry, Mixture
from jointnet.spatial.array import MASKED_LOGIT
from jointnet.spatial.sectors import compute_sector_weights, find_sectors
from jointnet.utils.errors import UserError
from tests.helpers import (
    LINE,
    RING,
    ROOT,
    SQUARE,
    compute_azimuth_error,
    load_speech,
    perturb_parameters,
    run_jointnet,
    simulate_anechoic,
    write_wav,
)

SECTOR = st.builds(lambda start, width: (start, (start + width) % 360), st.floats(0, 360), st.floats(12, 348))
SECTOR_LISTS = st.lists(SECTOR, min_size=1, max_size=3)
ANGLES = st.floats(-720, 720)


def make_array(positions, sectors):
    return Geometry.of(positions).within(sectors).array()


def to_radians(*degrees):
    return torch.tensor(degrees, dtype=torch.float32).deg2rad()


def is_in_sectors(degrees, sectors):
    return any((degrees - start + 0.005) % 360 <= (end - start) % 360 + 0.01 for start, end in sectors)


def make_rotated_line(degrees):
    return LINE[:, :1] * [np.cos(np.radians(degrees)), np.sin(np.radians(degrees)), 0]


@pytest.mark.parametrize(
    "sectors", ["300:120", " -60 : 120 ", ["300:120"], [[300, 120]], [(300, 120, 7)], "300:0,0:120"]
)
def test_sector_is_anticlockwise_and_includes_its_edges(sectors):
    log_prior = make_array(RING, sectors).log_prior(to_radians(299.5, 300, 0, 120, 120.5, 210))
    assert log_prior.tolist() == [[MASKED_LOGIT, 0, 0, 0, MASKED_LOGIT, MASKED_LOGIT]]


def test_overlapping_sectors_use_maximum_relative_weight():
    log_prior = make_array(RING, "0:360:1,30:60:4,50:90:2").log_prior(to_radians(0, 55, 80))
    torch.testing.assert_close(log_prior.exp(), torch.tensor([[0.25, 1, 0.5]]))


@pytest.mark.parametrize(
    ("sectors", "message"),
    [
        ("300", "FROM:TO"),
        ("", "FROM:TO"),
        ([300, 120], r"\[\[300, 120\]\]"),
        ([], "no sector"),
        ("a:b", "valid number"),
        ("nan:30", "finite"),
        ("30:30", "two different"),
        ("0:900", "two different"),
        ("0:90:0", "positive weight"),
        ("12:18", "under 10°"),
        ("12.2:12.8", "under 10°"),
        ("0:90,200:200.5", "under 10°"),
    ],
)
def test_geometry_rejects_invalid_sectors(sectors, message):
    with pytest.raises(UserError, match=f"sectors.*{message}"):
        Geometry.of("ring6").within(sectors)


@given(SECTOR_LISTS)
def test_sectors_round_trip_through_json_and_weights(sectors):
    geometry = Geometry.of("ring6").within(sectors)
    assert Geometry.of(json.loads(geometry.model_dump_json())) == geometry
    np.testing.assert_array_equal(compute_sector_weights(find_sectors(geometry.weights > 0)), geometry.weights)


@given(SECTOR_LISTS, ANGLES)
def test_clamp_to_prior_returns_nearest_allowed_azimuth(sectors, degrees):
    clamped = float(make_array(RING, sectors).clamp_to_prior(to_radians(degrees)[None]).rad2deg())
    min_distance = 0 if is_in_sectors(degrees, sectors) else compute_azimuth_error(np.ravel(sectors), degrees).min()
    assert is_in_sectors(clamped, sectors)
    assert compute_azimuth_error(clamped, degrees) <= min_distance + 1.01


@given(SECTOR_LISTS, ANGLES, st.floats(0, 360))
def test_linear_array_reports_the_allowed_mirror_image(sectors, degrees, axis):
    array = make_array(make_rotated_line(axis), sectors)
    azimuth = to_radians(degrees)[None]
    clamped = array.clamp_to_prior(azimuth)
    assert is_in_sectors(float(clamped.rad2deg()), sectors)
    if is_in_sectors(degrees, sectors) or is_in_sectors(2 * axis - degrees, sectors):
        assert array.compute_angular_distance(clamped, azimuth).rad2deg() <= 1.01
    projected, _ = array.project_to_cone_angle(clamped, torch.full_like(clamped, 0.5))
    assert is_in_sectors(float(projected.rad2deg()), sectors)


def test_sector_across_endfire_is_reported_as_one_interval():
    mask = make_array(LINE, "100:300").is_reportable(torch.arange(360).deg2rad())
    assert mask[0].nonzero()[:, 0].tolist() == list(range(180, 301))


def test_batch_mixes_arrays_with_and_without_prior():
    geometries = [Geometry.of("kinect"), Geometry.of("libricss").within("0:90")]
    azimuths = torch.arange(72) * 0.0873
    expected = [geometry.array().log_prior(azimuths) for geometry in geometries]
    batch = Geometry.stack(geometries)
    assert torch.equal(batch.log_prior(azimuths), torch.cat(expected))
    assert torch.equal(batch.select_example(1).to("cpu").log_prior(azimuths), expected[1])


@pytest.fixture(scope="module")
def any_array_model():
    return jointnet.load("any_array")


@pytest.mark.parametrize(
    ("sectors", "expected"), [(None, 60), ("180:360", 300), ("0:360:1,180:360:2", 300), ("0:360", 60)]
)
def test_prior_resolves_front_back_ambiguity(any_array_model, sectors, expected):
    waveform = simulate_anechoic([300], LINE)[0]
    for localizer in (SrpPhat(1), any_array_model.localizer):
        directions, _ = localizer(Mixture(waveform[None], make_array(LINE, sectors)))
        assert compute_azimuth_error(directions.azimuth[0, 0].detach().rad2deg(), expected) < 3


@pytest.mark.parametrize(
    ("positions", "talker_degrees", "file_sectors", "options", "expected"),
    [
        (LINE, [300], "200:340", [], 300),
        (LINE, [300], "200:340", ["--sectors", "10:120"], 60),
        (SQUARE, [40, 200], "150:250", [], 200),
        (SQUARE, [40, 200], "150:250", ["--sectors", "300:120"], 40),
    ],
    ids=["mirror_by_file", "mirror_by_option", "exclude_by_file", "exclude_by_option"],
)
def test_transcribe_reports_only_azimuths_within_sectors(
    tmp_path, positions, talker_degrees, file_sectors, options, expected
):
    path = write_wav(tmp_path / "a.wav", simulate_anechoic(talker_degrees, positions)[0])
    (tmp_path / "a.array.json").write_text(json.dumps({"positions": positions.tolist(), "sectors": file_sectors}))
    options = [*options, "--model", "any_array", "--recognizer", "none"]
    assert run_jointnet("transcribe", path, "--out", tmp_path / "out", *options) == 0
    azimuths = [segment["azimuth"] for segment in json.loads((tmp_path / "out" / "a.json").read_text())]
    assert compute_azimuth_error(azimuths, expected).max() < 5


def test_transcribe_rejects_malformed_sectors(tmp_path, refused):
    path = write_wav(tmp_path / "a.wav", simulate_anechoic([300], LINE)[0])
    options = ["--array", "kinect", "--recognizer", "none", "--out", tmp_path / "out"]
    assert "FROM:TO" in refused("transcribe", path, *options, "--sectors", "300-120")


@pytest.mark.parametrize("name", COMPONENTS["localizer"])
def test_localizer_stays_within_sectors(name):
    spec = {"name": name} | ({"refines": True} if name == "cross_band" else {})
    for positions, sectors in [(SQUARE, [(47, 93), (101, 197)]), (SQUARE, [(300, 33)]), (LINE, [(205, 295)])]:
        model = perturb_parameters(
            JointModel(Description(array=positions, localizer=spec, extractors=["mpdr"], passes=2))
        )
        waveform = torch.stack(
            [simulate_anechoic(degrees, positions, 0.5)[0] for degrees in ([40, 200], [97], [298, 120])]
        )
        with torch.no_grad():
            output, _ = model(model.mixture(waveform, Geometry.stack([Geometry.of(positions).within(sectors)] * 3)))
        azimuths = torch.cat([output.candidates.azimuth, output.directions.azimuth], 1).rad2deg().ravel().tolist()
        assert [azimuth for azimuth in azimuths if not is_in_sectors(azimuth, sectors)] == []


def test_stream_stays_within_sectors_after_microphone_failure(tmp_path, capsys):
    waveform = simulate_anechoic([300], LINE, 6)[0]
    waveform[1, 16000:] = 0
    path = write_wav(tmp_path / "a.wav", waveform)
    assert run_jointnet("stream", path, "--array=kinect", "--sectors=180:360") == 0
    captured = capsys.readouterr()
    updates = [json.loads(line) for line in captured.out.splitlines()]
    assert "channel 1" in captured.err
    assert updates[-1]["end_time"] > 5
    assert compute_azimuth_error([update["azimuth"] for update in updates], 300).max() < 20


@pytest.mark.slow
def test_array_file_sectors_apply_to_training_and_simulation(tiny_config, tmp_path):
    array_path = tmp_path / "line.json"
    array_path.write_text(json.dumps({"positions": LINE.tolist(), "sectors": "200:340"}))
    for command in ("train", "simulate"):
        status = run_jointnet(command, tiny_config, f"--data.scenes.array={array_path}", "--out", tmp_path / command)
        assert status == 0
    clips = load_clips([tmp_path / "simulate"])
    batch = Recordings(clips, 0).load(clips).to(torch.device("cpu"))
    directions, _ = jointnet.load(tmp_path / "train").localizer(Mixture(batch.waveform, batch.array, batch.lengths))
    assert all(is_in_sectors(azimuth, [(200, 340)]) for azimuth in directions.azimuth.rad2deg().ravel().tolist())
    with (tmp_path / "train" / "metrics.csv").open() as file:
        assert max(float(row["loss/doa"] or 0) for row in csv.DictReader(file)) < 20


@given(st.integers(0, 2**32))
def test_simulated_trajectories_stay_within_sectors(seed):
    geometry = Geometry.of("ring6").within("300:120")
    scene = sample_acoustics(np.random.default_rng(seed), SceneSettings(talkers=2, walking=0.7), geometry)
    azimuths = np.degrees(scene.compute_trajectories(80000)).ravel()
    assert all(is_in_sectors(azimuth, [(299.5, 120.5)]) for azimuth in azimuths)


@pytest.mark.slow
def test_priors_recipe_writes_its_table(tmp_path, monkeypatch):
    write_wav(tmp_path / "speech.flac", 0.03 * load_speech(0, 2), subtype="PCM_16")
    monkeypatch.setattr(sys, "argv", ["priors", str(tmp_path), "--out", str(tmp_path / "table.md")])
    runpy.run_path(str(ROOT / "recipes" / "baselines" / "priors.py"), run_name="__main__")
    lines = (tmp_path / "table.md").read_text("utf-8").splitlines()
    rows = [line.split(" | ") for line in lines if "%" in line and "|" in line]
    assert len(rows) == 16
    assert all(float(row[5].rstrip("°")) <= 90 for row in rows if row[2] == "corner")
