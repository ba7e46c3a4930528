"""Saving and loading models."""

from jointnet.bundle.recognizers import load_recognizer
from jointnet.bundle.resolution import resolve_model
from jointnet.bundle.saving import check_bundle_directory, save_bundle
from jointnet.bundle.serialization import find_bundle, load_bundle

__all__ = ["check_bundle_directory", "find_bundle", "load_bundle", "load_recognizer", "resolve_model", "save_bundle"]
