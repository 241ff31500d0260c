"""Each student's mark, worked out from the gradebook. Every page and every export shows this one."""

from collections import defaultdict
from dataclasses import dataclass, field, replace
from datetime import datetime
from typing import Any

from nbgrader import api

from autograder.classroom.lateness import LatePolicy
from autograder.classroom.receipts import Receipt, may_hold_work, receipts
from autograder.classroom.students import read_students
from autograder.errors import UserError
from autograder.grading import fingerprint
from autograder.grading.course import Course, Wanted, everyone
from autograder.grading.extensions import Extensions
from autograder.grading.gradebook import Records, cell_rows, find_lesson, points_by_cell, read_result, reviews
from autograder.grading.result import Result
from autograder.grading.review import Review, review_of
from autograder.lms.people import Student

_CANVAS_LATE = "Canvas calls this work late but does not say how late, so no penalty was taken."


@dataclass(frozen=True)
class Arrival:
    """When the work came in, or why that is not known. It is stored, because the work may be filed away."""

    time: datetime | None = None
    problem: str = ""


@dataclass(frozen=True)
class Mark:
    """`status` is one of a result's, or "not_graded" for work that awaits the grader. `cause` explains a missing score.

    `points` is by graded cell, with None for an answer that awaits a manual mark. `score` is None if there was
    nothing to grade. `due` includes the student's extension. `untimed` says that a penalty may be missing.
    `doubts` are the open ones, and are for the staff.
    """

    student: Student
    lesson: str
    max_score: float
    status: str
    cause: list[str] = field(default_factory=list)
    result: Result | None = None
    receipt: Receipt | None = None
    points: dict[str, float | None] = field(default_factory=dict)
    by_hand: frozenset[str] = frozenset()
    awaited: float = 0.0  # The points that manual marks may still add.
    extra_credit: float = 0.0
    due: datetime | None = None
    arrival: Arrival = Arrival()
    late_penalty: float = 0.0
    untimed: bool = False
    doubts: list[str] = field(default_factory=list)
    review: Review = field(default_factory=Review)

    @property
    def notes(self) -> list[str]:
        return self.cause + self.doubts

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
        return max((self.arrival.time - self.due).total_seconds(), 0.0) if self.arrival.time and self.due else 0.0


def arrivals(gradebook: api.Gradebook, lesson: str) -> Records[Arrival]:
    return Records(gradebook.db, "arrival", Arrival, lesson)


def lesson_marks(course: Course, gradebook: api.Gradebook, lesson: str, wanted: Wanted = everyone) -> list[Mark]:
    """One for each student in the gradebook or in submitted/, sorted by id. Nothing is written."""
    reader, students = _Reader(course, gradebook, lesson), read_students(gradebook)
    names = sorted(filter(wanted, {*students, *course.students_with_folders()}))
    return [reader.mark(students.get(name, Student(name))) for name in names]


class _Reader:
    def __init__(self, course: Course, gradebook: api.Gradebook, lesson: str) -> None:
        assignment = find_lesson(gradebook, lesson)
        self._course, self._gradebook, self._lesson, self._due = course, gradebook, lesson, assignment.duedate
        self._policy, self._worth = LatePolicy(course), points_by_cell(assignment)
        self._extensions = Extensions(gradebook.db.connection(), assignment, assignment.duedate)
        self._grades = defaultdict(dict, cell_rows(gradebook, api.Grade, assignment))
        self._receipts, self._arrivals = receipts(gradebook, lesson).read(), arrivals(gradebook, lesson).read()
        self._reviews = reviews(gradebook, lesson).read()

    def mark(self, student: Student) -> Mark:
        rows, stored = self._grades[student.id], read_result(self._gradebook, self._lesson, student.id)
        result = stored if stored and stored.agrees_with({n: row.auto_score for n, row in rows.items()}) else None
        status, cause = self._status(student.id, result, list(rows.values()))
        mark = Mark(
            student,
            self._lesson,
            sum(self._worth.values()),
            status,
            cause,
            None if status == "not_graded" else result,
            self._receipts.get(student.id),
            due=self._extensions.due_for(student.id, self._due),
            review=review_of(self._reviews.get(student.id), stored),
        )
        lost = [problem for problem in mark.receipt.problems if may_hold_work(problem)] if mark.receipt else []
        if mark.score is None and lost:
            mark = replace(mark, status="unreadable", cause=lost) if status == "missing" else mark
            mark = replace(mark, cause=list(dict.fromkeys(mark.cause + lost)))
        if not rows:
            return mark
        review = mark.review.with_flag(any(row.flagged for row in rows.values()))
        mark = replace(mark, review=review, arrival=self._arrival(mark, next(iter(rows.values())).timestamp))
        found = [*(result.problems if result and result.score is not None else []), *review.standing, *lost]
        found += [mark.arrival.problem, *(self._too_high(name, row) for name, row in rows.items())]
        if mark.due and self._policy.is_set and not mark.arrival.time:
            from_canvas = mark.receipt is not None and mark.receipt.layout == "canvas"
            is_late = from_canvas and mark.receipt is not None and mark.receipt.late
            found += [_CANVAS_LATE] if is_late else []
            mark = replace(mark, untimed=mark.score is not None and (is_late or not from_canvas))
        doubts = [one for one in dict.fromkeys(found) if one and one not in (*review.accepted, *mark.cause)]
        mark = replace(mark, doubts=doubts)
        return mark if mark.score is None else self._with_points(mark, rows)

    def _status(self, student: str, result: Result | None, rows: list[Any]) -> tuple[str, list[str]]:
        folder = self._course.submitted(student, self._lesson)
        new_work = "not_graded", ["New work has come in since the last grading."]
        if result is None:  # Only stock nbgrader has graded this work, or nobody has.
            if all(row.auto_score is None and row.manual_score is None for row in rows):
                return "not_graded" if folder.is_dir() else "missing", []
            return new_work if self._course.has_other_time(student, self._lesson, rows[0].timestamp) else ("graded", [])
        if fingerprint.is_outdated(result, folder):
            return new_work
        if any(self._worth.get(test.grade_id) != test.max_score for test in result.tests):
            return "not_graded", ["The points have changed since the last grading."]
        return (result.status, result.problems) if result.score is None else ("graded", [])

    def _arrival(self, mark: Mark, in_gradebook: datetime | None) -> Arrival:
        if mark.score is None or not self._course.submitted(mark.student.id, self._lesson).is_dir():
            return self._arrivals.get(mark.student.id, Arrival(in_gradebook))
        try:
            return Arrival(self._course.time_of(mark.student.id, self._lesson))
        except UserError as error:
            return Arrival(problem=str(error))

    def _too_high(self, cell: str, row: Any) -> str:
        given, worth = row.manual_score, self._worth[cell]
        if given is None or given <= worth:
            return ""
        return (
            f"`{cell}` has a manual mark of {given:g}, but is worth {worth:g}, so {worth:g} is counted. "
            "Change the mark in Formgrader. If you accept it as it is, the rest counts as extra credit."
        )

    def _with_points(self, mark: Mark, rows: dict[str, Any]) -> Mark:
        points: dict[str, float | None] = {}
        extra, by_notebook = 0.0, defaultdict[str, float](float)
        for cell, row in rows.items():
            given = row.auto_score if row.manual_score is None else row.manual_score
            points[cell] = counted = None if given is None else min(given, self._worth[cell])
            if counted is not None:  # As in Formgrader, extra credit waits for the answer's own mark.
                more = (row.extra_credit or 0.0) + (
                    0.0 if self._too_high(cell, row) in mark.doubts else given - counted
                )
                extra += more
                by_notebook[row.notebook] += counted + more
        penalty = self._policy.penalty(mark.student.id, list(by_notebook.values()), mark.max_score, mark.seconds_late)
        return replace(
            mark,
            status="needs_review" if mark.doubts else "graded",
            points=points,
            by_hand=frozenset(cell for cell, row in rows.items() if row.manual_score is not None),
            awaited=sum(self._worth[cell] for cell, given in points.items() if given is None),
            extra_credit=extra,
            late_penalty=penalty,
        )


def cautions(marks: list[Mark]) -> list[str]:
    """What the instructor should know before these marks, of one lesson, go out."""
    groups = {
        "Not graded yet; run `gradschool grade`": [m for m in marks if m.status == "not_graded"],
        "To review; run `gradschool review`": [m for m in marks if m.status == "needs_review"],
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


def in_words(mark: Mark) -> str:
    """The mark, and how it differs from the points that Formgrader adds up."""
    if mark.score is None:
        return " ".join([f"no mark ({mark.status}).", *mark.cause])
    late = f": {mark.earned:g} points, less {mark.late_penalty:g} for late work" if mark.late_penalty else ""
    waiting = f" Manual marks may add {mark.awaited:g}." if mark.awaited else ""
    return f"{round(mark.score, 4):g} of {mark.max_score:g}{late}.{waiting}"
