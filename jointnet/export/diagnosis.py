"""Identifying the component at which an export fails."""

from collections.abc import Callable
from functools import partial
from traceback import walk_tb
from typing import Any

from torch import Tensor, nn

from jointnet.export.programs import Program, Tensors
from jointnet.layers import State
from jointnet.layers.registry import COMPONENTS
from jointnet.model import JointModel
from jointnet.recognize import Recognizer
from jointnet.spatial import Directions, Signal
from jointnet.utils.errors import UserError

ComponentLabels = dict[nn.Module, str]
"""The config key and registered name of each component, in execution order."""


def _make_label(key: str, module: nn.Module) -> str:
    names = {component: name for table in COMPONENTS.values() for name, component in table.items()}
    return f"model.{key} ('{names.get(type(module), type(module).__name__)}')"


def label_front_end(model: JointModel) -> ComponentLabels:
    stages = {
        **{f"filters.{index}": stage for index, stage in enumerate(model.filters)},
        **({"localizer": model.localizer} if model.localizer else {}),
        **{f"extractors.{index}": stage for index, stage in enumerate(model.extractors)},
    }
    return {stage: _make_label(key, stage) for key, stage in stages.items()}


def label_recognizer(recognizer: Recognizer) -> ComponentLabels:
    head_label = f"model.recognizer.heads.0 ('{next(iter(recognizer.heads))}')"
    return {recognizer: _make_label("recognizer", recognizer), recognizer.decoder: head_label}


def make_export_error(label: str, cause: object) -> UserError:
    hint = "Give --recognizer another, or none" if "recognizer" in label else "Use another, or leave out --onnx"
    return UserError(f"{label}: cannot be exported to ONNX, as {cause}. {hint}.")


def find_raising_component(error: Exception, labels: ComponentLabels) -> str:
    """Return the label of the innermost component in the traceback."""
    instances = [frame.f_locals.get("self") for frame, _ in walk_tb(error.__traceback__)]
    modules = [instance for instance in instances if isinstance(instance, nn.Module) and instance in labels]
    return labels[modules[-1]] if modules else "model"


def _capture_stage_output(stage: nn.Module, program: Program, inputs: Tensors, state: State) -> tuple[Tensors, State]:
    results: list[Any] = []
    with stage.register_forward_hook(lambda module, inputs, output: results.append(output[0])):
        program.run(inputs, state)
    if isinstance(result := results[0], Directions):
        return {"azimuth": result.azimuth.rad2deg(), "activity": result.activity}, None
    waveform: Tensor = (result if isinstance(result, Signal) else result.signal).waveform
    return {"signal": waveform}, None


def find_first_failing_stage(program: Program, labels: ComponentLabels, fails_parity: Callable[[Program], bool]) -> str:
    """Export the front end up to each stage in turn. If all of those match, the fault is in a later pass."""
    if program.name != "front":
        return next(iter(labels.values())) if program.name.startswith("recognizer") else "model, when streaming"
    for stage, label in labels.items():
        if fails_parity(program._replace(run=partial(_capture_stage_output, stage, program))):
            return label
    return "model.passes"
