"""Finds the notebooks that hold a student's work."""

import os
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from autograder.errors import UserError
from autograder.files import valid_text
from autograder.grading.code import analyse
from autograder.grading.job import Files
from autograder.grading.master import Master
from autograder.grading.matching import count_answers, words
from autograder.grading.reading import Notebook, Unreadable, read_notebook
from autograder.times import TIMESTAMP

# nbgrader's exchange puts this file in a submission, and files the feedback under what it holds.
SECRET = "submission_secret.txt"
MAX_NOTEBOOKS = 50
_MAX_MODULES_BYTES = 2**20
_NEVER_NEEDED = re.compile(r"\.git|\.ipynb_checkpoints|\._.*|__MACOSX|__pycache__|site-packages|node_modules")
_CLUTTER = re.compile(r"\..*|__MACOSX|__pycache__")


class Missing(UserError):
    """Nothing was handed in for this lesson."""


@dataclass
class Found:
    path: Path
    notebook: Notebook
    repairs: list[str] = field(default_factory=list)
    doubts: list[str] = field(default_factory=list)


@dataclass
class NotFound:
    """One of an assignment's notebooks, where others were handed in."""

    repairs: list[str]
    doubts: list[str]


def submitted_files(folder: Path) -> list[Path]:
    """Without links, which could point at the solutions or at a classmate's work."""
    found = []
    for path in sorted(folder.iterdir()) if folder.is_dir() and not folder.is_symlink() else ():
        if not path.is_symlink() and not _CLUTTER.fullmatch(path.name):
            found += [path] if path.is_file() else submitted_files(path)
    return found


def handed_in(beside: Path, folder: Path | None) -> Files:
    """What a notebook that lies in `beside` may use, by its path from there. `folder` holds all that was handed in."""
    if folder is None:
        modules = (path for path in sorted(beside.glob("*.py")) if path.is_file() and not path.is_symlink())
        return {path.name: path for path in modules if path.stat().st_size <= _MAX_MODULES_BYTES}
    # The scratch folder has room for a path that goes this far up.
    top = folder if len(beside.relative_to(folder).parts) <= 2 else beside.parents[1]
    named = ((Path(os.path.relpath(path, beside)).as_posix(), path) for path in _everything(top) if path != beside)
    return {name: None if path.is_dir() else path for name, path in named if name != SECRET}


def _everything(folder: Path) -> Iterator[Path]:
    for path in sorted(folder.iterdir()):
        if not (path.is_symlink() or _NEVER_NEEDED.fullmatch(path.name) or os.path.exists(path / "pyvenv.cfg")):
            if path.is_dir():
                yield from (path, *_everything(path))
            elif path.is_file() and os.access(path, os.R_OK):
                yield path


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


def _likeness(notebook: Notebook, master: Master) -> float:
    """From 0 to 1. Plain notebooks may all have the same grade ids, so their text decides."""
    if master.is_lesson:
        return float(_belongs_to(notebook, master))
    given = {words(cell.blank) for cell in master.cells if cell.role not in ("answer", "written")} - {""}
    share = len(given & set(map(words, notebook.cells))) / max(len(given), 1)
    if notebook.name == master.file:
        return min(2 * share + 0.01, 1)
    return 0.99 * share if share >= 0.5 or (not given and _belongs_to(notebook, master)) else 0


def _may_be_a_notebook(path: Path) -> bool:
    """Browsers and mail add endings to a name. But "x.ipynb - Colab.pdf" is a print, and holds no work."""
    if path.suffix.lower() == ".ipynb" or ".ipynb" not in path.name.lower():
        return path.suffix.lower() == ".ipynb"
    with suppress(OSError), path.open("rb") as file:
        return file.read(64).strip(b"\xef\xbb\xbf\xff\xfe\0 \r\n").startswith(b"{")
    return True


def find_notebooks(folder: Path, masters: Sequence[Master]) -> list[Found | NotFound]:
    """One for each of `masters`. Raises Missing or Unreadable if there is nothing to grade."""
    files = submitted_files(folder)
    paths = [
        path for path in files if _may_be_a_notebook(path) and "site-packages" not in path.relative_to(folder).parts
    ]
    if len(paths) > MAX_NOTEBOOKS + len(masters) - 1:
        raise Unreadable(f"The submission is over the limit of {MAX_NOTEBOOKS} notebooks. Remove the others.")
    if not paths:
        others = ", ".join(valid_text(path.name) for path in files[:5] if path.name not in (TIMESTAMP, SECRET))
        raise Missing(f"No notebook was handed in, only: {others}." if others else "No notebook was handed in.")

    found: list[list[Found]] = [[] for _ in masters]
    damaged: list[list[str]] = [[] for _ in masters]
    foreign = []
    for path in paths:
        try:
            notebook = read_notebook(path)
        except (Unreadable, OSError) as error:
            named = [number for number, master in enumerate(masters) if master.file == path.name]
            for number in named or range(len(masters)):
                damaged[number].append(valid_text(str(error)))
            continue
        likeness = [_likeness(notebook, master) for master in masters]
        if max(likeness):
            found[likeness.index(max(likeness))].append(Found(path, notebook))
        else:
            foreign.append(f"{notebook.name} is {lesson_of(notebook) or 'another notebook'}, not {masters[0].lesson}.")

    chosen = [_choose(folder, *each, foreign) for each in zip(masters, found, damaged, strict=True)]
    if not any(isinstance(one, Found) for one in chosen):
        problems = dict.fromkeys(problem for some in damaged for problem in some)
        raise Unreadable(" ".join(problems or [*foreign, "The right notebook is needed."]))
    return chosen


def _choose(
    folder: Path, master: Master, found: list[Found], damaged: list[str], foreign: list[str]
) -> Found | NotFound:
    answers = {one.path: count_answers(master, one.notebook.cells) for one in found}
    worked = [one for one in found if answers[one.path]]
    if not found or (damaged and not worked):  # A blank beside a damaged file is no proof that no work was done.
        counts = any(cell.points for cell in master.cells)
        doubts = [f"{master.file} has no points. {problem}" for problem in damaged or foreign]
        said = f"{master.file} {'could not be read' if damaged else 'was not handed in'}, so it has no points."
        return NotFound([said], doubts) if counts else NotFound([], [])

    best = max(found, key=lambda one: (answers[one.path], one.path == folder / master.file))
    name = valid_text(best.path.relative_to(folder).as_posix())
    if name != master.file:
        best.repairs.append(f"The work was found in {name}, not in {master.file}.")
    if rivals := [
        one.notebook.name for one in worked if one is not best and _content(one.notebook) != _content(best.notebook)
    ]:
        best.doubts.append(f"{name} was graded, but there is different work in {', '.join(rivals)}.")
    best.doubts += [f"{name} was graded, but another file may hold work too. {problem}" for problem in damaged]
    return best


def _content(notebook: Notebook) -> list[str]:
    cells = [cell for cell in notebook.cells if cell.source.strip()]
    return [analyse(cell.source).shape if cell.kind == "code" else cell.source.strip() for cell in cells]
