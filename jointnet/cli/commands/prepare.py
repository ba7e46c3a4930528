"""A corpus or your own table as Lhotse manifests."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from jointnet.cli.options import ARRAY_HELP, add_output_argument

CORPORA = ("table", "librispeech", "libricss", "chime4", "chime6", "ami")


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("corpus", choices=CORPORA, metavar="CORPUS", help=", ".join(CORPORA))
    parser.add_argument("source", type=Path, metavar="SOURCE", help="the CSV table, or the corpus's directory")
    parser.add_argument("--array", help=f"{ARRAY_HELP}; for a corpus, in place of its preset")
    parser.add_argument("--edition", type=int, choices=[6, 7, 8], help="chime6's splits and text (default: 6)")
    parser.add_argument("--partial", action="store_true", help="skip files that are missing or damaged")
    add_output_argument(parser, "for the manifests")


def run(arguments: Namespace) -> None:
    from jointnet.data.corpora.prepare import prepare_corpus

    options = {name: getattr(arguments, name) for name in ("array", "edition", "partial")}
    for directory, cuts in prepare_corpus(arguments.corpus, arguments.source, arguments.out, **options).items():
        utterances = [supervision for cut in cuts for supervision in cut.supervisions]
        text_count = sum(bool(utterance.text) for utterance in utterances)
        speaker_count = len({utterance.speaker for utterance in utterances})
        minutes = sum(cut.duration for cut in cuts) / 60
        print(
            f"{directory}: {len(utterances)} utterances ({text_count} with text), {speaker_count} speakers, "
            f"{minutes:.1f} min"
        )
