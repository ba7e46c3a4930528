"""Live transcription: chunked separation, speaker labels by DOA, and incremental recognition."""

import copy
import math
from collections import deque
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from jointnet.inference.channel_faults import (
    ChannelFaults,
    detect_faulty_channels,
    log_channel_faults,
    make_channel_mask,
)
from jointnet.inference.diarization import MAX_SPEAKERS, TRACKED_GATE_RAD, compute_azimuth_distance
from jointnet.inference.endpointing import Utterance
from jointnet.inference.input_buffer import InputBuffer
from jointnet.inference.recording import get_min_mic_count, resolve_array
from jointnet.inference.seglst import Update
from jointnet.inference.streaming_step import (
    INITIAL_STATE,
    compute_chunk_samples,
    list_streaming_violations,
    separate_next_chunk,
)
from jointnet.io.audio import SAMPLE_RATE
from jointnet.model import JointModel
from jointnet.spatial import Directions, Geometry
from jointnet.spatial.angles import to_degrees
from jointnet.utils.errors import UserError

PRE_ROLL_SAMPLES = round(0.16 * SAMPLE_RATE)
"""Audio from before a slot's activation that the recognizer receives."""
CHANNEL_CHECK_INTERVAL_SAMPLES = 2 * SAMPLE_RATE


def check_streamable(model: JointModel) -> None:
    if violations := list_streaming_violations(model):
        raise UserError(f"model: cannot stream, as {violations[0]}. Use a causal model, such as 'streaming'.")


class LiveStream:
    """Audio is processed in the model's chunk size, so the sizes of the pushes do not affect the result."""

    def __init__(self, model: JointModel, array: Any, sample_rate: int, channel_count: int | None, name: str) -> None:
        check_streamable(model)
        is_training = any(module.training for module in model.modules())
        self.model = copy.deepcopy(model).eval() if is_training else model
        self.name = name
        self.channels = channel_count or (1 if array is None else Geometry.of(array).device_channel_count)
        self.chunk = compute_chunk_samples(model)
        """The chunk size in samples at 16 kHz."""
        geometry, self._mic_channels = resolve_array(array, self.channels, model.needs_array, name)
        self._array = geometry.array().to(model.device)
        self._input_buffer = InputBuffer(self.channels, self._mic_channels, sample_rate, self.chunk)
        self._state = INITIAL_STATE
        self._delay_samples = model.description.stft.size - model.description.stft.hop
        self._sample_count = 0
        self._is_finished = False
        self._has_signal = False
        self._unchecked_chunks: list[Tensor] = []
        self._faults: ChannelFaults = {}
        self._utterances: dict[int, Utterance] = {}
        """The open utterance of each slot that has one."""
        pre_roll_chunk_count = 1 + math.ceil(PRE_ROLL_SAMPLES / self.chunk)
        self._pre_rolls = [deque[Tensor](maxlen=pre_roll_chunk_count) for _ in range(model.slot_count)]
        self._speaker_azimuths: list[float | None] = []
        """The latest DOA of each speaker."""

    @torch.inference_mode()
    def push(self, samples: Any) -> list[Update]:
        """Process `samples` (channel, sample), and return the resulting updates."""
        if self._is_finished:
            raise UserError(f"{self.name}: has been finished. Start another stream.")
        return [update for chunk in self._input_buffer.push(samples) for update in self._process_chunk(chunk)]

    @torch.inference_mode()
    def finish(self) -> list[Update]:
        """Flush the buffered audio, and return the remaining updates."""
        if self._is_finished:
            return []
        self._is_finished = True
        chunks = self._input_buffer.push(torch.zeros(self.channels, 0), is_last=True)
        if not chunks or chunks[-1].shape[1] + self._delay_samples > self.chunk:  # Flush the overlap-add buffer.
            chunks.append(torch.zeros(len(self._mic_channels), 0))
        updates = [update for chunk in chunks for update in self._process_chunk(chunk)]
        return updates + self._close_utterances(list(self._utterances))

    def separate(self, chunk: Tensor) -> tuple[Tensor, Directions | None]:
        """Separate `chunk` (mic, sample) into all slots (slot, sample), delayed by the STFT overlap."""
        streams, directions, self._state = separate_next_chunk(
            self.model, chunk[None].to(self.model.device), self._array, self._state
        )
        return streams[0], directions

    def _check_channels(self, chunk: Tensor) -> list[Update]:
        """Check at the first signal and then periodically. A new fault masks its channel and resets the front end."""
        self._unchecked_chunks.append(chunk)
        if self._has_signal and len(self._unchecked_chunks) * self.chunk < CHANNEL_CHECK_INTERVAL_SAMPLES:
            return []
        faults = detect_faulty_channels(torch.cat(self._unchecked_chunks, 1))
        self._unchecked_chunks = []
        self._has_signal |= len(faults) < len(chunk)
        new_faults = {mic: fault for mic, fault in faults.items() if mic not in self._faults}
        if not new_faults or len(chunk) - len(self._faults | new_faults) < get_min_mic_count(self.model.needs_array):
            return []
        log_channel_faults(
            new_faults, self._mic_channels, f"{self.name}, from {self._sample_count / SAMPLE_RATE:.0f} s"
        )
        self._faults |= new_faults
        self._array = self._array.with_channel_mask(make_channel_mask(self._faults, len(chunk))[None])
        self._state = (None, *self._state[1:])
        return self._close_utterances(list(self._utterances))

    def _process_chunk(self, chunk: Tensor) -> list[Update]:
        updates = self._check_channels(chunk) if chunk.numel() else []
        start = self._sample_count - self._delay_samples
        self._sample_count += chunk.shape[1]
        streams, directions = self.separate(F.pad(chunk, (0, self.chunk - chunk.shape[1])))
        activities = [bool(chunk.any())] if directions is None else (directions.max_activity_logit[0] > 0).tolist()
        azimuths = [None] if directions is None else directions.peak_azimuth[0].tolist()
        for slot, (stream, is_active, azimuth) in enumerate(zip(streams, activities, azimuths, strict=True)):
            pre_roll = self._pre_rolls[slot]
            pre_roll.append(stream)
            if is_active and slot not in self._utterances:
                pre_roll_start = start - (len(pre_roll) - 1) * self.chunk
                self._utterances[slot] = Utterance(self._assign_speaker(azimuth), pre_roll_start, self.model.recognizer)
            if (utterance := self._utterances.get(slot)) is None:
                continue
            previous_words = utterance.words
            utterance.append_samples(torch.cat(list(pre_roll)))
            pre_roll.clear()
            if is_active:
                utterance.last_active_time = utterance.end
                self._speaker_azimuths[utterance.speaker_index] = azimuth
            if utterance.words != previous_words:
                updates.append(self._make_update(utterance, is_final=False))
        ended_slots = [slot for slot, utterance in self._utterances.items() if utterance.is_endpoint]
        return updates + self._close_utterances(ended_slots)

    def _assign_speaker(self, azimuth: float | None) -> int:
        """Return the index of the nearest inactive speaker within the gate, or of a new speaker."""
        active_indices = {utterance.speaker_index for utterance in self._utterances.values()}
        distances = {
            index: compute_azimuth_distance(speaker_azimuth or 0, azimuth or 0)
            for index, speaker_azimuth in enumerate(self._speaker_azimuths)
            if index not in active_indices
        }
        if distances and (min(distances.values()) < TRACKED_GATE_RAD or len(self._speaker_azimuths) >= MAX_SPEAKERS):
            return min(distances, key=distances.__getitem__)
        self._speaker_azimuths.append(azimuth)
        return len(self._speaker_azimuths) - 1

    def _close_utterances(self, slots: list[int]) -> list[Update]:
        updates = []
        for slot in slots:
            utterance = self._utterances.pop(slot)
            utterance.append_samples(torch.zeros(0, device=self.model.device), is_last=True)
            if utterance.words or utterance.recognizer is None:
                updates.append(self._make_update(utterance, is_final=True))
        return updates

    def _to_seconds(self, sample_index: int) -> float:
        return round(min(max(sample_index, 0), self._sample_count) / SAMPLE_RATE, 3)

    def _make_update(self, utterance: Utterance, is_final: bool) -> Update:
        azimuth = self._speaker_azimuths[utterance.speaker_index]
        return Update(
            session_id=self.name,
            speaker=f"speaker{utterance.speaker_index}",
            start_time=self._to_seconds(utterance.start),
            end_time=self._to_seconds(utterance.last_active_time),
            words=utterance.words,
            azimuth=None if azimuth is None else to_degrees(azimuth),
            final=is_final,
            time=self._to_seconds(self._sample_count),
        )
