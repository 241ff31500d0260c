"""Reads the students from a roster, or from an LMS's gradebook export."""

import re
from dataclasses import asdict, replace
from pathlib import Path

from autograder.errors import UserError
from autograder.lms.people import Student
from autograder.lms.tables import Table, read_table

COLUMNS = {
    "number": ("studentid", "id", "idnumber", "studentnumber", "studentno", "sisuserid", "sid", "userid"),
    "username": ("username", "sisloginid", "login", "loginid", "netid"),
    "email": ("email", "emailaddress", "mail"),
    "first_name": ("firstname", "first", "givenname", "forename"),
    "last_name": ("lastname", "last", "surname", "familyname"),
    "lms_id": ("lmsuserid", "canvasid", "canvasuserid"),
}
_FULL_NAME = ("name", "fullname", "studentname", "student")
IDENTIFYING = {*COLUMNS["number"], *COLUMNS["username"], *COLUMNS["email"]}
# An id becomes a folder's name, a part of a glob pattern and a part of an address in formgrader.
_SAFE_ID = re.compile(r"(?!\.|__)[^\s\x00-\x1f\x7f/\\<>:\"|?*\[\]&#%,;`]{1,100}(?<!\.)")


def read_roster(path: Path) -> tuple[Table, dict[int, Student]]:
    """The students by their row."""
    known = {*_FULL_NAME, *(name for names in COLUMNS.values() for name in names)}
    table = read_table(path, known, lambda titles: bool(titles & IDENTIFYING), "a column id, username or email")
    is_canvas = "id" in table.header and bool({"sisloginid", "sisuserid"} & set(table.header))
    columns = COLUMNS | ({"number": ("sisuserid",), "lms_id": ("id",)} if is_canvas else {})
    values = {field: table.column(*names) for field, names in columns.items()}
    full_names, id_fields = table.column(*_FULL_NAME), _id_fields(table, values, is_canvas)

    students: dict[int, Student] = {}
    seen: dict[tuple[str, str], int] = {}
    for number, cells in table.rows.items():
        fields = {field: column[number] for field, column in values.items()}
        if (is_canvas and _is_canvas_furniture(cells, fields, full_names[number])) or _is_total(cells):
            continue
        if any("\n" in value or "\r" in value for value in (*fields.values(), full_names[number])):
            raise table.error(number, "a value runs over several lines. Look for a quote that is not closed.")
        student = Student(next(filter(None, (fields[field] for field in id_fields)), ""), **fields)
        if not (student.first_name and student.last_name) and full_names[number]:
            first, last = _split(full_names[number])
            student = replace(student, first_name=first, last_name=last)
        if "@" not in student.email:
            student = replace(student, email="")  # "n/a" is no address, and must not make two students one.
        _check(table, number, student)
        if student in students.values():
            continue
        for field in ("id", "email", "username", "number", "lms_id"):
            value = getattr(student, field)
            if value and (other := seen.setdefault((field, value.casefold()), number)) != number:
                raise table.error(number, f"the {field} {value!r} is also in row {other}. Give each student their own.")
        students[number] = student
    if not students:
        raise UserError(f"{path.name} has a header but no students. Nothing was changed.")
    return table, students


def _id_fields(table: Table, values: dict[str, dict[int, str]], is_canvas: bool) -> list[str]:
    """Where a student's id comes from. An LMS may leave a column empty for some; in a plain list that is a slip."""
    if is_canvas:
        return ["username", "number", "lms_id"]
    if {"lastaccess", "availability"} & set(table.header):  # Blackboard
        return ["username"]
    fields = ["number", "username", "email"]
    if "idnumber" in table.header:  # Moodle
        return fields
    return [field for field in fields if any(values[field].values())][:1]


def _is_canvas_furniture(cells: list[str], fields: dict[str, str], full_name: str) -> bool:
    """The rows for points and for posting, and the student that Canvas makes for its Student View."""
    if not fields["lms_id"]:
        return "Points Possible" in cells or not (full_name or any(fields.values()))
    name = _split(full_name) if full_name else (fields["first_name"], fields["last_name"])
    return name == ("Test", "Student") and not fields["number"]


def _is_total(cells: list[str]) -> bool:
    return bool(re.fullmatch(r"(grand )?total:?[\d.,\s]*(students)?", " ".join(filter(None, cells)), re.IGNORECASE))


def _split(name: str) -> tuple[str, str]:
    """The first and the last name, from "Last, First" or "First Last"."""
    suffix = re.search(r",\s*(Jr|Sr|II|III|IV)\.?$", name)
    name, ending = (name[: suffix.start()], suffix[0]) if suffix else (name, "")
    if "," in name:
        last, _, first = name.partition(",")
    else:
        first, _, last = name.rpartition(" ")
    return first.strip(), last.strip() + ending


def _check(table: Table, number: int, student: Student) -> None:
    if not student.id:
        raise table.error(number, "it has no id. Add one, or delete the row.")
    for key in (student.id, student.lms_id):
        if re.fullmatch(r"\d+[.,]0+|\d([.,]\d+)?E\+\d+", key, re.IGNORECASE):
            raise table.error(number, f"the id {key!r} was saved as a number. Make the column text and type it in.")
    if not _SAFE_ID.fullmatch(student.id):
        raise table.error(number, f"the id {student.id!r} cannot name a folder. Use letters, digits and . _ - @ only.")
    for field, value in asdict(student).items():
        if len(value) > 128:
            raise table.error(number, f"the {field} is over 128 characters long. Shorten it.")
