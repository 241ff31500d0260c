"""Each student's marks as they stand in the gradebook, manual marks included."""

from collections import defaultdict
from dataclasses import dataclass

from nbgrader import api
from sqlalchemy import select

from autograder.grading.course import Course
from autograder.grading.gradebook import read_result
from autograder.grading.result import Result


@dataclass(frozen=True)
class Mark:
    """`score` is None if there was nothing to grade. `unmarked` counts the answers that await a manual mark.

    `status` is that of the result, or "not_graded" for work that was handed in and that no grader has seen.
    """

    student_id: str
    last_name: str
    first_name: str
    lesson: str
    status: str
    score: float | None
    max_score: float
    late_penalty: float
    unmarked: int
    result: Result | None


def lesson_marks(course: Course, gradebook: api.Gradebook, lesson: str) -> list[Mark]:
    """One for each student in the gradebook or in submitted/, sorted by id."""
    assignment = gradebook.find_assignment(lesson)
    students = {row.id: row for row in gradebook.db.execute(select(api.Student.__table__))}
    entries, notebooks = api.SubmittedAssignment.__table__, api.SubmittedNotebook.__table__
    grades = defaultdict(list)
    query = select(entries.c.student_id, notebooks.c.late_submission_penalty, api.Grade.__table__)
    query = query.select_from(entries.join(notebooks).join(api.Grade.__table__))
    for row in gradebook.db.execute(query.where(entries.c.assignment_id == assignment.id)):
        grades[row.student_id].append(row)

    marks = []
    for student in sorted({*students, *course.students_with_folders()}):
        rows, result = grades[student], read_result(gradebook, lesson, student)
        points = [row.auto_score if row.manual_score is None else row.manual_score for row in rows]
        if result and (result.score is not None or all(row.auto_score is None for row in rows)):
            status: str = result.status
        else:  # Only nbgrader has graded this student, or nobody has.
            status = "graded" if rows else "not_graded" if course.submitted(student, lesson).is_dir() else "missing"
        penalty = (rows[0].late_submission_penalty or 0.0) if rows else 0.0
        total = sum(point or 0.0 for point in points) + sum(row.extra_credit or 0.0 for row in rows)
        has_score = status in ("graded", "needs_review")
        last, first = [getattr(students.get(student), part, None) or "" for part in ("last_name", "first_name")]
        score = max(total - penalty, 0.0) if has_score else None
        unmarked = points.count(None) if has_score else 0
        marks.append(Mark(student, last, first, lesson, status, score, assignment.max_score, penalty, unmarked, result))
    return marks
