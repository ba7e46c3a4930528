"""Features of time-frequency bins that indicate direct-path speech. The learned localizers weight bins by them."""

import torch.nn.functional as F
from torch import Tensor

from jointnet.spatial import Stft
from jointnet.spatial.numerics import compute_relative_level, power

CONTRAST_FLOOR = 1e-3


def compute_contrast(energy: Tensor, frame_counts: Tensor) -> Tensor:
    """Return the log of `energy` (batch, freq, frame) relative to its mean over the valid frames of its frequency."""
    return compute_relative_level(energy[:, :, None], frame_counts, CONTRAST_FLOOR)[:, :, 0]


def compute_onset(level: Tensor) -> Tensor:
    """Return the increase of `level` (..., frame) since the previous frame, and 0 for the first frame."""
    return F.pad(level.diff(), (1, 0))


def compute_frame_coherence(unit_spectrum: Tensor) -> Tensor:
    """Return |yₜ₋₁ᴴyₜ|² as (batch, freq, frame − 1), for unit-norm bins y of (batch, mic, freq, frame).

    It is near 1 where one point source dominates both frames.
    """
    return power((unit_spectrum[..., 1:] * unit_spectrum[..., :-1].conj()).sum(1))


def subsample_band(stft: Stft, band_hz: tuple[float, float], bin_count: int) -> slice:
    """Select about `bin_count` evenly spaced frequencies within `band_hz`."""
    band = stft.band(*band_hz)
    return slice(band.start, band.stop, max(1, round((band.stop - band.start) / bin_count)))
