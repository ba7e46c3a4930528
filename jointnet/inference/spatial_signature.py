"""A stream's position without a geometry: its relative transfer function (RTF), whitened over the whole recording."""

import torch
from torch import Tensor

from jointnet.spatial import Mixture
from jointnet.spatial.covariance import compute_inverse_cholesky, compute_scm, compute_trace
from jointnet.spatial.numerics import make_safe_denominator, normalize_complex, power

SIGNATURE_BAND_HZ = 250.0, 5500.0
BIN_COUNT = 112
LOADING = 1e-3


class SignatureSpace:
    """Accumulates the mean spatial covariance of a recording, against which two RTFs are told apart."""

    def __init__(self) -> None:
        self._scm_sum: Tensor | float = 0.0

    def estimate_rtfs(self, mixture: Mixture, streams: Tensor) -> Tensor:
        """Regress one chunk's microphones on `streams` (talker, freq, frame), and return (talker, bin, mic)."""
        band = mixture.stft.band(*SIGNATURE_BAND_HZ)
        bins = slice(band.start, band.stop, max(1, (band.stop - band.start) // BIN_COUNT))
        spectrum = mixture.spectrum[:, :, bins]
        energy = power(spectrum).sum(1, keepdim=True)
        weights = 1 / make_safe_denominator(energy + 0.1 * energy.mean(-1, keepdim=True))
        scm = compute_scm(spectrum, weights)[0, 0]
        self._scm_sum = self._scm_sum + (scm / make_safe_denominator(compute_trace(scm))).cpu()
        return torch.einsum("mft,kft->kfm", spectrum[0], streams[:, bins].conj() * weights[0]).cpu()

    def compute_signatures(self, rtfs: Tensor) -> Tensor:
        """Whiten `rtfs` (stream, bin, mic), and scale them to unit norm in every bin."""
        assert isinstance(self._scm_sum, Tensor)
        scm = (self._scm_sum / make_safe_denominator(compute_trace(self._scm_sum))).to(torch.complex128)
        whitening = compute_inverse_cholesky(scm, LOADING).to(rtfs.dtype)
        return normalize_complex(torch.einsum("fnm,kfm->kfn", whitening, rtfs), -1)


def compare_signatures(signatures: Tensor) -> Tensor:
    """Return (stream, stream): 1 for equal positions and about 0 for unrelated ones, or NaN with one microphone."""
    by_bin = signatures.transpose(0, 1)
    similarity = sum((power(rows @ rows.mH) for rows in by_bin), torch.zeros(())) / len(by_bin)
    mic_counts = (power(signatures).sum(1) > 0).sum(-1)
    chance = 1 / torch.minimum(mic_counts[:, None], mic_counts).clamp(min=1)
    return torch.where(chance < 1, (similarity - chance) / (1 - chance), torch.nan)
