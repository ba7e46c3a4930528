import csv
import json
import os
import shutil
import subprocess
import sys
from functools import cache
from itertools import pairwise

import pytest
import safetensors.torch
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn.utils.rnn import pad_sequence

import jointnet
from jointnet.bundle import save_bundle
from jointnet.evaluate.metrics import count_word_errors
from jointnet.io.audio import read_audio
from jointnet.layers.registry import build_component
from jointnet.model import Description, JointModel
from jointnet.recognize.pretrained.recognizer import TARGET_RMS
from jointnet.recognize.pretrained.whisper import find_window_boundaries
from jointnet.spatial import Signal
from jointnet.utils.errors import UserError
from tests.backends import FAMILIES, WAV2VEC2, WHISPER, write_backend
from tests.helpers import RING, load_speech, run_jointnet, simulate_anechoic, write_wav


@pytest.fixture(scope="module")
def get_spec(tmp_path_factory):
    return cache(lambda family: write_backend(family, tmp_path_factory.mktemp(family)))


@pytest.fixture(params=FAMILIES)
def spec(request, get_spec):
    return get_spec(request.param)


def make_speech(voice=0, seconds=1.3):
    waveform = torch.tensor(load_speech(voice, seconds), dtype=torch.float32)
    return TARGET_RMS * waveform / waveform.square().mean().sqrt()


def make_batch(waveforms):
    return Signal(pad_sequence(waveforms, batch_first=True), torch.tensor(list(map(len, waveforms))))


def compute_loss(recognizer, waveform, lengths=None):
    encoded, _ = recognizer(Signal(waveform, lengths))
    return recognizer.decoder.loss(encoded, [recognizer.tokenizer.encode("Go left")] * len(waveform))


def read_utterances(real_data, utterance_count):
    directory = real_data / "read_speech"
    with (directory / "transcribed.csv").open() as file:
        rows = list(csv.DictReader(file))[:utterance_count]
    return [read_audio(directory / row["audio"]) for row in rows], [row["text"] for row in rows]


@pytest.mark.parametrize("family", ["parakeet", "wav2vec2", "whisper"])
def test_features_match_transformers_processor(get_spec, family):
    waveforms = [make_speech(0, 1.3), make_speech(1, 2.017)] if family == "parakeet" else [make_speech()]
    processor = transformers.AutoProcessor.from_pretrained(get_spec(family)["source"])
    expected = processor([waveform.numpy() for waveform in waveforms], sampling_rate=16000, return_tensors="pt")
    batch = make_batch(waveforms)
    backend = build_component("recognizer", get_spec(family)).backend
    if family == "parakeet":
        actual, frame_mask = backend.compute_features(batch.waveform, batch.lengths)
        assert torch.equal(frame_mask, expected["attention_mask"].bool())
    else:
        actual = backend.compute_features(batch.waveform)
    torch.testing.assert_close(actual, next(iter(expected.values())), atol=2e-4, rtol=0)


@pytest.mark.parametrize(("family", "text"), [("parakeet", "go left"), ("wav2vec2", "GO LEFT")])
def test_ctc_loss_matches_transformers(get_spec, family, text):
    source = get_spec(family)["source"]
    waveform = make_speech()
    processor = transformers.AutoProcessor.from_pretrained(source)
    model = transformers.AutoModelForCTC.from_pretrained(source)
    model.config.ctc_loss_reduction = "sum"
    labels = torch.tensor([processor.tokenizer.encode(text, add_special_tokens=False)])
    expected = model(**processor(waveform.numpy(), sampling_rate=16000, return_tensors="pt"), labels=labels).loss
    actual = compute_loss(build_component("recognizer", get_spec(family)), waveform[None])
    assert actual.item() == pytest.approx(expected.item(), 1e-4)


def test_whisper_loss_matches_transformers(get_spec):
    source = get_spec("whisper")["source"]
    waveform = make_speech()
    processor = transformers.AutoProcessor.from_pretrained(source, language="en", task="transcribe")
    tokens = processor.tokenizer(" Go left", return_tensors="pt").input_ids
    labels = tokens[:, 1:].masked_fill(torch.arange(tokens.shape[1] - 1) < 3, -100)
    inputs = processor(waveform.numpy(), sampling_rate=16000, return_tensors="pt")
    model = transformers.AutoModelForSpeechSeq2Seq.from_pretrained(source)
    mean_loss = model(**inputs, decoder_input_ids=tokens[:, :-1], labels=labels).loss
    actual = compute_loss(build_component("recognizer", get_spec("whisper")), waveform[None])
    assert actual.item() == pytest.approx((mean_loss * (labels >= 0).sum()).item(), 1e-4)


@settings(max_examples=30, deadline=None)
@given(st.integers(0, 150 * 16000) | st.sampled_from([480000, 480001, 960000, 960001]))
def test_whisper_windows_cover_every_sample_and_last_at_most_30_seconds(sample_count):
    boundaries = find_window_boundaries(torch.randn(sample_count))
    assert boundaries[0] == 0
    assert 0 <= boundaries[-1] * 320 - sample_count < 320
    assert (len(boundaries) == 2) == (sample_count <= 480000)
    assert all(min(250, boundaries[-1]) <= end - start <= 1500 for start, end in pairwise(boundaries))


def test_whisper_windows_end_in_pauses():
    waveform = torch.randn(70 * 16000)
    for start_seconds, end_seconds in [(18, 18.06), (22, 22.5), (49, 49.5)]:  # The first is a stop closure.
        waveform[round(start_seconds * 16000) : round(end_seconds * 16000)] = 0
    boundary_seconds = [frame * 0.02 for frame in find_window_boundaries(waveform)]
    assert boundary_seconds == pytest.approx([0, 22.25, 49.25, 70], abs=0.15)


def test_whisper_short_stream_is_unaffected_by_long_stream_in_batch(get_spec):
    recognizer = build_component("recognizer", get_spec("whisper"))
    tokens = [recognizer.tokenizer.encode("Go left")]
    batched = recognizer(make_batch([make_speech(1, 31), make_speech()]))[0].select([1])
    alone, _ = recognizer(make_batch([make_speech()]))
    torch.testing.assert_close(recognizer.decoder.loss(batched, tokens), recognizer.decoder.loss(alone, tokens))
    assert recognizer.decode(batched) == recognizer.decode(alone) != [""]


def test_whisper_loss_rejects_stream_over_30_seconds(get_spec):
    with pytest.raises(UserError, match=r"31\.0 s.*data\.max_seconds"):
        compute_loss(build_component("recognizer", get_spec("whisper")), make_speech(0, 31)[None])


def test_whisper_transcribes_real_speech_over_30_seconds(real_data):
    waveforms, texts = read_utterances(real_data, 5)
    signal = Signal(torch.cat(waveforms, -1))
    seconds = signal.lengths.item() / 16000
    assert seconds > 60
    recognizer = jointnet.load_recognizer(WHISPER)
    (words,) = recognizer.words(recognizer(signal)[0])
    error_count, word_count, _ = count_word_errors([" ".join(texts)], [" ".join(word.text for word in words)])
    assert error_count <= word_count / 10
    edges = [0, *(word.start for word in words), seconds]
    assert all(0 <= end - start < 3 for start, end in pairwise(edges))


def test_speechbrain_logits_match_speechbrain(get_spec):
    from speechbrain.inference.interfaces import Pretrained

    reference = Pretrained.from_hparams(get_spec("speechbrain")["source"])
    waveform = make_speech()[None]
    recognizer = build_component("recognizer", get_spec("speechbrain"))
    expected = reference.hparams.ctc_lin(reference.mods.encoder(waveform, torch.ones(1)))
    torch.testing.assert_close(recognizer(Signal(waveform))[0].features, expected, atol=1e-4, rtol=0)
    assert recognizer.frame_seconds == 0.04


def test_loss_is_invariant_to_gain_and_padding_and_reaches_waveform(spec):
    recognizer = build_component("recognizer", spec).train()
    waveform = make_speech()
    batch = torch.stack([torch.cat([1e-3 * waveform, torch.randn(11200)]), make_speech(1, 2)]).requires_grad_()
    batched_loss = compute_loss(recognizer, batch, torch.tensor([len(waveform), 32000]))[0]
    assert batched_loss.item() == pytest.approx(compute_loss(recognizer, waveform[None]).item(), rel=1e-4)
    batched_loss.backward()
    assert batch.grad[0, : len(waveform)].abs().mean() > 0
    assert batch.grad[0, len(waveform) :].abs().max() == batch.grad[1].abs().max() == 0
    assert all(parameter.grad is None for parameter in recognizer.parameters())


@pytest.mark.parametrize("waveform", [torch.zeros(1, 16000), make_speech()[None, :50]], ids=["silence", "50 samples"])
def test_encoder_outputs_and_gradients_are_finite(spec, waveform):
    waveform = waveform.clone().requires_grad_()
    features = build_component("recognizer", spec)(Signal(waveform))[0].features
    features.square().mean().backward()
    assert features.isfinite().all()
    assert waveform.grad.isfinite().all()


def test_backend_loaded_in_inference_mode_is_differentiable(spec):
    recognizer = build_component("recognizer", spec)
    waveform = make_speech()[None]
    with torch.inference_mode():
        recognizer(Signal(waveform))
    loss = compute_loss(recognizer, waveform.requires_grad_()).sum()
    assert torch.autograd.grad(loss, waveform)[0].abs().max() > 0


@pytest.mark.parametrize("family", FAMILIES)
def test_vocabulary_round_trips_text_without_event_tags(get_spec, family):
    vocabulary = build_component("recognizer", get_spec(family)).tokenizer
    expected = "All's well, book" if family == "whisper" else "all's well book"
    assert vocabulary.decode(vocabulary.encode("[noise] ALL'S WELL, <unk> BOOK")) == expected


@pytest.mark.parametrize("family", FAMILIES)
def test_vocabulary_reports_missing_characters(get_spec, family):
    vocabulary = build_component("recognizer", get_spec(family)).tokenizer
    assert vocabulary.find_missing_characters("ça va 7 <unk>") == ([] if family == "whisper" else ["7", "ç"])


@pytest.mark.parametrize("tuning", [{}, {"unfreeze": 1}, {"lora": 2}], ids=["frozen", "unfrozen", "lora"])
def test_bundle_stores_only_trainable_weights(spec, tuning, tmp_path, monkeypatch):
    monkeypatch.setenv("JOINTNET_TRUST", spec["source"])
    if spec["name"] == "speechbrain" and "unfreeze" in tuning:
        tuning = {"unfreeze": len(build_component("recognizer", spec).backend.layers)}
    model = JointModel(Description(recognizer=spec | tuning))
    waveform = make_speech()[None]
    initial_loss = compute_loss(model.recognizer, waveform)
    trainable = {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}
    assert len(trainable) < len(list(model.parameters()))
    assert bool(trainable) == bool(tuning)
    if trainable:
        initial_loss.backward()
        torch.optim.Adam(trainable.values(), 1e-3).step()
        assert compute_loss(model.recognizer, waveform) < initial_loss
    save_bundle(model, tmp_path)
    assert safetensors.torch.load_file(tmp_path / "weights.safetensors").keys() == trainable.keys()
    assert compute_loss(jointnet.load(tmp_path).recognizer, waveform) == compute_loss(model.recognizer, waveform)


def test_bundle_pins_hub_revision_and_loads_backend_lazily(tmp_path):
    save_bundle(JointModel(Description(recognizer={"name": "pretrained", "source": WHISPER})), tmp_path)
    stored = json.loads((tmp_path / "model.json").read_text())["model"]["recognizer"]
    assert (stored["source"], len(bytes.fromhex(stored["revision"]))) == (WHISPER, 20)
    assert list(jointnet.load(tmp_path).parameters()) == []


def test_load_rejects_untrusted_speechbrain_bundle(get_spec, tmp_path):
    source = shutil.copytree(get_spec("speechbrain")["source"], tmp_path / "untrusted")
    save_bundle(JointModel(Description(recognizer={"name": "speechbrain", "source": str(source)})), tmp_path / "bundle")
    with pytest.raises(UserError, match="JOINTNET_TRUST"):
        jointnet.load(tmp_path / "bundle")


def test_train_updates_front_end_and_adapters_and_resumes(spec, tiny_run, tiny_config, tmp_path):
    options = [f"--stages.{stage}.init={tiny_run}" for stage in ("localizer", "extractors")]
    options += [f"--loss.{name}=0" for name in ("doa", "activity", "mask", "signal")]
    options += [f"--model.recognizer={json.dumps(spec | {'lora': 2})}", "--data.valid_count=1", "--data.test_count=1"]
    for step_count in (1, 2):
        status = run_jointnet("train", tiny_config, *options, f"--trainer.max_steps={step_count}", "--out", tmp_path)
        assert status == 0
    initial = safetensors.torch.load_file(tiny_run / "model" / "weights.safetensors")
    trained = safetensors.torch.load_file(tmp_path / "model" / "weights.safetensors")
    assert not torch.equal(initial["localizer.network.logit.weight"], trained["localizer.network.logit.weight"])
    assert max(weight.abs().max() for name, weight in trained.items() if "lora_B" in name) > 0


def test_transcribe_offline_names_remedies_and_runs_without_recognizer(tmp_path):
    path = write_wav(tmp_path / "a.wav", simulate_anechoic([40], RING, seconds=2)[0])
    command = [sys.executable, "-m", "jointnet", "transcribe", path, "--array", "libricss", "--out", tmp_path / "out"]
    command += ["--model", "any_array"]
    environment = os.environ | {"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": str(tmp_path / "empty")}
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert (result.returncode, (tmp_path / "out").exists()) == (2, False)
    assert "hf download nvidia/parakeet-ctc-0.6b" in result.stderr
    assert "--recognizer none" in result.stderr
    subprocess.run([*command, "--recognizer", "none"], env=environment, check=True)
    assert len(json.loads((tmp_path / "out" / "a.json").read_text())) == 1


def test_load_recognizer_explains_invalid_sources(get_spec, tmp_path):
    def get_error_message(source):
        with pytest.raises(UserError) as error:
            jointnet.load_recognizer(source)(Signal(make_speech()[None]))
        return str(error.value)

    assert "Did you mean 'parakeet'" in get_error_message("parakeat")
    assert "no such directory" in get_error_message(tmp_path / "missing")
    assert "Save a model there" in get_error_message(tmp_path)
    transformers.BertConfig().save_pretrained(tmp_path)
    assert "is a 'bert'" in get_error_message(tmp_path)
    headless = shutil.copytree(get_spec("wav2vec2")["source"], tmp_path / "headless")
    transformers.AutoModel.from_pretrained(headless).save_pretrained(headless)
    assert "no weights for lm_head" in get_error_message(headless)


def test_wav2vec2_and_whisper_transcribe_real_speech_with_consistent_word_times(real_data):
    (waveform,), texts = read_utterances(real_data, 1)
    midpoints = {}
    for source in (WAV2VEC2, WHISPER):
        recognizer = jointnet.load_recognizer(source)
        (words,) = recognizer.words(recognizer(Signal(waveform))[0])
        error_count, word_count, _ = count_word_errors(texts, [" ".join(word.text for word in words)])
        assert error_count <= word_count / 10
        assert all(word.start < word.end <= 16.1 and 0 < word.confidence <= 1 for word in words)
        midpoints[source] = {word.text.lower().strip(".,"): (word.start + word.end) / 2 for word in words}
    for word in ("proof", "humanity", "morning", "person"):
        assert midpoints[WAV2VEC2][word] == pytest.approx(midpoints[WHISPER][word], abs=0.25)
