"""Converting a user's table to Lhotse cuts."""

import logging
import math
import os
import unicodedata
from collections import defaultdict
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
from lhotse import CutSet
from lhotse.cut import Cut

from jointnet.data.manifests import (
    TIME_TOLERANCE_SECONDS,
    Turn,
    find_cross_talk,
    group_overlapping_turns,
    make_cut,
    make_recording,
)
from jointnet.io.audio import read_blocks
from jointnet.io.audio_decoder import AudioInfo, AudioProbe, DamagedAudioError, probe_audio
from jointnet.io.csv_tables import Row, read_user_rows
from jointnet.spatial import Geometry
from jointnet.utils.errors import UserError, format_truncated_list

log = logging.getLogger(__name__)

OPTIONAL_COLUMNS = "speaker", "text", "start", "end", "azimuth"
MAX_LISTED_FILES = 20
DUAL_MONO_THRESHOLD_DB = -50
"""Channels that differ by less than this, relative to their level, are copies of one signal."""
CROSS_TALK_REASON = "overlaps another speaker on a mono file"


@dataclass(frozen=True)
class FileFault:
    """Why some rows of a table have no usable audio."""

    rows: list[Row]
    reason: str
    is_damage: bool = True

    def __str__(self) -> str:
        return f"line {self.rows[0].line_number}: {self.rows[0].cells['audio']}: {self.reason}"


@dataclass
class Table:
    """A table's cuts, and the rows that have none."""

    path: Path
    cuts: list[Cut] = field(default_factory=list)
    faults: list[FileFault] = field(default_factory=list)
    cross_talk_rows: list[Row] = field(default_factory=list)

    @property
    def skipped(self) -> dict[str, str]:
        """The reason for each row without a cut, by the table's name and the line."""
        reasons = [(row, f"{row.cells['audio']}: {fault.reason}") for fault in self.faults for row in fault.rows]
        reasons += [(row, CROSS_TALK_REASON) for row in self.cross_talk_rows]
        return {f"{self.path.name}, line {row.line_number}": reason for row, reason in reasons}

    def report_faults(self, skip_damaged: bool, skip_missing: bool) -> None:
        """Log the rows that are left out. Raise `UserError` if any may not be, or if no row remains."""
        faults = format_truncated_list(self.faults, MAX_LISTED_FILES)
        is_refused = any(not (skip_damaged if fault.is_damage else skip_missing) for fault in self.faults)
        if is_refused or (self.faults and not self.cuts):
            hint = ", or leave them out with 'jointnet prepare table --partial'" if self.cuts else ""
            raise UserError(f"{self.path}: {faults}. Correct the paths or replace the files{hint}.")
        if self.faults:
            row_count = sum(len(fault.rows) for fault in self.faults)
            log.warning("%s: leaving out %d row(s) without usable audio: %s", self.path, row_count, faults)
        if self.cross_talk_rows:
            lines = format_truncated_list([row.line_number for row in self.cross_talk_rows])
            cause = f"lines {lines} overlap on a file with 1 channel, so they are a mixture and not single talkers"
            if not self.cuts:
                raise UserError(f"{self.path}: {cause}. Name the array's multichannel file, or list clean utterances.")
            log.warning("%s: leaving out %d rows: %s", self.path, len(self.cross_talk_rows), cause)


def _read_rows(path: Path) -> list[Row]:
    """The rows, with normalized speaker names and whitespace."""
    rows = read_user_rows(path, ["audio"], OPTIONAL_COLUMNS)
    spellings: dict[str, str] = {}
    for row in rows:
        row.cells["text"] = " ".join(row.cells.get("text", "").split())
        speaker = unicodedata.normalize("NFKC", row.cells.get("speaker", ""))
        row.cells["speaker"] = speaker
        if speaker and (first_spelling := spellings.setdefault(speaker.casefold().rstrip("."), speaker)) != speaker:
            raise UserError(
                f"{row.location}: speaker {speaker!r} is nearly {first_spelling!r}. Use one spelling for one speaker, "
                "and clearly different names for two."
            )
    return rows


def _parse_turn(row: Row, file_seconds: float, default_speaker: str) -> Turn:
    start = row.parse_number("start", "seconds") or 0.0
    end = row.parse_number("end", "seconds")
    end = file_seconds if end is None else end
    azimuth = row.parse_number("azimuth", "degrees")
    if not 0 <= start < min(end, file_seconds) or end > file_seconds + TIME_TOLERANCE_SECONDS:
        duration = f", which lasts {file_seconds:.2f} s" if math.isfinite(file_seconds) else ""
        raise UserError(
            f"{row.location}: {start:g} to {end:g} s is not a span of {row.cells['audio']}{duration}. "
            "Give start and end in seconds, with start first."
        )
    speaker = row.cells["speaker"] or default_speaker
    text = row.cells["text"] or None
    return Turn(speaker, start, min(end, file_seconds), text, None if azimuth is None else azimuth % 360)


def _is_dual_mono(audio: Path) -> bool:
    signal_energy = 0.0
    difference_energy = 0.0
    for block in read_blocks(audio, 2**18):
        signal_energy += float(np.square(block[0]).sum())
        difference_energy += float(np.square(block[1:] - block[0]).sum())
        if difference_energy > signal_energy * 10 ** (DUAL_MONO_THRESHOLD_DB / 10):
            return False
    return True


def _find_geometry(audio: Path, channel_count: int, array: Geometry | None, location: str) -> Geometry | None:
    """A file's array. None for mono speech, also where it is stored as identical channels."""
    if channel_count == 1:
        return None
    try:
        geometry = Geometry.from_sidecar(audio) if array is None else array
        geometry.resolve_channels(channel_count, str(audio))
    except UserError as error:
        if _is_dual_mono(audio):
            return None
        raise UserError(f"{location}: {error} If it is one talker's speech, convert it to mono.") from None
    return geometry


def _parse_distinct_turns(rows: list[Row], file_seconds: float, name: str, is_mono: bool) -> dict[Turn, Row]:
    """One file's turns with their rows. A row that repeats an earlier one is logged and dropped."""
    rows_by_turn = {}
    first_rows: dict[tuple[object, ...], Row] = {}
    duplicates = []
    for index, row in enumerate(rows):
        turn = _parse_turn(row, file_seconds, name if is_mono else f"{name}-{index}")
        text = row.cells["text"].casefold()
        # A named speaker has one text per span. Rows without a name are told apart by their labels.
        talker = row.cells["speaker"] or (text, turn.azimuth)
        first_row = first_rows.setdefault((turn.start, turn.end, talker, text if is_mono else None), row)
        if first_row is row:
            rows_by_turn[turn] = row
        elif first_row.cells["text"].casefold() == text:
            duplicates.append(f"line {row.line_number} (as line {first_row.line_number})")
        else:
            raise UserError(
                f"{row.location}: has the audio, times and speaker of line {first_row.line_number}, but another text. "
                "Remove one, or give each its start and end."
            )
    if duplicates:
        log.warning("%s: ignoring duplicate rows: %s", rows[0].table, format_truncated_list(duplicates))
    return rows_by_turn


def _add_file(table: Table, name: str, audio: Path, rows: list[Row], probe: AudioProbe, array: Geometry | None) -> None:
    """Add the cuts of one audio file's rows to `table`."""
    geometry = _find_geometry(audio, probe.info.channels, array, rows[0].location)
    # Of a truncated file, only rows that state an end within the remaining audio are known to be complete.
    file_seconds = math.inf if probe.is_truncated else probe.info.seconds
    rows_by_turn = _parse_distinct_turns(rows, file_seconds, name, geometry is None)
    turns = list(rows_by_turn)
    cross_talk_indices = set()
    if geometry is None:
        cross_talk_indices = find_cross_talk(
            [replace(turn, speaker=row.cells["speaker"] or row.location) for turn, row in rows_by_turn.items()]
        )
    nominal_info = AudioInfo(probe.info.channels, round(probe.info.seconds * probe.nominal_rate), probe.nominal_rate)
    recording = make_recording(name, audio, nominal_info)
    truncated_rows = []
    for index, group in enumerate([[turn] for turn in turns] if geometry is None else group_overlapping_turns(turns)):
        if max(turn.end for turn in group) > probe.info.seconds:
            truncated_rows += [rows_by_turn[turn] for turn in group]
        elif index in cross_talk_indices:
            table.cross_talk_rows.append(rows_by_turn[group[0]])
        else:
            table.cuts.append(make_cut(f"{name}-{index}", recording, group, geometry))
    if truncated_rows:
        table.faults.append(FileFault(truncated_rows, f"truncated after {probe.info.seconds:.2f} s"))


def parse_table(path: Path, array: str | None = None) -> Table:
    """A cut per row of mono speech, and per group of overlapping rows of an array recording."""
    geometry = None if array is None else Geometry.of(array)
    directory = path.resolve().parent
    rows_by_file: dict[str, list[Row]] = defaultdict(list)
    for row in _read_rows(path):
        rows_by_file[os.path.realpath(row.resolve_audio_path(directory))].append(row)
    table = Table(path)
    names: set[str] = set()
    for file_index, rows in enumerate(rows_by_file.values()):
        audio = rows[0].resolve_audio_path(directory)
        name = audio.stem
        while name in names:
            name = f"{name}_{file_index}"
        names.add(name)
        probe = None
        try:
            probe = probe_audio(audio)
            if not probe.info.samples:
                raise DamagedAudioError("has no samples")
            _add_file(table, name, audio, rows, probe, geometry)
        except UserError as error:
            is_damage = isinstance(error, DamagedAudioError)
            if probe is not None and not is_damage:
                raise
            reason = str(error).removeprefix(f"{audio}: ").partition(". ")[0]
            table.faults.append(FileFault(rows, reason, is_damage))
    return table


def read_table(path: Path, array: str | None = None, partial: bool = False) -> CutSet:
    """The cuts that `jointnet prepare` stores. Missing and damaged files are errors, unless `partial`."""
    table = parse_table(path, array)
    table.report_faults(skip_damaged=partial, skip_missing=partial)
    if array is not None and not any(cut.custom for cut in table.cuts):
        log.warning("%s: --array has no effect, as every file has 1 channel and is speech to simulate from", path)
    return CutSet.from_cuts(table.cuts)
