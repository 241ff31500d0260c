"""Writes the marks as CSV."""

import csv
import io
from collections.abc import Iterable, Sequence
from pathlib import Path

from autograder.classroom.marks import Mark, lesson_marks
from autograder.errors import UserError
from autograder.grading.course import Course
from autograder.grading.gradebook import graded_lessons, open_gradebook

_COLUMNS = (
    *("student_id", "last_name", "first_name", "lesson", "score", "max_score", "status"),
    *("awaiting_manual_mark", "late_penalty", "notes"),
)


def export(folder: Path) -> str:
    course = Course(folder)
    with open_gradebook(course) as gradebook:
        lessons = sorted(graded_lessons(gradebook) & {assignment.name for assignment in gradebook.assignments})
        if not lessons:
            raise UserError("No lesson has been graded yet. Run `gradschool grade LESSON` first.")
        marks = [mark for lesson in lessons for mark in lesson_marks(course, gradebook, lesson)]
    return as_csv([_COLUMNS, *map(_row, marks)])


def _row(mark: Mark) -> Sequence[object]:
    who = (mark.student_id, mark.last_name, mark.first_name)
    notes = " ".join(mark.result.problems) if mark.result and mark.result.status == mark.status else ""
    return (*who, mark.lesson, mark.score, mark.max_score, mark.status, mark.unmarked, mark.late_penalty, notes)


def as_csv(rows: Iterable[Sequence[object]]) -> str:
    text = io.StringIO()
    csv.writer(text).writerows([_field(value) for value in row] for row in rows)
    return text.getvalue()


def _field(value: object) -> object:
    if isinstance(value, float):
        return f"{round(value, 4):.10g}"
    # A spreadsheet would run this text as a formula. The apostrophe makes it text.
    if isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@")):
        return f"'{value}"
    return value
