import pytest
from hypothesis import given
from hypothesis import strategies as st

from jointnet.recognize import Tokenizer, normalize_text
from jointnet.recognize.tokens import UNKNOWN

TEXTS = ["The kettle's warm.", "Nobody locked the gate", "Grüße, мир 你好"]


@pytest.mark.parametrize("kind", ["char", "bpe", "unigram"])
def test_tokenizer_round_trips_any_script(kind):
    tokenizer = Tokenizer(Tokenizer.train(TEXTS, kind, 60).serialized)
    decoded = [tokenizer.decode(tokenizer.encode(text)) for text in TEXTS]
    assert decoded == ["the kettle's warm", "nobody locked the gate", "grüße мир 你好"]
    assert (max(map(len, tokenizer.pieces[2:])) == 1) == (kind == "char")


def test_tokenizer_reports_characters_outside_vocabulary():
    tokenizer = Tokenizer.train(TEXTS)
    assert UNKNOWN in tokenizer.encode("the 7 zebras")
    assert tokenizer.find_missing_characters("the 7 zebras") == ["7", "z"]


@pytest.mark.parametrize("tag", ["[noise]", "<UNK>", "{cough}", "(door slams)", "♪"])
def test_tokenizer_ignores_event_tags(tag):
    text = f"a {tag} b"
    tokenizer = Tokenizer.train([text])
    assert tokenizer.pieces == Tokenizer.train(["a b"]).pieces
    assert tokenizer.decode(tokenizer.encode(text)) == "a b"
    assert tokenizer.find_missing_characters(text) == []


def test_normalize_text_handles_typographic_punctuation():
    assert normalize_text("\u201cIt\u2019s 5%,\u201d she\u00a0said\u2014'TWICE'.\x00") == "it's 5% she said twice"


def test_normalize_text_removes_invisible_marks():
    assert normalize_text("\ufeffSepa\u00adrate\u200bwords\u200e") == "separate words"


@given(st.text())
def test_normalize_text_returns_lower_case_with_single_spaces(text):
    normalized = normalize_text(text)
    assert normalized == " ".join(normalized.split()) == normalized.lower()
