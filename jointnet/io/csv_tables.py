"""Reading a user's CSV or TSV table of audio files."""

import csv
import io
import logging
import math
import os
import re
import unicodedata
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from jointnet.io.audio import AUDIO_SUFFIXES
from jointnet.utils.errors import UserError, format_truncated_list, suggest_closest_name

log = logging.getLogger(__name__)

QUOTED_CELL = re.compile(r'"((?:[^"]|"")*)"')


@dataclass(frozen=True)
class Row:
    table: Path
    line_number: int
    cells: dict[str, str]

    @property
    def location(self) -> str:
        return f"{self.table}, line {self.line_number}"

    def parse_number(self, column: str, unit: str) -> float | None:
        """The cell as a finite number, with a decimal point or comma. None if the cell is empty."""
        if not (cell := self.cells.get(column)):
            return None
        try:
            value = float(cell.replace(",", "."))
        except ValueError:
            value = math.nan
        if not math.isfinite(value):
            raise UserError(f"{self.location}: {column} is {cell!r}. Write a number of {unit}.")
        return value

    def resolve_audio_path(self, directory: Path) -> Path:
        """The `audio` cell's path under `directory`, allowing for Windows' backslashes and macOS's NFD file names."""
        name = self.cells["audio"].replace("\\", "/")
        forms = [] if name.isascii() else [name, *(unicodedata.normalize(form, name) for form in ("NFC", "NFD"))]
        return directory / next((form for form in forms if os.access(directory / form, os.F_OK)), name)


def _split_tsv(text: str) -> Iterator[tuple[int, list[str]]]:
    """Every line is a row. Quotation marks are text, unless they enclose a whole cell as spreadsheets write it."""
    for line_number, line in enumerate(text.split("\n"), 1):
        matches = ((cell, QUOTED_CELL.fullmatch(cell)) for cell in line.split("\t"))
        yield line_number, [match[1].replace('""', '"') if match else cell for cell, match in matches]


def _split_csv(text: str, delimiter: str, path: Path) -> Iterator[tuple[int, list[str]]]:
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True, strict=True)
    line_number = 1
    try:
        for cells in reader:
            parts = (part for cell in cells if "\n" in cell for part in re.split(f"[\n{delimiter}]", cell))
            if any(Path(part.strip()).suffix.lower() in AUDIO_SUFFIXES for part in parts):
                raise UserError(
                    f"{path}, line {line_number}: a quoted cell runs on to line {reader.line_num}, and takes in other "
                    "rows. Check the quotation marks on those two lines."
                )
            yield line_number, cells
            line_number = reader.line_num + 1
    except csv.Error as error:
        raise UserError(f"{path}, line {line_number}: {error}. Check the quotation marks from there on.") from None


def _read_lines(path: Path) -> tuple[list[tuple[int, list[str]]], str]:
    """The line number and the cells of every non-empty row, and the delimiter."""
    try:
        text = path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise UserError(f"{path}: {error.strerror}. Give the path of a CSV table.") from None
    except UnicodeDecodeError:
        raise UserError(f"{path}: not UTF-8 text. Save the table as 'CSV UTF-8'.") from None
    if "\0" in text:
        raise UserError(f"{path}: contains zero bytes, as UTF-16 does. Save the table as 'CSV UTF-8'.")
    delimiter = max(",;\t", key=text.lstrip().partition("\n")[0].count)
    lines = _split_tsv(text) if delimiter == "\t" else _split_csv(text, delimiter, path)
    stripped_lines = ((line_number, [cell.strip() for cell in cells]) for line_number, cells in lines)
    return [(line_number, cells) for line_number, cells in stripped_lines if any(cells)], delimiter


def read_user_rows(path: Path, required: Sequence[str], optional: Sequence[str], strict: bool = False) -> list[Row]:
    """At least one row, each with every `required` cell. Unknown columns are logged, or rejected if `strict`."""
    lines, delimiter = _read_lines(path)
    columns = [*required, *optional]
    header = [cell.lower() for cell in lines[0][1]] if lines else []
    if missing_columns := [column for column in required if column not in header]:
        raise UserError(
            f"{path}: the column '{missing_columns[0]}' is missing from the first row, which holds {header}. "
            f"Start the table with a header of {', '.join(required)} and any of: {', '.join(optional)}."
        )
    if repeated_columns := [column for column in columns if header.count(column) > 1]:
        raise UserError(f"{path}: the column '{repeated_columns[0]}' appears twice. Remove or rename one.")
    if len(lines) == 1:
        raise UserError(f"{path}: has a header but no rows. List the audio under it.")
    if unknown_columns := [column for column in header if column and column not in columns]:
        if strict:
            hint = suggest_closest_name(unknown_columns[0], columns)
            raise UserError(f"{path}: the column '{unknown_columns[0]}' is unknown. {hint}")
        log.warning("%s: not using the columns %s", path, format_truncated_list(unknown_columns))
    rows = []
    for line_number, cells in lines[1:]:
        row = Row(path, line_number, dict(zip(header, cells, strict=False)))
        if any(cells[len(header) :]):
            hint = "Remove tabs from its text" if delimiter == "\t" else f"Quote any text that holds {delimiter!r}"
            raise UserError(f"{row.location}: has more cells than the header. {hint}.")
        if empty_columns := [column for column in required if not row.cells.get(column)]:
            raise UserError(f"{row.location}: the '{empty_columns[0]}' cell is empty. Fill it, or remove the row.")
        rows.append(row)
    return rows
