"""Grading as the instructor sees it, by any door: a notice, a progress bar, a summary and what changed."""

import os
import subprocess
import sys
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, cast

from autograder.display.terminal import printable
from autograder.errors import UserError
from autograder.grading.executor import Executor, LocalExecutor
from autograder.grading.job import Settings
from autograder.grading.result import Result, Status
from autograder.grading.sandbox.launch import Launcher, make_launcher

if TYPE_CHECKING:  # These load nbgrader, which waits until the workers' parent has been started.
    from autograder.classroom.marks import Mark
    from autograder.grading.course import Course, Wanted
    from autograder.grading.whole_class import ClassRun

Say = Callable[[str], None]


def _default_jobs() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def grade(
    folder: Path,
    lesson: str,
    *,
    jobs: int | None = None,
    force: bool = False,
    device: str | None = None,
    scheduler: str | None = None,
    demonstrations: bool = False,
    student: str | None = None,
    dry_run: bool = False,
) -> dict[str, Result]:
    """Returns the stored results, each with the status of its mark."""
    with ExitStack() as stack:
        # First, so that the lesson's libraries load on one core while nbgrader loads on another.
        early = None if scheduler else stack.enter_context(closing(make_launcher(lesson)))
        from autograder.classroom.students import find_student
        from autograder.grading.course import Course, everyone, only
        from autograder.grading.gradebook import open_gradebook

        course = Course(folder)
        wanted: Wanted = everyone
        if student is not None:
            with open_gradebook(course) as gradebook:
                wanted = only(find_student(course, gradebook, student))
        marks = grade_class(
            course,
            lesson,
            wanted,
            force=force,
            dry_run=dry_run,
            device=device,
            demonstrations=demonstrations,
            executor=partial(_executor, jobs=jobs, scheduler=scheduler, early=early),
            say=partial(print, flush=True),
            warn=lambda line: print(f"WARNING: {line}", file=sys.stderr, flush=True),
        )
    return {
        mark.student.id: replace(mark.result, status=cast(Status, mark.status), problems=mark.notes)
        for mark in marks
        if mark.result
    }


def _executor(
    settings: Settings, jobs: int | None = None, scheduler: str | None = None, early: Launcher | None = None
) -> Executor:
    if scheduler:
        from autograder.grading.cluster import ClusterExecutor

        return ClusterExecutor(settings, scheduler)
    return LocalExecutor(settings, jobs or _default_jobs(), early if settings.fork else None)


def grade_class(
    course: "Course",
    lesson: str,
    wanted: "Wanted",
    *,
    say: Say,
    warn: Say,
    force: bool = False,
    dry_run: bool = False,
    device: str | None = None,
    demonstrations: bool = False,
    executor: Callable[[Settings], Executor] = _executor,
) -> list["Mark"]:
    from rich.console import Console
    from rich.progress import MofNCompleteColumn, Progress

    from autograder.classroom.marks import lesson_marks
    from autograder.classroom.mirror import current_marks
    from autograder.display import text
    from autograder.grading.assignment import load_assignment
    from autograder.grading.gradebook import open_gradebook
    from autograder.grading.lesson_book import LessonBook
    from autograder.grading.whole_class import ClassRun

    assignment = load_assignment(course, lesson)
    if reason := assignment.left_to_nbgrader:
        if dry_run:
            raise UserError(f"{lesson} is graded by stock nbgrader, because {reason}. That has no dry run.")
        warn(left_to_nbgrader(lesson, reason))
        return _with_stock_nbgrader(course, lesson, wanted, force, say)
    settings = assignment.settings(course, device)
    with course.locked(), open_gradebook(course) as gradebook:
        run = ClassRun(course, assignment, LessonBook(gradebook, assignment), dry_run)
        try:
            run.survey(settings, wanted, force=force)
            if run.waiting:
                columns = (*Progress.get_default_columns(), MofNCompleteColumn())
                progress = Progress(*columns, console=Console(stderr=True), disable=not sys.stderr.isatty())
                run.read_ahead(demonstrations=demonstrations)
                with closing(executor(settings)) as workers:
                    _announce(workers, settings, say, warn)
                    with progress:
                        bar = progress.add_task("Grading", total=len(run.waiting))
                        run.grade(workers, lambda: progress.advance(bar), demonstrations=demonstrations)
        finally:  # Formgrader must show what was finished, also after Ctrl-C.
            marks = (lesson_marks if dry_run else current_marks)(course, gradebook, lesson, wanted)
    for line in _changes(run) if dry_run else [*_summary(lesson, marks, run), *_changes(run)]:
        say(printable(line))
    for cell, verdict in run.unsound.items():
        warn(printable(f"Your own solution fails `{cell}` here. {text.message(verdict)}"))
    if run.put_off:
        raise UserError(
            f"The machine was in trouble, so nothing was stored for: {', '.join(sorted(run.put_off))}. "
            f"The cause: {'; '.join(sorted(set(run.put_off.values())))}. Grade again, and they are tried again."
        )
    return marks


def left_to_nbgrader(lesson: str, reason: str) -> str:
    return f"{lesson} goes to stock nbgrader, because {reason}. There are no repairs, and no isolation."


def _with_stock_nbgrader(course: "Course", lesson: str, wanted: "Wanted", force: bool, say: Say) -> list["Mark"]:
    from autograder.classroom.mirror import current_marks
    from autograder.grading.gradebook import open_gradebook

    students = sorted(name for name in course.students_with_folders() if course.submitted(name, lesson).is_dir())
    options = [[]] if all(map(wanted, students)) else [[f"--student={name}"] for name in filter(wanted, students)]
    with course.locked(), open_gradebook(course) as gradebook:
        command = [sys.executable, "-m", "nbgrader", "autograde", f"--assignment={lesson}", *["--force"] * force]
        failed = [subprocess.run(command + more, cwd=course.root).returncode for more in options]
        marks = current_marks(course, gradebook, lesson, wanted)
    say(f"{lesson}: {sum(mark.score is not None for mark in marks)} graded by stock nbgrader.")
    if any(failed):
        raise UserError("nbgrader could not grade all of the work. Its reasons are above.")
    return marks


def _announce(executor: Executor, settings: Settings, say: Say, warn: Say) -> None:
    machines = executor.probe()
    for reason in sorted({machine.not_isolated for machine in machines} - {""}):
        warn(
            f"Submissions are NOT isolated, because {reason}. Students' code runs with your rights: "
            "it can read and change this course, and use the network."
        )
    for reason in sorted({machine.no_gpu for machine in machines} - {""}):
        say(reason)
    devices = ", ".join(sorted({machine.device for machine in machines}))
    isolated = "" if any(machine.not_isolated for machine in machines) else ", each one isolated"
    say(f"Grading {settings.lesson} on {devices}, {executor.slots} at a time{isolated}.")
    if isolated and settings.data:
        say(printable(f"Submissions may read: {', '.join(sorted(set(settings.data.values())))}."))


def _summary(lesson: str, marks: list["Mark"], run: "ClassRun") -> list[str]:
    from autograder.classroom.marks import in_words

    if not marks:
        return [f"There is nothing to grade. Put each student's notebook in submitted/<student>/{lesson}/."]
    counts = Counter(mark.status for mark in marks)
    statuses = ", ".join(f"{counts[name]} {name}" for name in ("graded", "needs_review", "unreadable", "missing"))
    lines = [f"{lesson}: {statuses}. Unchanged since the last run: {run.unchanged}."]
    lines += [
        f"  {mark.student.id}: {mark.status}. {' '.join(mark.notes)}" for mark in marks if mark.status != "graded"
    ]
    if len(marks) == 1 and marks[0].score is not None:
        lines.append(f"{marks[0].student.id}: {in_words(marks[0])}")
    if run.filed_away:
        lines.append(f"No longer in submitted/, and kept with their marks: {len(run.filed_away)}.")
    if repaired := sum(bool(mark.result and mark.result.repairs) for mark in marks):
        lines.append(f"Submissions with a repair: {repaired}. Each autograded notebook lists its own at the top.")
    if counts["needs_review"]:
        lines.append(f"To settle the doubts, run `gradschool review {lesson}`.")
    return lines


def _changes(run: "ClassRun") -> list[str]:
    lines = [f"  {student}: {change}" for student, change in sorted(run.changed.items())]
    if run.dry_run:
        return [f"This was a dry run, and nothing was stored. Marks that would change: {len(lines)}.", *lines]
    return [f"Marks that changed: {len(lines)}.", *lines] if lines else []
