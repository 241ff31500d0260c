"""The students in the gradebook."""

from collections.abc import Iterable
from dataclasses import replace

from nbgrader import api
from sqlalchemy import select

from autograder.errors import UserError
from autograder.grading.course import Course
from autograder.grading.gradebook import Records
from autograder.lms.people import Directory, Student


def _for_formgrader(name: str) -> str:
    """Formgrader puts names into its page unescaped. Our own record keeps the name as it was written."""
    return name.replace("<", "‹").replace(">", "›")


def read_students(gradebook: api.Gradebook) -> dict[str, Student]:
    """What was changed in formgrader, or with `nbgrader db`, comes before our own record."""
    records, students = Records(gradebook.db, "student", Student).read(), {}
    for row in gradebook.db.execute(select(api.Student.__table__)):
        ours = records.get(row.id, Student(row.id))
        first, last = (
            written if _for_formgrader(written) == stored else stored or ""
            for written, stored in ((ours.first_name, row.first_name), (ours.last_name, row.last_name))
        )
        email, lms_id = row.email or "", row.lms_user_id or ""
        students[row.id] = replace(ours, first_name=first, last_name=last, email=email, lms_id=lms_id)
    return students


def write_students(gradebook: api.Gradebook, students: Iterable[Student]) -> None:
    """In one transaction."""
    table, records = api.Student.__table__, Records(gradebook.db, "student", Student)
    for student in students:
        values = {
            "first_name": _for_formgrader(student.first_name) or None,
            "last_name": _for_formgrader(student.last_name) or None,
            "email": student.email or None,
            "lms_user_id": student.lms_id or None,
        }
        if not gradebook.db.execute(table.update().filter_by(id=student.id).values(**values)).rowcount:
            gradebook.db.execute(table.insert().values(id=student.id, **values))
        records.write(student.id, student)
    gradebook.db.commit()


def find_student(course: Course, gradebook: api.Gradebook, key: str) -> str:
    """The id of the student that an instructor means by an id, a user name or an email."""
    directory = Directory(read_students(gradebook).values())
    students = {key} & {*directory.students, *course.students_with_folders()} or directory.with_key(key)
    if len(students) != 1:
        raise UserError(f"{key!r} is not the id of one student on the roster. Check it, or run `gradschool roster`.")
    return students.pop()
