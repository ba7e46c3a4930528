"""The recognizer that is trained from scratch: features, augmentation, a Conformer encoder and its heads."""

from typing import Annotated, Any, Literal

from pydantic import AfterValidator, Field, NonNegativeInt, PositiveInt
from torch import nn

from jointnet.io.audio import SAMPLE_RATE
from jointnet.layers import State, register
from jointnet.layers.registry import Spec, build_component, resolve_component
from jointnet.recognize.augment import SpecAugment
from jointnet.recognize.cepstra import Cepstra, GammatoneCepstra, Mfcc
from jointnet.recognize.conformer import Conformer
from jointnet.recognize.features import HOP_SAMPLES, Features, LogMel
from jointnet.recognize.interface import Encoded, Recognizer
from jointnet.recognize.plp import Plp, RastaPlp
from jointnet.recognize.pncc import Pncc
from jointnet.recognize.subsampling import SUBSAMPLING_FACTOR, Subsampling
from jointnet.recognize.tokens import Tokenizer
from jointnet.spatial import Signal
from jointnet.utils.errors import UserError

FeatureKind = Literal["log_mel", "mfcc", "plp", "rasta_plp", "pncc", "gammatone"]
CEPSTRA_CLASSES: dict[str, type[Cepstra]] = {
    "mfcc": Mfcc,
    "plp": Plp,
    "rasta_plp": RastaPlp,
    "pncc": Pncc,
    "gammatone": GammatoneCepstra,
}


def make_features(kind: FeatureKind, bands: int, cepstra: int = 13, deltas: int = 2, causal: bool = False) -> Features:
    """Make a feature extractor with `bands` filters. `cepstra` and `deltas` do not apply to `log_mel`."""
    if kind == "log_mel":
        return LogMel(bands, causal)
    if cepstra > bands:
        raise UserError(
            f"model.recognizer.cepstra={cepstra} exceeds model.recognizer.mels={bands}. Set cepstra to at most {bands}."
        )
    return CEPSTRA_CLASSES[kind](bands, cepstra, deltas, causal)


def _resolve_heads(heads: tuple[Any, ...]) -> tuple[Spec, ...]:
    return tuple(resolve_component("head", head, f"head {index}") for index, head in enumerate(heads))


Heads = Annotated[tuple[Spec | str, ...], Field(min_length=1, validate_default=True), AfterValidator(_resolve_heads)]


@register("recognizer", "conformer")
class ConformerRecognizer(Recognizer):
    """An encoder frame lasts 40 ms. With `chunk` (in encoder frames) it is causal, and accepts whole chunks per call.

    `kernel=0` removes the convolution modules, which makes the encoder a Transformer. `checkpointing` saves training
    memory by recomputing every encoder layer in the backward pass. The `features` use `mels` bands; all kinds except
    `log_mel` are `cepstra` coefficients with `deltas` orders of derivatives.
    """

    frame_seconds = SUBSAMPLING_FACTOR * HOP_SAMPLES / SAMPLE_RATE

    def __init__(
        self,
        width: PositiveInt = 144,
        layers: PositiveInt = 8,
        attention_heads: PositiveInt = 4,
        kernel: NonNegativeInt = 15,
        expansion: PositiveInt = 4,
        mels: PositiveInt = 64,
        channels: Annotated[int, Field(ge=2)] = 32,
        chunk: PositiveInt | None = None,
        left_chunks: NonNegativeInt = 4,
        heads: Heads = ("ctc",),
        dropout: Annotated[float, Field(ge=0, lt=1)] = 0.1,
        augment: SpecAugment | None = SpecAugment(),
        checkpointing: bool = False,
        features: FeatureKind = "log_mel",
        cepstra: PositiveInt = 13,
        deltas: Annotated[int, Field(ge=0, le=3)] = 2,
        *,
        tokenizer: Tokenizer,
    ) -> None:
        super().__init__()
        self.tokenizer = tokenizer
        self.augment = augment
        if chunk is not None:
            self.lookahead = chunk * self.frame_seconds
        self.features = make_features(features, mels, cepstra, deltas, causal=chunk is not None)
        self.subsampling = Subsampling(self.features.size, channels, width)
        self.encoder = Conformer(
            width, layers, attention_heads, kernel, expansion, dropout, chunk, left_chunks, checkpointing
        )
        self.heads = nn.ModuleDict(
            {
                head["name"]: build_component("head", head, inputs=width, vocabulary=len(tokenizer))
                for head in _resolve_heads(heads)
            }
        )
        self.carries_state = self.decoder.carries_state

    def forward(self, signal: Signal, state: State = None) -> tuple[Encoded, State]:
        feature_state, subsampling_state, encoder_state = state or (None, None, None)
        augment = self.augment if self.training else None
        warps = None if augment is None else augment.sample_warps(len(signal.lengths))
        features, lengths, feature_state = self.features(signal, feature_state, warps)
        if augment is not None:
            features = augment(features, lengths)
        hidden, lengths, subsampling_state = self.subsampling(features, lengths, subsampling_state)
        hidden, encoder_state = self.encoder(hidden, lengths, encoder_state)
        state = None if encoder_state is None else (feature_state, subsampling_state, encoder_state)
        return Encoded(hidden, lengths), state
