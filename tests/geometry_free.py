"""A small untrained model with the stages of the `conversation` model."""

import torch

from jointnet.inference.model import InferenceModel
from jointnet.model import Description
from jointnet.recognize import Tokenizer

FRONT_END = {
    "localizer": {"name": "spatial_vad", "talkers": 2, "anchors": 4, "rounds": 2, "width": 8, "block_width": 8},
    "extractors": [
        {"name": "guided_mask_network", "width": 8, "layers": 1},
        "guided_mvdr",
        {"name": "speaker_encoder", "width": 8},
    ],
}
RECOGNIZER = {"name": "conformer", "width": 16, "layers": 1, "mels": 16, "channels": 4}


def build_geometry_free_model(recognizer=False):
    """Its biases make both slots active in every block."""
    description = Description(**FRONT_END, recognizer=RECOGNIZER if recognizer else None)
    model = InferenceModel(description, Tokenizer.train(["left right"]))
    with torch.no_grad():
        model.localizer.rounds[-1].decode.bias.fill_(3)
        model.localizer.merger.presence[-1].bias.fill_(5)
    return model.eval()
