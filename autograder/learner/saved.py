"""What a lesson's notebook says, as it was last saved. It needs only Python, because it also runs on Colab."""

import functools
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from autograder.checking.keys import answer_name
from autograder.paths import NOTEBOOKS


@dataclass(frozen=True)
class Saved:
    """`about` is our part of its metadata. `code` and `set_up` are the sources of cells."""

    path: Path
    modified: int
    title: str
    about: dict[str, Any]
    code: list[str]
    set_up: list[str]

    @property
    def points(self) -> dict[str, float]:
        """In the lesson's order. Jupyter sorts the keys when it saves."""
        order = {exercise["name"]: place for place, exercise in enumerate(self.about.get("exercises", []))}
        return dict(sorted(self.about.get("points", {}).items(), key=lambda item: order.get(answer_name(item[0]), 0)))


def read_saved(path: Path) -> Saved | None:
    """None if the file is missing or damaged."""
    try:
        facts = path.stat()
    except OSError:
        return None
    return _read(path, facts.st_mtime_ns, facts.st_size)


@functools.lru_cache(maxsize=32)  # Each check asks, and a notebook with pictures is slow to read.
def _read(path: Path, modified: int, size: int) -> Saved | None:
    try:
        notebook = json.loads(path.read_bytes())
        cells = [(cell, "".join(cell["source"])) for cell in notebook["cells"]]
        return Saved(
            path,
            modified,
            next((text.partition("\n")[0][2:] for cell, text in cells if cell["cell_type"] == "markdown"), ""),
            dict(notebook["metadata"].get("gradschool", {})),
            [text for cell, text in cells if cell["cell_type"] == "code"],
            [text for cell, text in cells if cell["metadata"].get("gradschool", {}).get("setup")],
        )
    except (OSError, ValueError, LookupError, TypeError, AttributeError, RecursionError):
        return None


UNUSABLE = "its file is damaged, or is not that lesson"


def is_unusable(path: Path) -> bool:
    """For a file that is named after a lesson."""
    return path.exists() and not ((saved := read_saved(path)) and saved.about.get("lesson", path.stem) == path.stem)


def own_notebook(folder: Path, lesson: str) -> Saved | None:
    """The learner's notebook for the lesson, also if it was renamed."""
    if (path := folder / f"{lesson}.ipynb").exists():
        return None if is_unusable(path) else read_saved(path)
    others = filter(None, map(read_saved, sorted(folder.glob("*.ipynb"))))
    return next((notebook for notebook in others if notebook.about.get("lesson") == lesson), None)


def saved_notebook(folder: Path, lesson: str) -> Saved | None:
    """The learner's own copy comes first, since an instructor may have changed the lesson."""
    own = own_notebook(folder, lesson)
    return own if own and own.about else read_saved(NOTEBOOKS / lesson / f"{lesson}.ipynb")
