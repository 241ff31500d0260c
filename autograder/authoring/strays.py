"""nbgrader hands out every file beside a source. This finds those that were not meant for students."""

import re
from pathlib import Path

from nbgrader.utils import find_all_files

from autograder.errors import UserError
from autograder.paths import OWN_CHECKS

_BACKUP = re.compile(r"(\.(bak|orig|old|backup|save|sw[op]|tmp)\d*|~|#)$|[ _-]copy ?\d*\.|^copy of ", re.IGNORECASE)
_FOR_THE_STAFF = re.compile(r"answer|solution|solved|rubric|hidden|mark(ing)?.?scheme|grading", re.IGNORECASE)
_SECRET = re.compile(
    rb"BEGIN (SOLUTION|HIDDEN TESTS|MARK SCHEME)|\bAnswers\(\)|\bbut\(\s*\{|^# %%.* answer=", re.MULTILINE
)
_MAX_READ = 2**24


def _why(path: Path, folder: Path) -> str:
    name = path.relative_to(folder)
    if name.as_posix() in (f"{folder.name}.ipynb", OWN_CHECKS):
        return ""
    with path.open("rb") as file:
        text = file.read(_MAX_READ)
    if path.suffix == ".ipynb":  # nbgrader takes the solutions out of these.
        is_copy = b'"gradschool": {' in text or _BACKUP.search(path.name)
        return "it is a copy of a notebook" if is_copy else ""
    if _SECRET.search(text):
        return "it holds a solution or a hidden test"
    if _BACKUP.search(path.name):
        return "it is named like a backup"
    if name.parts[0] == "data":
        return ""
    if path.name.startswith(folder.name) and path.suffix in (".py", ".html", ".pdf"):
        return "it is named like a copy of the source"
    return "it is named like a file for the staff" if _FOR_THE_STAFF.search(name.as_posix()) else ""


def insist_on_no_strays(folder: Path, ignore: list[str]) -> None:
    paths = sorted(map(Path, find_all_files(str(folder), ignore)))
    if found := [
        f"  {path.relative_to(folder)}: {why}" for path in paths if path.is_file() and (why := _why(path, folder))
    ]:
        raise UserError(
            "\n".join([f"{folder.name} was not built, because students would get:", *found])
            + f"\nMove each out of {folder.parent.name}/{folder.name}/, or add it to c.CourseDirectory.ignore. "
            "If it is data for them, put it in data/ there."
        )
