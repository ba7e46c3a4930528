"""The files of a saved transcript, as the overwrite policy sees them."""

import glob
import json
import wave
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from jointnet.inference.formats import FORMATS, format_timestamp
from jointnet.inference.recording import RecordingInfo
from jointnet.inference.seglst import Segment
from jointnet.io.audio import SAMPLE_RATE
from jointnet.io.outputs import OutputSet
from jointnet.utils.errors import UserError, suggest_closest_name

SILENCE_SUFFIX = ".silence.json"
AUDIO_SUFFIX_PATTERNS = [
    f".{label}{layout}.wav" for label in ("speaker[0-9]", "speaker[0-9][0-9]", "beam") for layout in ("", ".stereo")
]


def _is_unedited_segment(segment: Segment, name: str) -> bool:
    return (
        segment["session_id"] == name
        and segment["audio"] == f"{name}.{segment['speaker']}.wav"
        and segment["words"] == " ".join(word["word"] for word in segment["timed_words"])
    )


def _is_legacy_output(recording: RecordingInfo, path: Path) -> bool:
    """Recognize a file of a version 0.1 transcript: its JSON is self-consistent, and name and duration match."""
    duration = format_timestamp(recording.sample_count / SAMPLE_RATE)[:8]
    try:
        segments = json.loads(path.with_name(f"{recording.name}.json").read_bytes())
        page = path.with_name(f"{recording.name}.html").read_text("utf-8")
        if " · jointnet</title>" not in page or f">{duration} of audio" not in page or not isinstance(segments, list):
            return False
        if not all(_is_unedited_segment(segment, recording.name) for segment in segments):
            return False
        audio_paths = {path.with_name(segment["audio"]) for segment in segments}
        for audio_path in audio_paths | ({path} if path.suffix == ".wav" else set()):
            if audio_path.exists():
                with wave.open(str(audio_path)) as audio:
                    if (audio.getframerate(), audio.getnframes()) != (SAMPLE_RATE, recording.sample_count):
                        return False
        renderers = {text_format.suffix: text_format.render for text_format in FORMATS.values()}
        if path.suffix in renderers:
            return path.read_text("utf-8") == renderers[path.suffix](segments)
    except (OSError, EOFError, ValueError, KeyError, TypeError, wave.Error):
        return False
    return path.name != recording.name + SILENCE_SUFFIX


def make_transcript_outputs(recording: RecordingInfo, directory: Path, formats: Sequence[str]) -> OutputSet:
    if unknown_names := [name for name in formats if name not in FORMATS]:
        raise UserError(f"formats: there is no '{unknown_names[0]}'. {suggest_closest_name(unknown_names[0], FORMATS)}")
    suffixes = [*AUDIO_SUFFIX_PATTERNS, *(FORMATS[name].suffix for name in formats), ".html", SILENCE_SUFFIX, ".json"]
    patterns = [glob.escape(recording.name) + suffix for suffix in suffixes]
    return OutputSet(directory, "transcribe", recording.inputs, patterns, partial(_is_legacy_output, recording))
