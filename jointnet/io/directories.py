"""Recursive file listing that follows symbolic links."""

import os
from pathlib import Path


def list_files(root: Path) -> list[Path]:
    """Every file under `root`, sorted, through symbolic links at any depth.

    Hidden files and directories, such as macOS's `._name.wav`, are skipped, and so are broken links. A directory that
    several paths lead to is listed once, under the first of them in sorted order, which also ends cycles.
    """
    paths = []
    visited = set[Path]()
    for parent, directory_names, file_names in os.walk(root, followlinks=True):
        directory = Path(parent)
        if directory.resolve() in visited:
            directory_names.clear()
            continue
        visited.add(directory.resolve())
        directory_names[:] = sorted(name for name in directory_names if not name.startswith("."))
        paths += [directory / name for name in file_names if not name.startswith(".")]
    return sorted(path for path in paths if path.is_file())
