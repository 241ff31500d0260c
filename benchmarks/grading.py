"""Grades the same simulated class with stock nbgrader and with `gradschool grade`, each in a new course."""

import json
import shutil
import sqlite3
import subprocess
import sys
import tempfile
import time
from contextlib import closing, suppress
from dataclasses import dataclass
from itertools import count
from pathlib import Path

import psutil

from autograder.classroom.new_course import make_course
from autograder.demo.simulation import known_answers, mixed_answers, with_answers
from autograder.grading.one_notebook import built_in_master
from autograder.paths import NOTEBOOKS, SOLUTIONS

CLASS, LARGE_CLASS = 30, 300
TORCH_LESSON, TENSORFLOW_LESSON = "01_zero_grad", "07_gradient_tape"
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


def different_submissions(lesson: str, size: int) -> list[str]:
    master, known = built_in_master(lesson), known_answers(SOLUTIONS / lesson / "answers.py")
    found: dict[str, None] = {}
    seeds = count()
    while len(found) < size:
        answers = mixed_answers(master, known, next(seeds))
        found[json.dumps(with_answers(NOTEBOOKS / lesson / f"{lesson}.ipynb", answers))] = None
    return list(found)


def _memory(process: psutil.Process) -> int:
    """Of the whole family. Pages that forked processes share are counted once, where the system can tell."""
    total = 0
    with suppress(psutil.Error):
        for member in [process, *process.children(recursive=True)]:
            with suppress(psutil.Error):
                info = member.memory_full_info()
                total += getattr(info, "pss", info.rss)
    return total


def run(template: Path, lesson: str, submissions: list[str], *command: str, plain: bool = False) -> Run:
    with tempfile.TemporaryDirectory() as scratch, tempfile.TemporaryFile("w+") as log:
        course = shutil.copytree(template, Path(scratch, "course"))
        if plain:
            (course / "nbgrader_config.py").write_text(PLAIN_CONFIG)
        for number, notebook in enumerate(submissions):
            (folder := course / "submitted" / f"simulated{number:03}" / lesson).mkdir(parents=True)
            (folder / f"{lesson}.ipynb").write_text(notebook)
        began, peak = time.perf_counter(), 0
        process = subprocess.Popen([sys.executable, *command, lesson], cwd=course, stdout=log, stderr=log)
        while process.poll() is None:
            peak = max(peak, _memory(psutil.Process(process.pid)))
            with suppress(subprocess.TimeoutExpired):
                process.wait(timeout=1)
        seconds = time.perf_counter() - began
        log.seek(0)
        if process.returncode:
            sys.exit(log.read())
        with closing(sqlite3.connect(course / "gradebook.db")) as database:
            return Run(seconds, peak, set(database.execute(SCORES)), log.read())


def compare(template: Path, lesson: str) -> None:
    submissions = different_submissions(lesson, LARGE_CLASS)
    ours = [str(Path(sys.executable).with_name("gradschool")), "grade"]
    print(f"\n{lesson}\n\n| Grader | Submissions | Seconds | Each | Times as fast | Peak memory (GB) |\n{'|---' * 6}|")
    stock = run(template, lesson, submissions[:CLASS], "-m", "nbgrader", "autograde", plain=True)

    def report(label: str, result: Run, size: int = CLASS) -> None:
        if not stock.scores <= result.scores:
            sys.exit(f"{label} differs from nbgrader, which gave: {sorted(stock.scores - result.scores)}")
        each, note = result.seconds / size, " (NOT isolated)" if "NOT isolated" in result.printed else ""
        figures = (
            f"{result.seconds:.1f} | {each:.2f} | {stock.seconds / CLASS / each:.1f} | {result.peak_bytes / 1e9:.2f}"
        )
        print(f"| {label}{note} | {size} | {figures} |", flush=True)

    report("Stock nbgrader", stock)
    for label, command in [
        ("`gradschool grade`", ours),
        ("`nbgrader autograde` in our course", ["-m", "nbgrader", "autograde"]),
        ("with `--jobs 1`", [*ours, "--jobs", "1"]),
        ("with demonstrations run", ["-c", _WITH_DEMONSTRATIONS]),
    ]:
        report(label, run(template, lesson, submissions[:CLASS], *command))
    report("`gradschool grade`", run(template, lesson, submissions, *ours), LARGE_CLASS)


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        make_course(template := Path(scratch, "course"))
        for lesson in sys.argv[1:] or [TORCH_LESSON, TENSORFLOW_LESSON]:
            compare(template, lesson)
    print("\nEvery run gave the same score in every cell as nbgrader.")


if __name__ == "__main__":
    main()
