"""Arguments shared by several commands."""

from argparse import ArgumentParser, ArgumentTypeError
from pathlib import Path

MODEL_HELP = "a bundle, a finished run, a Hugging Face repository, or a shipped model's name"
ARRAY_HELP = "a preset's name, a JSON or a SOFA file (default: STEM.array.json beside the audio)"
AUDIO_HELP = "multichannel recordings, or their mono files, whose names end in the channel's number"


def parse_positive_int(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise ArgumentTypeError(f"{text!r} is not a positive integer")
    return int(text)


def add_output_argument(parser: ArgumentParser, description: str) -> None:
    parser.add_argument("--out", type=Path, required=True, metavar="DIR", help=description)


def add_config_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "configs",
        nargs="+",
        metavar="CONFIG",
        help="a YAML file or a shipped config's name; later ones override earlier ones",
    )


def add_sectors_argument(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--sectors",
        metavar="FROM:TO",
        help="the allowed azimuths, in degrees anticlockwise: 300:120, or several with weights, 300:120,150:200:0.2",
    )


def add_plugin_argument(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--plugin", action="append", default=[], metavar="FILE", help="a Python file that registers components"
    )
