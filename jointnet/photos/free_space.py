"""The azimuth sectors in which a talker could stand or sit, from semantically segmented views."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from scipy.ndimage import maximum_filter1d, median_filter

from jointnet.photos.views import View
from jointnet.spatial.sectors import DEGREES, MIN_SECTOR_DEGREES, Sector, find_sectors
from jointnet.utils.errors import UserError, format_truncated_list


class FreeSpaceClass(NamedTuple):
    """A semantic class that indicates space for people."""

    label: int
    """Its zero-based ADE20K label."""
    min_fraction: float
    """The fraction of an azimuth's pixels that it must exceed."""


FREE_SPACE_CLASSES = {
    "floor": FreeSpaceClass(3, 0.05),
    "rug": FreeSpaceClass(28, 0.05),
    "table": FreeSpaceClass(15, 0.15),
    "desk": FreeSpaceClass(33, 0.15),
    "coffee table": FreeSpaceClass(64, 0.05),
    "chair": FreeSpaceClass(19, 0.03),
    "armchair": FreeSpaceClass(30, 0.03),
    "swivel chair": FreeSpaceClass(75, 0.03),
    "seat": FreeSpaceClass(31, 0.03),
    "sofa": FreeSpaceClass(23, 0.03),
    "television receiver": FreeSpaceClass(89, 0.05),
    "person": FreeSpaceClass(12, 0.03),
}
ELEVATIONS_DEGREES = np.arange(-29.75, 30, 0.5)
"""Below these, the camera sees the surface under the array, even in the direction of a wall."""
MEDIAN_FILTER_DEGREES = 5

Labeller = Callable[[View], np.ndarray]
"""Returns a view's zero-based ADE20K labels as (row, column), at any resolution."""


def read_label_map(view: View, first_label: int = 0) -> np.ndarray:
    """The labels of an image that is a label map, in which `first_label` denotes ADE20K's first class, the wall."""
    if len(view.image.getbands()) > 1:
        raise UserError(f"{view.name}: a colour image is not a label map. Name a segmentation model with --segmenter.")
    return np.asarray(view.image).astype(np.int32) - first_label


def find_free_sectors(
    views: Sequence[View], labeller: Labeller = read_label_map, background_weight: float = 0.0
) -> list[Sector]:
    """The sectors in which a free-space class exceeds its fraction, or which no view covers, widened by a margin.

    All other azimuths get `background_weight`.
    """
    if not 0 <= background_weight < 1:
        raise UserError(f"--elsewhere: {background_weight:g} is out of range. Give a weight from 0 to under 1.")
    azimuth, elevation = np.meshgrid(np.arange(DEGREES), ELEVATIONS_DEGREES)
    class_labels, min_fractions = np.array(list(FREE_SPACE_CLASSES.values())).T
    visible_counts = np.zeros(DEGREES)
    class_counts = np.zeros((len(FREE_SPACE_CLASSES), DEGREES))
    for view in views:
        label_map = labeller(view)
        x, y = view.project_directions(azimuth, elevation)
        is_visible = (x >= 0) & (x < 1) & (y >= 0) & (y < 1)
        height, width = label_map.shape
        labels = label_map[(y * is_visible * height).astype(int), (x * is_visible * width).astype(int)]
        visible_counts += is_visible.sum(0)
        class_counts += ((labels == class_labels[:, None, None]) & is_visible).sum(1)
    is_free = (class_counts > min_fractions[:, None] * visible_counts).any(0)
    is_free = median_filter(is_free, MEDIAN_FILTER_DEGREES, mode="wrap")
    if not is_free.any():
        raise UserError(
            f"{format_truncated_list([view.name for view in views], 2)}: no floor, table or seat is visible. "
            "Take level pictures from the array's position. If the wall is label 1, pass --first-label 1."
        )
    is_allowed = maximum_filter1d(is_free | (visible_counts == 0), MIN_SECTOR_DEGREES + 1, mode="wrap")
    sectors = find_sectors(is_allowed)
    if background_weight > 0 and not is_allowed.all():
        sectors.append(Sector(0.0, float(DEGREES), background_weight))
    return sectors
