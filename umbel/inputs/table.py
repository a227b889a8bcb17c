"""A CSV file as a spreadsheet saves it."""

import csv
import io
import itertools
import re
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

from umbel.errors import InputError, suggest
from umbel.inputs.text import read_text

HEADER_WITHIN_ROWS = 50
NOTES = ("note", "notes", "comment", "comments", "remark", "remarks", "description")
"""Columns that are passed over. Any other unknown one may be a misspelling, and is refused."""
_NUMBER = re.compile(r"[-+]?(\d+([.,]\d*)?|[.,]\d+)(e[-+]?\d+)?", re.ASCII | re.IGNORECASE)
_MAYBE_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2}[.,]\d{3}")


@dataclass(frozen=True)
class Sheet:
    file: Path
    columns: list[str]
    rows: list[tuple[int, dict[str, str]]]
    """Each row's line number and its cells that are not empty."""
    decimal_marks: frozenset[str]
    """The marks that are known to be decimal marks in this file."""

    def error(self, line: int, message: str) -> InputError:
        return InputError(f"{self.file}, line {line}: {message}")

    def number(self, line: int, column: str, text: str) -> float:
        text = text.replace("−", "-")
        if not _NUMBER.fullmatch(text):
            raise self.error(
                line, f"{column}: {text!r} is not a number. Write it with no unit or grouping, like 2.5e9."
            )
        mark = "," if "," in text else "."
        if _MAYBE_THOUSANDS.fullmatch(text) and self.decimal_marks != {mark}:
            raise self.error(
                line, f"{column}: {text!r} could mean {text.replace(mark, '')} or a decimal. Write that, or {text}0."
            )
        return float(text.replace(",", "."))


def read_sheet(file: Path, known: Collection[str], limit_bytes: int, limit_rows: int) -> Sheet:
    """Read the table under the first row that names a known column."""
    text = read_text(file, limit_bytes)
    try:
        delimiter, header_line, header = _find_header(file, text, known)
        rows: list[tuple[int, dict[str, str]]] = []
        reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True, strict=True)
        for cells in reader:
            filled = [(name, cell.strip()) for name, cell in itertools.zip_longest(header, cells, fillvalue="")]
            row = {name: cell for name, cell in filled if cell and name not in NOTES}
            if reader.line_num <= header_line or not row:
                continue
            if "" in row:
                raise InputError(f"{file}, line {reader.line_num}: {row['']!r} stands under no column name")
            if len(rows) == limit_rows:
                raise InputError(f"{file}: there are more rows than the limit of {limit_rows:,}")
            rows.append((reader.line_num, row))
    except csv.Error as error:
        raise InputError(f"{file}: not valid CSV: {error}") from None
    if not rows:
        raise InputError(f"{file}: there is no row under the header")
    return Sheet(file, [name for name in header if name in known], rows, _decimal_marks(rows, delimiter))


def _find_header(file: Path, text: str, known: Collection[str]) -> tuple[str, int, list[str]]:
    candidates = []
    for delimiter in ",;\t":
        reader = csv.reader(io.StringIO(text[:100_000]), delimiter=delimiter, skipinitialspace=True)
        for cells in itertools.islice(reader, HEADER_WITHIN_ROWS):
            names = [re.sub(r"[\s-]+", "_", cell.strip().lower()) for cell in cells]
            candidates.append((sum(name in known for name in names), delimiter, reader.line_num, names))
    matches, delimiter, line, header = max(candidates, key=lambda candidate: candidate[0], default=(0, ",", 0, []))
    if not matches:
        raise InputError(f"{file}: no header row was found. The columns are: {', '.join(known)}.")
    for name in (name for name in header if name and name not in NOTES):
        if name not in known:
            raise InputError(f"{file}, line {line}: unknown column {name!r}. {suggest(name, known)}")
        if header.count(name) > 1:
            raise InputError(f"{file}, line {line}: the column {name!r} appears twice")
    return delimiter, line, header


def _decimal_marks(rows: list[tuple[int, dict[str, str]]], delimiter: str) -> frozenset[str]:
    marks = {"."} if delimiter == "," else set()
    for _, row in rows:
        for column, text in row.items():
            if column != "device" and _NUMBER.fullmatch(text) and not _MAYBE_THOUSANDS.fullmatch(text):
                marks.update(mark for mark in ".," if mark in text)
    return frozenset(marks)
