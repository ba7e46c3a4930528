"""Training an extractor's beamwidth input: each talker's labels are replaced by those of a random angular region."""

import math
from dataclasses import replace
from typing import Annotated

import torch
from pydantic import Field

from jointnet.data import Batch
from jointnet.train.lazy_texts import Texts, replace_texts_lazily
from jointnet.utils.validation import Range, Settings, UnitInterval

BOUNDARY_TOLERANCE_RAD = 1e-5


class Regions(Settings):
    width: Range[Annotated[float, Field(gt=0, le=360)]] = (15.0, 45.0)
    """In degrees."""
    anywhere: UnitInterval = 0.2
    """The fraction of regions with a random centre, which are mostly empty. The others contain their talker."""


def convert_to_regions(batch: Batch, settings: Regions) -> Batch:
    """A region's target is the sum of the talkers in it. Texts are kept if each region has only its talker.

    Reading the texts synchronizes with the device, which only a recognition loss does.
    """
    labels = batch.labels
    draws = torch.rand(4, *labels.azimuth.shape).to(labels.azimuth.device, non_blocking=True)
    width_draw, offset_draw, placement_draw, centre_draw = draws
    min_width, max_width = settings.width
    width = (min_width + width_draw * (max_width - min_width)).deg2rad()
    talker_centre = labels.azimuth + (offset_draw - 0.5) * width
    centre = torch.where(placement_draw < settings.anywhere, centre_draw * math.tau, talker_centre) % math.tau
    distances = batch.array.compute_angular_distance(centre[:, :, None], labels.azimuth[:, None])
    talker_mask = labels.present
    is_inside = distances <= width[..., None] / 2 + BOUNDARY_TOLERANCE_RAD
    is_inside &= talker_mask[:, None] & talker_mask[..., None]

    def select_texts() -> Texts:
        is_unchanged = (is_inside == torch.diag_embed(talker_mask)).flatten(1).all(1).tolist()
        return [texts if unchanged else None for texts, unchanged in zip(labels.texts, is_unchanged, strict=True)]

    targets = None if labels.targets is None else is_inside.float() @ labels.targets
    region_labels = replace(labels, azimuth=centre, beamwidth=width, targets=targets)
    return replace(batch, labels=replace_texts_lazily(region_labels, select_texts))
