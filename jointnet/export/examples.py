"""Synthetic inputs for tracing a graph and for checking its parity."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from jointnet.export.programs import Program, Tensors
from jointnet.io.audio import SAMPLE_RATE
from jointnet.spatial import Array, Geometry, Stft
from jointnet.spatial.numerics import make_length_mask

TALKER_COUNT = 2
HARMONIC_COUNT = 23


class InputShape(NamedTuple):
    batch_size: int
    seconds: float
    mic_count: int
    """Ignored for a fixed-array model."""

    def __str__(self) -> str:
        return f"batch {self.batch_size} and {self.seconds:g} s"


def _synthesize_sources(batch_size: int, sample_count: int, generator: torch.Generator) -> Tensor:
    """Return (batch, talker, sample): harmonic tones with vibrato and a syllabic envelope, detected as speech."""
    time = torch.arange(sample_count, dtype=torch.float64) / SAMPLE_RATE
    pitch, rate, offset = torch.rand(3, batch_size, TALKER_COUNT, 1, generator=generator)
    phase = (math.tau * (100 + 120 * pitch) * (time + 0.01 * (5 * time + 6 * offset).sin())).remainder(math.tau).float()
    tone = sum((harmonic * phase).sin() / harmonic for harmonic in range(1, HARMONIC_COUNT + 1))
    envelope = (math.tau * ((2.5 + 2 * rate) * time + offset)).sin().clamp(min=0).float()
    return 0.03 * envelope * (tone + 0.2 * torch.randn(phase.shape, generator=generator))


def make_example_inputs(program: Program, shape: InputShape, geometry: Geometry | None) -> list[Tensors]:
    """Return the inputs of one call, or of each call of a stream. Arrays and lengths differ between examples."""
    generator = torch.Generator().manual_seed(0)
    batch_size = shape.batch_size
    sample_count = round(shape.seconds * SAMPLE_RATE)
    stft = Stft()
    positions = (torch.rand(batch_size, shape.mic_count, 3, generator=generator) - 0.5) * torch.tensor([0.2, 0.2, 0.03])
    array = Array.stack(list(positions) if geometry is None else [geometry.tensor()] * batch_size)
    azimuth = math.tau * torch.rand(batch_size, 1, generator=generator) + 2 * torch.arange(TALKER_COUNT)
    steering = array.steering(stft.frequencies(), azimuth, torch.zeros_like(azimuth))
    spectra = stft.analyze(_synthesize_sources(batch_size, sample_count, generator))
    waveform = stft.synthesize(torch.einsum("btfm,btfn->bmfn", steering, spectra), sample_count)
    waveform = waveform + 1e-3 * torch.randn(waveform.shape, generator=generator)
    lengths = sample_count - sample_count // 11 * (torch.arange(batch_size) % 5)
    if program.chunk_samples is None:
        chunks = [waveform * make_length_mask(lengths, sample_count, waveform.device)[:, None]]
    else:
        chunks = list(waveform.unfold(-1, program.chunk_samples, program.chunk_samples).unbind(2))
    constant_inputs = {
        "lengths": lengths,
        "positions": array.positions,
        "live": array.channel_mask,
        "towards": azimuth.rad2deg() % 360,
    }
    calls = [{"waveform": chunk, "voice": chunk[:, 0], **constant_inputs} for chunk in chunks]
    return [{name: inputs[name].contiguous() for name in program.inputs} for inputs in calls]
