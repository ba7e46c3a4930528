"""Find faulty or clipped channels, and check that audio fits its array."""

from __future__ import annotations

import json
from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import TYPE_CHECKING

from jointnet.cli.options import ARRAY_HELP, AUDIO_HELP

if TYPE_CHECKING:
    from jointnet.evaluate.recording_diagnostics import RecordingDiagnostics


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("audio", nargs="+", type=Path, metavar="AUDIO", help=AUDIO_HELP)
    parser.add_argument("--array", help=ARRAY_HELP)


def _describe_geometry_fit(diagnostics: RecordingDiagnostics) -> list[str]:
    if not diagnostics.has_geometry:
        return ["Its array is not known, so it gives no azimuths. Pass --array to check a geometry."]
    score = diagnostics.geometry_score
    if score is None:
        return ["Whether it fits the array cannot be determined. That needs a coherent source on two working channels."]
    if diagnostics.fits_geometry:
        return [
            f"It fits the array ({score:.2f} of 1), as it would any rotation or reflection of the array onto itself."
        ]
    if diagnostics.proposed_array is None:
        return [f"It does not fit the array ({score:.2f} of 1). Check the positions and their unit."]
    return [
        f"It does not fit the array ({score:.2f} of 1), but fits this one ({diagnostics.proposed_score:.2f}):",
        json.dumps(diagnostics.proposed_array),
    ]


def run(arguments: Namespace) -> None:
    from jointnet.evaluate.recording_diagnostics import diagnose_recording
    from jointnet.io.channel_files import group_channels

    for paths in group_channels(list(dict.fromkeys(arguments.audio))):
        diagnostics = diagnose_recording(paths, arguments.array)
        fault_lines = [f"Channel {channel}: {fault}." for channel, fault in sorted(diagnostics.faults.items())]
        lines = [*(fault_lines or ["All channels work."]), *_describe_geometry_fit(diagnostics)]
        print(diagnostics.source, *lines, sep="\n  ")
