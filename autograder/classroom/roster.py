"""`gradschool roster`: adds students to the gradebook, or brings them up to date. It never removes one."""

from dataclasses import asdict, replace
from pathlib import Path

from autograder.classroom.students import read_students, write_students
from autograder.display.terminal import printable
from autograder.grading.course import Course
from autograder.grading.gradebook import open_gradebook
from autograder.lms.people import Directory, Student
from autograder.lms.roster_file import read_roster
from autograder.lms.tables import Table


def import_roster(folder: Path, path: Path, encoding: str | None = None) -> None:
    course = Course(folder)
    table, listed = read_roster(path, encoding)
    with course.locked(), open_gradebook(course) as gradebook:
        before = read_students(gradebook)
        after = _merge(table, listed, Directory(before.values()))
        write_students(gradebook, after.values())
    new = len(after.keys() - before.keys())
    changed = sum(student != before.get(student.id, student) for student in after.values())
    print(printable(f"Students in {path.name}: {len(after)}. New: {new}. Updated: {changed}."))
    for note in table.notes:
        print(printable(note))
    if absent := sorted(before.keys() - after.keys()):
        print(printable(f"Not in this file, and kept: {', '.join(absent)}."))


def _merge(table: Table, listed: dict[int, Student], known: Directory) -> dict[str, Student]:
    """A student who is known by any of their ids keeps the id that their work is filed under."""
    merged: dict[str, Student] = {}
    rows: dict[str, int] = {}
    absent = known.students.keys() - {student.id for student in listed.values()}
    padded = {name.lstrip("0"): name for name in absent if name.isdigit()}
    for number, student in listed.items():
        same = known.with_lms_id(student.lms_id).union(*map(known.with_key, student.keys))
        if len(same) > 1:
            raise table.error(number, f"its ids belong to different students: {', '.join(sorted(same))}. Correct it.")
        if not same and (other := padded.get(student.id.lstrip("0"))):
            raise table.error(number, f"the id {student.id} differs from {other} only by leading zeros. Correct it.")
        old = known.students[same.pop()] if same else student
        if student.lms_id and old.lms_id not in ("", student.lms_id):
            raise table.error(number, f"{old.id} has the Canvas id {old.lms_id}, not {student.lms_id}. Correct it.")
        if rows.setdefault(old.id, number) != number:
            raise table.error(number, f"it is the same student as row {rows[old.id]}, {old.id}. Delete one of them.")
        given = {field: value for field, value in asdict(student).items() if value and field != "id"}
        merged[old.id] = replace(old, **given)
    return merged
