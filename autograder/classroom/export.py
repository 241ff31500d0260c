"""Writes the marks as CSV: plain, or as an LMS's gradebook imports them."""

import csv
import io
import sys
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

from autograder.classroom.marks import Mark, cautions, lesson_marks
from autograder.display.terminal import printable
from autograder.errors import UserError
from autograder.grading.course import Course
from autograder.grading.gradebook import graded_lessons, open_gradebook

Row = Sequence[object]
# For each student, a mark for each lesson.
Sheet = list[tuple[Mark, ...]]

_COLUMNS = (
    *("student_id", "last_name", "first_name", "lesson", "score", "max_score", "status"),
    *("awaiting_manual_mark", "late_penalty", "notes"),
)


def export(folder: Path, form: str = "csv") -> str:
    """Returns the table. What the instructor should know before uploading it goes to stderr."""
    course = Course(folder)
    with open_gradebook(course) as gradebook:
        lessons = sorted(graded_lessons(gradebook) & {assignment.name for assignment in gradebook.assignments})
        if not lessons:
            raise UserError("No lesson has been graded yet. Run `gradschool grade LESSON` first.")
        by_lesson = [lesson_marks(course, gradebook, lesson) for lesson in lessons]
    if form == "csv":
        rows = [_COLUMNS, *(_plain(mark) for marks in by_lesson for mark in marks)]
    else:
        writer = {"canvas": _canvas, "moodle": _moodle, "blackboard": _blackboard}[form]
        rows = writer(list(zip(*by_lesson, strict=True)))
    for marks in by_lesson:
        for caution in cautions(marks):
            print(printable(caution), file=sys.stderr)
    # Blackboard's help asks for quotes around every value of a comma-separated file.
    return as_csv(rows, quote_all=form == "blackboard")


def export_to(path: Path, folder: Path, form: str = "csv") -> None:
    # One press of Tab after "grade" gives gradebook.db, which holds every manual mark.
    if path.is_file() and path.stat().st_size and path.suffix.lower() not in (".csv", ".txt"):
        raise UserError(f"{path} exists and is not a CSV file, so it was not replaced. Name a file such as marks.csv.")
    path.write_text(export(folder, form), encoding="utf-8", errors="replace", newline="")


def _plain(mark: Mark) -> Row:
    who = (mark.student.id, mark.student.last_name, mark.student.first_name)
    notes = " ".join(mark.notes + (["The time of submission is not known."] if mark.untimed else []))
    return (*who, mark.lesson, mark.score, mark.max_score, mark.status, mark.unmarked, mark.late_penalty, notes)


def _identified(sheet: Sheet, what: str, key: Callable[[tuple[Mark, ...]], str]) -> dict[str, tuple[Mark, ...]]:
    """Leaves out whom the LMS could take for another: Canvas falls back on the name, and Moodle on the row above."""
    fix = "Give `gradschool roster` the LMS's gradebook export."
    rows: dict[str, tuple[Mark, ...]] = {}
    for marks in filter(key, sheet):
        if (other := rows.setdefault(key(marks), marks)) is not marks:
            raise UserError(f"{other[0].student.id} and {marks[0].student.id} have the same {what}. {fix}")
    if not rows:
        raise UserError(f"No student has a known {what}. {fix}")
    if unknown := [marks[0].student.id for marks in sheet if not key(marks)]:
        print(printable(f"Left out, because they have no known {what}: {', '.join(unknown)}. {fix}"), file=sys.stderr)
    return rows


def _canvas_id(marks: tuple[Mark, ...]) -> str:
    sent_from = {mark.receipt.lms_id for mark in marks if mark.receipt and mark.receipt.layout == "canvas"}
    return marks[0].student.lms_id or (sent_from.pop() if len(sent_from) == 1 else "")


def _canvas(sheet: Sheet) -> list[Row]:
    students = _identified(sheet, "Canvas id", _canvas_id)
    rows: list[Row] = [
        ("Student", "ID", "SIS User ID", "SIS Login ID", "Section", *(mark.lesson for mark in sheet[0])),
        ("Points Possible", "", "", "", "", *(mark.max_score for mark in sheet[0])),
    ]
    for key, marks in students.items():
        student = marks[0].student
        name = ", ".join(filter(None, (student.last_name, student.first_name))) or student.id
        rows.append((name, key, student.number, student.username, "", *(mark.score for mark in marks)))
    return rows


def _wide(sheet: Sheet, title: str, key: Callable[[tuple[Mark, ...]], str]) -> list[Row]:
    students = _identified(sheet, title.lower(), key)
    return [
        (title, "Last Name", "First Name", *(mark.lesson for mark in sheet[0])),
        *(
            (name, marks[0].student.last_name, marks[0].student.first_name, *(mark.score for mark in marks))
            for name, marks in students.items()
        ),
    ]


def _moodle(sheet: Sheet) -> list[Row]:
    """Moodle finds students by one column of the importer's choice. We write the one that most students have."""
    titles = {"email": "Email address", "username": "Username", "number": "ID number"}
    field = max(titles, key=lambda name: sum(bool(getattr(marks[0].student, name)) for marks in sheet))
    return _wide(sheet, titles[field], lambda marks: getattr(marks[0].student, field))


def _blackboard(sheet: Sheet) -> list[Row]:
    return _wide(sheet, "Username", lambda marks: marks[0].student.username or marks[0].student.id)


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
