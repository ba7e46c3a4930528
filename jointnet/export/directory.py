"""The files of an ONNX export: the graphs, each verified against the model, their manifest, and the runner."""

import logging
import math
from functools import partial
from pathlib import Path
from typing import Any

from jointnet.bundle.saving import GRAPH_MANIFEST_FILENAME, RUNNER_FILENAME, stage_bundle
from jointnet.export import runner
from jointnet.export.diagnosis import (
    ComponentLabels,
    find_first_failing_stage,
    find_raising_component,
    label_front_end,
    label_recognizer,
    make_export_error,
)
from jointnet.export.examples import InputShape, make_example_inputs
from jointnet.export.lowering import lower
from jointnet.export.parity import Reference
from jointnet.export.programs import Program, make_programs
from jointnet.export.writer import write_graph
from jointnet.inference import endpointing
from jointnet.inference.streaming import PRE_ROLL_SAMPLES
from jointnet.inference.streaming_step import list_streaming_violations
from jointnet.io.atomic_write import write_bytes, write_json
from jointnet.io.outputs import compute_checksum
from jointnet.model import JointModel
from jointnet.spatial import Array, Geometry
from jointnet.spatial.presets import PRESETS
from jointnet.utils.errors import UserError

log = logging.getLogger(__name__)

TRACE_SHAPE = InputShape(batch_size=2, seconds=3, mic_count=4)
PARITY_SHAPES = (InputShape(batch_size=5, seconds=0.5, mic_count=2), InputShape(batch_size=1, seconds=20, mic_count=5))
Parity = dict[str, dict[str, float]]
"""The largest differences from PyTorch, by input shape and output name."""


class _ParityError(Exception):
    pass


def _measure_parity(path: Path, references: dict[InputShape, Reference], is_quantized: bool = False) -> Parity:
    """Raise `_ParityError` if the graph does not run, or exceeds a tolerance and is not quantized."""
    parity = {}
    graph = None
    for shape, reference in references.items():
        try:
            graph = graph or runner.Graph(path)
            differences, failed_outputs = reference.compare(graph, must_match=not is_quantized)
        except Exception as error:  # onnxruntime's errors have no common base class.
            message = " ".join(str(error).split())[:200]
            raise _ParityError(f"onnxruntime fails on its graph at {shape} ({message})") from None
        if failed_outputs:
            difference = differences[failed_outputs[0]]
            relation = "has another shape than" if math.isinf(difference) else f"differs by {difference:.2g} from"
            raise _ParityError(f"at {shape} its graph's '{failed_outputs[0]}' {relation} PyTorch's")
        parity[str(shape)] = differences
    return parity


def _write_verified_graph(program: Program, geometry: Geometry | None, path: Path, int8: bool) -> dict[str, Parity]:
    traced = lower(program, make_example_inputs(program, TRACE_SHAPE, geometry)[0])
    write_graph(path, *traced)
    references = {shape: Reference(program, make_example_inputs(program, shape, geometry)) for shape in PARITY_SHAPES}
    parity = {"parity": _measure_parity(path, references)}
    if int8:
        write_graph(path, *traced, int8=True)
        parity["int8_parity"] = _measure_parity(path, references, is_quantized=True)
    return parity


def _fails_parity(geometry: Geometry | None, path: Path, program: Program) -> bool:
    try:
        _write_verified_graph(program, geometry, path, int8=False)
    except _ParityError:
        return True
    return False


def _export_program(
    program: Program, labels: ComponentLabels, geometry: Geometry | None, directory: Path, int8: bool
) -> dict[str, Any]:
    """Write one graph, and return its manifest entry."""
    log.info("Writing and checking %s.onnx", program.name)
    path = directory / f"{program.name}.onnx"
    try:
        parity = _write_verified_graph(program, geometry, path, int8)
    except NotImplementedError as error:
        raise make_export_error(find_raising_component(error, labels), error) from None
    except _ParityError as error:
        label = find_first_failing_stage(program, labels, partial(_fails_parity, geometry, path))
        raise make_export_error(label, error) from None
    checksums = {path.name: compute_checksum(path) for path in sorted(directory.glob(f"{program.name}.*"))}
    return {"inputs": program.inputs, "chunk": program.chunk_samples, "sha256": checksums, **parity}


def _get_fixed_array(model: JointModel) -> Geometry | None:
    return model.description.array if model.description.requires_context("array") else None


def _make_manifest(model: JointModel, graphs: dict[str, Any], int8: bool) -> dict[str, Any]:
    geometry = _get_fixed_array(model)
    stft = model.description.stft
    return {
        "format": runner.FORMAT_VERSION,
        "int8": int8,
        "graphs": graphs,
        "runner_sha256": compute_checksum(Path(runner.__file__)),
        "needs_array": model.needs_array,
        "array": Array.stack([geometry.tensor()]).positions[0].tolist() if geometry else None,
        "live": {
            "delay": stft.size - stft.hop,
            "lead_in": PRE_ROLL_SAMPLES,
            "pause": endpointing.MIN_PAUSE_SAMPLES,
            "endpoint": endpointing.PAUSED_TIMEOUT_SAMPLES,
            "wordless": endpointing.ACTIVE_TIMEOUT_SAMPLES,
            "longest": endpointing.LONG_UTTERANCE_SAMPLES,
        },
        "presets": PRESETS,
        "spellings": model.recognizer.tokenizer.list_token_texts() if model.recognizer else [],
    }


def check_exportable(model: JointModel) -> None:
    """Refuse a front end that is known to have no graph, without tracing it."""
    labels = label_front_end(model)
    if model.localizer is not None and not model.localizer.needs_geometry:
        raise UserError(
            f"{labels[model.localizer]}: cannot be exported to ONNX, as the tracer does not support a geometry-free "
            "front end. Export 'any_array', or leave out --onnx."
        )
    if model.needs_turns:
        extractor = next(extractor for extractor in model.extractors if extractor.needs_turns)
        raise make_export_error(labels[extractor], "it needs the talkers' turns")


def write_export_files(model: JointModel, staging_directory: Path, int8: bool) -> dict[str, Any]:
    """Write the graphs, manifest and runner, and return the manifest. `model` is left on the CPU in evaluation mode."""
    model.eval().cpu()
    front_end_labels = label_front_end(model)
    graphs = {}
    for program in make_programs(model, is_streaming=not list_streaming_violations(model)):
        labels = (
            label_recognizer(model.recognizer) if model.recognizer and "voice" in program.inputs else front_end_labels
        )
        graphs[program.name] = _export_program(program, labels, _get_fixed_array(model), staging_directory, int8)
    manifest = _make_manifest(model, graphs, int8)
    write_json(staging_directory / GRAPH_MANIFEST_FILENAME, manifest)
    write_bytes(staging_directory / RUNNER_FILENAME, Path(runner.__file__).read_bytes())
    return manifest


def export_onnx(model: JointModel, directory: Path, int8: bool = False) -> dict[str, Any]:
    """Write `model` as a bundle with ONNX graphs, all files or none, and return the graphs' manifest."""
    check_exportable(model)
    with stage_bundle(model, directory, has_graphs=True) as staging_directory:
        return write_export_files(model, staging_directory, int8)
