"""Speech recognizers, which map a mono stream to text."""

from jointnet.recognize.attention import AttentionHead
from jointnet.recognize.ctc import CtcHead
from jointnet.recognize.interface import Encoded, Head, Recognizer
from jointnet.recognize.pretrained import PretrainedRecognizer, SpeechBrainRecognizer
from jointnet.recognize.recognizer import ConformerRecognizer, make_features
from jointnet.recognize.search import Search
from jointnet.recognize.tokens import Tokenizer, Vocabulary, normalize_text
from jointnet.recognize.transducer import TransducerHead
from jointnet.recognize.words import Emission, Word

__all__ = [
    "AttentionHead",
    "ConformerRecognizer",
    "CtcHead",
    "Emission",
    "Encoded",
    "Head",
    "PretrainedRecognizer",
    "Recognizer",
    "Search",
    "SpeechBrainRecognizer",
    "Tokenizer",
    "TransducerHead",
    "Vocabulary",
    "Word",
    "make_features",
    "normalize_text",
]
