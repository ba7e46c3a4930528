"""Per-stage timing of a model."""

import math
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn

from jointnet.data import Batch
from jointnet.evaluate.scoring import decode_streams, run_model
from jointnet.io.audio import SAMPLE_RATE
from jointnet.layers import Stage
from jointnet.model import JointModel, Output
from jointnet.model.description import STAGES


class StageTimer:
    """Runs a model and accumulates the wall-clock seconds of each stage. The recognizer's include decoding."""

    def __init__(self, model: JointModel) -> None:
        self._model = model
        self._stages = {name: stage for name in STAGES if (stage := getattr(model, name))}
        self._elapsed_seconds: dict[str, float] = defaultdict(float)
        self._audio_seconds = 0.0
        self._example_count = 0

    def _read_clock(self) -> float:
        if self._model.device.type == "cuda":
            torch.cuda.synchronize(self._model.device)
        return time.perf_counter()

    def _start_timer(self, name: str) -> None:
        self._elapsed_seconds[name] -= self._read_clock()

    def _stop_timer(self, name: str) -> None:
        self._elapsed_seconds[name] += self._read_clock()

    @contextmanager
    def _measure_time(self, name: str) -> Iterator[None]:
        self._start_timer(name)
        yield
        self._stop_timer(name)

    def run_batch(self, batch: Batch, oracle_directions: bool) -> tuple[Output, list[str] | None]:
        """The model's output and the decoded texts."""
        if not self._example_count:  # An untimed warm-up fills caches and selects kernels.
            run_model(self._model, batch, oracle_directions)
        with ExitStack() as hooks, self._measure_time("total"):
            for name, stage in self._stages.items():
                for module in stage if isinstance(stage, nn.ModuleList) else [stage]:
                    hooks.enter_context(module.register_forward_pre_hook(lambda *_, name=name: self._start_timer(name)))
                    hooks.enter_context(module.register_forward_hook(lambda *_, name=name: self._stop_timer(name)))
            output = run_model(self._model, batch, oracle_directions)
            with self._measure_time("recognizer"):
                texts = decode_streams(self._model, output.encoded)
        self._audio_seconds += int(batch.lengths.sum()) / SAMPLE_RATE
        self._example_count += len(batch.names)
        return output, texts

    def summarize(self) -> dict[str, Any]:
        """The `speed` section of results.json. A look-ahead of None is the whole utterance."""
        lookaheads = {
            name: sum(module.lookahead for module in stage.modules() if isinstance(module, Stage))
            for name, stage in self._stages.items()
        }
        return {
            name: {
                "real_time_factor": round(self._elapsed_seconds[name] / self._audio_seconds, 5),
                "compute_ms": round(1000 * self._elapsed_seconds[name] / self._example_count, 2),
                "lookahead_ms": None if math.isinf(lookahead) else round(1000 * lookahead, 1),
            }
            for name, lookahead in (lookaheads | {"total": self._model.lookahead}).items()
        }
