"""A sweep's grid, the settings that it expands to, and their names."""

import math
import re
from collections.abc import Sequence
from hashlib import sha256
from itertools import product

import yaml

from jointnet.utils.errors import UserError

MAX_RUN_COUNT = 2000
MAX_NAME_LENGTH = 120

Grid = dict[str, list[str]]
"""Each config key's values, as YAML text. The first value of each key is the baseline's."""
Setting = dict[str, str]
"""One value for each key of a grid."""


def parse_grid(options: Sequence[str]) -> Grid:
    """Parse KEY=V1,V2 options. A value is YAML, so it may contain commas inside brackets or quotation marks."""
    grid: Grid = {}
    for option in options:
        key, _, values_text = option.partition("=")
        sequence_text = f"[{values_text}]"
        try:
            nodes = next(yaml.compose_all(sequence_text, yaml.SafeLoader)).value
        except yaml.YAMLError:
            nodes = []
        if not key or not nodes:
            raise UserError(f"--grid {option}: expected KEY=V1,V2 with YAML values, such as loss.doa=1,0,0.1.")
        if key == "seed":
            raise UserError("--grid seed: the seed is not a grid key. Use --seeds.")
        if key in grid:
            raise UserError(f"--grid {key}: the key is given twice. List all its values in one option.")
        grid[key] = [sequence_text[node.start_mark.index : node.end_mark.index] for node in nodes]
        if len(set(grid[key])) < len(nodes):
            raise UserError(f"--grid {option}: a value is repeated. List each once, and repeat runs with --seeds.")
    return grid


def expand_grid(grid: Grid, seed_count: int, one_at_a_time: bool) -> list[Setting]:
    """List the grid's settings, with the baseline first."""
    value_counts = [len(values) for values in grid.values()]
    setting_count = 1 + sum(value_counts) - len(value_counts) if one_at_a_time else math.prod(value_counts)
    if (run_count := seed_count * setting_count) > MAX_RUN_COUNT:
        raise UserError(
            f"--grid: {run_count} runs exceed the limit of {MAX_RUN_COUNT}. Split the grid, or use --one-at-a-time."
        )
    if not one_at_a_time:
        return [dict(zip(grid, values, strict=True)) for values in product(*grid.values())]
    baseline = {key: values[0] for key, values in grid.items()}
    return [baseline, *(baseline | {key: value} for key, values in grid.items() for value in values[1:])]


def format_setting(setting: Setting) -> str:
    return ",".join(f"{key}={value}" for key, value in setting.items()) or "baseline"


def format_directory_name(setting: Setting) -> str:
    """The setting's text if that is a valid name on every file system, otherwise a sanitized prefix and a digest."""
    name = format_setting(dict(sorted(setting.items())))
    sanitized_name = re.sub(r"[^a-z0-9_.,=+-]+", "_", name.lower())[:MAX_NAME_LENGTH]
    return name if sanitized_name == name else f"{sanitized_name}-{sha256(name.encode()).hexdigest()[:8]}"
