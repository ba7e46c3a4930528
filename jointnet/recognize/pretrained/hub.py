"""Loading a Transformers model by name or directory, from safetensors only and without remote code."""

from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoFeatureExtractor, AutoModelForCTC, AutoModelForSpeechSeq2Seq, AutoTokenizer

from jointnet.io.audio import SAMPLE_RATE
from jointnet.io.hub_cache import HubError, download_hub_file, find_cached_file, is_commit_hash
from jointnet.recognize.pretrained.backend import Backend
from jointnet.recognize.pretrained.ctc_models import Parakeet, Wav2Vec2
from jointnet.recognize.pretrained.whisper import Whisper
from jointnet.utils.errors import UserError, format_truncated_list

BACKEND_CLASSES: dict[str, Any] = {"parakeet_ctc": Parakeet, "wav2vec2": Wav2Vec2, "whisper": Whisper}
CONFIG_FILENAME = "config.json"
TRAINING_ONLY_WEIGHT = "masked_spec_embed"


def _make_load_error(source: str, revision: str | None, cause: str) -> UserError:
    if Path(source).is_dir():
        hint = "Save a model there with its processor, as safetensors"
    elif _is_path(source):
        hint = "Restore the directory, or name another recognizer"
    else:
        revision_option = f" --revision {revision}" if revision else ""
        hint = (
            f"Check the name and the network, or run 'hf download {source}{revision_option} --cache-dir DIR' on "
            "another machine, copy DIR here and set HF_HUB_CACHE=DIR"
        )
    return UserError(
        f"recognizer {source}: could not be loaded ({cause}). {hint}. "
        "'transcribe --recognizer none' gives directions and audio without it."
    )


def _is_path(source: str) -> bool:
    return Path(source).is_absolute() or source.startswith(".")


def open_backend(source: str, revision: str | None, language: str) -> tuple[Backend, str | None]:
    """Return the back end and, for a hub model, its commit hash.

    A cached commit needs no request. For any other revision, the cache is used after one failed request.
    """
    if Path(source).is_dir():
        return _load_backend(source, revision, language), revision
    if _is_path(source):
        raise _make_load_error(source, revision, "there is no such directory")
    if is_commit_hash(revision) and (config_path := find_cached_file(source, CONFIG_FILENAME, revision)):
        with suppress(UserError):  # The snapshot may be incomplete.
            return _load_backend(source, revision, language, config_path.parent), revision
    try:
        commit = download_hub_file(source, CONFIG_FILENAME, revision).parent.name
    except HubError as error:
        if (config_path := find_cached_file(source, CONFIG_FILENAME, revision)) is None:
            raise _make_load_error(source, revision, str(error)) from None
        return _load_backend(source, revision, language, config_path.parent), config_path.parent.name
    return _load_backend(source, commit, language), commit


def _load_backend(source: str, revision: str | None, language: str, snapshot_directory: Path | None = None) -> Backend:
    """A cached snapshot is loaded by path: by name, Transformers sends requests even with `local_files_only`."""
    location = str(snapshot_directory or source)
    options: dict[str, Any] = {"revision": revision, "trust_remote_code": False}
    try:
        model_type = AutoConfig.from_pretrained(location, **options).model_type
        if (backend_class := BACKEND_CLASSES.get(model_type)) is None:
            raise UserError(f"recognizer {source}: is a '{model_type}'. Name one of: {', '.join(BACKEND_CLASSES)}.")
        feature_extractor = AutoFeatureExtractor.from_pretrained(location, **options)
        tokenizer = AutoTokenizer.from_pretrained(location, **options)
        network_class = AutoModelForSpeechSeq2Seq if backend_class is Whisper else AutoModelForCTC
        network, loading_info = network_class.from_pretrained(
            location, dtype=torch.float32, use_safetensors=True, output_loading_info=True, **options
        )
    except UserError:
        raise
    except Exception as error:  # The hub, its HTTP client and safetensors raise unrelated classes.
        raise _make_load_error(source, revision, str(error).strip().partition("\n")[0].rstrip(".")) from None
    if missing_keys := sorted(key for key in loading_info["missing_keys"] if TRAINING_ONLY_WEIGHT not in key):
        raise UserError(
            f"recognizer {source}: has no weights for {format_truncated_list(missing_keys, 2)}. "
            "Name a fine-tuned model."
        )
    if (sample_rate := feature_extractor.sampling_rate) != SAMPLE_RATE:
        raise UserError(f"recognizer {source}: takes audio at {sample_rate} Hz. Name one for 16 kHz.")
    extra_arguments = [language] if backend_class is Whisper else []
    return backend_class(network, feature_extractor, tokenizer, *extra_arguments)
