"""A learned ratio mask from interaural time and level differences (ITD, ILD), after Roman, Wang and Brown (2003)."""

import math

import torch
import torch.nn.functional as F
from pydantic import PositiveInt
from torch import Tensor

from jointnet.extract.auditory import GammatoneFilterbank
from jointnet.extract.binaural_masks import MISMATCH_FLOOR, RatioMaskExtractor
from jointnet.extract.stereo import gather_ear_channels
from jointnet.extract.talker_axis import get_frame_activity, sum_over_interferers
from jointnet.layers import State, register
from jointnet.layers.bands import BandNetwork
from jointnet.layers.energy_normalization import compute_reference_energy
from jointnet.spatial import Directions, Mixture
from jointnet.spatial.numerics import LEVEL_FLOOR, full_precision, make_safe_denominator, normalize_complex, power
from jointnet.utils.validation import UnitInterval


@full_precision
def compute_interaural_cues(
    mixture: Mixture, directions: Directions, filterbank: GammatoneFilterbank
) -> tuple[Tensor, Tensor]:
    """Return the cues (3, batch, talker, channel, frame) after equalizing each talker's ITD and ILD, and the energy
    (batch, 1, channel, frame) of both ears.

    The first two cues are the cosine and sine of the residual phase difference, times the interaural coherence. The
    third is (L − R) / (L + R) for the ears' energies L and R.
    """
    ear_spectra, steering = gather_ear_channels(mixture, directions)
    left, right = (ear_spectra * normalize_complex(steering, 2).flip(2)).unbind(2)
    cross_spectrum = 2 * left * right.conj()
    bin_terms = torch.stack([cross_spectrum.real, cross_spectrum.imag, power(left), power(right)])
    cosine, sine, left_energy, right_energy = filterbank.compute_channel_energy(bin_terms)
    cues = torch.stack([cosine, sine, left_energy - right_energy]) / make_safe_denominator(left_energy + right_energy)
    return cues, filterbank.compute_channel_energy(power(ear_spectra).sum(2))


@register("extractor", "interaural_mask")
class InterauralMask(RatioMaskExtractor):
    """One network, shared by all talkers, predicts each gammatone channel's gain from its interaural cues.

    With more than two microphones, it uses the leftmost and the rightmost.
    """

    def __init__(
        self,
        width: PositiveInt = 48,
        layers: PositiveInt = 4,
        channels: PositiveInt = 64,
        causal: bool = True,
        floor: UnitInterval = 0.0,
    ) -> None:
        super().__init__(floor)
        self.channel_count = channels
        self.causal = causal
        self.lookahead = 0.0 if causal else math.inf
        self.network = BandNetwork(channels, 6, 2, width, layers, causal=causal)

    def estimate_masks(self, mixture: Mixture, directions: Directions, state: State) -> tuple[Tensor, State]:
        level_state, network_state = state or (None, None)
        filterbank = GammatoneFilterbank(mixture, self.channel_count)
        (cosine, sine, level_difference), energy = compute_interaural_cues(mixture, directions, filterbank)
        mean_energy, level_state = compute_reference_energy(energy, mixture.frames, self.causal, level_state)
        activity = get_frame_activity(directions, energy.shape[-1])
        interferer_count = sum_over_interferers(activity, activity)
        # On a small array the cosine stays near 1, so its distance from 1 is put on a log scale.
        similarity = -((F.relu(1 - cosine) + 10 * MISMATCH_FLOOR) / 2.002).log() / 2
        margin = similarity - sum_over_interferers(similarity, activity) / interferer_count.clamp(min=1)
        coherence = -(F.relu(1 - cosine.square() - sine.square()) + 10 * MISMATCH_FLOOR).log() / 4
        level = (energy / mean_energy + LEVEL_FLOOR).log().expand_as(similarity) / 4 + 1
        features = [similarity - 1, margin, (3 * sine).tanh(), (3 * level_difference).tanh(), coherence, level]
        (bias, slope), network_state = self.network.forward_with_state(
            features, interferer_count.mT, mixture.frame_mask, network_state
        )
        channel_masks = (bias + (slope + 2) * margin).sigmoid()
        return full_precision(filterbank.interpolate_to_bins)(channel_masks), (level_state, network_state)
