"""Finds the notebook that holds a student's work."""

import re
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

from autograder.errors import UserError
from autograder.files import valid_text
from autograder.grading.code import analyse
from autograder.grading.master import Master
from autograder.grading.matching import count_answers
from autograder.grading.reading import Notebook, Unreadable, read_notebook

MAX_NOTEBOOKS = 50
_MAX_MODULES_BYTES = 2**20
_CLUTTER = re.compile(r"\..*|__MACOSX|__pycache__")


class Missing(UserError):
    """Nothing was handed in for this lesson."""


@dataclass
class Found:
    path: Path
    notebook: Notebook
    repairs: list[str] = field(default_factory=list)
    doubts: list[str] = field(default_factory=list)


def submitted_files(folder: Path) -> list[Path]:
    """Without links, which could point at the solutions or at a classmate's work."""
    found = []
    for path in sorted(folder.iterdir()) if folder.is_dir() and not folder.is_symlink() else ():
        if not path.is_symlink() and not _CLUTTER.fullmatch(path.name):
            found += [path] if path.is_file() else submitted_files(path)
    return found


def own_modules(folder: Path) -> dict[str, bytes]:
    """The Python files beside a notebook, which its cells may import."""
    modules, room = {}, _MAX_MODULES_BYTES
    for path in sorted(folder.glob("*.py")):
        if path.stem.isidentifier() and path.is_file() and not path.is_symlink() and path.stat().st_size <= room:
            modules[path.name] = path.read_bytes()
            room -= len(modules[path.name])
    return modules


def lesson_of(notebook: Notebook) -> str:
    """The lesson that most test cells name, or else the one in the metadata, or ""."""
    code = "\n".join(cell.source for cell in notebook.cells if cell.kind == "code")
    named = Counter(re.findall(r"""autograder\.(?:check|scoreboard)\(\s*["']([\w.-]+)""", code))
    if not named or named[notebook.lesson] == max(named.values()):
        return notebook.lesson
    return named.most_common(1)[0][0]


def _belongs_to(notebook: Notebook, master: Master) -> bool:
    lesson, answers = lesson_of(notebook), count_answers(master, notebook.cells)
    if lesson:
        # Two lessons may share the name of one exercise, so one answer proves nothing.
        return master.lesson in (lesson, notebook.lesson) or answers > 1
    grade_ids = {cell.grade_id for cell in master.cells if cell.grade_id}
    return answers > 0 or any(cell.grade_id in grade_ids for cell in notebook.cells)


def find_notebook(folder: Path, master: Master) -> Found:
    """Raises Missing or Unreadable if there is nothing to grade."""
    files, expected = submitted_files(folder), f"{master.lesson}.ipynb"
    paths = [path for path in files if ".ipynb" in path.name.lower()]
    if len(paths) > MAX_NOTEBOOKS:
        raise Unreadable(f"The submission is over the limit of {MAX_NOTEBOOKS} notebooks. Remove the others.")
    if not paths:
        others = ", ".join(valid_text(path.name) for path in files[:5] if path.name != "timestamp.txt")
        raise Missing(f"No notebook was handed in, only: {others}." if others else "No notebook was handed in.")

    found, damaged, foreign = [], [], []
    for path in paths:
        try:
            notebook = read_notebook(path)
        except (Unreadable, OSError) as error:
            damaged.append(valid_text(str(error)))
            continue
        if _belongs_to(notebook, master):
            found.append(Found(path, notebook))
        else:
            foreign.append(f"{notebook.name} is {lesson_of(notebook) or 'another notebook'}, not {master.lesson}.")

    answers = {one.path: count_answers(master, one.notebook.cells) for one in found}
    worked = [one for one in found if answers[one.path]]
    if damaged and not worked:
        raise Unreadable(" ".join(damaged))  # A blank beside a damaged file is no proof that no work was done.
    if not found:
        raise Unreadable(" ".join([*foreign, "The right notebook is needed."]))

    best = max(found, key=lambda one: (answers[one.path], one.path == folder / expected))
    name = valid_text(best.path.relative_to(folder).as_posix())
    if name != expected:
        best.repairs.append(f"The work was found in {name}, not in {expected}.")
    if rivals := [one.notebook.name for one in worked if _content(one.notebook) != _content(best.notebook)]:
        best.doubts.append(f"{name} was graded, but there is different work in {', '.join(rivals)}.")
    best.doubts += [f"{name} was graded, but another file may hold work too. {problem}" for problem in damaged]
    return best


def _content(notebook: Notebook) -> list[str]:
    cells = [cell for cell in notebook.cells if cell.source.strip()]
    return [analyse(cell.source).shape if cell.kind == "code" else cell.source.strip() for cell in cells]
