"""`gradschool grade` as the instructor sees it: a notice, a progress bar and a summary."""

import os
import sys
from collections import Counter
from contextlib import ExitStack, closing
from pathlib import Path

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

from autograder.display.terminal import printable
from autograder.grading.executor import Executor, LocalExecutor
from autograder.grading.job import Settings
from autograder.grading.result import Result
from autograder.grading.sandbox.launch import Launcher, make_launcher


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
) -> dict[str, Result]:
    with ExitStack() as stack:
        # First, so that the lesson's libraries load on one core while nbgrader loads on another.
        early = None if scheduler else stack.enter_context(closing(make_launcher(lesson)))
        from autograder.grading.course import Course
        from autograder.grading.gradebook import LessonBook, open_gradebook
        from autograder.grading.whole_class import ClassRun

        course = Course(folder)
        master, settings = course.master(lesson), course.settings(lesson, device)
        stack.enter_context(course.locked())
        run = ClassRun(course, master, LessonBook(stack.enter_context(open_gradebook(course)), master))
        run.survey(settings.limits, force=force)
        if run.waiting:
            executor = stack.enter_context(closing(_executor(settings, jobs or _default_jobs(), scheduler, early)))
            _announce(executor, lesson)
            columns = (*Progress.get_default_columns(), MofNCompleteColumn())
            with Progress(*columns, console=Console(stderr=True), disable=not sys.stderr.isatty()) as progress:
                bar = progress.add_task("Grading", total=len(run.waiting))
                run.grade(executor, lambda: progress.advance(bar), demonstrations=demonstrations)
    _summarise(lesson, run.results, len(run.waiting))
    return run.results


def _executor(settings: Settings, jobs: int, scheduler: str | None, early: Launcher | None) -> Executor:
    if scheduler:
        from autograder.grading.cluster import ClusterExecutor

        return ClusterExecutor(settings, scheduler)
    return LocalExecutor(settings, jobs, early if settings.fork else None)


def _announce(executor: Executor, lesson: str) -> None:
    machines = executor.probe()
    for reason in sorted({machine.not_isolated for machine in machines} - {""}):
        print(
            f"WARNING: submissions are NOT isolated, because {reason}. Students' code runs with your rights: "
            "it can read and change this course, and use the network.",
            file=sys.stderr,
            flush=True,
        )
    for reason in sorted({machine.no_gpu for machine in machines} - {""}):
        print(reason, flush=True)
    devices = ", ".join(sorted({machine.device for machine in machines}))
    isolated = "" if any(machine.not_isolated for machine in machines) else ", each one isolated"
    print(f"Grading {lesson} on {devices}, {executor.slots} at a time{isolated}.", flush=True)


def _summarise(lesson: str, results: dict[str, Result], fresh: int) -> None:
    if not results:
        print(f"There is nothing to grade. Put each student's notebook in submitted/<student>/{lesson}/.")
        return
    counts = Counter(result.status for result in results.values())
    statuses = ", ".join(f"{counts[name]} {name}" for name in ("graded", "needs_review", "unreadable", "missing"))
    print(f"{lesson}: {statuses}. Unchanged since the last run: {len(results) - fresh}.")
    for student, result in sorted(results.items()):
        if result.status != "graded":
            print(printable(f"  {student}: {result.status}. {' '.join(result.problems)}"))
    if repaired := sum(bool(result.repairs) for result in results.values()):
        print(f"Submissions with a repair or a note: {repaired}. Each autograded notebook lists its own at the top.")
