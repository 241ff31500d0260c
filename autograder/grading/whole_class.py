"""Grades one lesson for every student. Workers run the code; this process alone writes to the course."""

from collections.abc import Callable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, wait
from dataclasses import dataclass, field, replace
from datetime import datetime
from pathlib import Path

from autograder.display import text
from autograder.errors import UserError
from autograder.files import write_atomically
from autograder.grading import fingerprint
from autograder.grading.autograded import notebook_bytes
from autograder.grading.course import Course
from autograder.grading.executor import Executor
from autograder.grading.finding import Missing, find_notebook, submitted_files
from autograder.grading.gradebook import LessonBook
from autograder.grading.job import Limits, Outcome
from autograder.grading.master import Master
from autograder.grading.reading import Unreadable
from autograder.grading.result import Result, Status
from autograder.grading.scoring import Scored, Submission, prepare, prepare_cells, score
from autograder.times import TIMESTAMP, read_timestamp, timestamp_bytes


@dataclass
class ClassRun:
    """Call `survey`, and then `grade` for the students who are left `waiting`."""

    course: Course
    master: Master
    book: LessonBook
    results: dict[str, Result] = field(default_factory=dict)
    waiting: dict[str, str] = field(default_factory=dict)  # The fingerprint of each student's submission.

    def survey(self, limits: Limits, *, force: bool = False) -> None:
        lesson, lesson_print = self.master.lesson, fingerprint.of_lesson(self.master, limits)
        for student in sorted(self.book.students() | self.course.students_with_folders()):
            mark = f"{lesson_print}/{fingerprint.of_submission(self.course.submitted(student, lesson))}"
            stored = None if force else self.book.current(student, mark)
            notebook = self.course.autograded(student, lesson) / f"{lesson}.ipynb"
            if stored and (stored.score is None or notebook.is_file()):
                self.results[student] = stored
                self.book.set_timestamp(student, self._timestamp(student)[0])
            else:
                self.waiting[student] = mark

    def grade(self, executor: Executor, done: Callable[[], None], *, demonstrations: bool = False) -> None:
        """Nothing is recorded until the instructor's own solution has got full marks in the same conditions."""
        solution = prepare_cells(self.master, self.master.solved())
        trial: Future[Outcome] | None = executor.submit(solution.job)
        for student, scored in self._scored(executor, demonstrations):
            if trial:
                _insist_on_full_marks(solution, trial.result())
                trial = None
            self._record(student, scored)
            done()

    def _scored(self, executor: Executor, demonstrations: bool) -> Iterator[tuple[str, Scored]]:
        running: dict[Future[Outcome], tuple[str, Submission]] = {}

        def finish_some() -> Iterator[tuple[str, Scored]]:
            for future in wait(running, return_when=FIRST_COMPLETED).done:
                student, submission = running.pop(future)
                yield student, score(submission, future.result())

        for student in self.waiting:
            try:
                found = find_notebook(self.course.submitted(student, self.master.lesson), self.master)
                submission = prepare(self.master, found, demonstrations=demonstrations)
            except (Missing, Unreadable, OSError) as error:
                status: Status = "missing" if isinstance(error, Missing) else "unreadable"
                yield student, Scored(Result(status, problems=[str(error)]))
                continue
            running[executor.submit(submission.job)] = student, submission
            # Enough to keep every worker busy. More would only make memory grow with the class.
            if len(running) > 2 * executor.slots:
                yield from finish_some()
        while running:
            yield from finish_some()

    def _timestamp(self, student: str) -> tuple[datetime | None, str]:
        try:
            return read_timestamp(self.course.submitted(student, self.master.lesson)), ""
        except UserError as error:
            return None, str(error)

    def _with_note_on_manual_marks(self, student: str, result: Result) -> Result:
        earlier, folder = self.book.result(student), self.course.submitted(student, self.master.lesson)
        if result.score is not None and earlier and is_outdated(earlier, folder):
            doubt = "The manual marks were given to earlier work, and were kept. Check that they fit this work."
            return replace(result, status="needs_review", problems=[*result.problems, doubt])
        return replace(result, repairs=[*result.repairs, "Manual marks from before this grading were kept."])

    def _record(self, student: str, scored: Scored) -> None:
        lesson, result = self.master.lesson, replace(scored.result, fingerprint=self.waiting[student])
        timestamp, problem = self._timestamp(student)
        if problem and result.score is not None:
            # No fingerprint: the next run looks at this submission again.
            result = replace(result, status="needs_review", problems=[*result.problems, problem], fingerprint="")
        if self.book.has_manual_marks(student):
            result = self._with_note_on_manual_marks(student, result)
        # The gradebook comes last. If the grader is killed before that, the next run grades this student again.
        if result.score is not None or self.book.has_entry(student):
            folder = self.course.autograded(student, lesson)
            write_atomically(folder / f"{lesson}.ipynb", notebook_bytes(self.master, replace(scored, result=result)))
            if timestamp:
                write_atomically(folder / TIMESTAMP, timestamp_bytes(timestamp))
            else:
                (folder / TIMESTAMP).unlink(missing_ok=True)
        self.book.commit(student, result, timestamp)
        self.results[student] = result


def is_outdated(result: Result, folder: Path) -> bool:
    """Whether other work has come into `folder` since it gave this result. Work that was filed away has not."""
    graded = result.fingerprint.partition("/")[2]
    return bool(graded and submitted_files(folder)) and graded != fingerprint.of_submission(folder)


def _insist_on_full_marks(solution: Submission, outcome: Outcome) -> None:
    for test in score(solution, outcome).result.tests:
        if test.verdict.status != "passed":
            raise UserError(
                f"Nothing was graded, because the lesson's own solution fails `{test.exercise}` here: "
                f"{text.message(test.verdict)}\nRepair the installation or the lesson."
            )
