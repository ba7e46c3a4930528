"""Beamformers as extractors. Each estimates its talker's signal at the reference microphone.

`loading` is the diagonal loading, relative to the trace of the SCM that is inverted.
"""

from pydantic import PositiveFloat
from torch import Tensor

from jointnet.extract.beamformer_weights import (
    compute_lcmv_weights,
    compute_masked_scms,
    compute_mvdr_weights,
    compute_souden_weights,
)
from jointnet.layers import Extractor, State, register
from jointnet.spatial import Directions, Mixture, Streams
from jointnet.spatial.covariance import apply_weights, compute_scm
from jointnet.spatial.numerics import make_safe_denominator, power


class Beamformer(Extractor):
    """Outputs wᴴy for each talker, and passes the previous extractor's masks on."""

    def compute_weights(self, mixture: Mixture, directions: Directions, masks: Tensor | None) -> Tensor:
        """Return w (batch, talker, block, freq, mic). `masks` (batch, talker, freq, frame) is set if `needs_masks`."""
        raise NotImplementedError

    def forward(
        self, mixture: Mixture, directions: Directions, streams: Streams | None = None, state: State = None
    ) -> tuple[Streams, State]:
        mask_logits = None if streams is None else streams.mask_logits
        masks = self.get_mask_logits(streams).sigmoid() if self.needs_masks else None
        weights = self.compute_weights(mixture, directions, masks)
        spectrum = apply_weights(weights, mixture.spectrum, directions.block_frames)
        return Streams.mono(spectrum, mixture, mask_logits, weights), None


@register("extractor", "delay_and_sum")
class DelayAndSum(Beamformer):
    """w = d / ‖d‖², the distortionless beamformer with the greatest white-noise gain."""

    is_steered = True
    lookahead = 0.0

    def compute_weights(self, mixture: Mixture, directions: Directions, masks: Tensor | None) -> Tensor:
        steering = directions.steering(mixture.array, mixture.frequencies)
        return steering / make_safe_denominator(power(steering).sum(-1, keepdim=True))


@register("extractor", "superdirective")
class Superdirective(Beamformer):
    """The MVDR beamformer for a diffuse noise field."""

    is_steered = True
    lookahead = 0.0

    def __init__(self, loading: PositiveFloat = 3e-3) -> None:
        super().__init__()
        self.loading = loading

    def compute_weights(self, mixture: Mixture, directions: Directions, masks: Tensor | None) -> Tensor:
        coherence = mixture.array.compute_diffuse_coherence(mixture.frequencies)[:, None, None]
        return compute_mvdr_weights(directions.steering(mixture.array, mixture.frequencies), coherence, self.loading)


@register("extractor", "mpdr")
class Mpdr(Beamformer):
    """Minimizes the output power for the mixture's SCM. The high default `loading` limits target cancellation."""

    is_steered = True

    def __init__(self, loading: PositiveFloat = 1e-2) -> None:
        super().__init__()
        self.loading = loading

    def compute_weights(self, mixture: Mixture, directions: Directions, masks: Tensor | None) -> Tensor:
        steering = directions.steering(mixture.array, mixture.frequencies)
        return compute_mvdr_weights(steering, compute_scm(mixture.spectrum)[:, :, None], self.loading)


@register("extractor", "lcmp")
class Lcmp(Beamformer):
    """MPDR with a null on every other talker, weighted by that talker's activity. `slack` softens the constraints."""

    is_steered = True

    def __init__(self, loading: PositiveFloat = 1e-2, slack: PositiveFloat = 1e-3) -> None:
        super().__init__()
        self.loading = loading
        self.slack = slack

    def compute_weights(self, mixture: Mixture, directions: Directions, masks: Tensor | None) -> Tensor:
        activity = directions.activity[..., None, None]
        constraints = (directions.steering(mixture.array, mixture.frequencies) * activity).movedim(1, -1)
        weights = compute_lcmv_weights(constraints, self.compute_noise_scm(mixture), self.loading, self.slack)
        return weights.movedim(-1, 1) * activity

    def compute_noise_scm(self, mixture: Mixture) -> Tensor:
        """Return the SCM (batch, 1, freq, mic, mic) whose output power is minimized."""
        return compute_scm(mixture.spectrum)


@register("extractor", "lcmv")
class Lcmv(Lcmp):
    """LCMP with a diffuse field's coherence in place of the mixture's SCM, so its weights depend only on the DOAs."""

    lookahead = 0.0

    def compute_noise_scm(self, mixture: Mixture) -> Tensor:
        return mixture.array.compute_diffuse_coherence(mixture.frequencies)[:, None]


@register("extractor", "steering_mvdr")
class SteeringMvdr(Beamformer):
    """MVDR with the steering vector of the talker's DOA, and the interference SCM under 1 − mask."""

    is_steered = True
    needs_masks = True

    def __init__(self, loading: PositiveFloat = 1e-3) -> None:
        super().__init__()
        self.loading = loading

    def compute_weights(self, mixture: Mixture, directions: Directions, masks: Tensor | None) -> Tensor:
        assert masks is not None
        interference_scm = compute_scm(mixture.spectrum, 1 - masks)[:, :, None]
        steering = directions.steering(mixture.array, mixture.frequencies)
        return compute_mvdr_weights(steering, interference_scm, self.loading)


@register("extractor", "souden_mvdr")
class SoudenMvdr(Beamformer):
    """MVDR from the masks alone. It uses no steering vector, so geometry errors cannot cancel the target."""

    needs_masks = True

    def __init__(self, loading: PositiveFloat = 1e-6) -> None:
        super().__init__()
        self.loading = loading

    def compute_weights(self, mixture: Mixture, directions: Directions, masks: Tensor | None) -> Tensor:
        assert masks is not None
        target_scm, interference_scm = compute_masked_scms(mixture.spectrum, masks)
        reference = mixture.array.reference[:, None, None]
        return compute_souden_weights(target_scm, interference_scm, reference, self.loading)[:, :, None]
