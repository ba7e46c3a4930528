"""One differentiable model from microphone array to words: localize, extract, recognize."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from pathlib import Path

    from jointnet.inference.model import InferenceModel
    from jointnet.recognize import Recognizer

__version__ = "0.1.0"


def load(path_or_name: str | Path, *, recognizer: bool = True) -> InferenceModel:
    """Load a bundle, a finished run, a Hugging Face repository or a shipped model, in evaluation mode.

    With `recognizer=False`, only the front end is loaded.
    """
    from jointnet.bundle import load_bundle  # Imported late, so that `jointnet --help` does not import torch.

    return load_bundle(path_or_name, with_recognizer=recognizer)


def load_recognizer(name: str | Path) -> Recognizer:
    """Load a pretrained recognizer by Hugging Face name or directory, or the recognizer of a jointnet model."""
    from jointnet import bundle

    return bundle.load_recognizer(name)
