"""Each student's marks as they stand in the gradebook, with manual marks and late penalties."""

from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass, field, replace
from datetime import datetime, timedelta
from typing import Any

from nbgrader import api
from sqlalchemy import select

from autograder.classroom.lateness import LatePolicy
from autograder.classroom.receipts import Receipt, may_hold_work, receipts
from autograder.classroom.students import read_students
from autograder.errors import UserError
from autograder.grading.course import Course
from autograder.grading.gradebook import Records, find_lesson, graded_lessons, read_result
from autograder.grading.result import Result
from autograder.grading.whole_class import is_outdated
from autograder.lms.people import Student
from autograder.times import read_timestamp

ENTRIES, NOTEBOOKS = api.SubmittedAssignment.__table__, api.SubmittedNotebook.__table__


@dataclass(frozen=True)
class Mark:
    """`status` is that of the result, or "not_graded" for work that no grader has seen. `notes` explain it.

    `points` is by graded cell, with None for an answer that awaits a manual mark. `score` is None if there was
    nothing to grade. `due` includes the student's extension. `untimed` says that a penalty may be missing.
    """

    student: Student
    lesson: str
    max_score: float
    status: str
    notes: list[str] = field(default_factory=list)
    result: Result | None = None
    receipt: Receipt | None = None
    points: dict[str, float | None] = field(default_factory=dict)
    by_hand: frozenset[str] = frozenset()
    awaited: float = 0.0  # The points that manual marks may still add.
    extra_credit: float = 0.0
    due: datetime | None = None
    handed_in: datetime | None = None
    late_penalty: float = 0.0
    untimed: bool = False

    @property
    def earned(self) -> float:
        return sum(point or 0.0 for point in self.points.values()) + self.extra_credit

    @property
    def score(self) -> float | None:
        return max(self.earned - self.late_penalty, 0.0) if self.status in ("graded", "needs_review") else None

    @property
    def unmarked(self) -> int:
        return list(self.points.values()).count(None)

    @property
    def seconds_late(self) -> float:
        return max((self.handed_in - self.due).total_seconds(), 0.0) if self.handed_in and self.due else 0.0


def waiting_extensions(gradebook: api.Gradebook, lesson: str) -> Records[timedelta]:
    """nbgrader keeps an extension on the submission. One that is given before there is any waits here."""
    return Records(gradebook, "extension", timedelta, lesson)


def extensions(gradebook: api.Gradebook, lesson: str) -> dict[str, timedelta]:
    rows = gradebook.db.execute(select(ENTRIES).filter_by(assignment_id=find_lesson(gradebook, lesson).id))
    return waiting_extensions(gradebook, lesson).read() | {r.student_id: r.extension for r in rows if r.extension}


def lesson_marks(course: Course, gradebook: api.Gradebook, lesson: str) -> list[Mark]:
    """One for each student in the gradebook or in submitted/, sorted by id."""
    assignment, policy = find_lesson(gradebook, lesson), LatePolicy(course)
    students, collected = read_students(gradebook), receipts(gradebook, lesson).read()
    extended, grades = extensions(gradebook, lesson), cell_rows(gradebook, api.Grade, assignment.id)
    worth = {cell.name: cell.max_score for book in assignment.notebooks for cell in book.grade_cells + book.task_cells}
    marks = []
    for name in sorted({*students, *course.students_with_folders()}):
        mark = Mark(
            students.get(name, Student(name)),
            lesson,
            assignment.max_score,
            "missing",
            result=read_result(gradebook, lesson, name),
            receipt=collected.get(name),
            due=assignment.duedate and assignment.duedate + extended.get(name, timedelta()),
        )
        mark = _with_receipt(_with_scores(course, mark, grades[name], worth))
        mark = replace(mark, awaited=sum(worth[cell] for cell, points in mark.points.items() if points is None))
        marks.append(mark if mark.score is None else _with_penalty(mark, policy))
    return marks


def graded_marks(course: Course, gradebook: api.Gradebook, lesson: str) -> list[Mark]:
    marks = lesson_marks(course, gradebook, lesson)
    if not marks or lesson not in graded_lessons(gradebook):
        raise UserError(f"{lesson} has not been graded yet. Run `gradschool grade {lesson}` first.")
    return marks


def cell_rows(gradebook: api.Gradebook, kind: type[api.Base], assignment_id: str) -> dict[str, list[Any]]:
    """A lesson's grades or comments by student, each with its cell's `name` and its submission's `timestamp`."""
    cells, table = api.BaseCell.__table__, kind.__table__
    query = select(ENTRIES.c.student_id, ENTRIES.c.timestamp, cells.c.name, table)
    query = query.select_from(ENTRIES.join(NOTEBOOKS).join(table).join(cells, cells.c.id == table.c.cell_id))
    rows = defaultdict(list)
    for row in gradebook.db.execute(query.where(ENTRIES.c.assignment_id == assignment_id)):
        rows[row.student_id].append(row)
    return rows


def _with_scores(course: Course, mark: Mark, rows: list[Any], worth: dict[str, float]) -> Mark:
    folder, result = course.submitted(mark.student.id, mark.lesson), mark.result
    automatic = {row.name: row.auto_score for row in rows if row.auto_score is not None}
    handed_in = rows[0].timestamp if rows else None
    if result and not _is_ours(result, automatic):
        result = None
    if result is None:  # Only nbgrader has graded this work, or nobody has.
        mark = replace(mark, result=None, status="graded" if rows else "not_graded" if folder.is_dir() else "missing")
    elif is_outdated(result, folder):
        return replace(mark, result=None, status="not_graded", notes=["New work has come in since the last grading."])
    elif any(worth.get(test.grade_id) != test.max_score for test in result.tests):
        return replace(
            mark, result=None, status="not_graded", notes=["The points have changed since the last grading."]
        )
    else:
        mark = replace(mark, status=result.status, notes=result.problems)
        with suppress(UserError):  # Grading names a timestamp that cannot be read.
            handed_in = read_timestamp(folder) or handed_in
    if mark.score is None:
        return mark
    return replace(
        mark,
        points={row.name: row.auto_score if row.manual_score is None else row.manual_score for row in rows},
        by_hand=frozenset(row.name for row in rows if row.manual_score is not None),
        extra_credit=sum(row.extra_credit or 0.0 for row in rows),
        handed_in=handed_in,
    )


def _is_ours(result: Result, automatic: dict[str, float]) -> bool:
    """False once nbgrader has replaced the scores that `result` explains, or removed them."""
    return not automatic if result.score is None else result.agrees_with(automatic)


def _with_receipt(mark: Mark) -> Mark:
    lost = [problem for problem in mark.receipt.problems if may_hold_work(problem)] if mark.receipt else []
    if not lost:
        return mark
    if mark.status == "missing":
        return replace(mark, status="unreadable", notes=lost)
    return replace(mark, status="needs_review" if mark.status == "graded" else mark.status, notes=mark.notes + lost)


def _with_penalty(mark: Mark, policy: LatePolicy) -> Mark:
    if mark.handed_in or not (mark.due and policy.is_set):
        penalty = policy.penalty(mark.student.id, mark.earned, mark.max_score, mark.seconds_late)
        return replace(mark, late_penalty=penalty)
    if not (mark.receipt and mark.receipt.layout == "canvas"):
        return replace(mark, untimed=True)
    if not mark.receipt.late:
        return mark
    note = "Canvas calls this work late but does not say how late, so no penalty was taken."
    return replace(mark, untimed=True, status="needs_review", notes=[*mark.notes, note])


def cautions(marks: list[Mark]) -> list[str]:
    """What the instructor should know before these marks, of one lesson, go out."""
    groups = {
        "Not graded yet; run `gradschool grade`": [m for m in marks if m.status == "not_graded"],
        "To review": [m for m in marks if m.status == "needs_review"],
        "No mark, because the work is unreadable": [m for m in marks if m.status == "unreadable"],
        "No mark, because nothing was handed in": [m for m in marks if m.status == "missing"],
        "An answer awaits its manual mark and counts as 0": [m for m in marks if m.unmarked],
        "No time of submission, so no penalty; give `collect` a --worksheet": [m for m in marks if m.untimed],
    }
    return [
        f"{some[0].lesson}: {cause}: {', '.join(mark.student.id for mark in some[:10])}"
        + (f" and {len(some) - 10} more." if len(some) > 10 else ".")
        for cause, some in groups.items()
        if some
    ]
