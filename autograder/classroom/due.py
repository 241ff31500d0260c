"""`gradschool due`: due dates and extensions."""

from datetime import datetime
from pathlib import Path

from nbgrader import api

from autograder.classroom.lateness import LatePolicy
from autograder.classroom.mirror import current_marks
from autograder.classroom.students import find_student
from autograder.display.terminal import printable
from autograder.errors import UserError
from autograder.grading.course import Course
from autograder.grading.extensions import Extensions, keep_extensions
from autograder.grading.gradebook import find_lesson, open_gradebook
from autograder.times import parse_time, show_time


def due(folder: Path, lesson: str, when: str | None = None, student: str | None = None) -> None:
    """Sets the date of the class or of one student, if `when` is given, and prints the lesson's dates."""
    course = Course(folder)
    zone, policy = course.policy().zone, LatePolicy(course)
    keep_extensions()
    with course.locked(), open_gradebook(course) as gradebook:
        assignment = find_lesson(gradebook, lesson)
        if when is not None:
            moment = None if when.strip().lower() == "none" else parse_time(when, zone)
            if student is None:
                assignment.duedate = moment
            else:
                _extend(gradebook, assignment, find_student(course, gradebook, student), moment)
            gradebook.db.commit()
            current_marks(course, gradebook, lesson)
        date = assignment.duedate
        print(f"{lesson} is due on {show_time(date, zone)}." if date else f"{lesson} has no due date.")
        for name, until in sorted(Extensions(gradebook.db.connection(), assignment, date).until.items()):
            idle = "" if date and until > date else " This is kept, and counts whenever the class's date is earlier."
            print(printable(f"  {name} has until {show_time(until, zone)}.{idle}"))
    if date and course.policy().grace_minutes:
        print(f"Lateness counts from {course.policy().grace_minutes:g} minutes after each date.")
    if date and not policy.is_set:
        print("Late work loses nothing. For a penalty, set c.Grading.late_percent_per_day in nbgrader_config.py.")


def _extend(gradebook: api.Gradebook, assignment: api.Assignment, student: str, until: datetime | None) -> None:
    if until and assignment.duedate is None:
        raise UserError(f"{assignment.name} has no due date to extend. Set it first, with no --student.")
    if until and until <= assignment.duedate:
        raise UserError("An extension must end after the class's due date. To remove one, give `none` as the date.")
    extensions = Extensions(gradebook.db.connection(), assignment, assignment.duedate)
    extensions.until.pop(student, None)
    extensions.until |= {student: until} if until else {}
    extensions.store(assignment.duedate)
