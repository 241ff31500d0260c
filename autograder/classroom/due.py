"""`gradschool due`: due dates and extensions, kept where nbgrader keeps them."""

from datetime import datetime, timedelta
from pathlib import Path

from nbgrader import api
from sqlalchemy import select

from autograder.classroom.lateness import LatePolicy
from autograder.classroom.marks import ENTRIES, NOTEBOOKS, extensions, lesson_marks, waiting_extensions
from autograder.classroom.students import read_students
from autograder.display.terminal import printable
from autograder.errors import UserError
from autograder.grading.course import Course
from autograder.grading.gradebook import find_lesson, open_gradebook
from autograder.lms.people import Directory
from autograder.times import parse_time, show_time


def due(folder: Path, lesson: str, when: str | None = None, student: str | None = None) -> None:
    """Sets the date of the class or of one student, if `when` is given, and prints the lesson's dates."""
    course = Course(folder)
    zone, policy = course.policy().zone, LatePolicy(course)
    with course.locked(), open_gradebook(course) as gradebook:
        assignment = find_lesson(gradebook, lesson)
        if when is not None:
            moment = None if when.strip().lower() == "none" else parse_time(when, zone)
            if student is None:
                _move(gradebook, assignment, moment)
            else:
                _extend(gradebook, assignment, student, moment)
            _store_penalties(course, gradebook, lesson)
        if assignment.duedate is None:
            print(f"{lesson} has no due date.")
            return
        print(f"{lesson} is due on {show_time(assignment.duedate, zone)}.")
        for name, extension in sorted(extensions(gradebook, lesson).items()):
            print(printable(f"  {name} has until {show_time(assignment.duedate + extension, zone)}."))
    if not policy.is_set:
        print("Late work loses nothing. For a penalty, set c.Grading.late_percent_per_day in nbgrader_config.py.")


def _move(gradebook: api.Gradebook, assignment: api.Assignment, moment: datetime | None) -> None:
    """nbgrader counts an extension from the due date. The date that a student was promised must not move with it."""
    old = assignment.duedate
    for student, extension in extensions(gradebook, assignment.name).items():
        promised = old + extension if old else None
        kept = promised - moment if promised and moment and promised > moment else None
        _set_extension(gradebook, assignment, student, kept)
        if kept is None:
            print(printable(f"{student} no longer needs an extension, and it was removed."))
    assignment.duedate = moment
    gradebook.db.flush()


def _extend(gradebook: api.Gradebook, assignment: api.Assignment, key: str, moment: datetime | None) -> None:
    directory = Directory(read_students(gradebook).values())
    students = {key} & directory.students.keys() or directory.with_key(key)
    if len(students) != 1:
        raise UserError(f"{key!r} is not the id of one student on the roster. Check it, or run `gradschool roster`.")
    if assignment.duedate is None:
        raise UserError(f"{assignment.name} has no due date to extend. Set it first, with no --student.")
    if moment and moment <= assignment.duedate:
        raise UserError("An extension must end after the class's due date. To remove one, give `none` as the date.")
    _set_extension(gradebook, assignment, students.pop(), moment - assignment.duedate if moment else None)


def _set_extension(gradebook: api.Gradebook, assignment: api.Assignment, student: str, by: timedelta | None) -> None:
    entry = ENTRIES.update().filter_by(assignment_id=assignment.id, student_id=student)
    stored = gradebook.db.execute(entry.values(extension=by)).rowcount
    waiting_extensions(gradebook, assignment.name).write(student, None if stored else by)


def _store_penalties(course: Course, gradebook: api.Gradebook, lesson: str) -> None:
    """Our own commands work penalties out afresh. The stored ones are for `nbgrader export`."""
    assignment = find_lesson(gradebook, lesson)
    for student, extension in extensions(gradebook, lesson).items():
        _set_extension(gradebook, assignment, student, extension)
    for mark in lesson_marks(course, gradebook, lesson):
        entry = select(ENTRIES.c.id).filter_by(assignment_id=assignment.id, student_id=mark.student.id)
        notebook = NOTEBOOKS.update().where(NOTEBOOKS.c.assignment_id == entry.scalar_subquery())
        gradebook.db.execute(notebook.values(late_submission_penalty=mark.late_penalty or None))
    gradebook.db.commit()


def store_penalties(folder: Path, lesson: str) -> None:
    course = Course(folder)
    with course.locked(), open_gradebook(course) as gradebook:
        _store_penalties(course, gradebook, lesson)
