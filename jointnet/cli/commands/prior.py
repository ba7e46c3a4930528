"""Find where talkers can be, from a panorama or from photos."""

from __future__ import annotations

import glob
import json
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from jointnet.utils.errors import UserError

if TYPE_CHECKING:
    from jointnet.spatial.sectors import Sector


def _parse_azimuths(text: str) -> list[float]:
    try:
        return [float(azimuth) for azimuth in text.split(",")]
    except ValueError:
        raise ArgumentTypeError(f"{text!r} is not a list of azimuths in degrees, such as 0,90,180") from None


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "images", nargs="+", type=Path, metavar="IMAGE", help="one 360° panorama or several photos, or their label maps"
    )
    parser.add_argument(
        "--headings",
        type=_parse_azimuths,
        metavar="A,A",
        help="each image's azimuth at its middle (a panorama's default: 0)",
    )
    parser.add_argument("--fov", type=float, metavar="DEGREES", help="photos' horizontal field of view (default: EXIF)")
    parser.add_argument(
        "--segmenter",
        metavar="MODEL",
        help="an ADE20K model's Hugging Face name or directory (default: read label maps)",
    )
    parser.add_argument(
        "--first-label", type=int, choices=[0, 1], default=0, help="the wall's value in label maps (default: 0)"
    )
    parser.add_argument(
        "--elsewhere", type=float, default=0.0, metavar="W", help="the weight of other directions (default: 0)"
    )
    parser.add_argument("--array", help="a preset's name, a JSON or a SOFA file, to add the sectors to")
    parser.add_argument(
        "--out", type=Path, metavar="FILE", help="the JSON file to write that array to, with the sectors"
    )


def _read_array_with_sectors(path: Path) -> dict[str, Any] | None:
    with suppress(ValueError):
        values = json.loads(path.read_bytes())
        if isinstance(values, dict) and "sectors" in values:
            return values
    return None


def _find_sectors(arguments: Namespace) -> list[Sector]:
    from jointnet.photos import find_free_sectors, open_views
    from jointnet.photos.free_space import Labeller, read_label_map

    views = open_views(arguments.images, arguments.headings, arguments.fov)
    labeller: Labeller = partial(read_label_map, first_label=arguments.first_label)
    if arguments.segmenter is not None:
        from jointnet.photos.segmenter import Segmenter

        labeller = Segmenter(arguments.segmenter)
    return find_free_sectors(views, labeller, arguments.elsewhere)


def _write_array_file(arguments: Namespace) -> list[Sector]:
    """Find the sectors, write the array with them to `--out`, and return them."""
    from jointnet.io.atomic_write import write_json
    from jointnet.io.outputs import OutputSet
    from jointnet.spatial import Geometry

    output_path = arguments.out
    if output_path.is_dir():
        raise UserError(f"{output_path}: is a directory. Name the array file to write, such as array.json.")
    geometry = Geometry.of(arguments.array)
    outputs = OutputSet(
        output_path.parent,
        "prior",
        inputs=[*arguments.images, geometry.model_dump_json(include={"positions", "channels"})],
        patterns=[glob.escape(output_path.name)],
        is_legacy_output=lambda path: _read_array_with_sectors(path) is not None,
    )
    outputs.check()
    sectors = _find_sectors(arguments)
    values = geometry.within(sectors).model_dump(mode="json", exclude_none=True)
    # A file without a journal entry does not name its images, so it is replaced only by the same content.
    outputs = replace(outputs, is_legacy_output=lambda path: _read_array_with_sectors(path) == values)
    with outputs.stage() as staging_directory:
        write_json(staging_directory / output_path.name, values)
    return sectors


def run(arguments: Namespace) -> None:
    if (arguments.array is None) != (arguments.out is None):
        raise UserError("--array and --out: one is missing. Give both for an array file, or neither to print sectors.")
    sectors = _find_sectors(arguments) if arguments.out is None else _write_array_file(arguments)
    print(",".join(map(str, sectors)))
