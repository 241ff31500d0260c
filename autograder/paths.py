"""Where lessons and their parts are. Ours are inside an installed package, or beside it in a checkout."""

import site
import sysconfig
from pathlib import Path

from autograder.errors import UserError

PACKAGE = Path(__file__).parent
CONTENT = PACKAGE / "content" if (PACKAGE / "content").is_dir() else PACKAGE.parent
SOLUTIONS = CONTENT / "solutions"
NOTEBOOKS = CONTENT / "notebooks"
WORK = Path("gradschool-work")
CONTENTS_PAGE = "contents.ipynb"
OWN_CHECKS = "checks.py"
HIDDEN_CHECKS = "hidden_checks.py"
SIGNATURES = "signatures.json"
PROGRESS_SUFFIX = ".progress.json"
# How the names of files start that hold no code of a learner's.
NOT_THE_LEARNER = (
    str(PACKAGE),
    sysconfig.get_path("stdlib"),
    *site.getsitepackages(),
    site.getusersitepackages(),
    "<frozen",
)


def lesson_names(folder: Path = SOLUTIONS, suffix: str = ".py") -> list[str]:
    """The lessons in `folder`, in course order. A lesson is a subfolder with a file of the same name."""
    return sorted(path.stem for path in folder.glob(f"*/*{suffix}") if path.stem == path.parent.name)


def lesson_folders(root: Path, lesson: str | None = None) -> list[Path]:
    """The source folder of one lesson, or of every lesson, in the checkout or course at `root`."""
    names = lesson_names(root / "solutions")
    if not names:
        raise UserError(
            f"{root} has no lessons in solutions/. Go to a course folder, or make one with `gradschool init`."
        )
    if lesson is not None and lesson not in names:
        raise UserError(
            f"There is no lesson {lesson!r} in {root}. The lessons there are: {', '.join(names)}. For one of your own, "
            f"run this in the course's top folder, with the source in solutions/{lesson}/{lesson}.py."
        )
    return [root / "solutions" / name for name in names if lesson in (None, name)]


def same_checks(source: Path, release: Path) -> bool:
    """Whether a lesson's released folder has the instructor's own checks as they now are in its source folder."""
    written, released = (folder / OWN_CHECKS for folder in (source, release))
    return not written.is_file() or (released.is_file() and released.read_bytes() == written.read_bytes())


def mentions(checks: Path, name: str) -> bool:
    """Whether a checks.py may have an exercise of this name. A learner's own file of that name must not be run."""
    text = checks.read_bytes() if checks.is_file() else b""
    return b"autograder.checking" in text and name.encode() in text
