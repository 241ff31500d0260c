"""The instructor's version of a lesson, against which every submission is rebuilt."""

import functools
import itertools
import mimetypes
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal
from urllib.parse import unquote

from autograder.checking.keys import answer_name, id_in
from autograder.errors import UserError
from autograder.grading.code import analyse
from autograder.grading.job import Files
from autograder.grading.reading import Cell, notebook_from, read_json, read_notebook
from autograder.paths import HIDDEN_CHECKS, OWN_CHECKS, PROGRESS_SUFFIX, same_checks

# "fixed" is a lesson's text and demonstrations, and any locked cell. "written" is marked by a person.
# "open" is given in a plain assignment but not locked, so the student's version counts.
Role = Literal["setup", "answer", "written", "test", "fixed", "open"]


@dataclass(frozen=True)
class MasterCell:
    """`blank` is the cell as students got it, and `source` the instructor's text, hidden tests included.

    `check` is the key that a test cell checks. It is "" for a test that an instructor wrote as plain code.
    """

    role: Role
    blank: Cell
    source: str
    metadata: dict[str, Any]
    check: str = ""
    in_lesson: bool = True

    @property
    def grade_id(self) -> str:
        return self.blank.grade_id

    @property
    def points(self) -> float | None:
        grading = self.metadata.get("nbgrader", {})
        return float(grading["points"]) if grading.get("grade") or grading.get("task") else None

    @functools.cached_property
    def defines(self) -> str:
        """The function or class that a lesson's answer cell is named after, or ""."""
        named = self.in_lesson and self.role == "answer" and self.grade_id in analyse(self.source).binds
        return self.grade_id if named else ""

    @property
    def checked_answer(self) -> str:
        """The function or class that a test cell checks, or ""."""
        return answer_name(id_in(self.check))

    @property
    def visible_statements(self) -> int:
        """How many statements of a test come before its first hidden one."""
        pairs = zip(analyse(self.source).shapes, analyse(self.blank.source).shapes, strict=False)
        return len(list(itertools.takewhile(lambda pair: pair[0] == pair[1], pairs)))

    def is_untouched(self, cell: Cell) -> bool:
        if cell.as_given and cell.grade_id == self.grade_id:
            return True
        if self.blank.kind == "code" and self.points is None:  # Where a person marks it, a comment may be the answer.
            return analyse(cell.source).shape == analyse(self.blank.source).shape
        return cell.source.split() == self.blank.source.split() and not cell.images


@dataclass(frozen=True)
class Master:
    """One notebook of the assignment `lesson`. `name` is its own, if that is another, and `solution` its source.

    `files` go with the assignment, by their relative path. They replace a student's, unless they are `editable`.
    `secrets` are the hidden checks, and the source that their mistake programs edit.
    """

    lesson: str
    cells: list[MasterCell]
    metadata: dict[str, Any]
    files: Files
    name: str = ""
    solution: Path | None = None
    editable: tuple[str, ...] = ()
    is_lesson: bool = True
    secrets: dict[str, str] = field(default_factory=dict)

    @property
    def file(self) -> str:
        return f"{self.name or self.lesson}.ipynb"

    @functools.cached_property
    def shown_files(self) -> dict[str, Path]:
        """The pictures in its text. Formgrader looks for them beside the autograded notebook."""
        text = unquote(" ".join(cell.source for cell in self.cells if cell.blank.kind == "markdown"))
        pictures = (name for name in self.files if (mimetypes.guess_type(name)[0] or "").startswith("image/"))
        return {name: file for name in pictures if name in text and isinstance(file := self.files[name], Path)}

    def key(self, cell: MasterCell) -> str:
        return cell_key(self.lesson, self.name or self.lesson, cell.grade_id)

    @property
    def tests(self) -> list[MasterCell]:
        return [cell for cell in self.cells if cell.role == "test"]

    def solved(self) -> list[Cell]:
        """The cells of a submission that holds the instructor's own answers."""
        return [Cell(cell.blank.kind, cell.source, cell.blank.id, cell.grade_id) for cell in self.cells]


def load_master(source: Path, release: Path, lesson: str) -> Master:
    """`source` and `release` are the lesson's folders, such as solutions/<lesson> and notebooks/<lesson>."""
    name = f"{lesson}.ipynb"
    stale = UserError(
        f"{release / name} is missing or does not match {source / name}. Run `gradschool build {lesson}`."
    )
    if not (release / name).is_file():
        raise stale
    if not same_checks(source, release):
        raise UserError(f"{source / OWN_CHECKS} has changed since the last build. Run `gradschool build {lesson}`.")
    stored = read_json(release / name)
    written, released = read_notebook(source / name).cells, notebook_from(stored, name).cells
    sources = {cell.grade_id: cell.source for cell in written if cell.grade_id}
    if set(sources) != {cell.grade_id for cell in released if cell.grade_id}:
        raise stale
    cells = [
        master_cell(blank, sources.get(blank.grade_id, blank.source), cell["metadata"])
        for blank, cell in zip(released, stored["cells"], strict=True)
    ]
    files: Files = {
        path.relative_to(release).as_posix(): path
        for path in sorted(release.rglob("*"))
        if path.is_file() and not path.name.endswith((".ipynb", ".pyc", PROGRESS_SUFFIX))
    }
    hidden = [source / HIDDEN_CHECKS, source / f"{lesson}.py"] if (source / HIDDEN_CHECKS).is_file() else []
    secrets = {path.name: path.read_text(encoding="utf-8-sig") for path in hidden if path.is_file()}
    return Master(lesson, cells, stored["metadata"], files, secrets=secrets)


def plain_master(source: Path, release: Path, lesson: str, name: str, stored: dict[str, str], files: Files) -> Master:
    """A notebook that is not one of our lessons. `stored` is the gradebook's text of each cell that it knows."""
    file = f"{name}.ipynb"
    content = read_json(release / file) if (release / file).is_file() else {"cells": []}
    released = notebook_from(content, file).cells
    if not (release / file).is_file() or not stored.keys() <= {cell.grade_id for cell in released}:
        raise UserError(
            f"{release / file} is missing or does not match the gradebook. "
            f"Run `nbgrader generate_assignment {lesson} --force`."
        )
    solution = source / file if (source / file).is_file() else None
    answers = {cell.grade_id: cell.source for cell in read_notebook(solution).cells} if solution else {}
    cells = []
    for blank, raw in zip(released, content["cells"], strict=True):
        cell = master_cell(blank, stored.get(blank.grade_id, blank.source), raw["metadata"])
        text = answers.get(blank.grade_id, cell.source) if cell.role in ("answer", "written") else cell.source
        role = cell.role if blank.grade_id in stored else "open"
        cells.append(replace(cell, role=role, source=text, in_lesson=False))
    return Master(lesson, cells, content.get("metadata", {}), files, name, solution, is_lesson=False)


def cell_key(lesson: str, notebook: str, grade_id: str) -> str:
    """Names a cell within a lesson. Two notebooks of one assignment may use the same id."""
    return grade_id if notebook == lesson else f"{notebook}/{grade_id}"


def usual_test(key: str) -> tuple[str, str]:
    """The code of one of our test cells, as students get it and with its hidden part."""
    visible = f"import autograder; autograder.check({key!r})"
    return visible, f"{visible}; autograder.check({key!r}, hidden=True)"


def master_cell(blank: Cell, source: str, metadata: dict[str, Any]) -> MasterCell:
    grading, ours = metadata.get("nbgrader", {}), metadata.get("gradschool", {})
    role: Role = "setup" if ours.get("setup") else "fixed"
    if grading.get("solution"):
        role = "answer" if blank.kind == "code" else "written"
    elif grading.get("grade") and blank.kind == "code":
        role = "test"
    key = ours.get("check", "")
    _, usual = usual_test(key)
    # If the instructor has added to one of our test cells, it runs as the plain code that it now is.
    return MasterCell(role, blank, source, metadata, key if analyse(source).shape == analyse(usual).shape else "")
