"""The contract of every registered component. A new component is covered as soon as it is registered."""

import math
from contextlib import nullcontext
from importlib.util import find_spec

import pytest
import torch

from jointnet.bundle import load_bundle, save_bundle
from jointnet.extract import Wpe
from jointnet.layers.registry import COMPONENTS
from jointnet.localize import AnyArrayLocalizer, SteeredPhaseCnn
from jointnet.model import Description, JointModel
from jointnet.recognize import Tokenizer
from jointnet.spatial import Array, Directions, Geometry
from jointnet.spatial.numerics import ceil_divide
from jointnet.utils.errors import UserError
from tests.helpers import RING, SQUARE, build_array, perturb_parameters, simulate_anechoic

TOKENIZER = Tokenizer.train(["left right"])
SMALL = {"width": 16, "layers": 2, "mels": 16, "channels": 4}
ASTEROID_ARGUMENTS = {
    "FasNetTAC": {"enc_dim": 8, "feature_dim": 8, "hidden_dim": 8, "n_layers": 1, "context_ms": 2},
    "ConvTasNet": {"n_blocks": 2, "n_repeats": 1, "bn_chan": 8, "hid_chan": 8, "skip_chan": 8, "n_filters": 16},
    "DPRNNTasNet": {"n_repeats": 1, "bn_chan": 8, "hid_size": 8, "n_filters": 16},
}
NON_DIFFERENTIABLE = {"duet", "music", "tops"}
UNUSED_PARAMETER_PREFIX = "extractors.0.separator.masker.TCN.1.res_conv."
"""Conv-TasNet reads only the skip output of its last block, but Asteroid builds a residual output for it too."""
DEFAULT_AZIMUTH = 0.7, 3.5


def describe_extractor(name):
    """Return a description with the extractor `name`, preceded by the stages that it requires."""
    extractor_class = COMPONENTS["extractor"][name]
    if name == "own_masks":
        return Description(localizer={"name": "cross_band", "separates": True}, extractors=[name])
    if extractor_class.needs_masks:
        return Description(extractors=["mask_network", name])
    if extractor_class.needs_streams:
        return Description(extractors=["delay_and_sum", name])
    return Description(extractors=[name])


def generate_component_descriptions():
    """Yield a name and a description for each registered component."""
    for name in COMPONENTS["filter"]:
        yield name, Description(filters=[name])
    for name in COMPONENTS["localizer"]:
        yield name, Description(localizer=name if name == "near_field" else {"name": name, "talkers": 2})
    for name in COMPONENTS["extractor"]:
        if name != "asteroid":
            yield name, describe_extractor(name)
    if find_spec("asteroid"):
        for separator, arguments in ASTEROID_ARGUMENTS.items():
            extractor = {"name": "asteroid", "model": separator, "arguments": arguments}
            yield f"asteroid_{separator}", Description(extractors=[extractor])
    for name in COMPONENTS["recognizer"]:
        if name not in ("pretrained", "speechbrain"):  # They need a `source`, and are tested in tests/recognize.
            yield name, Description(recognizer={"name": name, **SMALL})
    for name in COMPONENTS["head"]:
        yield f"chunked_{name}", Description(recognizer={"name": "conformer", "chunk": 4, "heads": [name], **SMALL})


VARIANT_DESCRIPTIONS = {
    "two_passes": Description(
        filters=[{"name": "wpe", "caution": 0.7}], extractors=["mask_network", "souden_mvdr"], passes=2
    ),
    "causal": Description(
        extractors=[
            {"name": "mask_network", "causal": True, "stride": 2},
            "recursive_mvdr",
            {"name": "post_filter", "causal": True},
        ]
    ),
    "causal_mvdr": Description(extractors=["localization_masks", "recursive_mvdr"]),
    "chained": Description(
        extractors=[
            {"name": "pdcw", "memory": 0.03},
            "gsc",
            {"name": "equalization_cancellation", "memory": 0.03},
            {"name": "stereo", "memory": 0.03, "ambience": 0.1},
        ]
    ),
    "steered_stereo": Description(extractors=["lcmv", "cdr", {"name": "stereo", "cues": "steered"}]),
    "blind_gev": Description(extractors=["pdcw", {"name": "gev", "normalization": "blind"}]),
    "refining": Description(localizer={"name": "cross_band", "refines": True}, extractors=["lcmv"], passes=2),
    "transformer": Description(recognizer={"name": "conformer", "kernel": 0, "chunk": 4, **SMALL}),
    "strided": Description(extractors=[{"name": "mask_network", "stride": 2}, {"name": "mixture_model", "steps": 2}]),
    "geometry_free": Description(
        localizer={"name": "spatial_vad", "talkers": 2, "anchors": 8, "width": 16, "block_width": 16},
        extractors=[{"name": "guided_mask_network", "width": 16, "layers": 2}, "mixture_model", "guided_mvdr"],
    ),
    "elevations": Description(
        localizer={"name": "any_array", "talkers": 2, "elevations": [0, 40], "context": 8, "window": 256}
    ),
}


def assign_fixed_array(description):
    if description.requires_context("array"):
        return description.model_copy(update={"array": Geometry.of(SQUARE)})
    return description


DESCRIPTIONS = {
    name: assign_fixed_array(description)
    for name, description in [*generate_component_descriptions(), *VARIANT_DESCRIPTIONS.items()]
}
DOA_STEERED = [
    name
    for name, description in DESCRIPTIONS.items()
    if description.extractors and not description.localizer and name not in ("gss", "guided_mask_network")
]
STREAMABLE = [
    name
    for name, description in DESCRIPTIONS.items()
    if not description.recognizer and name != "drn" and math.isfinite(JointModel(description).lookahead)
]


def build_random_model(name):
    return perturb_parameters(JointModel(DESCRIPTIONS[name], TOKENIZER))


@pytest.fixture(params=DESCRIPTIONS)
def model(request):
    return build_random_model(request.param)


@pytest.fixture(scope="module")
def waveform():
    return simulate_anechoic([40, 200], SQUARE, seconds=1.53, noise=0.2)[0]


def make_overlapping_turns(mixture):
    block_indices = torch.arange(ceil_divide(mixture.frame_mask.shape[1], 4)).expand(len(mixture.lengths), -1)
    is_active = torch.stack([block_indices < 16, block_indices > 8], 1)
    return Directions.at(is_active * 0.0, block_frames=4).with_activity(is_active)


def encode_directions(directions):
    """Return (batch, 3, talker, block). For a tracking localizer, use its sectors, since a near tie may swap slots.

    Without DOAs, return the activity and the dominance, as (batch, 2, talker, block).
    """
    if not directions.has_doa:
        return torch.stack([directions.activity, directions.dominance], 1)
    if directions.sectors is None:
        azimuth = directions.azimuth
        logits = directions.activity_logit
    else:
        azimuth = directions.sectors.azimuth.mT
        logits = directions.sectors.logits.mT
    return torch.stack([azimuth.cos(), azimuth.sin(), logits.sigmoid()], 1)


def run_model(model, batch, array, lengths=None, azimuth=DEFAULT_AZIMUTH):
    """Return the model's output. Extractors without a localizer are steered at `azimuth`."""
    mixture = model.mixture(batch, array, lengths)
    oracle = None
    if model.needs_turns:
        oracle = make_overlapping_turns(mixture)
    elif model.extractors:
        oracle = Directions.at(torch.as_tensor(azimuth).expand(len(batch), -1))
    return model(mixture, choose=lambda candidates: candidates or oracle)[0]


def get_first_example(model, output):
    """Return the last stage's output for the first example, without padding, scaled to a magnitude of about 1."""
    if model.recognizer:
        return output.encoded.features[0, : output.encoded.lengths[0]]
    if model.localizer and not model.extractors:
        block_count = ceil_divide(output.mixture.frames[0], output.directions.block_frames or 10**9)
        return encode_directions(output.directions)[0, ..., :block_count]
    signal = output.streams.signal
    return signal.waveform[0, ..., : signal.lengths[0]] / 0.3


def compute_output(model, waveform, array=None, gain=1):
    """Return `get_first_example` for one recording times `gain`. An audio output is divided by `gain` again."""
    output = get_first_example(model, run_model(model, gain * waveform[None], array or build_array(SQUARE)))
    is_audio = not model.recognizer and (model.extractors or not model.localizer)
    return output / gain if is_audio else output


def assert_outputs_close(model, actual, expected, tolerance=1e-4):
    # WPE inverts a matrix that is `taps` times as large, from the same few frames, in each of its iterations.
    has_wpe = any(isinstance(stage, Wpe) for stage in model.filters)
    torch.testing.assert_close(actual, expected, atol=tolerance * (10 if has_wpe else 1), rtol=0)


@pytest.mark.parametrize("make_padding", [torch.zeros, torch.randn])
def test_component_ignores_padding_and_other_examples(model, waveform, make_padding):
    positions = SQUARE if model.description.array else RING
    other_waveform = simulate_anechoic([10, 100], positions, seconds=4, noise=0.2)[0]
    batch = torch.stack([make_padding(other_waveform.shape), other_waveform])
    batch[0, :4, : waveform.shape[1]] = waveform
    lengths = torch.tensor([waveform.shape[1], other_waveform.shape[1]])
    actual = get_first_example(model, run_model(model, batch, build_array(SQUARE, positions), lengths))
    assert_outputs_close(model, actual, compute_output(model, waveform))


@pytest.mark.parametrize("gain", [1e-4, 32768])
def test_component_is_gain_invariant(model, waveform, gain):
    assert_outputs_close(model, compute_output(model, waveform, gain=gain), compute_output(model, waveform), 3e-4)


def test_component_is_invariant_to_channel_order(model, waveform):
    order = [0, 3, 1, 2]
    actual = compute_output(model, waveform[order], build_array(SQUARE[order]))
    assert_outputs_close(model, actual, compute_output(model, waveform), 3e-4)


def test_component_ignores_masked_reference_channel(model, waveform):
    positions = torch.cat([torch.tensor([[[0.01, 0.02, 0]]]), build_array(SQUARE).positions], 1)
    array = Array(positions, torch.tensor([[False, True, True, True, True]]))
    actual = compute_output(model, torch.cat([torch.randn(1, waveform.shape[1]), waveform]), array)
    assert_outputs_close(model, actual, compute_output(model, waveform), 3e-4)


@pytest.mark.parametrize("name", ["spatial_vad", "guided_mask_network", "geometry_free"])
def test_geometry_free_component_ignores_positions(name, waveform):
    model = build_random_model(name)
    assert torch.equal(compute_output(model, waveform, build_array(RING[:4] * 3)), compute_output(model, waveform))


def compute_gradients(name, waveform, positions=SQUARE, azimuth=DEFAULT_AZIMUTH):
    """Backpropagate a random projection of every stage's output, and check that the outputs are finite.

    Return the gradient of each input and parameter by name. A missing gradient is None.
    """
    model = build_random_model(name).train()
    inputs = {"waveform": waveform.clone().requires_grad_()}
    if name in DOA_STEERED:
        inputs["azimuth"] = torch.tensor(azimuth, requires_grad=True)
    output = run_model(model, inputs["waveform"][None], build_array(positions), azimuth=inputs.get("azimuth", azimuth))
    terms = [get_first_example(model, output)]
    if model.localizer:
        terms.append(encode_directions(output.directions))
    if model.is_blind:  # The slots are selected by discrete choices, so the loss `vad` trains these logits directly.
        terms += [logits for logits in output.directions.anchors if logits.is_floating_point()]
    if model.recognizer:
        terms += [head.loss(output.encoded, [[1]]) for head in model.recognizer.heads.values()]
    assert all(term.isfinite().all() for term in terms)
    loss = sum((term * torch.randn_like(term)).sum() for term in terms)
    assert loss.requires_grad == (name not in NON_DIFFERENTIABLE)
    if name in NON_DIFFERENTIABLE:
        return {}
    loss.backward()
    tensors = [*inputs.items(), *model.named_parameters()]
    if name == "speaker_encoder":  # It passes its streams through, and no loss trains it.
        assert not any(parameter.requires_grad for parameter in model.parameters())
        tensors = inputs.items()
    return {key: tensor.grad for key, tensor in tensors if not key.startswith(UNUSED_PARAMETER_PREFIX)}


EDGE_CASES = {
    "quiet": lambda waveform: waveform * 1e-4,
    "loud": lambda waveform: waveform * 32768,
    "silence": lambda waveform: waveform * 0,
    "zero_channel": lambda waveform: waveform * torch.tensor([[0], [1], [1], [1]]),
    "zero_tail": lambda waveform: waveform * (torch.arange(waveform.shape[1]) < 8000),
    "zero_head": lambda waveform: waveform * (torch.arange(waveform.shape[1]) > 8000),
    "identical_channels": lambda waveform: waveform[[0, 0, 0, 0]],
    "fewer_frames_than_microphones": lambda waveform: waveform[:, 4000:4100],
}


@pytest.mark.parametrize("case", EDGE_CASES)
@pytest.mark.parametrize(
    ("name", "azimuth"),
    [pytest.param(name, DEFAULT_AZIMUTH, id=name) for name in DESCRIPTIONS]
    + [pytest.param(name, (0.7, 0.7), id=f"{name}-equal_azimuths") for name in DOA_STEERED],
)
def test_component_gradients_exist_and_are_finite(name, waveform, case, azimuth):
    gradients = compute_gradients(name, EDGE_CASES[case](waveform[:, :16000]), azimuth=azimuth)
    assert [key for key, gradient in gradients.items() if gradient is None] == []
    assert [key for key, gradient in gradients.items() if not gradient.isfinite().all()] == []


@pytest.mark.parametrize("name", [name for name in DESCRIPTIONS if name not in NON_DIFFERENTIABLE])
def test_component_gradients_are_nonzero(name):
    """Vectors are exempt, since a bias before a softmax has a gradient of 0.

    With four microphones, the band networks' input for the microphone count is 0, so other models get seven.
    """
    positions = SQUARE if DESCRIPTIONS[name].array else RING
    gradients = compute_gradients(name, simulate_anechoic([40, 200], positions, noise=0.2)[0], positions)
    assert [key for key, gradient in gradients.items() if gradient.ndim > 1 and not gradient.any()] == []


@pytest.mark.parametrize("name", DOA_STEERED)
def test_untrained_extractor_has_nonzero_azimuth_gradient(name, waveform):
    model = JointModel(DESCRIPTIONS[name])
    azimuth = torch.tensor([0.9, 3.3], requires_grad=True)
    output = run_model(model, waveform[None], build_array(SQUARE), azimuth=azimuth)
    get_first_example(model, output).square().sum().backward()
    assert azimuth.grad.abs().min() > 0


@pytest.mark.parametrize("name", DOA_STEERED)
def test_steered_chain_declares_is_steered(name):
    assert any(extractor.is_steered for extractor in JointModel(DESCRIPTIONS[name]).extractors)


@pytest.mark.parametrize(("dtype", "gain"), [(torch.bfloat16, 1), (torch.float16, 1e-4), (torch.float16, 32768)])
def test_component_output_is_close_under_autocast(model, waveform, dtype, gain):
    with torch.autocast("cpu", dtype):
        actual = compute_output(model, waveform, gain=gain)
    assert actual.isfinite().all()
    if not isinstance(model.localizer, AnyArrayLocalizer | SteeredPhaseCnn):  # Untrained, their peaks are near ties.
        assert (actual - compute_output(model, waveform)).abs().mean() < 0.03


def test_component_output_survives_bundle_round_trip(model, waveform, tmp_path):
    reloaded = load_bundle(save_bundle(model, tmp_path))
    assert torch.equal(compute_output(reloaded, waveform), compute_output(model, waveform))


def test_component_keeps_no_state_between_calls(model, waveform):
    expected = compute_output(model, waveform)
    run_model(model, torch.randn(2, 4, 3000), build_array(SQUARE, SQUARE))
    for positions in (RING, SQUARE * 2):
        with pytest.raises(UserError, match="this is another") if model.description.array else nullcontext():
            run_model(model, torch.randn(1, len(positions), 3000), build_array(positions))
    assert torch.equal(compute_output(model, waveform), expected)


def test_component_respects_declared_lookahead(model, waveform):
    """The input is replaced by noise after 1 s."""
    original = compute_output(model, waveform)
    modified = compute_output(model, torch.cat([waveform[:, :16000], torch.randn(4, waveform.shape[1] - 16000)], 1))
    if math.isinf(model.lookahead):
        assert not (
            torch.allclose(original, modified, atol=1e-6) if model.localizer else torch.equal(original, modified)
        )
    elif model.recognizer:
        frame_count = round((1 - model.lookahead) * 25)
        assert_outputs_close(model, modified[:frame_count], original[:frame_count])
    elif model.localizer:
        assert_outputs_close(model, modified[..., :12], original[..., :12])
        assert not torch.allclose(modified[..., 12], original[..., 12])
    else:
        sample_count = round((1 - model.lookahead) * 16000) - model.description.stft.size
        assert_outputs_close(model, modified[..., :sample_count], original[..., :sample_count])


@pytest.mark.parametrize("name", STREAMABLE)
def test_causal_component_chunked_output_matches_offline(name, waveform):
    model = build_random_model(name)
    array = build_array(SQUARE)
    oracle = Directions.at(torch.tensor([DEFAULT_AZIMUTH]))
    stft = model.description.stft

    def process_chunk(spectrum, state=None):
        mixture = model.mixture(spectrum, array, torch.tensor([(spectrum.shape[-1] - 1) * stft.hop]))
        output, state = model(mixture, state, choose=lambda candidates: candidates or oracle)
        signal = output.streams.signal if model.extractors else output.mixture
        return encode_directions(output.directions) if model.localizer else signal.spectrum, state

    spectrum = stft.analyze(waveform[None])[..., :90]
    state = None
    outputs = []
    for chunk in spectrum.split([10, 30, 50], -1):
        output, state = process_chunk(chunk, state)
        outputs.append(output)
    assert_outputs_close(model, torch.cat(outputs, -1), process_chunk(spectrum)[0], 1e-3)
