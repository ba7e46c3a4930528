"""One streaming step of the front end: the model's forward pass on a chunk, with the state carried by the caller."""

import math

import torch
from torch import Tensor

from jointnet.layers import Stage, State
from jointnet.model import JointModel
from jointnet.spatial import Array, Directions

MIN_CHUNK_FRAMES = 5

FrontEndState = tuple[State, Tensor | None, Tensor | None]
"""The states of the model, of the STFT analysis and of the STFT synthesis."""
INITIAL_STATE: FrontEndState = (None, None, None)


def list_streaming_violations(model: JointModel) -> list[str]:
    """Return the reasons why `model` cannot stream."""
    stages = {name: module for name, module in model.named_modules() if isinstance(module, Stage)}
    violations = [f"{name} needs the whole utterance" for name, stage in stages.items() if math.isinf(stage.lookahead)]
    violations += [
        f"{name} carries no state between chunks" for name, stage in stages.items() if not stage.carries_state
    ]
    if model.description.passes > 1:
        violations.append(f"it has passes={model.description.passes}")
    if model.extractors and not model.localizer:
        violations.append("it has no localizer to steer its extractors")
    return violations


def compute_chunk_samples(model: JointModel) -> int:
    """Return the smallest chunk of at least `MIN_CHUNK_FRAMES` that is a whole number of every stage's blocks."""
    block_frames = math.lcm(*(module.block_frames for module in model.modules() if isinstance(module, Stage)))
    return block_frames * math.ceil(MIN_CHUNK_FRAMES / block_frames) * model.description.stft.hop


def separate_next_chunk(
    model: JointModel, waveform: Tensor, array: Array, state: FrontEndState
) -> tuple[Tensor, Directions | None, FrontEndState]:
    """Separate a chunk (batch, mic, sample) into all slots (batch, slot, sample), delayed by the STFT overlap."""
    model_state, analysis_state, synthesis_state = state
    stft = model.description.stft
    spectrum, analysis_state = stft.analyze_next(waveform, analysis_state)
    mixture = model.mixture(spectrum, array, torch.full((len(waveform),), waveform.shape[-1] - stft.size + stft.hop))
    output, model_state = model(mixture, model_state, choose=lambda slots: slots, recognize=False)
    if model.extractors:
        spectra = output.streams.speech_signal.spectrum.mean(2)
    else:
        spectra = output.mixture.reference.spectrum.expand(-1, model.slot_count, -1, -1)
    streams, synthesis_state = stft.synthesize_next(spectra, synthesis_state)
    return streams, output.directions, (model_state, analysis_state, synthesis_state)
