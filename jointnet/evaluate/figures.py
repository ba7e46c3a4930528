"""The report's plots, each returned as a PNG file."""

from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes
from torch import Tensor

from jointnet.io.audio import SAMPLE_RATE
from jointnet.spatial import Grid, Stft
from jointnet.spatial.numerics import make_safe_denominator, power
from jointnet.utils.html_templates import COLORS
from jointnet.utils.plots import create_subplots, encode_png

SPECTROGRAM_RANGE_DB = 60
MAX_BEAM_GAIN_DB = 5
MIN_BEAM_GAIN_DB = -25
NYQUIST_KHZ = SAMPLE_RATE / 2000

Lines = dict[str, tuple[list[float], list[float]]]
"""(x, y) by legend label."""


def _draw_reference_doas(panel: Axes, azimuths: Sequence[float], color: str) -> None:
    for index, azimuth in enumerate(azimuths):
        panel.axvline(azimuth, color=color, linestyle="--", linewidth=1, label="reference" if index == 0 else None)
    panel.set(xlim=(0, 360), xticks=range(0, 361, 60), xlabel="azimuth (°)")


def plot_curves(lines_by_title: dict[str, Lines], x_label: str = "step", column_count: int = 4) -> bytes:
    """One panel per title. Losses and norms that span more than a factor of 20 get a logarithmic axis."""
    figure, panels = create_subplots(len(lines_by_title), column_count)
    for panel, (title, lines) in zip(panels, lines_by_title.items(), strict=True):
        for index, (label, (x, y)) in enumerate(lines.items()):
            color = COLORS[index % len(COLORS) if label else title.startswith("valid/")]
            panel.plot(x, y, "o-" if len(x) < 20 else "-", color=color, markersize=3, label=label)
        values = [value for _, y in lines.values() for value in y]
        if title.startswith(("loss/", "norm/")) and max(values) > 20 * min(values) > 0:
            panel.set_yscale("log")
            panel.yaxis.set_major_formatter("{x:g}")
            panel.yaxis.set_minor_formatter("")
        if any(lines):
            panel.legend(fontsize=6, framealpha=0.6)
        panel.set_title(title, fontsize=10, parse_math=False)
        panel.set_xlabel(x_label, fontsize=8)
        panel.grid(alpha=0.25)
    return encode_png(figure)


def plot_posteriors(grid: Grid, posteriors: Tensor, activities: Tensor, reference_azimuths: Sequence[float]) -> bytes:
    """The DOA `posteriors` (slot, point), dotted for inactive slots, and the reference azimuths in degrees."""
    figure, (panel,) = create_subplots(1, 1, row_height=1.9)
    azimuths = grid.azimuth.rad2deg().tolist()
    for slot, (posterior, activity) in enumerate(zip(posteriors.tolist(), activities.tolist(), strict=True)):
        line_style = "-" if activity > 0.5 else ":"
        label = f"slot {slot}, activity {activity:.2f}"
        panel.plot(azimuths, posterior, line_style, color=COLORS[slot % len(COLORS)], label=label)
    _draw_reference_doas(panel, reference_azimuths, "black")
    panel.set_ylabel("posterior")
    panel.legend(fontsize=8, frameon=False, loc="center left", bbox_to_anchor=(1, 0.5))
    return encode_png(figure)


def plot_beam_patterns(gains_by_title: dict[str, Tensor], reference_azimuths: Sequence[float]) -> bytes:
    """One panel per power gain (freq, azimuth)."""
    figure, panels = create_subplots(len(gains_by_title), max(2, len(gains_by_title)))
    for panel, (title, gain) in zip(panels, gains_by_title.items(), strict=True):
        image = panel.imshow(
            10 * np.log10(gain.cpu().numpy() + 1e-12),
            "viridis",
            vmin=MIN_BEAM_GAIN_DB,
            vmax=MAX_BEAM_GAIN_DB,
            origin="lower",
            aspect="auto",
            extent=(-1, 359, 0, NYQUIST_KHZ),
        )
        _draw_reference_doas(panel, reference_azimuths, "white")
        panel.set_title(title, fontsize=10)
        panel.set_ylabel("kHz")
    figure.colorbar(image, ax=panels, label="dB", pad=0.01)
    return encode_png(figure)


def plot_spectrograms(waveforms_by_title: dict[str, Tensor]) -> bytes:
    """One panel per waveform, all relative to the peak of the first."""
    stft = Stft(size=512, hop=128)
    spectrograms = [power(stft.analyze(waveform.cpu())) for waveform in waveforms_by_title.values()]
    peak_power = make_safe_denominator(spectrograms[0].max())
    figure, panels = create_subplots(len(spectrograms), max(3, min(len(spectrograms), 4)))
    for panel, (title, waveform), spectrogram in zip(panels, waveforms_by_title.items(), spectrograms, strict=True):
        level_db = 10 * np.log10((spectrogram / peak_power).numpy() + 1e-12)
        extent = (0, len(waveform) / SAMPLE_RATE, 0, NYQUIST_KHZ)
        panel.imshow(
            level_db, "magma", vmin=-SPECTROGRAM_RANGE_DB, vmax=0, origin="lower", aspect="auto", extent=extent
        )
        panel.set_title(title, fontsize=10)
        panel.set(xlabel="s", ylabel="kHz")
    return encode_png(figure)
