"""RIRs of a 6 x 5 x 3 m room at RT60 0.6 s, from 2 sources to 7 microphones."""

import math

import numpy as np
import pyroomacoustics as pra
import scipy.signal
import torch
from pyroomacoustics.experimental import measure_rt60

from jointnet.simulate import Rooms, compute_rirs
from jointnet.spatial import Array
from rows.row import RING, Row, Workload

ROOM_SIZE = [6.0, 5.0, 3.0]
RT60 = 0.6
BATCH_SIZE = 16
MIC_POSITIONS = RING + np.array([2.7, 2.2, 1.1])
SOURCE_POSITIONS = np.array([[1.2, 3.3, 1.5], [4.3, 1.4, 1.7]])


def prepare_jointnet(device: torch.device) -> Workload:
    """In batches, as in training. Nothing is cached between calls."""

    def run() -> torch.Tensor:
        size, sources, mics = (
            torch.tensor(np.array([values] * BATCH_SIZE)).float()
            for values in (ROOM_SIZE, SOURCE_POSITIONS, MIC_POSITIONS)
        )
        array = Array(mics, torch.ones(BATCH_SIZE, len(MIC_POSITIONS), dtype=torch.bool))
        return compute_rirs(
            Rooms(size, torch.full((BATCH_SIZE,), RT60), sources, array, torch.arange(BATCH_SIZE)), device
        )

    return Workload(run, lambda: run()[0].cpu().numpy(), BATCH_SIZE)


def prepare_pyroomacoustics(_: torch.device) -> Workload:
    def run() -> list[list[np.ndarray]]:
        absorption, order = pra.inverse_sabine(RT60, ROOM_SIZE)
        room = pra.ShoeBox(ROOM_SIZE, fs=16000, materials=pra.Material(absorption), max_order=order)
        room.add_microphone_array(MIC_POSITIONS.T)
        for source in SOURCE_POSITIONS:
            room.add_source(source)
        room.compute_rir()
        return room.rir

    delay_samples = pra.constants.get("frac_delay_length") // 2
    return Workload(run, lambda: np.array([[rir[delay_samples:16000] for rir in row] for row in run()]).swapaxes(0, 1))


def prepare_torchrir(device: torch.device) -> Workload:
    """Image sources to order 3 as in jointnet, and its diffuse tail from 50 ms."""
    from torchrir import MicrophoneArray, Room, Source, StaticScene
    from torchrir.config import SimulationConfig
    from torchrir.sim import simulate

    def run() -> object:
        sources = Source.from_positions(SOURCE_POSITIONS.tolist())
        mics = MicrophoneArray.from_positions(MIC_POSITIONS.tolist())
        scene = StaticScene(room=Room.shoebox(ROOM_SIZE, fs=16000, t60=RT60), sources=sources, mics=mics)
        return simulate(scene, SimulationConfig(max_order=3, tmax=RT60, tdiff=0.05, device=device))

    return Workload(run, lambda: None)


def _measure_acoustics(rirs: np.ndarray) -> tuple[float, float, np.ndarray]:
    """RT60, direct-to-reverberant ratio, and the reverberation's coherence between opposite microphones."""
    arrivals = np.linalg.norm(SOURCE_POSITIONS[:, None] - MIC_POSITIONS, axis=-1) / 343 * 16000
    reverberation = rirs * (np.arange(rirs.shape[-1]) > arrivals[..., None] + 40)
    drr = 10 * np.log10((rirs**2).sum() / (reverberation**2).sum() - 1)
    cross_spectrum = scipy.signal.csd(reverberation[:, 1:4], reverberation[:, 4:], nperseg=64)[1].real.mean((0, 1))
    coherence = cross_spectrum / scipy.signal.welch(reverberation[:, 1:], nperseg=64)[1].mean((0, 1))
    return np.mean([measure_rt60(rir, 16000, 30) for rir in rirs[:, 0]]), drr, coherence[1:-1]


def compare_outputs(peer: str, actual_rirs: np.ndarray, expected_rirs: np.ndarray) -> str:
    rt60, drr, coherence = _measure_acoustics(actual_rirs)
    peer_rt60, peer_drr, peer_coherence = _measure_acoustics(expected_rirs)
    coherence_error = np.abs(coherence - peer_coherence).mean()
    summary = (
        f"RT60 {rt60:.2f} s against its {peer_rt60:.2f} s, direct-to-reverberant ratio {drr:.1f} dB "
        f"against {peer_drr:.1f} dB, coherence within {coherence_error:.2f} on average"
    )
    if not (
        abs(rt60 / RT60 - 1) < 0.03
        and abs(rt60 / peer_rt60 - 1) < 0.15
        and abs(drr - peer_drr) < 1.2
        and coherence_error < 0.06
    ):
        raise AssertionError(f"{peer} simulates different acoustics: {summary}")
    return summary


SAMPLE_COUNT = 2 * 7 * 10000
ROW = Row(
    prepare_jointnet,
    {"pyroomacoustics": prepare_pyroomacoustics},
    compare_outputs,
    flop_count=SAMPLE_COUNT * (2 * 7 + 2.5 * math.log2(2048)),  # Mixing the microphones, and one inverse transform.
    byte_count=SAMPLE_COUNT * 4,
    unranked_peers={"torchrir": prepare_torchrir},
)
