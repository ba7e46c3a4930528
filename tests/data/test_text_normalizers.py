import huggingface_hub
import pytest
from hypothesis import given
from hypothesis import strategies as st

from jointnet.data import text_normalizers
from jointnet.data.text_normalizers import NORMALIZERS
from jointnet.utils.errors import UserError


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("[noise] GO <unk> left{breath}", "go left"),
        ("(laughs) yes (door slams) ♪ [BLANK_AUDIO] <ST/>", "yes"),
        ("the dog (a very old terrier) ((barked))", "the dog a very old terrier barked"),
        ("a < b, c > d", "a < b c > d"),
        ("$1, $1,200 or $3.50", "1 dollar 1200 dollars or 3 dollars 50 cents"),
        ("$2.5 million, 5% of B12 on the 21st", "2 point 5 million dollars 5 percent of b 12 on the 21st"),
    ],
)
def test_standard_normalizer_drops_event_tags_and_isolates_numerals(text, expected):
    assert NORMALIZERS["standard"](text) == expected


@given(st.text("abcÄß ,.'-?!", max_size=40))
def test_standard_normalizer_equals_basic_without_tags_and_digits(text):
    assert NORMALIZERS["standard"](text) == NORMALIZERS["basic"](text)


@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        ("chime6", 'Mm, "okay" [inaudible 0:01:02.50] - mhm-ish hm mm-hmm', "hmm okay hmm-ish hm mmhmm"),
        ("chime7", 'Mm, hm "um"<unk> [laughs] uh uhhh it’s mmmm', "mm hmmm ummm uhhh uhhh it's mmmm"),
        ("chime7", "my name is [redacted]", ""),
        ("chime8", "Ohh, um, huh? Okay... we're goin' to the Wi-Fi setup", "oh ok we are going to the wifi set up"),
        ("chime8", "Dr. Lee shan't favour it (laughs)", "doctor lee shall not favor it"),
        ("chime8", "100 365 1,000 2024 1.5", "hundred three hundred sixty five thousand 2024 1.5"),
        ("chime8", "$20 50% 12th 90s 21st", "twenty dollars fifty percent twelfth nineties 21st"),
        ("whisper", "Um, Mr. Grey's got twenty-one colours [noise]", "mister gray has got 21 colors"),
        ("whisper_basic", "Ça, c'est <unk> 21!", "ça c est 21"),
    ],
)
def test_published_normalizers_apply_their_rules(name, text, expected):
    assert NORMALIZERS[name](text) == expected


def test_chime8_normalizer_leaves_whispers_unchanged():
    assert NORMALIZERS["chime8"]("okay 21") == "ok twenty one"
    assert NORMALIZERS["whisper"]("okay twenty one") == "okay 21"


def test_whisper_normalizer_names_the_download_command_when_offline(monkeypatch, tmp_path):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setitem(text_normalizers.WHISPER_SPELLINGS, "cache_dir", tmp_path)
    with pytest.raises(UserError, match=r"hf download openai/whisper-tiny normalizer\.json --revision"):
        text_normalizers._build_whisper_normalizer()
