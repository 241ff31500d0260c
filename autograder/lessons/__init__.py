"""Finds a lesson's checks.

For the lesson "01_zero_grad" ours are the package `zero_grad` here. An instructor's are the file `checks.py` beside
the notebook. Beside either, `hidden_checks.py` may hold mistake programs.
"""

import functools
import importlib
import runpy
import sys
import types
from collections.abc import Callable
from pathlib import Path

from autograder.checking import Exercise
from autograder.checking.keys import id_in, lesson_in
from autograder.checking.programs import LessonSource
from autograder.errors import TensorFlowMissing, UserError, errors_in
from autograder.lessons.hidden import read_signatures, recall_signatures
from autograder.paths import HIDDEN_CHECKS, NOTEBOOKS, OWN_CHECKS, SIGNATURES, SOLUTIONS, lesson_names


def _our_lessons() -> list[str]:
    return lesson_names() or lesson_names(NOTEBOOKS, ".ipynb")  # The file for Colab has no sources.


def _add_programs(exercises: dict[str, Exercise], folder: Path, source: Path, run: Callable[[], object]) -> None:
    if not ((folder / HIDDEN_CHECKS).is_file() and source.is_file()):
        return read_signatures(folder / SIGNATURES, exercises)
    run()
    written = LessonSource(source)
    for exercise in exercises.values():
        for program in exercise.programs:
            program.source = written


@functools.cache
def built_in(lesson: str) -> dict[str, Exercise]:
    if lesson not in _our_lessons():
        return {}
    try:
        module = importlib.import_module(f"{__name__}.{lesson.partition('_')[2]}")
    except ModuleNotFoundError as error:
        if error.name in ("tensorflow", "keras"):
            raise TensorFlowMissing from None
        raise
    exercises = {exercise.id: exercise for exercise in module.EXERCISES}
    run = functools.partial(importlib.import_module, f"{module.__name__}.{Path(HIDDEN_CHECKS).stem}")
    _add_programs(exercises, Path(module.__path__[0]), SOLUTIONS / lesson / f"{lesson}.py", run)
    return exercises


def recall(lesson: str) -> None:
    """Lets our checks of a lesson name a mistake by the signatures of its last build, if those fit."""
    recall_signatures(Path(__file__).parent / lesson.partition("_")[2] / SIGNATURES, built_in(lesson))


@functools.cache
def _own(path: Path, lesson: str, *modified: int) -> dict[str, Exercise]:
    with errors_in(path):
        names = runpy.run_path(str(path))
    found = names.get("EXERCISES", [value for value in names.values() if isinstance(value, Exercise)] or None)
    if not isinstance(found, list | tuple) or not all(isinstance(one, Exercise) for one in found):
        raise UserError(
            f"{path} must define exercises with `new_exercise`. If it has EXERCISES, that is a list of them."
        )
    if shown := next((one.name for one in found if any(p.edit and not p.source for p in one.programs)), None):
        raise UserError(
            f"Students get {path}, and its `{shown}.mistake` shows a solution. Move that to {HIDDEN_CHECKS}."
        )

    def run_hidden() -> None:
        module, other = types.ModuleType(path.stem), sys.modules.get(path.stem)
        vars(module).update(names)
        sys.modules[path.stem] = module  # For `from checks import ...`.
        try:
            with errors_in(hidden := path.with_name(HIDDEN_CHECKS)):
                runpy.run_path(str(hidden))
        finally:
            del sys.modules[path.stem]
            sys.modules.update({path.stem: other} if other else {})

    exercises = {exercise.id: exercise for exercise in found}
    _add_programs(exercises, path.parent, path.with_name(f"{lesson}.py"), run_hidden)
    return exercises


def load_exercises(lesson: str, folder: Path) -> dict[str, Exercise]:
    """The lesson's exercises by id. A `checks.py` in `folder` adds to ours, and never replaces one."""
    path = (folder / OWN_CHECKS).resolve()
    files = [path, *(path.with_name(name) for name in (HIDDEN_CHECKS, SIGNATURES, f"{lesson}.py"))]
    own = _own(path, lesson, *(file.stat().st_mtime_ns for file in files if file.is_file())) if path.is_file() else {}
    return built_in(lesson) | {name: check for name, check in own.items() if name not in built_in(lesson)}


def find_exercise(key: str, folder: Path) -> Exercise:
    """The exercise for a key such as "01_zero_grad/train_step"."""
    lesson, name = lesson_in(str(key)), id_in(str(key))
    # Ours first: a learner's unrelated checks.py is then never run.
    if name in built_in(lesson):
        return built_in(lesson)[name]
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
