"""Grades the same simulated class with stock nbgrader and with `gradschool grade`, each in a new course.

Name the parts to run, as in `python -m benchmarks.grading mixed plain`. The default is all of them.
"""

import json
import shutil
import sqlite3
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import closing, suppress
from dataclasses import dataclass
from functools import partial
from itertools import count
from pathlib import Path

import psutil

from autograder.classroom.new_course import make_course
from autograder.demo.simulation import known_answers, mixed_answers, with_answers
from autograder.grading.one_notebook import built_in_master
from autograder.grading.plan import plan
from autograder.grading.reading import MAX_CELLS, Cell
from autograder.grading.repair import rebuild
from autograder.paths import NOTEBOOKS, SOLUTIONS
from benchmarks import plain_assignment

CLASS, SIZES = 30, (200, 2000)
TORCH_LESSON, TENSORFLOW_LESSON = "01_zero_grad", "07_gradient_tape"
_OURS = [str(Path(sys.executable).with_name("gradschool")), "grade"]
_WITH_DEMONSTRATIONS = """import pathlib, sys
from autograder.classroom.grade import grade
grade(pathlib.Path.cwd(), sys.argv[1], demonstrations=True)"""
# Stock nbgrader, with none of our configuration: it is only told where the notebooks are.
PLAIN_CONFIG = """c.CourseDirectory.source_directory = "solutions"
c.CourseDirectory.release_directory = "notebooks"
c.Execute.timeout = 120"""
SCORES = """select student_id, notebook.name || '/' || base_cell.name, auto_score
    from grade join base_cell on base_cell.id = cell_id join notebook on notebook.id = base_cell.notebook_id
    join submitted_notebook n on n.id = grade.notebook_id join submitted_assignment a on a.id = n.assignment_id"""


@dataclass(frozen=True)
class Run:
    seconds: float
    peak_bytes: int
    scores: set[tuple[str, str, float | None]]
    printed: str


@dataclass(frozen=True)
class Work:
    """`submission` makes the notebook of the simulated student with a given seed."""

    title: str
    course: Path
    lesson: str
    file: str
    submission: Callable[[int], str]

    def different(self, size: int) -> list[str]:
        found: dict[str, None] = {}
        seeds = count()
        while len(found) < size:
            found[self.submission(next(seeds))] = None
        return list(found)


def lesson_work(title: str, course: Path, lesson: str, *, strong: bool = False) -> Work:
    master, known = built_in_master(lesson), known_answers(SOLUTIONS / lesson / "answers.py")

    def submission(seed: int) -> str:
        return json.dumps(
            with_answers(NOTEBOOKS / lesson / master.file, mixed_answers(master, known, seed, strong=strong))
        )

    return Work(title, course, lesson, master.file, submission)


def _memory(process: psutil.Process) -> int:
    """Of the whole family. Pages that forked processes share are counted once, where the system can tell."""
    total = 0
    with suppress(psutil.Error):
        for member in [process, *process.children(recursive=True)]:
            with suppress(psutil.Error):
                info = member.memory_full_info()
                total += getattr(info, "pss", info.rss)
    return total


def _pause(process: psutil.Process, course: Path, meanwhile: Callable[[], None]) -> float:
    """Holds stock nbgrader halfway through the class, while it has no kernel. Returns for how many seconds."""
    while len(list(course.glob("autograded/*"))) < CLASS // 2 or process.children():
        if process.status() == psutil.STATUS_ZOMBIE:
            return 0.0
        time.sleep(0.2)
    began = time.perf_counter()
    process.suspend()
    try:
        meanwhile()
    finally:
        process.resume()
    return time.perf_counter() - began


def run(
    work: Work,
    submissions: list[str],
    *command: str,
    plain: bool = False,
    weighed: bool = True,
    halfway: Callable[[], None] | None = None,
) -> Run:
    """To weigh the processes takes a fifth of a core."""
    with tempfile.TemporaryDirectory() as scratch, tempfile.TemporaryFile("w+") as log:
        course = shutil.copytree(work.course, Path(scratch, "course"))
        if plain and (course / "solutions").is_dir():
            (course / "nbgrader_config.py").write_text(PLAIN_CONFIG)
        for number, notebook in enumerate(submissions):
            (folder := course / "submitted" / f"simulated{number:03}" / work.lesson).mkdir(parents=True)
            (folder / work.file).write_text(notebook)
        began, peak = time.perf_counter(), 0
        process = subprocess.Popen([sys.executable, *command, work.lesson], cwd=course, stdout=log, stderr=log)
        began += _pause(psutil.Process(process.pid), course, halfway) if halfway else 0
        while process.poll() is None:
            peak = max(peak, _memory(psutil.Process(process.pid))) if weighed else 0
            with suppress(subprocess.TimeoutExpired):
                process.wait(timeout=1 if weighed else None)
        seconds = time.perf_counter() - began
        log.seek(0)
        if process.returncode:
            sys.exit(log.read())
        with closing(sqlite3.connect(course / "gradebook.db")) as database:
            return Run(seconds, peak, set(database.execute(SCORES)), log.read())


def compare(work: Work, others: dict[str, list[str]]) -> None:
    """Our runs come before, amid and after stock's. A shared machine can be slow for as long as three runs in a row."""
    submissions, commands = work.different(CLASS), {"`gradschool grade`": _OURS, **others}
    ours: dict[str, list[Run]] = {label: [] for label in commands}

    def run_ours() -> None:
        for label, command in commands.items():
            ours[label].append(run(work, submissions, *command, weighed=False))

    run_ours()
    stock = run(work, submissions, "-m", "nbgrader", "autograde", plain=True, weighed=False, halfway=run_ours)
    run_ours()
    print(f"| {work.title} | Stock nbgrader | {stock.seconds:.1f} | |", flush=True)
    for label, runs in ours.items():
        runs.sort(key=lambda one: one.seconds)
        if wrong := [sorted(stock.scores - one.scores) for one in runs if one.scores != stock.scores]:
            sys.exit(f"{label} differs from nbgrader, which gave: {wrong[0]}")
        median, note = runs[len(runs) // 2], " (NOT isolated)" if "NOT isolated" in runs[0].printed else ""
        seconds = f"{median.seconds:.1f} ({runs[0].seconds:.1f} to {runs[-1].seconds:.1f})"
        figures = f"{seconds} | {stock.seconds / median.seconds:.1f}"
        print(f"| | {label}{note} | {figures} |", flush=True)


def growth(work: Work) -> None:
    print(f"\n| Students | Seconds | Each | Peak memory (GB) |\n{'|---' * 4}|")
    for size in SIZES:
        done = run(work, work.different(size), *_OURS)
        print(f"| {size} | {done.seconds:.0f} | {done.seconds / size:.3f} | {done.peak_bytes / 1e9:.2f} |", flush=True)


def planning() -> None:
    master = built_in_master(TORCH_LESSON)
    chain = [Cell("code", f"x{n + 1} = x{n} + 1") for n in range(MAX_CELLS - len(master.cells))]
    began = time.perf_counter()
    plan(rebuild(master, [*chain[::-1], *master.solved()]).slots)
    print(f"\nPlanning a notebook of {MAX_CELLS} chained cells takes {time.perf_counter() - began:.2f} s.")


def main() -> None:
    parts = sys.argv[1:] or ["mixed", "right", "tensorflow", "plain", "growth", "planning"]
    print(f"| Work | Grader | Seconds | Times as fast |\n{'|---' * 4}|")
    with tempfile.TemporaryDirectory() as scratch:
        make_course(ours := Path(scratch, "ours"))
        mixed = lesson_work("Lesson 1, the simulated class", ours, TORCH_LESSON)
        if "mixed" in parts:
            others = {
                "`nbgrader autograde` in our course": ["-m", "nbgrader", "autograde"],
                "`gradschool grade`, demonstrations run too": ["-c", _WITH_DEMONSTRATIONS],
            }
            compare(mixed, others)
        if "right" in parts:
            compare(lesson_work("Lesson 1, nearly all answers right", ours, TORCH_LESSON, strong=True), {})
        if "tensorflow" in parts:
            compare(lesson_work("Lesson 7 (TensorFlow)", ours, TENSORFLOW_LESSON), {})
        if "plain" in parts:
            plain_assignment.make_course(theirs := Path(scratch, "theirs"))
            names, submission = (plain_assignment.NAME, plain_assignment.NOTEBOOK), plain_assignment.submission
            compare(Work("A plain torch assignment, every cell run", theirs, *names, partial(submission, theirs)), {})
        if "growth" in parts:
            growth(mixed)
        if "planning" in parts:
            planning()


if __name__ == "__main__":
    main()
