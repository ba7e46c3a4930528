"""A spatial prior from a panorama or a set of photos (after Swietojanski and Miksik)."""

from jointnet.photos.free_space import find_free_sectors
from jointnet.photos.views import View, open_views

__all__ = ["View", "find_free_sectors", "open_views"]
