"""Stores results in nbgrader's gradebook.

Our own record of a submission is a row of one more table in the same database, which nbgrader ignores. So one
transaction commits the scores together with their explanation.
"""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import datetime
from typing import Generic, TypeVar

import msgspec
from nbgrader import api
from sqlalchemy import Column, MetaData, String, Table, Text, select
from sqlalchemy.exc import SQLAlchemyError

from autograder.errors import UserError
from autograder.grading.course import Course
from autograder.grading.job import decode, encode
from autograder.grading.master import Master
from autograder.grading.result import FORMAT, Result

_RESULTS = Table(
    "gradschool_result",
    MetaData(),
    Column("lesson", String(128), primary_key=True),
    Column("student_id", String(128), primary_key=True),
    Column("result", Text(2**24), nullable=False),
)
_RECORDS = Table(
    "gradschool_record",
    MetaData(),
    Column("kind", String(32), primary_key=True),
    Column("lesson", String(128), primary_key=True),
    Column("student_id", String(128), primary_key=True),
    Column("record", Text(2**24), nullable=False),
)
T = TypeVar("T")


@contextmanager
def open_gradebook(course: Course) -> Iterator[api.Gradebook]:
    try:
        with api.Gradebook(course.directory.db_url, course.directory.course_id) as gradebook:
            for table in (_RESULTS, _RECORDS):
                table.create(gradebook.engine, checkfirst=True)
            yield gradebook
    except SQLAlchemyError as error:
        raise UserError(
            f"The gradebook cannot be used: {getattr(error, 'orig', error)}. If another program is writing to it, "
            "wait and try again. If it is from an older nbgrader, run `nbgrader db upgrade`."
        ) from None


def read_result(gradebook: api.Gradebook, lesson: str, student: str) -> Result | None:
    query = select(_RESULTS.c.result).where(_RESULTS.c.lesson == lesson, _RESULTS.c.student_id == student)
    if (text := gradebook.db.execute(query).scalar()) is None:
        return None
    if json.loads(text)["format"] > FORMAT:
        raise UserError(f"{lesson} was graded by a later version of gradschool. Install that version.")
    return decode(text.encode(), Result)


def graded_lessons(gradebook: api.Gradebook) -> set[str]:
    """Graded by us or by nbgrader."""
    ours = gradebook.db.execute(select(_RESULTS.c.lesson).distinct()).scalars()
    theirs = gradebook.db.execute(select(api.Assignment.name).join(api.SubmittedAssignment).distinct()).scalars()
    return {*ours, *theirs}


def find_lesson(gradebook: api.Gradebook, lesson: str) -> api.Assignment:
    try:
        return gradebook.find_assignment(lesson)
    except api.MissingEntry:
        names = ", ".join(sorted(assignment.name for assignment in gradebook.assignments))
        raise UserError(f"The gradebook has no lesson {lesson!r}. Its lessons are: {names}.") from None


class Records(Generic[T]):
    """Facts of one kind about each student, for which nbgrader has no column. The caller commits."""

    def __init__(self, gradebook: api.Gradebook, kind: str, form: type[T], lesson: str = "") -> None:
        self._db, self._form, self._key = gradebook.db, form, {"kind": kind, "lesson": lesson}

    def read(self) -> dict[str, T]:
        rows = self._db.execute(select(_RECORDS).filter_by(**self._key))
        return {row.student_id: msgspec.json.decode(row.record, type=self._form) for row in rows}

    def write(self, student: str, record: T | None) -> None:
        self._db.execute(_RECORDS.delete().filter_by(student_id=student, **self._key))
        if record is not None:
            text = msgspec.json.encode(record).decode()
            self._db.execute(_RECORDS.insert().values(student_id=student, record=text, **self._key))


class LessonBook:
    """One lesson's part of the gradebook. It works with ids: nbgrader's objects compute totals as they load."""

    def __init__(self, gradebook: api.Gradebook, master: Master) -> None:
        self._gradebook, self._db, self._master = gradebook, gradebook.db, master
        stale = UserError(f"The gradebook does not match {master.lesson}. Run `gradschool build {master.lesson}`.")
        try:
            notebook = gradebook.find_notebook(master.lesson, master.lesson)
        except api.MissingEntry:
            raise stale from None
        graded = [*notebook.grade_cells, *notebook.task_cells]
        if {c.name: c.max_score for c in graded} != {
            c.grade_id: c.points for c in master.cells if c.points is not None
        }:
            raise stale
        self._assignment_id, self._notebook_id = notebook.assignment_id, notebook.id
        self._graded = {cell.id: cell.name for cell in graded}
        self._commented = {cell.id: cell.name for cell in [*notebook.solution_cells, *notebook.task_cells]}

    def students(self) -> set[str]:
        return set(self._db.execute(select(api.Student.id)).scalars())

    def result(self, student: str) -> Result | None:
        return read_result(self._gradebook, self._master.lesson, student)

    def current(self, student: str, fingerprint: str) -> Result | None:
        """The stored result, if it is for this fingerprint and nbgrader has not replaced its scores since."""
        result = self.result(student)
        if result is None or result.fingerprint != fingerprint:
            return None
        grades = self._rows(api.Grade, self._ids(student)[1])
        stored = {self._graded.get(row.cell_id, ""): row.auto_score for row in grades}
        return result if result.agrees_with(stored) else None

    def has_entry(self, student: str) -> bool:
        return self._ids(student)[0] is not None

    def has_manual_marks(self, student: str) -> bool:
        return any(row.manual_score is not None for row in self._rows(api.Grade, self._ids(student)[1]))

    def set_timestamp(self, student: str, timestamp: datetime | None) -> None:
        self._update(api.SubmittedAssignment, self._ids(student)[0], timestamp=timestamp)
        self._db.commit()

    def commit(self, student: str, result: Result, timestamp: datetime | None) -> None:
        """Replaces every automatic score, and no manual mark or comment. All of it is stored, or none."""
        try:
            if self._db.execute(select(api.Student.id).where(api.Student.id == student)).first() is None:
                self._db.execute(api.Student.__table__.insert().values(id=student))
            # A student with nothing to grade gets no entry, which nbgrader would show as a zero.
            if result.score is not None or self.has_entry(student):
                self._write_scores(student, result, timestamp)
            row = {"lesson": self._master.lesson, "student_id": student}
            self._db.execute(_RESULTS.delete().filter_by(**row))
            self._db.execute(_RESULTS.insert().values(result=encode(result).decode(), **row))
            self._db.commit()
        except BaseException:
            self._db.rollback()
            raise

    def _write_scores(self, student: str, result: Result, timestamp: datetime | None) -> None:
        entry, notebook = self._ids(student)
        entry = entry or self._insert(api.SubmittedAssignment, assignment_id=self._assignment_id, student_id=student)
        notebook = notebook or self._insert(api.SubmittedNotebook, assignment_id=entry, notebook_id=self._notebook_id)
        self._update(api.SubmittedAssignment, entry, timestamp=timestamp)
        if result.status != "graded":
            self._update(api.SubmittedNotebook, notebook, flagged=True)

        scores = dict.fromkeys(result.unanswered, 0.0) | {test.grade_id: test.score for test in result.tests}
        grades = {row.cell_id: row for row in self._rows(api.Grade, notebook)}
        for cell, name in self._graded.items():
            old, auto = grades.get(cell), scores.get(name)
            waiting = auto is None and (old is None or old.manual_score is None)
            row = old.id if old else self._insert(api.Grade, cell_id=cell, notebook_id=notebook)
            self._update(api.Grade, row, auto_score=auto, needs_manual_grade=waiting)
        comments = {row.cell_id: row.id for row in self._rows(api.Comment, notebook)}
        for cell, name in self._commented.items():
            row = comments.get(cell) or self._insert(api.Comment, cell_id=cell, notebook_id=notebook)
            self._update(api.Comment, row, auto_comment="No response." if name in result.unanswered else None)

    def _ids(self, student: str) -> tuple[str | None, str | None]:
        """The ids of the student's submitted assignment and submitted notebook."""
        entries, notebooks = api.SubmittedAssignment.__table__, api.SubmittedNotebook.__table__
        entry = self._db.scalar(select(entries.c.id).filter_by(assignment_id=self._assignment_id, student_id=student))
        query = select(notebooks.c.id).filter_by(assignment_id=entry, notebook_id=self._notebook_id)
        return entry, entry and self._db.scalar(query)

    def _rows(self, kind: type[api.Base], notebook: str | None) -> list:
        # By cell too: the only index of these tables starts with the cell.
        table, cells = kind.__table__, [*self._graded, *self._commented]
        query = select(table).where(table.c.notebook_id == notebook, table.c.cell_id.in_(cells))
        return list(self._db.execute(query)) if notebook else []

    def _insert(self, kind: type[api.Base], **values: object) -> str:
        return self._db.execute(kind.__table__.insert(), values).inserted_primary_key[0]

    def _update(self, kind: type[api.Base], row: str | None, **values: object) -> None:
        self._db.execute(kind.__table__.update().filter_by(id=row).values(**values))
