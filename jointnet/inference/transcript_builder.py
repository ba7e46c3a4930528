"""Building a transcript from speaker streams: segmentation, recognition and speaker labels."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from jointnet.inference.recording import RecordingInfo
from jointnet.inference.seglst import Segment, TimedWord, Trajectory
from jointnet.inference.speaker_streams import SpeakerStream, Waveforms
from jointnet.inference.transcript import Transcript
from jointnet.inference.vad import VAD_FRAME_SAMPLES, find_speech_spans
from jointnet.io.audio import SAMPLE_RATE
from jointnet.recognize import Recognizer, Word
from jointnet.spatial import Signal
from jointnet.spatial.angles import to_degrees
from jointnet.utils.progress import track_progress

MAX_BATCH_SPANS = 8
MAX_BATCH_SAMPLES = 40 * SAMPLE_RATE
TRAJECTORY_HOP_FRAMES = 5


class _Span(NamedTuple):
    """One speaker's speech segment, in samples."""

    speaker: SpeakerStream
    start: int
    end: int
    azimuth: float | None


class _SpeakerActivity(NamedTuple):
    mean_azimuth: float | None
    spans: list[_Span]
    trajectory: Trajectory


def _batch_spans(spans: Sequence[_Span]) -> list[list[_Span]]:
    """Group spans of similar length."""
    batches: list[list[_Span]] = []
    for span in sorted(spans, key=lambda span: span.end - span.start):
        max_span_count = min(MAX_BATCH_SPANS, MAX_BATCH_SAMPLES // (span.end - span.start))
        if not batches or len(batches[-1]) >= max_span_count:
            batches.append([])
        batches[-1].append(span)
    return batches


def _recognize_spans(recognizer: Recognizer, spans: Sequence[_Span], device: torch.device) -> dict[_Span, list[Word]]:
    words_by_span: dict[_Span, list[Word]] = {}
    for batch in track_progress(_batch_spans(spans), "Recognizing"):
        waveforms = [span.speaker.read(span.start, span.end) for span in batch]
        signal = Signal(pad_sequence(waveforms, batch_first=True).to(device), torch.tensor(list(map(len, waveforms))))
        words_by_span.update(zip(batch, recognizer.words(recognizer(signal)[0]), strict=True))
    return words_by_span


def _compute_mean_azimuth(azimuth: Tensor, is_speech: Tensor) -> float | None:
    """Return the circular mean over the speech frames in degrees, or None if all of their azimuths are NaN."""
    vectors = torch.polar(is_speech.double() + 1e-9, azimuth.double())[~azimuth.isnan()]
    is_unknown = azimuth.isnan().any() and azimuth[is_speech > 0].isnan().all()
    return None if is_unknown else to_degrees(float(vectors.sum().angle()))


def _analyze_activity(speaker: SpeakerStream) -> _SpeakerActivity:
    azimuth = speaker.gather_frames(lambda stream: stream.azimuth)
    is_speech = speaker.gather_frames(lambda stream: stream.is_speech)
    mean_azimuth = _compute_mean_azimuth(azimuth, is_speech)
    is_tracked = speaker.chunk_streams[0].is_tracked
    spans = [
        _Span(
            speaker,
            start * VAD_FRAME_SAMPLES,
            min(end * VAD_FRAME_SAMPLES, speaker.sample_count),
            _compute_mean_azimuth(azimuth[start:end], is_speech[start:end]) if is_tracked else mean_azimuth,
        )
        for start, end in find_speech_spans(speaker.gather_frames(lambda stream: stream.energy), is_speech)
    ]
    frames = (is_speech * ~azimuth.isnan())[::TRAJECTORY_HOP_FRAMES].nonzero()[:, 0] * TRAJECTORY_HOP_FRAMES
    times = ((frames + 0.5).double() * VAD_FRAME_SAMPLES / SAMPLE_RATE).round(decimals=2).tolist()
    trajectory = list(zip(times, map(to_degrees, azimuth[frames].tolist()), strict=True))
    return _SpeakerActivity(mean_azimuth, spans, trajectory)


def _make_timed_word(word: Word, span: _Span) -> TimedWord:
    def to_recording_time(seconds: float) -> float:
        return round(min(span.start / SAMPLE_RATE + seconds, span.end / SAMPLE_RATE), 3)

    return TimedWord(
        word=word.text,
        start_time=to_recording_time(word.start),
        end_time=to_recording_time(word.end),
        confidence=round(word.confidence, 3),
    )


def build_transcript(
    recording: RecordingInfo,
    speakers: list[SpeakerStream],
    recognizer: Recognizer | None,
    device: torch.device,
    has_directions: bool,
    drops_empty_segments: bool,
) -> Transcript:
    """Speakers are numbered by azimuth, or else by first speech. `drops_empty_segments` removes wordless segments."""
    activities = {speaker: _analyze_activity(speaker) for speaker in speakers}
    speakers = sorted(speakers, key=lambda speaker: activities[speaker].spans[0].start)
    if has_directions:
        speakers.sort(key=lambda speaker: activities[speaker].mean_azimuth or 0)
    spans = [span for speaker in speakers for span in activities[speaker].spans]
    words_by_span = _recognize_spans(recognizer, spans, device) if recognizer else {span: [] for span in spans}
    if recognizer and drops_empty_segments:
        spans = [span for span in spans if words_by_span[span]]
    speakers = list(dict.fromkeys(span.speaker for span in spans))
    labels = {speaker: f"speaker{index}" for index, speaker in enumerate(speakers)}
    filenames = {speaker: f"{recording.name}.{label}.wav" for speaker, label in labels.items()}
    segments = [
        Segment(
            session_id=recording.name,
            speaker=labels[span.speaker],
            start_time=round(span.start / SAMPLE_RATE, 3),
            end_time=round(span.end / SAMPLE_RATE, 3),
            words=" ".join(word.text for word in words_by_span[span]),
            azimuth=span.azimuth if has_directions else None,
            audio=filenames[span.speaker],
            timed_words=[_make_timed_word(word, span) for word in words_by_span[span]],
        )
        for span in spans
    ]
    trajectories = {label: activities[speaker].trajectory for speaker, label in labels.items() if has_directions}
    waveforms = Waveforms({filename: speaker for speaker, filename in filenames.items()})
    return Transcript(recording, segments, waveforms, trajectories)
