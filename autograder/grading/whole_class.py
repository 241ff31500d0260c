"""Grades one lesson for every student. Workers run the code; this process alone writes to the course."""

from collections.abc import Callable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, wait
from dataclasses import dataclass, field, replace

from autograder.display import text
from autograder.errors import UserError
from autograder.files import write_atomically
from autograder.grading import changes, fingerprint
from autograder.grading.autograded import notebook_bytes
from autograder.grading.course import Course, Wanted, everyone
from autograder.grading.executor import Executor
from autograder.grading.finding import Missing, find_notebook
from autograder.grading.job import Limits, Outcome
from autograder.grading.lesson_book import LessonBook
from autograder.grading.master import Master
from autograder.grading.reading import Unreadable
from autograder.grading.result import Result, Status
from autograder.grading.review import EARLIER_WORK, Review
from autograder.grading.scoring import Scored, Submission, prepare, prepare_cells, score


@dataclass
class ClassRun:
    """Call `survey`, and then `grade` for the students who are left `waiting`."""

    course: Course
    master: Master
    book: LessonBook
    dry_run: bool = False
    waiting: dict[str, str] = field(default_factory=dict)  # The fingerprint of each student's submission.
    filed_away: list[str] = field(default_factory=list)
    changed: dict[str, str] = field(default_factory=dict)
    unchanged: int = 0

    def survey(self, limits: Limits, wanted: Wanted = everyone, *, force: bool = False) -> None:
        lesson, lesson_print = self.master.lesson, fingerprint.of_lesson(self.master, limits)
        for student in sorted(filter(wanted, self.book.students() | self.course.students_with_folders())):
            folder, stored = self.course.submitted(student, lesson), self.book.result(student)
            mark = f"{lesson_print}/{fingerprint.of_submission(folder)}"
            notebook = self.course.autograded(student, lesson) / f"{lesson}.ipynb"
            if not folder.is_dir() and (self.book.grades(student) or (stored and stored.status == "unreadable")):
                self._keep(student, stored)
            elif force or not (stored and stored.fingerprint == mark and (stored.score is None or notebook.is_file())):
                self.waiting[student] = mark
            else:
                self.unchanged += 1

    def _keep(self, student: str, stored: Result | None) -> None:
        """Work that was filed away cannot be run again, but what it passed is known, so new points can be given."""
        self.filed_away.append(student)
        worth = {test.grade_id: test.points or 0.0 for test in self.master.tests}
        if stored and (result := stored.with_points(worth)) != stored:
            self._note_change(student, result)
            if not self.dry_run:
                self.book.commit(student, result, self.book.review(student))

    def grade(self, executor: Executor, done: Callable[[], None], *, demonstrations: bool = False) -> None:
        """Nothing is recorded until the instructor's own solution has got full marks in the same conditions."""
        solution = prepare_cells(self.master, self.master.solved())
        trial: Future[Outcome] | None = executor.submit(solution.job)
        for student, scored in self._scored(executor, demonstrations):
            if trial:
                _insist_on_full_marks(solution, trial.result())
                trial = None
            self._note_change(student, scored.result)
            if not self.dry_run:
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

    def _note_change(self, student: str, result: Result) -> None:
        grades = self.book.grades(student)
        if (grades or self.dry_run) and (change := changes.describe(grades, self.book.result(student), result)):
            self.changed[student] = change

    def _review_after(self, student: str, work: str) -> Review:
        """Other work reopens every doubt, and puts the manual marks in doubt."""
        review, grades = self.book.review(student), list(self.book.grades(student).values())
        if review.work:
            is_other = review.work != work
        else:  # Stock nbgrader graded it, and keeps only the time.
            is_other = bool(grades) and self.course.has_other_time(student, self.master.lesson, grades[0].timestamp)
        if not is_other:
            return replace(review, work=work)
        by_hand = any(row.manual_score is not None or row.extra_credit for row in grades)
        return Review(work, [EARLIER_WORK] if by_hand else [], raised=review.raised)

    def _record(self, student: str, scored: Scored) -> None:
        lesson, result = self.master.lesson, replace(scored.result, fingerprint=self.waiting[student])
        # The gradebook comes last. If the grader is killed before that, the next run grades this student again.
        if self.course.submitted(student, lesson).is_dir():
            folder = self.course.autograded(student, lesson)
            write_atomically(folder / f"{lesson}.ipynb", notebook_bytes(self.master, scored))
            self.course.copy_exchange_files(student, lesson, folder)
        self.book.commit(student, result, self._review_after(student, result.work))


def _insist_on_full_marks(solution: Submission, outcome: Outcome) -> None:
    for test in score(solution, outcome).result.tests:
        if test.verdict.status != "passed":
            raise UserError(
                f"Nothing was graded, because the lesson's own solution fails `{test.exercise}` here: "
                f"{text.message(test.verdict)}\nRepair the installation or the lesson."
            )
