"""Finds a lesson's checks.

Checks are a module with a list `EXERCISES`. For the lesson "01_zero_grad" ours is the package `zero_grad`
here. An instructor's is the file `checks.py` beside the notebook.
"""

import functools
import importlib
import runpy
from pathlib import Path

from autograder.checking import Exercise
from autograder.checking.keys import id_in, lesson_in
from autograder.errors import TensorFlowMissing, UserError, errors_in
from autograder.paths import NOTEBOOKS, OWN_CHECKS, lesson_names


def _our_lessons() -> list[str]:
    return lesson_names() or lesson_names(NOTEBOOKS, ".ipynb")  # The file for Colab has no sources.


@functools.cache
def _built_in(lesson: str) -> dict[str, Exercise]:
    if lesson not in _our_lessons():
        return {}
    try:
        module = importlib.import_module(f"{__name__}.{lesson.partition('_')[2]}")
    except ModuleNotFoundError as error:
        if error.name in ("tensorflow", "keras"):
            raise TensorFlowMissing from None
        raise
    return {exercise.id: exercise for exercise in module.EXERCISES}


@functools.cache
def _own(path: Path, modified: int) -> dict[str, Exercise]:
    with errors_in(path):
        exercises = runpy.run_path(str(path)).get("EXERCISES")
    if not isinstance(exercises, list | tuple) or not all(isinstance(one, Exercise) for one in exercises):
        raise UserError(f"{path} must define EXERCISES, a list of its `Exercise` objects.")
    return {exercise.id: exercise for exercise in exercises}


def load_exercises(lesson: str, folder: Path) -> dict[str, Exercise]:
    """The lesson's exercises by id. A `checks.py` in `folder` adds to ours, and never replaces one."""
    path = (folder / OWN_CHECKS).resolve()
    own = _own(path, path.stat().st_mtime_ns) if path.is_file() else {}
    return _built_in(lesson) | {name: check for name, check in own.items() if name not in _built_in(lesson)}


def find_exercise(key: str, folder: Path) -> Exercise:
    """The exercise for a key such as "01_zero_grad/train_step"."""
    lesson, name = lesson_in(str(key)), id_in(str(key))
    # Ours first: a learner's unrelated checks.py is then never run.
    if name in _built_in(lesson):
        return _built_in(lesson)[name]
    exercises = load_exercises(lesson, folder)
    if name in exercises:
        return exercises[name]
    own = f"An instructor's own needs its checks in {OWN_CHECKS}, in the notebook's folder."
    if exercises:
        raise UserError(f"{lesson} has no exercise {name!r}. Its exercises are: {', '.join(exercises)}.\n{own}")
    raise UserError(
        f'There is no lesson {lesson!r}. Name an exercise as "lesson/exercise", as its test cell does. '
        f"The lessons are: {', '.join(_our_lessons())}.\n{own}"
    )
