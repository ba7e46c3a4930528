"""Naming a transcript's speakers by comparing their voices with enrolled clips."""

import re
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import torch
from scipy.optimize import linear_sum_assignment
from torch import Tensor

from jointnet.extract.speaker_encoder import SpeakerEncoder
from jointnet.inference.formats import format_rttm_field
from jointnet.inference.offline import transcribe_recording
from jointnet.inference.recording import open_recording
from jointnet.inference.speaker_streams import SpeakerStream
from jointnet.inference.transcript import Transcript
from jointnet.inference.vad import VAD_FRAME_SAMPLES
from jointnet.inference.voice_comparison import compute_voice_log_odds
from jointnet.io.audio import SAMPLE_RATE
from jointnet.model import JointModel
from jointnet.utils.errors import UserError

MAX_EMBEDDED_FRAMES = 60 * SAMPLE_RATE // VAD_FRAME_SAMPLES
"""A voice is embedded from at most its first minute of speech."""


class _Voice(NamedTuple):
    embedding: Tensor
    seconds: float


def _check_names(names: Collection[str]) -> None:
    for name in names:
        if not (isinstance(name, str) and name.strip() and name.isprintable()):
            raise UserError(f"enroll: the name {name!r} is empty or has unprintable characters. Choose another.")
        if re.fullmatch(r"speaker\d+", name.strip()):
            raise UserError(f"enroll: the name {name!r} is reserved for speakers without a name. Choose another.")
        if sum(format_rttm_field(other) == format_rttm_field(name) for other in map(str, names)) > 1:
            raise UserError(f"enroll: {name!r} differs from another name only in spaces or underscores. Change one.")


def assign_names(log_odds: Tensor) -> dict[int, int]:
    """Map speaker indices to name indices one-to-one, maximizing the sum of the positive `log_odds` (speaker, name)."""
    pairs = zip(*linear_sum_assignment(log_odds.clamp(min=0).numpy(), maximize=True), strict=True)
    return {int(speaker): int(name) for speaker, name in pairs if log_odds[speaker, name] > 0}


class Enrollment:
    """The voices of `clips`, which maps names to audio in any form that `transcribe` takes.

    A clip passes through the model's separation, and the speaker with the most speech in it is enrolled.
    """

    def __init__(self, model: JointModel, clips: Mapping[str, Any], sample_rate: int = SAMPLE_RATE) -> None:
        encoder = next((stage for stage in model.extractors if isinstance(stage, SpeakerEncoder)), None)
        if encoder is None or not model.is_blind:
            raise UserError("enroll: needs a geometry-free model with a speaker_encoder. Use 'conversation'.")
        _check_names(clips)
        self._encoder = encoder
        self._device = model.device
        self._voices: dict[str, _Voice] = {}
        for name, audio in clips.items():
            recording = open_recording(audio, None, sample_rate, is_blind=True)
            speakers = transcribe_recording(model, recording, None).waveforms.streams.values()
            if not speakers:
                raise UserError(f"{recording.source}: has no speech to enroll as {name!r}. Use another clip.")
            self._voices[name] = max(map(self._embed_speaker, speakers), key=lambda voice: voice.seconds)

    @torch.no_grad()
    def _embed_speaker(self, speaker: SpeakerStream) -> _Voice:
        frames = speaker.gather_frames(lambda stream: stream.is_speech).nonzero()[:MAX_EMBEDDED_FRAMES, 0]
        runs = frames.tensor_split((frames.diff() > 1).nonzero()[:, 0] + 1)
        speech = torch.cat(
            [speaker.read(int(run[0]) * VAD_FRAME_SAMPLES, (int(run[-1]) + 1) * VAD_FRAME_SAMPLES) for run in runs]
        )
        return _Voice(self._encoder.embed([speech.to(self._device)])[0].cpu(), len(speech) / SAMPLE_RATE)

    def label_speakers(self, transcript: Transcript) -> None:
        """Replace the labels of the speakers who match a clip. Audio files keep their numbered names."""
        audio_by_label = {segment["speaker"]: segment["audio"] for segment in transcript}
        labels = list(audio_by_label)
        names = list(self._voices)
        voices = [self._embed_speaker(transcript.waveforms.streams[audio]) for audio in audio_by_label.values()]
        embeddings, seconds = zip(*voices, *self._voices.values(), strict=True)
        log_odds = compute_voice_log_odds(torch.stack(embeddings), torch.tensor(seconds), self._encoder.calibration)
        assignment = assign_names(log_odds[: len(labels), len(labels) :])
        name_by_label = {labels[speaker]: names[name] for speaker, name in assignment.items()}
        for segment in transcript:
            segment["speaker"] = name_by_label.get(segment["speaker"], segment["speaker"])
        transcript.courses = {name_by_label.get(label, label): points for label, points in transcript.courses.items()}
