"""Decode a corpus's utterances from their oracle start and end times."""

import torch
from torch import Tensor

from jointnet.data.corpora.sessions import Session
from jointnet.data.manifests import Turn
from jointnet.evaluate.selection import select_best_array
from jointnet.inference.channel_faults import detect_faulty_channels, make_channel_mask
from jointnet.inference.speaker_streams import scale_to_mixture
from jointnet.inference.vad import VAD_FRAME_SAMPLES, compute_envelope
from jointnet.io.audio import SAMPLE_RATE
from jointnet.model import JointModel, select_active_slots
from jointnet.spatial import Directions, Mixture, Signal
from jointnet.spatial.numerics import ceil_divide, make_safe_denominator

CONTEXT_SECONDS = 3.0
"""The audio on each side of an utterance that a model with a localizer receives."""
GUIDED_CONTEXT_SECONDS = 15.0
"""The same for guided source separation."""
UTTERANCE_ONLY_SLOT_LIMITS = {"libricss": (None, 2), "chime4": (1, None)}
"""The exact and the maximum stream count of each corpus whose protocol allows no context and no diarization."""


def make_sample_range(start_seconds: float, end_seconds: float) -> range:
    return range(max(0, round(start_seconds * SAMPLE_RATE)), round(end_seconds * SAMPLE_RATE))


def _compute_oracle_activity(session: Session, target: Turn, start_sample: int, hop: int, frame_count: int) -> Tensor:
    """Return (speaker, frame) booleans for frames of `hop` samples. Row 0 is the speaker of `target`."""
    boundaries = (start_sample + hop * torch.arange(frame_count + 1)) / SAMPLE_RATE
    activity = {target.speaker: torch.zeros(frame_count, dtype=torch.bool)}
    for turn in session.turns:
        if turn.end > boundaries[0] and turn.start < boundaries[-1]:
            is_active = (boundaries[1:] > turn.start) & (boundaries[:-1] < turn.end)
            activity[turn.speaker] = activity.get(turn.speaker, False) | is_active
    return torch.stack(list(activity.values()))


def _separate_guided(model: JointModel, mixture: Mixture, session: Session, turn: Turn, start_sample: int) -> Tensor:
    """Return the (1, sample) stream of the speaker of `turn`, guided by the oracle diarization."""
    block_frames = model.oracle_block_frames or 1
    block_count = ceil_divide(mixture.frame_mask.shape[1], block_frames)
    activity = _compute_oracle_activity(session, turn, start_sample, block_frames * mixture.stft.hop, block_count)
    activity = activity[None].to(model.device)
    guide = Directions.at(activity * 0.0, block_frames=block_frames).with_activity(activity)
    output, _ = model(mixture, choose=lambda _: guide, recognize=False)
    return output.streams.waveform[0, :1]


def _separate_localized(
    model: JointModel, mixture: Mixture, talker_count: int | None = None, max_count: int | None = None
) -> Tensor:
    """Return the (talker, sample) streams of the talkers that the localizer detects."""
    output, _ = model(
        mixture, choose=lambda slots: select_active_slots(slots, talker_count, max_count), recognize=False
    )
    return output.streams.waveform[0]


def _select_target_stream(streams: Tensor, mixture: Mixture, session: Session, turn: Turn, start_sample: int) -> Tensor:
    """Return the stream whose energy fraction is highest while the target speaks and lowest while only others do."""
    energy = compute_envelope(scale_to_mixture(streams, mixture.reference.waveform[0])).cpu()
    activity = _compute_oracle_activity(session, turn, start_sample, VAD_FRAME_SAMPLES, energy.shape[1])
    frame_weights = torch.where(activity[0], 1 / activity.sum(0), -1.0 * activity.any(0))
    energy_fractions = energy / make_safe_denominator(energy.sum(0))
    return streams[int((energy_fractions * frame_weights).sum(1).argmax()), None]


def _get_context_seconds(model: JointModel, corpus: str) -> float:
    if model.needs_turns:
        return GUIDED_CONTEXT_SECONDS
    return 0.0 if corpus in UTTERANCE_ONLY_SLOT_LIMITS else CONTEXT_SECONDS


@torch.no_grad()
def decode_turn(model: JointModel, corpus: str, session: Session, turn: Turn) -> list[str]:
    """Return the text of each stream that the corpus's protocol allows, or `[""]` if no device recorded `turn`."""
    recordings = [device.open_recording(session.name) for device in session.devices]
    turn_range = make_sample_range(turn.start, min(turn.end, session.seconds))
    if not turn_range or model.recognizer is None:
        return [""]
    recording = select_best_array(
        [candidate for candidate in recordings if candidate.sample_count >= turn_range.stop], [turn_range]
    )
    context = _get_context_seconds(model, corpus)
    padded_range = make_sample_range(
        turn.start - context, min(turn.end + context, recording.sample_count / SAMPLE_RATE)
    )
    waveform = recording.read(padded_range)
    channel_mask = make_channel_mask(detect_faulty_channels(waveform), len(waveform))[None]
    array = recording.get_geometry().array().with_channel_mask(channel_mask).to(model.device)
    mixture = model.mixture(waveform[None].to(model.device), array)
    if model.needs_turns:
        streams = _separate_guided(model, mixture, session, turn, padded_range.start)
    elif corpus in UTTERANCE_ONLY_SLOT_LIMITS:
        streams = _separate_localized(model, mixture, *UTTERANCE_ONLY_SLOT_LIMITS[corpus])
    else:
        streams = _select_target_stream(_separate_localized(model, mixture), mixture, session, turn, padded_range.start)
    offset = turn_range.start - padded_range.start
    encoded, _ = model.recognizer(Signal(streams[:, offset : offset + len(turn_range)]))
    return model.recognizer.decode(encoded)
