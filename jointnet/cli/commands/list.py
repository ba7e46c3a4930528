"""List the shipped configs and models, the components and the array presets."""

import sys
from argparse import ArgumentParser, Namespace

from jointnet.utils.resources import list_shipped_configs, list_shipped_models


def add_arguments(parser: ArgumentParser) -> None:
    """This command has no arguments."""


def run(arguments: Namespace) -> None:
    import jointnet.train.losses  # noqa: F401  (importing it registers every kind of component)
    from jointnet.layers.registry import COMPONENTS
    from jointnet.spatial.presets import PRESETS

    components = {kind: COMPONENTS[kind] for kind in ("filter", "localizer", "extractor", "recognizer", "head", "loss")}
    names_by_kind = {"config": list_shipped_configs(), "model": list_shipped_models(), **components, "array": PRESETS}
    for kind, names in names_by_kind.items():
        print(f"# {kind}", file=sys.stderr)  # Scripts read stdout, where every line is a name.
        print(*sorted(names), sep="\n")
