"""Every command and the Python API on small and large inputs: seconds from start to exit, and peak memory."""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import soundfile as sf
import torch

from jointnet.data import Corpus
from jointnet.io.audio import SAMPLE_RATE
from jointnet.train.config_loader import load_config

ARRAY = "respeaker_usb_4_mic_array"
SHORT_RUN = "--trainer.max_steps=1 --data.valid_count=4 --data.test_count=4 --data.batch_seconds=4"
API_SCRIPT = "import sys, jointnet; jointnet.load('an4').transcribe(sys.argv[1], sys.argv[2])"
MEASURING_SCRIPT = """
import resource, subprocess, sys, time
start_time = time.perf_counter()
subprocess.run(sys.argv[1:], stdout=subprocess.DEVNULL, check=True)
print(time.perf_counter() - start_time, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
"""
"""Runs in a separate process, since a child's peak memory starts from its parent's."""
COMMANDS_WITHOUT_INPUT = {"--help": "--help", "list": "list", "export": "export an4 --out {out}"}
AUDIO_COMMANDS = {
    "check": "check {path} --array {array}",
    "transcribe": "transcribe {path} --array {array} --out {out}",
    "transcribe --recognizer none": "transcribe {path} --array {array} --recognizer none --out {out}",
    "transcribe --model any_array": "transcribe {path} --array {array} --model any_array --out {out}",
    "the same, --recognizer none": "transcribe {path} --array {array} --model any_array --recognizer none --out {out}",
    "transcribe --model an4": "transcribe {path} --array {array} --model an4 --out {out}",
    "model.transcribe, an4": "python {path} {array}",
    "stream": "stream {path} --array {array}",
}
TABLE_COMMANDS = {
    "prepare table": "prepare table {path} --out {path}.prepared",
    "train, one step, table": f"train small --data.train={{path}} {SHORT_RUN} --out {{out}}",
    "train, one step, prepared": f"train small --data.train={{path}}.prepared {SHORT_RUN} --out {{out}}",
    "sweep, two runs": f"sweep small --data.train={{path}}.prepared {SHORT_RUN} --grid loss.doa=1,0 --out {{out}}",
    "simulate, 20 scenes": "simulate small --data.test={path}.prepared --count 20 --out {out}",
    "evaluate, 20 scenes": "evaluate an4 {path}.prepared --data.test_count=20 --out {out}",
}


def write_meeting(path: Path, seconds: int) -> Path:
    """Write a repeated 30 s meeting of three talkers."""
    scenes = {"array": ARRAY, "talkers": 3, "meeting": 30, "overlap": [0, 0.3]}
    source = Corpus(load_config(["quickstart"], [("data.test_scenes", json.dumps(scenes))]).data).make_scenes(
        "valid", 0
    )
    mixture = source.load([source.sample_scene(0)]).to(torch.device("cpu")).waveform[0].T.numpy()
    with sf.SoundFile(path, "w", SAMPLE_RATE, 4) as file:
        for start in range(0, seconds * SAMPLE_RATE, len(mixture)):
            file.write(mixture[: seconds * SAMPLE_RATE - start])
    return path


def write_table(path: Path, row_count: int) -> Path:
    """Write a table with one audio file per row. All but 20 of the files are symbolic links."""
    clips = Corpus(load_config(["quickstart"]).data).get_clips("valid")[:20]
    rng = np.random.default_rng(0)
    (directory := path.with_suffix("")).mkdir()
    for index, clip in enumerate(clips):
        sf.write(directory / f"{index}.wav", clip.read()[0].numpy(), SAMPLE_RATE)
    for index in range(len(clips), row_count):
        (directory / f"{index}.wav").symlink_to(f"{index % len(clips)}.wav")
    texts = [clip.talkers[0].text for clip in clips]
    lines = (
        f"{directory.name}/{index}.wav,{rng.integers(row_count // 5)},{texts[index % len(texts)]}"
        for index in range(row_count)
    )
    path.write_text("\n".join(["audio,speaker,text", *lines]))
    return path


def measure_command(command: str, path: Path | None, directory: Path) -> str:
    argv = [
        argument.format(path=path, array=ARRAY, out=tempfile.mkdtemp(dir=directory)) for argument in command.split()
    ]
    argv = ["-c", API_SCRIPT, *argv[1:]] if argv[0] == "python" else ["-m", "jointnet", *argv]
    output = subprocess.check_output([sys.executable, "-c", MEASURING_SCRIPT, sys.executable, *argv])
    seconds, kilobytes = map(float, output.split())
    return f"{seconds:.1f} s, {kilobytes / 1e6:.2f} GB"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=int, nargs="*", default=[3, 3600])
    parser.add_argument("--rows", type=int, nargs="*", default=[100, 100_000])
    parser.add_argument("--only", default="", help="the commands whose label contains this text")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        audio = {
            f"{seconds:,} s": write_meeting(directory / f"{seconds}.wav", seconds) for seconds in arguments.seconds
        }
        tables = {
            f"{row_count:,} rows": write_table(directory / f"rows{row_count}.csv", row_count)
            for row_count in arguments.rows
        }
        for commands, inputs in (
            (COMMANDS_WITHOUT_INPUT, {"": None}),
            (AUDIO_COMMANDS, audio),
            (TABLE_COMMANDS, tables),
        ):
            print(f"\n| | {' | '.join(inputs)} |\n|---|{'--:|' * len(inputs)}")
            for label, command in commands.items():
                if arguments.only in label:
                    costs = [measure_command(command, path, directory) for path in inputs.values()]
                    print(f"| `{label}` | {' | '.join(costs)} |", flush=True)


if __name__ == "__main__":
    main()
