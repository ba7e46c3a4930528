"""Masks to Souden MVDR output and back to the masks: batch 8, 2 talkers, 7 microphones, 257 bins, 400 frames."""

from collections.abc import Callable
from functools import partial

import numpy as np
import torch
import torchaudio.functional as taf
from torch import Tensor

from jointnet.extract import SoudenMvdr
from jointnet.spatial import Directions, Mixture, Streams
from rows.row import RING, Row, Workload, copy_to_host, make_norm_comparison, render_test_scenes

LOADING = 1e-4
UNUSED_DIRECTIONS = Directions.at(torch.zeros(1, 1))
Beamform = Callable[[Mixture, Tensor], Tensor]
"""From a mixture and mask logits (batch, talker, freq, frame) to spectra of that shape."""


def beamform_with_jointnet(mixture: Mixture, logits: Tensor) -> Tensor:
    return SoudenMvdr(LOADING)(mixture, UNUSED_DIRECTIONS, Streams(mixture, logits))[0].signal.spectrum[:, :, 0]


def beamform_with_asteroid(mixture: Mixture, logits: Tensor) -> Tensor:
    """Faster than as documented: it uses jointnet's memory layout, and derives the interference SCM by subtraction."""
    from asteroid.dsp.beamforming import SoudenMVDRBeamformer, compute_scm, condition_scm

    y = mixture.spectrum
    beams = []
    mixture_scm = compute_scm(y, torch.ones_like(logits[:, 0]), normalize=False)
    for mask in logits.sigmoid().unbind(1):
        target_scm = compute_scm(y, mask, normalize=False)
        interference_scm = condition_scm((mixture_scm - target_scm).movedim(3, 1), LOADING * y.shape[1]).movedim(1, 3)
        beams.append(SoudenMVDRBeamformer()(y, target_scm, interference_scm, ref_mic=0))
    return torch.stack(beams, 1)


def beamform_with_documented_asteroid(mixture: Mixture, logits: Tensor) -> Tensor:
    from asteroid.dsp.beamforming import SoudenMVDRBeamformer, compute_scm

    y = mixture.spectrum.contiguous()
    beamformer = SoudenMVDRBeamformer()
    masks = logits.sigmoid().unbind(1)
    return torch.stack([beamformer(y, compute_scm(y, mask), compute_scm(y, 1 - mask)) for mask in masks], 1)


def beamform_with_torchaudio(mixture: Mixture, logits: Tensor) -> Tensor:
    y = mixture.spectrum
    beams = []
    mixture_scm = taf.psd(y)
    for mask in logits.sigmoid().unbind(1):
        target_scm = taf.psd(y, mask, normalize=False)
        weights = taf.mvdr_weights_souden(
            target_scm.cdouble(), (mixture_scm - target_scm).cdouble(), 0, diag_eps=LOADING
        )
        beams.append(taf.apply_beamforming(weights.cfloat(), y))
    return torch.stack(beams, 1)


def prepare_workload(
    beamform: Beamform, device: torch.device, frame_count: int = 400, positions: np.ndarray = RING, batch_size: int = 8
) -> Workload:
    lengths = torch.full((batch_size,), (frame_count - 1) * 256)
    waveform, _, array, _ = render_test_scenes(lengths, positions=positions)
    mixture = Mixture(waveform.to(device), array.to(device), lengths)
    logits = torch.randn(batch_size, 2, *mixture.spectrum.shape[2:]).to(device).requires_grad_()
    grad_output = torch.randn(logits.shape, dtype=torch.complex64).to(device)

    def run() -> tuple[Tensor, Tensor]:
        beams = beamform(mixture, logits)
        return beams, torch.autograd.grad(beams, logits, grad_output)[0]

    return Workload(run, lambda: copy_to_host(**dict(zip(("output", "gradient"), run(), strict=True))))


BIN_COUNT = 8 * 257 * 400
ROW = Row(
    partial(prepare_workload, beamform_with_jointnet),
    {
        "Asteroid": partial(prepare_workload, beamform_with_asteroid),
        "torchaudio": partial(prepare_workload, beamform_with_torchaudio),
    },
    make_norm_comparison(5e-3),
    flop_count=BIN_COUNT
    * (3 * 4 * 7**2 + 2 * 8 * 7**2 + 2 * 2 * 8 * 7),  # The SCMs, the beamforming and their gradients.
    byte_count=BIN_COUNT * (4 * 7 * 8 + 2 * (2 * 4 + 2 * 8)),  # The spectrum is read four times.
    unranked_peers={"Asteroid as documented": partial(prepare_workload, beamform_with_documented_asteroid)},
)
