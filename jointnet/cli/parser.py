"""The argument parser. It imports no slow module, so that `--help` is fast."""

import argparse
import sys
from collections.abc import Sequence
from importlib import import_module
from typing import NoReturn

from jointnet import __version__
from jointnet.utils.errors import UserError

COMMANDS = (
    "train",
    "evaluate",
    "transcribe",
    "stream",
    "sweep",
    "export",
    "simulate",
    "prepare",
    "check",
    "prior",
    "list",
)
OVERRIDE_HELP = "Any config key can be set as --key.subkey=VALUE, such as --data.batch_seconds=60."
COMMANDS_WITH_OVERRIDES = ("train", "sweep", "evaluate", "simulate")


class _ArgumentParser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message}. See '{self.prog} --help'.")


def _build_parsers() -> tuple[_ArgumentParser, dict[str, _ArgumentParser]]:
    parser = _ArgumentParser(
        prog="jointnet", description="Localize talkers, extract each by direction, recognize their words."
    )
    parser.add_argument("--version", action="version", version=f"jointnet {__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name in COMMANDS:
        module = import_module(f"jointnet.cli.commands.{name}")
        epilog = OVERRIDE_HELP if name in COMMANDS_WITH_OVERRIDES else None
        command_parser = commands.add_parser(
            name, help=module.__doc__, description=module.__doc__, epilog=epilog, allow_abbrev=False
        )
        command_parser.set_defaults(command_run=module.run)
        module.add_arguments(command_parser)
    return parser, commands.choices


def _split_overrides(argv: Sequence[str], option_names: set[str]) -> tuple[list[str], list[tuple[str, str]]]:
    """Return the arguments for argparse, and the (key, value) of every other --key=value or --key value."""
    parser_argv = []
    overrides = []
    remaining = iter(argv)
    for argument in remaining:
        option, separator, value = argument.partition("=")
        if not option.startswith("--") or option in option_names:
            parser_argv.append(argument)
        elif separator or not (value := next(remaining, "--")).startswith("--"):
            overrides.append((option[2:], value))
        else:
            raise UserError(f"{option}: not an option, and as a config key it lacks a value. Write {option}=VALUE.")
    return parser_argv, overrides


def parse_arguments(argv: Sequence[str] | None) -> argparse.Namespace:
    parser, command_parsers = _build_parsers()
    argv = sys.argv[1:] if argv is None else argv
    if not argv or argv[0] not in command_parsers:
        return parser.parse_args(argv)
    name, *command_argv = argv
    command_parser = command_parsers[name]
    overrides: list[tuple[str, str]] = []
    if name in COMMANDS_WITH_OVERRIDES:
        command_argv, overrides = _split_overrides(command_argv, set(command_parser._option_string_actions))
    return command_parser.parse_intermixed_args(command_argv, argparse.Namespace(command=name, overrides=overrides))
