"""Gaussian noise that is determined by a seed alone: identical on any device, in any batch and at any length.

Seeds are hashed on the host, where the many small integer operations launch no kernels.
"""

from functools import cache

import torch
from einops import rearrange
from torch import Tensor

from jointnet.io.audio import SAMPLE_RATE
from jointnet.spatial import Array
from jointnet.spatial.covariance import compute_cholesky
from jointnet.spatial.numerics import ceil_divide

BLOCK_SAMPLES = 2048
BAND_COUNT = 128
TABLE_SIZE = 2**22
HASH_MODULUS = 2**31 - 1


@cache
def _get_noise_table(device: torch.device) -> Tensor:
    """Return all overlapping blocks of one fixed noise sequence. Copying a block is much faster than sampling it."""
    noise = torch.randn(TABLE_SIZE + BLOCK_SAMPLES, generator=torch.Generator().manual_seed(0))
    return noise.to(device).unfold(0, BLOCK_SAMPLES, 1)


def split_seeds(seeds: Tensor, child_count: int) -> Tensor:
    """Hash `seeds` (...) to (..., child_count). A child seed depends only on its parent and its index."""
    hashed = seeds[..., None] * 48271 + torch.arange(1, child_count + 1, device=seeds.device) * 1103515245
    for _ in range(2):
        hashed = hashed % HASH_MODULUS
        hashed = (hashed ^ (hashed >> 15)) * 1597334677
    return hashed % HASH_MODULUS


def _generate_noise_blocks(seeds: Tensor, sample_count: int, device: torch.device) -> Tensor:
    """Generate (..., block, BLOCK_SAMPLES) with at least `sample_count` samples per seed."""
    starts = split_seeds(seeds, ceil_divide(sample_count, BLOCK_SAMPLES)) % TABLE_SIZE
    indices = starts.flatten().to(device, non_blocking=True)
    return _get_noise_table(device).index_select(0, indices).view(*starts.shape, BLOCK_SAMPLES)


def generate_white_noise(seeds: Tensor, sample_count: int, device: torch.device) -> Tensor:
    """Generate unit-variance white noise (..., sample) for `seeds` (...)."""
    return _generate_noise_blocks(seeds, sample_count, device).flatten(-2)[..., :sample_count]


def compute_diffuse_mixing(array: Array) -> Tensor:
    """Compute matrices (batch, band, mic, mic) that mix independent noises into a diffuse field.

    For an array with an HRTF, they also apply its diffuse-field magnitude response.
    """
    frequencies = (torch.arange(BAND_COUNT, device=array.channel_mask.device) + 0.5) * (SAMPLE_RATE / 2 / BAND_COUNT)
    mixing = compute_cholesky(array.compute_diffuse_coherence(frequencies), 1e-9).float()
    for example_mixing, hrtf in zip(mixing, array.hrtfs or (), strict=False):
        if hrtf is not None:
            gains = hrtf.compute_diffuse_covariance(frequencies).diagonal(dim1=-2, dim2=-1).sqrt()
            example_mixing[:, : gains.shape[1]] *= gains[..., None]
    return mixing


def apply_spectral_tilt(mixing: Tensor, tilt: Tensor) -> Tensor:
    """Scale the amplitude of `mixing` by frequency ** -`tilt` (batch,), preserving the total power."""
    gain = (torch.arange(BAND_COUNT, device=tilt.device) + 2.0) ** -tilt[:, None]
    return mixing * (gain * gain.square().mean(-1, keepdim=True).rsqrt())[..., None, None]


def generate_coherent_noise(mixing: Tensor, seeds: Tensor, sample_count: int) -> Tensor:
    """Generate one unit-variance noise field per seed: `seeds` (batch, field) to (batch, field, mic, sample).

    Blocks are sampled as spectra, mixed per band and inverse-transformed once (after Habets et al., 2008).
    """
    blocks = _generate_noise_blocks(split_seeds(seeds, mixing.shape[-1]), sample_count, mixing.device)
    sizes = {"field": seeds.shape[1], "value": BLOCK_SAMPLES // BAND_COUNT}
    columns = rearrange(blocks, "batch field mic block (band value) -> batch band mic (field block value)", **sizes)
    mixed = (mixing * (BLOCK_SAMPLES / 2) ** 0.5) @ columns
    mixed = rearrange(mixed, "batch band mic (field block value) -> batch field mic block band value", **sizes)
    spectra = blocks.new_zeros(*blocks.shape[:-1], BLOCK_SAMPLES + 2)  # Interleaved, with a zero Nyquist bin.
    spectra[..., :BLOCK_SAMPLES].view_as(mixed).copy_(mixed)
    return torch.fft.irfft(torch.view_as_complex(spectra.unflatten(-1, (-1, 2)))).flatten(-2)[..., :sample_count]
