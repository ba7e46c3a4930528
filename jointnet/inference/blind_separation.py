"""Separation by chunk and diarization for a model that needs no geometry, and whose activity is learned."""

import logging
import math
from dataclasses import replace
from itertools import compress

import torch
import torch.nn.functional as F
from torch import Tensor

from jointnet.extract.speaker_calibration import SpeakerCalibration
from jointnet.extract.speaker_encoder import SpeakerEncoder
from jointnet.inference.chunking import Chunk
from jointnet.inference.recording import Recording
from jointnet.inference.spatial_signature import SignatureSpace
from jointnet.inference.speaker_clustering import StreamDescriptor, cluster_by_voice_and_position
from jointnet.inference.speaker_streams import ChunkStream, SampleSpool, project_to_reference, spool_chunk_streams
from jointnet.inference.speech_verification import contains_speech
from jointnet.inference.stream_doa import StreamLocalizer
from jointnet.inference.vad import VAD_FRAME_SAMPLES
from jointnet.io.audio import SAMPLE_RATE
from jointnet.model import JointModel
from jointnet.model.slot_selection import Region, select_active_slots
from jointnet.spatial import Array, Directions
from jointnet.spatial.numerics import ceil_divide
from jointnet.utils.errors import UserError

log = logging.getLogger(__name__)

MAX_MIC_COUNT = 8
"""Of a larger array, this many evenly spaced channels are used."""
DUPLICATE_CORRELATION = 1 - 1e-6
MIN_SPEECH_BLOCKS = 5
MAX_BLIND_SPEAKERS = 64
"""The most that `talkers` may ask for. An estimated count has no limit."""
SECTOR_MARGIN = math.radians(3)


class _NoSpeech(Exception):
    """Ends a forward pass after the localizer."""


def _find_duplicate_channels(waveform: Tensor) -> Tensor:
    """Mark the channels of (mic, sample) that are a scaled copy of an earlier one, as in mono saved as stereo."""
    normalized = F.normalize(waveform.double().diff())
    return ((normalized @ normalized.T).abs().tril(-1) > DUPLICATE_CORRELATION).any(1)


class BlindSeparator:
    """Collects the streams of a recording's chunks, in order, and then groups them into speakers."""

    def __init__(
        self, model: JointModel, recording: Recording, talker_count: int | None, region: Region | None
    ) -> None:
        if region:
            recording.get_geometry()
        self.model = model
        self.recording = recording
        self.talker_count = None if region else talker_count
        self.region = region
        self.spool = SampleSpool()
        self.signature_space = SignatureSpace()
        self.streams: dict[StreamDescriptor, ChunkStream | None] = {}
        """None for a stream whose speech lies in its chunk's context only."""
        self._previous: list[tuple[StreamDescriptor, range, Tensor]] = []
        usable_mics = sum(recording.chunks.values(), torch.zeros(len(recording.channels))).nonzero()[:, 0]
        self._mics = usable_mics[
            torch.linspace(0, len(usable_mics) - 1, min(len(usable_mics), MAX_MIC_COUNT)).round().long()
        ]
        self._encoder = next((stage for stage in model.extractors if isinstance(stage, SpeakerEncoder)), None)
        self._localizer = None
        if recording.geometry is not None and len(self._mics) > 1:
            array = recording.geometry.array()
            if len(self._mics) < len(recording.channels):
                array = replace(Array.stack([array.positions[0, self._mics]]), prior=array.prior)
            self._localizer = StreamLocalizer(array.to(model.device))

    def _select_slots(self, candidates: Directions | None) -> Directions | None:
        """If speech is detected but no slot is active, take the best slot: losing speech is the worse error."""
        assert candidates is not None and candidates.anchors is not None
        exact_count = None if self.recording.is_chunked else self.talker_count
        if exact_count is None and not (candidates.max_activity_logit > 0).any():
            if (candidates.anchors.speech_logit > 2).sum() < MIN_SPEECH_BLOCKS:
                raise _NoSpeech
            exact_count = 1
        return select_active_slots(candidates, exact_count, self.talker_count)

    def separate_chunk(self, chunk_index: int, chunk: Chunk) -> None:
        waveform = self.recording.read(chunk.padded_range)[self._mics]
        channel_mask = self.recording.chunks[chunk][self._mics] & ~_find_duplicate_channels(waveform)
        waveform = waveform[None].to(self.model.device)
        array = Array(waveform.new_zeros(1, len(self._mics), 3), channel_mask[None].to(waveform.device))
        mixture = self.model.mixture(waveform, array)
        try:
            output, _ = self.model(mixture, choose=self._select_slots, recognize=False)
        except _NoSpeech:
            return
        directions = output.directions
        assert directions is not None and directions.block_frames is not None
        streams = project_to_reference(output.streams.waveform[0], mixture.reference.waveform[0])
        block_samples = directions.block_frames * mixture.stft.hop
        delay = (mixture.stft.size - mixture.stft.hop) // 2  # From a sample to the STFT frame that is centred on it.
        blocks = (
            torch.arange(ceil_divide(streams.shape[1], VAD_FRAME_SAMPLES)) * VAD_FRAME_SAMPLES + delay
        ) // block_samples
        is_speech = (directions.activity_logit[0] > 0).cpu()[:, blocks]
        azimuth = streams.new_full((len(streams),), math.nan)
        if self._localizer is not None and channel_mask.sum() > 1:
            azimuth = self._localizer.estimate_azimuths(waveform, channel_mask, streams)
        embeddings = self._embed_speech(streams, is_speech)
        rtfs = self.signature_space.estimate_rtfs(mixture, output.streams.speech_signal.spectrum[0, :, 0])
        speech_seconds = (is_speech.sum(1) * VAD_FRAME_SAMPLES / SAMPLE_RATE).tolist()
        descriptors = [
            StreamDescriptor(chunk_index, *values) for values in zip(speech_seconds, embeddings, rtfs, strict=True)
        ]
        streams = streams.cpu()
        self._link_streams(descriptors, chunk.padded_range, streams)
        frame_azimuths = azimuth.cpu()[:, None].expand_as(is_speech)
        chunk_streams = spool_chunk_streams(
            self.spool, chunk, streams[:, None], is_speech, frame_azimuths, is_tracked=True
        )
        self.streams |= zip(descriptors, chunk_streams, strict=True)

    def _embed_speech(self, streams: Tensor, is_speech: Tensor) -> Tensor:
        if self._encoder is None:
            return torch.zeros(len(streams), 1)
        sample_masks = is_speech.repeat_interleave(VAD_FRAME_SAMPLES, 1)[:, : streams.shape[1]].to(streams.device)
        return self._encoder.embed([stream[mask] for stream, mask in zip(streams, sample_masks, strict=True)]).cpu()

    def _link_streams(self, descriptors: list[StreamDescriptor], sample_range: range, streams: Tensor) -> None:
        """Correlate every stream with the earlier ones that share samples with it, where both hold some speech."""
        known = [entry for entry in self._previous if entry[1].stop > sample_range.start]
        for descriptor, stream in zip(descriptors, streams, strict=True):
            for other, other_range, other_stream in known:
                shared = stream[: other_range.stop - sample_range.start]
                other_shared = other_stream[sample_range.start - other_range.start :][: len(shared)]
                floor = 0.01 * (stream.square().sum() + other_stream.square().sum())
                norm = (shared.square().sum() * other_shared.square().sum() + floor.square() + 1e-30).sqrt()
                descriptor.correlations[other] = float(shared @ other_shared / norm)
            known.append((descriptor, sample_range, stream))
        self._previous = known

    def cluster(self, calibration: SpeakerCalibration) -> list[list[ChunkStream]]:
        signatures = self.signature_space.compute_signatures(torch.stack([stream.rtf for stream in self.streams]))
        groups = cluster_by_voice_and_position(list(self.streams), signatures, calibration, self.talker_count)
        speakers = ([stream for descriptor in group if (stream := self.streams[descriptor])] for group in groups)
        return [streams for streams in speakers if streams]

    def find_speakers(self) -> tuple[list[list[ChunkStream]], bool]:
        """Return every speaker's streams, and whether they have DOAs."""
        if not self.streams:
            return [], False
        calibration = (
            self._encoder.calibration if self._encoder else SpeakerCalibration(same_cosine=0, different_cosine=0)
        )
        speakers = self.cluster(calibration)
        if self.talker_count is None:
            speakers = [streams for streams in speakers if contains_speech(streams, calibration.min_speech_probability)]
        has_directions = self._check_geometry()
        if has_directions:
            speakers = [self._select_by_direction(streams) for streams in speakers]
        speakers = [streams for streams in speakers if streams]
        if self.region and self.region.is_occupied and speakers:
            speakers = [max(speakers, key=lambda streams: sum(sum(stream.is_speech) for stream in streams))]
        return speakers, has_directions

    def _check_geometry(self) -> bool:
        if self._localizer is not None and not self._localizer.is_geometry_contradicted():
            return True
        cause = (
            "one microphone gives no direction" if self._localizer is None else "the signals contradict the geometry"
        )
        if self.region or (self.recording.geometry is not None and self.recording.geometry.sectors is not None):
            raise UserError(
                f"{self.recording.source}: {cause}, so talkers cannot be selected by azimuth. Check the array."
            )
        if self._localizer is not None:
            log.warning(
                "%s: %s, so azimuths are null. 'jointnet check' may find the cause", self.recording.source, cause
            )
        return False

    def _select_by_direction(self, streams: list[ChunkStream]) -> list[ChunkStream]:
        """Keep the streams inside the array's sectors and the region. One of unknown DOA is always kept."""
        assert self._localizer is not None
        array = self._localizer.array.to("cpu")
        azimuth = torch.tensor([[stream.azimuth[0] for stream in streams]])
        known_azimuth = azimuth.nan_to_num()
        is_inside = array.compute_angular_distance(array.clamp_to_prior(known_azimuth), known_azimuth) < SECTOR_MARGIN
        if self.region:
            is_inside &= self.region.contains(Directions.at(known_azimuth), array)
        return list(compress(streams, (is_inside | azimuth.isnan())[0].tolist()))
