"""Comparing an exported graph with the PyTorch model, at shapes other than the traced one."""

from collections.abc import Sequence
from difflib import SequenceMatcher
from functools import cached_property

import numpy as np
import torch

from jointnet.export.programs import Program, Tensors
from jointnet.export.runner import Arrays, Graph

ABSOLUTE_TOLERANCES = {"azimuth": 0.5, "activity": 0.02, "tokens": 0.05}
"""In degrees, as a probability, and as a fraction of the tokens."""
RELATIVE_TOLERANCE = 0.02
"""For the other outputs, relative to their RMS."""
PERTURBATION = 1e-5
STABILITY_FRACTION = 0.25
"""An example is stable if a relative `PERTURBATION` of its input uses less than this fraction of the tolerances."""


def _concatenate_calls(calls: Sequence[Arrays]) -> Arrays:
    return {
        name: np.concatenate([outputs[name] for outputs in calls], 1 if name == "encoded" else -1) for name in calls[0]
    }


@torch.no_grad()
def _run_torch(program: Program, calls: Sequence[Tensors]) -> Arrays:
    state = None
    results = []
    for inputs in calls:
        outputs, state = program.run(inputs, state)
        results.append({name: tensor.numpy() for name, tensor in outputs.items()})
    return _concatenate_calls(results)


def _run_onnx(graph: Graph, calls: Sequence[Tensors]) -> Arrays:
    state = None
    results = []
    for inputs in calls:
        outputs, state = graph({name: tensor.numpy() for name, tensor in inputs.items()}, state)
        results.append(outputs)
    return _concatenate_calls(results)


def _compute_token_difference(expected: np.ndarray, actual: np.ndarray) -> float:
    matcher = SequenceMatcher(None, expected[expected > 0].tolist(), actual[actual > 0].tolist(), autojunk=False)
    return 1 - matcher.ratio()


def _compute_difference(name: str, expected_outputs: Arrays, actual: np.ndarray) -> np.ndarray:
    """Return the difference in the output `name`, per example."""
    expected = expected_outputs[name]
    example_count = len(expected)
    if name == "tokens" and len(actual) == example_count:
        return np.array(list(map(_compute_token_difference, expected, actual)))
    if actual.shape != expected.shape:
        return np.full(example_count, np.inf)
    error = actual.astype(float) - expected
    if name == "azimuth":  # The DOA of an inactive slot is arbitrary.
        error = ((error + 180) % 360 - 180) * (expected_outputs["activity"] > 0.5)
    if name in ABSOLUTE_TOLERANCES:
        return np.abs(error).reshape(example_count, -1).max(1)
    scale = np.linalg.norm(expected.reshape(example_count, -1), axis=1)
    return np.linalg.norm(error.reshape(example_count, -1), axis=1) / np.where(scale > 0, scale, 1)


def _get_tolerance(name: str) -> float:
    return ABSOLUTE_TOLERANCES.get(name, RELATIVE_TOLERANCE)


def _is_within_tolerance(differences: Arrays, fraction: float = 1.0) -> np.ndarray:
    return np.all([difference <= fraction * _get_tolerance(name) for name, difference in differences.items()], 0)


class Reference:
    """The PyTorch outputs of `program` for a sequence of calls."""

    def __init__(self, program: Program, calls: Sequence[Tensors]) -> None:
        self.program = program
        self.calls = calls
        self.outputs = _run_torch(program, calls)

    def _compute_differences(self, actual_outputs: Arrays) -> Arrays:
        return {name: _compute_difference(name, self.outputs, actual) for name, actual in actual_outputs.items()}

    @cached_property
    def _is_stable(self) -> np.ndarray:
        """False for examples with an ill-conditioned solve or a tied argmax."""
        audio_name = self.program.inputs[0]
        generator = torch.Generator().manual_seed(0)
        gains = 1 + PERTURBATION * torch.randn(self.calls[0][audio_name].shape, generator=generator)
        perturbed_calls = [inputs | {audio_name: inputs[audio_name] * gains} for inputs in self.calls]
        differences = self._compute_differences(_run_torch(self.program, perturbed_calls))
        return _is_within_tolerance(differences, STABILITY_FRACTION)

    def compare(self, graph: Graph, must_match: bool = True) -> tuple[dict[str, float], list[str]]:
        """Return each output's largest difference with the count of `examples`, and the outputs out of tolerance."""
        differences = self._compute_differences(_run_onnx(graph, self.calls))
        is_match = _is_within_tolerance(differences)
        is_counted = np.ones_like(is_match)
        if must_match and not is_match.all() and (is_match | self._is_stable).any():
            is_counted = is_match | self._is_stable
        maxima = {name: float(difference[is_counted].max()) for name, difference in differences.items()}
        failed_outputs = [name for name, value in maxima.items() if must_match and not value <= _get_tolerance(name)]
        return {"examples": int(is_counted.sum()), **maxima}, failed_outputs
