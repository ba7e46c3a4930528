"""Whether a detected source is speech, by Silero VAD, which has trained on many more kinds of sound than we can."""

import warnings
from functools import cache
from importlib.metadata import distribution

import torch
from torch import Tensor

from jointnet.inference.speaker_streams import ChunkStream
from jointnet.inference.vad import VAD_FRAME_SAMPLES
from jointnet.io.audio import SAMPLE_RATE
from jointnet.spatial.numerics import make_safe_denominator

WINDOW_SAMPLES = 512
INPUT_RMS = 0.05
MAX_CHECKED_STREAMS = 5


@cache
def _load_detector() -> torch.jit.ScriptModule:
    """Load the weights from the wheel. Importing the package would set torch's thread count to 1."""
    with warnings.catch_warnings(action="ignore"):  # TorchScript is deprecated.
        return torch.jit.load(str(distribution("silero-vad").locate_file("silero_vad/data/silero_vad.jit")))


def compute_speech_probability(waveform: Tensor) -> float:
    """Return the mean probability of speech in `waveform` (sample,), weighted by the amplitude of its windows."""
    waveform = waveform * INPUT_RMS / make_safe_denominator(waveform.square().mean()).sqrt()
    waveform = torch.nn.functional.pad(waveform, (WINDOW_SAMPLES, -len(waveform) % WINDOW_SAMPLES))
    probabilities = _load_detector().audio_forward(waveform[None], SAMPLE_RATE)[0]
    amplitudes = waveform.view(-1, WINDOW_SAMPLES).std(1)
    return float(probabilities @ amplitudes / make_safe_denominator(amplitudes.sum()))


def _read_active_samples(stream: ChunkStream) -> Tensor:
    start = stream.start_frame * VAD_FRAME_SAMPLES - stream.sample_range.start
    waveform = stream.spool.read(stream.offsets[0], len(stream.sample_range))[start:]
    sample_mask = torch.tensor(stream.is_speech).repeat_interleave(VAD_FRAME_SAMPLES)[: len(waveform)]
    return waveform[: len(sample_mask)][sample_mask]


def contains_speech(streams: list[ChunkStream], min_probability: float) -> bool:
    """Return whether any of the most active of one source's `streams` is speech."""
    most_active = sorted(streams, key=lambda stream: -sum(stream.is_speech))[:MAX_CHECKED_STREAMS]
    return any(compute_speech_probability(_read_active_samples(stream)) >= min_probability for stream in most_active)
