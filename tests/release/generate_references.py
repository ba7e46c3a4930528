"""Writes the JSON files in references/ with the jointnet that is first on PYTHONPATH. See test_frozen_outputs.py."""

import json
import re
import tempfile
from pathlib import Path

from tests.release import outputs

REFERENCE_DIRECTORY = Path(__file__).resolve().parent / "references"


def write_reference(name, values):
    """Indented JSON, with every list of numbers on one line."""
    text = re.sub(r"\[[^\[\]{}]*\]", lambda match: json.dumps(json.loads(match[0])), json.dumps(values, indent=1))
    (REFERENCE_DIRECTORY / f"{name}.json").write_text(text + "\n")


def main():
    for model_name in outputs.MODELS:
        write_reference(model_name, {scene: outputs.transcribe_scene(model_name, scene) for scene in outputs.SCENES})
    write_reference("live_stream", outputs.transcribe_live_stream())
    losses = {}
    for config_name in [*outputs.SMALL_CONFIGS, *outputs.LARGE_CONFIGS]:
        with tempfile.TemporaryDirectory() as directory:
            losses[config_name] = outputs.compute_training_losses(config_name, Path(directory))
        write_reference("losses", losses)


if __name__ == "__main__":
    main()
