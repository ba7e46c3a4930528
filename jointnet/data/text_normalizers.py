"""The text normalizers for scoring, by name. A normalizer is applied to references and hypotheses alike."""

import re
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Annotated, Any

from pydantic import AfterValidator

from jointnet.recognize.tokens import normalize_text, remove_event_tags
from jointnet.utils.errors import UserError, suggest_closest_name
from jointnet.utils.validation import read_json

DEFAULT_NORMALIZER = "standard"

BRACKETED_TAG = r"[<\[][^>\]]*[>\]]"

NUMERAL_RULES = {
    r"(?<=\d),(?=\d{3}(?!\d))": "",
    r"\$(\d+)\.(\d\d)\b(?! [mb]illion)": r"$\1 \2 cents",
    r"\$1\b(?![.]\d| [mb]illion)": "1 dollar",
    r"\$(\d+(?:\.\d+)?(?: [mb]illion)?)": r"\1 dollars",
    r"(?<=\d)\.(?=\d)": " point ",
    r"(?<=\d) ?%": " percent",
    r"(?<=[a-z])(?=\d)|(?<=\d)(?=[a-z])(?!(?:st|nd|rd|th|s)\b)": " ",
}
"""These leave every numeral as a word of digits alone, or of digits and an ordinal or plural suffix."""

WHISPER_SPELLINGS = {
    "repo_id": "openai/whisper-tiny",
    "filename": "normalizer.json",
    "revision": "169d4a4341b33bc18d8881c4b69c2e104e1cc0af",
}
"""Whisper's table of British and American spellings. With a pinned revision, a cached copy needs no network."""

CHIME7_FILLERS = {
    variant: filler
    for filler, variants in {"hmmm": "hm hmm mhm mmh mmm", "ummm": "uhm um umm umh ummh", "uhhh": "uh uhh"}.items()
    for variant in variants.split()
}
CHIME8_RULES = {
    r"(?<!\S)shan't(?!\S)": "shall not",
    r"(?<!\S)han't(?!\S)": "has not",
    r"(?<!\S)ain't(?!\S)": "ain not",
    "’": "'",
    r"\b(?:hm+|mhm|mm+|m+h|uh?m+)\b": "hmm",
    r"\b(?:a+h+|ha+)\b": "ah",
    r"[.?!]+(?!\S)": "",
    r"\b(?:o+h+|h+o+)\b": "oh",
    r"\b(?:u+h+|h+u+h*)\b": "uh",
    r"\bwi[-\s]fi\b": "wifi",
    r"\bgoin\b": "going",
    r"\bokay\b": "ok",
    r"\bsetup\b": "set up",
    r"\beveryday\b": "every day",
}
"""What CHiME-8 applies before Whisper's own replacements."""
CHIME8_FILLER = r"\b(?:hmm|uh|ah|eh)\b"
CHIME8_MAX_PASSES = 5


def _collapse_whitespace(text: str) -> str:
    return " ".join(text.split())


def normalize_standard(text: str) -> str:
    """`normalize_text`, without event tags and with the symbols around numerals written as words."""
    text = remove_event_tags(text).lower()
    for pattern, replacement in NUMERAL_RULES.items():
        text = re.sub(pattern, replacement, text)
    return normalize_text(text)


@cache
def _import_whisper_normalizers() -> Any:
    from transformers.models.whisper import english_normalizer  # The import takes seconds.

    return english_normalizer


@cache
def load_number_parser() -> Any:
    """Whisper's converter of English number words to numerals."""
    return _import_whisper_normalizers().EnglishNumberNormalizer()


def spell_cardinal(number: int, conjunction: str = "") -> str:
    """365 as 'three hundred sixty five', with `conjunction` after the hundreds."""
    import inflect  # The import takes seconds.

    return normalize_text(str(inflect.engine().number_to_words(str(number), andword=conjunction)))


def _build_whisper_normalizer() -> Any:
    from huggingface_hub import hf_hub_download

    try:
        path = hf_hub_download(**WHISPER_SPELLINGS)  # type: ignore[call-overload]
    except OSError as error:
        raise UserError(
            "normalizer: 'whisper' and 'chime8' need {filename} of {repo_id}, which is not cached and could not be "
            "downloaded. Run 'hf download {repo_id} {filename} --revision {revision}' with network access.".format(
                **WHISPER_SPELLINGS
            )
        ) from error
    return _import_whisper_normalizers().EnglishTextNormalizer(read_json(Path(path)))


_load_whisper_normalizer = cache(_build_whisper_normalizer)


def normalize_whisper(text: str) -> str:
    """Whisper's English normalizer (Radford et al., 2023, appendix C)."""
    return _collapse_whitespace(_load_whisper_normalizer()(text))


def normalize_whisper_basic(text: str) -> str:
    """Whisper's normalizer for languages other than English."""
    return _collapse_whitespace(_import_whisper_normalizers().BasicTextNormalizer()(text))


def normalize_chime4(text: str) -> str:
    """The words of Kaldi's WSJ normalization, without the symbols that no recognizer writes.

    Noise marks and the unspoken part of a fragment are dropped. `%PERCENT` becomes PERCENT, as in Kaldi, and
    `&AMPERSAND`, `--DASH`, `<WORD>` and the spelled letter `A.` lose their symbols. A backtick is an apostrophe.
    """
    text = re.sub(r"\[[^\]]*\]", " ", re.sub("[`’]", "'", text.upper()))
    words = re.sub(r"\(\w+\)(?=-)|(?<=-)\(\w+\)|[^\w\s'-]", "", text).split()
    return " ".join(word.strip("-") for word in words if word.strip("-'"))


def normalize_chime6(text: str) -> str:
    """The CHiME-6 baseline's: Kaldi's data preparation, and then its `wer_output_filter`."""
    from lhotse.recipes.utils import normalize_text_chime6

    words = normalize_text_chime6(text.replace('"', ""), "kaldi").split()
    return re.sub(r"\b(?:mhm|mmm?)\b", "hmm", " ".join(word for word in words if not re.search(r"\[.*\]", word)))


def normalize_chime7(text: str) -> str:
    """The CHiME-7 DASR scoring rules, as chime-utils has them under the name `chime7`."""
    from lhotse.recipes.utils import normalize_text_chime6

    words = re.sub(BRACKETED_TAG, "", normalize_text_chime6(text, "kaldi")).replace('"', " ").replace("’", "'").split()
    return " ".join(CHIME7_FILLERS.get(word, word) for word in words)


def _spell_chime8_numeral(word: str) -> str:
    """Integers up to 1000, and the ordinals and plurals of single number words. Other numerals stay."""
    if not word[0].isdecimal():
        return word
    if not word.isdecimal():
        suffixed_words = load_number_parser().ones_suffixed | load_number_parser().tens_suffixed
        return {f"{value}{suffix}": name for name, (value, suffix) in suffixed_words.items()}.get(word, word)
    number = 1000 if word == "000" else int(word)
    if number > 1000:
        return word
    return {100: "hundred", 1000: "thousand"}.get(number) or spell_cardinal(number)


def _spell_chime8_numerals(text: str) -> str:
    text = re.sub(r"\$(\d+(?:\.\d+)?)|(\d+(?:\.\d+)?)\$", r"\1\2 dollars", text)
    return " ".join(map(_spell_chime8_numeral, re.sub(r"(?<=\d)%", " percent", text).split()))


@cache
def _load_chime8_normalizer() -> Any:
    normalizer = _build_whisper_normalizer()
    normalizer.ignore_patterns = "(?!)"  # Matches nothing: the fillers are unified first and removed last.
    normalizer.replacers = CHIME8_RULES | normalizer.replacers
    normalizer.standardize_numbers = _spell_chime8_numerals
    return normalizer


def normalize_chime8(text: str) -> str:
    """The CHiME-8 DASR scoring rules: Whisper's, but with numerals spelled out, repeated until the text is stable."""
    for _ in range(CHIME8_MAX_PASSES):
        previous_text = text
        text = _collapse_whitespace(re.sub(CHIME8_FILLER, "", _load_chime8_normalizer()(text)))
        if text == previous_text:
            break
    return text


def normalize_ami(text: str) -> str:
    """Lhotse's implementation of the rules of Kaldi's AMI recipe."""
    from lhotse.recipes.utils import normalize_text_ami

    return normalize_text_ami(text, "kaldi")


NORMALIZERS: dict[str, Callable[[str], str]] = {
    "standard": normalize_standard,
    "basic": normalize_text,
    "whisper": normalize_whisper,
    "whisper_basic": normalize_whisper_basic,
    "libricss": normalize_text,
    "chime4": normalize_chime4,
    "chime6": normalize_chime6,
    "chime7": normalize_chime7,
    "chime8": normalize_chime8,
    "ami": normalize_ami,
}


def _validate_normalizer_name(name: str) -> str:
    if name not in NORMALIZERS:
        raise ValueError(f"unknown normalizer '{name}'. {suggest_closest_name(name, NORMALIZERS)}")
    return name


NormalizerName = Annotated[str, AfterValidator(_validate_normalizer_name)]
