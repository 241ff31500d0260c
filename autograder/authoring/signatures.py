"""Keeps the file of signatures that is handed out in place of a lesson's mistake programs."""

from pathlib import Path

from autograder.cell_code import digest
from autograder.paths import HIDDEN_CHECKS, OWN_CHECKS, PACKAGE, SIGNATURES, SOLUTIONS

_SHARED = ("checking/draw", "checking/signatures", "lessons/awkward", "lessons/gpt", "lessons/mistakes")


def _place(folder: Path) -> tuple[Path, list[Path]]:
    """The folder of the checks, and the files that the signatures depend on."""
    source = folder / f"{folder.name}.py"
    if folder.resolve().parent != SOLUTIONS.resolve() or (folder / OWN_CHECKS).is_file():
        return folder, [path for path in (source, folder / OWN_CHECKS, folder / HIDDEN_CHECKS) if path.is_file()]
    ours = PACKAGE / "lessons" / folder.name.partition("_")[2]
    return ours, [source, *sorted(ours.glob("*.py")), *(PACKAGE / f"{name}.py" for name in _SHARED)]


def _digest(files: list[Path]) -> str:
    return digest("".join(path.read_text(encoding="utf-8") for path in files))[:16]


def out_of_date(folder: Path) -> Path | None:
    """By a digest: the last digits of a signature differ between machines."""
    checks, files = _place(folder)
    path = checks / SIGNATURES
    if not (checks / HIDDEN_CHECKS).is_file() or (path.is_file() and _digest(files).encode() in path.read_bytes()):
        return None
    return path


def renew(folder: Path) -> None:
    if path := out_of_date(folder):
        from autograder.lessons import is_ours, load_exercises
        from autograder.lessons.hidden import write_signatures

        found = load_exercises(folder.name, folder).values()
        exercises = [one for one in found if path.parent != folder or not is_ours(folder.name, one)]
        write_signatures(path, exercises, _digest(_place(folder)[1]))
