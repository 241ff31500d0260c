"""Opens and reads nbgrader's gradebook.

Our own record of a submission is a row of one more table in the same database, which nbgrader ignores. So one
transaction commits the scores together with their explanation.
"""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Generic, TypeVar

import msgspec
from nbgrader import api
from sqlalchemy import Column, Connection, Engine, MetaData, String, Table, Text, select
from sqlalchemy.exc import SQLAlchemyError
from sqlalchemy.orm import scoped_session

from autograder.errors import UserError
from autograder.grading.course import Course
from autograder.grading.job import decode, encode
from autograder.grading.master import cell_key
from autograder.grading.result import FORMAT, Result
from autograder.grading.review import Review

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
ENTRIES, NOTEBOOKS = api.SubmittedAssignment.__table__, api.SubmittedNotebook.__table__
T = TypeVar("T")


def add_tables(db: Connection | Engine) -> None:
    for table in (_RESULTS, _RECORDS):
        table.create(db, checkfirst=True)


@contextmanager
def open_gradebook(course: Course) -> Iterator[api.Gradebook]:
    try:
        with api.Gradebook(course.directory.db_url, course.directory.course_id) as gradebook:
            add_tables(gradebook.engine)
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


def write_result(gradebook: api.Gradebook, lesson: str, student: str, result: Result) -> None:
    gradebook.db.execute(_RESULTS.delete().filter_by(lesson=lesson, student_id=student))
    gradebook.db.execute(_RESULTS.insert().values(lesson=lesson, student_id=student, result=encode(result).decode()))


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


def points_by_cell(assignment: api.Assignment) -> dict[str, float]:
    return {
        cell_key(assignment.name, notebook.name, cell.name): cell.max_score
        for notebook in assignment.notebooks
        for cell in [*notebook.grade_cells, *notebook.task_cells]
    }


def cell_rows(
    gradebook: api.Gradebook, kind: type[api.Base], assignment: api.Assignment, student: str | None = None
) -> dict[str, dict[str, Any]]:
    """Grades or comments, by student and cell. Each also has its `notebook`, `flagged` and `timestamp`."""
    cells, masters, table = api.BaseCell.__table__, api.Notebook.__table__, kind.__table__
    about = (ENTRIES.c.student_id, ENTRIES.c.timestamp, NOTEBOOKS.c.flagged, masters.c.name.label("notebook"))
    # By way of the cells: the only index of grades and comments starts with the cell.
    joined = ENTRIES.join(NOTEBOOKS).join(masters, masters.c.id == NOTEBOOKS.c.notebook_id)
    joined = joined.join(cells, cells.c.notebook_id == masters.c.id)
    joined = joined.join(table, (table.c.cell_id == cells.c.id) & (table.c.notebook_id == NOTEBOOKS.c.id))
    query = select(*about, cells.c.name, table).select_from(joined).where(ENTRIES.c.assignment_id == assignment.id)
    rows: dict[str, dict[str, Any]] = {}
    for row in gradebook.db.execute(query if student is None else query.where(ENTRIES.c.student_id == student)):
        rows.setdefault(row.student_id, {})[cell_key(assignment.name, row.notebook, row.name)] = row
    return rows


class Records(Generic[T]):
    """Facts of one kind about each student, for which nbgrader has no column. The caller commits."""

    def __init__(self, db: Connection | scoped_session, kind: str, form: type[T], lesson: str = "") -> None:
        self._db, self._form, self._key = db, form, {"kind": kind, "lesson": lesson}

    def read(self, **of: str) -> dict[str, T]:
        rows = self._db.execute(select(_RECORDS).filter_by(**self._key, **of))
        return {row.student_id: msgspec.json.decode(row.record, type=self._form) for row in rows}

    def write(self, student: str, record: T | None) -> None:
        self._db.execute(_RECORDS.delete().filter_by(student_id=student, **self._key))
        if record is not None:
            text = msgspec.json.encode(record).decode()
            self._db.execute(_RECORDS.insert().values(student_id=student, record=text, **self._key))


def reviews(gradebook: api.Gradebook, lesson: str) -> Records[Review]:
    return Records(gradebook.db, "review", Review, lesson)
