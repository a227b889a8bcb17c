"""A CSV file whose columns are not known beforehand. It may be large, and need not have a header."""

import itertools
import re
import unicodedata
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path
from statistics import median_high

import numpy as np

from umbel.arrays import Array
from umbel.errors import InputError, suggest
from umbel.inputs.table import (
    DELIMITERS,
    HEADER_WITHIN_ROWS,
    SUMMARIES,
    Numerals,
    Record,
    as_float,
    column_key,
    is_decimal_mark,
    is_number,
    records,
)
from umbel.inputs.text import open_text

LIMIT_BYTES = 2 * 10**9
BLOCK_CELLS = 100_000
MISSING = ("", "?", "na", "n/a", "#n/a", "<na>", "nan", "null")
_NAME = re.compile(r"(?!inf(inity)?$)[^\W\d][\w ()/%-]*", re.IGNORECASE)
_PLAIN = re.compile(r"[0-9eE.,+\0-]*")


@dataclass(frozen=True, eq=False)
class Column:
    place: int
    """Counted from 1."""
    name: str
    packed: str
    """The cells with NUL between them, which takes a tenth of the memory of a list."""

    def __str__(self) -> str:
        return f"column {self.name!r}" if self.name else f"column {self.place}"

    @property
    def key(self) -> str:
        return column_key(self.name)

    @property
    def cells(self) -> list[str]:
        return self.packed.split("\0")


@dataclass(frozen=True)
class Columns(Numerals):
    columns: list[Column]
    """Those that have a name or a value."""
    lines: list[int]
    """Each row's line number."""
    header_line: int | None

    def find(self, wanted: str | int, setting: str) -> Column:
        """Return the column that a setting names or numbers."""
        text = unicodedata.normalize("NFC", str(wanted))
        named = [column for column in self.columns if column.name and isinstance(wanted, str)]
        found = (
            [column for column in named if column.name == text]
            or [column for column in named if column.key == column_key(text)]
            or [column for column in self.columns if str(column.place) == text]
        )
        if len(found) == 1:
            return found[0]
        if found:
            raise InputError(f"{setting}: {self.file} has {len(found)} columns named {wanted!r}. Give a number from 1.")
        hint = f"Give a number from {self.columns[0].place} to {self.columns[-1].place}."
        hint = suggest(text, (column.name for column in named)) if named else hint
        raise InputError(f"{setting}: {self.file} has no column {wanted!r}. {hint}")

    def filled(self, column: Column) -> list[str]:
        """Return the cells of a column in which none may be missing."""
        cells = column.cells
        for line, text in zip(self.lines, cells, strict=True):
            if text.lower() in MISSING:
                raise self.error(
                    line,
                    f"{column}: the value is missing{f' ({text!r})' if text else ''}. "
                    "Fill it in, delete the row or the column, or load the table in a function.",
                )
        return cells

    def plain_numbers(self, column: Column) -> Array | None:
        """Return a column's values at once, unless a cell needs a closer look."""
        if _PLAIN.fullmatch(column.packed) and all(self.decimal_marks == {m} for m in ".," if m in column.packed):
            try:
                return np.array(column.packed.replace(",", ".").split("\0"), dtype=float)
            except ValueError:
                pass
        return None

    def numbers(self, column: Column) -> Array | None:
        """Return a column's values, or None if it holds text and no number. A mixture is refused."""
        if (values := self.plain_numbers(column)) is None:
            if not any(map(is_number, column.cells)):
                return None
            where, rows = str(column), zip(self.lines, self.filled(column), strict=True)
            values = np.array([self.number(line, where, text) for line, text in rows])
        for row in np.flatnonzero(np.abs(values) > np.finfo(np.float32).max):
            raise self.error(self.lines[row], f"{column}: {column.cells[row]} is too large")
        return values


def read_columns(file: Path, expected: Collection[str]) -> Columns:
    """Read a table. A first row that holds one of the `expected` column keys is its header."""
    with open_text(file, LIMIT_BYTES) as text:
        top = list(itertools.islice(filter(str.strip, text), 4 * HEADER_WITHIN_ROWS))
        delimiter = _delimiter(file, top)
        text.seek(0)
        rest = records(file, text, delimiter)
        header, rows = _split_top(list(itertools.islice(rest, 4 * HEADER_WITHIN_ROWS)), expected)
        if not rows:
            raise InputError(f"{file}: there is no row under the header")
        width = _reach(header[1]) if header else median_high(_reach(cells) for _, cells in rows)
        names = header[1][:width] if header else [""] * width
        lines, packed = _pack(file, itertools.chain(rows, rest), names)
    columns = [
        Column(place, unicodedata.normalize("NFC", name).removeprefix("# "), cells)
        for place, (name, cells) in enumerate(zip(names, packed, strict=True), 1)
        if name or cells.strip("\0")
    ]
    marks = frozenset(
        mark
        for mark in ".,"
        if is_decimal_mark(mark, delimiter, (t for column in columns if mark in column.packed for t in column.cells))
    )
    table = Columns(file, marks, columns, lines, header[0] if header else None)
    for column in columns:
        last = column.packed.rpartition("\0")[2]
        if last.lower().rstrip(":") in SUMMARIES and column.cells.count(last) == 1:
            raise table.error(lines[-1], f"{last!r} looks like a summary, not a sample. Delete the row.")
    return table


def _delimiter(file: Path, top: list[str]) -> str:
    """Of the delimiters that cut most rows, take the one that leaves most numbers whole: `1,5;2,5` has two."""
    for choices in (DELIMITERS[::-1] + "|", " "):
        numbers = {}
        for delimiter in choices:
            rows = [cells for _, cells in records(file, top, delimiter, strict=False)]
            if 2 * sum(len(cells) > 1 for cells in rows) > len(rows):
                numbers[delimiter] = sum(is_number(text) for cells in rows for text in cells)
        if numbers:
            return max(numbers, key=numbers.__getitem__)
    raise InputError(f"{file}: no table was found. It needs two or more columns, parted by commas, semicolons or tabs.")


def _reach(cells: list[str]) -> int:
    return max((place for place, text in enumerate(cells, 1) if text), default=0)


def _split_top(rows: list[Record], expected: Collection[str]) -> tuple[Record | None, list[Record]]:
    """Return the header, if there is one, and the rows below it. Titles are narrower than the table."""
    width = median_high(_reach(cells) for _, cells in rows)
    wide = next(index for index, (_, cells) in enumerate(rows) if _reach(cells) >= width)
    # With no header to show where the table begins, only a lone text is surely not a sample with gaps.
    titles = itertools.takewhile(lambda row: sum(map(bool, row[1])) == 1 and not is_number(max(row[1])), rows[:wide])
    first = len(list(titles))
    for start in (wide, first):
        if _is_header(rows[start][1], [cells for _, cells in rows[start + 1 :]], expected):
            return rows[start], rows[start + 1 :]
    return None, rows[first:]


def _is_header(cells: list[str], below: list[list[str]], expected: Collection[str]) -> bool:
    under = itertools.chain(itertools.zip_longest(*below, fillvalue=""), itertools.repeat(()))
    words = [(text, column) for text, column in zip(cells, under, strict=False) if _is_word(text)]
    numbers = [text for text in cells if is_number(text)]
    if any(column_key(text) in expected and text not in column for text, column in words):
        return True
    if not numbers:
        over_numbers = any(any(map(is_number, column)) for _, column in words)
        return over_numbers or 2 * sum(text in column for text, column in words) < len(words)
    # pandas numbers columns that have no names, and starts again at a label that was joined on.
    counted = list(map(str, range(len(numbers))))
    joined = numbers == [*counted[:-1], "0"] and any("." in text for row in below for text in row)
    if len(numbers) > 2 and not words and (numbers == counted or joined):
        return True
    # Wavelengths or years may name columns, but then they are in order, and a word stands over numbers.
    steps = np.diff([as_float(text) for text in numbers])
    in_order = len(steps) > 0 and bool((steps > 0).all() or (steps < 0).all())
    return in_order and any(_NAME.fullmatch(text) and all(map(is_number, column)) for text, column in words)


def _is_word(text: str) -> bool:
    return text.lower() not in MISSING and not is_number(text)


def _pack(file: Path, rows: Iterator[Record], names: list[str]) -> tuple[list[int], list[str]]:
    """Return the line of each row, and each column's cells in one string."""
    width, lines = len(names), []
    parts: list[list[str]] = [[] for _ in names]
    while block := list(itertools.islice(rows, max(BLOCK_CELLS // width, 16))):
        for line, cells in block:
            if stray := next(filter(None, cells[width:]), ""):
                raise InputError(
                    f"{file}, line {line}: {stray!r} stands beyond the table's {width} columns. "
                    "Name every column, and put quotes around a cell that holds the delimiter."
                )
            cells[width:] = [""] * (width - len(cells))
            if cells == names:
                raise InputError(f"{file}, line {line}: the header appears again. Delete the row.")
            lines.append(line)
        for part, column in zip(parts, zip(*(cells for _, cells in block), strict=True), strict=True):
            part.append("\0".join(column))
            if part[-1].count("\0") >= len(block):
                raise InputError(f"{file}: the file holds NUL characters. Save it with the encoding UTF-8.")
    return lines, ["\0".join(parts.pop(0)) for _ in names]
