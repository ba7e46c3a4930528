import itertools
import math
import os
import subprocess
import sys

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode
from torchaudio.functional import rnnt_loss

from jointnet.recognize import Encoded, TransducerHead
from jointnet.recognize.joiner import Joiner
from jointnet.recognize.lattice import compute_lattice_loss
from jointnet.recognize.transducer_loss import (
    compute_additive_loss,
    compute_exact_loss,
    compute_pruned_loss,
    find_band_starts,
)

LATTICE_SHAPES = st.lists(st.tuples(st.integers(1, 30), st.integers(1, 12)), min_size=1, max_size=4)
"""The (frame count, token count) of every stream in a batch."""


def make_inputs(shapes, width=8, vocabulary_size=8):
    frame_counts, token_counts = torch.tensor(shapes).T
    frames = torch.randn(len(shapes), frame_counts.max(), width, requires_grad=True)
    states = torch.randn(len(shapes), token_counts.max() + 1, width, requires_grad=True)
    targets = torch.randint(1, vocabulary_size, (len(shapes), token_counts.max()))
    return frames, states, targets, frame_counts, token_counts


def compute_torchaudio_loss(logits, *labels, **options):
    return rnnt_loss(logits, *(tensor.int().contiguous() for tensor in labels), blank=0, reduction="none", **options)


def assert_losses_and_gradients_match(actual, expected, inputs):
    torch.testing.assert_close(actual, expected, rtol=1e-5, atol=1e-4)
    weights = torch.randn(len(actual))
    actual_gradients = torch.autograd.grad(actual @ weights, inputs)
    expected_gradients = torch.autograd.grad(expected @ weights, inputs)
    torch.testing.assert_close(actual_gradients, expected_gradients, rtol=1e-3, atol=5e-4)


def test_lattice_loss_sums_over_all_alignments():
    blank, label = torch.randn(2, 1, 4, 5, dtype=torch.float64)
    path_scores = []
    for emission_frames in itertools.combinations_with_replacement(range(4), 2):
        blank_scores = [blank[0, sum(index <= frame for index in emission_frames), frame] for frame in range(4)]
        path_scores.append(sum(blank_scores) + label[0, 0, emission_frames[0]] + label[0, 1, emission_frames[1]])
    loss, _ = compute_lattice_loss(blank, label, torch.tensor([4]), torch.tensor([2]))
    torch.testing.assert_close(loss[0], -torch.stack(path_scores).logsumexp(0))


def test_lattice_loss_passes_gradcheck():
    blank, label = torch.randn(2, 1, 4, 5, dtype=torch.float64).requires_grad_()
    lengths = (torch.tensor([4]), torch.tensor([2]))
    assert torch.autograd.gradcheck(lambda *scores: compute_lattice_loss(*scores, *lengths)[0], (blank, label))


def test_lattice_loss_of_empty_target_sums_blanks():
    blank = -torch.rand(1, 1, 6)
    loss, _ = compute_lattice_loss(blank, blank, torch.tensor([6]), torch.tensor([0]))
    torch.testing.assert_close(loss[0], -blank.sum())


@given(LATTICE_SHAPES)
def test_exact_loss_matches_torchaudio(shapes):
    joiner = Joiner(8, 8)
    frames, states, *labels = make_inputs(shapes)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("jointnet.recognize.joiner.CPU_SLICE_LOGITS", 1)
        expected = compute_torchaudio_loss(joiner(frames[:, :, None], states[:, None]), *labels)
        actual = compute_exact_loss(joiner, frames, states, *labels)
        assert_losses_and_gradients_match(actual, expected, [frames, states, *joiner.parameters()])


@given(LATTICE_SHAPES)
def test_additive_loss_matches_torchaudio(shapes):
    frames, states, *labels = make_inputs(shapes)
    expected = compute_torchaudio_loss(frames[:, :, None] + states[:, None], *labels)
    assert_losses_and_gradients_match(compute_additive_loss(frames, states, *labels)[0], expected, [frames, states])


@given(LATTICE_SHAPES, st.integers(2, 14))
def test_pruned_loss_matches_torchaudio_on_a_band_with_a_valid_alignment(shapes, band_size):
    shapes = [
        (max(frame_count, math.ceil(token_count / (band_size - 1))), token_count) for frame_count, token_count in shapes
    ]
    joiner = Joiner(8, 8)
    frames, states, *labels = make_inputs(shapes)
    row_count = states.shape[1]
    occupancy = torch.rand(len(shapes), row_count, frames.shape[1])
    actual = compute_pruned_loss(joiner, frames, states, *labels, occupancy, band_size)
    band_rows = torch.arange(row_count) - find_band_starts(occupancy, min(band_size, row_count), *labels[1:])[..., None]
    is_pruned = (band_rows < 0) | (band_rows >= band_size)
    log_probs = joiner(frames[:, :, None], states[:, None]).log_softmax(-1).masked_fill(is_pruned[..., None], -1e3)
    expected = compute_torchaudio_loss(log_probs, *labels, fused_log_softmax=False)
    torch.testing.assert_close(actual, expected, rtol=1e-5, atol=1e-4)
    assert actual.max() < 500
    assert (actual >= compute_exact_loss(joiner, frames, states, *labels) - 1e-4).all()


class MaxTensorSizeRecorder(TorchDispatchMode):
    max_element_count = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor):
            self.max_element_count = max(self.max_element_count, result.numel())
        return result


def test_exact_loss_never_allocates_the_full_logit_tensor():
    with MaxTensorSizeRecorder() as recorder:
        compute_exact_loss(Joiner(8, 2000), *make_inputs([(100, 30)] * 4)).sum().backward()
    assert 2000 < recorder.max_element_count < 4 * 100 * 31 * 2000 / 40


def decode_naively(head, features):
    tokens = []
    for frame in head.project_frames(features):
        for _ in range(head.max_symbols):
            predictions, _ = head.predictor(torch.tensor([[0, *tokens]]))
            token = int(head.joiner(frame, head.project_states(predictions[0, -1])).argmax())
            if token == 0:
                break
            tokens.append(token)
    return tokens


@pytest.mark.parametrize("settings", [{"context": 1}, {"context": 3}, {"predictor": "lstm"}], ids=str)
@pytest.mark.parametrize("blank_bias", [0.3, 1.5])
def test_batched_and_streaming_decoding_match_naive_greedy_search(settings, blank_bias):
    head = TransducerHead(16, **settings, max_symbols=3, inputs=8, vocabulary=6)
    features = 4 * torch.randn(3, 40, 8)
    lengths = torch.tensor([40, 23, 1])
    with torch.no_grad():
        head.joiner.output.bias[0] += blank_bias
        head.project_states.weight *= 5
        expected = [decode_naively(head, stream[:length]) for stream, length in zip(features, lengths, strict=True)]
    assert expected[0]
    assert head.decode(Encoded(features, lengths))[0] == expected
    prefixes, state = head.decode(Encoded(features[:, :17], lengths.clamp(max=17)))
    suffixes, _ = head.decode(Encoded(features[:, 17:], (lengths - 17).clamp(min=0)), state)
    assert [prefix + suffix for prefix, suffix in zip(prefixes, suffixes, strict=True)] == expected


@pytest.mark.parametrize("settings", [{}, {"predictor": "lstm"}, {"prune": 3}], ids=str)
def test_transducer_head_learns_a_copy_task(settings):
    def sample_batch():
        tokens = torch.rand(16, 6).argsort()[:, :4] + 1
        return Encoded(3 * torch.eye(7)[tokens.repeat_interleave(2, 1)], torch.full((16,), 8)), tokens.tolist()

    head = TransducerHead(32, **settings, inputs=7, vocabulary=7)
    optimizer = torch.optim.Adam(head.parameters(), 0.02)
    for _ in range(149):
        optimizer.zero_grad()
        head.loss(*sample_batch()).mean().backward()
        optimizer.step()
    encoded, tokens = sample_batch()
    assert head.decode(encoded)[0] == tokens


INTERPRETER_SCRIPT = """
import torch
from jointnet.recognize.lattice import scan_rows
from jointnet.recognize.lattice_kernel import scan_rows_on_gpu
steps = 5 * torch.randn(2, 4, 11, dtype=torch.float64) - 1e4 * (torch.rand(2, 4, 11) < 0.2)
torch.testing.assert_close(scan_rows_on_gpu(steps), scan_rows(steps))
"""


def test_gpu_kernel_matches_cpu_scan_in_triton_interpreter():
    pytest.importorskip("triton")
    subprocess.run([sys.executable, "-c", INTERPRETER_SCRIPT], env=os.environ | {"TRITON_INTERPRET": "1"}, check=True)


def test_gpu_kernel_compiles_for_cuda(tmp_path, monkeypatch):
    triton = pytest.importorskip("triton")
    from triton.backends.compiler import GPUTarget

    from jointnet.recognize.lattice_kernel import scan_kernel

    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    signature = {"steps": "*fp64", "output": "*fp64", "row_count": "i32", "column_count": "i32"}
    source = triton.compiler.ASTSource(scan_kernel, signature | {"block_size": "constexpr"}, {"block_size": 256})
    assert triton.compile(source, GPUTarget("cuda", 90, 32)).asm["cubin"]
