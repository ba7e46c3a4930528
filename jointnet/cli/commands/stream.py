"""Transcribe live audio, and print the updates as JSON lines."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

import jointnet
from jointnet.cli.options import ARRAY_HELP, MODEL_HELP, add_plugin_argument, add_sectors_argument, parse_positive_int
from jointnet.cli.printing import print_updates
from jointnet.cli.process import configure_process
from jointnet.utils.errors import UserError
from jointnet.utils.resources import STREAMING_MODEL

FILE_BLOCK_SAMPLES = 2**12


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "source", nargs="?", default="-", metavar="FILE", help="an audio, .raw or .pcm file (default: standard input)"
    )
    parser.add_argument("--array", help=ARRAY_HELP)
    parser.add_argument("--model", default=STREAMING_MODEL, help=f"{MODEL_HELP} (default: %(default)s)")
    add_sectors_argument(parser)
    parser.add_argument(
        "--rate", type=parse_positive_int, default=16000, metavar="HZ", help="of raw audio (default: %(default)s)"
    )
    parser.add_argument("--channels", type=parse_positive_int, metavar="N", help="of raw audio (default: the array's)")
    parser.add_argument(
        "--encoding", choices=["s16le", "s32le", "f32le"], default="s16le", help="(default: %(default)s)"
    )
    add_plugin_argument(parser)


def run(arguments: Namespace) -> None:
    from jointnet.cli.pcm import is_raw, read_raw_blocks
    from jointnet.inference.streaming import check_streamable
    from jointnet.io.audio import inspect_audio, read_blocks
    from jointnet.layers.plugins import import_plugins
    from jointnet.spatial import Geometry

    configure_process(threads=1)  # A chunk is too small to benefit from more threads.
    import_plugins(arguments.plugin)
    path = Path(arguments.source)
    model = jointnet.load(arguments.model)
    check_streamable(model)
    info = None if is_raw(arguments.source) else inspect_audio(path)
    array = arguments.array
    if array is None and model.needs_array:
        if arguments.source == "-":
            raise UserError("--array: missing. Give the preset or JSON file of the array that the audio comes from.")
        array = Geometry.from_sidecar(path)
    stream = model.stream(
        None if array is None else Geometry.of(array).within(arguments.sectors),
        sample_rate=info.rate if info else arguments.rate,
        channels=info.channels if info else arguments.channels,
        name=path.stem.strip("-") or "stream",
    )
    blocks = (
        read_blocks(path, FILE_BLOCK_SAMPLES)
        if info
        else read_raw_blocks(arguments.source, stream.channels, arguments.encoding)
    )
    try:
        for block in blocks:
            print_updates(stream.push(block))
    finally:  # Also after Ctrl-C, which is how a live stream usually ends.
        print_updates(stream.finish())
