"""A program that follows the docs of release ee641e0 keeps working.

references/doc_examples.json holds that release's code blocks by language, as `extract_code_blocks` returns them.
"""

import pytest

from tests.doc_examples import check_command, check_yaml_example, extract_commands, run_python_examples
from tests.release.test_frozen_outputs import read_reference

EXAMPLES = read_reference("doc_examples")


def test_released_python_examples_run(tmp_path, monkeypatch):
    run_python_examples(EXAMPLES["python"], tmp_path, monkeypatch)


@pytest.mark.parametrize("block", EXAMPLES["yaml"], ids=lambda block: block.split(":")[0])
def test_released_yaml_example_is_valid(block, tmp_path):
    check_yaml_example(block, tmp_path)


@pytest.mark.parametrize("argv", extract_commands(EXAMPLES["sh"]), ids=lambda argv: " ".join(argv[1:3]))
def test_released_command_parses(argv):
    check_command(argv)
