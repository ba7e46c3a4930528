"""Text normalization, and tokenization into characters or subwords, both stored as a SentencePiece model."""

import io
import re
import unicodedata
from collections.abc import Iterable, Sequence
from typing import Literal

import sentencepiece as spm

from jointnet.utils.errors import UserError

BLANK = 0
UNKNOWN = 1
TokenKind = Literal["char", "bpe", "unigram"]
TYPOGRAPHY_TABLE = str.maketrans("\u2019\u200b", "' ", "\u00ad\u200e\u200f\u2060\ufeff")
"""Replaces the curly apostrophe and the zero-width space, and deletes the soft hyphen and other invisible marks."""
EVENT_TAG = re.compile(r"\[[^\]]*\]|<[^<>\s][^<>]*>|\{[^}]*\}|(?<!\()\([^\W\d]+(?:[ -][^\W\d]+)?\)|♪")
"""Parentheses mark an event only around one or two words, since longer asides are spoken."""


def _is_spoken(character: str) -> bool:
    category = unicodedata.category(character)
    return character in "'%&#@" or not (category.startswith("P") or category == "Cc")


def normalize_text(text: str) -> str:
    """Lowercase `text`, collapse whitespace, and remove punctuation except % & # @ and word-internal apostrophes."""
    text = unicodedata.normalize("NFKC", text.translate(TYPOGRAPHY_TABLE)).lower()
    words = "".join(character if _is_spoken(character) else " " for character in text).split()
    return " ".join(filter(None, (word.strip("'") for word in words)))


def remove_event_tags(text: str) -> str:
    """Replace annotations of non-speech events, such as [noise], <unk> and (laughs), with a space."""
    return EVENT_TAG.sub(" ", text)


def normalize_target(text: str) -> str:
    """Normalize a transcript for use as a training target: `normalize_text` without event tags."""
    return normalize_text(remove_event_tags(text))


class Vocabulary:
    """Converts between text and a recognizer's token ids."""

    def encode(self, text: str) -> list[int]:
        raise NotImplementedError

    def find_missing_characters(self, text: str) -> list[str]:
        """Return the characters of `text` that the vocabulary cannot represent, sorted."""
        raise NotImplementedError

    def decode(self, tokens: Sequence[int]) -> str:
        raise NotImplementedError

    def starts_word(self, token: int) -> bool:
        raise NotImplementedError

    def list_token_texts(self) -> list[str]:
        """Return the text of every token, with a leading space if it starts a word."""
        raise NotImplementedError


class Tokenizer(Vocabulary):
    """A vocabulary learned from the training text. Token 0 is the blank; `serialized` is a SentencePiece model."""

    def __init__(self, serialized: bytes) -> None:
        self.serialized = serialized
        self._processor = spm.SentencePieceProcessor(model_proto=serialized)

    @classmethod
    def train(cls, texts: Iterable[str], kind: TokenKind = "char", size: int = 500) -> "Tokenizer":
        """Learn a vocabulary that covers every character of `texts`. `size` is the maximum token count for subwords."""
        sentences = sorted(filter(None, map(normalize_target, texts)))
        if not sentences:
            raise UserError("data.train: there is no text to train a recognizer on. Add a 'text' column.")
        min_size = len(set("".join(sentences)) | {" "}) + 2
        if kind != "char" and size < min_size:
            raise UserError(f"tokens.size={size} is too small for the characters of the text. Use at least {min_size}.")
        model_file = io.BytesIO()
        spm.SentencePieceTrainer.train(
            sentence_iterator=iter(sentences),
            model_writer=model_file,
            model_type=kind,
            vocab_size=min_size if kind == "char" else size,
            hard_vocab_limit=False,
            character_coverage=1.0,
            normalization_rule_name="identity",
            max_sentence_length=2**20,
            pad_id=BLANK,
            pad_piece="<blank>",
            unk_id=UNKNOWN,
            bos_id=-1,
            eos_id=-1,
            num_threads=1,
            minloglevel=2,
        )
        return cls(model_file.getvalue())

    def __len__(self) -> int:
        return self._processor.get_piece_size()

    @property
    def pieces(self) -> list[str]:
        return self._processor.id_to_piece(list(range(len(self))))

    def encode(self, text: str) -> list[int]:
        """Encode `text`. Characters outside the vocabulary become `UNKNOWN`."""
        return self._processor.encode(normalize_target(text))

    def find_missing_characters(self, text: str) -> list[str]:
        characters = set(normalize_target(text)) - {" "}
        return sorted(character for character in characters if self._processor.piece_to_id(character) == UNKNOWN)

    def decode(self, tokens: Sequence[int]) -> str:
        return " ".join(self._processor.decode(list(tokens)).split())

    def starts_word(self, token: int) -> bool:
        return self._processor.id_to_piece(token).startswith("▁")

    def list_token_texts(self) -> list[str]:
        return ["", self._processor.decode([UNKNOWN]), *(piece.replace("▁", " ") for piece in self.pieces[2:])]
