"""Extraction guided by who speaks when, for any microphones and without their geometry."""

import torch
from pydantic import PositiveFloat, PositiveInt
from torch import Tensor

from jointnet.extract.beamformer_weights import compute_souden_weights
from jointnet.extract.beamformers import Beamformer
from jointnet.extract.cacgmm import compute_cacg_likelihoods
from jointnet.extract.talker_axis import append_noise_class, get_frame_activity, sum_over_interferers
from jointnet.layers import Extractor, State, register
from jointnet.layers.bands import BandNetwork, slice_frames
from jointnet.spatial import Directions, Mixture, Stft, Streams
from jointnet.spatial.covariance import compute_scm
from jointnet.spatial.numerics import compute_relative_level, full_precision, power

LOADING = 1e-3
PRIOR_FLOOR = 1e-4
INACTIVE_WEIGHT = 0.02
"""The weight of the frames in which a talker is silent in that talker's interference SCM."""


@register("extractor", "guided_mask_network")
class GuidedMaskNetwork(Extractor):
    """Guided source separation (Boeddeker et al., 2018) in `steps` EM iterations, corrected by a network.

    Every talker's cACG component starts from the frames that the talker dominates, and the noise's from the others.
    One network, shared by all talkers, reads the likelihood ratios and the spectrum, and gives the masks.
    """

    gives_masks = True
    needs_turns = True
    is_steered = True
    needs_geometry = False
    block_frames = 4

    def __init__(
        self,
        width: PositiveInt = 48,
        layers: PositiveInt = 5,
        stride: PositiveInt = 2,
        steps: PositiveInt = 2,
        *,
        stft: Stft | None = None,
    ) -> None:
        super().__init__()
        self.steps = steps
        self.network = BandNetwork((stft or Stft()).bins, 4, 3, width, layers, condition_count=5, stride=stride)

    def forward(
        self, mixture: Mixture, directions: Directions, streams: Streams | None = None, state: State = None
    ) -> tuple[Streams, State]:
        frame_count = mixture.frame_mask.shape[1]
        activity = get_frame_activity(directions, frame_count).expand(-1, -1, -1, frame_count)
        dominance = activity * directions.expand_to_frames(directions.dominance, frame_count)[:, :, None]
        versus_others, versus_noise = self._compute_likelihood_ratios(mixture, activity.detach(), dominance.detach())
        level = compute_relative_level(power(mixture.reference.spectrum), mixture.frames) / 4 + 1
        whitened_level = compute_relative_level(mixture.whitened.energy[:, None], mixture.frames) / 4 + 1
        mic_scale = mixture.array.isotropic_similarity[:, None, None, None].expand_as(activity)
        rivals = [sum_over_interferers(curve, torch.ones_like(curve)) for curve in (activity, dominance)]
        conditions = (2 * torch.cat([activity, dominance, *rivals, 2 * mic_scale], 2) - 1).mT

        def compute_logits(frames: slice) -> Tensor:
            ratios = [versus_others[..., frames], versus_noise[..., frames]]
            levels = [values[..., frames].expand_as(ratios[0]) for values in (level, whitened_level)]
            bias, others_gain, noise_gain = self.network(
                [*ratios, *levels], slice_frames(conditions, frames), mixture.frame_mask[:, frames]
            )
            return 2 * bias + (others_gain + 1) * ratios[0] + noise_gain * ratios[1]

        logits = self.network.compute_in_slices(compute_logits, frame_count) + (activity + PRIOR_FLOOR).log()
        return Streams.mono(mixture.reference.spectrum * logits.sigmoid(), mixture, logits), None

    @torch.no_grad()
    @full_precision
    def _compute_likelihood_ratios(
        self, mixture: Mixture, activity: Tensor, dominance: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Return each talker's compressed log-likelihood ratios against all other classes, and against the noise."""
        energy = mixture.whitened.energy[:, None]
        reliability = compute_relative_level(energy[..., None, :], mixture.frames)[..., 0, :].add(2).sigmoid()
        noise_weight = 1.02 - activity.amax(1, keepdim=True)
        weights = torch.cat([dominance.square() * reliability, noise_weight.expand_as(energy)], 1)
        log_prior = append_noise_class((activity * (0.3 + dominance) + PRIOR_FLOOR).log() + 1)
        for step in range(self.steps):
            log_likelihoods, distances = compute_cacg_likelihoods(mixture, weights, LOADING)
            posteriors = (log_prior + log_likelihoods).softmax(1)
            if step + 1 < self.steps:
                weights = posteriors / distances
        talker_posteriors = posteriors[:, :-1].clamp(1e-5, 1 - 1e-5)
        versus_noise = log_likelihoods[:, :-1] - log_likelihoods[:, -1:]
        return 2 * (talker_posteriors.logit() / 5).tanh(), 2 * (versus_noise / 8).tanh()


@register("extractor", "guided_mvdr")
class GuidedMvdr(Beamformer):
    """`souden_mvdr` that spends its nulls on what interferes while the talker speaks."""

    needs_masks = True
    needs_geometry = False

    def __init__(self, loading: PositiveFloat = 1e-6) -> None:
        super().__init__()
        self.loading = loading

    def compute_weights(self, mixture: Mixture, directions: Directions, masks: Tensor | None) -> Tensor:
        assert masks is not None
        activity = get_frame_activity(directions, masks.shape[-1]).detach()
        weights = torch.cat([masks, (1.001 - masks) * (activity + INACTIVE_WEIGHT)], 1)
        target, interference = compute_scm(mixture.spectrum, weights).chunk(2, 1)
        reference = mixture.array.reference[:, None, None]
        return compute_souden_weights(target, interference, reference, self.loading)[:, :, None]
