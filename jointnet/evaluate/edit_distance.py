"""Levenshtein distance and alignment of token sequences."""

import kaldialign


def compute_edit_distance(reference: list[str], hypothesis: list[str]) -> int:
    """The fewest insertions, deletions and substitutions that turn `reference` into `hypothesis`."""
    if not (reference and hypothesis):
        return len(reference) + len(hypothesis)
    return kaldialign.edit_distance(reference, hypothesis)["total"]


def align_words(reference: str, hypothesis: str) -> list[tuple[str, str]]:
    """(reference word, hypothesis word) pairs of a minimal alignment, with "" for an insertion or a deletion."""
    return kaldialign.align(reference.split(), hypothesis.split(), "")
