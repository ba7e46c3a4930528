"""Offline transcription of a recording of any length: separation by chunk, diarization, then recognition."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

import torch
from torch import Tensor

from jointnet.inference.blind_separation import MAX_BLIND_SPEAKERS, BlindSeparator
from jointnet.inference.chunking import Chunk, bisect_chunk
from jointnet.inference.diarization import MAX_SPEAKERS, STATIC_GATE_RAD, cluster_speakers
from jointnet.inference.recording import Recording
from jointnet.inference.speaker_streams import (
    BinauralStream,
    ChunkStream,
    SampleSpool,
    SpeakerStream,
    make_chunk_streams,
)
from jointnet.inference.transcript import Transcript
from jointnet.inference.transcript_builder import build_transcript
from jointnet.model import JointModel
from jointnet.model.slot_selection import Region, select_active_slots
from jointnet.recognize import Recognizer
from jointnet.spatial import Directions, Mixture
from jointnet.utils.errors import UserError
from jointnet.utils.progress import track_progress


@dataclass(frozen=True)
class _ChunkSeparator:
    model: JointModel
    recording: Recording
    talker_count: int | None
    region: Region | None
    spool: SampleSpool = field(default_factory=SampleSpool)

    def separate_chunk(self, chunk: Chunk, channel_mask: Tensor) -> list[list[ChunkStream]]:
        """Return the chunk's streams, or those of each half if it has more talkers than the localizer has slots."""
        mixture = self._read_mixture(chunk, channel_mask)
        output, _ = self.model(mixture, choose=lambda slots: self._select_slots(slots, mixture), recognize=False)
        if self._exceeds_slot_count(chunk, channel_mask, output.candidates):
            return [streams for half in bisect_chunk(chunk) for streams in self.separate_chunk(half, channel_mask)]
        streams = output.streams.waveform[0]
        multichannel_streams = output.streams.signal.waveform[0]
        directions = output.directions
        if directions is not None:
            if self.region:
                directions = self.region.deactivate_outside(directions, mixture.array)
            active_slots = (directions.max_activity_logit > 0).nonzero()[:, 1]
            streams = streams[active_slots]
            multichannel_streams = multichannel_streams[active_slots]
            directions = directions.select(active_slots[None])
        if not len(streams):
            return []
        binaural_streams = multichannel_streams if multichannel_streams.shape[1] == 2 else None
        keeps_all_talkers = not self.recording.is_chunked
        return [
            make_chunk_streams(self.spool, chunk, mixture, streams, binaural_streams, directions, keeps_all_talkers)
        ]

    def _read_mixture(self, chunk: Chunk, channel_mask: Tensor) -> Mixture:
        waveform = self.recording.read(chunk.padded_range)[None]
        array = self.recording.get_geometry().array().with_channel_mask(channel_mask[None])
        return self.model.mixture(waveform.to(self.model.device), array.to(self.model.device))

    def _select_slots(self, candidates: Directions | None, mixture: Mixture) -> Directions | None:
        if self.region:
            return self.region.select_slots(candidates, mixture.array)
        exact_count = None if self.recording.is_chunked else self.talker_count  # A chunk may lack some talkers.
        return select_active_slots(candidates, exact_count, self.talker_count)

    def _exceeds_slot_count(self, chunk: Chunk, channel_mask: Tensor, candidates: Directions | None) -> bool:
        """Return whether all slots of a static localizer are active, and a half of the chunk has a further talker."""
        if not self.recording.is_chunked or candidates is None or candidates.block_frames is not None:
            return False
        return bool((candidates.max_activity_logit > 0).all()) and any(
            self._has_new_talker(self._read_mixture(half, channel_mask), candidates) for half in bisect_chunk(chunk)
        )

    def _has_new_talker(self, mixture: Mixture, known: Directions) -> bool:
        assert self.model.localizer is not None
        for stage in self.model.filters:
            mixture, _ = stage(mixture)
        estimate, _ = self.model.localizer(mixture)
        distances = mixture.array.compute_angular_distance(
            estimate.peak_azimuth[:, :, None], known.peak_azimuth[:, None]
        )
        return bool(((distances.amin(-1) > 2 * STATIC_GATE_RAD) & (estimate.max_activity_logit > 0)).any())


def check_talker_count(model: JointModel, recording: Recording, talker_count: int | None) -> None:
    max_count = model.slot_count
    if model.localizer is not None and recording.is_chunked:
        max_count = max(max_count, MAX_BLIND_SPEAKERS if model.is_blind else MAX_SPEAKERS)
    if talker_count is not None and not 1 <= talker_count <= max_count:
        raise UserError(f"talkers={talker_count} is out of range for {recording.source}. Use 1 to {max_count}.")


@contextmanager
def _use_evaluation_mode(model: JointModel) -> Iterator[None]:
    modes = {module: module.training for module in model.modules()}
    model.eval()
    try:
        yield
    finally:
        for module, is_training in modes.items():
            module.training = is_training


def _find_speakers(
    model: JointModel, recording: Recording, talker_count: int | None, region: Region | None
) -> tuple[list[list[ChunkStream]], bool]:
    """Return every speaker's streams, and whether they have DOAs."""
    chunks = track_progress(list(recording.chunks), "Separating")
    if model.is_blind:
        blind_separator = BlindSeparator(model, recording, talker_count, region)
        for chunk_index, chunk in enumerate(chunks):
            blind_separator.separate_chunk(chunk_index, chunk)
        return blind_separator.find_speakers()
    separator = _ChunkSeparator(model, recording, talker_count, region)
    streams_by_chunk = [
        streams for chunk in chunks for streams in separator.separate_chunk(chunk, recording.chunks[chunk])
    ]
    return cluster_speakers(streams_by_chunk, talker_count), model.needs_array


@torch.no_grad()
def transcribe_recording(
    model: JointModel,
    recording: Recording,
    recognizer: Recognizer | None,
    talker_count: int | None = None,
    region: Region | None = None,
) -> Transcript:
    if region and not model.extractors:
        raise UserError("direction: this model has no extractors to steer. Use one that has.")
    check_talker_count(model, recording, talker_count)
    with _use_evaluation_mode(model):
        clusters, has_directions = _find_speakers(model, recording, talker_count, region)
        transcript = build_transcript(
            recording.info,
            [SpeakerStream(cluster, recording.sample_count) for cluster in clusters],
            recognizer,
            model.device,
            has_directions=has_directions,
            drops_empty_segments=recording.is_chunked and talker_count is None and not model.is_blind,
        )
    speaker_streams = transcript.waveforms.streams
    if region:
        beam_streams = [stream for speaker in speaker_streams.values() for stream in speaker.chunk_streams]
        speaker_streams[f"{recording.name}.beam.wav"] = SpeakerStream(beam_streams, recording.sample_count)
    if any(len(stream.offsets) > 1 for cluster in clusters for stream in cluster):
        for filename, speaker in speaker_streams.items():
            stereo_filename = f"{filename.removesuffix('.wav')}.stereo.wav"
            transcript.stereo[stereo_filename] = BinauralStream(speaker.chunk_streams, speaker.sample_count)
    return transcript
