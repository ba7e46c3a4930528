"""Power-normalized cepstral coefficients (PNCC; Kim and Stern, 2016)."""

import torch
import torch.nn.functional as F
from torch import Tensor

from jointnet.io.audio import SAMPLE_RATE
from jointnet.layers import State
from jointnet.layers.gammatone import compute_gammatone_weights
from jointnet.recognize.cepstra import BIN_FREQUENCIES, CONTEXT_FRAMES, Cepstra, gather_context
from jointnet.spatial.numerics import make_safe_denominator

ENVELOPE_RISE_RATE = 0.001
ENVELOPE_FALL_RATE = 0.5
PEAK_DECAY = 0.85
MASKED_PEAK_FRACTION = 0.2
EXCITATION_RATIO = 2.0
SMOOTHING_RADIUS_BANDS = 4
POWER_LAW_EXPONENT = 1 / 15
POWER_FLOOR = 1e-8


def _track_lower_envelope(power: Tensor, initial: Tensor | None) -> Tensor:
    """Filter `power` (stream, frame, band) asymmetrically, from `initial` (stream, band): slow rise and fast fall."""
    envelope = 0.9 * power[:, 0] if initial is None else initial
    envelopes = []
    for frame in power.unbind(1):
        difference = F.leaky_relu(envelope - frame, ENVELOPE_RISE_RATE / ENVELOPE_FALL_RATE)
        envelope = envelope.sub(difference, alpha=ENVELOPE_FALL_RATE)
        envelopes.append(envelope)
    return torch.stack(envelopes, 1)


def _apply_temporal_masking(power: Tensor, initial_peak: Tensor | None) -> tuple[Tensor, Tensor]:
    """Replace power below the decaying previous peak with a fraction of that peak. Also returns the last peak."""
    peaks = [torch.zeros_like(power[:, 0]) if initial_peak is None else initial_peak]
    for frame in power.unbind(1):
        peaks.append(torch.maximum(PEAK_DECAY * peaks[-1], frame))
    previous_peaks = torch.stack(peaks[:-1], 1)
    return torch.where(power >= PEAK_DECAY * previous_peaks, power, MASKED_PEAK_FRACTION * previous_peaks), peaks[-1]


class Pncc(Cepstra):
    """Gammatone energies, a gain that suppresses stationary noise and reverberant decay, a power law and a DCT.

    The gain is derived from the medium-time power: the mean of five frames, which are the last five if `causal`.
    """

    scale = 15.0

    def make_filterbank(self, band_count: int) -> Tensor:
        weights = compute_gammatone_weights(BIN_FREQUENCIES, band_count, 200.0, SAMPLE_RATE / 2).square().T
        return weights / weights.sum(0)

    def compute_cepstra(
        self, energies: Tensor, mean_energy: Tensor, lengths: Tensor, state: State
    ) -> tuple[Tensor, State]:
        cache, last_noise, last_floor, peak = state or [None] * 4
        context, cache = gather_context(energies, lengths, self.causal, cache)
        medium_power = sum(context[1:], context[0]) / CONTEXT_FRAMES
        noise = _track_lower_envelope(medium_power, last_noise)
        rectified = (medium_power - noise).relu()
        floor = _track_lower_envelope(rectified, last_floor)
        masked, peak = _apply_temporal_masking(rectified, peak)
        enhanced = torch.where(medium_power >= EXCITATION_RATIO * noise, masked.maximum(floor), floor)
        gain = enhanced / make_safe_denominator(medium_power)
        gain = F.avg_pool1d(gain, 2 * SMOOTHING_RADIUS_BANDS + 1, 1, SMOOTHING_RADIUS_BANDS, count_include_pad=False)
        cepstra = (energies * gain / mean_energy + POWER_FLOOR) ** POWER_LAW_EXPONENT @ self.dct_basis
        return cepstra, (cache, noise[:, -1], floor[:, -1], peak)
