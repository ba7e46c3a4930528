"""`jointnet export --onnx`: whole models as graphs, the parity check, and the runner."""

import json
import os
import re
import shutil
import subprocess
import sys
from collections import defaultdict

import numpy as np
import pytest
import soundfile as sf
import torch

import jointnet
from jointnet.export import export_onnx, runner
from jointnet.export.examples import InputShape, make_example_inputs
from jointnet.export.parity import Reference
from jointnet.export.programs import make_programs
from jointnet.layers import Extractor
from jointnet.layers.registry import COMPONENTS
from jointnet.model import Description, JointModel
from jointnet.spatial import Array
from jointnet.spatial.control import shortcut
from jointnet.utils.errors import UserError
from tests.backends import write_backend
from tests.helpers import (
    LINE,
    RING,
    ROOT,
    SPEECH_DIRECTORY,
    SQUARE,
    compute_azimuth_error,
    perturb_parameters,
    run_jointnet,
    simulate_anechoic,
    write_wav,
)
from tests.model.test_contract import DESCRIPTIONS, SMALL, TOKENIZER

NOT_EXPORTED = {
    **dict.fromkeys(["music", "svd_phat", "tops"], "linalg_eigh"),
    "duet": "at batch",
    **dict.fromkeys(["gss", "guided_mask_network"], "turns"),
    **dict.fromkeys(["spatial_vad", "geometry_free"], "Export 'any_array'"),
    "chunked_attention": "search in Python",
}


def use_short_shapes(patch):
    patch.setattr("jointnet.export.directory.TRACE_SHAPE", InputShape(2, 0.7, 4))
    patch.setattr("jointnet.export.directory.PARITY_SHAPES", (InputShape(3, 0.5, 2), InputShape(1, 1.1, 5)))


@pytest.fixture
def short_shapes(monkeypatch):
    use_short_shapes(monkeypatch)


def export_with_short_shapes(name, directory, *options):
    with pytest.MonkeyPatch.context() as patch:
        use_short_shapes(patch)
        assert run_jointnet("export", name, *options, "--out", directory) == 0
    return directory


@pytest.fixture(scope="module")
def an4(tmp_path_factory):
    directory = tmp_path_factory.mktemp("an4")
    assert run_jointnet("export", "an4", "--onnx", "--out", directory) == 0
    return directory


@pytest.fixture(scope="module")
def streaming(tmp_path_factory):
    return export_with_short_shapes("an4_streaming", tmp_path_factory.mktemp("streaming"), "--onnx")


@torch.no_grad()
def transcribe_in_torch(model, waveform, positions, channel_mask=None):
    """Return (azimuth, words, waveform) per active slot of the default forward pass, sorted by azimuth."""
    array = Array.stack([torch.tensor(positions)])
    array = array if channel_mask is None else Array(array.positions, torch.tensor([channel_mask]))
    output, _ = model(model.mixture((waveform - waveform.mean(1, True))[None], array))
    azimuths = output.directions.peak_azimuth[0].rad2deg().tolist()
    words = model.recognizer.decode(output.encoded) if model.recognizer else [""] * len(azimuths)
    talkers = zip(azimuths, words, output.streams.signal.waveform[0, :, 0].numpy(), strict=True)
    return sorted(
        talker for talker, logit in zip(talkers, output.directions.max_activity_logit[0], strict=True) if logit > 0
    )


def assert_same_talkers(actual, expected):
    assert len(actual) == len(expected) > 0
    for talker, (azimuth, words, waveform) in zip(actual, expected, strict=True):
        assert compute_azimuth_error(talker.azimuth, azimuth) < 0.05
        assert talker.words == words
        assert np.corrcoef(talker.waveform, waveform)[0, 1] > 0.999


def test_export_checks_parity_at_other_shapes_and_remains_a_bundle(an4):
    graphs = json.loads((an4 / "graphs.json").read_text())["graphs"]
    assert list(graphs) == ["front", "recognizer"]
    for graph in graphs.values():
        assert {shape: parity["examples"] for shape, parity in graph["parity"].items()} == {
            "batch 5 and 0.5 s": 5,
            "batch 1 and 20 s": 1,
        }
    assert jointnet.load(an4).description == jointnet.load("an4").description
    assert not [file.name for file in an4.iterdir() if str(ROOT).encode() in file.read_bytes()]


@pytest.mark.parametrize("positions", [RING, SQUARE, LINE], ids=["ring", "square", "line"])
def test_runner_matches_torch_on_any_array(an4, positions):
    waveform = simulate_anechoic([40, 130], positions, seconds=1.7)[0]
    actual = runner.Model(an4, threads=1).transcribe(waveform + 0.1, positions + 1.0)
    assert_same_talkers(actual, transcribe_in_torch(jointnet.load("an4"), waveform, positions))
    assert compute_azimuth_error([talker.azimuth for talker in actual], [40, 130]).max() < 8
    assert all(talker.words for talker in actual)


def test_runner_handles_silent_channel_any_gain_and_any_length(an4):
    model = runner.Model(an4, threads=1)
    waveform = simulate_anechoic([40, 200])[0]
    waveform[0] = 0
    expected = transcribe_in_torch(jointnet.load("an4"), waveform, RING, [False] + [True] * 6)
    for gain in (1e-4, 32768):
        assert_same_talkers(model.transcribe(gain * waveform, "libricss"), expected)
    assert model.transcribe(0 * waveform, "libricss") == model.transcribe(waveform[:, :0], "libricss") == []
    for sample_count in (2, 300):
        assert all(
            np.isfinite(talker.waveform).all() for talker in model.transcribe(waveform[:, :sample_count], "libricss")
        )


def test_runner_rejects_invalid_input(an4, tmp_path):
    model = runner.Model(an4)
    waveform = simulate_anechoic([40], SQUARE)[0]
    for arguments, message in [
        ((waveform, RING), "4 channels for 7 microphones"),
        ((waveform, 100 * SQUARE), "in metres"),
        ((waveform, "respeakr"), "not a file, nor one of"),
        ((waveform, {"positions": SQUARE, "measured": "head.sofa"}), "'positions' and 'channels' alone"),
        ((waveform,), "needs it"),
        ((waveform / 0, SQUARE), "NaN or infinite"),
        ((waveform.repeat(1, 630), SQUARE), "lasts 10.5 min, and the limit is 10"),
        ((waveform, SQUARE, [40]), "no localizer"),
        ((write_wav(tmp_path / "fast.wav", waveform, 48000), SQUARE), "Resample"),
    ]:
        with pytest.raises(ValueError, match=message):
            model.transcribe(*arguments)
    with pytest.raises(ValueError, match="cannot stream"):
        model.stream(SQUARE, 4)
    copy = shutil.copytree(an4, tmp_path / "copy")
    (copy / "front.onnx").write_bytes((an4 / "front.onnx").read_bytes()[:-9])
    with pytest.raises(ValueError, match=r"front\.onnx: missing, truncated or altered"):
        runner.Model(copy).transcribe(waveform, SQUARE)


def test_export_without_onnx_keeps_existing_graphs(an4, tmp_path, refused):
    copy = shutil.copytree(an4, tmp_path / "copy")
    assert "exists and was not written" in refused("export", "an4_streaming", "--out", copy)
    assert run_jointnet("export", "an4", "--out", copy) == 0
    assert all((copy / path.name).read_bytes() == path.read_bytes() for path in an4.glob("[!.]*"))


def test_runner_does_not_overwrite_other_content(tmp_path):
    talkers = [runner.Talker(0.0, np.full(9, 0.5, np.float32), "")]
    for _ in range(2):
        runner._write_waveforms(talkers, tmp_path, "a")
    (tmp_path / "a.speaker0.wav").write_text("edited")
    with pytest.raises(ValueError, match="exists with other content"):
        runner._write_waveforms(talkers, tmp_path, "a")
    assert (tmp_path / "a.speaker0.wav").read_text() == "edited"


def test_run_keeps_graphs_until_it_trains_further(tiny_config, tiny_run, tmp_path):
    run = shutil.copytree(tiny_run, tmp_path / "run")
    export_with_short_shapes(run, run / "model", "--onnx", "--recognizer", "none")
    for arguments in (["train", tiny_config, "--out", run], ["export", run, "--out", run / "model"]):
        assert run_jointnet(*arguments) == 0
        assert runner.Model(run / "model").load_graph("front")
    assert run_jointnet("train", tiny_config, "--trainer.max_steps=4", "--out", run) == 0
    assert not list(run.glob("model/*.onnx"))


@pytest.mark.parametrize("size", [1000, 16001])
def test_runner_stream_matches_torch_updates_at_any_push_size(streaming, size):
    speech_mixture = simulate_anechoic([40, 200], SQUARE, seconds=1.5)[0]
    waveform = torch.cat([speech_mixture, 6e-4 * torch.randn(4, 26000), speech_mixture[:, :9999]], 1)
    onnx_stream = runner.Model(streaming, threads=1).stream(SQUARE, 4)
    torch_stream = jointnet.load("an4_streaming").stream(SQUARE)
    actual = [update for block in waveform.split(size, 1) for update in onnx_stream.push(block)] + onnx_stream.finish()
    expected = torch_stream.push(waveform) + torch_stream.finish()
    fields = "words", "final", "start_time", "end_time"
    assert [[getattr(update, key) for key in fields] for update in actual] == [
        [update[key] for key in fields] for update in expected
    ]
    assert (
        compute_azimuth_error([update.azimuth for update in actual], [update["azimuth"] for update in expected]).max()
        < 0.05
    )
    assert sum(update.final for update in actual) >= 3


def test_int8_export_is_smaller_and_finds_same_talkers(an4, tmp_path):
    export_with_short_shapes("an4", tmp_path, "--int8")
    waveform = simulate_anechoic([40, 200], seconds=1.5)[0]
    unquantized, quantized = (
        runner.Model(directory, threads=1).transcribe(waveform, RING) for directory in (an4, tmp_path)
    )
    assert len(unquantized) == len(quantized) == 2
    for first, second in zip(unquantized, quantized, strict=True):
        assert compute_azimuth_error(first.azimuth, second.azimuth) < 1
        assert 0.99 < np.corrcoef(first.waveform, second.waveform)[0, 1] < 1
    assert (tmp_path / "recognizer.onnx").stat().st_size < 0.4 * (an4 / "recognizer.onnx").stat().st_size


def test_export_of_run_keeps_recognizer_in_bundle(tiny_run, tmp_path, refused):
    export_with_short_shapes(tiny_run, tmp_path, "--onnx", "--recognizer", "none")
    assert [file.name for file in tmp_path.glob("*.onnx")] == ["front.onnx"]
    assert jointnet.load(tmp_path).recognizer is not None
    assert "Add --onnx" in refused("export", tiny_run, "--recognizer", "none", "--out", tmp_path)


def test_runner_steers_fixed_array_model_and_rejects_other_array(short_shapes, tmp_path):
    export_onnx(perturb_parameters(JointModel(DESCRIPTIONS["jnf"])), tmp_path)
    model = runner.Model(tmp_path)
    waveform = simulate_anechoic([40], SQUARE)[0]
    (talker,) = model.transcribe(waveform, SQUARE, towards=[40])
    (reordered,) = model.transcribe(waveform[[0, 3, 1, 2]], SQUARE[[0, 3, 1, 2]], towards=[40])
    np.testing.assert_allclose(reordered.waveform, talker.waveform, atol=1e-5)
    with pytest.raises(ValueError, match="supports only the one"):
        model.transcribe(waveform, 1.5 * SQUARE, towards=[40])


FAULTS = {
    "decides in Python": lambda x: x if x.abs().max() > 0 else 0 * x,
    "no ONNX rule for its call of 'erfinv'": lambda x: x * x.abs().erfinv(),
    "'streams' differs by": lambda x: x * (torch.arange(x.shape[-1]) < int(x.shape[-1]) - 20),
    "onnxruntime fails on its graph": lambda x: x.reshape(int(len(x)), *x.shape[1:]),  # noqa: RUF046
    None: lambda x: x if shortcut(x.abs().max() == 0) else x * x.abs().sigmoid(),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_export_names_failing_component_and_writes_nothing(fault, short_shapes, tmp_path, monkeypatch):
    class Gate(Extractor):
        def forward(self, mixture, directions, streams=None, state=None):
            return streams.mono(FAULTS[fault](streams.signal.spectrum[:, :, 0]), mixture, streams.mask_logits), None

    monkeypatch.setitem(COMPONENTS["extractor"], "gate", Gate)
    monkeypatch.setattr(Gate, "__init__", lambda self: Extractor.__init__(self))
    model = JointModel(Description(extractors=["localization_masks", "gate", "post_filter"]))
    if fault is None:
        assert list(export_onnx(model, tmp_path)["graphs"]) == ["front"]
        return
    with pytest.raises(UserError, match=rf"^model.extractors.1 \('gate'\): cannot be exported.*{re.escape(fault)}"):
        export_onnx(model, tmp_path)
    assert not list(tmp_path.iterdir())


def test_export_names_unsupported_recognizer_head(short_shapes, tmp_path):
    model = JointModel(Description(recognizer={"name": "conformer", "heads": ["attention"], **SMALL}), TOKENIZER)
    with pytest.raises(UserError, match=r"heads.0 \('attention'\).*search in Python. Give --recognizer another"):
        export_onnx(model, tmp_path)


@pytest.mark.parametrize("family", ["parakeet", pytest.param("wav2vec2", marks=pytest.mark.slow)])
def test_export_includes_pretrained_recognizer_vocabulary(family, short_shapes, tmp_path):
    model = JointModel(Description(recognizer=write_backend(family, tmp_path))).eval()
    export_onnx(model, tmp_path / "out")
    waveform = simulate_anechoic([0], seconds=1.3)[0][:1]
    (talker,) = runner.Model(tmp_path / "out").transcribe(waveform)
    encoded = model(model.mixture(torch.from_numpy(talker.waveform)[None, None], Array.stack([torch.zeros(1, 3)])))
    assert [talker.words] == model.recognizer.decode(encoded[0].encoded) != [""]


@pytest.mark.parametrize(("family", "cause"), [("whisper", "search in Python"), ("speechbrain", "no ONNX rule")])
def test_export_names_unsupported_pretrained_recognizer(family, cause, short_shapes, tmp_path):
    model = JointModel(Description(recognizer=write_backend(family, tmp_path)))
    with pytest.raises(UserError, match=rf"^model.recognizer.*{cause}.*Give --recognizer another"):
        export_onnx(model, tmp_path / "out")


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in DESCRIPTIONS if not name.startswith("asteroid")])
def test_every_component_exports_or_is_named(name, short_shapes, tmp_path):
    model = perturb_parameters(JointModel(DESCRIPTIONS[name], TOKENIZER))
    if name in NOT_EXPORTED:
        component = "spatial_vad" if model.is_blind else name.removeprefix("chunked_")
        with pytest.raises(UserError, match=rf"\('{component}'\).*{NOT_EXPORTED[name]}"):
            export_onnx(model, tmp_path)
    else:
        assert export_onnx(model, tmp_path)["graphs"]["front"]["parity"]["batch 1 and 1.1 s"]["streams"] < 0.02


@pytest.mark.slow
def test_graphs_match_torch_at_opposite_shape_extremes(an4):
    graphs = runner.Model(an4)
    tolerances = defaultdict(lambda: 0.01, tokens=0, examples=5)
    for program in make_programs(jointnet.load("an4"), is_streaming=False):
        for shape in (InputShape(1, 0.5, 8), InputShape(5, 20, 3)):
            actual, _ = Reference(program, make_example_inputs(program, shape, None)).compare(
                graphs.load_graph(program.name), False
            )
            assert all(difference <= tolerances[name] for name, difference in actual.items())


@pytest.mark.slow
def test_default_front_end_graph_matches_torch_on_real_recordings(real_data, tmp_path):
    export_with_short_shapes("any_array", tmp_path, "--onnx", "--recognizer", "none")
    model = jointnet.load("any_array")
    graphs = runner.Model(tmp_path)
    directory = real_data / "recordings" / "respeaker4"
    model.recognizer = None
    array = json.loads((directory / "array.json").read_text())
    for name in ("two_sources.wav", "three_sources.wav"):
        waveform = torch.from_numpy(sf.read(directory / name, 80000, dtype="float32")[0].T)
        expected = transcribe_in_torch(model, waveform[array["channels"]], array["positions"])
        assert_same_talkers(graphs.transcribe(waveform, directory / "array.json"), expected)


@pytest.mark.slow
def test_documented_example_runs_without_torch(an4, streaming, tmp_path):
    def run_process(*arguments):
        environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
        return subprocess.run(
            arguments, cwd=tmp_path, env=environment, check=True, stdout=subprocess.PIPE, text=True
        ).stdout

    run_process(sys.executable, "-m", "venv", "bare")
    python = tmp_path / "bare" / "bin" / "python"
    run_process(python, "-m", "pip", "install", "--no-compile", "onnxruntime", "numpy", "soundfile")
    assert not {"torch", "jointnet", "onnx"} & set(run_process(python, "-m", "pip", "list").split())
    shutil.copytree(an4, tmp_path / "my_model")
    write_wav(tmp_path / "meeting.wav", waveform := simulate_anechoic([40, 200], SQUARE, seconds=2)[0])
    expected = transcribe_in_torch(jointnet.load("an4"), waveform, SQUARE)
    example = re.search(r"```py\n(.*?)```", (ROOT / "docs" / "export.md").read_text("utf-8"), re.S)[1]
    assert run_process(python, "-c", example).splitlines() == [
        f"{azimuth:.0f}° {words}" for azimuth, words, _ in expected
    ]
    options = "meeting.wav", "--array", "respeaker_usb_4_mic_array"
    lines = run_process(python, "my_model/runner.py", *options, "--out", "out").splitlines()
    assert [json.loads(line)["words"] for line in lines] == [words for _, words, _ in expected]
    assert sf.info(tmp_path / "out" / "meeting.speaker1.wav").frames == 32000
    updates = map(json.loads, run_process(python, streaming / "runner.py", *options, "--stream").splitlines())
    stream = jointnet.load("an4_streaming").stream(SQUARE)
    assert (
        [update["words"] for update in updates]
        == [update["words"] for update in stream.push(waveform) + stream.finish()]
        != []
    )


@pytest.mark.slow
def test_export_recipe_runs_in_miniature(an4, tmp_path):
    shutil.copytree(an4, tmp_path / "float")
    command = (
        ROOT / "recipes/export/measure.py",
        SPEECH_DIRECTORY / "valid.csv",
        "--count=3",
        "--speed",
        "--out",
        tmp_path,
    )
    table = subprocess.run([sys.executable, *command], check=True, stdout=subprocess.PIPE, text=True).stdout
    in_torch, unquantized, quantized = (line.split(" | ") for line in table.splitlines()[2:5])
    assert unquantized[2:4] == in_torch[2:4]
    assert float(quantized[1].split()[0]) < 0.6 * float(unquantized[1].split()[0])
