"""Transcript entries: SegLST, extended by azimuth, audio file and word times. Times are seconds in the recording."""

from typing import Any, TypedDict


class TimedWord(TypedDict):
    word: str
    start_time: float
    end_time: float
    confidence: float


class Segment(TypedDict):
    session_id: str
    speaker: str
    start_time: float
    end_time: float
    words: str
    azimuth: float | None
    audio: str
    timed_words: list[TimedWord]


class Update(TypedDict):
    """The current hypothesis for a live utterance. It replaces the speaker's last update, unless that was `final`."""

    session_id: str
    speaker: str
    start_time: float
    end_time: float
    words: str
    azimuth: float | None
    final: bool
    time: float
    """Seconds of audio pushed so far."""


Trajectory = list[tuple[float, float]]
"""(seconds, azimuth in degrees) every 0.1 s of a speaker's speech."""


def make_silence_segment(session_id: str, seconds: float) -> dict[str, Any]:
    """Return SegLST's entry for a session without speech. meeteval treats a session with no entry as missing."""
    return {"session_id": session_id, "speaker": "none", "start_time": 0.0, "end_time": round(seconds, 3), "words": ""}
