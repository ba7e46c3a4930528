"""Localize, separate and transcribe the speakers in recordings."""

from argparse import ArgumentParser, ArgumentTypeError, Namespace
from collections import Counter
from pathlib import Path

from jointnet.cli.loading import load_model
from jointnet.cli.options import (
    ARRAY_HELP,
    AUDIO_HELP,
    MODEL_HELP,
    add_output_argument,
    add_plugin_argument,
    add_sectors_argument,
    parse_positive_int,
)
from jointnet.cli.printing import print_transcript
from jointnet.cli.process import configure_process
from jointnet.inference.formats import FORMATS
from jointnet.utils.errors import UserError
from jointnet.utils.resources import DEFAULT_MODEL


def _parse_formats(text: str) -> list[str]:
    names = text.lower().split(",")
    if unknown_names := [name for name in names if name not in FORMATS]:
        raise ArgumentTypeError(f"{unknown_names[0]!r} is not one of {', '.join(FORMATS)}")
    return names


def _parse_enrollment(text: str) -> tuple[str, Path]:
    name, _, path = text.partition("=")
    if not (name and path):
        raise ArgumentTypeError(f"{text!r} is not NAME=FILE")
    return name, Path(path).expanduser()


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("audio", nargs="+", type=Path, metavar="AUDIO", help=AUDIO_HELP)
    parser.add_argument("--array", help=ARRAY_HELP)
    parser.add_argument("--model", default=DEFAULT_MODEL, help=f"{MODEL_HELP} (default: %(default)s)")
    parser.add_argument(
        "--recognizer",
        help="a Hugging Face name, a directory, another model, or 'none' for no words (default: the model's)",
    )
    parser.add_argument(
        "--talkers", type=parse_positive_int, metavar="N", help="exactly N speakers (default: estimate the count)"
    )
    parser.add_argument(
        "--enroll",
        type=_parse_enrollment,
        action="append",
        default=[],
        metavar="NAME=FILE",
        help="give NAME to the speaker whose voice is in FILE; repeat it for each person",
    )
    add_sectors_argument(parser)
    parser.add_argument("--direction", type=float, metavar="DEGREES", help="keep only speakers near this azimuth")
    parser.add_argument("--beamwidth", type=float, metavar="DEGREES", help="that region's full width (default: 30)")
    parser.add_argument(
        "--format",
        type=_parse_formats,
        action="extend",
        default=[],
        metavar="F,F",
        help=f"also write: {', '.join(FORMATS)}",
    )
    parser.add_argument(
        "--hypotheses", dest="beam", type=parse_positive_int, metavar="N", help="the beam size of a beam search"
    )
    parser.add_argument("--lm", metavar="FILE", help="a word n-gram model to fuse, as ARPA or KenLM")
    parser.add_argument("--lm-weight", type=float, metavar="W", help="(default: 0.5)")
    parser.add_argument("--word-bonus", type=float, metavar="B", help="added per word in a search (default: 0)")
    add_output_argument(parser, "for STEM.json, STEM.html and the speakers' WAVs")
    add_plugin_argument(parser)


def run(arguments: Namespace) -> None:
    from jointnet.inference.enrollment import Enrollment
    from jointnet.inference.offline import check_talker_count
    from jointnet.inference.recording import open_recording
    from jointnet.inference.transcript_files import make_transcript_outputs
    from jointnet.io.channel_files import group_channels
    from jointnet.layers.plugins import import_plugins
    from jointnet.recognize import Search
    from jointnet.utils.progress import track_progress
    from jointnet.utils.validation import validate

    clips = dict(arguments.enroll)
    if len(clips) < len(arguments.enroll):
        raise UserError("--enroll: a name is given twice. Give one clip per name.")
    configure_process()
    import_plugins(arguments.plugin)
    search_values = {name: value for name in Search.model_fields if (value := getattr(arguments, name)) is not None}
    model = load_model(arguments.model, arguments.recognizer, validate(Search, search_values, prefix="search"))
    paths: list[Path] = list(dict.fromkeys(arguments.audio))
    path_groups = group_channels(paths) if model.needs_array else [[path] for path in paths]
    recordings = [
        open_recording(group, arguments.array, needs_array=model.needs_array, is_blind=model.is_blind).within(
            arguments.sectors
        )
        for group in path_groups
    ]
    name, name_count = Counter(recording.name for recording in recordings).most_common(1)[0]
    if name_count > 1:
        raise UserError(
            f"{name}.json: two of the recordings would be written to it. Rename one, or give each another --out."
        )
    for recording in recordings:
        check_talker_count(model, recording, arguments.talkers)
        make_transcript_outputs(recording.info, arguments.out, arguments.format).check()
    for recording in recordings:
        _ = recording.chunks  # Decodes every sample, so that a corrupt file is reported before any inference.
    enrollment = Enrollment(model, clips) if clips else None
    for recording in track_progress(recordings, "Transcribing"):
        transcript = model.transcribe(
            recording, talkers=arguments.talkers, direction=arguments.direction, beamwidth=arguments.beamwidth
        )
        if enrollment is not None:
            enrollment.label_speakers(transcript)
        print_transcript(transcript, transcript.save(arguments.out, arguments.format))
