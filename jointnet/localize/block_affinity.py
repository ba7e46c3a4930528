"""The spatial similarity of every pair of time blocks, which needs no array geometry."""

import torch
from einops import rearrange
from torch import Tensor

from jointnet.spatial import Array
from jointnet.spatial.covariance import compute_block_scm
from jointnet.spatial.numerics import full_precision

MASS_FLOOR = 1e-3


class BlockAffinity:
    """The weighted mean of |uᴴv|² − 1/M over the bins u of one block and v of another, at equal frequencies.

    It is 0 for unrelated directions and 1 − 1/M for one point source, with M live microphones. There is one channel
    per weighting and frequency band. A block is never compared with itself.
    """

    @full_precision
    def __init__(self, unit: Tensor, weights: Tensor, array: Array, block_frames: int, band_count: int) -> None:
        """`unit` is (batch, mic, freq, frame) at unit norm, and `weights` is (batch, weighting, freq, frame)."""
        scms = compute_block_scm(unit, weights / block_frames, block_frames)
        packed = scms.real + scms.imag  # The dot product of two of these is tr(ΦΨ).
        masses = packed.diagonal(dim1=-2, dim2=-1).sum(-1)
        pattern = "batch weighting block (band bin) ... -> batch (weighting band) block (bin ...)"
        packed, masses = (rearrange(values, pattern, band=band_count) for values in (packed, masses))
        scale = (1 - torch.eye(packed.shape[2], device=packed.device)) / masses.shape[-1]
        self._masses = masses @ masses.mT * scale
        self._sums = packed @ packed.mT * scale - self._masses * array.isotropic_similarity[:, None, None, None]

    @full_precision
    def compare(self, enrolment: Tensor) -> tuple[Tensor, Tensor]:
        """Compare every block with the blocks that `enrolment` (batch, query, block) weights.

        Returns the similarity and the weight behind it, both (batch, query, block, channel).
        """
        masses = enrolment[:, None] @ self._masses
        similarity = enrolment[:, None] @ self._sums / (masses + MASS_FLOOR)
        return similarity.permute(0, 2, 3, 1), masses.permute(0, 2, 3, 1)

    def compare_neighbours(self) -> Tensor:
        """Return (batch, block, channel): every block's similarity to the two adjacent blocks."""
        blocks = torch.arange(self._sums.shape[-1], device=self._sums.device)
        is_adjacent = (blocks[:, None] - blocks).abs() == 1
        return ((self._sums * is_adjacent).sum(-1) / ((self._masses * is_adjacent).sum(-1) + MASS_FLOOR)).mT
