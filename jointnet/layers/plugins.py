"""Loading of user-defined components from Python files. Only the user can specify a plugin, never a bundle."""

import importlib.util
import sys
import zlib
from collections.abc import Sequence
from pathlib import Path

from jointnet.utils.errors import UserError


def import_plugins(paths: Sequence[str | Path]) -> None:
    """Import every file at most once, which registers its components."""
    for path in map(Path, paths):
        # The checksum distinguishes files of the same name in different directories.
        module_name = f"jointnet_plugin_{path.stem}_{zlib.crc32(bytes(path.resolve())):x}"
        spec = importlib.util.spec_from_file_location(module_name, path)
        if not path.is_file() or spec is None or spec.loader is None:
            raise UserError(f"plugins: {path} is not a Python file. Check the path.")
        if module_name not in sys.modules:
            sys.modules[module_name] = importlib.util.module_from_spec(spec)
            spec.loader.exec_module(sys.modules[module_name])
