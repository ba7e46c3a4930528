import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from PIL import Image

import jointnet
from jointnet.layers.registry import COMPONENTS
from jointnet.simulate import SceneSettings
from jointnet.spatial import Geometry
from jointnet.spatial.presets import PRESETS
from tests.doc_examples import (
    check_command,
    check_yaml_example,
    enter_workspace,
    extract_code_blocks,
    extract_commands,
    list_pages,
    run_python_examples,
)
from tests.helpers import ROOT, SPEECH_DIRECTORY, SQUARE, load_speech, run_jointnet, simulate_anechoic, write_wav

PAGES = list_pages()
SHORT_TEST_OPTIONS = ["--data.test_count=2", "--data.batch_seconds=2"]
SHORT_TRAINING_OPTIONS = [*SHORT_TEST_OPTIONS, "--trainer.max_steps=1", "--data.valid_count=1"]
SHORT_OPTIONS_BY_COMMAND = {
    "train": SHORT_TRAINING_OPTIONS,
    "evaluate": SHORT_TEST_OPTIONS,
    "sweep": [*SHORT_TRAINING_OPTIONS, "--seeds=1", "--one-at-a-time"],
}
SKIPPED_COMMAND_PATTERN = r"\blarge\b|corpora/|benchmarks/|\.sofa|--segmenter|whisper-small|^jointnet stream --"
"""Commands that need a GPU, a corpus, a live source or a download other than Parakeet. Other tests cover these."""


def list_anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text("utf-8"), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_relative_links_resolve():
    links = [
        (page, page.parent / path if path else page, anchor)
        for page in PAGES
        for path, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text("utf-8"))
    ]
    assert links
    broken_links = [
        (page, target, anchor)
        for page, target, anchor in links
        if not target.exists() or (anchor and anchor not in list_anchors(target))
    ]
    assert broken_links == []


def test_python_examples_run(tmp_path, monkeypatch):
    run_python_examples(extract_code_blocks("python", PAGES), tmp_path, monkeypatch)


@pytest.mark.parametrize("block", extract_code_blocks("yaml", PAGES), ids=lambda block: block.split(":")[0])
def test_yaml_example_is_valid(block, tmp_path):
    check_yaml_example(block, tmp_path)


@pytest.mark.parametrize(
    "argv", extract_commands(extract_code_blocks("sh", PAGES)), ids=lambda argv: " ".join(argv[1:3])
)
def test_command_parses(argv):
    check_command(argv)


def write_example_inputs():
    shutil.copytree(SPEECH_DIRECTORY / "audio", "audio")
    shutil.copy(SPEECH_DIRECTORY / "valid.csv", "my.csv")
    shutil.copy(SPEECH_DIRECTORY / "test.csv", "test.csv")
    Path("my.yaml").write_text("data: {train: my.csv}")
    Path("my_localizer.py").write_text(extract_code_blocks("python", [ROOT / "docs" / "extending.md"])[0])
    for name in "abcd":
        Image.new("L", (64, 48), 3 if name == "a" else 0).save(f"{name}.png")
    for voice, name in enumerate(("ada", "alan")):
        write_wav(f"{name}.wav", 0.03 * load_speech(voice, 4))


@pytest.mark.slow
def test_manual_commands_run(tmp_path, monkeypatch):
    """In page order, with every run shortened to one step and every sweep to one seed."""
    enter_workspace(tmp_path, monkeypatch)
    write_example_inputs()
    for argv in extract_commands(extract_code_blocks("sh", [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))])):
        if re.search(SKIPPED_COMMAND_PATTERN, " ".join(argv)):
            continue
        if "--array" in argv:
            positions = Geometry.of(argv[argv.index("--array") + 1]).tensor().numpy()
            for name in ("meeting.wav", "walk.wav"):
                write_wav(name, simulate_anechoic([40, 130], positions, 2)[0])
        # Pages reuse --out for different runs, and `transcribe` and runner.py do not replace each other's files.
        if argv[1] in ("train", "transcribe", "my_model/runner.py"):
            shutil.rmtree(argv[argv.index("--out") + 1], ignore_errors=True)
        if argv[0] == "python":
            subprocess.run([sys.executable, *argv[1:]], check=True)
        else:
            assert run_jointnet(*argv[1:], *SHORT_OPTIONS_BY_COMMAND.get(argv[1], [])) == 0, argv
    (segment,) = jointnet.load("runs/band_srp").transcribe(simulate_anechoic([130], SQUARE)[0], SQUARE)
    assert segment["azimuth"] == pytest.approx(130, abs=3)


def test_registered_names_are_documented():
    text = "".join(page.read_text("utf-8") for page in PAGES)
    names = [*PRESETS, *SceneSettings.model_fields, *(name for registry in COMPONENTS.values() for name in registry)]
    assert [name for name in names if f"`{name}`" not in text] == []
