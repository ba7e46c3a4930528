"""Draw the README's figure: one microphone's waveform of a short meeting, and each speaker's `transcribe` output."""

import argparse
import textwrap
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from torch import Tensor

import jointnet
from jointnet.inference.seglst import Segment
from jointnet.io.audio import SAMPLE_RATE, read_audio
from jointnet.utils.html_templates import COLORS

ENVELOPE_HOP = 80
CHARACTERS_PER_FIGURE_WIDTH = 165


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("meeting", type=Path, help="a WAV file of make.py, of about 15 s")
    parser.add_argument("--out", type=Path, required=True)
    arguments = parser.parse_args()
    transcript = jointnet.load("any_array").transcribe(arguments.meeting, "libricss")
    mixture = read_audio(arguments.meeting)[0]
    rows: dict[str, tuple[Tensor, list[Segment]]] = {"one of 7\nmicrophones": (mixture, [])}
    for audio_name, waveform in transcript.waveforms.items():
        segments = [segment for segment in transcript if segment["audio"] == audio_name]
        rows[f"{segments[0]['speaker']}\nat {segments[0]['azimuth']:.0f}°"] = waveform, segments
    figure = Figure(figsize=(11, len(rows)), dpi=100, layout="constrained")
    panels = figure.subplots(len(rows), sharex=True, sharey=True)
    for panel, color, (label, (waveform, segments)) in zip(panels, ["#777777", *COLORS], rows.items(), strict=False):
        envelope = (waveform.unfold(0, ENVELOPE_HOP, ENVELOPE_HOP).abs().amax(1) / mixture.abs().max()).numpy()
        times = np.arange(len(envelope)) * ENVELOPE_HOP / SAMPLE_RATE
        panel.fill_between(times, -envelope, envelope, color=color, linewidth=0)
        for segment in segments:
            width_fraction = (segment["end_time"] - segment["start_time"]) / transcript.seconds
            text = textwrap.fill(segment["words"], round(CHARACTERS_PER_FIGURE_WIDTH * width_fraction))
            panel.text(segment["start_time"], -0.85, text, va="top", fontsize=9)
        panel.set(xlim=(0, transcript.seconds), ylim=(-2.2, 1), yticks=[])
        panel.set_ylabel(label, rotation=0, ha="right", va="center", color=color)
        panel.spines[["top", "right", "left", "bottom"]].set_visible(False)
        panel.tick_params(bottom=panel is panels[-1])
    panels[-1].xaxis.set_major_formatter("{x:g} s")
    figure.savefig(arguments.out, metadata={"Software": None})


if __name__ == "__main__":
    main()
