"""A learned localizer that is independent of the number, order and geometry of the microphones."""

import math
from dataclasses import replace
from typing import Annotated, NamedTuple

import torch
from pydantic import Field, NonNegativeInt, PositiveInt
from torch import Tensor

from jointnet.layers import Localizer, State, register
from jointnet.localize.any_array_networks import BAND_COUNT, WEIGHTING_COUNT, BinWeights, CircularNetwork, select_bins
from jointnet.localize.deflation import DoaEstimate, decode_peak, run_deflation, stack_estimates
from jointnet.localize.false_source_penalty import compute_false_source_penalty
from jointnet.spatial import Directions, Grid, Mixture, Signal, Stft
from jointnet.spatial.array import MASKED_LOGIT
from jointnet.spatial.covariance import SteeredPower, compute_quadratic_form, compute_scm, compute_trace
from jointnet.spatial.directions import ACTIVE_LOGIT
from jointnet.spatial.ratio_masks import estimate_ratio_masks
from jointnet.utils.validation import validate

ELEVATION_STEP_RAD = math.radians(5)
ELEVATION_MARGIN_RAD = math.radians(15)
"""How far the elevation search extends beyond the lowest and highest of `elevations`."""
MAX_REFINEMENT_RAD = math.radians(15)
SUPPRESSION_STD_RAD = math.radians(7)
SUPPRESSION_PENALTY = 10
EXTRA_SOURCE_COUNT = 2
"""Additional deflation steps under a spatial prior, for the sources that it excludes."""
PRIOR_EDGE_STD_RAD = math.radians(3)
"""The width of the Gaussian by which a source's activity decays outside the prior's sectors."""


class _PooledSpectra(NamedTuple):
    """Spatial spectra of weighted bins, per weighting and frequency band."""

    scm: Tensor
    """(batch, weighting, freq, mic, mic)."""
    centered_maps: Tensor
    """(batch, weighting · band · elevation, point): the weighted mean steering similarity, minus `mean_similarity`."""
    mean_similarity: Tensor
    """(batch, weighting · band, 1): its mean over the grid."""
    total_weight: Tensor
    """(batch, weighting · band, 1)."""


class _SpatialFeatures:
    """The whitened bins of a mixture, and the steering vectors of the search grid."""

    def __init__(self, mixture: Mixture, point_count: int, elevations: list[float], bins: slice) -> None:
        whitened = mixture.whitened
        self.mixture = mixture
        self.elevations = elevations
        self.bins = bins
        self.grid = Grid.circle(point_count, elevations[0], mixture.device)
        self.unit_spectrum = whitened.unit.transpose(1, 2)[:, bins].contiguous().transpose(1, 2)
        self.energy = whitened.energy[:, bins]
        self.front_back_mask = torch.where(mixture.array.is_on_reported_side(self.grid.azimuth), 0.0, MASKED_LOGIT)
        grid_azimuth = self.grid.azimuth.repeat(1, len(elevations))
        grid_elevation = torch.cat([torch.full_like(self.grid.azimuth, elevation) for elevation in elevations])[None]
        self._steered_power = SteeredPower(whitened.steering(grid_azimuth, grid_elevation, bins), BAND_COUNT)

    def pool_spectra(self, bin_weights: Tensor) -> _PooledSpectra:
        """Average the steering similarity over time and within bands, under (batch, weighting, freq, frame)."""
        scm = compute_scm(self.unit_spectrum, bin_weights)
        total_weight = compute_trace(scm).reshape(len(scm), WEIGHTING_COUNT * BAND_COUNT, -1).sum(-1, keepdim=True)
        similarity = self._steered_power(scm).flatten(1, 2) / (total_weight + 1e-3)
        mean_similarity = similarity.mean(-1, keepdim=True)
        centered_maps = (10 * (similarity - mean_similarity)).reshape(len(scm), -1, len(self.grid.azimuth))
        return _PooledSpectra(scm, centered_maps, mean_similarity, total_weight)

    def estimate_elevation(self, azimuth: Tensor, scm: Tensor) -> tuple[Tensor, Tensor]:
        """Return the elevation (batch, 1) of greatest steered power at `azimuth` (batch, 1), and its steering vector
        (batch, freq, mic).

        A planar array cannot distinguish up from down, so a small bias towards the middle of the range breaks the tie.
        """
        lowest = min(self.elevations)
        highest = max(self.elevations)
        if highest == lowest:
            elevation = torch.full_like(azimuth, lowest)
            return elevation, self.mixture.whitened.steering(azimuth, elevation, self.bins)[:, 0]
        start = lowest - ELEVATION_MARGIN_RAD
        end = highest + ELEVATION_MARGIN_RAD + 1e-3
        candidates = torch.arange(start, end, ELEVATION_STEP_RAD, device=azimuth.device)
        steering = self.mixture.whitened.steering(azimuth, candidates[None], self.bins)
        steered_power = compute_quadratic_form(steering.permute(0, 3, 2, 1), scm.sum(1, keepdim=True)).sum((1, 2))
        best_index = (steered_power * (1 - 0.02 * (candidates - (lowest + highest) / 2).square())).argmax(-1)
        example_indices = torch.arange(len(best_index), device=best_index.device)
        return candidates[best_index, None], steering[example_indices, best_index]

    def apply_prior(self, estimate: DoaEstimate) -> DoaEstimate:
        """Mask the azimuths that the spatial prior excludes, and add the log prior at the source to its activity."""
        prior = self.mixture.array.prior
        if prior is None:
            return estimate
        prior_grid = Grid.circle(prior.shape[1], device=prior.device)
        proximity = prior_grid.compute_gaussian_logits(estimate.azimuth[:, 0], PRIOR_EDGE_STD_RAD)
        source_log_prior = (prior + proximity).amax(-1, keepdim=True).clamp(min=-ACTIVE_LOGIT)
        is_excluded = self.mixture.array.log_prior(self.grid.azimuth) <= MASKED_LOGIT
        return estimate._replace(
            logits=estimate.logits.masked_fill(is_excluded, MASKED_LOGIT),
            activity_logit=estimate.activity_logit + source_log_prior,
        )

    def build_directions(self, estimates: list[DoaEstimate]) -> Directions:
        """Return one talker slot per estimate, with the spatial prior applied."""
        directions = stack_estimates(self.grid, [self.apply_prior(estimate) for estimate in estimates])
        azimuth = directions.azimuth
        elevation = torch.stack([estimate.elevation for estimate in estimates], 1)
        if len(self.elevations) > 1:
            azimuth, elevation = self.mixture.array.project_to_cone_angle(azimuth, elevation)
        return replace(directions, azimuth=azimuth, elevation=elevation).clamp_to_prior(self.mixture.array)


@register("localizer", "any_array")
class AnyArrayLocalizer(Localizer):
    """Localizes and counts up to `talkers` sources by deflation.

    Whitened bins are weighted, and their steering similarity at `points` azimuths and each of `elevations` (degrees)
    is pooled over time into frequency bands. A circular network reads one source's azimuth from those maps, the bins
    that this source explains are attenuated, and the same network runs again. With several `elevations`, each source's
    elevation is estimated too. `window` is an STFT size that replaces the model's, since short frames resolve onsets.

    A source that the spatial prior excludes is localized and attenuated too, since its side lobes would otherwise be
    detected as talkers.

    If `counts` is false, all slots are active, as training without DOA labels requires. If `on_grid` is true, a source
    is attenuated at the nearest grid point instead of its interpolated azimuth.
    """

    def __init__(
        self,
        talkers: PositiveInt = 3,
        points: PositiveInt = 72,
        width: PositiveInt = 48,
        layers: PositiveInt = 6,
        elevations: Annotated[tuple[float, ...], Field(min_length=1)] = (15.0,),
        context: NonNegativeInt = 0,
        window: PositiveInt | None = None,
        counts: bool = True,
        on_grid: bool = False,
        *,
        stft: Stft | None = None,
    ) -> None:
        super().__init__()
        self.talkers = talkers
        self.point_count = points
        self.elevations = [math.radians(elevation) for elevation in elevations]
        self.stft = validate(Stft, {"size": window, "hop": window // 2}, prefix="window") if window else stft or Stft()
        self.bins = select_bins(self.stft)
        self.estimates_activity = counts
        self.on_grid = on_grid
        self.weights = BinWeights(len(range(self.stft.bins)[self.bins]), context)
        self.network = CircularNetwork(WEIGHTING_COUNT * BAND_COUNT * (2 * len(elevations) + 3) + 2, width, layers)

    def forward(self, mixture: Mixture, state: State = None) -> tuple[Directions, State]:
        features = self._compute_features(mixture)
        if mixture.array.prior is None:
            return features.build_directions(self._localize_sources(features, features.energy, self.talkers)), None
        estimates = self._localize_sources(features, features.energy, self.talkers + EXTRA_SOURCE_COUNT)
        candidates = features.build_directions(estimates)
        ranking = candidates.max_activity_logit.argsort(dim=-1, descending=True, stable=True)
        return candidates.select(ranking[:, : self.talkers]), None

    def refine(self, mixture: Mixture, directions: Directions, speech: Signal) -> Directions:
        """Estimate each DOA again under the ratio mask of its separated stream in `speech`.

        The new DOA replaces the old if it is active and within `MAX_REFINEMENT_RAD` of it. Unless the talker count was
        given, a source whose false-source penalty reaches its `detection_logit` is deactivated.
        """
        features = self._compute_features(mixture)
        if speech.stft != self.stft:
            speech = Signal(speech.waveform, speech.lengths, self.stft)
        stream_powers, mask_logits = estimate_ratio_masks(features.mixture, speech)
        ratio_masks = mask_logits.detach()[:, :, self.bins].sigmoid()
        estimates = [self._localize_sources(features, features.energy * mask, 1)[0] for mask in ratio_masks.unbind(1)]
        refined = features.build_directions(estimates)
        if directions.detection_logit is not None:
            penalty = compute_false_source_penalty(
                stream_powers.detach(), features.mixture.frame_mask, refined.max_activity_logit
            )
            is_talker = (directions.detection_logit > penalty) & (directions.max_activity_logit > 0)
            directions = directions.with_presence(is_talker)
        shift = mixture.array.compute_angular_distance(refined.azimuth, directions.azimuth)
        is_accepted = (shift < MAX_REFINEMENT_RAD) & (refined.activity_logit > 0)
        return replace(
            directions,
            log_posterior=torch.where(is_accepted[..., None], refined.log_posterior, directions.log_posterior),
            azimuth=torch.where(is_accepted, refined.azimuth, directions.azimuth),
            elevation=torch.where(is_accepted, refined.elevation, directions.elevation),
        )

    def _compute_features(self, mixture: Mixture) -> _SpatialFeatures:
        if mixture.stft != self.stft:
            mixture = Mixture(mixture.waveform, mixture.array, mixture.lengths, self.stft)
        return _SpatialFeatures(mixture, self.point_count, self.elevations, self.bins)

    def _localize_sources(self, features: _SpatialFeatures, energy: Tensor, source_count: int) -> list[DoaEstimate]:
        """Run `source_count` deflation steps, with bin weights computed from `energy` (batch, freq, frame)."""
        mixture = features.mixture
        grid = features.grid
        bin_weights = self.weights(features.unit_spectrum, energy, mixture)
        initial = features.pool_spectra(bin_weights)
        frame_counts = mixture.frames.to(mixture.device, non_blocking=True)[:, None, None]
        log_mean_weight = (initial.total_weight / frame_counts + 1e-3).log() / 2
        isotropic_similarity = mixture.array.isotropic_similarity[:, None, None]
        summary = torch.cat([2 * initial.mean_similarity, log_mean_weight, 4 * isotropic_similarity], 1)
        static_maps = torch.cat([initial.centered_maps, summary.expand(-1, -1, self.point_count)], 1)

        def estimate_source(slot: int, residual_weights: Tensor, suppression_map: Tensor) -> DoaEstimate:
            if slot == 0:
                residual = initial
                residual_fraction = initial.mean_similarity  # Trained weights expect this input in the first step.
            else:
                residual = features.pool_spectra(residual_weights)
                residual_fraction = residual.total_weight / (initial.total_weight + 1e-3)
            fraction_maps = 2 * residual_fraction.expand(-1, -1, self.point_count)
            feature_maps = torch.cat([static_maps, residual.centered_maps, fraction_maps, suppression_map[:, None]], 1)
            log_prior = features.front_back_mask - SUPPRESSION_PENALTY * suppression_map
            logits, activity_logit = self.network(feature_maps, log_prior)
            if not self.estimates_activity:
                activity_logit = torch.full_like(activity_logit, ACTIVE_LOGIT)
            if self.on_grid:
                azimuth = grid.azimuth[logits.argmax(-1), None]
            else:
                azimuth = decode_peak(grid, logits, activity_logit).azimuth
            elevation, steering = features.estimate_elevation(azimuth, residual.scm.detach())
            return DoaEstimate(logits, activity_logit, azimuth, elevation, steering)

        return run_deflation(
            estimate_source, source_count, grid, features.unit_spectrum, bin_weights, SUPPRESSION_STD_RAD
        )
