"""Marks and feedback as each LMS takes them."""

import csv
import io
import json
import sys
import zipfile
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from autograder.display.terminal import printable
from autograder.errors import UserError
from autograder.lms.layouts import Layout
from autograder.lms.people import Student

Row = Sequence[object]


@dataclass(frozen=True)
class Sheet:
    """`lessons` gives the points of each. `scores` has, for each student, a score for each lesson."""

    lessons: dict[str, float]
    scores: dict[Student, list[float | None]]


def _identified(sheet: Sheet, what: str, key: Callable[[Student], str]) -> dict[str, Student]:
    """Leaves out whom the LMS could take for another: Canvas falls back on the name, and Moodle on the row above."""
    fix = "Give `gradschool roster` the LMS's gradebook export."
    students: dict[str, Student] = {}
    for student in filter(key, sheet.scores):
        if (other := students.setdefault(key(student), student)) is not student:
            raise UserError(f"{other.id} and {student.id} have the same {what}. {fix}")
    if not students:
        raise UserError(f"No student has a known {what}. {fix}")
    if unknown := [student.id for student in sheet.scores if not key(student)]:
        print(printable(f"Left out, because they have no known {what}: {', '.join(unknown)}. {fix}"), file=sys.stderr)
    return students


def _canvas(sheet: Sheet) -> str:
    rows: list[Row] = [
        ("Student", "ID", "SIS User ID", "SIS Login ID", "Section", *sheet.lessons),
        ("Points Possible", "", "", "", "", *sheet.lessons.values()),
    ]
    for key, student in _identified(sheet, "Canvas id", lambda student: student.lms_id).items():
        name = ", ".join(filter(None, (student.last_name, student.first_name))) or student.id
        rows.append((name, key, student.number, student.username, "", *sheet.scores[student]))
    return as_csv(rows)


def _wide(sheet: Sheet, title: str, key: Callable[[Student], str]) -> list[Row]:
    students = _identified(sheet, title.lower(), key)
    return [
        (title, "Last Name", "First Name", *sheet.lessons),
        *((name, one.last_name, one.first_name, *sheet.scores[one]) for name, one in students.items()),
    ]


def _moodle(sheet: Sheet) -> str:
    """Moodle finds students by one column of the importer's choice. We write the one that most students have."""
    titles = {"email": "Email address", "username": "Username", "number": "ID number"}
    field = max(titles, key=lambda name: sum(bool(getattr(student, name)) for student in sheet.scores))
    return as_csv(_wide(sheet, titles[field], lambda student: getattr(student, field)))


def _blackboard(sheet: Sheet) -> str:
    # Blackboard's help asks for quotes around every value of a comma-separated file.
    return as_csv(_wide(sheet, "Username", lambda student: student.username or student.id), quote_all=True)


WRITERS = {"canvas": _canvas, "moodle": _moodle, "blackboard": _blackboard}


def feedback_file(layout: Layout, who: str, lms_id: str, attachments: dict[str, str], page: bytes) -> dict[str, bytes]:
    """By its name. Canvas and Moodle find the student from the numbers in it, which are those of the download."""
    if layout == "moodle":
        return {f"{who}_{lms_id}_assignsubmission_file_feedback.html": page}
    if layout == "blackboard":
        return {f"{who}_feedback.html": page}
    # Canvas gives the file the name of the one that the student sent, so it must be of that kind.
    kinds: dict[str, Callable[[bytes], bytes]] = {".html": bytes, ".ipynb": _as_notebook, ".zip": _as_zip}
    for ending, convert in kinds.items():
        if layout == "canvas" and ending in attachments:
            return {f"{who}_{lms_id}_{attachments[ending]}_feedback{ending}": convert(page)}
    return {}


def _as_notebook(page: bytes) -> bytes:
    """One text cell. Jupyter drops a page's styles, and an empty line would end its HTML."""
    body = page.decode().partition("<body>")[2].rpartition("</body>")[0]
    html = "<div>" + body.strip().replace("\r", "").replace("\n", "&#10;").replace("$", "<span>$</span>") + "</div>"
    cell = {"cell_type": "markdown", "id": "feedback", "metadata": {}, "source": html}
    return json.dumps(
        {"cells": [cell], "metadata": {}, "nbformat": 4, "nbformat_minor": 5}, ensure_ascii=False
    ).encode()


def _as_zip(page: bytes) -> bytes:
    return zipped({"feedback.html": page})


def zipped(files: dict[str, bytes]) -> bytes:
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, file in files.items():
            archive.writestr(name, file)
    return content.getvalue()


def as_csv(rows: Iterable[Row], *, quote_all: bool = False) -> str:
    text = io.StringIO()
    writer = csv.writer(text, quoting=csv.QUOTE_ALL if quote_all else csv.QUOTE_MINIMAL)
    writer.writerows([_field(value) for value in row] for row in rows)
    return text.getvalue()


def _field(value: object) -> object:
    if isinstance(value, float):
        return f"{round(value, 4):.10g}"
    # A spreadsheet would run this text as a formula. The apostrophe makes it text.
    if isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@")):
        return f"'{value}"
    return value
