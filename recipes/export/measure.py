"""Measure the size, cpWER and speed of a model in PyTorch and as float and int8 ONNX graphs, on the same scenes."""

import argparse
import json
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import torch

sys.path.append(str(Path(__file__).resolve().parents[2]))

import jointnet
from jointnet.cli.process import configure_process
from jointnet.data import Batch, Corpus
from jointnet.evaluate.metrics import count_word_errors
from jointnet.export import export_onnx, runner
from jointnet.io.audio import SAMPLE_RATE
from jointnet.model import JointModel
from jointnet.train.config_loader import load_config
from recipes.common import AN4_SCENES_CONFIG, format_markdown_table

PRECISIONS = "float", "int8"
Transcriber = Callable[[Batch], list[str]]
"""Returns the text of each active talker of a one-scene batch."""


def make_torch_transcriber(model: JointModel) -> Transcriber:
    @torch.inference_mode()
    def transcribe_scene(scene: Batch) -> list[str]:
        assert model.recognizer is not None
        output, _ = model(model.mixture(scene.waveform, scene.array))
        texts = model.recognizer.decode(output.encoded)
        return [text for text, logit in zip(texts, output.directions.max_activity_logit[0], strict=True) if logit > 0]

    return transcribe_scene


def make_onnx_transcriber(export_directory: Path) -> Transcriber:
    model = runner.Model(export_directory, threads=1)

    def transcribe_scene(scene: Batch) -> list[str]:
        talkers = model.transcribe(scene.waveform[0].numpy(), scene.array.positions[0].numpy())
        return [talker.words for talker in talkers]

    return transcribe_scene


def load_systems(model: JointModel, output_directory: Path) -> Iterator[tuple[str, Transcriber, int]]:
    """Yield each system's label, transcriber and size in bytes. An existing export is reused."""
    for precision in PRECISIONS:
        if not (output_directory / precision / runner.MANIFEST).is_file():
            export_onnx(model, output_directory / precision, int8=precision == "int8")
    assert model.recognizer is not None
    model.recognizer.decoder  # noqa: B018  (loads a pretrained recognizer, so that its weights are counted)
    yield "PyTorch", make_torch_transcriber(model), sum(parameter.nbytes for parameter in model.parameters())
    for precision in PRECISIONS:
        directory = output_directory / precision
        graphs = json.loads((directory / runner.MANIFEST).read_bytes())["graphs"]
        paths = [directory / name for graph in ("front", "recognizer") for name in graphs[graph]["sha256"]]
        yield f"ONNX, {precision}", make_onnx_transcriber(directory), sum(path.stat().st_size for path in paths)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("speech", help="a table or a prepared directory of test speech, such as AN4's test.csv")
    parser.add_argument("--model", default="an4")
    parser.add_argument("--count", type=int, default=500)
    parser.add_argument("--speed", action="store_true", help="add the real-time factor on one core")
    parser.add_argument("--out", type=Path, required=True, help="the directory for the two exports")
    arguments = parser.parse_args()
    configure_process(threads=1)
    source = Corpus(load_config([str(AN4_SCENES_CONFIG)], [("data.test", arguments.speech)]).data).make_scenes(
        "test", 0
    )
    scenes = [source.load([source.sample_scene(index)]).to(torch.device("cpu")) for index in range(arguments.count)]
    audio_seconds = sum(scene.waveform.shape[-1] for scene in scenes) / SAMPLE_RATE
    torch_hypotheses: list[list[str]] = []
    rows = []
    for label, transcribe_scene, byte_count in load_systems(jointnet.load(arguments.model), arguments.out):
        transcribe_scene(scenes[0])  # Warm-up.
        start_time = time.perf_counter()
        hypotheses = [sorted(transcribe_scene(scene)) for scene in scenes]
        real_time_factor = (time.perf_counter() - start_time) / audio_seconds
        torch_hypotheses = torch_hypotheses or hypotheses
        counts = [
            count_word_errors(scene.labels.texts[0] or [], texts)[:2]
            for scene, texts in zip(scenes, hypotheses, strict=True)
        ]
        error_count, word_count = map(sum, zip(*counts, strict=True))
        mismatch_count = sum(actual != expected for actual, expected in zip(hypotheses, torch_hypotheses, strict=True))
        cells = [label, f"{byte_count / 1e6:.1f} MB", f"{100 * error_count / word_count:.1f}%", mismatch_count]
        rows.append([*cells, f"{real_time_factor:.3f}"] if arguments.speed else cells)
    header = ["System", "Size", "cpWER", "Scenes whose words differ from PyTorch's"]
    print(format_markdown_table([*header, "Real-time factor"] if arguments.speed else header, rows))
    print(f"\n{len(scenes)} scenes, {audio_seconds:.0f} s, {word_count} words.")


if __name__ == "__main__":
    main()
