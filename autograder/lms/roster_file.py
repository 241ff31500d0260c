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
FULL_NAME = ("name", "fullname", "studentname", "student")
IDENTIFYING = {*COLUMNS["number"], *COLUMNS["username"], *COLUMNS["email"]}
# An id becomes a folder's name, a part of a glob pattern and a part of an address in formgrader.
_SAFE_ID = re.compile(r"(?!\.|__)[^\s\x00-\x1f\x7f/\\<>:\"|?*\[\]&#%,;`]{1,100}(?<!\.)")


_HEADING = re.compile(
    r"((mon|tues|wednes|thurs|fri|satur|sun)day|average|mean|median|count|sum|total|min|max|section|group|lab|class)\b",
    re.IGNORECASE,
)


def read_roster(path: Path, encoding: str | None = None) -> tuple[Table, dict[int, Student]]:
    """The students by their row. The table's `notes` say what was assumed or left out."""
    known = {*FULL_NAME, *(name for names in COLUMNS.values() for name in names)}
    table = read_table(
        path, known, lambda titles: bool(titles & IDENTIFYING), "a column id, username or email", encoding
    )
    is_canvas = "id" in table.header and bool({"sisloginid", "sisuserid"} & set(table.header))
    columns = COLUMNS | ({"number": ("sisuserid",), "lms_id": ("id",)} if is_canvas else {})
    values = {field: table.column(*names) for field, names in columns.items()}
    full_names = table.column(*FULL_NAME)
    table.notes.extend(
        table.encoding_note(value for column in (full_names, *values.values()) for value in column.values())
    )
    odd = _odd_rows(table, values, full_names) if not is_canvas else set()
    # Beside the institution's number, a column ID is the id, unless it only counts the rows.
    specific = table.column(*(title for title in columns["number"] if title not in ("id", "userid")))
    ids = [value for number, value in values["number"].items() if number not in odd and value.isdigit()]
    if any(specific.values()) and ids and list(map(int, ids)) == list(range(1, len(ids) + 1)):
        values["number"] = specific
    id_fields = _id_fields(table, values, is_canvas)

    students: dict[int, Student] = {}
    seen: dict[tuple[str, str], int] = {}
    for number, cells in table.rows.items():
        fields = {field: column[number] for field, column in values.items()}
        if (is_canvas and _is_canvas_furniture(cells, fields, full_names[number])) or _is_total(cells) or number in odd:
            continue
        if any("\n" in value or "\r" in value for value in (*fields.values(), full_names[number])):
            raise table.error(number, "a value runs over several lines. Look for a quote that is not closed.")
        student = Student(next(filter(None, (fields[field] for field in id_fields)), ""), **fields)
        first, last = _names(student.first_name, student.last_name, full_names[number])
        student = replace(student, first_name=first, last_name=last, number=specific[number] or student.number)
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


def _odd_rows(table: Table, values: dict[str, dict[int, str]], full_names: dict[int, str]) -> set[int]:
    """Headings and sums among the students: rows with no name, whose id is a word for one or unlike the others."""
    names = (full_names, values["first_name"], values["last_name"])
    named = {number for number in table.rows if any(re.search(r"[^\W\d]", column[number]) for column in names)}
    ids = {number: next(filter(None, cells), "") for number, cells in table.rows.items()}
    keys = [values[field] for field in ("number", "username", "email")]
    have_digits = all(any(re.search(r"\d|@", column[number]) for column in keys) for number in named)
    odd = set()
    for number, cells in table.rows.items():
        if named and number not in named and not _is_total(cells):
            if (
                _HEADING.match(ids[number])
                and "@" not in ids[number]
                or have_digits
                and not re.search(r"\d|@", ids[number])
            ):
                table.notes.append(f"Row {number} is not a student, and was left out: {' '.join(cells).strip()[:60]}")
                odd.add(number)
            elif not any("@" in cell for cell in cells):
                table.notes.append(f"Row {number} has no name. It was taken as a student: {ids[number][:60]}")
    return odd


def _names(first: str, last: str, name: str) -> tuple[str, str]:
    """Beside a surname, a column Name holds the first name. Beside a first name, it holds the surname."""
    if not name or (first and last):
        return first, last
    if not (first or last):
        return _split(name)
    known = re.escape(first or last)
    rest = re.sub(rf"^{known}[ ,]+|[ ,]+{known}$", "", name, count=1)
    return (first, rest) if first else (rest, last)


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
