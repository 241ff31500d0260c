"""Reads what a download leaves out: who each Moodle participant is, and when work was handed in."""

import re
from dataclasses import dataclass, field
from datetime import datetime, tzinfo
from pathlib import Path

from autograder.errors import UserError
from autograder.lms.people import Directory
from autograder.lms.roster_file import COLUMNS, IDENTIFYING
from autograder.lms.tables import read_table
from autograder.times import parse_time

_TIMES = ("lastmodifiedsubmission", "submitted", "submittedat")


@dataclass
class Worksheet:
    """`participants` gives the students that each of Moodle's ids may be. `times` is by student."""

    participants: dict[str, set[str]] = field(default_factory=dict)
    times: dict[str, datetime] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)


def read_worksheet(path: Path, directory: Directory, zone: tzinfo | None) -> Worksheet:
    """Moodle's grading worksheet, or any table of students with a column `submitted`."""
    table = read_table(
        path,
        {*IDENTIFYING, *_TIMES, "identifier"},
        lambda titles: bool(titles & IDENTIFYING and titles & {*_TIMES, "identifier"}),
        "a column id, username or email, and a column submitted or Identifier",
    )
    keys = [table.column(*COLUMNS[kind]) for kind in ("email", "username", "number")]
    participants, times, sheet = table.column("identifier"), table.column(*_TIMES), Worksheet()
    for number in table.rows:
        students = set().union(*(directory.with_key(column[number]) for column in keys))
        if participant := re.search(r"\d+$", participants[number]):
            sheet.participants[participant[0]] = students
        if times[number] in ("", "-"):
            continue
        if len(students) != 1:
            sheet.notes.append(f"{path.name}, row {number}, is not one student of the roster. Its time was not used.")
            continue
        try:
            moment = parse_time(times[number], zone, earliest=True)
        except UserError as error:
            raise table.error(number, str(error)) from None
        if sheet.times.setdefault(student := min(students), moment) != moment:
            raise table.error(number, f"{student} has another time in an earlier row. Delete one of them.")
    return sheet
