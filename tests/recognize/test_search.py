"""Beam search against exhaustive enumeration, and shallow fusion against KenLM's sentence scores."""

import math
from functools import cache
from itertools import product

import kenlm
import pytest
import torch

from jointnet.layers.registry import build_component
from jointnet.recognize import Encoded, Search, Tokenizer, normalize_text
from jointnet.recognize.search import Beam, Hypothesis
from tests.helpers import RING, run_jointnet, simulate_anechoic, write_wav

TOKENIZER = Tokenizer.train(["a b"])
HEAD_SETTINGS = {"ctc": {}, "transducer": {"width": 8}, "attention": {"width": 8, "layers": 2, "smoothing": 0}}
ARPA = """
\\data\\
ngram 1=6
ngram 2=3

\\1-grams:
-4\t<unk>
-99\t<s>\t-0.4
-0.9\t</s>
-1.1\tA\t-0.3
-0.5\tB\t-0.2
-0.7\tBA\t-0.1

\\2-grams:
-0.1\t<s> BA
-0.2\tBA B
-0.1\tB </s>

\\end\\
"""


@pytest.fixture(scope="module")
def arpa_path(tmp_path_factory):
    path = tmp_path_factory.mktemp("lm") / "words.arpa"
    path.write_text(ARPA)
    return str(path)


def make_head_and_frames(name, seed, frame_count=3):
    torch.manual_seed(seed)
    head = build_component("head", {"name": name, **HEAD_SETTINGS[name]}, inputs=6, vocabulary=len(TOKENIZER)).eval()
    with torch.no_grad():
        for parameter in head.parameters():
            parameter.mul_(3)
    return head, torch.randn(1, frame_count, 6)


@cache
def load_kenlm(path):
    return kenlm.Model(path)


def score_sentence(path, text):
    return math.log(10) * load_kenlm(path).score(text.upper())


@pytest.mark.parametrize("name", HEAD_SETTINGS)
@pytest.mark.parametrize("use_lm", [False, True], ids=["no_lm", "lm"])
@pytest.mark.parametrize("seed", range(3))
def test_wide_beam_scores_as_well_as_exhaustive_search(name, use_lm, seed, arpa_path):
    head, frames = make_head_and_frames(name, seed)
    search = Search(beam=200, lm=arpa_path if use_lm else None, lm_weight=0.7)
    (emissions,) = head.search(Encoded(frames, torch.tensor([3])), Beam(search, TOKENIZER))
    sequences = [[emission.token for emission in emissions]]
    sequences += [list(sequence) for length in range(4) for sequence in product(range(1, 5), repeat=length)]
    encoded = Encoded(frames.expand(len(sequences), -1, -1), torch.full((len(sequences),), 3))
    with torch.no_grad():
        scores = -head.loss(encoded, sequences)
    if use_lm:
        texts = [normalize_text(TOKENIZER.decode(sequence)) for sequence in sequences]
        scores += 0.7 * torch.tensor([score_sentence(arpa_path, text) for text in texts])
    assert scores[0].item() == pytest.approx(scores.max().item(), abs=1e-3)


@pytest.mark.parametrize("text", ["", "ba b", "a ba ab b", "b b b"])
def test_shallow_fusion_sums_to_sentence_score(arpa_path, text):
    beam = Beam(Search(lm=arpa_path, lm_weight=2, word_bonus=0.25), TOKENIZER)
    hypothesis = Hypothesis()
    for token in TOKENIZER.encode(text):
        hypothesis = beam.extend(hypothesis, token, 0, 0.0)
    expected = 2 * score_sentence(arpa_path, text) + len(text.split()) / 4
    assert beam.finish(hypothesis).score == pytest.approx(expected, 1e-5)


def test_attention_loss_ignores_padding():
    head, frames = make_head_and_frames("attention", 0, frame_count=5)
    expected = head.loss(Encoded(frames[:, :3], torch.tensor([3])), [[2, 3]])
    batched = head.loss(Encoded(frames.expand(2, -1, -1), torch.tensor([3, 5])), [[2, 3], [4, 4, 3, 2]])
    assert batched[0].item() == pytest.approx(expected.item(), 1e-5)


def test_attention_label_smoothing_matches_closed_form():
    head, frames = make_head_and_frames("attention", 0, frame_count=5)
    head.smoothing = 0.2
    with torch.no_grad():
        head.output[1].weight.zero_()
    log_probs = head.output[1].bias.log_softmax(0)
    expected = -0.8 * log_probs[[2, 3, 0]].sum() - 0.2 * 3 * log_probs.mean()
    assert head.loss(Encoded(frames, torch.tensor([5])), [[2, 3]]).item() == pytest.approx(expected.item(), 1e-5)


def test_attention_head_overfits_its_targets():
    head = build_component("head", {"name": "attention", "width": 32, "layers": 1}, inputs=6, vocabulary=5)
    targets = [[2, 2, 3], [4]]
    encoded = Encoded(torch.randn(2, 6, 6), torch.tensor([6, 4]))
    optimizer = torch.optim.Adam(head.parameters(), 0.01)
    for _ in range(40):
        optimizer.zero_grad()
        head.loss(encoded, targets).sum().backward()
        optimizer.step()
    assert head.eval().decode(encoded)[0] == targets


def test_fast_emit_preserves_loss_and_scales_label_gradient():
    """With one frame and one token there is a single alignment: the token, then a blank."""
    head, frames = make_head_and_frames("transducer", 0, frame_count=1)
    encoded = Encoded(frames, torch.tensor([1]))
    baseline_loss = head.loss(encoded, [[3]])
    head.joiner.fast_emit = 0.5
    loss = head.loss(encoded, [[3]])
    states = head.project_states(head.predictor(torch.tensor([[0, 3]]))[0][0])
    log_probs = head.joiner(head.project_frames(frames[0]), states).log_softmax(-1)
    expected = torch.autograd.grad(-1.5 * log_probs[0, 3] - log_probs[1, 0], head.joiner.output.bias)
    torch.testing.assert_close(torch.autograd.grad(loss, head.joiner.output.bias), expected)
    assert loss == baseline_loss


@pytest.fixture
def transcribe_argv(tmp_path):
    path = write_wav(tmp_path / "a.wav", simulate_anechoic([40], RING, seconds=2)[0])
    return ["transcribe", path, "--array", "libricss", "--model", "an4", "--format", "text", "--out", tmp_path]


def test_transcribe_rejects_invalid_language_model(transcribe_argv, tmp_path, refused):
    assert "there is no file" in refused(*transcribe_argv, "--lm", tmp_path / "missing.arpa")
    assert "not an n-gram model" in refused(*transcribe_argv, "--lm", tmp_path / "a.wav")


def test_transcribe_applies_word_bonus(transcribe_argv, arpa_path, tmp_path):
    word_counts = {}
    for bonus in (0, 30):
        assert run_jointnet(*transcribe_argv, "--lm", arpa_path, "--word-bonus", bonus) == 0
        word_counts[bonus] = len((tmp_path / "a.txt").read_text("utf-8").split())
    assert word_counts[30] > word_counts[0]
