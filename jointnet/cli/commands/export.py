"""Write a model as a bundle, and with --onnx add graphs that run without torch."""

from argparse import ArgumentParser, Namespace
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from jointnet.cli.loading import load_named_recognizer
from jointnet.cli.options import add_output_argument, add_plugin_argument
from jointnet.utils.errors import UserError


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("run", metavar="RUN", help="a run directory, finished or not, or any other model")
    parser.add_argument("--onnx", action="store_true", help="add ONNX graphs, checked against the model, and a runner")
    parser.add_argument("--int8", action="store_true", help="as --onnx, with 8-bit weights in the large layers")
    parser.add_argument("--recognizer", help="another recognizer for the graphs, or 'none' (default: the model's)")
    add_output_argument(parser, "the bundle's directory")
    add_plugin_argument(parser)


def _print_graph_summary(manifest: dict[str, Any], directory: Path) -> None:
    verdict = "matched PyTorch before quantization" if manifest["int8"] else "matches PyTorch"
    for name, graph in manifest["graphs"].items():
        megabytes = sum((directory / filename).stat().st_size for filename in graph["sha256"]) / 1e6
        print(f"{name}.onnx: {megabytes:.1f} MB; {verdict} at {', and at '.join(graph['parity'])}")


def run(arguments: Namespace) -> None:
    from jointnet.bundle import resolve_model
    from jointnet.bundle.saving import stage_bundle
    from jointnet.layers.plugins import import_plugins
    from jointnet.train.checkpoint import load_latest_model

    has_graphs = arguments.onnx or arguments.int8
    if arguments.recognizer and not has_graphs:
        raise UserError("--recognizer: applies to the ONNX graphs only. Add --onnx, or leave it out.")
    if has_graphs and not (find_spec("onnx") and find_spec("onnxruntime")):
        raise UserError("--onnx: needs onnx and onnxruntime. Install jointnet's extra 'onnx'.")
    import_plugins(arguments.plugin)
    model, provenance = load_latest_model(arguments.run)
    if has_graphs:
        from jointnet.export.directory import check_exportable, write_export_files

        check_exportable(model)
    source = resolve_model(arguments.run).reference
    with stage_bundle(model, arguments.out, provenance, source, has_graphs) as staging_directory:
        if has_graphs:
            if arguments.recognizer:
                model.recognizer = load_named_recognizer(arguments.recognizer)
            _print_graph_summary(write_export_files(model, staging_directory, arguments.int8), staging_directory)
    print(arguments.out)
