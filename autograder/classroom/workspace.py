"""A student's own copy of the course, and the JupyterLab that opens it."""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from autograder.errors import UserError
from autograder.files import write_atomically
from autograder.paths import CONTENTS_PAGE, NOTEBOOKS, SOLUTIONS, lesson_names

_INSTRUCTOR_TOOLS = ["formgrader", "course-list", "create-assignment", "assignment-list", "menu"]


def copy_lessons(folder: Path, *, with_solutions: bool = False) -> list[Path]:
    """Copies the files that `folder` lacks, and returns them. A file that is there is never touched."""
    if folder.exists() and not folder.is_dir():
        raise UserError(f"{folder} is a file. Name a folder for your work, new or existing.")
    if folder.resolve() in (NOTEBOOKS.resolve(), SOLUTIONS.resolve()):
        raise UserError(f"{folder} holds the course's own files, which an update replaces. Name another folder.")
    wanted = {folder / CONTENTS_PAGE: NOTEBOOKS / CONTENTS_PAGE}
    for lesson in lesson_names(NOTEBOOKS, ".ipynb"):
        name = Path(lesson, f"{lesson}.ipynb")
        wanted[folder / name] = NOTEBOOKS / name
        if with_solutions:
            wanted[folder / "solutions" / name] = SOLUTIONS / name
    new = [target for target in wanted if not os.path.lexists(target)]
    for target in new:
        # Half of a copy would be taken for the learner's work next time.
        write_atomically(target, wanted[target].read_bytes())
    return new


def open_lab(folder: Path) -> int:
    """Runs JupyterLab until it is stopped. Our settings last only for this run; the user's own are not changed."""
    command = [sys.executable, "-m", "jupyterlab", f"--ServerApp.root_dir={folder.resolve()}"]
    command += [f"--LabApp.default_url=/lab/tree/{CONTENTS_PAGE}"]
    # Outside a course, formgrader would log that nbgrader "will not work correctly". Validate does not need it.
    command += ["--ServerApp.jpserver_extensions=nbgrader.server_extensions.formgrader=False"]
    if hasattr(os, "geteuid") and os.geteuid() == 0:
        command.append("--allow-root")  # As in most containers.
    with tempfile.TemporaryDirectory() as settings:
        hidden = {f"@jupyter/nbgrader:{tool}": True for tool in _INSTRUCTOR_TOOLS}
        hidden["@jupyterlab/apputils-extension:announcements"] = True
        Path(settings, "labconfig").mkdir()
        Path(settings, "labconfig", "page_config.json").write_text(json.dumps({"disabledExtensions": hidden}))
        search = os.pathsep.join(filter(None, [settings, os.environ.get("JUPYTER_CONFIG_PATH")]))
        # The kernel must be this Python, where the checks are installed, and not one of the user's other ones.
        environment = os.environ | {"JUPYTER_CONFIG_PATH": search, "JUPYTER_PREFER_ENV_PATH": "1"}
        lab = subprocess.Popen(command, env=environment, cwd=settings)
        while True:
            try:
                return lab.wait()
            except KeyboardInterrupt:
                continue  # JupyterLab got the same Ctrl-C, and asks whether to stop.
