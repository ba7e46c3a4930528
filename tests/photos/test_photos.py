import json

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import ExifTags, Image

from jointnet.io.outputs import JOURNAL_FILENAME
from jointnet.photos import View, find_free_sectors, open_views
from jointnet.spatial import Geometry
from tests.helpers import compute_azimuth_error, run_jointnet

WALL_LABEL = 0
FLOOR_LABEL = 3
TABLE_LABEL = 15
MARGIN_DEGREES = 5


def label_directions(azimuth, elevation, start, end):
    """Floor below -10° between two azimuths, the table under the array below -40°, and wall elsewhere."""
    is_floor = ((azimuth - start) % 360 <= (end - start) % 360) & (elevation < -10)
    return np.select([elevation < -40, is_floor], [TABLE_LABEL, FLOOR_LABEL], WALL_LABEL).astype(np.uint8)


def render_panorama(start, end, heading=0):
    x, y = np.meshgrid(np.arange(720) + 0.5, np.arange(360) + 0.5)
    return label_directions(heading + 180 - x / 2, 90 - y / 2, start, end)


def render_photo(start, end, heading, fov, size=(320, 240)):
    """Casts a ray through each pixel."""
    x, y = np.meshgrid(*(np.arange(length) + 0.5 - length / 2 for length in size))
    yaw = np.radians(heading)
    focal_length = size[0] / 2 / np.tan(np.radians(fov) / 2)
    forward = np.array([np.cos(yaw), np.sin(yaw)])
    right = np.array([np.sin(yaw), -np.cos(yaw)])
    east, north = np.moveaxis(focal_length * forward + x[..., None] * right, -1, 0)
    return label_directions(*np.degrees([np.arctan2(north, east), np.arctan2(-y, np.hypot(east, north))]), start, end)


def make_photo_view(start, end, heading, fov):
    return View("", Image.fromarray(render_photo(start, end, heading, fov)), heading, fov)


def save_image(path, pixels, **options):
    Image.fromarray(pixels).save(path, **options)
    return path


def assert_single_sector(sectors, start, end, tolerance=1.01):
    assert len(sectors) == 1
    assert compute_azimuth_error(sectors[0][:2], [start - MARGIN_DEGREES, end + MARGIN_DEGREES]).max() < tolerance


@given(st.integers(0, 359), st.integers(20, 300), st.integers(0, 359))
def test_find_free_sectors_locates_floor_in_panorama_and_photos(start, width, heading):
    end = (start + width) % 360
    photos = [make_photo_view(start, end, heading + offset, 100) for offset in range(0, 360, 90)]
    assert_single_sector(find_free_sectors(photos), start, end)
    panorama = View("", Image.fromarray(render_panorama(start, end, heading)), heading, None)
    assert_single_sector(find_free_sectors([panorama]), start, end)


def test_find_free_sectors_allows_uncovered_directions():
    assert_single_sector(find_free_sectors([make_photo_view(0, 90, 0, 80)]), 0, 320)


def test_panorama_azimuth_increases_to_the_left(tmp_path):
    labels = np.zeros((180, 360), np.uint8)
    labels[100:, 90:150] = FLOOR_LABEL
    assert_single_sector(find_free_sectors(open_views([save_image(tmp_path / "a.png", labels)])), 30, 90)


def test_open_views_reads_exif_orientation_and_fov(tmp_path):
    fov = np.degrees(2 * np.arctan(12 / 18))  # A 36 by 24 mm frame in portrait orientation, with an 18 mm lens.
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    exif.get_ifd(ExifTags.IFD.Exif)[ExifTags.Base.FocalLengthIn35mmFilm] = 18
    headings = list(range(0, 360, 60))
    paths = [
        save_image(tmp_path / f"{heading}.png", np.rot90(render_photo(20, 100, heading, fov, (200, 300))), exif=exif)
        for heading in headings
    ]
    assert_single_sector(find_free_sectors(open_views(paths, headings)), 20, 100)


def test_prior_prints_sectors_and_writes_array_file(tmp_path, capsys):
    image_path = save_image(tmp_path / "a.png", render_panorama(299.9, 120.1) + 1)
    output_path = tmp_path / "new" / "array.json"
    options = ["--first-label", 1, "--elsewhere", 0.1, "--array", "respeaker", "--out", output_path]
    assert run_jointnet("prior", image_path, *options) == 0
    sectors_text = capsys.readouterr().out.strip()
    assert_single_sector(json.loads(output_path.read_text())["sectors"][:1], 300, 120)
    assert sectors_text.endswith(",0:360:0.1")
    assert Geometry.of(output_path) == Geometry.of("respeaker").within(sectors_text)


@pytest.fixture
def prior_argv(tmp_path, monkeypatch):
    """A command that has written room.json from a.png. b.png shows another room."""
    monkeypatch.chdir(tmp_path)
    save_image("a.png", render_panorama(0, 90))
    save_image("b.png", render_panorama(180, 270))
    argv = ["prior", "a.png", "--array", "respeaker", "--out", "room.json"]
    assert run_jointnet(*argv) == 0
    return argv


def test_prior_replaces_its_output_for_same_images(prior_argv):
    assert run_jointnet(*prior_argv, "--elsewhere", 0.5) == 0
    assert Geometry.of("room.json").sectors[-1] == (0, 360, 0.5)


@pytest.mark.parametrize("has_journal", [True, False])
def test_prior_keeps_output_of_other_images(prior_argv, tmp_path, refused, has_journal):
    if not has_journal:
        (tmp_path / JOURNAL_FILENAME).unlink()
    content = (tmp_path / "room.json").read_bytes()
    assert "room.json: exists" in refused("prior", "b.png", *prior_argv[2:])
    assert (tmp_path / "room.json").read_bytes() == content
    assert run_jointnet(*prior_argv) == 0


@pytest.mark.parametrize("output_name", ["a.png", "array.json"])
def test_prior_keeps_its_input_files(prior_argv, tmp_path, refused, output_name):
    (tmp_path / "array.json").write_text('{"positions": [[0, 0, 0], [0.1, 0, 0], [0, 0.1, 0]]}')
    content = (tmp_path / output_name).read_bytes()
    assert f"{output_name}: exists" in refused("prior", "a.png", "--array", "array.json", "--out", output_name)
    assert (tmp_path / output_name).read_bytes() == content


@pytest.mark.parametrize(
    ("command_line", "expected_message"),
    [
        ("absent.png", "absent.png: not readable"),
        ("page.png", "page.png: not readable"),
        ("colour.png", "--segmenter"),
        ("from_one.png", "--first-label 1"),
        ("photo.png", "--headings"),
        ("photo.png --headings 0", "--fov"),
        ("photo.png --headings 0,90 --fov 60", "one azimuth per image"),
        ("photo.png --headings north", "--headings"),
        ("photo.png --headings 0 --fov 200", "--fov: 200 is out of range"),
        ("photo.png --headings 0 --fov 60 --elsewhere 2", "--elsewhere: 2 is out of range"),
        ("photo.png --out a.json", "--array"),
        ("colour.png --segmenter .", "could not be loaded"),
    ],
)
def test_prior_rejects_invalid_input(tmp_path, monkeypatch, refused, command_line, expected_message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "page.png").write_text("<html>")
    save_image("colour.png", np.zeros((8, 16, 3), np.uint8))
    save_image("from_one.png", render_panorama(0, 90) + 1)
    save_image("photo.png", render_photo(0, 90, 0, 60))
    assert expected_message in refused("prior", *command_line.split())


def save_segmenter(directory, class_names):
    """A tiny SegFormer, briefly trained to assign red pixels to the first class and blue pixels to the second."""
    from transformers import SegformerConfig, SegformerForSemanticSegmentation

    sizes = {"num_encoder_blocks": 1, "depths": [1], "sr_ratios": [8], "hidden_sizes": [8], "num_attention_heads": [1]}
    id2label = dict(enumerate(class_names))
    config = SegformerConfig(
        **sizes, patch_sizes=[2], strides=[2], mlp_ratios=[1], decoder_hidden_size=8, id2label=id2label
    )
    network = SegformerForSemanticSegmentation(config)
    labels = torch.randint(2, (8, 8, 8)).repeat_interleave(2, 1).repeat_interleave(2, 2)
    pixels = 4 * torch.eye(3)[2 * labels].movedim(-1, 1) - 2
    optimizer = torch.optim.Adam(network.parameters(), 0.01)
    for _ in range(60):
        optimizer.zero_grad()
        network(pixels, labels).loss.backward()
        optimizer.step()
    network.save_pretrained(directory)
    processor = {"image_processor_type": "SegformerImageProcessor", "size": {"height": 128, "width": 128}}
    (directory / "preprocessor_config.json").write_text(json.dumps(processor))
    return directory


def save_colour_image(path, labels):
    return save_image(path, np.where(labels[..., None] == FLOOR_LABEL, [255, 0, 0], [0, 0, 255]).astype(np.uint8))


def test_segmenter_labels_panorama_and_photos(tmp_path, capsys):
    model_directory = save_segmenter(tmp_path / "ade", ["floor, flooring", "wall"])
    panorama_path = save_colour_image(tmp_path / "panorama.jpg", render_panorama(20, 130))
    photo_paths = [
        save_colour_image(tmp_path / f"{heading}.jpg", render_photo(20, 130, heading, 100))
        for heading in (0, 90, 180, 270)
    ]
    for argv in ([panorama_path], [*photo_paths, "--headings", "0,90,180,270", "--fov", 100]):
        assert run_jointnet("prior", *argv, "--segmenter", model_directory) == 0
        assert_single_sector(Geometry.of("ring6").within(capsys.readouterr().out.strip()).sectors, 20, 130, tolerance=3)


def test_segmenter_rejects_model_without_floor_class(tmp_path, refused):
    image_path = save_colour_image(tmp_path / "panorama.jpg", render_panorama(20, 130))
    model_directory = save_segmenter(tmp_path / "roads", ["road", "car"])
    assert "ADE20K" in refused("prior", image_path, "--segmenter", model_directory)
