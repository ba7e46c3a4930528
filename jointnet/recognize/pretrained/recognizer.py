"""Pretrained backends as recognizer stages: loaded lazily, and saved as a reference plus the fine-tuned weights."""

from pathlib import Path
from typing import Any

import torch
from pydantic import NonNegativeInt
from torch import Tensor, nn

from jointnet.layers import State, register
from jointnet.layers.linear import Linear, replace_linear_layers
from jointnet.recognize.interface import Encoded, Recognizer
from jointnet.recognize.pretrained.backend import Backend
from jointnet.recognize.tokens import Vocabulary
from jointnet.spatial import Signal
from jointnet.spatial.numerics import make_safe_denominator
from jointnet.utils.errors import UserError

DEFAULT_SOURCE = "nvidia/parakeet-ctc-0.6b"
TARGET_RMS = 0.05
"""Every stream is scaled to this RMS amplitude, which is typical of recorded speech."""
MAX_UNFROZEN_LR = 2e-5
MAX_LORA_LR = 3e-4


class _ExternalRecognizer(Recognizer):
    """The backend stays in evaluation mode during fine-tuning, so it applies no dropout and updates no statistics."""

    _device_marker: Tensor

    def __init__(self, source: str, unfreeze: int, lora: int) -> None:
        super().__init__()
        self.source = source
        self.unfreeze = unfreeze
        self.lora = lora
        self.max_lr = MAX_UNFROZEN_LR if unfreeze else MAX_LORA_LR
        self.opened: Backend | None = None
        self._trainable_names: set[str] = set()
        self.register_buffer("_device_marker", torch.empty(0), persistent=False)
        self.register_state_dict_post_hook(_drop_frozen_weights)
        self.register_load_state_dict_pre_hook(_insert_frozen_weights)
        if unfreeze or lora:
            self._configure_fine_tuning(self.backend)

    def _load_backend(self) -> Backend:
        raise NotImplementedError

    @property
    def backend(self) -> Backend:
        if self.opened is None:
            # Tensors created in inference mode cannot be used by autograd, and loading must not advance the RNG.
            with torch.inference_mode(False), torch.random.fork_rng([]):
                backend = self._load_backend()
                replace_linear_layers(backend)
                self.opened = backend.requires_grad_(False).eval().to(self._device_marker.device)
        return self.opened

    def _configure_fine_tuning(self, backend: Backend) -> None:
        layers = backend.layers
        if self.unfreeze > len(layers):
            raise UserError(
                f"model.recognizer.unfreeze={self.unfreeze} exceeds the {len(layers)} encoder layers of {self.source}."
            )
        frozen_layers = layers[: len(layers) - self.unfreeze]
        if self.lora and frozen_layers:
            from peft import LoraConfig, inject_adapter_in_model

            targets = {module for layer in frozen_layers for module in layer.modules() if type(module) is Linear}
            target_names = [name for name, module in backend.network.named_modules() if module in targets]
            config = LoraConfig(r=self.lora, lora_alpha=self.lora, target_modules=target_names)
            inject_adapter_in_model(config, backend.network)
        for layer in layers[len(frozen_layers) :]:
            layer.requires_grad_(True)
        self._trainable_names = {name for name, parameter in self.named_parameters() if parameter.requires_grad}
        backend.eval()

    def train(self, mode: bool = True) -> "_ExternalRecognizer":
        self.training = mode
        return self

    @property
    def tokenizer(self) -> Vocabulary:  # type: ignore[override]
        return self.backend.vocabulary

    @property
    def heads(self) -> nn.ModuleDict:  # type: ignore[override]
        return self.backend.heads

    @property
    def frame_seconds(self) -> float:  # type: ignore[override]
        return self.backend.frame_seconds

    def forward(self, signal: Signal, state: State = None) -> tuple[Encoded, State]:
        waveform = signal.waveform.float()
        sample_counts = signal.lengths.to(signal.device, non_blocking=True)
        gain = TARGET_RMS * make_safe_denominator(waveform.square().sum(-1) / sample_counts.clamp(min=1)).rsqrt()
        return self.backend(waveform * gain[:, None], signal.lengths), None


def _drop_frozen_weights(module: _ExternalRecognizer, state_dict: dict[str, Tensor], prefix: str, _: Any) -> None:
    for key in list(state_dict):
        if key.startswith(prefix) and key.removeprefix(prefix) not in module._trainable_names:
            del state_dict[key]


def _insert_frozen_weights(module: _ExternalRecognizer, state_dict: dict[str, Tensor], prefix: str, *_: Any) -> None:
    if module.opened is None:
        return
    for name, tensor in module.opened.state_dict(prefix="opened.").items():
        if name not in module._trainable_names:
            state_dict[prefix + name] = tensor


@register("recognizer", "pretrained")
class PretrainedRecognizer(_ExternalRecognizer):
    """Parakeet CTC, wav2vec 2.0 or Whisper, from a Hugging Face repository or a local directory.

    The model is frozen, except for the top `unfreeze` encoder layers and LoRA adapters of rank `lora` in the other
    encoder layers. `language` applies only to Whisper.
    """

    def __init__(
        self,
        source: str = DEFAULT_SOURCE,
        revision: str | None = None,
        unfreeze: NonNegativeInt = 0,
        lora: NonNegativeInt = 0,
        language: str = "en",
    ) -> None:
        self.revision = revision
        self.language = language
        super().__init__(source, unfreeze, lora)

    def _load_backend(self) -> Backend:
        from jointnet.recognize.pretrained.hub import open_backend  # Importing transformers takes seconds.

        backend, self.revision = open_backend(self.source, self.revision, self.language)
        return backend

    def get_pinned_settings(self) -> dict[str, Any]:
        if Path(self.source).is_dir():
            return {"source": str(Path(self.source).resolve())}
        if self.revision is None:
            _ = self.backend  # Loading resolves the revision.
        return {"revision": self.revision}


@register("recognizer", "speechbrain")
class SpeechBrainRecognizer(_ExternalRecognizer):
    """The CTC branch of a SpeechBrain model in a local directory. Loading executes the code in its hyperparams.yaml."""

    runs_code = True

    def __init__(self, source: str, unfreeze: NonNegativeInt = 0, lora: NonNegativeInt = 0) -> None:
        super().__init__(source, unfreeze, lora)

    def _load_backend(self) -> Backend:
        from jointnet.recognize.pretrained.speechbrain_model import SpeechBrain

        return SpeechBrain(Path(self.source))

    def get_pinned_settings(self) -> dict[str, Any]:
        return {"source": str(Path(self.source).resolve())}
