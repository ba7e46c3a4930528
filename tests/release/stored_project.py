"""A tiny project directory as release ee641e0 wrote it, kept in references/project.tar.xz.

It holds a prepared directory, a bundle, an unfinished run and a sweep of two settings and two seeds. The archive omits
the runs' HTML reports and the logs, and has a placeholder for the project's absolute path. To write it again, set up
the release as test_frozen_outputs.py describes, and run:

    PYTHONPATH=../release:. python -P -m tests.release.stored_project
"""

import gzip
import os
import tarfile
import tempfile
from contextlib import chdir
from pathlib import Path

import soundfile as sf

import jointnet
from tests.release.generate_references import REFERENCE_DIRECTORY, write_reference
from tests.release.inputs import FOUR_MIC_POSITIONS, SAMPLE_RATE, render_turn
from tests.release.outputs import run_command, train_until, transcribe_scene

ARCHIVE_PATH = REFERENCE_DIRECTORY / "project.tar.xz"
PATH_PLACEHOLDER = "PROJECT_DIRECTORY"
TEXTS = {
    "train": {"test00": "one", "test02": "two", "test04": "six", "test06": "nine"},
    "valid": {"test08": "two", "test10": "one"},
}
CONFIG = """\
data:
  train: prepared
  valid: valid.csv
  batch_seconds: 1
  valid_count: 1
  test_count: 4
  scenes: {talkers: [1, 2], mics: 3, rt60: 0.1}
model:
  stft: {size: 128, hop: 64}
  localizer: {name: any_array, width: 8, layers: 1}
  extractors: [{name: mask_network, width: 4, layers: 1}, souden_mvdr]
  recognizer: {name: conformer, width: 16, layers: 1, expansion: 1, mels: 16, channels: 2}
trainer: {max_steps: 4, val_check_interval: 2, log_every_n_steps: 1, accelerator: cpu}
"""
TRAIN_ARGV = ["config.yaml", "--out", "run"]
SWEEP_ARGV = ["config.yaml", "--trainer.max_steps=1", "--grid", "loss.doa=1,0", "--seeds=2", "--out", "sweep"]


def _replace_in_files(directory, old, new):
    for path in (path for path in directory.rglob("*") if path.suffix in (".yaml", ".gz")):
        open_file = gzip.open if path.suffix == ".gz" else open
        with open_file(path, "rt", encoding="utf-8") as file:
            text = file.read()
        with open_file(path, "wt", encoding="utf-8") as file:
            file.write(text.replace(old, new))


def extract_project(directory):
    with tarfile.open(ARCHIVE_PATH) as archive:
        archive.extractall(directory, filter="data")
    _replace_in_files(directory, PATH_PLACEHOLDER, str(directory.resolve()))


def _write_inputs():
    for split, texts in TEXTS.items():
        for speaker, text in texts.items():
            image = render_turn((speaker, 0, 0, text), FOUR_MIC_POSITIONS, SAMPLE_RATE // 2)
            sf.write(f"{speaker}.flac", image[0], SAMPLE_RATE)
        rows = [f"{speaker}.flac,{speaker},{text}\n" for speaker, text in texts.items()]
        Path(f"{split}.csv").write_text("".join(["audio,speaker,text\n", *rows]))
    Path("config.yaml").write_text(CONFIG)


def _filter_member(member):
    if member.name.endswith(".log") or Path(member.name).match("seed*/report.html"):
        return None
    return member.replace(uid=0, gid=0, uname="", gname="", mtime=0, deep=False)


def main():
    os.environ["PYTHONPATH"] = str(Path(jointnet.__file__).resolve().parents[1])  # For the sweep's processes.
    with tempfile.TemporaryDirectory() as directory, chdir(directory):
        _write_inputs()
        assert run_command("prepare", "table", "train.csv", "--out", "prepared") == 0
        train_until("save_checkpoint", *TRAIN_ARGV)
        assert run_command("export", "run", "--out", "bundle") == 0
        assert run_command("sweep", *SWEEP_ARGV, "--jobs=1") == 0
        write_reference("bundle", transcribe_scene("bundle", "short", talker_count=2))
        _replace_in_files(Path.cwd(), str(Path.cwd()), PATH_PLACEHOLDER)
        with tarfile.open(ARCHIVE_PATH, "w:xz") as archive:
            archive.add(".", filter=_filter_member)


if __name__ == "__main__":
    main()
