"""Scoring a number as correct whether it is written in digits or in English words.

A numeral has several readings ('150' is 'one fifty', 'one five oh' or 'one hundred and fifty'), so no normalizer of
one text can decide. The hypothesis is rewritten in the reference's notation instead, as with sclite's alternations.
The reference never changes, so that all models are scored on the same words.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from jointnet.data.text_normalizers import load_number_parser, spell_cardinal
from jointnet.evaluate.edit_distance import compute_edit_distance

MAX_NUMBER_WORDS = 24
MAX_CARDINAL_DIGITS = 15
DIGIT_NAMES = "zero one two three four five six seven eight nine".split()


def _is_numeral(words: Sequence[str]) -> bool:
    return len(words) == 1 and words[0][0].isdecimal()


def _find_numbers(words: Sequence[str], start: int) -> Iterator[tuple[Sequence[str], str]]:
    """Yield (span, numeral) for each span of `words` that begins at index `start` and denotes one number."""
    parser = load_number_parser()
    for end in range(start + 1, min(len(words), start + MAX_NUMBER_WORDS) + 1):
        span = words[start:end]
        if _is_numeral(span) or all(word.isdecimal() for word in span):
            yield span, "".join(span)
            continue
        spelling = ["one", *span[1:]] if span[0] == "a" else span
        if not parser.words.issuperset(spelling):
            return
        is_article = span[0] == "a" and (len(span) == 1 or span[1] not in parser.multipliers)
        parsed = list(parser.process_words(list(spelling)))
        if _is_numeral(parsed) and not is_article:
            yield span, parsed[0]


def _list_readings(numeral: str) -> list[list[str]]:
    """The usual readings of an integer, so that a numeral with one wrong digit costs one error."""
    if not numeral.isdecimal():
        return []
    digits = [DIGIT_NAMES[int(digit)] for digit in numeral]
    readings = [digits, ["oh" if digit == "zero" else digit for digit in digits]]
    if len(numeral) <= MAX_CARDINAL_DIGITS:
        readings += [spell_cardinal(int(numeral), conjunction).split() for conjunction in ("", "and")]
    if len(numeral) in (3, 4):
        readings.append(f"{spell_cardinal(int(numeral[:-2]))} {spell_cardinal(int(numeral[-2:]))}".split())
    return readings


def match_numerals(hypothesis: str, references: Sequence[str]) -> str:
    """Rewrite each number of `hypothesis` in the notation that is closest to one of `references`.

    All texts are normalized already. Number words are never exchanged for other number words.
    """
    if not any(character.isdecimal() for text in (hypothesis, *references) for character in text):
        return hypothesis
    reference_words = [reference.split() for reference in references]
    reference_spans = defaultdict(set)
    for words in reference_words:
        for start in range(len(words)):
            for span, numeral in _find_numbers(words, start):
                reference_spans[numeral].add(tuple(span))

    def compute_distance(words: list[str]) -> int:
        """The least errors that a reference has with `words`, less those that it has with no hypothesis."""
        distances = (compute_edit_distance(reference, words) - len(reference) for reference in reference_words)
        return min(distances, default=0)

    words = hypothesis.split()
    index = 0
    while index < len(words):
        alternatives = [words]
        for span, numeral in _find_numbers(words, index):
            notations = [list(notation) for notation in sorted(reference_spans[numeral])]
            if _is_numeral(span):
                notations += _list_readings(numeral)
            else:
                notations = list(filter(_is_numeral, notations))
            alternatives += [[*words[:index], *notation, *words[index + len(span) :]] for notation in notations]
        if len(alternatives) > 1:
            words = min(alternatives, key=compute_distance)
        index += 1
    return " ".join(words)
