"""Finds a table in a CSV or xlsx file as people save them."""

import codecs
import csv
import io
import itertools
import re
import unicodedata
import warnings
import zipfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import openpyxl

from autograder.errors import UserError

MAX_MEGABYTES = 50
Lines = dict[int, list[str]]  # By their number in a spreadsheet.
_FORMER_DEFAULT = "Windows-1252"


@dataclass(frozen=True)
class Table:
    """`header` is in lower case, with letters and digits only. `assumed` is an encoding that nobody named."""

    name: str
    header: list[str]
    rows: Lines
    assumed: str = ""
    notes: list[str] = field(default_factory=list)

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

    def encoding_note(self, values: Iterable[str]) -> list[str]:
        """Says which of `values` depend on the assumption. Raises UserError if they cannot be names in it."""
        affected = list(dict.fromkeys(value for value in values if not value.isascii())) if self.assumed else []
        if garbled := next((value for value in affected if _CANNOT_BE_A_NAME.search(value)), None):
            raise _not_utf_8(self.name, f"As {self.assumed} it would hold {garbled!r}.")
        said = f"{self.name} is not UTF-8, so it was read as {self.assumed}."
        shown = f" Check these: {'; '.join(affected)}. If they are wrong, run this again with --encoding NAME."
        return [said + (shown if affected else "")] if self.assumed else []

    def error(self, number: int, cause: str) -> UserError:
        return UserError(f"{self.name}, row {number}: {cause} Nothing was changed.")


_CANNOT_BE_A_NAME = re.compile(r"[^\x00-\x7f]{4}|[\xa1-\xb3\xb5\xb6\xb8-\xbf×÷‰†‡ƒˆ˜™€]")


def _not_utf_8(name: str, why: str) -> UserError:
    return UserError(
        f"{name} is not UTF-8. {why} Nothing was changed. Name its encoding, as in --encoding cp949 (Korean), "
        "cp932 (Japanese), gbk (Chinese), cp1251 (Cyrillic) or cp1252, or save it as CSV UTF-8 or xlsx."
    )


def read_table(
    path: Path, known: set[str], is_header: Callable[[set[str]], bool], wanted: str, encoding: str | None = None
) -> Table:
    """The header is the row with the most `known` titles. `wanted` describes it, for the error if there is none."""
    if not path.is_file():
        raise UserError(f"{path} is not a file. Name a CSV or xlsx file.")
    if path.stat().st_size > MAX_MEGABYTES * 2**20:
        raise UserError(f"{path.name} is over the limit of {MAX_MEGABYTES} MB. Save only the list of students.")
    data = path.read_bytes()
    is_workbook = data.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0"))
    text, assumed = ("", "") if is_workbook else _decoded(data, path.name, encoding)
    readings, found = _sheets(data, path.name) if is_workbook else list(_readings(text, path.name)), []
    for lines in readings:
        titles = {number: set(_titles(line)) for number, line in itertools.islice(lines.items(), 50)}
        if heads := [(len(names & known), -number) for number, names in titles.items() if is_header(names)]:
            found.append((*max(heads), lines))
    if not found:
        widest = max((line for lines in readings for line in itertools.islice(lines.values(), 1)), key=len, default=[])
        raise UserError(
            f"{path.name} needs {wanted}. Its first row has: {', '.join(filter(None, widest))[:200] or 'nothing'}. "
            "Only English titles are known: download it with English as your language, or rename those columns. "
            "If it has no header, add one."
        )
    if is_workbook and len(found) > 1:
        raise UserError(f"{path.name} has students on {len(found)} sheets. Save the one you want as a file of its own.")
    _, number, lines = max(found, key=lambda reading: reading[0])
    return _table(Table(path.name, _titles(lines[-number]), {}, assumed), lines, -number, is_workbook)


def _decoded(data: bytes, name: str, encoding: str | None) -> tuple[str, str]:
    """The text, and the encoding that had to be assumed."""
    declared = "utf-16" if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8"
    for tried in [encoding] if encoding else [declared, _FORMER_DEFAULT]:
        try:
            return data.decode(tried).removeprefix("\ufeff"), "" if tried in (encoding, declared) else tried
        except LookupError:
            raise UserError(
                f"There is no encoding {encoding!r}. Name one such as cp1252, cp949 or shift_jis."
            ) from None
        except UnicodeError:
            continue
    if encoding:
        raise UserError(f"{name} is not in the encoding {encoding}. Name another, or save it as CSV UTF-8 or xlsx.")
    raise _not_utf_8(name, f"Nor is it {_FORMER_DEFAULT}.")


def _titles(line: list[str]) -> list[str]:
    return [re.sub(r"[\W_]", "", cell).casefold() for cell in line]


def _table(table: Table, lines: Lines, head: int, is_workbook: bool) -> Table:
    header = table.header
    width = max(index for index, title in enumerate(header) if title) + 1
    for number, line in lines.items():
        cells = [_clean(cell) for cell in line] if number > head else []
        # In a workbook that is a note in the margin. In a CSV it may be half of a name.
        if any(cells[width:]) and not is_workbook:
            raise table.error(number, "it has more values than the header. Put quotes around a name with a comma.")
        if any(cells[:width]) and _titles(cells[:width]) != header[:width]:
            table.rows[number] = cells + [""] * (len(header) - len(cells))
    return table


def _clean(cell: str) -> str:
    cell = re.sub(r"[\x00-\t\x0e-\x1f\xa0]", " ", unicodedata.normalize("NFC", cell)).strip().strip("\u200b\ufeff")
    # Exports write ="007" so that a spreadsheet keeps it as text.
    return cell[2:-1] if re.fullmatch(r'="[^"]*"', cell) else cell


def _readings(text: str, name: str) -> Iterator[Lines]:
    for delimiter in ",;\t|":
        try:
            rows = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True)
            yield {number: row for number, row in enumerate(rows, start=1) if any(row)}
        except csv.Error as error:
            raise UserError(f"{name} is not a table: {error}. Save it again as CSV or xlsx.") from None


def _sheets(data: bytes, name: str) -> list[Lines]:
    try:
        if sum(part.file_size for part in zipfile.ZipFile(io.BytesIO(data)).infolist()) > MAX_MEGABYTES * 2**20:
            raise ValueError(f"it unpacks to over {MAX_MEGABYTES} MB")
        with (
            warnings.catch_warnings(action="ignore"),  # About styles and the like, which do not matter here.
            closing(openpyxl.load_workbook(io.BytesIO(data), data_only=True, read_only=True)) as workbook,
        ):
            sheets = [sheet for sheet in workbook.worksheets if sheet.sheet_state == "visible"]
            return list(map(_lines, sheets))
    except Exception as error:  # openpyxl has no one class for a damaged file.
        raise UserError(f"{name} cannot be read as xlsx ({error}). Save it again as xlsx or CSV.") from None


def _lines(sheet: Any) -> Lines:
    sheet.reset_dimensions()  # One formatted cell in the last row would make them a million rows.
    rows = enumerate(sheet.iter_rows(), start=1)
    return {number: line for number, row in rows if row and any(line := list(map(_shown, row)))}


def _shown(cell: Any) -> str:
    """A number keeps the leading zeros that its cell shows."""
    if isinstance(cell.value, int | float) and cell.value == int(cell.value):
        return str(int(cell.value)).zfill(len(cell.number_format) if set(cell.number_format) == {"0"} else 0)
    return "" if cell.value is None else str(cell.value)
