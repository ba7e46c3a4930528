"""Masks that follow from the localizer's output: from its DOAs alone, or from its network's mask head."""

import torch
import torch.nn.functional as F
from pydantic import PositiveFloat

from jointnet.extract.talker_axis import compute_log_activity, compute_talker_posteriors
from jointnet.layers import Extractor, State, register
from jointnet.spatial import Directions, Mixture, Streams
from jointnet.utils.errors import UserError

MASK_FLOOR = 1e-3


@register("extractor", "localization_masks")
class LocalizationMasks(Extractor):
    """The masks of D-ASR (Subramanian et al., 2021): max(0, 2p − 1) for a softmax p of the steering similarities.

    The similarities are between whitened unit vectors, so they do not depend on gain. A noise class competes with the
    similarity of an isotropic field. `sharpness` is the softmax's inverse temperature.
    """

    gives_masks = True
    is_steered = True
    lookahead = 0.0

    def __init__(self, sharpness: PositiveFloat = 8.0) -> None:
        super().__init__()
        self.sharpness = sharpness

    def forward(
        self, mixture: Mixture, directions: Directions, streams: Streams | None = None, state: State = None
    ) -> tuple[Streams, State]:
        whitened = mixture.whitened
        steering = whitened.steering(directions.azimuth, directions.elevation, distance=directions.distance)
        similarity = whitened.compute_steering_similarity(steering, directions.block_frames)
        margin = similarity - mixture.array.isotropic_similarity[:, None, None, None]
        logits = self.sharpness * margin + compute_log_activity(directions, similarity.shape[-1])
        posteriors = compute_talker_posteriors(logits)
        # A fraction of the posterior remains, so that two talkers with the same DOA still have masks and gradients.
        masks = (1 - 12 * MASK_FLOOR) * F.relu(2 * posteriors - 1) + 10 * MASK_FLOOR * posteriors + MASK_FLOOR
        return Streams.mono(mixture.reference.spectrum * masks, mixture, torch.logit(masks)), None


@register("extractor", "own_masks")
class OwnMasks(Extractor):
    """Applies the complex masks that the localizer predicted, as in MSDET (Hartanto et al., 2024). It uses no DOA."""

    is_steered = True

    def forward(
        self, mixture: Mixture, directions: Directions, streams: Streams | None = None, state: State = None
    ) -> tuple[Streams, State]:
        if directions.masks is None:
            raise UserError(
                "model.extractors: 'own_masks' applies the localizer's masks, and cannot be steered by given "
                "directions. Use the localizer 'cross_band' with 'separates: true', and give no direction."
            )
        return Streams.mono(mixture.reference.spectrum * directions.masks, mixture), None
