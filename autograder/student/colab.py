"""The course for Colab and Kaggle: notebooks with one more set-up cell, and one file to upload.

Nothing is installed there. They have every library that a lesson needs, and replacing IPython crashes Colab.
"""

import io
import zipfile
from pathlib import Path

from autograder.cell_code import text_id
from autograder.paths import HIDDEN_CHECKS, NOTEBOOKS, PACKAGE
from autograder.student.editions import Json, lessons, without_links

UPLOAD = "gradschool.zip"
# What a notebook imports. tests/test_imports.py holds these parts to importing only each other.
PARTS = (
    *("__init__.py", "cell_code.py", "errors.py", "files.py", "notebook.py", "paths.py", "source_text.py"),
    *("tensorflow_setup.py", "checking", "diagnosis", "display", "kernel", "learner", "lessons"),
)

# It unpacks into the working folder, which Python searches, so a restarted kernel still finds the package.
_SET_UP = f"""\
# Set-up for Colab and Kaggle. Run it first. It unpacks {UPLOAD}, and installs nothing.
import glob
import importlib.util
import shutil
import sys

if not getattr(importlib.util.find_spec("autograder"), "origin", None):
    if "google.colab" in sys.modules and not glob.glob("gradschool*.zip") and not glob.glob("/kaggle/input/*"):
        print("Choose the file {UPLOAD}.")
        importlib.import_module("google.colab.files").upload()
    if archives := glob.glob("gradschool*.zip") + glob.glob("/kaggle/input/**/gradschool*.zip", recursive=True):
        shutil.unpack_archive(archives[0])
    elif unpacked := glob.glob("/kaggle/input/**/autograder/content", recursive=True):  # Kaggle unpacks an upload.
        shutil.copytree(unpacked[0].removesuffix("content"), "autograder")
    else:
        raise FileNotFoundError("Upload {UPLOAD} (Colab: Files. Kaggle: Input), and run this cell again.")
    importlib.invalidate_caches()"""


def for_colab() -> dict[Path, Json]:
    cell: Json = {"cell_type": "code", "id": text_id(_SET_UP), "metadata": {"id": text_id(_SET_UP)}}
    cell |= {"source": _SET_UP.splitlines(keepends=True), "execution_count": None, "outputs": []}
    notebooks = {}
    for name, notebook in lessons().items():
        title, *rest = without_links(notebook)["cells"]
        for one in (title, *rest):
            one["metadata"]["id"] = one["id"]  # Where Colab keeps it.
        notebooks[Path(f"{name}.ipynb")] = notebook | {"cells": [title, cell, *rest]}
    return notebooks


def upload() -> bytes:
    """The checks and the blank notebooks, which give the points. It has no solution, whole or edited."""
    ours = [path for part in PARTS for path in [PACKAGE / part, *(PACKAGE / part).rglob("*")]]
    files = {path.relative_to(PACKAGE): path for path in ours if path.suffix in (".py", ".html", ".json")}
    files = {name: path for name, path in files.items() if name.name != HIDDEN_CHECKS}
    files |= {
        Path("content/notebooks", name, f"{name}.ipynb"): NOTEBOOKS / name / f"{name}.ipynb" for name in lessons()
    }
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, path in sorted(files.items()):
            archive.writestr(f"autograder/{name.as_posix()}", path.read_bytes())
    return content.getvalue()
