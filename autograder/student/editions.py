"""The notebooks that a student's folder should hold, as plain JSON."""

import json
from pathlib import Path
from typing import Any

from autograder.paths import CONTENTS_PAGE, NOTEBOOKS, SOLUTIONS, lesson_names

Json = dict[str, Any]


def as_bytes(notebook: Json) -> bytes:
    """As Jupyter saves it."""
    return json.dumps(notebook, indent=1, sort_keys=True, ensure_ascii=False).encode(errors="backslashreplace") + b"\n"


def _read(path: Path) -> Json:
    return json.loads(path.read_bytes())


def lessons(folder: Path = NOTEBOOKS) -> dict[str, Json]:
    return {name: _read(folder / name / f"{name}.ipynb") for name in lesson_names(folder, ".ipynb")}


def without_links(notebook: Json) -> Json:
    """For a notebook that does not lie among the others."""
    cells = [cell for cell in notebook["cells"] if "navigation" not in cell["metadata"].get("tags", [])]
    return notebook | {"cells": cells}


def for_jupyterlab() -> dict[Path, Json]:
    pages = {Path(name, f"{name}.ipynb"): notebook for name, notebook in lessons().items()}
    return {Path(CONTENTS_PAGE): _read(NOTEBOOKS / CONTENTS_PAGE)} | pages


def solved() -> dict[Path, Json]:
    """Under names of their own, so that their tabs cannot be taken for the learner's."""
    notebooks = lessons(SOLUTIONS).items()
    return {Path("solutions", name, f"{name}_solution.ipynb"): without_links(one) for name, one in notebooks}
