"""Dereverberation by weighted prediction error (Nakatani et al., 2010; Yoshioka and Nakatani, 2012)."""

import torch
import torch.nn.functional as F
from pydantic import NonNegativeFloat, PositiveFloat, PositiveInt
from torch import Tensor

from jointnet.layers import Filter, State, register
from jointnet.spatial import Mixture
from jointnet.spatial.covariance import (
    apply_weights,
    compute_inverse_cholesky,
    compute_scm,
    compute_trace,
    solve_regularized,
)
from jointnet.spatial.numerics import full_precision, make_safe_denominator, power
from jointnet.spatial.scm_kernels import make_cache_slices

WHITENING_LOADING = 1e-6
MIN_FRAMES_PER_COEFFICIENT = 3
"""With fewer frames, the oldest taps are dropped: as many coefficients as frames would cancel the whole signal."""
MIN_FLOAT32_FLOOR = 1e-5
"""With a lower `floor`, the frame weights span too wide a range for a float32 sum, and float64 is used."""
MATMUL_ALIGNMENT = 8
"""Matrix products are fastest when their dimensions are multiples of this."""


@register("filter", "wpe")
class Wpe(Filter):
    """Subtracts from each frame its linear prediction from `taps` earlier frames, which start `delay` frames back.

    A frame's weight is the inverse of its power plus `floor` times the mean power of its frequency. With a `floor` near
    0, as first published, the pauses dominate the estimate, and in a noisy room they contain mostly noise. In a later
    pass of the model the talkers' power is known, so `refine` solves once, with `guided_taps` if that is set.

    With many coefficients and few frames, the filter overfits and cancels some direct-path speech. `caution` shrinks
    each frequency's prediction by that multiple of the fraction expected from overfitting, which protects short and
    dry recordings.
    """

    def __init__(
        self,
        taps: PositiveInt = 5,
        delay: PositiveInt = 2,
        iterations: PositiveInt = 3,
        floor: PositiveFloat = 0.01,
        loading: PositiveFloat = 1e-8,
        guided_taps: PositiveInt | None = None,
        caution: NonNegativeFloat = 0.0,
    ) -> None:
        super().__init__()
        self.tap_count = taps
        self.delay = delay
        self.iteration_count = iterations
        self.floor = floor
        self.loading = loading
        self.guided_tap_count = guided_taps or taps
        self.shrinkage = caution

    def forward(self, mixture: Mixture, state: State = None) -> tuple[Mixture, State]:
        return self._dereverberate(mixture, self.tap_count, self.iteration_count, None), None

    def refine(self, mixture: Mixture, dry_power: Tensor) -> Mixture:
        return self._dereverberate(mixture, self.guided_tap_count, 1, dry_power)

    @full_precision
    def _dereverberate(
        self, mixture: Mixture, tap_count: int, iteration_count: int, dry_power: Tensor | None
    ) -> Mixture:
        """`dry_power` (batch, freq, frame) replaces the mixture's power in the first iteration's weights."""
        spectrum = mixture.spectrum.transpose(1, 2)
        if self.floor < MIN_FLOAT32_FLOOR:
            spectrum = spectrum.to(torch.complex128)
        # The prediction is invariant to an invertible mix of the channels. Whitening conditions it for float32.
        scm = compute_scm(mixture.spectrum.detach())[:, 0].to(torch.complex128)
        whitening = compute_inverse_cholesky(scm / make_safe_denominator(compute_trace(scm)), WHITENING_LOADING)
        observed = spectrum.flatten(0, 1)
        whitened = (whitening.to(spectrum.dtype) @ spectrum).flatten(0, 1)
        row_power = None if dry_power is None else dry_power.flatten(0, 1)[:, None]
        residuals = [
            self._subtract_prediction(
                observed[rows],
                whitened[rows],
                tap_count,
                iteration_count,
                None if row_power is None else row_power[rows],
            )
            for rows in make_cache_slices(observed, tap_count)
        ]
        dereverberated = torch.cat(residuals).view_as(spectrum).transpose(1, 2).to(mixture.spectrum.dtype)
        return Mixture(dereverberated, mixture.array, mixture.lengths, mixture.stft)

    def _subtract_prediction(
        self, observed: Tensor, whitened: Tensor, tap_count: int, iteration_count: int, dry_power: Tensor | None
    ) -> Tensor:
        """Return `observed` minus its prediction from the delayed frames of `whitened`.

        Both are (row, mic, frame), where a row is one frequency of one example. `dry_power` is (row, 1, frame).
        """
        row_count, mic_count, frame_count = observed.shape
        regressors = slice(0, tap_count * mic_count)
        targets = slice(regressors.stop, regressors.stop + mic_count)
        padded = F.pad(whitened, (self.delay + tap_count - 1, 0))
        delayed = [padded[..., tap : tap + frame_count] for tap in range(tap_count)]
        alignment_padding = observed.new_zeros(row_count, -targets.stop % MATMUL_ALIGNMENT, frame_count)
        stacked = torch.cat([*delayed, observed, alignment_padding], 1)[:, :, None]

        energy = power(observed).sum(1, keepdim=True)
        frame_mask = energy > 0  # Excludes padding and digital silence.
        if dry_power is not None:
            energy = dry_power * frame_mask
        valid_frame_count = frame_mask.sum(-1, keepdim=True)
        valid_mic_count = observed.ne(0).any(-1, keepdim=True).sum(1, keepdim=True)
        tap_ages = tap_count - torch.arange(tap_count, device=observed.device)
        tap_mask = tap_ages[:, None] * valid_mic_count * MIN_FRAMES_PER_COEFFICIENT <= valid_frame_count
        coefficient_count = tap_mask.sum(1, keepdim=True) * valid_mic_count
        coefficient_mask = tap_mask.expand(-1, -1, mic_count).reshape(row_count, -1, 1).float()

        for iteration in range(iteration_count):
            relative_energy = energy * (valid_frame_count / make_safe_denominator(energy.sum(-1, keepdim=True)))
            weights = frame_mask / (relative_energy + self.floor)
            correlations = compute_scm(stacked, weights[:, :, None])[:, 0, 0, regressors] * coefficient_mask
            autocorrelation = correlations[..., regressors] * coefficient_mask.mT
            filters = solve_regularized(autocorrelation, correlations[..., targets], self.loading)
            prediction = apply_weights(filters.mT[:, :, None, None], stacked[:, regressors])[:, :, 0]
            if self.shrinkage:
                predicted_power = (power(prediction) * weights).sum((1, 2), keepdim=True)
                residual_power = (power(observed - prediction) * weights).sum((1, 2), keepdim=True)
                overfit_power = residual_power * coefficient_count / valid_frame_count.clamp(min=1)
                gain = 1 - self.shrinkage * overfit_power / make_safe_denominator(predicted_power)
                prediction = prediction * gain.clamp(min=0)
            residual = observed - prediction
            if iteration + 1 < iteration_count:
                energy = power(residual).sum(1, keepdim=True) * frame_mask
        return residual * frame_mask
