"""The parts of beam search that all heads share: settings, hypotheses, and shallow fusion with an n-gram model."""

import math
from collections.abc import Iterable
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import NonNegativeFloat, PositiveInt

from jointnet.recognize.tokens import Vocabulary, normalize_text
from jointnet.recognize.words import Emission
from jointnet.utils.errors import UserError
from jointnet.utils.validation import Settings

DEFAULT_LM_BEAM_SIZE = 8
PRUNING_MARGIN = 12.0
"""Tokens and hypotheses whose score is more than this many nats below the best are pruned."""


class Search(Settings):
    beam: PositiveInt | None = None
    """The beam size. The default is greedy decoding, or 8 with an `lm`."""
    lm: str | None = None
    """The path of a word n-gram model in ARPA or KenLM format, in lower or upper case."""
    lm_weight: NonNegativeFloat = 0.5
    word_bonus: float = 0.0

    @property
    def size(self) -> int:
        """The effective beam size."""
        return self.beam or (DEFAULT_LM_BEAM_SIZE if self.lm else 1)

    def check(self) -> None:
        """Load the language model now, so that an invalid `lm` is reported before any audio is processed."""
        if self.lm is not None:
            load_language_model(self.lm)


@lru_cache(maxsize=1)
def load_language_model(path: str) -> Any:
    try:
        import kenlm
    except ImportError:
        raise UserError("search.lm: an n-gram model requires KenLM. Install jointnet's extra 'lm'.") from None
    if not Path(path).is_file():
        raise UserError(f"search.lm: there is no file {path}. Check the path.")
    config = kenlm.Config()
    config.show_progress = False
    config.arpa_complain = kenlm.ARPALoadComplain.NONE
    try:
        return kenlm.Model(path, config)
    except (OSError, UnicodeDecodeError):  # KenLM's message quotes the file's content, which may not be UTF-8.
        raise UserError(f"search.lm: {path} is not an n-gram model. Specify an ARPA or KenLM file.") from None


class Hypothesis(NamedTuple):
    tokens: tuple[int, ...] = ()
    emissions: tuple[Emission, ...] = ()
    acoustic: float = 0.0
    """The log-probability of `tokens` under the recognizer."""
    language: float = 0.0
    """The weighted language-model score of `words`, plus the word bonuses."""
    words: tuple[str, ...] = ()
    """The completed words, which are those before the token at index `word_start`."""
    word_start: int = 0

    @property
    def score(self) -> float:
        return self.acoustic + self.language


class Beam:
    """Extends and ranks hypotheses. The language model scores a word when the next one starts or the sentence ends."""

    def __init__(self, search: Search, vocabulary: Vocabulary) -> None:
        self.size = search.size
        self._search = search
        self._vocabulary = vocabulary
        self._lm = None if search.lm is None else load_language_model(search.lm)
        self._scores_words = search.lm is not None or search.word_bonus != 0
        self._starts_word = lru_cache(maxsize=None)(vocabulary.starts_word)

    def _compute_lm_score(self, words: tuple[str, ...], at_end: bool) -> float:
        """Compute the weighted log-probability of the last word, or if `at_end` of the end of the sentence."""
        if self._lm is None:
            return 0.0
        ngram = [word if word in self._lm else word.upper() for word in words[-self._lm.order :]]
        scores = self._lm.full_scores(" ".join(ngram), bos=len(ngram) == len(words), eos=at_end)
        return self._search.lm_weight * math.log(10) * list(scores)[-1][0]

    def _complete_word(self, hypothesis: Hypothesis) -> Hypothesis:
        words = hypothesis.words
        lm_score = hypothesis.language
        for word in normalize_text(self._vocabulary.decode(hypothesis.tokens[hypothesis.word_start :])).split():
            words += (word,)
            lm_score += self._compute_lm_score(words, at_end=False) + self._search.word_bonus
        return hypothesis._replace(words=words, language=lm_score, word_start=len(hypothesis.tokens))

    def extend(self, hypothesis: Hypothesis, token: int, frame: int, log_prob: float) -> Hypothesis:
        if self._scores_words and self._starts_word(token):
            hypothesis = self._complete_word(hypothesis)
        return hypothesis._replace(
            tokens=(*hypothesis.tokens, token),
            emissions=(*hypothesis.emissions, Emission(token, frame, frame + 1, math.exp(log_prob))),
            acoustic=hypothesis.acoustic + log_prob,
        )

    def finish(self, hypothesis: Hypothesis) -> Hypothesis:
        """Add the scores of the last word and of the end of the sentence."""
        if not self._scores_words:
            return hypothesis
        completed = self._complete_word(hypothesis)
        return completed._replace(language=completed.language + self._compute_lm_score(completed.words, at_end=True))

    def prune(self, hypotheses: Iterable[Hypothesis]) -> list[Hypothesis]:
        """Return the `size` best hypotheses, by descending score."""
        return sorted(hypotheses, key=lambda hypothesis: -hypothesis.score)[: self.size]

    def select_best(self, hypotheses: Iterable[Hypothesis]) -> list[Emission]:
        return list(self.prune(map(self.finish, hypotheses))[0].emissions)


def _log_add_exp(first: float, second: float) -> float:
    larger = max(first, second)
    smaller = min(first, second)
    return larger if smaller == -math.inf else larger + math.log1p(math.exp(smaller - larger))


def merge_hypothesis(hypotheses: dict[tuple[int, ...], Hypothesis], hypothesis: Hypothesis) -> None:
    """Insert `hypothesis`. If its tokens are present, sum the probabilities and keep the more probable alignment."""
    if (existing := hypotheses.get(hypothesis.tokens)) is not None:
        best = hypothesis if hypothesis.acoustic > existing.acoustic else existing
        hypothesis = best._replace(acoustic=_log_add_exp(existing.acoustic, hypothesis.acoustic))
    hypotheses[hypothesis.tokens] = hypothesis
