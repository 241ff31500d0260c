"""Finds a table in a CSV or xlsx file as people save them."""

import csv
import io
import re
import unicodedata
import warnings
import zipfile
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import openpyxl
from bs4.dammit import UnicodeDammit

from autograder.errors import UserError

MAX_MEGABYTES = 50
Lines = list[list[str]]


@dataclass(frozen=True)
class Table:
    """`header` is in lower case, with letters and digits only. `rows` are by their number in a spreadsheet."""

    name: str
    header: list[str]
    rows: dict[int, list[str]]

    def column(self, *names: str) -> dict[int, str]:
        """The first of these columns that holds anything."""
        for name in names:
            places = [place for place, title in enumerate(self.header) if title == name]
            columns = [{number: row[place] for number, row in self.rows.items()} for place in places]
            if filled := [column for column in columns if any(column.values())]:
                if any(other != filled[0] for other in filled):
                    raise UserError(f"{self.name} has two columns called {name!r}. Rename or delete one.")
                return filled[0]
        return dict.fromkeys(self.rows, "")

    def error(self, number: int, cause: str) -> UserError:
        return UserError(f"{self.name}, row {number}: {cause} Nothing was changed.")


def read_table(path: Path, known: set[str], is_header: Callable[[set[str]], bool], wanted: str) -> Table:
    """The header is the row with the most `known` titles. `wanted` describes it, for the error if there is none."""
    if not path.is_file():
        raise UserError(f"{path} is not a file. Name a CSV or xlsx file.")
    if path.stat().st_size > MAX_MEGABYTES * 2**20:
        raise UserError(f"{path.name} is over the limit of {MAX_MEGABYTES} MB. Save only the list of students.")
    data = path.read_bytes()
    is_workbook = data.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0"))
    found = []
    for lines in _sheets(data, path.name) if is_workbook else _readings(data, path.name):
        titles = [set(_titles(line)) for line in lines[:50]]
        if heads := [(len(names & known), -place) for place, names in enumerate(titles) if is_header(names)]:
            found.append((*max(heads), lines))
    if not found:
        raise UserError(f"{path.name} has no header row with {wanted}. Add one above the students.")
    if is_workbook and len(found) > 1:
        raise UserError(f"{path.name} has students on {len(found)} sheets. Save the one you want as a file of its own.")
    _, place, lines = max(found, key=lambda reading: reading[0])
    return _table(path.name, lines, -place)


def _titles(line: list[str]) -> list[str]:
    return [re.sub(r"[\W_]", "", cell).casefold() for cell in line]


def _table(name: str, lines: Lines, place: int) -> Table:
    header = _titles(lines[place])
    width = max(index for index, title in enumerate(header) if title) + 1
    table = Table(name, header, {})
    for number, line in enumerate(lines[place + 1 :], place + 2):
        cells = [_clean(cell) for cell in line]
        if any(cells[width:]):
            raise table.error(number, "it has more values than the header. Put quotes around a name with a comma.")
        if any(cells) and _titles(cells) != header:
            table.rows[number] = cells + [""] * (len(header) - len(cells))
    return table


def _clean(cell: str) -> str:
    cell = re.sub(r"[\x00-\t\x0e-\x1f\xa0]", " ", unicodedata.normalize("NFC", cell)).strip().strip("\u200b\ufeff")
    # Exports write ="007" so that a spreadsheet keeps it as text.
    return cell[2:-1] if re.fullmatch(r'="[^"]*"', cell) else cell


def _readings(data: bytes, name: str) -> Iterator[Lines]:
    text = UnicodeDammit(data, user_encodings=["utf-8", "cp1252"]).unicode_markup or ""
    for delimiter in ",;\t|":
        try:
            yield list(csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True))
        except csv.Error as error:
            raise UserError(f"{name} is not a table: {error}. Save it again as CSV or xlsx.") from None


def _sheets(data: bytes, name: str) -> list[Lines]:
    try:
        if sum(part.file_size for part in zipfile.ZipFile(io.BytesIO(data)).infolist()) > MAX_MEGABYTES * 2**20:
            raise ValueError(f"it unpacks to over {MAX_MEGABYTES} MB")
        with (
            warnings.catch_warnings(action="ignore"),  # About styles and the like, which do not matter here.
            closing(openpyxl.load_workbook(io.BytesIO(data), data_only=True)) as workbook,
        ):
            sheets = [sheet for sheet in workbook.worksheets if sheet.sheet_state == "visible"]
            return [[[_shown(cell) for cell in row] for row in sheet.iter_rows()] for sheet in sheets]
    except Exception as error:  # openpyxl has no one class for a damaged file.
        raise UserError(f"{name} cannot be read as xlsx ({error}). Save it again as xlsx or CSV.") from None


def _shown(cell: Any) -> str:
    """A number keeps the leading zeros that its cell shows."""
    if isinstance(cell.value, int | float) and cell.value == int(cell.value):
        return str(int(cell.value)).zfill(len(cell.number_format) if set(cell.number_format) == {"0"} else 0)
    return "" if cell.value is None else str(cell.value)
