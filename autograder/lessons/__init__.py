"""Finds a lesson's checks.

For the lesson "01_zero_grad" ours are the package `zero_grad` here. An instructor's are the file `checks.py` beside
the notebook. Beside either, `hidden_checks.py` may hold mistake programs, and an instructor's may hold secret cases.
"""

import functools
import importlib
import runpy
import sys
import types
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from autograder.checking import Exercise
from autograder.checking.exercise import adding_secrets
from autograder.checking.keys import answer_name, id_in, lesson_in
from autograder.checking.programs import LessonSource
from autograder.errors import TensorFlowMissing, UserError, errors_in
from autograder.lessons.hidden import read_signatures, recall_signatures
from autograder.paths import HIDDEN_CHECKS, NOTEBOOKS, OWN_CHECKS, SIGNATURES, SOLUTIONS, lesson_names, mentions

_pinned: dict[str, dict[str, Exercise]] = {}


def _our_lessons() -> list[str]:
    return lesson_names() or lesson_names(NOTEBOOKS, ".ipynb")  # The file for Colab has no sources.


def _package(lesson: str) -> str:
    return lesson.partition("_")[2]


def _add_programs(exercises: dict[str, Exercise], folder: Path, source: Path, run: Callable[[], object]) -> None:
    if not ((folder / HIDDEN_CHECKS).is_file() and source.is_file()):
        read_signatures(folder / SIGNATURES, exercises)
        return
    run()
    written = LessonSource(source)
    for exercise in exercises.values():
        for program in exercise.programs:
            program.source = program.source or written


@functools.cache
def built_in(lesson: str) -> dict[str, Exercise]:
    if lesson not in _our_lessons():
        return {}
    try:
        module = importlib.import_module(f"{__name__}.{_package(lesson)}")
    except ModuleNotFoundError as error:
        if error.name in ("tensorflow", "keras"):
            raise TensorFlowMissing from None
        raise
    exercises = {exercise.id: exercise for exercise in module.EXERCISES}
    run = functools.partial(importlib.import_module, f"{module.__name__}.{Path(HIDDEN_CHECKS).stem}")
    _add_programs(exercises, Path(module.__path__[0]), SOLUTIONS / lesson / f"{lesson}.py", run)
    return exercises


def own_warm_up(lesson: str) -> Callable[[], None] | None:
    """A loaded lesson that does not train with PyTorch says, as WARM_UP, what a grader can do before it forks."""
    return getattr(sys.modules.get(f"{__name__}.{_package(lesson)}"), "WARM_UP", None)


def recall(lesson: str) -> None:
    """Lets our checks of a lesson name a mistake by the signatures of its last build, if those fit."""
    recall_signatures(Path(__file__).parent / _package(lesson) / SIGNATURES, built_in(lesson))


def _written_in(path: Path) -> tuple[dict[str, object], dict[str, Exercise]]:
    """The names of an instructor's checks.py, and its exercises."""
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
    return names, {exercise.id: exercise for exercise in found}


@functools.cache
def _with_own(path: Path, lesson: str, *modified: int) -> dict[str, Exercise]:
    names, own = _written_in(path) if path.is_file() else ({}, {})
    replaced = {exercise.name for exercise in own.values()}
    # Copies, because hidden checks may add to them.
    ours = {
        key: replace(one, cases=list(one.cases), programs=list(one.programs))
        for key, one in built_in(lesson).items()
        if one.name not in replaced
    }

    def run_hidden() -> None:
        module, other = types.ModuleType(path.stem), sys.modules.get(path.stem)
        vars(module).update({key.replace("/", "_"): one for key, one in ours.items()} | names)
        sys.modules[path.stem] = module  # For `from checks import ...`.
        token = adding_secrets.set(True)
        try:
            with errors_in(hidden := path.with_name(HIDDEN_CHECKS)):
                runpy.run_path(str(hidden))
        finally:
            adding_secrets.reset(token)
            del sys.modules[path.stem]
            sys.modules.update({path.stem: other} if other else {})
        if bare := next((one.name for one in own.values() if one.cases and one.cases[0].is_secret), None):
            raise UserError(f"`{bare}` has only hidden cases. Give it one in {path}, so that students can try it.")

    has_hidden = path.with_name(HIDDEN_CHECKS).is_file()
    _add_programs(ours | own if has_hidden else own, path.parent, path.with_name(f"{lesson}.py"), run_hidden)
    return ours | own


def is_ours(lesson: str, exercise: Exercise) -> bool:
    """False for an instructor's own, also if it has the name of one of ours."""
    ours = built_in(lesson).get(exercise.id)
    return ours is not None and exercise.cases[:1] == ours.cases[:1]


def load_exercises(lesson: str, folder: Path) -> dict[str, Exercise]:
    """The lesson's exercises by id. Those of a `checks.py` in `folder` add to ours, or replace one of the same name."""
    if lesson in _pinned:
        return _pinned[lesson]
    path = (folder / OWN_CHECKS).resolve()
    files = [path, *(path.with_name(name) for name in (HIDDEN_CHECKS, SIGNATURES, f"{lesson}.py"))]
    if not (files[0].is_file() or files[1].is_file()):
        return built_in(lesson)
    return _with_own(path, lesson, *(file.stat().st_mtime_ns for file in files if file.is_file()))


def pin(lesson: str, folder: Path) -> None:
    """For a grader: from now on these are the lesson's checks, whatever becomes of the files."""
    _pinned[lesson] = load_exercises(lesson, folder)


def find_exercise(key: str, folder: Path) -> Exercise:
    """The exercise for a key such as "01_zero_grad/train_step"."""
    lesson, name = lesson_in(str(key)), id_in(str(key))
    is_changed = (
        lesson in _pinned or (folder / HIDDEN_CHECKS).is_file() or mentions(folder / OWN_CHECKS, answer_name(name))
    )
    if name in built_in(lesson) and not is_changed:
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
