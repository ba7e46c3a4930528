"""The plots and the audio of one example in the report."""

from dataclasses import dataclass, field

import numpy as np
from torch import Tensor

from jointnet.data import Batch
from jointnet.evaluate import figures
from jointnet.evaluate.aggregation import Score
from jointnet.inference.speaker_streams import scale_to_mixture
from jointnet.io.audio import SAMPLE_RATE
from jointnet.model import Output
from jointnet.spatial import Array, Grid, Mixture
from jointnet.spatial.numerics import power

MAX_EXAMPLE_SAMPLES = 15 * SAMPLE_RATE


@dataclass
class ReportExample:
    score: Score
    plots: dict[str, bytes] = field(default_factory=dict)
    """PNG files by title."""
    audio: dict[str, np.ndarray] = field(default_factory=dict)
    """Waveforms by title."""


def compute_beam_patterns(weights: Tensor, elevation: Tensor, array: Array, frequencies: Tensor) -> Tensor:
    """(stream, freq, azimuth): the far-field power gain of one array's `weights` (stream, freq, mic) over 360°."""
    azimuth = Grid.circle(180, device=weights.device).azimuth
    steering = array.steering(frequencies, azimuth[None, None], elevation[None, :, None])[0]
    return power((weights[:, None].conj() * steering).sum(-1)).mT


def build_report_example(batch: Batch, output: Output, index: int, score: Score) -> ReportExample:
    """For example `index` of `batch`, whose score is `score`."""
    example = ReportExample(score)
    array = batch.array.select_example(index)
    reference_azimuths = [talker.azimuth for talker in score.references if talker.azimuth is not None]
    if (candidates := output.candidates) is not None and candidates.has_doa:
        posteriors = candidates.log_posterior[index].exp().mean(1)
        activities = candidates.max_activity_logit[index].sigmoid()
        example.plots["Direction posteriors"] = figures.plot_posteriors(
            candidates.grid, posteriors, activities, reference_azimuths
        )
    titles = [
        f"stream {stream}" + ("" if talker.azimuth is None else f", at {talker.azimuth:.0f}°")
        for stream, talker in enumerate(score.hypotheses)
    ]
    if output.directions is not None and output.streams.weights is not None and score.stream_indices:
        last_block = index, score.stream_indices, -1
        elevation = output.directions.elevation[last_block]
        gains = compute_beam_patterns(output.streams.weights[last_block], elevation, array, output.mixture.frequencies)
        gains_by_title = dict(zip(titles, gains, strict=True))
        example.plots["Beam patterns"] = figures.plot_beam_patterns(gains_by_title, reference_azimuths)
    sample_count = min(int(batch.lengths[index]), MAX_EXAMPLE_SAMPLES)
    mixture = Mixture(batch.waveform[index, None, :, :sample_count], array).reference.waveform[0]
    streams = scale_to_mixture(output.streams.waveform[index, score.stream_indices, :sample_count], mixture)
    waveforms = {"mixture": mixture[0]} | dict(zip(titles, streams, strict=True))
    example.plots["Spectrograms"] = figures.plot_spectrograms(waveforms)
    example.audio = {title: waveform.clamp(-1, 1).cpu().numpy() for title, waveform in waveforms.items()}
    return example
