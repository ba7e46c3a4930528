"""Scenes as files, with labels."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from jointnet.cli.options import add_config_arguments, add_output_argument, parse_positive_int
from jointnet.cli.process import configure_process


def add_arguments(parser: ArgumentParser) -> None:
    add_config_arguments(parser)
    parser.add_argument("--split", choices=["train", "valid", "test"], default="test", help="(default: %(default)s)")
    parser.add_argument(
        "--count", type=parse_positive_int, metavar="N", help="scenes to write (default: as many as a run scores)"
    )
    add_output_argument(parser, "for the audio and its manifests")


def run(arguments: Namespace) -> None:
    from jointnet.data import Corpus
    from jointnet.data.scene_files import write_scenes
    from jointnet.train.config_loader import load_config

    configure_process()
    config = load_config(arguments.configs, arguments.overrides)
    data = config.data
    scene_count = arguments.count or (data.valid_count if arguments.split == "valid" else data.test_count)
    speech_paths = {
        "train": data.train,
        "valid": data.valid or data.train,
        "test": data.test or data.valid or data.train,
    }
    inputs = [
        *(Path(name) if Path(name).is_file() else name for name in arguments.configs),
        *map(Path, speech_paths[arguments.split] or []),
    ]
    write_scenes(Corpus(data).make_scenes(arguments.split, config.seed), scene_count, arguments.out, inputs)
    print(f"{scene_count} scenes in {arguments.out}")
