"""Loading a recognizer by name."""

from pathlib import Path

from jointnet.bundle.resolution import resolve_model
from jointnet.bundle.serialization import load_bundle
from jointnet.recognize import PretrainedRecognizer, Recognizer, SpeechBrainRecognizer
from jointnet.recognize.pretrained.recognizer import DEFAULT_SOURCE
from jointnet.recognize.pretrained.speechbrain_model import HYPERPARAMETERS_FILENAME
from jointnet.utils.errors import UserError, suggest_closest_name
from jointnet.utils.resources import list_shipped_models

SHORT_NAMES = {
    "parakeet": DEFAULT_SOURCE,
    "wav2vec2": "facebook/wav2vec2-base-960h",
    "whisper": "openai/whisper-small",
}


def load_recognizer(name: str | Path) -> Recognizer:
    """Load a jointnet model's recognizer, or a pretrained one by directory, Hugging Face name or short name."""
    directory = Path(name)
    name = str(name)
    if (directory / HYPERPARAMETERS_FILENAME).is_file():
        return SpeechBrainRecognizer(name).eval()
    if resolve_model(name).kind in ("bundle", "checkpoint"):
        if (recognizer := load_bundle(name).recognizer) is None:
            raise UserError(f"recognizer {name}: that model has no recognizer. Name one that has, or 'none'.")
        return recognizer
    if name in SHORT_NAMES and not (directory / "config.json").is_file():
        return PretrainedRecognizer(SHORT_NAMES[name]).eval()
    if not directory.is_dir() and "/" not in name:
        hint = suggest_closest_name(name, ["none", *SHORT_NAMES, *list_shipped_models()])
        raise UserError(f"recognizer {name}: not a directory, nor a Hugging Face name with a '/'. {hint}")
    return PretrainedRecognizer(name).eval()
