"""How jointnet's time and memory grow with length and with microphones, compared with the task's arithmetic."""

import argparse
from collections.abc import Callable

import numpy as np
import torch
from measuring import measure_peak_bytes, measure_seconds
from rows import conformer, mvdr, srp, transducer, wpe
from rows.row import Workload, make_lengths, render_test_scenes

from jointnet.cli.process import configure_process
from jointnet.model import Description, JointModel
from jointnet.simulate import SceneSettings, render_scenes, sample_acoustics
from jointnet.spatial.presets import make_ring_positions

Task = Callable[[torch.device, int, np.ndarray], Workload]
"""Prepares a task from a device, a multiple of the task's base length, and microphone positions."""


def prepare_simulation(device: torch.device, length_factor: int, positions: np.ndarray) -> Workload:
    scenes = [sample_acoustics(np.random.default_rng(0), SceneSettings(talkers=2, rt60=0.6), positions)] * 2
    speech = torch.randn(2, 2, 64000 * length_factor, device=device)
    lengths = torch.full((2,), 64000 * length_factor)
    return Workload(lambda: render_scenes(scenes, speech, lengths), lambda: None)


def prepare_front_end(device: torch.device, length_factor: int, positions: np.ndarray) -> Workload:
    description = Description(localizer="any_array", extractors=["mask_network", "souden_mvdr", "post_filter"])
    model = JointModel(description).to(device)
    waveform, _, array, _ = render_test_scenes(torch.tensor([64000 * length_factor]), 2, positions)
    waveform = waveform.to(device)
    array = array.to(device)

    def run() -> None:
        output, _ = model(model.mixture(waveform, array), choose=lambda candidates: candidates)
        output.streams.signal.waveform.square().sum().backward()

    return Workload(run, lambda: None)


TASKS: dict[str, tuple[Task, float, str]] = {
    "simulation": (prepare_simulation, 10, "M to M²"),
    "learned front end": (prepare_front_end, 10, "M²"),
    "mvdr": (
        lambda device, factor, array: mvdr.prepare_workload(
            mvdr.beamform_with_jointnet, device, 400 * factor, array, 2
        ),
        10,
        "M²",
    ),
    "srp": (lambda device, factor, array: srp.prepare_jointnet(device, 4 * factor, array), 10, "M²"),
    "wpe": (
        lambda device, factor, array: wpe.prepare_jointnet(device, 400 * factor, array),
        10,
        "M² to M³",
    ),
    "conformer": (
        lambda device, factor, _: conformer.prepare_workload(lambda encoder: encoder, True, device, 250 * factor),
        conformer.count_encoder_flop(make_lengths(2500, 8, True))
        / conformer.count_encoder_flop(make_lengths(250, 8, True)),
        "",
    ),
    "transducer": (
        lambda device, factor, _: transducer.prepare_workload(
            transducer.compute_exact_loss, device, 100 * factor, 24 * factor, 2
        ),
        10 * 241 / 25,
        "",
    ),
}
"""By name: the task, and the growth of its arithmetic at ten times the length and with M microphones."""
MIC_COUNTS = (2, 4, 8, 16, 32)


def measure_cost(task: Task, device: torch.device, length_factor: int, mic_count: int) -> tuple[float, float]:
    """Return the time in milliseconds and the peak memory in megabytes."""
    workload = task(device, length_factor, np.array(make_ring_positions(mic_count, 0.1)))
    first_seconds = measure_seconds(workload.run, device)
    min_seconds = min(measure_seconds(workload.run, device) for _ in range(1 if first_seconds > 2 else 5))
    return 1000 * min_seconds, measure_peak_bytes(workload.run, device) / 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", type=torch.device, default="cpu")
    device = parser.parse_args().device
    configure_process()
    print("| At ten times the length | Arithmetic | Time | Peak memory |\n|---|--:|--:|--:|")
    for name, (task, growth, _) in TASKS.items():
        time, memory = measure_cost(task, device, 1, 7)
        long_time, long_memory = measure_cost(task, device, 10, 7)
        print(f"| {name} | {growth:.0f}x | {long_time / time:.1f}x | {long_memory / memory:.1f}x |", flush=True)
    header = " | ".join(f"M = {mic_count}" for mic_count in MIC_COUNTS)
    print(f"\n| ms / MB | Arithmetic | {header} |\n|---|---|{'--:|' * len(MIC_COUNTS)}")
    for name, (task, _, growth) in TASKS.items():
        if growth:
            cells = ("{:,.1f} / {:,.0f}".format(*measure_cost(task, device, 1, mic_count)) for mic_count in MIC_COUNTS)
            print(f"| {name} | {growth} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
