"""The Conformer recognizer: SpecAugment, the encoder and the CTC head."""

from itertools import groupby, product

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from jointnet.recognize import ConformerRecognizer, CtcHead, Encoded, Tokenizer
from jointnet.recognize.augment import SpecAugment
from jointnet.recognize.conformer import Conformer
from jointnet.spatial import Signal
from tests.helpers import perturb_parameters

TOKENIZER = Tokenizer.train(["left right"])


def test_spec_augment_masks_whole_rows_and_columns_within_lengths():
    augment = SpecAugment(frequency_masks=1, frequency_width=6, time_masks_per_second=2, time_width=10)
    keep_mask = augment(torch.ones(200, 300, 40), torch.tensor([100, 300] * 100)).bool()
    assert torch.equal(keep_mask, keep_mask.any(2, keepdim=True) & keep_mask.any(1, keepdim=True))
    assert (~keep_mask.any(1)).sum(1).max() == 6
    masked_frames = ~keep_mask.any(2)
    assert not masked_frames[::2, 100:].any()
    assert float(masked_frames[1::2].sum(1).float().mean()) == pytest.approx(30, rel=0.15)


def test_ctc_loss_sums_over_all_alignments():
    head = CtcHead(inputs=3, vocabulary=4)
    encoded = Encoded(torch.randn(1, 6, 3), torch.tensor([5]))
    log_probs = head(encoded)[0].detach()
    paths = [
        path for path in product(range(4), repeat=5) if [token for token, _ in groupby(path) if token] == [2, 2, 3]
    ]
    expected = -torch.stack([log_probs[range(5), path].sum() for path in paths]).logsumexp(0)
    torch.testing.assert_close(head.loss(encoded, [[2, 2, 3]])[0].detach(), expected)


def test_ctc_requires_a_blank_frame_between_repeated_tokens():
    assert CtcHead(inputs=3, vocabulary=4).count_required_frames([2, 2, 3]) == 4


def test_ctc_decoding_merges_repeats_across_calls_and_ignores_padding():
    head = CtcHead(inputs=4, vocabulary=4)
    head.load_state_dict({"output.weight": torch.eye(4), "output.bias": torch.zeros(4)})
    frames = torch.eye(4)[torch.tensor([[2, 2, 0, 2, 3, 3, 1]])]
    assert head.decode(Encoded(frames, torch.tensor([6])))[0] == [[2, 2, 3]]
    first_tokens, state = head.decode(Encoded(frames[:, :5], torch.tensor([5])))
    second_tokens, _ = head.decode(Encoded(frames[:, 5:], torch.tensor([2])), state)
    assert (first_tokens, second_tokens) == ([[2, 2, 3]], [[1]])


@given(st.lists(st.integers(1, 4), min_size=1, max_size=5), st.integers(1, 2560), st.integers(0, 2))
def test_streaming_recognizer_is_invariant_to_chunking(chunk_counts, last_size, left_chunks):
    recognizer = perturb_parameters(
        ConformerRecognizer(16, 2, mels=16, chunk=4, left_chunks=left_chunks, tokenizer=TOKENIZER)
    )
    sizes = [2560 * chunk_count for chunk_count in chunk_counts] + [last_size]
    waveform = torch.randn(2, sum(sizes))
    state = None
    outputs = []
    with torch.no_grad():
        for segment in waveform.split(sizes, 1):
            encoded, state = recognizer(Signal(segment), state)
            outputs.append(encoded.features)
        torch.testing.assert_close(torch.cat(outputs, 1), recognizer(Signal(waveform))[0].features, atol=1e-4, rtol=0)


def test_conformer_encodes_long_padded_streams_as_it_does_unbatched():
    encoder = Conformer(16, 2, 2, 5).eval()
    features = torch.randn(3, 260, 16)
    lengths = torch.tensor([260, 1, 130])
    for actual, stream, length in zip(encoder(features, lengths)[0], features, lengths, strict=True):
        expected = encoder(stream[None, :length], length[None])[0][0]
        torch.testing.assert_close(actual[:length], expected, atol=1e-5, rtol=0)
        assert not actual[length:].any()
