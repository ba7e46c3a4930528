import pytest
import torch

from jointnet.bundle import save_bundle
from jointnet.model import Description, JointModel
from jointnet.recognize import Tokenizer


@pytest.fixture
def make_model():
    """Return a factory of small models with random weights."""
    description = Description(
        localizer={"name": "any_array", "width": 16, "layers": 1},
        recognizer={"name": "conformer", "width": 16, "layers": 1, "mels": 16, "channels": 4},
    )

    def make(seed):
        torch.manual_seed(seed)
        return JointModel(description, Tokenizer.train(["left right"]))

    return make


@pytest.fixture
def bundle(make_model, tmp_path):
    return save_bundle(make_model(0), tmp_path / "bundle")
