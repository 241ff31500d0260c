"""Writes the marks as CSV: plain, or as an LMS's gradebook imports them."""

import sys
from dataclasses import replace
from pathlib import Path

from autograder.classroom.marks import Mark, cautions
from autograder.classroom.mirror import current_marks
from autograder.display.terminal import printable
from autograder.errors import UserError
from autograder.grading.course import Course
from autograder.grading.gradebook import graded_lessons, open_gradebook
from autograder.lms.writers import WRITERS, Row, Sheet, as_csv

_COLUMNS = (
    *("student_id", "last_name", "first_name", "lesson", "score", "max_score", "status"),
    *("awaiting_manual_mark", "late_penalty", "notes"),
)
_NBGRADERS_COLUMNS = (
    *("assignment", "duedate", "timestamp", "student_id", "last_name", "first_name", "email"),
    *("raw_score", "late_submission_penalty", "score", "max_score"),
)


def export(folder: Path, form: str = "csv") -> str:
    """Returns the table. What the instructor should know before uploading it goes to stderr."""
    course = Course(folder)
    with open_gradebook(course) as gradebook:
        lessons = sorted(graded_lessons(gradebook) & {assignment.name for assignment in gradebook.assignments})
        if not lessons:
            raise UserError("No lesson has been graded yet. Run `gradschool grade LESSON` first.")
        by_lesson = [current_marks(course, gradebook, lesson) for lesson in lessons]
    if form == "csv":
        table = as_csv([_COLUMNS, *(_plain(mark) for marks in by_lesson for mark in marks)])
    else:
        table = WRITERS[form](_sheet(by_lesson))
    for marks in by_lesson:
        for caution in cautions(marks):
            print(printable(caution), file=sys.stderr)
    return table


def export_to(path: Path, folder: Path, form: str = "csv") -> None:
    # One press of Tab after "grade" gives gradebook.db, which holds every manual mark.
    if path.is_file() and path.stat().st_size and path.suffix.lower() not in (".csv", ".txt"):
        raise UserError(f"{path} exists and is not a CSV file, so it was not replaced. Name a file such as marks.csv.")
    path.write_text(export(folder, form), encoding="utf-8", errors="replace", newline="")


def nbgraders_table(course: Course, lessons: list[str], students: list[str]) -> str:
    """In the columns of `nbgrader export`. An empty list means all."""
    rows: list[Row] = [_NBGRADERS_COLUMNS]
    with open_gradebook(course) as gradebook:
        for lesson, due in [
            (one.name, one.duedate) for one in gradebook.assignments if one.name in (lessons or [one.name])
        ]:
            for mark in current_marks(course, gradebook, lesson, lambda name: name in (students or [name])):
                who = mark.student
                # nbgrader gives 0 to a student who handed in nothing. Work that has no mark yet is not a 0.
                counted = mark.score is not None or mark.status == "missing"
                scores = (mark.earned, mark.late_penalty, mark.score or 0.0) if counted else ()
                written = [str(round(float(score), 4)) for score in scores] or ["", "", ""]
                about = (lesson, due, mark.arrival.time, who.id, who.last_name, who.first_name, who.email)
                rows.append((*about, *written, str(float(mark.max_score))))
    return as_csv(rows)


def _plain(mark: Mark) -> Row:
    who = (mark.student.id, mark.student.last_name, mark.student.first_name)
    notes = " ".join(mark.notes + (["The time of submission is not known."] if mark.untimed else []))
    return (*who, mark.lesson, mark.score, mark.max_score, mark.status, mark.unmarked, mark.late_penalty, notes)


def _sheet(by_lesson: list[list[Mark]]) -> Sheet:
    scores = {}
    for marks in zip(*by_lesson, strict=True):
        sent_from = {mark.receipt.lms_id for mark in marks if mark.receipt and mark.receipt.layout == "canvas"}
        canvas_id = marks[0].student.lms_id or (sent_from.pop() if len(sent_from) == 1 else "")
        scores[replace(marks[0].student, lms_id=canvas_id)] = [mark.score for mark in marks]
    return Sheet({marks[0].lesson: marks[0].max_score for marks in by_lesson if marks}, scores)
