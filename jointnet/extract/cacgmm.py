"""A complex angular central Gaussian mixture model, cACGMM (Ito, Araki and Nakatani, 2016), with masks as its prior."""

import torch
from pydantic import PositiveFloat, PositiveInt
from torch import Tensor

from jointnet.extract.talker_axis import append_noise_class, compress_mask, compute_log_activity
from jointnet.layers import Extractor, State, register
from jointnet.spatial import Directions, Mixture, Streams
from jointnet.spatial.covariance import compute_inverse_and_logdet, compute_quadratic_form, compute_scm
from jointnet.spatial.numerics import full_precision

MASK_FLOOR = 1e-6


def compute_cacg_likelihoods(mixture: Mixture, weights: Tensor, loading: float) -> tuple[Tensor, Tensor]:
    """Fit one component per class of `weights` (batch, class, freq, frame).

    Returns every bin's log-likelihood, up to a constant, and its quadratic form, both shaped like `weights`.
    """
    unit_spectrum = mixture.whitened.unit
    mic_count = mixture.array.channel_mask.sum(-1)[:, None, None, None]
    inverse_scm, log_determinant = compute_inverse_and_logdet(compute_scm(unit_spectrum, weights), loading)
    # The clamp affects only all-zero bins: for a unit vector, the quadratic form is about 1 or more.
    quadratic_form = compute_quadratic_form(unit_spectrum, inverse_scm).clamp(min=0.5)
    return -log_determinant[..., None].to(weights.dtype) - mic_count * quadratic_form.log(), quadratic_form


@register("extractor", "mixture_model")
class MixtureModel(Extractor):
    """Refines masks with a cACGMM fitted to the recording, with one class per talker and one for noise.

    The input masks remain each bin's prior through all `steps` of expectation maximization, which avoids the frequency
    permutation problem. The model captures what steering vectors omit: reflections, near-field effects and microphone
    mismatch.
    """

    needs_masks = True
    gives_masks = True
    needs_geometry = False

    def __init__(self, steps: PositiveInt = 1, loading: PositiveFloat = 1e-4) -> None:
        super().__init__()
        self.iteration_count = steps
        self.loading = loading

    def get_prior_logits(self, mixture: Mixture, streams: Streams | None) -> Tensor:
        """Return each talker's prior log odds against noise, broadcastable to (batch, talker, freq, frame)."""
        return self.get_mask_logits(streams)

    def forward(
        self, mixture: Mixture, directions: Directions, streams: Streams | None = None, state: State = None
    ) -> tuple[Streams, State]:
        log_activity = compute_log_activity(directions, mixture.frame_mask.shape[1])
        masks = self.estimate_posteriors(mixture, self.get_prior_logits(mixture, streams) + log_activity)
        return Streams.mono(mixture.reference.spectrum * masks, mixture, torch.logit(masks)), None

    @full_precision
    def estimate_posteriors(self, mixture: Mixture, prior_logits: Tensor) -> Tensor:
        """Return each talker's posterior (batch, talker, freq, frame), given its prior log odds against noise."""
        log_prior = append_noise_class(prior_logits)
        weights = log_prior.softmax(1) + MASK_FLOOR
        for iteration in range(self.iteration_count):
            log_likelihoods, quadratic_form = compute_cacg_likelihoods(mixture, weights, self.loading)
            posteriors = (log_prior + log_likelihoods).softmax(1)
            if iteration + 1 < self.iteration_count:
                weights = (posteriors + MASK_FLOOR) / quadratic_form
        return compress_mask(posteriors[:, :-1], MASK_FLOOR)
