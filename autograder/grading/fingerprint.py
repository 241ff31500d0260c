"""Digests that tell whether a stored result is still true."""

import hashlib
from collections.abc import Iterable
from dataclasses import replace
from importlib import metadata
from pathlib import Path

from autograder import __version__
from autograder.grading.finding import SECRET, submitted_files
from autograder.grading.job import Settings, encode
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


def of_lesson(masters: list[Master], settings: Settings) -> str:
    files = [name.encode() + _content(file) for name, file in sorted(masters[0].files.items())]
    notebooks = [encode(replace(master, files={}, solution=None)) for master in masters]
    rules = encode([settings.limits, sorted(settings.data), settings.seed])
    return _digest([*notebooks, *files, rules, installation(settings.lesson).encode()])


def of_submission(folder: Path, *, format_1: bool = False) -> str:
    """The time of submission is left out: it changes no automatic score. Format 1 read only notebooks and modules."""
    try:
        files = [path for path in submitted_files(folder) if path.name != TIMESTAMP]
    except OSError:
        return ""  # Grading names the cause.

    def counts(path: Path) -> bool:
        return path.suffix == ".py" or ".ipynb" in path.name.lower() or not (format_1 or path.name == SECRET)

    # Stored results hold this digest, so its form must never change: their work would look replaced.
    return _digest(
        [b"", *(bytes(path.relative_to(folder)) + (_content(path) if counts(path) else b"") for path in files)]
    )


def is_same_work(work: str, folder: Path) -> bool:
    return work == of_submission(folder) or work == of_submission(folder, format_1=True)


def is_outdated(result: Result, folder: Path) -> bool:
    """Whether other work has come into `folder` since it gave this result. Work that was filed away has not."""
    if not result.work or of_submission(folder) in (result.work, "", _digest([b""])):
        return False
    return result.work != of_submission(folder, format_1=True)


def _content(file: Path | bytes | None) -> bytes:
    if not isinstance(file, Path):
        return file or b""
    try:
        with file.open("rb") as opened:
            return hashlib.file_digest(opened, "sha256").digest()
    except OSError:
        return b""
