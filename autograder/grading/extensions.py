"""Each student's own due date. nbgrader counts an extension from the class's date, so it would move with that date."""

from dataclasses import dataclass
from datetime import datetime, timedelta

from nbgrader import api
from sqlalchemy import Connection, event, select

from autograder.grading.gradebook import ENTRIES, Records, add_tables


@dataclass(frozen=True)
class _Promise:
    """`stored` is what we left in nbgrader's column. Anything else there was put in through nbgrader, and counts."""

    until: datetime
    stored: timedelta | None


class Extensions:
    """`due` is the class's date as the gradebook has it. The caller commits."""

    def __init__(self, db: Connection, assignment: api.Assignment, due: datetime | None) -> None:
        self._db, self._id = db, assignment.id
        self._promises = Records(db, "own_date", _Promise, assignment.name)
        self._format_1 = Records(db, "extension", timedelta, assignment.name)
        promises = self._promises.read()
        self.until = {student: due + by for student, by in self._format_1.read().items() if due}
        self.until |= {student: promise.until for student, promise in promises.items()}
        for row in db.execute(select(ENTRIES).filter_by(assignment_id=self._id)):
            if row.extension != (promises[row.student_id].stored if row.student_id in promises else None):
                self.until.pop(row.student_id, None)
                self.until |= {row.student_id: due + row.extension} if due and row.extension else {}
        self._known = {*promises, *self.until}

    def due_for(self, student: str, due: datetime | None) -> datetime | None:
        return due and max(due, self.until.get(student, due))

    def store(self, due: datetime | None) -> None:
        """Keeps `until`, and gives nbgrader each extension as counted from `due`."""
        for student in self._known | self.until.keys():
            until = self.until.get(student)
            by = until - due if until and due and until > due else None
            entry = ENTRIES.update().filter_by(assignment_id=self._id, student_id=student)
            has_entry = self._db.execute(entry.values(extension=by)).rowcount
            self._promises.write(student, _Promise(until, by if has_entry else None) if until else None)
            self._format_1.write(student, None)


def _before_a_change(_mapper: object, db: Connection, assignment: api.Assignment) -> None:
    old = db.scalar(select(api.Assignment.__table__.c.duedate).filter_by(id=assignment.id))
    if old != assignment.duedate:
        add_tables(db)
        Extensions(db, assignment, old).store(assignment.duedate)


def keep_extensions() -> None:
    """From now on, in this process, a change of the class's date leaves each student's own date where it is."""
    if not event.contains(api.Assignment, "before_update", _before_a_change):
        event.listen(api.Assignment, "before_update", _before_a_change)
