"""The instructor's version of a lesson, against which every submission is rebuilt."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from autograder.checking.keys import answer_name, id_in
from autograder.errors import UserError
from autograder.grading.code import analyse
from autograder.grading.reading import Cell, read_notebook
from autograder.paths import OWN_CHECKS, PROGRESS_SUFFIX, same_checks

# "fixed" is the lesson's text and its demonstrations. "written" is marked by a person.
Role = Literal["setup", "answer", "written", "test", "fixed"]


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

    @property
    def grade_id(self) -> str:
        return self.blank.grade_id

    @property
    def points(self) -> float | None:
        grading = self.metadata.get("nbgrader", {})
        return float(grading["points"]) if grading.get("grade") or grading.get("task") else None

    @property
    def defines(self) -> str:
        """The function or class that an answer cell is named after, or ""."""
        named = self.role == "answer" and self.grade_id in analyse(self.source).binds
        return self.grade_id if named else ""

    @property
    def checked_answer(self) -> str:
        """The function or class that a test cell checks, or ""."""
        return answer_name(id_in(self.check))

    def is_untouched(self, cell: Cell) -> bool:
        if self.blank.kind == "code":
            return analyse(cell.source).shape == analyse(self.blank.source).shape
        return cell.source.split() == self.blank.source.split() and not cell.images


@dataclass(frozen=True)
class Master:
    """`files` are those that were released with the notebook, by their relative path."""

    lesson: str
    cells: list[MasterCell]
    metadata: dict[str, Any]
    files: dict[str, bytes]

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
    written, released = read_notebook(source / name).cells, read_notebook(release / name).cells
    if others := sorted(path.name for path in release.glob("*.ipynb") if path.name != name):
        raise UserError(f"{lesson} also has {others[0]}. gradschool grades lessons of one notebook: move it out.")
    stored = json.loads((release / name).read_bytes())
    sources = {cell.grade_id: cell.source for cell in written if cell.grade_id}
    if set(sources) != {cell.grade_id for cell in released if cell.grade_id}:
        raise stale
    cells = [
        master_cell(blank, sources.get(blank.grade_id, blank.source), cell["metadata"])
        for blank, cell in zip(released, stored["cells"], strict=True)
    ]
    files = {
        path.relative_to(release).as_posix(): path.read_bytes()
        for path in sorted(release.rglob("*"))
        if path.is_file() and not path.name.endswith((".ipynb", ".pyc", PROGRESS_SUFFIX))
    }
    return Master(lesson, cells, stored["metadata"], files)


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
