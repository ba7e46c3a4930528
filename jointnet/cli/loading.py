"""Loading the model that the `--model` and `--recognizer` options name."""

from typing import TYPE_CHECKING

import jointnet

if TYPE_CHECKING:
    from jointnet.inference.model import InferenceModel
    from jointnet.recognize import Recognizer, Search


def load_named_recognizer(name: str) -> "Recognizer | None":
    return None if name == "none" else jointnet.load_recognizer(name)


def load_model(name: str, recognizer_name: str | None, search: "Search") -> "InferenceModel":
    """Load a model onto the default device, decoding with `search`.

    A `recognizer_name` replaces the model's recognizer, which is then never opened, so it may be unavailable.
    """
    import torch

    search.check()
    model = jointnet.load(name, recognizer=recognizer_name is None)
    if recognizer_name is not None:
        model.recognizer = load_named_recognizer(recognizer_name)
    if model.recognizer is not None:
        model.recognizer.search = search
    return model.to("cuda" if torch.cuda.is_available() else "cpu")
