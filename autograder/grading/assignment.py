"""Reads an assignment from a course: one of our lessons, or any that nbgrader has generated."""

import json
import os
import sys
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from jupyter_client.kernelspec import KernelSpecManager, NoSuchKernel
from nbgrader import api
from nbgrader.utils import find_all_files

from autograder.errors import UserError
from autograder.grading.course import Course
from autograder.grading.gradebook import open_gradebook
from autograder.grading.job import Files, Settings
from autograder.grading.master import Master, load_master, plain_master
from autograder.grading.needs import data_for, imports_of
from autograder.paths import lesson_names

_NO_TIMEOUT = 3600


@dataclass(frozen=True)
class Assignment:
    """`masters` are its notebooks, in the order in which they run."""

    lesson: str
    masters: list[Master]

    @property
    def is_lesson(self) -> bool:
        return any(master.is_lesson for master in self.masters)

    @property
    def points(self) -> dict[str, float]:
        return {one.key(cell): cell.points for one in self.masters for cell in one.cells if cell.points is not None}

    @property
    def left_to_nbgrader(self) -> str:
        """Why this is not one for our grader, or ""."""
        return next(filter(None, (_other_kernel(one) for one in self.masters if not one.is_lesson)), "")

    def settings(self, course: Course, device: str | None = None) -> Settings:
        settings = course.settings(self.lesson, device)
        limits, config = settings.limits, course.config
        theirs = {**config.ExecutePreprocessor, **config.Execute}
        if not self.is_lesson and "timeout" in theirs and "cell_seconds" not in config.Grading:
            limits = replace(limits, cell_seconds=theirs["timeout"] if (theirs["timeout"] or 0) > 0 else _NO_TIMEOUT)
        if not self.is_lesson and "total_seconds" not in config.Grading:
            limits = replace(limits, total_seconds=max(limits.total_seconds, 20 * limits.cell_seconds))
        return replace(settings, limits=limits, data=data_for(course, self.masters), imports=imports_of(self.masters))


def load_assignment(course: Course, lesson: str) -> Assignment:
    source, release = course.source(lesson), course.release(lesson)
    editable = tuple(course.config.Autograde.get("exclude_overwriting", {}).get(lesson, ()))
    is_lesson = _is_a_lesson(source / f"{lesson}.ipynb")
    masters = [load_master(source, release, lesson)] if is_lesson else []
    if not is_lesson or len(list(release.glob("*.ipynb"))) > 1:
        files: Files = masters[0].files if is_lesson else dict(_files(source, course.directory.ignore))
        for name, locked in _in_gradebook(course, lesson).items():
            if not (is_lesson and name == lesson):
                masters.append(plain_master(source, release, lesson, name, locked, files))
    return Assignment(lesson, [replace(one, editable=editable) for one in sorted(masters, key=lambda one: one.file)])


def _is_a_lesson(path: Path) -> bool:
    return path.is_file() and b'"gradschool": {' in path.read_bytes()


def _in_gradebook(course: Course, lesson: str) -> dict[str, dict[str, str]]:
    """By notebook and grade id, the text that nbgrader has stored. It alone has the autotests written out."""
    names = {path.parent.name for path in course.source("*").parent.glob("*/*.ipynb")}
    if course.has_gradebook:
        with open_gradebook(course) as gradebook:
            names |= {one.name for one in gradebook.assignments if one.notebooks}
            notebooks = gradebook.db.query(api.Notebook).join(api.Assignment).filter(api.Assignment.name == lesson)
            if found := {one.name: {cell.name: cell.source for cell in one.source_cells} for one in notebooks}:
                return found
    if lesson in lesson_names(course.source(lesson).parent) and not any(course.source(lesson).glob("*.ipynb")):
        raise UserError(f"{lesson} has no notebooks yet. Run `gradschool build {lesson}`.")
    if lesson in names:
        raise UserError(f"{lesson} is not in the gradebook yet. Run `nbgrader generate_assignment {lesson} --force`.")
    raise UserError(f"This course has no lesson {lesson!r}. Its lessons are: {', '.join(sorted(names)) or 'none'}.")


def _files(source: Path, ignore: list[str]) -> Iterator[tuple[str, Path]]:
    """As nbgrader chooses them. They come from the source, so they may include files that were added for grading."""
    for path in map(Path, find_all_files(str(source), [*ignore, "*.ipynb"])):
        if path.is_file():
            yield path.relative_to(source).as_posix(), path


def _other_kernel(master: Master) -> str:
    kernel = master.metadata.get("kernelspec", {})
    name = kernel.get("name", "python3")
    language = kernel.get("language") or master.metadata.get("language_info", {}).get("name") or ""
    try:
        spec = None if name == "python3" else KernelSpecManager().get_kernel_spec(name)
    except (NoSuchKernel, json.JSONDecodeError):
        spec = None
    language = spec.language if spec else language or ("python" if "py" in name.lower() else name)
    if not language.lower().startswith("python"):
        return f"the kernel of {master.file} is {language}, not Python"
    program = spec.argv[0] if spec and spec.argv else ""
    if os.path.dirname(program) not in ("", os.path.dirname(sys.executable)):
        return f"the kernel of {master.file} is {name}, which has another Python than gradschool"
    return ""
