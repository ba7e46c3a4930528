"""Transcribe the meetings of make.py with a model, and with its recognizer on one microphone, and score both."""

import argparse
import sys
from pathlib import Path

sys.path.append(str(Path(__file__).resolve().parents[2]))

import jointnet
from jointnet.cli.process import configure_process
from jointnet.evaluate.meetings import METRICS, convert_to_seglst, count_meeting_errors
from jointnet.inference.model import InferenceModel
from jointnet.model import Description
from jointnet.recognize import normalize_text
from jointnet.utils.validation import read_json
from recipes.common import format_markdown_table


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("meetings", type=Path, nargs="+", help="the meetings' WAV files")
    parser.add_argument("--model", default="any_array")
    parser.add_argument("--out", type=Path, required=True, help="the directory for the transcripts")
    arguments = parser.parse_args()
    configure_process()
    model = jointnet.load(arguments.model)
    if model.recognizer is None:
        parser.error(f"--model: {arguments.model} has no recognizer")
    rows = []
    for path in arguments.meetings:
        reference = convert_to_seglst(read_json(path.with_suffix(".reference.json")), normalize_text)
        transcript = model.transcribe(path, "libricss")
        transcript.save(arguments.out)
        baseline_transcript = InferenceModel(Description()).transcribe(path, recognizer=model.recognizer)
        counts = count_meeting_errors(reference, convert_to_seglst(transcript, normalize_text))
        baseline_counts = count_meeting_errors(reference, convert_to_seglst(baseline_transcript, normalize_text))
        error_rates = [
            f"{100 * error_count / word_count:.1f}%"
            for error_count, word_count in [*counts.values(), baseline_counts["ORC-WER"]]
        ]
        speaker_count = len({segment["speaker"] for segment in transcript})
        rows.append([path.stem, counts["cpWER"][1], speaker_count, *error_rates])
    print(format_markdown_table(["Meeting", "Words", "Speakers detected", *METRICS, "ORC-WER, one microphone"], rows))


if __name__ == "__main__":
    main()
