"""Transcript formats besides SegLST: plain text, SRT subtitles and RTTM."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from jointnet.inference.seglst import Segment, TimedWord

MAX_CUE_CHARACTERS = 70
MAX_CUE_SECONDS = 6.0
MAX_CUE_PAUSE_SECONDS = 0.8
CUE_HOLD_SECONDS = 0.3
"""How long a cue is shown after its last word, unless the speaker's next cue starts earlier."""


def format_timestamp(seconds: float) -> str:
    """Return HH:MM:SS,mmm."""
    whole_seconds, milliseconds = divmod(round(seconds * 1000), 1000)
    return f"{whole_seconds // 3600:02d}:{whole_seconds // 60 % 60:02d}:{whole_seconds % 60:02d},{milliseconds:03d}"


def _format_text_line(segment: Segment) -> str:
    azimuth = "" if segment["azimuth"] is None else f" ({round(segment['azimuth']) % 360}°)"
    return f"[{format_timestamp(segment['start_time'])[:8]}] {segment['speaker']}{azimuth}: {segment['words']}".rstrip()


def format_text(segments: Sequence[Segment]) -> str:
    return "".join(f"{_format_text_line(segment)}\n" for segment in segments)


def _fits_in_cue(cue_words: list[TimedWord], word: TimedWord) -> bool:
    return (
        sum(len(cue_word["word"]) + 1 for cue_word in cue_words) + len(word["word"]) <= MAX_CUE_CHARACTERS
        and word["end_time"] - cue_words[0]["start_time"] <= MAX_CUE_SECONDS
        and word["start_time"] - cue_words[-1]["end_time"] <= MAX_CUE_PAUSE_SECONDS
    )


def _split_into_cues(segment: Segment) -> Iterator[tuple[float, float, str]]:
    """Yield (start, end, text)."""
    cues: list[list[TimedWord]] = []
    for word in segment["timed_words"]:
        if not cues or not _fits_in_cue(cues[-1], word):
            cues.append([])
        cues[-1].append(word)
    max_end_times = [words[0]["start_time"] for words in cues[1:]] + [segment["end_time"]]
    for words, max_end_time in zip(cues, max_end_times, strict=False):
        text = f"{segment['speaker']}: {' '.join(word['word'] for word in words)}"
        yield words[0]["start_time"], min(words[-1]["end_time"] + CUE_HOLD_SECONDS, max_end_time), text


def format_srt(segments: Sequence[Segment]) -> str:
    cues = sorted(cue for segment in segments for cue in _split_into_cues(segment))
    return "".join(
        f"{index}\n{format_timestamp(start)} --> {format_timestamp(end)}\n{text}\n\n"
        for index, (start, end, text) in enumerate(cues, 1)
    )


def format_rttm_field(text: str) -> str:
    """RTTM fields are separated by spaces, so spaces in `text` become underscores."""
    return "_".join(text.split())


def format_rttm(segments: Sequence[Segment]) -> str:
    return "".join(
        f"SPEAKER {format_rttm_field(segment['session_id'])} 1 {segment['start_time']:.3f} "
        f"{segment['end_time'] - segment['start_time']:.3f} <NA> <NA> "
        f"{format_rttm_field(segment['speaker'])} <NA> <NA>\n"
        for segment in segments
    )


class TextFormat(NamedTuple):
    suffix: str
    render: Callable[[Sequence[Segment]], str]


FORMATS = {
    "text": TextFormat(".txt", format_text),
    "srt": TextFormat(".srt", format_srt),
    "rttm": TextFormat(".rttm", format_rttm),
}
