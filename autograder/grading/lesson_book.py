"""Records one lesson's results in the gradebook."""

from typing import Any

from nbgrader import api
from sqlalchemy import select

from autograder.errors import UserError
from autograder.grading.assignment import Assignment
from autograder.grading.gradebook import cell_rows, points_by_cell, read_result, reviews, write_result
from autograder.grading.master import cell_key
from autograder.grading.result import Result
from autograder.grading.review import Review, review_of


class LessonBook:
    """It works with ids: nbgrader's objects compute totals as they load, and load again after each commit."""

    def __init__(self, gradebook: api.Gradebook, given: Assignment) -> None:
        self._gradebook, self._db, self._lesson = gradebook, gradebook.db, given.lesson
        command = "gradschool build" if given.is_lesson else "nbgrader generate_assignment --force"
        stale = UserError(f"The gradebook does not match {given.lesson}. Run `{command} {given.lesson}`.")
        try:
            assignment = gradebook.find_assignment(given.lesson)
        except api.MissingEntry:
            raise stale from None
        if points_by_cell(assignment) != given.points:
            raise stale
        self._reviews = reviews(gradebook, given.lesson)

        def ids(notebook: api.Notebook, cells: list[api.BaseCell]) -> dict[str, str]:
            return {cell_key(given.lesson, notebook.name, cell.name): cell.id for cell in cells + notebook.task_cells}

        self._cells = {
            one.id: (ids(one, one.grade_cells), ids(one, one.solution_cells)) for one in assignment.notebooks
        }
        self._assignment = assignment
        self._db.expunge(assignment)

    def students(self) -> set[str]:
        return set(self._db.execute(select(api.Student.id)).scalars())

    def grades(self, student: str) -> dict[str, Any]:
        return cell_rows(self._gradebook, api.Grade, self._assignment, student).get(student, {})

    def result(self, student: str) -> Result | None:
        """None also if stock nbgrader has replaced its scores since."""
        result = read_result(self._gradebook, self._lesson, student)
        scores = {cell: row.auto_score for cell, row in self.grades(student).items()}
        return result if result and result.agrees_with(scores) else None

    def review(self, student: str) -> Review:
        stored = self._reviews.read(student_id=student).get(student)
        return stored or review_of(None, read_result(self._gradebook, self._lesson, student))

    def commit(self, student: str, result: Result, review: Review) -> None:
        """Replaces every automatic score, and no manual mark or comment. All of it is stored, or none."""
        try:
            self._row(api.Student, id=student)
            # A student with nothing to grade gets no entry, which nbgrader would show as a zero.
            if result.score is not None or self.grades(student):
                self._write_scores(student, result)
            write_result(self._gradebook, self._lesson, student, result)
            self._reviews.write(student, review)
            self._db.commit()
        except BaseException:
            self._db.rollback()
            raise

    def _write_scores(self, student: str, result: Result) -> None:
        entry = self._row(api.SubmittedAssignment, assignment_id=self._assignment.id, student_id=student)
        scores, grades = result.scores, self.grades(student)
        comments = cell_rows(self._gradebook, api.Comment, self._assignment, student).get(student, {})
        for master, (graded, commented) in self._cells.items():
            notebook = self._row(api.SubmittedNotebook, assignment_id=entry, notebook_id=master)
            for name, cell in graded.items():
                old, auto = grades.get(name), scores.get(name)
                waiting = auto is None and (old is None or old.manual_score is None)
                self._put(
                    api.Grade, old, cell_id=cell, notebook_id=notebook, auto_score=auto, needs_manual_grade=waiting
                )
            for name, cell in commented.items():
                said = "No response." if name in result.unanswered else None
                self._put(api.Comment, comments.get(name), cell_id=cell, notebook_id=notebook, auto_comment=said)

    def _row(self, kind: type[api.Base], **key: str) -> str:
        """The id of the row with this key, which is added if there is none."""
        table = kind.__table__
        found = self._db.scalar(select(table.c.id).filter_by(**key))
        return found or self._db.execute(table.insert(), key).inserted_primary_key[0]

    def _put(self, kind: type[api.Base], old: Any, **values: object) -> None:
        table = kind.__table__
        self._db.execute(table.update().filter_by(id=old.id) if old else table.insert(), values)
