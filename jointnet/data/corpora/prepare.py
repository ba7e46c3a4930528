"""`jointnet prepare`: convert a table or a corpus to one directory of manifests per part."""

import glob
import logging
from functools import cache
from pathlib import Path

from lhotse import CutSet

from jointnet.data.corpora.legacy_outputs import is_legacy_directory
from jointnet.data.corpora.librispeech import read_librispeech
from jointnet.data.corpora.sessions import MAX_CUT_SECONDS, MAX_CUT_TALKER_COUNT, SESSIONS_FILENAME, Part
from jointnet.data.corpora.source import CorpusDirectory
from jointnet.data.manifests import MANIFEST_FILENAMES, write_manifests
from jointnet.data.table import read_table
from jointnet.io.atomic_write import write_json
from jointnet.io.outputs import OutputSet
from jointnet.utils.errors import UserError

log = logging.getLogger(__name__)

PART_FILENAMES = SESSIONS_FILENAME, *MANIFEST_FILENAMES


def _read_parts(source: CorpusDirectory, edition: int) -> list[Part]:
    from jointnet.data.corpora import ami, chime4, chime6, libricss  # Deferred: they import all of Lhotse's recipes.

    readers = {"libricss": libricss.read_libricss, "chime4": chime4.read_chime4, "ami": ami.read_ami}
    parts = chime6.read_chime6(source, edition) if source.corpus == "chime6" else readers[source.corpus](source)
    if not (parts := [part for part in parts if part.sessions]):
        raise UserError(f"{source.root}: holds no complete session of {source.corpus}. Unpack the archives again.")
    return parts


def _declare_outputs(
    directory: Path, inputs: list[str | Path], cuts_by_part: dict[str, CutSet], parts: list[Part]
) -> OutputSet:
    """The set covers only the parts being written, so other subdirectories of `directory` are left alone."""
    parts_by_name = {part.name: part for part in parts}
    names_by_directory = {directory / part_name: part_name for part_name in cuts_by_part}

    @cache
    def is_legacy_part(part_directory: Path) -> bool:
        part_name = names_by_directory[part_directory]
        return is_legacy_directory(part_directory, cuts_by_part[part_name], parts_by_name.get(part_name))

    patterns = [glob.escape(Path(part_name, name).as_posix()) for part_name in cuts_by_part for name in PART_FILENAMES]
    return OutputSet(directory, "prepare", inputs, patterns, lambda path: is_legacy_part(path.parent))


def prepare_corpus(
    corpus: str,
    source: Path,
    output_directory: Path,
    array: str | None = None,
    edition: int | None = None,
    partial: bool = False,
) -> dict[Path, CutSet]:
    """Read and validate all of `source`, then write the manifests. Return the cuts by output directory."""
    if edition is not None and corpus != "chime6":
        raise UserError(f"--edition: applies to chime6 only, and {corpus} has none. Remove the option.")
    if array is not None and corpus == "librispeech":
        raise UserError("--array: librispeech is mono speech. Remove the option, and set data.scenes.array to train.")
    parts: list[Part] = []
    if corpus == "table":
        cuts_by_part = {"": read_table(source, array, partial)}
    elif corpus == "librispeech":
        cuts_by_part = read_librispeech(source, partial)
    else:
        parts = _read_parts(CorpusDirectory(corpus, source, array, partial), edition or 6)
        cuts_by_part = {
            part.name: CutSet.from_cuts(cut for session in part.sessions for cut in session.make_training_cuts())
            for part in parts
        }
        log.info(
            "Training cuts have at most %g s and %d talkers. Scoring uses every utterance.",
            MAX_CUT_SECONDS,
            MAX_CUT_TALKER_COUNT,
        )
    inputs: list[str | Path] = [corpus, source, str(edition or 6)]
    outputs = _declare_outputs(output_directory, inputs, cuts_by_part, parts)
    with outputs.stage() as staging_directory:
        for part_name, cuts in cuts_by_part.items():
            write_manifests(cuts, staging_directory / part_name)
        for part in parts:
            write_json(
                staging_directory / part.name / SESSIONS_FILENAME, part.model_dump(mode="json", exclude_none=True)
            )
    return {output_directory / part_name: cuts for part_name, cuts in cuts_by_part.items()}
