"""A SpeechBrain model from a local directory, run through its own features, encoder and CTC layer."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from jointnet.io.audio import SAMPLE_RATE
from jointnet.recognize.ctc import Ctc
from jointnet.recognize.interface import Encoded
from jointnet.recognize.pretrained.backend import Backend, ExternalCtcVocabulary, encode_without_padding
from jointnet.utils.errors import UserError

HYPERPARAMETERS_FILENAME = "hyperparams.yaml"


def _make_vocabulary(tokenizer: Any, blank_id: int) -> ExternalCtcVocabulary:
    """Wrap a SentencePiece processor or a character-level `CTCTextEncoder`."""
    if hasattr(tokenizer, "id_to_piece"):
        pieces = tokenizer.id_to_piece(list(range(len(tokenizer))))
        return ExternalCtcVocabulary(pieces, tokenizer.encode, blank_id, tokenizer.unk_id())

    def tokenize(text: str) -> list[int]:
        return [tokenizer.lab2ind.get(character, -1) for character in text]

    labels = [tokenizer.ind2lab[index] for index in range(len(tokenizer.ind2lab))]
    return ExternalCtcVocabulary(labels, tokenize, blank_id, unknown_id=-1)


class SpeechBrain(Backend):
    network: nn.ModuleDict
    vocabulary: ExternalCtcVocabulary

    def __init__(self, directory: Path) -> None:
        super().__init__()
        prefix = f"recognizer {directory}"
        if not (directory / HYPERPARAMETERS_FILENAME).is_file():
            raise UserError(
                f"{prefix}: {HYPERPARAMETERS_FILENAME} is missing. Specify the directory of a SpeechBrain model."
            )
        try:
            from speechbrain.inference.interfaces import Pretrained
        except ImportError:
            raise UserError(f"{prefix}: requires SpeechBrain. Install jointnet's extra 'speechbrain'.") from None
        try:
            model = Pretrained.from_hparams(str(directory), run_opts={"device": "cpu"})
            hparams = model.hparams
            self.network = nn.ModuleDict({"encoder": model.mods.encoder})
            self.vocabulary = _make_vocabulary(hparams.tokenizer, getattr(hparams, "blank_index", 0))
        except Exception as error:  # The YAML file executes arbitrary code, which may raise any exception.
            raise UserError(f"{prefix}: could not be loaded ({error!r}). Check that SpeechBrain loads it.") from None
        if getattr(hparams, "sample_rate", SAMPLE_RATE) != SAMPLE_RATE:
            raise UserError(f"{prefix}: sample_rate={hparams.sample_rate} is not supported. Use a 16 kHz model.")
        ctc_layer = getattr(hparams, "ctc_lin", None)
        if ctc_layer is not None and ctc_layer not in set(self.network.modules()):
            self.network["ctc"] = ctc_layer
        self.heads = nn.ModuleDict({"ctc": Ctc()})
        self.eval()
        with torch.no_grad():  # Probe the output width and the frame rate.
            one_second = self._compute_logits(torch.randn(1, SAMPLE_RATE))
            three_seconds = self._compute_logits(torch.randn(1, 3 * SAMPLE_RATE))
        if one_second.shape[-1] != len(self.vocabulary):
            raise UserError(
                f"{prefix}: has no CTC layer. Use a model that defines 'ctc_lin' in {HYPERPARAMETERS_FILENAME}."
            )
        self.frame_seconds = 2 / (three_seconds.shape[1] - one_second.shape[1])

    @property
    def layers(self) -> Sequence[nn.Module]:
        """The encoder's longest `ModuleList`, or its children with parameters if there are more of those."""
        encoder = self.network["encoder"]
        children = [child for child in encoder.children() if list(child.parameters())]
        module_lists = [list(module) for module in encoder.modules() if isinstance(module, nn.ModuleList)]
        return max([children, *module_lists], key=len)

    def _compute_logits(self, waveform: Tensor) -> Tensor:
        with torch.backends.cudnn.flags(enabled=False):  # cuDNN's RNNs have no backward pass in evaluation mode.
            hidden = self.network["encoder"](waveform, waveform.new_ones(len(waveform)))
        return self.vocabulary.move_blank_to_front(self.network["ctc"](hidden) if "ctc" in self.network else hidden)

    def forward(self, waveform: Tensor, lengths: Tensor) -> Encoded:
        return encode_without_padding(self._compute_logits, waveform, lengths)
