"""Turns what was found of a student's work into the job that runs it."""

import base64
import mimetypes
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from urllib.parse import unquote

from autograder.grading.finding import Found, NotFound, handed_in
from autograder.grading.job import Files, Job
from autograder.grading.master import Master
from autograder.grading.plan import plan
from autograder.grading.reading import Cell
from autograder.grading.repair import Rebuilt, rebuild
from autograder.paths import HIDDEN_CHECKS, OWN_CHECKS, SIGNATURES

_MAX_PICTURE = 2**22


@dataclass(frozen=True)
class Part:
    master: Master
    rebuilt: Rebuilt
    was_found: bool = True


@dataclass(frozen=True)
class Submission:
    """An assignment's rebuilt notebooks, and the job that runs them."""

    parts: list[Part]
    job: Job

    @property
    def size(self) -> int:
        """About how many bytes it holds. Pasted pictures can make that large."""
        cells = [slot.cell for part in self.parts for slot in part.rebuilt.slots]
        held = [*(cell.source for cell in cells), *(str(cell.images) for cell in cells), *self.job.files.values()]
        return sum(len(one) for one in held if isinstance(one, str | bytes))


def prepare(
    masters: Sequence[Master],
    found: Sequence[Found | NotFound],
    folder: Path | None = None,
    *,
    demonstrations: bool = False,
) -> Submission:
    """All in `folder` was handed in. Without it, the notebook may be among other things, and only modules are taken."""
    notebooks = {master.file: one.path for master, one in zip(masters, found, strict=True) if isinstance(one, Found)}
    files = handed_in(next(iter(notebooks.values())).parent, folder) | notebooks
    if any(master.is_lesson for master in masters):  # A student's file could otherwise supply a lesson's checks.
        files = {name: file for name, file in files.items() if name not in (OWN_CHECKS, HIDDEN_CHECKS, SIGNATURES)}
    parts = []
    for master, one in zip(masters, found, strict=True):
        if isinstance(one, Found):
            rebuilt = rebuild(master, [_with_pictures(cell, files) for cell in one.notebook.cells])
        else:
            rebuilt = Rebuilt(rebuild(master, []).slots)
        rebuilt.repairs[:0], rebuilt.doubts[:0] = one.repairs, one.doubts
        parts.append(Part(master, rebuilt, isinstance(one, Found)))
    return _submission(parts, files, demonstrations)


def prepare_solution(masters: Sequence[Master]) -> Submission:
    parts = [Part(master, rebuild(master, master.solved())) for master in masters]
    return _submission(parts, {master.file: master.solution for master in masters if master.solution}, False)


def _submission(parts: list[Part], files: Files, demonstrations: bool) -> Submission:
    master = parts[0].master
    given = {name: file for name, file in master.files.items() if name not in master.editable or name not in files}
    folders = {str(parent) for name in given for parent in Path(name).parents}
    theirs = {
        name: file
        for name, file in files.items()
        if (file is None or name not in folders) and not any(str(parent) in given for parent in Path(name).parents)
    }
    steps = [
        replace(step, notebook=number)
        for number, part in enumerate(parts)
        if part.was_found
        for step in plan(part.rebuilt.slots, demonstrations=demonstrations, is_lesson=part.master.is_lesson)
    ]
    secrets = {name: text for part in parts for name, text in part.master.secrets.items()}
    return Submission(parts, Job(steps, theirs | given, tuple(name for name in given if name.endswith(".py")), secrets))


def _with_pictures(cell: Cell, files: Files) -> Cell:
    """A picture that was handed in beside the notebook is shown like one that was pasted."""
    images = dict(cell.images)
    for url in re.findall(r"!\[[^\]\n]{0,200}\]\(([^)\s]{1,200})", cell.source)[:20] if cell.kind == "markdown" else ():
        path, kind = files.get(unquote(url).removeprefix("./")), mimetypes.guess_type(url)[0]
        if isinstance(path, Path) and kind in ("image/png", "image/jpeg") and path.stat().st_size < _MAX_PICTURE:
            images[url] = {kind: base64.b64encode(path.read_bytes()).decode()}
    return replace(cell, images=images) if images else cell
