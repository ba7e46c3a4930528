"""SRP-PHAT from the STFT of 4 s at 7 microphones: 360 directions, 0.3 to 4 kHz. All prepare the array beforehand."""

import numpy as np
import pyroomacoustics as pra
import torch

from jointnet.localize import SrpPhat
from jointnet.spatial import Grid, Mixture
from jointnet.spatial.angles import compute_unit_vector
from rows.row import RING, Row, Workload, render_test_scenes

LOW_HZ = 300
HIGH_HZ = 4000


def _make_mixture(device: torch.device, seconds: int = 4, positions: np.ndarray = RING) -> Mixture:
    waveform, _, array, _ = render_test_scenes(torch.tensor([16000 * seconds]), talker_count=1, positions=positions)
    return Mixture(waveform.to(device), array.to(device))


def prepare_jointnet(device: torch.device, seconds: int = 4, positions: np.ndarray = RING) -> Workload:
    mixture = _make_mixture(device, seconds, positions)
    localizer = SrpPhat(1, 360, LOW_HZ, HIGH_HZ)

    def run() -> torch.Tensor:
        return localizer(mixture)[0].azimuth

    return Workload(run, lambda: (float(run().rad2deg()), localizer.scores(mixture)[0].cpu().numpy()))


def prepare_pyroomacoustics(_: torch.device) -> Workload:
    spectrum = _make_mixture(torch.device("cpu")).spectrum[0].contiguous().numpy()
    localizer = pra.doa.algorithms["SRP"](RING[:, :2].T, 16000, 512, num_src=1, n_grid=360)

    def run() -> float:
        localizer.locate_sources(spectrum, freq_range=[LOW_HZ, HIGH_HZ])
        return float(np.degrees(localizer.azimuth_recon[0]))

    return Workload(run, lambda: (run(), localizer.grid.values))


def prepare_speechbrain(device: torch.device) -> Workload:
    """It gets only the band's bins and precomputed steering vectors. It applies PHAT to the mean SCM, not per frame."""
    from speechbrain.processing.multi_mic import Covariance, SrpPhat, doas2taus, steering

    mixture = _make_mixture(device)
    grid = Grid.circle(360, device=device)
    band = mixture.stft.band(LOW_HZ, HIGH_HZ)
    unit_vectors = compute_unit_vector(grid.azimuth, grid.elevation)
    spectrum = torch.view_as_real(mixture.spectrum[:, :, band]).permute(0, 3, 2, 4, 1).contiguous()
    steering_vectors = steering(doas2taus(unit_vectors, mixture.array.positions[0], 16000).cpu(), 257)[:, band].to(
        device
    )

    def run() -> float:
        scms = Covariance(average=False)(spectrum).mean(1, keepdim=True)
        x, y, _ = SrpPhat._srp_phat(scms, steering_vectors, unit_vectors)[0, 0]
        return float(torch.atan2(y, x).rad2deg())

    return Workload(run, lambda: (run(), None))


def compare_outputs(peer: str, actual: tuple[float, np.ndarray], expected: tuple[float, np.ndarray | None]) -> str:
    peak_distance = abs((actual[0] - expected[0] + 180) % 360 - 180)
    spectrum_error = (
        0.0 if expected[1] is None else np.abs(actual[1] / actual[1].max() - expected[1] / expected[1].max()).max()
    )
    summary = f"peaks {peak_distance:.1f}° apart" + (
        "" if expected[1] is None else f", spectra within {spectrum_error:.0e}"
    )
    if peak_distance > (3 if expected[1] is None else 1) or spectrum_error > 1e-3:
        raise AssertionError(f"{peer} estimates another DOA or spectrum: {summary}")
    return summary


ROW = Row(
    prepare_jointnet,
    {"pyroomacoustics": prepare_pyroomacoustics, "SpeechBrain": prepare_speechbrain},
    compare_outputs,
    flop_count=118 * (251 * 4 * 7**2 + 360 * 2 * 42),
    byte_count=118 * (251 * 7 * 8 + 360 * 42 * 4),
)
