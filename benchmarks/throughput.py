"""Hours of audio trained per hour, peak memory and GPU utilisation, in the real training loop with simulation.

The speech is the quick start's, joined into turns of at least 9 s. Further options override the config, as in
`--data.batch_seconds=400` or `--compile=true`.
"""

import argparse
import os
import resource
import signal
import statistics
import subprocess
import tempfile
import time
import warnings
from pathlib import Path
from typing import Any

import torch
from measuring import read_synchronized_clock
from pytorch_lightning import Callback, LightningModule, Trainer

from jointnet.cli.process import configure_gc, configure_process, suppress_lightning_info_logs
from jointnet.data import Batch
from jointnet.io.audio import SAMPLE_RATE
from jointnet.train import JointDataModule, JointModule
from jointnet.train.config_loader import load_config
from jointnet.train.trainer import create_trainer

UTILISATION_QUERY = ["nvidia-smi", "--query-gpu=utilization.gpu", "--format=csv,noheader,nounits", "--loop-ms=200"]


class ThroughputMeter(Callback):
    """Measures the steps after the first `warm_up_step_count`, with one host synchronization at either end."""

    def __init__(self, warm_up_step_count: int) -> None:
        self.warm_up_step_count = warm_up_step_count
        self.audio_seconds = 0.0
        self.start_time = 0.0
        self.end_time = 0.0
        self.utilisation: float | None = None
        self._sampler: subprocess.Popen[str] | None = None

    def on_train_batch_end(self, trainer: Trainer, module: LightningModule, _: Any, batch: Batch, __: int) -> None:
        if trainer.global_step > self.warm_up_step_count:
            self.audio_seconds += int(batch.lengths.sum()) / SAMPLE_RATE
        if trainer.global_step == self.warm_up_step_count:
            if module.device.type == "cuda" and self._sampler is None:
                gpu_option = f"--id=GPU-{torch.cuda.get_device_properties(module.device).uuid}"
                self._sampler = subprocess.Popen([*UTILISATION_QUERY, gpu_option], stdout=subprocess.PIPE, text=True)
            self.start_time = read_synchronized_clock(module.device)
        if trainer.global_step == trainer.max_steps:
            self.end_time = read_synchronized_clock(module.device)
            if self._sampler is not None:
                self._sampler.send_signal(signal.SIGINT)  # Unlike SIGTERM, this flushes its output.
                samples = [int(line) for line in self._sampler.communicate()[0].splitlines() if line.isdecimal()]
                self.utilisation = statistics.mean(samples) if samples else None


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--config", default="large")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--steps", type=int, help="timed steps (default: 10 on a CPU, 100 on a GPU)")
    parser.add_argument("--warm-up", type=int, help="untimed steps (default: 3 on a CPU, 100 on a GPU)")
    arguments, options = parser.parse_known_args()
    uses_gpu = arguments.device == "cuda"
    step_count = arguments.steps or (100 if uses_gpu else 10)
    meter = ThroughputMeter(arguments.warm_up or (100 if uses_gpu else 3))
    configure_gc()
    configure_process()
    suppress_lightning_info_logs()
    warnings.simplefilter("ignore")
    overrides = [
        ("data", f"{{workers: {min(8, os.cpu_count() or 1)}}}" if uses_gpu else "{workers: 0, batch_seconds: 24}"),
        ("data.scenes", "{talkers: 2, min_turn: 9, speeds: 1, overlap: 1}"),
        ("trainer", f"{{accelerator: {arguments.device}, devices: 1, limit_val_batches: 0}}"),
        ("trainer.max_steps", str(meter.warm_up_step_count + step_count)),
        *(option.removeprefix("--").partition("=")[::2] for option in options),
    ]
    config = load_config(["quickstart", arguments.config], overrides).resolved()
    module = JointModule(config)
    with tempfile.TemporaryDirectory() as run_directory:
        trainer = create_trainer(config, Path(run_directory))
        trainer.callbacks[:] = [meter]
        fit_start_time = time.perf_counter()
        trainer.fit(module, JointDataModule(config, batches_per_epoch=-1))
    seconds = meter.end_time - meter.start_time
    resident_bytes = 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    peak_bytes = torch.cuda.max_memory_reserved() if uses_gpu else resident_bytes
    parameter_count = sum(parameter.numel() for parameter in module.parameters())
    print(
        f"{parameter_count / 1e6:.1f} M parameters on {arguments.device}, {trainer.precision}: "
        f"{meter.audio_seconds / seconds:.1f} hours of audio per hour, {1000 * seconds / step_count:.0f} ms per step, "
        f"warm-up {meter.start_time - fit_start_time:.0f} s, peak memory {peak_bytes / 1e9:.1f} GB"
        + ("" if meter.utilisation is None else f", utilisation {meter.utilisation:.0f}%")
    )


if __name__ == "__main__":
    main()
