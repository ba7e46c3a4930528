"""The loss terms on the extractors' masks and streams."""

import torch
import torch.nn.functional as F
from torch import Tensor

from jointnet.evaluate.metrics import compute_si_sdr
from jointnet.layers.registry import register
from jointnet.spatial import Signal
from jointnet.spatial.numerics import compute_relative_level, make_safe_denominator, power
from jointnet.train.losses.step import Step, Term, sum_masked

SNR_FLOOR = 1e-3
COMPRESSION_EXPONENT = 0.15
"""The exponent on each bin's power."""
SPECTRUM_FLOOR = 1e-4
"""The floor on each bin's power, as a fraction of the mean power."""


@register("loss", "mask")
def compute_mask_loss(step: Step) -> Term:
    """Cross-entropy of the chain's first masks against the ideal ratio mask, weighted by the mixture's magnitude."""
    logits = step.output.first_masks
    if logits is None or step.labels.targets is None:
        return None
    mixture = step.output.mixture
    with torch.no_grad():
        mixture_spectrum = mixture.reference.spectrum
        target_spectrum = mixture.with_data(step.labels.targets).spectrum
        target_power = power(target_spectrum)
        ratio_mask = target_power / make_safe_denominator(target_power + power(mixture_spectrum - target_spectrum))
        bin_weights = power(mixture_spectrum).sqrt()
        bin_weights /= make_safe_denominator(bin_weights.sum((-2, -1), keepdim=True))
    losses = ((F.softplus(logits) - logits * ratio_mask) * bin_weights).sum((-2, -1))
    return sum_masked(losses, step.target_mask)


def _sum_over_audible_targets(losses: Tensor, step: Step) -> Term:
    """Leave out the all-zero targets, whose SI-SDR is undefined."""
    assert step.labels.targets is not None
    return sum_masked(losses, step.target_mask & step.labels.targets.any(-1))


@register("loss", "signal")
def compute_signal_loss(step: Step) -> Term:
    """Negative SI-SDR in dB."""
    if step.labels.targets is None:
        return None
    return _sum_over_audible_targets(-compute_si_sdr(step.output.streams.waveform, step.labels.targets), step)


@register("loss", "snr")
def compute_snr_loss(step: Step) -> Term:
    """The error's energy relative to the mixture's, in dB. It depends on the gain, and allows a silent target."""
    if step.labels.targets is None:
        return None
    error_energy = (step.output.streams.waveform - step.labels.targets).square().sum(-1)
    mixture_energy = step.output.mixture.reference.waveform.square().sum(-1)
    losses = 10 * torch.log10(error_energy / make_safe_denominator(mixture_energy) + SNR_FLOOR)
    return sum_masked(losses, step.target_mask)


def _compress_spectrum(waveform: Tensor, lengths: Tensor) -> Tensor:
    """(batch, talker, bin): power-law compressed magnitudes, independent of gain and zero in the padding."""
    signal = Signal(waveform, lengths)
    level = compute_relative_level(power(signal.spectrum), signal.frames, SPECTRUM_FLOOR)
    return ((level * COMPRESSION_EXPONENT).exp() - SPECTRUM_FLOOR**COMPRESSION_EXPONENT).flatten(2)


@register("loss", "spectrum")
def compute_spectrum_loss(step: Step) -> Term:
    """Negative SI-SDR of compressed magnitudes in dB, which weights the low-energy bins that recognition needs."""
    if step.labels.targets is None:
        return None
    lengths = step.output.streams.speech_signal.lengths
    estimate = _compress_spectrum(step.output.streams.waveform, lengths)
    return _sum_over_audible_targets(-compute_si_sdr(estimate, _compress_spectrum(step.labels.targets, lengths)), step)
