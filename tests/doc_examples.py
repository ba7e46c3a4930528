"""The examples in Markdown pages, and checks that they work."""

import re
import shlex

from jointnet.cli.parser import parse_arguments
from jointnet.layers.registry import COMPONENTS
from jointnet.spatial.presets import PRESETS
from jointnet.train.config_loader import load_config
from jointnet.utils.resources import list_shipped_configs
from tests.helpers import ROOT, SQUARE, simulate_anechoic, write_wav

PAGE_PATTERNS = ("*.md", "docs/*.md", "checkpoints/**/*.md", "recipes/*/*.md", "data_prep/*/*.md")


def list_pages(root=ROOT):
    return [page for pattern in PAGE_PATTERNS for page in sorted(root.glob(pattern))]


def extract_code_blocks(language, pages):
    return [block for page in pages for block in re.findall(rf"```{language}\n(.*?)```", page.read_text("utf-8"), re.S)]


def extract_commands(shell_blocks):
    """Each shell line's argv, starting at `jointnet` or `python`."""
    lines = [line for block in shell_blocks for line in block.replace("\\\n", " ").splitlines()]
    matches = [re.search(r"(?:^|\| |-m |^srun .*? )((?:jointnet|python) .*)", line) for line in lines]
    return [shlex.split(match[1].partition(" < ")[0], comments=True) for match in matches if match]


def enter_workspace(directory, monkeypatch):
    """Create the file that the examples read. Components that they register are removed after the test."""
    monkeypatch.chdir(directory)
    for kind, registry in list(COMPONENTS.items()):
        monkeypatch.setitem(COMPONENTS, kind, dict(registry))
    write_wav(directory / "meeting.wav", simulate_anechoic([40, 200], SQUARE)[0])


def run_python_examples(blocks, directory, monkeypatch):
    enter_workspace(directory, monkeypatch)
    for block in blocks:
        exec(block, {"__name__": "example"})
    assert list(directory.glob("*/meeting.json"))


def check_yaml_example(block, directory):
    path = directory / "example.yaml"
    path.write_text(block)
    assert load_config([str(path)]).resolved() != load_config([]).resolved()


def check_command(argv):
    """The command parses, and the script, configs, config keys and array that it names exist."""
    if argv[0] == "python":
        assert (ROOT / argv[1]).is_file() or argv[1] == "my_model/runner.py"
        return
    arguments = parse_arguments(argv[1:])
    config_names = [name for name in getattr(arguments, "configs", []) if name != "my.yaml"]
    overrides = [(key, value) for key, value in arguments.overrides if key != "plugins"]
    load_config([name if name in list_shipped_configs() else str(ROOT / name) for name in config_names], overrides)
    array = getattr(arguments, "array", None)
    assert array is None or array in PRESETS or "." in array
