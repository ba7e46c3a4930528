"""Count what bounds a training step of the config `large` on a GPU. Needs no GPU; docs/performance.md has the method.

`python benchmarks/step_counts.py --json FILE` writes `batch_shapes`, `aten_calls` and `graphs`.
"""

import argparse
import json
import logging
import warnings
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from jointnet.data import Batch
from jointnet.data.batching import TrainingBatches
from jointnet.data.source import DeferredBatch
from jointnet.io.audio import SAMPLE_RATE
from jointnet.train import JointDataModule, JointModule
from jointnet.train.config_loader import resolve_config

aten = torch.ops.aten
CPU = torch.device("cpu")
META = torch.device("meta")
BATCH_COUNT = 200
STEP_OVERRIDES = {"data.batch_seconds": 24, "data.scenes": {"talkers": 2, "min_turn": 5}}
"""The counts per step hardly depend on the batch size, and tracing runs the batch on the CPU."""
ALLOCATIONS = {aten.empty, aten.empty_like, aten.empty_strided, aten.new_empty, aten.new_empty_strided}


class CudaFusedOperators(TorchFunctionMode):
    """Dispatches attention and dropout to the single operators that CUDA uses. The meta device decomposes them."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function is F.dropout and kwargs["training"] and kwargs["p"]:
            return torch.native_dropout(args[0], kwargs["p"], True)[0]
        if function is F.scaled_dot_product_attention:
            return aten._scaled_dot_product_efficient_attention(*args, compute_log_sumexp=True)[0]
        return function(*args, **kwargs)


class CallCounter(TorchDispatchMode):
    """Counts the ATen calls that involve a tensor on the meta device, except views and uninitialized allocations."""

    def __init__(self) -> None:
        super().__init__()
        self.counts: Counter[str] = Counter()
        self.phase = ""

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        operator = function.overloadpacket
        if operator is aten._ctc_loss:  # These four have no meta kernel.
            result = args[0].new_empty(args[0].shape[1]), args[0].new_empty(0)
        elif operator is aten._ctc_loss_backward:
            result = torch.empty_like(args[1])
        elif operator in (aten._fused_sgd_, aten._fused_adamw_):
            result = None
        else:
            result = function(*args, **(kwargs or {}))
        is_on_device = any(isinstance(leaf, Tensor) and leaf.is_meta for leaf in tree_leaves([args, result]))
        if is_on_device and not (function.is_view or operator is aten._unsafe_view or operator in ALLOCATIONS):
            self.counts[self.phase] += 1
        return result


def count_batch_shapes(batches: TrainingBatches) -> tuple[int, float]:
    """Return the number of distinct (batch, talker, mic, sample) shapes, and the fraction of padding."""
    shapes = set()
    seconds = 0.0
    padded_seconds = 0.0
    for index in range(BATCH_COUNT):
        _, (examples, sample_count) = batches.plan_batch(index)
        talker_counts, mic_counts = zip(*(example.shape for example in examples), strict=True)
        shapes.add((len(examples), max(1, *talker_counts), max(mic_counts), sample_count))
        seconds += sum(example.seconds for example in examples)
        padded_seconds += len(examples) * sample_count / SAMPLE_RATE
    return len(shapes), 1 - seconds / padded_seconds


def compute_loss(module: JointModule, batch: Batch) -> Tensor:
    weights = module.objective.weights
    return sum(
        weights[name] * losses.sum() / counts.sum() for name, (losses, counts) in module.objective(batch).items()
    )


def emulate_lattice_kernel(steps: Tensor) -> Tensor:
    """Two calls, as `scan_rows_on_gpu` makes: a fill and a Triton kernel. Other devices loop over the tokens."""
    return steps.new_zeros(len(steps), steps.shape[1] + 1, steps.shape[2]).neg_()


def clip_gradients(gradients: list[Tensor], max_norm: float) -> None:
    """The calls of `clip_grad_norm_` on a GPU. That function refuses `foreach` on the meta device."""
    norm = torch.linalg.vector_norm(torch.stack(torch._foreach_norm(gradients)))
    torch._foreach_mul_(gradients, (max_norm / (norm + 1e-6)).clamp(max=1))


def count_aten_calls(module: JointModule, deferred_batch: DeferredBatch) -> Counter[str]:
    """Count by phase in the second step, when the optimizer's state exists."""
    optimizer = module.to(META).configure_optimizers()["optimizer"]
    for _ in range(2):
        optimizer.zero_grad()
        with CallCounter() as counter:
            counter.phase = "simulation"
            batch = deferred_batch.to(META)
            counter.phase = "forward"
            with CudaFusedOperators(), patch("jointnet.recognize.lattice.scan_rows", emulate_lattice_kernel):
                loss = compute_loss(module, batch)
            counter.phase = "backward"
            loss.backward()
            counter.phase = "optimizer"
            for parameters in module.get_trainable_parameters().values():
                clip_gradients([parameter.grad for parameter in parameters], module.config.optimizer.clip)
            optimizer.step()
    return counter.counts


def count_graphs(function: Callable[[], object]) -> int:
    """Count the graphs that Dynamo, with its default settings, captures in one call. They run uncompiled."""
    graphs = []

    def record_graph(graph: torch.fx.GraphModule, _: Any) -> Any:
        graphs.append(graph)
        return graph.forward

    torch.compile(function, backend=record_graph)()
    return len(graphs)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", type=Path, metavar="FILE")
    parser.add_argument("--train", help="the training data whose batch shapes are counted (default: the quick start's)")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    torch._logging.set_logs(dynamo=logging.ERROR)

    config = resolve_config(["quickstart", "large"], STEP_OVERRIDES)
    module = JointModule(config)
    deferred_batch = JointDataModule(config).training_batches[0]
    batch = deferred_batch.to(CPU)
    graph_count = count_graphs(lambda: module.objective(batch))
    call_counts = count_aten_calls(module, deferred_batch)
    data_module = JointDataModule("large", {"data.train": arguments.train or config.data.train})
    shape_count, padding = count_batch_shapes(data_module.training_batches)

    print(f"batch shapes: {shape_count} in {BATCH_COUNT} batches, with {padding:.1%} padding")
    print(f"ATen calls: {call_counts.total()} ({', '.join(f'{name} {count}' for name, count in call_counts.items())})")
    print(f"graphs: {graph_count}")
    if arguments.json:
        counts = {"batch_shapes": shape_count, "aten_calls": call_counts.total(), "graphs": graph_count}
        arguments.json.write_text(json.dumps(counts, indent=1) + "\n")


if __name__ == "__main__":
    main()
