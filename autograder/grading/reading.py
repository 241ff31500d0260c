"""Reads a notebook that a student saved. Only the text of its cells, and what identifies them, is kept."""

import hashlib
import json
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any

import msgspec

from autograder.cell_code import text_id
from autograder.errors import UserError
from autograder.files import valid_text

MAX_MEGABYTES = 64
MAX_NESTING = 100
MAX_CELLS = 2000
MAX_SOURCE_MEGABYTES = 2

_Points = dict[Annotated[str, msgspec.Meta(pattern=r"^\w+(/\d+)?$")], Annotated[float, msgspec.Meta(ge=0, le=1e6)]]


class Unreadable(UserError):
    """The file is not a notebook that can be graded."""


@dataclass(frozen=True)
class Cell:
    """`kind` is "code", "markdown" or "raw". `images` are a text cell's pasted pictures, as nbformat has them.

    `as_given` says that the cell is a lesson's, of this edition or another, and was not edited.
    """

    kind: str
    source: str
    id: str = ""
    grade_id: str = ""
    images: dict[str, dict[str, str]] = field(default_factory=dict, compare=False)
    as_given: bool = field(default=False, compare=False)


@dataclass(frozen=True)
class Notebook:
    """`lesson`, and the `points` of each exercise, are what the notebook's metadata says. They may be empty."""

    name: str
    cells: list[Cell]
    lesson: str = ""
    points: dict[str, float] = field(default_factory=dict)


def read_bytes(path: Path) -> bytes:
    if not path.is_file():
        problem = "is not a file" if path.exists() else "does not exist"
        raise Unreadable(f"{path} {problem}. Give the path of a notebook (.ipynb).")
    if path.stat().st_size > MAX_MEGABYTES * 2**20:
        raise Unreadable(f"{path.name} is over the size limit of {MAX_MEGABYTES} MB. Clear its outputs and save it.")
    return path.read_bytes()


def read_notebook(path: Path) -> Notebook:
    return notebook_from(read_json(path), valid_text(path.name))


def read_json(path: Path) -> Any:
    return _decode(read_bytes(path), valid_text(path.name))


def notebook_from(content: Any, name: str) -> Notebook:
    cells = content.get("cells") if isinstance(content, dict) else None
    if not isinstance(cells, list) or not all(isinstance(cell, dict) for cell in cells):
        raise Unreadable(f"{name} is not a Jupyter notebook of format 4: it has no list of cells. Save it in Jupyter.")
    if len(cells) > MAX_CELLS:
        raise Unreadable(f"{name} is over the limit of {MAX_CELLS} cells. Delete the cells that are not needed.")
    about = _dig(content, "metadata", "gradschool")
    try:
        points = msgspec.convert(_dig(about, "points"), _Points)
    except msgspec.ValidationError:
        points = {}
    notebook = Notebook(name, [_cell(cell, name) for cell in cells], _text(about, "lesson"), points)
    if sum(len(cell.source) for cell in notebook.cells if cell.kind == "code") > MAX_SOURCE_MEGABYTES * 2**20:
        raise Unreadable(f"{name} is over the size limit of {MAX_SOURCE_MEGABYTES} MB of code. Delete pasted data.")
    return notebook


def _decode(data: bytes, name: str) -> object:
    too_deep = Unreadable(f"{name} is over the nesting limit of {MAX_NESTING} levels. Clear its outputs and save it.")
    if not data.strip():
        raise Unreadable(f"{name} is empty. Save the notebook in Jupyter again.")
    try:
        content = json.loads(data)  # Given bytes, it recognises UTF-8, UTF-16 and a byte order mark.
    except RecursionError:
        raise too_deep from None
    except UnicodeDecodeError:
        raise Unreadable(f"{name} is not UTF-8 text, so it is damaged or not a notebook. Save it in Jupyter.") from None
    except ValueError as error:
        if re.search(rb"(?m)^<{7} ", data):
            raise Unreadable(
                f"{name} holds git's conflict markers (<<<<<<<), so Jupyter cannot open it. Finish the merge."
            ) from None
        if data.startswith(b"version https://git-lfs"):
            raise Unreadable(f"{name} is a pointer of Git LFS, not the notebook. Run `git lfs pull`.") from None
        raise Unreadable(
            f"{name} is damaged, cut short or not a notebook: it is not valid JSON ({error}). Save it in Jupyter again."
        ) from None
    level = [content]
    for _ in range(MAX_NESTING + 1):
        level = [item for item in level if isinstance(item, dict | list)]
        if not level:
            return content
        level = [child for item in level for child in (item.values() if isinstance(item, dict) else item)]
    raise too_deep


def _dig(value: Any, *keys: str) -> Any:
    for key in keys:
        value = value.get(key) if isinstance(value, dict) else None
    return value


def _text(value: Any, *keys: str) -> str:
    """The text under `keys`, which nbformat may store as a list of lines. Anything else counts as no text."""
    value = _dig(value, *keys)
    if isinstance(value, list) and all(isinstance(line, str) for line in value):
        value = "".join(value)
    return valid_text(value) if isinstance(value, str) else ""


def _cell(cell: dict, name: str) -> Cell:
    kind, source = _text(cell, "cell_type"), _text(cell, "source")
    if not kind or (cell.get("source") and not source and cell["source"] != [""]):
        raise Unreadable(f"{name} is damaged: a cell has no type, or its source is not text. Save it in Jupyter again.")
    attachments = cell.get("attachments")
    images = {
        valid_text(title): {mime: data}
        for title in (attachments if isinstance(attachments, dict) else ())
        for mime in ("image/png", "image/jpeg")
        if re.fullmatch(r"[\w+/=\s]+", data := _text(attachments, title, mime))
    }
    kind, source = kind if kind in ("code", "markdown") else "raw", source.replace("\r\n", "\n")
    cell_id = _text(cell, "id") or _text(cell, "metadata", "id")  # Colab keeps the id in the metadata.
    grading = _dig(cell, "metadata", "nbgrader")
    as_given = cell_id.partition("-")[0] == text_id(source) or _has_its_checksum(kind, source, grading)
    return Cell(kind, source, cell_id, _text(grading, "grade_id"), images, as_given)


def _has_its_checksum(kind: str, source: str, grading: Any) -> bool:
    """nbgrader's checksum from the release. Its own function would cost every worker a second of importing."""
    grade, solution, locked, points = (_dig(grading, key) for key in ("grade", "solution", "locked", "points"))
    worth = float(points) if grade and isinstance(points, int | float) and abs(points) < 1e9 else ""
    flags = f"{grade}{solution}{not solution and bool(grade or locked)}"
    text = f"{source}{kind}{flags}{_text(grading, 'grade_id')}{worth}"
    return _text(grading, "checksum") == hashlib.md5(text.encode(errors="replace"), usedforsecurity=False).hexdigest()
