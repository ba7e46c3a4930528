"""WPE of 7 microphones, 257 bins and 400 frames, with 10 taps and 3 iterations."""

from functools import partial

import numpy as np
import torch

from jointnet.extract import Wpe
from jointnet.spatial import Mixture, Stft
from rows.row import RING, Row, Workload, copy_to_host, make_norm_comparison, render_test_scenes

TAP_COUNT = 10
DELAY = 3
ITERATION_COUNT = 3


def _make_mixture(device: torch.device, frame_count: int = 400, positions: np.ndarray = RING) -> Mixture:
    waveform, _, array, _ = render_test_scenes(torch.tensor([(frame_count - 3) * 128]), positions=positions)
    return Mixture(waveform.to(device), array.to(device), stft=Stft(size=512, hop=128))


def prepare_jointnet(device: torch.device, frame_count: int = 400, positions: np.ndarray = RING) -> Workload:
    mixture = _make_mixture(device, frame_count, positions)
    wpe = Wpe(TAP_COUNT, DELAY, ITERATION_COUNT, floor=1e-5)

    def run() -> torch.Tensor:
        return wpe(mixture)[0].spectrum[0].transpose(0, 1)

    return Workload(run, lambda: copy_to_host(output=run()))


def prepare_nara_wpe(variant: str, _: torch.device) -> Workload:
    """In double precision: in single precision, its relative error on this scene exceeds 1."""
    from nara_wpe import wpe

    spectrum = np.ascontiguousarray(
        _make_mixture(torch.device("cpu")).spectrum[0].transpose(0, 1).numpy(), np.complex128
    )
    run = partial(getattr(wpe, variant), spectrum, TAP_COUNT, DELAY, ITERATION_COUNT)
    return Workload(run, lambda: {"output": run()})


REGRESSOR_COUNT = 7 * TAP_COUNT
ROW = Row(
    prepare_jointnet,
    {"nara_wpe": partial(prepare_nara_wpe, "wpe"), "nara_wpe v8": partial(prepare_nara_wpe, "wpe_v8")},
    make_norm_comparison(0.01),
    flop_count=257
    * ITERATION_COUNT
    * (400 * (4 * REGRESSOR_COUNT**2 + 2 * 8 * REGRESSOR_COUNT * 7) + 2 * 4 / 3 * REGRESSOR_COUNT**3),
    byte_count=2 * 257 * 400 * 7 * 8,
)
