"""`gradschool review`: lists the open doubts, and settles one student's."""

from dataclasses import replace
from pathlib import Path

from nbgrader import api

from autograder.classroom.marks import Mark, in_words
from autograder.classroom.mirror import current_marks, graded_marks
from autograder.classroom.students import find_student
from autograder.display.terminal import printable
from autograder.grading.course import Course, only
from autograder.grading.gradebook import open_gradebook, reviews


def review(folder: Path, lesson: str, accept: str | None = None) -> None:
    course = Course(folder)
    with course.locked(), open_gradebook(course) as gradebook:
        marks = graded_marks(course, gradebook, lesson)
        if accept is not None:
            student = find_student(course, gradebook, accept)
            lines = _accept(course, gradebook, next(mark for mark in marks if mark.student.id == student))
        else:
            lines = [line for mark in marks if mark.doubts for line in _describe(course, gradebook, mark)]
    left = sum(bool(mark.doubts) for mark in marks if accept is None or mark.student.id != student)
    lines.append(f"Students with an open doubt in {lesson}: {left}.")
    if left and accept is None:
        lines.append(f"To settle one, run `gradschool review {lesson} --accept ID`, or clear the flag in Formgrader.")
    print("\n".join(map(printable, lines)))


def _describe(course: Course, gradebook: api.Gradebook, mark: Mark) -> list[str]:
    student, lesson = mark.student.id, mark.lesson
    folders = [course.autograded(student, lesson), course.submitted(student, lesson)]
    notebooks = gradebook.find_submission(lesson, student).notebooks
    return [
        f"{student}: {in_words(mark)}",
        *(f"  - {doubt}" for doubt in mark.doubts),
        *(f"  Look in {course.show(folder)}" for folder in folders if folder.is_dir()),
        *(f"  In Formgrader: /formgrader/submissions/{notebook.id}/" for notebook in notebooks),
        "",
    ]


def _accept(course: Course, gradebook: api.Gradebook, mark: Mark) -> list[str]:
    student = mark.student.id
    if not mark.doubts:
        return [f"{student} has no open doubt."]
    # As if we had raised the flag, so that it is cleared.
    reviews(gradebook, mark.lesson).write(student, replace(mark.review.accepting(mark.doubts), raised=True))
    (settled,) = current_marks(course, gradebook, mark.lesson, only(student))
    return [
        f"Settled until {student}'s work changes:",
        *(f"  - {doubt}" for doubt in mark.doubts),
        f"{student}: {in_words(settled)}",
    ]
