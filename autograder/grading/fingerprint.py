"""Digests that tell whether a stored result is still true."""

import hashlib
from collections.abc import Iterable
from importlib import metadata
from pathlib import Path

from autograder import __version__
from autograder.grading.finding import submitted_files
from autograder.grading.job import Limits, encode
from autograder.grading.master import Master
from autograder.grading.result import Result
from autograder.paths import PACKAGE
from autograder.times import TIMESTAMP


def _digest(parts: Iterable[bytes]) -> str:
    return hashlib.sha256(b"".join(hashlib.sha256(part).digest() for part in parts)).hexdigest()


def installation(lesson: str) -> str:
    """Names the code that decides a lesson's scores: ours, and the PyTorch release."""
    folders = ["checking", "grading", f"lessons/{lesson.partition('_')[2]}"]
    files = [path for folder in folders for path in sorted((PACKAGE / folder).rglob("*.py"))]
    files += [*sorted(PACKAGE.glob("lessons/*.py")), PACKAGE / "tensorflow_setup.py"]
    code = _digest(path.read_bytes().replace(b"\r\n", b"\n") for path in files)
    return f"gradschool {__version__} (checks {code[:12]}) with torch {metadata.version('torch').partition('+')[0]}"


def of_lesson(master: Master, limits: Limits) -> str:
    return _digest([encode(master), encode(limits), installation(master.lesson).encode()])


def of_submission(folder: Path) -> str:
    """The time of submission is left out: it changes no automatic score."""
    try:
        files = [path for path in submitted_files(folder) if path.name != TIMESTAMP]
    except OSError:
        return ""  # Grading names the cause.
    # Stored results hold this digest, so its form must never change: their work would look replaced.
    return _digest([b"", *(_file(path, folder) for path in files)])


def is_outdated(result: Result, folder: Path) -> bool:
    """Whether other work has come into `folder` since it gave this result. Work that was filed away has not."""
    return bool(result.work) and of_submission(folder) not in (result.work, "", _digest([b""]))


def _file(path: Path, folder: Path) -> bytes:
    name = bytes(path.relative_to(folder))
    if path.suffix != ".py" and ".ipynb" not in path.name.lower():
        return name  # Grading never opens it.
    try:
        with path.open("rb") as file:
            return name + hashlib.file_digest(file, "sha256").digest()
    except OSError:
        return name
