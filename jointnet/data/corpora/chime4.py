"""CHiME-4: isolated utterances recorded by a tablet array, with one file per channel."""

import re
from collections import defaultdict
from pathlib import Path

from jointnet.data.corpora.sessions import Part, Session
from jointnet.data.corpora.source import CorpusDirectory, make_device
from jointnet.data.manifests import Turn
from jointnet.data.text_normalizers import NORMALIZERS
from jointnet.spatial import Geometry
from jointnet.utils.errors import UserError

TABLET_MIC_COUNT = 6
DOT_LINE = re.compile(r"^(.*)\((\w+)\)\s*$", re.MULTILINE)
"""A line of a WSJ dot file: the text, then the utterance ID in parentheses."""


def _read_dot_files(paths: list[Path]) -> dict[str, str]:
    """Return the text by upper-case utterance ID."""
    return {name.upper(): text for path in paths for text, name in DOT_LINE.findall(path.read_text("latin-1"))}


def _find_complete_utterances(source: CorpusDirectory, part_name: str, audio_files: dict[str, Path]) -> dict[str, str]:
    """Return the text of each utterance that has all its channels. The text of tr05_simu comes from WSJ0."""
    part_texts = _read_dot_files(source.find_files(f"transcriptions/{part_name}.dot_all"))
    wsj_texts = _read_dot_files(source.find_files("*.dot")) if part_name == "tr05_simu" and not part_texts else {}
    if not part_texts and not wsj_texts:
        source.missing[part_name].append("WSJ0/**/*.dot" if part_name == "tr05_simu" else f"{part_name}.dot_all")
        return {}
    recorded_names = {file_name.partition(".")[0] for file_name in audio_files}
    environments = {name.rpartition("_")[2].lower() for name in recorded_names}
    for environment in source.facts["environments"]:
        if environment not in environments:
            source.missing[part_name].append(part_name.replace("_", f"_{environment}_"))
    texts = {}
    for name in sorted(recorded_names | part_texts.keys()):
        wsj_name = name.partition("_")[2].partition("_")[0]
        text = part_texts.get(name, wsj_texts.get(wsj_name))
        file_names = [f"{name}.CH{channel}.wav" for channel in source.facts["channels"]]
        missing = [file_name for file_name in file_names if file_name.upper() not in audio_files]
        if text is None:
            missing.append(f"the text of {name}")
        elif not missing:
            texts[name] = text
        source.missing[part_name] += missing
    return texts


def _select_tablet_channels(tablet: Geometry, channels: list[int]) -> Geometry:
    """Return the geometry of the 1-based `channels`, in that order."""
    if len(tablet.positions) != TABLET_MIC_COUNT:
        raise UserError(f"array: has {len(tablet.positions)} microphones. Give all {TABLET_MIC_COUNT} of the tablet.")
    positions = dict(zip(tablet.resolve_channels(TABLET_MIC_COUNT, "the tablet"), tablet.positions, strict=True))
    return Geometry(positions=[positions[channel - 1] for channel in channels])


def _make_session(name: str, text: str, files: list[Path], geometry: Geometry) -> Session:
    """`name` is SPEAKER_WSJID_ENVIRONMENT."""
    device = make_device("tablet", files, geometry)
    turn = Turn(name.partition("_")[0], 0.0, device.seconds, NORMALIZERS["chime4"](text))
    return Session(name=name, devices=[device], turns=[turn], condition=name.rpartition("_")[2])


def read_chime4(source: CorpusDirectory) -> list[Part]:
    channels = source.facts["channels"]
    geometry = _select_tablet_channels(source.geometry, channels)
    audio_files: dict[str, dict[str, Path]] = defaultdict(dict)
    (audio_paths,) = source.find_required_files("isolated/*_*_*/*.CH[1-6].wav")
    for path in audio_paths:
        audio_files[re.sub(r"_.*_", "_", path.parent.name)][path.name.upper()] = path
    texts_by_part = {
        part_name: _find_complete_utterances(source, part_name, audio_files[part_name])
        for part_name in source.facts["parts"]
        if part_name in audio_files
    }
    source.check_complete()
    parts = []
    for part_name, texts in texts_by_part.items():
        sessions = []
        for name, text in texts.items():
            files = [audio_files[part_name][f"{name}.CH{channel}.WAV"] for channel in channels]
            sessions.append(_make_session(name, text, files, geometry))
        parts.append(source.make_part(part_name, "chime4", sessions))
    return parts
