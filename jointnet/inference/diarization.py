"""Diarization by DOA: clustering the chunk streams of a recording into speakers."""

import cmath
import math
from collections.abc import Sequence
from itertools import compress, product

from jointnet.inference.speaker_streams import ChunkStream

MAX_SPEAKERS = 8
STATIC_GATE_RAD = math.radians(10)
TRACKED_GATE_RAD = math.radians(25)
"""The maximum distance of a stream's first DOA from its speaker's, for a static and for a tracking localizer."""
GATE_HALVING_COUNT = 12


def compute_azimuth_distance(first: float, second: float) -> float:
    return abs(math.remainder(first - second, math.tau))


def _get_speech_azimuths(stream: ChunkStream) -> list[float]:
    return list(compress(stream.azimuth, stream.is_speech))


class _Speaker:
    def __init__(self) -> None:
        self.streams: list[ChunkStream] = []
        self._resultant = 0j

    def add(self, stream: ChunkStream) -> None:
        """A static speaker's DOA is the speech-weighted circular mean, and a tracked speaker's the latest one."""
        self.streams.append(stream)
        vector = cmath.rect(sum(stream.is_speech), _get_speech_azimuths(stream)[-1])
        self._resultant = vector if stream.is_tracked else self._resultant + vector

    @property
    def azimuth(self) -> float:
        return cmath.phase(self._resultant)

    @property
    def speech_frame_count(self) -> int:
        return sum(sum(stream.is_speech) for stream in self.streams)


def _compute_distance(stream: ChunkStream, speaker: _Speaker) -> float:
    return compute_azimuth_distance(_get_speech_azimuths(stream)[0], speaker.azimuth)


def _assign_streams(streams_by_chunk: Sequence[list[ChunkStream]], gate_scale: float) -> list[_Speaker]:
    speakers: list[_Speaker] = []
    for streams in streams_by_chunk:
        assignments: dict[ChunkStream, _Speaker] = {}
        for stream, speaker in sorted(product(streams, speakers), key=lambda pair: _compute_distance(*pair)):
            gate = gate_scale * (TRACKED_GATE_RAD if stream.is_tracked else STATIC_GATE_RAD)
            is_unassigned = stream not in assignments and speaker not in assignments.values()
            if is_unassigned and _compute_distance(stream, speaker) < gate:
                assignments[stream] = speaker
        for stream in streams:
            if stream not in assignments:
                speakers.append(assignments.setdefault(stream, _Speaker()))
            assignments[stream].add(stream)
    return speakers


def cluster_speakers(
    streams_by_chunk: Sequence[list[ChunkStream]], speaker_count: int | None
) -> list[list[ChunkStream]]:
    """Return each speaker's streams: `speaker_count` speakers, or one per distinct DOA up to `MAX_SPEAKERS`.

    The streams of surplus speakers, those with the least speech, go to the nearest speaker absent from their chunk.
    """
    for gate_scale in [*(0.5**power for power in range(GATE_HALVING_COUNT)), 0.0]:
        if len(speakers := _assign_streams(streams_by_chunk, gate_scale)) >= (speaker_count or 0):
            break
    speakers.sort(key=lambda speaker: -speaker.speech_frame_count)
    max_count = speaker_count or max([MAX_SPEAKERS, *map(len, streams_by_chunk)])
    for stream in (stream for speaker in speakers[max_count:] for stream in speaker.streams):
        candidates = [
            speaker
            for speaker in speakers[:max_count]
            if all(other.sample_range != stream.sample_range for other in speaker.streams)
        ]
        min(candidates, key=lambda speaker: _compute_distance(stream, speaker)).streams.append(stream)
    return [speaker.streams for speaker in speakers[:max_count]]
