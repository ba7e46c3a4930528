"""Sectors, the user's spatial prior on azimuth: parsing, validation, and conversion to a weight per degree."""

from typing import Annotated, Any, NamedTuple

import numpy as np
from pydantic import AfterValidator, BeforeValidator

DEGREES = 360
MIN_SECTOR_DEGREES = 10
"""The minimum sector width in degrees, which is the grid step of the coarsest localizer."""


class Sector(NamedTuple):
    """The azimuths from `first` anticlockwise to `last`, in degrees. Weights are relative to the other sectors."""

    first: float
    last: float
    weight: float = 1.0

    @property
    def width(self) -> float:
        return (self.last - self.first) % DEGREES or DEGREES

    def __str__(self) -> str:
        return ":".join(f"{value:g}" for value in self[: 2 if self.weight == 1 else 3])


def compute_sector_weights(sectors: list[Sector]) -> np.ndarray:
    """Compute (360,): for every degree, the maximum weight of the sectors that contain it, or 0."""
    degrees = np.arange(DEGREES)
    return np.max([sector.weight * ((degrees - sector.first) % DEGREES <= sector.width) for sector in sectors], 0)


def find_sectors(is_allowed: np.ndarray) -> list[Sector]:
    """Convert the circular runs of true values in `is_allowed` (360,) to sectors."""
    if is_allowed.all():
        return [Sector(0.0, float(DEGREES))]
    starts = np.flatnonzero(is_allowed & ~np.roll(is_allowed, 1))
    ends = np.flatnonzero(is_allowed & ~np.roll(is_allowed, -1))
    if is_allowed[0] and is_allowed[-1]:  # The last run wraps around 0°.
        ends = np.roll(ends, -1)
    return [Sector(float(start), float(end)) for start, end in zip(starts, ends, strict=True)]


def _parse_sectors(value: Any) -> Any:
    """Parse a string such as '300:120,150:170:0.2', or a list of such sectors as strings or as lists of numbers."""
    items = value.split(",") if isinstance(value, str) else value
    if not isinstance(items, list | tuple) or not items:
        raise ValueError(f"{value!r} contains no sector. Write FROM:TO in degrees, such as '300:120'.")
    rows = [item.split(":") if isinstance(item, str) else item for item in items]
    for row, item in zip(rows, items, strict=True):
        if not isinstance(row, list | tuple) or len(row) not in (2, 3):
            raise ValueError(
                f"{item!r} is not a valid sector. Write FROM:TO, FROM:TO:WEIGHT, or a list such as [[300, 120]]."
            )
    return rows


def _validate_sectors(sectors: list[Sector]) -> list[Sector]:
    for sector in sectors:
        if sector.first == sector.last or max(abs(sector.first), abs(sector.last)) > DEGREES:
            raise ValueError(f"{sector} is not a valid sector. Specify two different azimuths in [-360, 360].")
        if not sector.weight > 0:
            raise ValueError(
                f"{sector} must have a positive weight. To exclude directions, omit them from all sectors."
            )
    runs = find_sectors(compute_sector_weights(sectors) > 0)
    if not runs or any(run.first == run.last or run.width < MIN_SECTOR_DEGREES for run in runs):
        raise ValueError(
            f"a sector is under {MIN_SECTOR_DEGREES}° wide, and could fall between the points of a localizer's grid. "
            "Widen it, or steer to a fixed direction with --direction."
        )
    return sectors


SectorList = Annotated[list[Sector], BeforeValidator(_parse_sectors), AfterValidator(_validate_sectors)]
