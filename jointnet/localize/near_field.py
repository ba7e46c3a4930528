"""SRP-PHAT over a 3-D grid of positions near the array, for one close talker such as the user of a tablet."""

import math
from dataclasses import replace

import torch
from pydantic import PositiveFloat
from torch import Tensor

from jointnet.layers import Localizer, State, register
from jointnet.localize.srp import compute_phat_scm
from jointnet.spatial import Directions, Mixture
from jointnet.spatial.covariance import compute_quadratic_form, compute_trace
from jointnet.spatial.numerics import make_safe_denominator
from jointnet.utils.errors import UserError
from jointnet.utils.validation import Range

BAND_HZ = 300, 5000
SCORE_LOGIT_SCALE = 40.0
MIN_COHERENCE = 0.03
"""The coherence above which the talker is active."""
MAX_POSITION_COUNT = 20000


def _convert_to_spherical(positions: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return the azimuth, elevation and distance of (..., 3). An offset defines the angles on the z axis."""
    shifted = positions + 1e-6
    x, y, z = shifted.unbind(-1)
    return torch.atan2(y, x) % (2 * torch.pi), torch.atan2(z, torch.hypot(x, y)), shifted.norm(dim=-1)


@register("localizer", "near_field")
class NearField(Localizer):
    """Searches the box `x`, `y`, `z` (metres from the array's centroid) in steps of `step`, with spherical waves.

    It estimates azimuth, elevation and distance. The defaults suit a talker in front of the `chime4` tablet.
    """

    def __init__(
        self,
        x: Range[float] = (-0.3, 0.3),
        y: Range[float] = (-0.3, 0.3),
        z: Range[float] = (0.15, 0.45),
        step: PositiveFloat = 0.05,
    ) -> None:
        super().__init__()
        self.talkers = 1
        self.axes = [(low, high, round((high - low) / step) + 1) for low, high in (x, y, z)]
        position_count = math.prod(point_count for _, _, point_count in self.axes)
        if position_count > MAX_POSITION_COUNT:
            raise UserError(
                f"model.localizer.step={step:g} gives {position_count} grid positions, and the limit is "
                f"{MAX_POSITION_COUNT}. Increase step, or narrow x, y and z."
            )

    def forward(self, mixture: Mixture, state: State = None) -> tuple[Directions, State]:
        positions = torch.cartesian_prod(*(torch.linspace(*axis, device=mixture.device) for axis in self.axes))
        grid_azimuth, grid_elevation, grid_distance = _convert_to_spherical(positions)
        band = mixture.stft.band(*BAND_HZ)
        scm = compute_phat_scm(mixture, band)
        steering = mixture.array.steering(
            mixture.frequencies[band], grid_azimuth[None], grid_elevation[None], grid_distance[None]
        )
        steered_power = compute_quadratic_form(steering.sgn().permute(0, 3, 2, 1), scm).sum((1, 2))
        auto_power = make_safe_denominator(compute_trace(scm).flatten(1).sum(1, keepdim=True))
        mic_count = mixture.array.channel_mask.sum(-1, keepdim=True)
        # 0 for uncorrelated channels, and 1 for a single source at that position.
        coherence = (steered_power / auto_power - 1) / (mic_count - 1).clamp(min=1)
        log_prior = mixture.array.log_prior(grid_azimuth)
        scores = coherence.relu() * log_prior.exp()
        max_score = scores.amax(-1, keepdim=True)
        posterior = (SCORE_LOGIT_SCALE * scores / max_score.clamp(min=MIN_COHERENCE) + log_prior).softmax(-1)
        azimuth, elevation, distance = _convert_to_spherical((posterior[..., None] * positions).sum(1, keepdim=True))
        activity_logit = 4 * (max_score.clamp(min=1e-4) / MIN_COHERENCE).log()
        directions = Directions.at(azimuth, elevation)
        return replace(directions, distance=distance[..., None], activity_logit=activity_logit[..., None]), None
