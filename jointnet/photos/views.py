"""Images from a level camera at the array, and the projection of directions onto their pixels."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, ImageOps

from jointnet.utils.errors import UserError

FULL_FRAME_DIAGONAL_MM = math.hypot(36, 24)
MIN_PANORAMA_ASPECT_RATIO = 1.9


@dataclass(frozen=True, eq=False)
class View:
    """Angles are in degrees."""

    name: str
    image: Image.Image
    heading: float
    """The azimuth of the middle column."""
    fov: float | None
    """The horizontal field of view of a pinhole camera, or None for an equirectangular panorama."""

    def project_directions(self, azimuth: np.ndarray, elevation: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each direction's x and y as fractions of the image's width and height; outside [0, 1) if it is not visible.

        x increases clockwise, which is towards lower azimuths.
        """
        yaw = np.radians((self.heading - azimuth + 180) % 360 - 180)
        pitch = np.radians(elevation)
        if self.fov is None:
            x = yaw / math.tau
            y = pitch / math.tau
        else:
            focal_length = 0.5 / math.tan(math.radians(self.fov) / 2)
            depth = np.cos(yaw).clip(min=1e-9)
            x = focal_length * np.sin(yaw) / depth
            y = focal_length * np.tan(pitch) / depth
        return 0.5 + x, 0.5 - y * self.image.width / self.image.height


def _read_image(path: Path) -> tuple[Image.Image, float | None]:
    """The image with its EXIF orientation applied, and the horizontal field of view from its EXIF focal length."""
    try:
        with Image.open(path) as file:
            focal_length = file.getexif().get_ifd(ExifTags.IFD.Exif).get(ExifTags.Base.FocalLengthIn35mmFilm)
            image = ImageOps.exif_transpose(file)
    except (OSError, Image.DecompressionBombError) as error:
        raise UserError(f"{path}: not readable as an image ({error}). Give a JPEG or PNG file.") from None
    sensor_width = FULL_FRAME_DIAGONAL_MM * image.width / math.hypot(*image.size)
    return image, math.degrees(2 * math.atan(sensor_width / 2 / focal_length)) if focal_length else None


def open_views(paths: Sequence[Path], headings: Sequence[float] | None = None, fov: float | None = None) -> list[View]:
    """A single wide image without `fov` is a 360° panorama. All other images are photos, which need `headings`."""
    if fov is not None and not 0 < fov < 180:
        raise UserError(f"--fov: {fov:g} is out of range. Give degrees, over 0 and under 180.")
    if headings is not None and not (len(headings) == len(paths) and all(map(math.isfinite, headings))):
        raise UserError(f"--headings: {list(headings)} for {len(paths)} images. Give one azimuth per image, in order.")
    views = []
    for path, heading in zip(paths, headings or [0.0] * len(paths), strict=True):
        image, exif_fov = _read_image(path)
        is_panorama = len(paths) == 1 and fov is None and image.width >= MIN_PANORAMA_ASPECT_RATIO * image.height
        if not is_panorama and headings is None:
            raise UserError(f"{path}: a photo needs its heading. Pass --headings, or give one 360° panorama.")
        if not is_panorama and not (fov or exif_fov):
            raise UserError(f"{path}: its EXIF data has no focal length. Pass its horizontal field of view as --fov.")
        views.append(View(str(path), image, heading, None if is_panorama else fov or exif_fov))
    return views
