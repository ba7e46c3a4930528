"""Merging YAML files and command-line overrides into one config."""

from collections.abc import Mapping, Sequence
from functools import reduce
from itertools import chain, starmap
from pathlib import Path
from typing import Any

import yaml

from jointnet.bundle import resolve_model
from jointnet.layers.plugins import import_plugins
from jointnet.model.description import STAGES
from jointnet.spatial.presets import PRESETS
from jointnet.train.config import Config
from jointnet.utils.errors import UserError, suggest_closest_name
from jointnet.utils.resources import list_shipped_configs
from jointnet.utils.validation import validate

PATH_KEYS = (
    "plugins",
    "data.train",
    "data.valid",
    "data.test",
    "data.noise",
    "data.scenes.responses",
    "data.test_scenes.responses",
    "search.lm",
)
ARRAY_KEYS = ("model.array", "data.array", "data.scenes.array", "data.test_scenes.array")
MODEL_KEYS = ("init", *(f"stages.{stage}.init" for stage in STAGES))
RECOGNIZER_SOURCE_KEY = "model.recognizer.source"

ConfigSource = str | list[str] | dict[str, Any] | Path | Config
"""A shipped config's name, a YAML file, a list of those to merge, or a config's values."""
Overrides = Sequence[tuple[str, str]]
"""Pairs of a dotted key and a value in YAML."""


class _ConfigYamlLoader(yaml.SafeLoader):
    def construct_yaml_int(self, node: yaml.ScalarNode) -> Any:
        """Keep a duration such as 12:00:00 as text. YAML 1.1 reads it as an integer in base 60."""
        return node.value if ":" in node.value else super().construct_yaml_int(node)


_ConfigYamlLoader.add_constructor("tag:yaml.org,2002:int", _ConfigYamlLoader.construct_yaml_int)


def parse_yaml(text: str | bytes, source: str) -> Any:
    try:
        return yaml.load(text, _ConfigYamlLoader)
    except yaml.YAMLError as error:
        raise UserError(f"{source}: not valid YAML ({' '.join(str(error).split())}). Correct the syntax.") from None


def _resolve_paths(key: str, value: Any, base_directory: Path) -> Any:
    """Make the paths in `value` absolute. Array presets, shipped models and hub models keep their names."""
    if isinstance(value, dict):
        return {name: _resolve_paths(f"{key}.{name}".lstrip("."), item, base_directory) for name, item in value.items()}
    if isinstance(value, list):
        return [_resolve_paths(key, item, base_directory) for item in value]
    if not isinstance(value, str | Path) or key not in (*PATH_KEYS, *ARRAY_KEYS, *MODEL_KEYS, RECOGNIZER_SOURCE_KEY):
        return value
    if key in MODEL_KEYS:
        return str(resolve_model(value, base_directory).reference)
    path = (base_directory / Path(value).expanduser()).resolve()
    is_array_name = key in ARRAY_KEYS and (value in PRESETS or not (path.suffix or path.exists()))
    is_hub_name = key == RECOGNIZER_SOURCE_KEY and not path.exists()
    return str(value if is_array_name or is_hub_name else path)


def merge_configs(base: Any, update: Any) -> Any:
    """Merge mappings recursively and replace other values.

    A component whose name changes starts from its defaults. A schedule, whose keys are numbers, is replaced whole.
    """
    if not isinstance(update, dict):
        return update
    if isinstance(base, list) and update and all(str(key).isdigit() and int(key) < len(base) for key in update):
        by_index = {int(key): value for key, value in update.items()}
        return [merge_configs(item, by_index[index]) if index in by_index else item for index, item in enumerate(base)]
    if any(isinstance(key, int | float) for key in update):
        return update
    base = {"name": base} if isinstance(base, str) else base
    if not isinstance(base, dict) or update.get("name", base.get("name")) != base.get("name", update.get("name")):
        return update
    return base | {key: merge_configs(base.get(key), value) for key, value in update.items()}


def _read_layers(name: str) -> list[dict[str, Any]]:
    """Return the layers of the shipped config that the file's `base` names, followed by the file's values."""
    shipped_configs = list_shipped_configs()
    path = Path(name) if Path(name).is_file() else shipped_configs.get(name)
    if path is None:
        hint = suggest_closest_name(name, shipped_configs)
        raise UserError(f"{name}: neither a YAML file nor a shipped config. {hint}")
    values = parse_yaml(path.read_bytes(), name)
    if not isinstance(values, dict | None):
        raise UserError(f"{name}: not a config. Write a YAML mapping with keys such as 'data' and 'model'.")
    values = _resolve_paths("", values or {}, path.parent)
    if (base := values.pop("base", None)) is None:
        return [values]
    if not isinstance(base, str) or base not in shipped_configs:
        raise UserError(f"{name}: base: '{base}' is no shipped config. {suggest_closest_name(base, shipped_configs)}")
    return [*_read_layers(str(shipped_configs[base])), values]


def _expand_dotted_key(key: str, value: Any) -> dict[str, Any]:
    value = _resolve_paths(key, value, Path.cwd())
    for part in reversed(key.split(".")):
        value = {part: value}
    return value


def parse_override(key: str, text: str) -> dict[str, Any]:
    """Return the config layer that sets the dotted `key` to the YAML value `text`."""
    return _expand_dotted_key(key, parse_yaml(text, f"--{key}"))


def is_config_name(name: str) -> bool:
    is_yaml_file = Path(name).suffix.lower() in (".yaml", ".yml")
    return is_yaml_file or (name in list_shipped_configs() and not Path(name).exists())


def stack_configs(names: Sequence[str], overrides: Overrides = ()) -> dict[str, Any]:
    """Merge files or shipped configs, later ones overriding earlier ones, and then `overrides`.

    A path in a file is relative to that file, and a path in an override to the working directory.
    """
    layers = [*chain.from_iterable(map(_read_layers, names)), *starmap(parse_override, overrides)]
    return reduce(merge_configs, layers, {})


def validate_config(values: dict[str, Any]) -> Config:
    config = validate(Config, values)
    import_plugins(config.plugins)
    return config


def load_config(names: Sequence[str], overrides: Overrides = ()) -> Config:
    return validate_config(stack_configs(names, overrides))


def resolve_config(source: ConfigSource, overrides: Mapping[str, Any] | None = None) -> Config:
    """Return the resolved config for the Python API, whose `overrides` map dotted keys to Python values."""
    if isinstance(source, Config):
        if not overrides:
            return source.resolved()
        values = source.model_dump(mode="json", exclude_unset=True)
    elif isinstance(source, dict):
        values = _resolve_paths("", source, Path.cwd())
    else:
        values = stack_configs([str(source)] if isinstance(source, str | Path) else list(map(str, source)))
    layers = starmap(_expand_dotted_key, (overrides or {}).items())
    return validate_config(reduce(merge_configs, layers, values)).resolved()
