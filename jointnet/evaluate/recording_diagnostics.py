"""`jointnet check`: which channels of a recording are faulty or clipped, and whether it fits its array's geometry."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch

from jointnet.evaluate.channel_order import MAX_BLOCK_COUNT, ChannelOrderScorer, select_coherent_blocks
from jointnet.inference.channel_faults import detect_faulty_channels
from jointnet.inference.chunking import split_recording
from jointnet.inference.recording import Recording, has_sidecar, open_recording
from jointnet.io.audio import inspect_audio, read_blocks

MAX_CLIPPED_FRACTION = 1e-4
MIN_CLIPPING_LEVEL = 0.05
MAX_ANALYZED_CHUNK_COUNT = 12
MAX_REORDERED_MIC_COUNT = 16
MIN_COHERENCE = 0.25
MIN_GEOMETRY_SCORE = 0.75
MIN_SCORE_IMPROVEMENT = 0.06


@dataclass
class RecordingDiagnostics:
    source: str
    faults: dict[int, str] = field(default_factory=dict)
    """By zero-based channel of the file."""
    geometry_score: float | None = None
    """How well the TDOAs fit the geometry, up to 1; None if the recording has no coherent source."""
    proposed_array: dict[str, Any] | None = None
    """The content of an array file whose channel order scores clearly higher."""
    proposed_score: float | None = None
    has_geometry: bool = True

    @property
    def fits_geometry(self) -> bool:
        return (self.geometry_score or 0) >= MIN_GEOMETRY_SCORE and self.proposed_array is None


def _measure_clipped_fractions(path: Path) -> list[float]:
    """Per channel, the fraction of samples that repeat its maximum or minimum, before any resampling."""
    info = inspect_audio(path)
    plateau_counts: list[Counter[float]] = [Counter({0.0: 0}) for _ in range(info.channels)]
    for block in read_blocks(path, 2**18):
        for counts, samples in zip(plateau_counts, block, strict=True):
            for level in {float(samples.min()), float(samples.max())}:
                if abs(level) > MIN_CLIPPING_LEVEL:
                    counts[level] += int(((samples[1:] == level) & (samples[:-1] == level)).sum())
    return [(counts[min(counts)] + counts[max(counts)]) / max(1, info.samples) for counts in plateau_counts]


def _list_chunk_ranges(recording: Recording) -> list[range]:
    return [chunk.padded_range for chunk in split_recording(recording.sample_count)]


def _describe_mic_faults(recording: Recording) -> dict[int, str]:
    """By microphone index. Chunks in which all microphones are silent are ignored, unless all chunks are."""
    chunk_faults = [
        detect_faulty_channels(recording.read(sample_range)) for sample_range in _list_chunk_ranges(recording)
    ]
    chunk_faults = [faults for faults in chunk_faults if len(faults) < len(recording.channels)] or chunk_faults
    descriptions = {mic: fault for faults in chunk_faults for mic, fault in faults.items()}
    for mic, chunk_count in Counter(mic for faults in chunk_faults for mic in faults).items():
        if chunk_count < len(chunk_faults):
            descriptions[mic] += f" for {chunk_count / len(chunk_faults):.0%} of the time"
    return descriptions


def _build_order_scorer(recording: Recording, mics: list[int]) -> ChannelOrderScorer:
    """From the most coherent blocks of chunks that are spread over the recording."""
    chunks = _list_chunk_ranges(recording)
    blocks = [
        select_coherent_blocks(recording.read(sample_range)[mics])
        for sample_range in chunks[:: 1 + len(chunks) // MAX_ANALYZED_CHUNK_COUNT]
    ]
    scms, coherence_scores = (torch.cat(tensors) for tensors in zip(*blocks, strict=True))
    block_indices = coherence_scores.argsort(descending=True)[:MAX_BLOCK_COUNT]
    return ChannelOrderScorer(scms[block_indices], recording.get_geometry().tensor()[mics])


def diagnose_recording(paths: Sequence[Path], array: Any) -> RecordingDiagnostics:
    """Without `array` and without a sidecar file, only the channels are checked."""
    recording = open_recording(list(paths), array, is_blind=array is None and not has_sidecar(paths))
    channels = recording.channels
    mic_faults = _describe_mic_faults(recording)
    diagnostics = RecordingDiagnostics(recording.source, {channels[mic]: fault for mic, fault in mic_faults.items()})
    clipped_fractions = [fraction for path in paths for fraction in _measure_clipped_fractions(path)]
    for channel, fraction in enumerate(clipped_fractions):
        if channel in channels and fraction > MAX_CLIPPED_FRACTION:
            diagnostics.faults.setdefault(channel, f"clipped in {fraction:.2%} of its samples")
    working_mics = [mic for mic in range(len(channels)) if mic not in mic_faults]
    diagnostics.has_geometry = recording.geometry is not None
    if len(working_mics) < 2 or not diagnostics.has_geometry:
        return diagnostics
    scorer = _build_order_scorer(recording, working_mics)
    if scorer.coherence < MIN_COHERENCE:
        return diagnostics
    diagnostics.geometry_score = scorer.score_order(np.arange(len(working_mics)))
    if len(working_mics) > MAX_REORDERED_MIC_COUNT:
        return diagnostics
    best_score, order = scorer.find_best_order()
    if best_score >= max(MIN_GEOMETRY_SCORE, diagnostics.geometry_score + MIN_SCORE_IMPROVEMENT):
        proposed_channels = list(channels)
        for mic, index in zip(working_mics, order, strict=True):
            proposed_channels[mic] = channels[working_mics[index]]
        array_values = recording.get_geometry().model_dump(mode="json", exclude_none=True)
        diagnostics.proposed_array = array_values | {"channels": proposed_channels}
        diagnostics.proposed_score = best_score
    return diagnostics
