"""The HTML page of a transcript: a lane and a player per speaker, any azimuths, the text, and a speaker editor."""

from collections.abc import Sequence
from typing import NamedTuple

from jointnet.inference.formats import format_timestamp
from jointnet.inference.seglst import Segment, Trajectory
from jointnet.utils.html_templates import COLORS, render_page

PLOT_WIDTH = 920
PLOT_HEIGHT = 270
TICK_INTERVALS = (1, 2, 5, 10, 30, 60, 120, 300, 600, 1800, 3600, 7200, 14400)
"""In seconds."""
MAX_TICK_COUNT = 10


class _Speaker(NamedTuple):
    label: str
    number: int
    color: str
    audio: str
    lane_path: str
    azimuth_path: str


def _make_lane_path(segments: Sequence[Segment], seconds: float) -> str:
    """Return SVG path data with a horizontal line of at least one pixel per segment."""
    scale = PLOT_WIDTH / seconds
    return "".join(
        f"M{scale * segment['start_time']:.1f} 0h{max(1, scale * (segment['end_time'] - segment['start_time'])):.1f}"
        for segment in segments
    )


def _make_azimuth_path(trajectory: Trajectory, seconds: float) -> str:
    """Return SVG path data with one dot per occupied pixel."""
    pixels = {
        (round(PLOT_WIDTH * time / seconds), round(PLOT_HEIGHT * (1 - azimuth / 360))) for time, azimuth in trajectory
    }
    return "".join(f"M{x} {y}h0" for x, y in sorted(pixels))


def render_html(name: str, seconds: float, segments: Sequence[Segment], trajectories: dict[str, Trajectory]) -> str:
    interval = next(
        (interval for interval in TICK_INTERVALS if seconds / interval <= MAX_TICK_COUNT), TICK_INTERVALS[-1]
    )
    audio_files = {segment["speaker"]: segment["audio"] for segment in segments}
    labels = sorted(audio_files, key=lambda label: (len(audio_files[label]), audio_files[label]))  # In numeric order.
    speakers = {
        label: _Speaker(
            label,
            number,
            COLORS[number % len(COLORS)],
            audio_files[label],
            _make_lane_path([segment for segment in segments if segment["speaker"] == label], seconds),
            _make_azimuth_path(trajectories.get(label, []), seconds),
        )
        for number, label in enumerate(labels)
    }
    return render_page(
        "inference/transcript_page.html",
        title=name,
        size=(PLOT_WIDTH, PLOT_HEIGHT),
        seconds=seconds,
        ticks=[(PLOT_WIDTH * time / seconds, format_timestamp(time)[:8]) for time in range(0, int(seconds), interval)],
        speakers=speakers,
        segments=segments,
        format_timestamp=format_timestamp,
    )
