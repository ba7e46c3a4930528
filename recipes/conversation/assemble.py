"""Build a bundle of the model in model.yaml from parts of other models."""

import argparse
import sys
from pathlib import Path

sys.path.append(str(Path(__file__).resolve().parents[2]))

import yaml

import jointnet
from jointnet.bundle import save_bundle
from jointnet.model import Description, JointModel
from recipes.conversation.voices import compute_training_vectors, fit_projection, import_encoder

POST_FILTER_INDEX = 3
"""In this model, and in `any_array`."""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", help="the run to take the weights of; a missing post-filter comes from any_array")
    parser.add_argument("--voices", type=Path, nargs=2, metavar=("WHEEL", "TABLE"), help="Resemblyzer, and train.csv")
    parser.add_argument("--out", type=Path, required=True)
    arguments = parser.parse_args()
    description = yaml.safe_load(Path(__file__).with_name("model.yaml").read_text())["model"]
    if not arguments.voices:
        description |= {"extractors": description["extractors"][:-1], "recognizer": None, "passes": 1}
    model = JointModel(Description(**description))
    post_filter = jointnet.load("any_array", recognizer=False).extractors[POST_FILTER_INDEX]
    model.extractors[POST_FILTER_INDEX].load_state_dict(post_filter.state_dict())
    model.load_state_dict(model.state_dict() | jointnet.load(arguments.run).state_dict())
    if arguments.voices:
        wheel_path, table = arguments.voices
        encoder = import_encoder(wheel_path)
        fit_projection(encoder, compute_training_vectors(encoder, table))
        model.extractors[-1].load_state_dict(encoder.state_dict())
    save_bundle(model.half() if arguments.voices else model, arguments.out)


if __name__ == "__main__":
    main()
