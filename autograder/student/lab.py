"""The JupyterLab that opens a student's folder."""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from autograder.paths import CONTENTS_PAGE

_INSTRUCTOR_TOOLS = ["formgrader", "course-list", "create-assignment", "assignment-list", "menu"]
# Defaults, which a user's own settings override. On a laptop's screen a line of 120 characters does not fit.
_DEFAULTS = {"@jupyterlab/notebook-extension:tracker": {"codeCellConfig": {"lineNumbers": False, "lineWrap": True}}}


def open_lab(folder: Path) -> int:
    """Runs JupyterLab until it is stopped. Our settings last only for this run; the user's own are not changed."""
    # -P: the folder's own files, such as a `random.py`, must not hide the server's modules.
    command = [sys.executable, "-P", "-m", "jupyterlab", f"--ServerApp.root_dir={folder.resolve()}"]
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
        Path(settings, "labconfig", "default_setting_overrides.json").write_text(json.dumps(_DEFAULTS))
        search = os.pathsep.join(filter(None, [settings, os.environ.get("JUPYTER_CONFIG_PATH")]))
        # The kernel must be this Python, where the checks are installed, and not one of the user's other ones.
        environment = os.environ | {"JUPYTER_CONFIG_PATH": search, "JUPYTER_PREFER_ENV_PATH": "1"}
        lab = subprocess.Popen(command, env=environment, cwd=folder)  # A terminal starts where the server does.
        while True:
            try:
                return lab.wait()
            except KeyboardInterrupt:
                continue  # JupyterLab got the same Ctrl-C, and asks whether to stop.
