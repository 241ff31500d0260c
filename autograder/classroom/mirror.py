"""Copies what follows from the marks into the columns that Formgrader and nbgrader's plugins read."""

from dataclasses import replace
from datetime import datetime
from typing import Any

from nbgrader import api
from sqlalchemy import select

from autograder.classroom.marks import Mark, arrivals, lesson_marks
from autograder.errors import UserError
from autograder.grading.course import Course, Wanted, everyone
from autograder.grading.extensions import Extensions
from autograder.grading.gradebook import ENTRIES, NOTEBOOKS, find_lesson, graded_lessons, reviews

_NEVER = datetime(1970, 1, 1)


def current_marks(course: Course, gradebook: api.Gradebook, lesson: str, wanted: Wanted = everyone) -> list[Mark]:
    """The marks, which Formgrader then agrees with. While another command holds the course, that one sees to it."""
    with course.locked_if_free() as is_free:
        marks = lesson_marks(course, gradebook, lesson, wanted)
        if is_free:
            _mirror(course, gradebook, lesson, marks)
    return marks


def graded_marks(course: Course, gradebook: api.Gradebook, lesson: str, wanted: Wanted = everyone) -> list[Mark]:
    marks = current_marks(course, gradebook, lesson, wanted)
    if not marks or lesson not in graded_lessons(gradebook):
        raise UserError(f"{lesson} has not been graded yet. Run `gradschool grade {lesson}` first.")
    return marks


def _mirror(course: Course, gradebook: api.Gradebook, lesson: str, marks: list[Mark]) -> None:
    db, assignment = gradebook.db, find_lesson(gradebook, lesson)
    Extensions(db.connection(), assignment, assignment.duedate).store(assignment.duedate)
    query = select(NOTEBOOKS, ENTRIES.c.student_id, ENTRIES.c.timestamp).join(ENTRIES).order_by(NOTEBOOKS.c.id)
    notebooks: dict[str, list[Any]] = {}
    for row in db.execute(query.where(ENTRIES.c.assignment_id == assignment.id)):
        notebooks.setdefault(row.student_id, []).append(row)
    reviewed, arrived = reviews(gradebook, lesson), arrivals(gradebook, lesson)
    old_reviews, old_arrivals = reviewed.read(), arrived.read()
    for mark in (mark for mark in marks if mark.student.id in notebooks):
        student, rows = mark.student.id, notebooks[mark.student.id]
        was_on = any(row.flagged for row in rows)
        review = replace(
            mark.review, flagged=mark.doubts, raised=bool(mark.doubts) and (mark.review.raised or not was_on)
        )
        for row in rows:
            is_first = row is rows[0]
            flagged = (
                (row.flagged or (is_first and not was_on)) if mark.doubts else row.flagged and not mark.review.raised
            )
            penalty = (mark.late_penalty or None) if is_first else None
            if (flagged, penalty) != (row.flagged, row.late_submission_penalty):
                db.execute(
                    NOTEBOOKS.update().filter_by(id=row.id).values(flagged=flagged, late_submission_penalty=penalty)
                )
        if (time := _time_for_formgrader(course, mark, rows[0].timestamp)) != rows[0].timestamp:
            db.execute(ENTRIES.update().filter_by(id=rows[0].assignment_id).values(timestamp=time))
        if review != old_reviews.get(student):
            reviewed.write(student, review)
        if mark.arrival != old_arrivals.get(student):
            arrived.write(student, mark.arrival)
    db.commit()


def _time_for_formgrader(course: Course, mark: Mark, stored: datetime | None) -> datetime | None:
    """Formgrader shows a score only while this equals its own reading of timestamp.txt, which may be hours off."""
    if not course.submitted(mark.student.id, mark.lesson).is_dir():
        return mark.arrival.time
    reading = course.nbgraders_time_of(mark.student.id, mark.lesson)
    if mark.score is not None:
        return reading
    return stored if stored != reading else _NEVER
