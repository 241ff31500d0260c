"""Grades one lesson for every student. Workers run the code; this process alone writes to the course."""

from collections.abc import Callable, Iterator
from concurrent.futures import Future
from dataclasses import dataclass, field, replace
from itertools import islice
from queue import SimpleQueue

from autograder.checking.verdict import Verdict
from autograder.files import write_atomically
from autograder.grading import changes, fingerprint
from autograder.grading.assignment import Assignment
from autograder.grading.autograded import notebook_bytes
from autograder.grading.course import Course, Wanted, everyone
from autograder.grading.executor import Executor
from autograder.grading.finding import Missing, find_notebooks
from autograder.grading.job import Job, MachineTrouble, Outcome, Settings
from autograder.grading.lesson_book import LessonBook
from autograder.grading.reading import Unreadable
from autograder.grading.result import Result
from autograder.grading.review import EARLIER_WORK, Review
from autograder.grading.scoring import Scored, score
from autograder.grading.submission import Submission, prepare, prepare_solution

_MOST_AHEAD, _MOST_BYTES_AHEAD = 40, 2**24


@dataclass
class ClassRun:
    """Call `survey`, and then `grade` for the students who are left `waiting`.

    `put_off` says for whom the machine was in trouble, and how. `unsound` are the tests that the solution fails.
    """

    course: Course
    assignment: Assignment
    book: LessonBook
    dry_run: bool = False
    waiting: dict[str, str] = field(default_factory=dict)  # The fingerprint of each student's submission.
    filed_away: list[str] = field(default_factory=list)
    changed: dict[str, str] = field(default_factory=dict)
    unchanged: int = 0
    put_off: dict[str, str] = field(default_factory=dict)
    unsound: dict[str, Verdict] = field(default_factory=dict)
    _ahead: dict[str, Submission | Result] = field(default_factory=dict)

    def survey(self, settings: Settings, wanted: Wanted = everyone, *, force: bool = False) -> None:
        lesson, lesson_print = self.assignment.lesson, fingerprint.of_lesson(self.assignment.masters, settings)
        for student in sorted(filter(wanted, self.book.students() | self.course.students_with_folders())):
            folder, stored = self.course.submitted(student, lesson), self.book.result(student)
            mark = f"{lesson_print}/{fingerprint.of_submission(folder)}"
            written = all(
                (self.course.autograded(student, lesson) / one.file).is_file() for one in self.assignment.masters
            )
            if not folder.is_dir() and (self.book.grades(student) or (stored and stored.status == "unreadable")):
                self._keep(student, stored)
            elif force or not (stored and stored.fingerprint == mark and (stored.score is None or written)):
                self.waiting[student] = mark
            else:
                self.unchanged += 1

    def _keep(self, student: str, stored: Result | None) -> None:
        """Work that was filed away cannot be run again, but what it passed is known, so new points can be given."""
        self.filed_away.append(student)
        if stored and (result := stored.with_points(self.assignment.points)) != stored:
            self._note_change(student, result)
            if not self.dry_run:
                self.book.commit(student, result, self.book.review(student))

    def read_ahead(self, *, demonstrations: bool = False) -> None:
        """Reads the first submissions, while the workers' libraries load. Each stays in memory until its turn."""
        size = 0
        for student in islice(self.waiting, _MOST_AHEAD):
            self._ahead[student] = work = self._read(student, demonstrations)
            size += work.size if isinstance(work, Submission) else 0
            if size > _MOST_BYTES_AHEAD:
                break

    def _read(self, student: str, demonstrations: bool) -> Submission | Result:
        masters, folder = self.assignment.masters, self.course.submitted(student, self.assignment.lesson)
        try:
            return prepare(masters, find_notebooks(folder, masters), folder, demonstrations=demonstrations)
        except (Missing, Unreadable, OSError) as error:
            return Result("missing" if isinstance(error, Missing) else "unreadable", problems=[str(error)])

    def grade(self, executor: Executor, done: Callable[[], None], *, demonstrations: bool = False) -> None:
        """The instructor's own solution is graded too, in the same conditions, to find tests that nobody can pass."""
        masters, trial = self.assignment.masters, None
        if all(master.is_lesson or master.solution for master in masters):
            solution = prepare_solution(masters)
            trial = executor.submit(solution.job)
        for student, submission, outcome in self._outcomes(executor, demonstrations):
            if trial:
                tests, trial = score(solution, trial.result()).result.tests, None
                self.unsound = {test.grade_id: test.verdict for test in tests if test.verdict.status != "passed"}
            try:
                scored = (
                    Scored(outcome)
                    if isinstance(outcome, Result)
                    else score(submission, outcome.result(), self.unsound)
                )
            except MachineTrouble as trouble:
                self.put_off[student] = str(trouble)
            else:
                self._note_change(student, scored.result)
                if not self.dry_run:
                    self._record(student, scored)
            done()

    def _outcomes(
        self, executor: Executor, demonstrations: bool
    ) -> Iterator[tuple[str, Submission, Future[Outcome] | Result]]:
        running: dict[Future[Outcome], tuple[str, Submission]] = {}

        # Not `concurrent.futures.wait`: Ctrl-C in it can leave the futures locked, and the grader then never ends.
        finished: SimpleQueue[Future[Outcome]] = SimpleQueue()

        for student in self.waiting:
            submission = self._ahead.pop(student, None) or self._read(student, demonstrations)
            if isinstance(submission, Result):
                yield student, Submission([], Job([])), submission
                continue
            running[future := executor.submit(submission.job)] = student, submission
            future.add_done_callback(finished.put)
            # Enough to keep every worker busy. More would only make memory grow with the class.
            if len(running) > 2 * executor.slots:
                yield *running.pop(future := finished.get()), future
        while running:
            yield *running.pop(future := finished.get()), future

    def _note_change(self, student: str, result: Result) -> None:
        grades = self.book.grades(student)
        if (grades or self.dry_run) and (change := changes.describe(grades, self.book.result(student), result)):
            self.changed[student] = change

    def _review_after(self, student: str, work: str) -> Review:
        """Other work reopens every doubt, and puts the manual marks in doubt."""
        review, grades = self.book.review(student), list(self.book.grades(student).values())
        lesson = self.assignment.lesson
        if review.work:
            is_other = review.work != work and not fingerprint.is_same_work(
                review.work, self.course.submitted(student, lesson)
            )
        else:  # Stock nbgrader graded it, and keeps only the time.
            is_other = bool(grades) and self.course.has_other_time(student, lesson, grades[0].timestamp)
        if not is_other:
            return replace(review, work=work)
        by_hand = any(row.manual_score is not None or row.extra_credit for row in grades)
        return Review(work, [EARLIER_WORK] if by_hand else [], raised=review.raised)

    def _record(self, student: str, scored: Scored) -> None:
        lesson, result = self.assignment.lesson, replace(scored.result, fingerprint=self.waiting[student])
        # The gradebook comes last. If the grader is killed before that, the next run grades this student again.
        if self.course.submitted(student, lesson).is_dir():
            folder = self.course.autograded(student, lesson)
            for number, master in enumerate(self.assignment.masters):
                write_atomically(folder / master.file, notebook_bytes(master, number, scored))
                for name, path in master.shown_files.items():
                    write_atomically(folder / name, path.read_bytes())
            self.course.copy_exchange_files(student, lesson, folder)
        self.book.commit(student, result, self._review_after(student, result.work))
