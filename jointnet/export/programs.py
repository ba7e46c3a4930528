"""The torch function behind each exported graph: a thin wrapper around the model's forward pass."""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from torch import Tensor

from jointnet.inference.speaker_streams import scale_to_mixture
from jointnet.inference.streaming_step import INITIAL_STATE, compute_chunk_samples, separate_next_chunk
from jointnet.io.audio import SAMPLE_RATE
from jointnet.layers import State
from jointnet.model import JointModel
from jointnet.model.slot_selection import DEFAULT_BEAMWIDTH, select_all_slots
from jointnet.recognize import Recognizer
from jointnet.spatial import Array, Directions, Signal

Tensors = dict[str, Tensor]

AXES: dict[str, list[str | int]] = {
    "waveform": ["batch", "mic", "sample"],
    "lengths": ["batch"],
    "positions": ["batch", "mic", 3],
    "live": ["batch", "mic"],
    "towards": ["batch", "slot"],
    "voice": ["batch", "sample"],
}


class Program(NamedTuple):
    name: str
    inputs: list[str]
    """The graph's input names; the first is the audio."""
    run: Callable[[Tensors, State], tuple[Tensors, State]]
    chunk_samples: int | None = None
    """The samples per call of a step graph, which carries state between calls; None for an offline graph."""


def _make_doa_outputs(directions: Directions | None) -> Tensors:
    return {} if directions is None else {"azimuth": directions.azimuth.rad2deg(), "activity": directions.activity}


def _run_front_end(model: JointModel, inputs: Tensors, state: State) -> tuple[Tensors, State]:
    mixture = model.mixture(inputs["waveform"], Array(inputs["positions"], inputs["live"]), inputs["lengths"])
    oracle_directions = None
    if "towards" in inputs:
        oracle_directions = Directions.at(inputs["towards"].deg2rad(), beamwidth=math.radians(DEFAULT_BEAMWIDTH))
    output, _ = model(mixture, choose=lambda slots: oracle_directions or select_all_slots(slots), recognize=False)
    streams = scale_to_mixture(output.streams.waveform, mixture.reference.waveform)
    if output.directions is not None:
        streams = streams * (output.directions.max_activity_logit > 0)[..., None]
    return {"streams": streams, **_make_doa_outputs(output.directions)}, None


def _run_front_end_step(model: JointModel, inputs: Tensors, state: State) -> tuple[Tensors, State]:
    array = Array(inputs["positions"], inputs["live"])
    streams, directions, state = separate_next_chunk(model, inputs["waveform"], array, state or INITIAL_STATE)
    return {"streams": streams, **_make_doa_outputs(directions)}, state


def _run_recognizer(recognizer: Recognizer, inputs: Tensors, state: State) -> tuple[Tensors, State]:
    encoder_state, head_state = state or (None, None)
    encoded, encoder_state = recognizer(Signal(inputs["voice"], inputs.get("lengths")), encoder_state)
    tokens, head_state = recognizer.decoder.best_tokens(encoded, head_state)
    return {"tokens": tokens, "encoded": encoded.features}, (encoder_state, head_state)


def make_programs(model: JointModel, is_streaming: bool) -> list[Program]:
    """The front end and the recognizer are separate graphs, so that only active slots need to be recognized."""
    recognizer = model.recognizer
    front_inputs = ["waveform", "lengths", "positions", "live"]
    if model.extractors and not model.localizer:
        front_inputs.append("towards")
    programs = [Program("front", front_inputs, partial(_run_front_end, model))]
    if recognizer is not None:
        programs.append(Program("recognizer", ["voice", "lengths"], partial(_run_recognizer, recognizer)))
    if is_streaming:
        run_step = partial(_run_front_end_step, model)
        programs.append(
            Program("front_step", ["waveform", "positions", "live"], run_step, compute_chunk_samples(model))
        )
    if is_streaming and recognizer is not None:
        chunk_samples = round(recognizer.lookahead * SAMPLE_RATE)
        programs.append(Program("recognizer_step", ["voice"], partial(_run_recognizer, recognizer), chunk_samples))
    return programs
