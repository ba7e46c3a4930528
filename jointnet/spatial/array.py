"""A batch of microphone arrays: steering vectors, diffuse-field coherence, front-back ambiguity and spatial priors."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from jointnet.spatial.angles import compute_unit_vector, wrap_angle
from jointnet.spatial.hrtf import Hrtf
from jointnet.spatial.numerics import broadcast_per_example, full_precision
from jointnet.spatial.sectors import DEGREES
from jointnet.utils.caching import lazy_property

SPEED_OF_SOUND = 343.0
MAX_LINEAR_ASPECT_RATIO = 0.01
"""An array is linear if, seen from above, its width is below this fraction of its length."""
MAX_HORIZONTAL_HEIGHT_RANGE = 0.002
"""An array is horizontal if its microphone heights differ by less than this many metres."""
MASKED_LOGIT = -1e4
"""The logit of an excluded direction."""


def _reshape_per_example(values: Tensor, like: Tensor) -> Tensor:
    """Reshape `values` (batch,) to broadcast against `like` (batch, ...)."""
    return values.reshape(-1, *[1] * (like.ndim - 1))


@dataclass(frozen=True, eq=False)
class Array:
    positions: Tensor
    """(batch, mic, 3) in metres, relative to the centroid."""
    channel_mask: Tensor
    """(batch, mic): false for a faulty microphone, and for the padding of a smaller array."""
    prior: Tensor | None = None
    """(batch, 360): the log prior weight of a talker at every integer degree, from `MASKED_LOGIT` to 0."""
    hrtfs: tuple[Hrtf | None, ...] | None = None
    """Per example, the HRTF that replaces free-field propagation."""
    has_geometry: bool = True
    """If false, `positions` are not used, and whitening is estimated from the signals."""

    @classmethod
    def stack(cls, positions: Sequence[Tensor]) -> "Array":
        """Batch arrays given as (mic, 3) positions relative to any origin. Their microphone counts may differ."""
        centred = [(points - points.mean(0)).float() for points in positions]
        masks = [points.new_ones(len(points), dtype=torch.bool) for points in positions]
        return cls(pad_sequence(centred, batch_first=True), pad_sequence(masks, batch_first=True))

    def to(self, device: torch.device | str) -> "Array":
        positions = self.positions.to(device, non_blocking=True)
        channel_mask = self.channel_mask.to(device, non_blocking=True)
        prior = None if self.prior is None else self.prior.to(device, non_blocking=True)
        return Array(positions, channel_mask, prior, self.hrtfs, self.has_geometry)

    def without_geometry(self) -> "Array":
        return Array(self.positions, self.channel_mask, has_geometry=False)

    def with_channel_mask(self, channel_mask: Tensor) -> "Array":
        return replace(self, channel_mask=channel_mask.to(self.channel_mask.device))

    def select_example(self, index: int) -> "Array":
        """Return the array at `index` as a batch of size 1."""
        prior = None if self.prior is None else self.prior[index, None]
        hrtfs = self.hrtfs and (self.hrtfs[index],)
        return Array(self.positions[index, None], self.channel_mask[index, None], prior, hrtfs, self.has_geometry)

    def _apply_hrtfs(self, free_field: Tensor, compute: Callable[[Hrtf], Tensor], mic_axis_count: int) -> Tensor:
        """Replace the examples of `free_field` that have an HRTF with `compute(hrtf)`, padded in its mic axes."""
        hrtfs = self.hrtfs or ()
        result = free_field
        for hrtf in dict.fromkeys(filter(None, hrtfs)):
            values = compute(hrtf)
            values = F.pad(values, (0, self.channel_mask.shape[1] - values.shape[-1]) * mic_axis_count)
            example_mask = self.channel_mask.new_tensor([other is hrtf for other in hrtfs])
            result = torch.where(_reshape_per_example(example_mask, result), values, result)
        return result

    @lazy_property
    def reference(self) -> Tensor:
        """(batch, mic): one-hot at the reference microphone, which is the first unmasked one."""
        return (self.channel_mask & (self.channel_mask.cumsum(-1) == 1)).float()

    @lazy_property
    def isotropic_similarity(self) -> Tensor:
        """(batch,): the expected steering similarity of spatially white noise, 1 / (unmasked microphone count)."""
        return 1 / self.channel_mask.sum(-1).clamp(min=1)

    @full_precision
    def steering(
        self, frequencies: Tensor, azimuth: Tensor, elevation: Tensor, distance: Tensor | None = None
    ) -> Tensor:
        """Compute steering vectors (batch, ..., freq, mic) for angles (batch, ...), differentiable in the angles.

        The wave is planar, or spherical if `distance` (in metres) is given. Phase and gain are relative to the
        centroid, and masked microphones are 0. An example with an HRTF uses its measurements, and ignores `distance`.
        """
        direction = compute_unit_vector(azimuth, elevation)[..., None, :]
        shape = (len(self.channel_mask), *[1] * (direction.ndim - 3), self.channel_mask.shape[1])
        positions = self.positions.reshape(*shape, 3)
        gain = self.channel_mask.reshape(shape).float()
        if distance is None:
            path_advance = (direction * positions).sum(-1)
        else:
            path_length = (direction * distance[..., None, None] - positions).norm(dim=-1)
            path_advance = distance[..., None] - path_length
            gain = gain * distance[..., None] / path_length
        phase = path_advance[..., None, :] * (frequencies[:, None] * (math.tau / SPEED_OF_SOUND))
        steering = torch.complex(phase.cos() * gain[..., None, :], phase.sin() * gain[..., None, :])
        if self.hrtfs is None:
            return steering
        steering = self._apply_hrtfs(steering, lambda hrtf: hrtf.compute_steering(frequencies, azimuth, elevation), 1)
        return steering * broadcast_per_example(self.channel_mask, steering)

    def compute_diffuse_coherence(self, frequencies: Tensor) -> Tensor:
        """Compute the coherence (batch, freq, mic, mic) of a spherically isotropic field, in double precision.

        It is sinc(2 f r / c) in the free field, and for an HRTF the real part of the mean over measured directions.
        """
        positions = self.positions.double()
        spacing = (positions[:, :, None] - positions[:, None]).norm(dim=-1)
        pair_mask = self.channel_mask[:, :, None] & self.channel_mask[:, None]
        coherence = torch.sinc(spacing[:, None] * frequencies[:, None, None] * (2 / SPEED_OF_SOUND))
        coherence = self._apply_hrtfs(coherence, lambda hrtf: hrtf.compute_diffuse_coherence(frequencies), 2)
        return coherence * pair_mask[:, None]

    @lazy_property
    def _principal_axis(self) -> tuple[Tensor, Tensor]:
        """(batch,) each: whether the unmasked microphones are collinear seen from above, and the axis's azimuth."""
        weight = self.channel_mask.double()
        points = torch.view_as_complex(self.positions[..., :2].double().contiguous())
        centroid = (points * weight).sum(-1, keepdim=True) / weight.sum(-1, keepdim=True).clamp(min=1)
        points = (points - centroid) * weight
        pseudo_variance = points.square().sum(-1)
        variance = points.abs().square().sum(-1)
        is_linear = variance - pseudo_variance.abs() < MAX_LINEAR_ASPECT_RATIO**2 * (variance + pseudo_variance.abs())
        if self.hrtfs is not None:  # An HRTF resolves the front-back ambiguity.
            is_linear = is_linear & is_linear.new_tensor([hrtf is None for hrtf in self.hrtfs])
        # The branch cut avoids the x and y axes, along which real arrays lie, so rounding cannot flip the side.
        return is_linear, (torch.remainder(pseudo_variance.angle() / 2 + 0.3, math.pi) - 0.3).float()

    def _mirror_to_side(self, azimuth: Tensor, side: int) -> Tensor:
        """Mirror `azimuth` (batch, ...) to the left (1) or right (-1) of a linear array. Others are unchanged."""
        is_linear, axis = (_reshape_per_example(values, azimuth) for values in self._principal_axis)
        return torch.where(is_linear, axis + side * wrap_angle(azimuth - axis).abs(), azimuth)

    @property
    def _prior_azimuths(self) -> Tensor:
        """(360,): the integer degrees, in radians."""
        return torch.arange(DEGREES, device=self.channel_mask.device) * (math.tau / DEGREES)

    def _lookup_prior(self, azimuth: Tensor) -> Tensor:
        """Look up `prior` at `azimuth` (batch, ...), as the minimum of both adjacent degrees, so no sector grows."""
        assert self.prior is not None
        degrees = azimuth.detach().rad2deg().expand(len(self.prior), *azimuth.shape[1:])
        neighbours = torch.stack([(degrees + 1e-3).floor(), (degrees - 1e-3).ceil()], -1).long() % DEGREES
        return self.prior.gather(1, neighbours.flatten(1)).view_as(neighbours).amin(-1)

    def resolve_front_back(self, azimuth: Tensor) -> Tensor:
        """Map `azimuth` (batch, ...) to the mirror image that a linear array reports. Others are unchanged.

        That is the image with the higher prior; ties go to the side with more total prior weight, then to the left.
        """
        left = self._mirror_to_side(azimuth, 1)
        if self.prior is None:
            return left
        right = self._mirror_to_side(azimuth, -1)
        left_mass, right_mass = (
            self._lookup_prior(self._mirror_to_side(self._prior_azimuths[None], side)).exp().sum(-1) for side in (1, -1)
        )
        tie_break = _reshape_per_example(torch.where(right_mass > left_mass + 1e-3, 1e-3, -1e-3), azimuth)
        return torch.where(self._lookup_prior(right) - self._lookup_prior(left) + tie_break > 0, right, left)

    def clamp_to_prior(self, azimuth: Tensor) -> Tensor:
        """Move every `azimuth` (batch, ...) that the prior excludes to the nearest allowed degree."""
        if self.prior is None:
            return azimuth
        azimuth = self.resolve_front_back(azimuth)
        candidates = self._prior_azimuths
        distances = self.compute_angular_distance(azimuth.detach()[..., None], candidates.view(*[1] * azimuth.ndim, -1))
        is_allowed = broadcast_per_example(self.is_reportable(candidates), distances)
        nearest = candidates[distances.masked_fill(~is_allowed, math.inf).argmin(-1)]
        return torch.where(self._lookup_prior(azimuth) > MASKED_LOGIT, torch.remainder(azimuth, math.tau), nearest)

    def project_to_cone_angle(self, azimuth: Tensor, elevation: Tensor) -> tuple[Tensor, Tensor]:
        """Map angles (batch, ...) to the direction at elevation 0 that has the same steering vector.

        This applies to a horizontal linear array, which resolves only the angle from its axis. Other arrays' angles,
        and angles whose projection the prior excludes, are unchanged.
        """
        heights = self.positions[..., 2]
        max_height = torch.where(self.channel_mask, heights, -math.inf).amax(-1)
        max_depth = torch.where(self.channel_mask, -heights, -math.inf).amax(-1)
        is_linear, axis = self._principal_axis
        is_horizontal = max_height + max_depth < MAX_HORIZONTAL_HEIGHT_RANGE
        is_projected = _reshape_per_example(is_linear & is_horizontal, azimuth)
        axis = _reshape_per_example(axis, azimuth)
        cosine = (azimuth - axis).cos() * elevation.cos()
        projected = torch.remainder(axis + torch.atan2((1 - cosine.square()).clamp(min=1e-8).sqrt(), cosine), math.tau)
        if self.prior is not None:
            projected = torch.remainder(self.resolve_front_back(projected), math.tau)
            is_projected = is_projected & (self._lookup_prior(projected) > MASKED_LOGIT)
        return torch.where(is_projected, projected, azimuth), torch.where(is_projected, 0, elevation)

    def is_on_reported_side(self, azimuth: Tensor) -> Tensor:
        """Compute a mask (batch, point) for `azimuth` (point,) that is false where `resolve_front_back` mirrors."""
        return wrap_angle(self.resolve_front_back(azimuth[None]) - azimuth).abs() < 1e-3

    def is_reportable(self, azimuth: Tensor) -> Tensor:
        """Compute a mask (batch, point) for `azimuth` (point,) that is false where it is mirrored or excluded."""
        mask = self.is_on_reported_side(azimuth)
        return mask if self.prior is None else mask & (self._lookup_prior(azimuth[None]) > MASKED_LOGIT)

    def log_prior(self, azimuth: Tensor) -> Tensor:
        """Compute the log prior (batch, point) of `azimuth` (point,), at most 0. Localizers add it to their logits."""
        log_weight = 0.0 if self.prior is None else self._lookup_prior(azimuth[None])
        return torch.where(self.is_reportable(azimuth), log_weight, MASKED_LOGIT)

    def compute_angular_distance(self, first: Tensor, second: Tensor) -> Tensor:
        """Compute the angle between azimuths (batch, ...), treating a linear array's mirror images as equal."""
        return wrap_angle(self._mirror_to_side(first, 1) - self._mirror_to_side(second, 1)).abs()
