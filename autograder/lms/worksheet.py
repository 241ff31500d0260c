"""Reads what a download leaves out: who each Moodle participant is, and when work was handed in."""

import re
from dataclasses import dataclass, field
from datetime import datetime, tzinfo
from pathlib import Path

from autograder.errors import UserError
from autograder.lms.people import Directory
from autograder.lms.roster_file import COLUMNS, FULL_NAME, IDENTIFYING
from autograder.lms.tables import read_table
from autograder.times import day_comes_first, parse_time

_TIMES = ("lastmodifiedsubmission", "submitted", "submittedat", "submissiontime")


@dataclass(frozen=True)
class Participant:
    """`students` are those that it may be, and `names` what Moodle may call it in a download."""

    students: set[str]
    names: list[str]


@dataclass
class Worksheet:
    """`participants` is by Moodle's id, and `times` by student."""

    participants: dict[str, Participant] = field(default_factory=dict)
    times: dict[str, datetime] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)


def read_worksheet(path: Path, directory: Directory, zone: tzinfo | None, encoding: str | None = None) -> Worksheet:
    """Moodle's grading worksheet, or any table of students with a column `submitted`."""
    who = {*IDENTIFYING, *FULL_NAME}
    table = read_table(
        path,
        {*who, *_TIMES, "identifier"},
        lambda titles: bool(titles & who and titles & {*_TIMES, "identifier"}),
        "a column id, username, email or name, and a column submitted or Identifier",
        encoding,
    )
    keys = [table.column(title) for kind in ("email", "username", "number") for title in COLUMNS[kind]]
    participants, times, names = table.column("identifier"), table.column(*_TIMES), table.column(*FULL_NAME)
    sheet, day_first = Worksheet(notes=table.encoding_note(names.values())), day_comes_first(times.values())
    for number in table.rows:
        students = set().union(*(directory.with_key(column[number]) for column in keys if column[number]))
        # By name only where the roster cannot know better: someone with another email is another person.
        has_email = "@" in "".join(column[number] for column in keys)
        namesakes = {
            one for one in directory.with_name(names[number]) if not (has_email and directory.students[one].email)
        }
        students = students or namesakes
        if participant := re.search(r"\d+$", participants[number]):
            called = [names[number], re.sub(r"\d+$", "", participants[number])]
            sheet.participants[participant[0]] = Participant(students, called if names[number] else [])
        if times[number] in ("", "-"):
            continue
        if len(students) != 1:
            sheet.notes.append(f"{path.name}, row {number}, is not one student of the roster. Its time was not used.")
            continue
        try:
            moment = parse_time(times[number], zone, earliest=True, day_first=day_first)
        except UserError as error:
            raise table.error(number, str(error)) from None
        if sheet.times.setdefault(student := min(students), moment) != moment:
            raise table.error(number, f"{student} has another time in an earlier row. Delete one of them.")
    return sheet
