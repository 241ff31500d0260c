"""Scores a single notebook against the lesson as it ships, with no course."""

import os
from contextlib import closing
from pathlib import Path

from autograder.checking.devices import DEVICE_VARIABLE
from autograder.errors import UserError
from autograder.grading.executor import LocalExecutor
from autograder.grading.finding import Found, lesson_of
from autograder.grading.job import Settings
from autograder.grading.master import Master, load_master
from autograder.grading.matching import count_answers
from autograder.grading.reading import Notebook, read_notebook
from autograder.grading.result import Result
from autograder.grading.scoring import prepare, score
from autograder.paths import NOTEBOOKS, SOLUTIONS, lesson_names


def built_in_master(lesson: str) -> Master:
    return load_master(SOLUTIONS / lesson, NOTEBOOKS / lesson, lesson)


def identify(notebook: Notebook) -> Master:
    lessons = lesson_names(SOLUTIONS, ".ipynb")
    if (named := lesson_of(notebook)) in lessons:
        return built_in_master(named)
    if not named:
        # No test cell and no metadata is left, but the answers have the lesson's names.
        best = max(map(built_in_master, lessons), key=lambda master: count_answers(master, notebook.cells))
        if count_answers(best, notebook.cells) > 1 or notebook.name.startswith(best.lesson):
            return best
    cause = f"belongs to {named!r}, which is not one of our lessons" if named else "is not a gradschool lesson"
    raise UserError(f"{notebook.name} {cause}. The lessons are: {', '.join(lessons)}. `gradschool start` copies them.")


def check_notebook(path: Path) -> tuple[str, Result]:
    """Returns the lesson and the result. Raises UserError if the notebook cannot be scored."""
    notebook = read_notebook(path)
    master = identify(notebook)
    submission = prepare(master, Found(path, notebook))
    settings = Settings(master.lesson, device=os.environ.get(DEVICE_VARIABLE, ""), hidden=(str(path.parent.resolve()),))
    with closing(LocalExecutor(settings)) as executor:
        return master.lesson, score(submission, executor.submit(submission.job).result()).result
