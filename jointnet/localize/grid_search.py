"""The base of the training-free localizers: peak picking in a spatial spectrum over an azimuth grid."""

import math
from collections.abc import Callable
from functools import lru_cache
from typing import Any, TypeVar

import torch
from pydantic import PositiveInt
from torch import Tensor

from jointnet.layers import Localizer, State
from jointnet.spatial import Array, Directions, Grid, Mixture, Stft
from jointnet.spatial.angles import wrap_angle
from jointnet.spatial.array import MASKED_LOGIT
from jointnet.spatial.covariance import SteeredPower
from jointnet.spatial.numerics import make_safe_denominator, normalize_complex
from jointnet.utils.errors import UserError

T = TypeVar("T")

PEAK_RADIUS_RAD = math.radians(5)
SCORE_LOGIT_SCALE = 200.0
DEFAULT_LOW_HZ = 300.0
DEFAULT_HIGH_HZ = 7500.0


def list_mic_pairs(array: Array) -> Tensor:
    """Return the indices (2, pair) of all microphone pairs, the lower index first. One microphone pairs with itself."""
    mic_count = array.channel_mask.shape[1]
    return torch.triu_indices(mic_count, mic_count, min(1, mic_count - 1), device=array.channel_mask.device)


def _is_allowed(log_prior: Tensor) -> Tensor:
    return log_prior > MASKED_LOGIT / 2


def _count_guard_points(point_count: int) -> int:
    """Return how many grid points beyond an allowed sector are scored, to detect a spectrum that keeps rising."""
    return max(1, round(2 * PEAK_RADIUS_RAD / math.tau * point_count))


def pick_peaks(scores: Tensor, grid: Grid, log_prior: Tensor, talker_count: int, threshold: float) -> Directions:
    """Return one slot for each of the `talker_count` highest allowed local maxima of `scores` (batch, point).

    A peak's height is its score above the lowest allowed score, times the prior's weight. A slot is active if its
    height exceeds `threshold` times the greatest height. A maximum at a sector's edge that lies on the slope of an
    excluded source is never active.
    """
    is_allowed = _is_allowed(log_prior)
    guard_count = _count_guard_points(scores.shape[-1])
    scores = scores - scores.masked_fill(~is_allowed, math.inf).amin(-1, keepdim=True).nan_to_num(posinf=0)
    scores = scores / make_safe_denominator((scores * is_allowed).amax(-1, keepdim=True))
    masked_scores = scores.masked_fill(~is_allowed, -1)
    is_peak = is_allowed & (masked_scores >= masked_scores.roll(1, -1)) & (masked_scores > masked_scores.roll(-1, -1))
    rises_below, rises_above = (
        ~is_allowed.roll(side, -1) & (scores.roll(side * guard_count, -1) > scores) for side in (1, -1)
    )
    heights = scores * log_prior.exp()
    heights = heights / make_safe_denominator(heights.amax(-1, keepdim=True))
    sort_keys = torch.where(is_peak, heights - (rises_below | rises_above).float(), masked_scores - 2)
    peak_heights, peak_indices = sort_keys.topk(talker_count)
    is_near_peak = wrap_angle(grid.azimuth - grid.azimuth[peak_indices][..., None]).abs() <= PEAK_RADIUS_RAD + 1e-4
    logits = torch.where(is_near_peak, (SCORE_LOGIT_SCALE * scores + log_prior)[:, None], MASKED_LOGIT)
    logits = torch.where(is_allowed[:, None], logits, 2 * MASKED_LOGIT)
    activity_logit = 20 * (peak_heights[..., None] - threshold)
    return Directions.from_logits(grid, logits[:, :, None], activity_logit, PEAK_RADIUS_RAD)


class SearchSpace:
    """The azimuths and frequencies to score for a batch of arrays, and a cache of tables that depend only on them.

    On a CPU, azimuths that every example's prior excludes are skipped. On a GPU they are scored, since counting the
    remaining ones would synchronize with the host. The result is the same.
    """

    def __init__(self, array: Array, stft: Stft, low_hz: float, high_hz: float, point_count: int) -> None:
        device = array.positions.device
        self.array = array
        self.band = stft.band(low_hz, high_hz)
        self.frequencies = stft.frequencies(device)[self.band]
        if not len(self.frequencies):
            raise UserError(
                f"model.localizer: no STFT bin lies between low={low_hz:g} and high={high_hz:g} Hz. Widen that band."
            )
        self.grid = Grid.circle(point_count, device=device)
        self.log_prior = array.log_prior(self.grid.azimuth)
        is_allowed = _is_allowed(self.log_prior)
        guard_count = _count_guard_points(point_count)
        is_guard = is_allowed.roll(guard_count, -1) | is_allowed.roll(-guard_count, -1)
        is_required = is_allowed | is_guard | ~is_allowed.any(-1, keepdim=True)
        if is_required.is_cpu:
            self._point_indices = is_required.any(0).nonzero()[:, 0]
        else:
            self._point_indices = torch.arange(point_count, device=device)
        self.azimuth = self.grid.azimuth[self._point_indices]
        self.point_mask = is_required[:, self._point_indices]
        """(batch, scored point): false where only other examples of the batch need the score."""
        self._tables: dict[Any, Any] = {}

    def compute_steering(self) -> Tensor:
        """Return the steering vectors (batch, scored point, freq, mic) at elevation 0."""
        return self.array.steering(self.frequencies, self.azimuth[None], torch.zeros_like(self.azimuth[None]))

    def get_table(self, build_table: Callable[..., T], *arguments: Any) -> T:
        """Return `build_table(self, *arguments)`, cached: it depends on no audio and often costs more than a search."""
        key = build_table, arguments
        if key not in self._tables:
            self._tables[key] = build_table(self, *arguments)
        return self._tables[key]

    def normalize_spectra(self, spectra: Tensor) -> Tensor:
        """Scale each frequency of positive `spectra` (batch, freq, scored point) to a maximum of 1."""
        return spectra / (spectra * self.point_mask[:, None]).amax(-1, keepdim=True)

    def scatter_to_grid(self, scores: Tensor) -> Tensor:
        """Map (..., scored point) to (..., point), with 0 at the skipped points."""
        grid_scores = scores.new_zeros(*scores.shape[:-1], len(self.grid.azimuth))
        return grid_scores.index_copy(-1, self._point_indices, scores)


_get_cached_search_space = lru_cache(maxsize=1)(SearchSpace)


def build_unit_steering(space: SearchSpace) -> Tensor:
    """Return the steering vectors (batch, scored point, freq, mic) at unit norm."""
    return normalize_complex(space.compute_steering(), -1)


def build_narrowband_power(space: SearchSpace) -> SteeredPower:
    """Return the steered power per frequency, for unit-norm steering vectors."""
    return SteeredPower(build_unit_steering(space), len(space.frequencies))


class GridSearch(Localizer):
    """Searches `points` azimuths, using the frequencies from `low` to `high` hertz. A subclass implements `scores`."""

    def __init__(
        self,
        talkers: PositiveInt = 3,
        points: PositiveInt = 360,
        low: float = DEFAULT_LOW_HZ,
        high: float = DEFAULT_HIGH_HZ,
        threshold: float = 0.6,
    ) -> None:
        super().__init__()
        if not 0 <= low < high:
            raise UserError(f"model.localizer: low={low:g} and high={high:g} must satisfy 0 <= low < high.")
        if points < talkers:
            raise UserError(f"model.localizer: points={points} must be at least talkers={talkers}.")
        self.talkers = talkers
        self.point_count = points
        self.low = low
        self.high = high
        self.threshold = threshold

    def get_search_space(self, mixture: Mixture) -> SearchSpace:
        return _get_cached_search_space(mixture.array, mixture.stft, self.low, self.high, self.point_count)

    def scores(self, mixture: Mixture) -> Tensor:
        """Return the spatial spectrum (batch, scored point), at the azimuths of `get_search_space(mixture)`."""
        raise NotImplementedError

    def forward(self, mixture: Mixture, state: State = None) -> tuple[Directions, State]:
        space = self.get_search_space(mixture)
        scores = space.scatter_to_grid(self.scores(mixture))
        return pick_peaks(scores, space.grid, space.log_prior, self.talkers, self.threshold), None
