"""Mask-based beamformers that use no DOA: GEV, multichannel Wiener filter and WPD."""

from typing import Literal

from pydantic import PositiveFloat, PositiveInt
from torch import Tensor

from jointnet.extract.beamformer_weights import compute_masked_scms, compute_mvdr_weights, compute_principal_eigenvector
from jointnet.extract.beamformers import Beamformer
from jointnet.extract.wpe import Wpe
from jointnet.layers import Extractor, State, register
from jointnet.spatial import Directions, Mixture, Streams
from jointnet.spatial.control import scan
from jointnet.spatial.covariance import apply_weights, compute_scm, compute_trace, solve_regularized
from jointnet.spatial.numerics import full_precision, make_safe_denominator, power

WPD_SQUARING_COUNT = 4


def _estimate_transfer_function(target_scm: Tensor, gev_weights: Tensor) -> Tensor:
    """Return Φₛw / tr Φₛ. For GEV weights w it is parallel to Φᵢw, but independent of the loading of Φᵢ."""
    return ((target_scm / make_safe_denominator(compute_trace(target_scm))) * gev_weights[..., None, :]).sum(-1)


@register("extractor", "gev")
class Gev(Beamformer):
    """The maximum-SNR beamformer (Warsitz and Haeb-Umbach, 2007), computed by 2^`squarings` power iterations.

    The criterion leaves each frequency's gain free. With `normalization: reference` the output is the target at the
    reference microphone. With `blind` (blind analytic normalization) it has the mean level of all microphones. In both
    cases it has the reference microphone's phase.
    """

    needs_masks = True

    def __init__(
        self,
        normalization: Literal["reference", "blind"] = "reference",
        squarings: PositiveInt = 4,
        loading: PositiveFloat = 1e-5,
    ) -> None:
        super().__init__()
        self.normalization = normalization
        self.squaring_count = squarings
        self.loading = loading

    def compute_weights(self, mixture: Mixture, directions: Directions, masks: Tensor | None) -> Tensor:
        assert masks is not None
        target_scm, interference_scm = compute_masked_scms(mixture.spectrum, masks)
        reference = mixture.array.reference[:, None, None]
        weights = compute_principal_eigenvector(
            target_scm, interference_scm, reference, self.loading, self.squaring_count
        )
        if self.normalization == "blind":
            transfer_function = _estimate_transfer_function(target_scm, weights)
            mean_power = power(transfer_function).sum(-1) * mixture.array.isotropic_similarity[:, None, None]
            response = (weights.conj() * transfer_function).sum(-1).real
            weights = weights * (make_safe_denominator(mean_power).sqrt() / make_safe_denominator(response))[..., None]
        return weights[:, :, None]


@register("extractor", "mwf")
class MultichannelWiener(Beamformer):
    """(Φₛ + μΦᵢ)⁻¹Φₛu (Doclo and Moonen, 2002). A `suppression` μ above 1 trades distortion for noise reduction."""

    needs_masks = True

    def __init__(self, suppression: PositiveFloat = 1.0, loading: PositiveFloat = 1e-5) -> None:
        super().__init__()
        self.suppression = suppression
        self.loading = loading

    def compute_weights(self, mixture: Mixture, directions: Directions, masks: Tensor | None) -> Tensor:
        assert masks is not None
        target_scm, interference_scm = compute_masked_scms(mixture.spectrum, masks)
        reference_column = (target_scm * mixture.array.reference[:, None, None, None]).sum(-1, keepdim=True)
        weights = solve_regularized(target_scm + self.suppression * interference_scm, reference_column, self.loading)
        return weights[:, :, None, ..., 0]


@register("extractor", "wpd")
class Wpd(Extractor):
    """The convolutional beamformer for joint dereverberation and separation (Nakatani and Kinoshita, 2019).

    Over the current frame and `taps` delayed frames, it minimizes the output power weighted by the inverse of the
    target's power, subject to a distortionless constraint. It is solved through its exact factorization into a WPE
    filter per talker and a weighted MPDR beamformer (Boeddeker et al., 2020). The steering vector is estimated from
    the masks and the dereverberated signal.
    """

    needs_masks = True

    def __init__(
        self, taps: PositiveInt = 5, delay: PositiveInt = 3, floor: PositiveFloat = 0.01, loading: PositiveFloat = 1e-5
    ) -> None:
        super().__init__()
        self.wpe = Wpe(taps, delay, floor=floor)
        self.loading = loading

    @full_precision
    def forward(
        self, mixture: Mixture, directions: Directions, streams: Streams | None = None, state: State = None
    ) -> tuple[Streams, State]:
        logits = self.get_mask_logits(streams)
        talker_masks = logits.sigmoid().movedim(1, 0)[:, :, None]
        _, (spectra,) = scan(lambda _, mask: ((), [self._extract_talker(mixture, mask)]), (), talker_masks)
        return Streams.mono(spectra[:, :, 0].movedim(0, 1), mixture, logits), None

    def _extract_talker(self, mixture: Mixture, mask: Tensor) -> Tensor:
        """Return one talker's spectrum from its `mask`, both (batch, 1, freq, frame)."""
        energy = power(mixture.spectrum).sum(1, keepdim=True)
        reference = mixture.array.reference[:, None, None]
        target_power = mask * energy
        dereverberated = self.wpe.refine(mixture, target_power[:, 0]).spectrum
        frame_count = (energy > 0).sum(-1, keepdim=True)
        relative_power = target_power * (frame_count / make_safe_denominator(target_power.sum(-1, keepdim=True)))
        target_scm, interference_scm = compute_masked_scms(dereverberated, mask)
        gev_weights = compute_principal_eigenvector(
            target_scm, interference_scm, reference, self.loading, WPD_SQUARING_COUNT
        )
        transfer_function = _estimate_transfer_function(target_scm, gev_weights)
        steering = transfer_function / make_safe_denominator((transfer_function * reference).sum(-1, keepdim=True).real)
        weighted_scm = compute_scm(dereverberated, 1 / (relative_power + self.wpe.floor))
        weights = compute_mvdr_weights(steering, weighted_scm, self.loading)
        return apply_weights(weights[:, :, None], dereverberated)
