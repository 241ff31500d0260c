"""`gradschool build`, in our checkout or in a course."""

from contextlib import nullcontext
from pathlib import Path

from nbgrader.api import MissingEntry

from autograder.authoring.build import build_contents, build_lesson, find_drift
from autograder.authoring.source import read_lesson
from autograder.display.terminal import printable
from autograder.errors import UserError
from autograder.grading.course import CONFIG, Course
from autograder.grading.gradebook import open_gradebook
from autograder.paths import CONTENT, lesson_folders


def _course(root: Path) -> Course | None:
    """A course has its own settings, and a gradebook that must learn of the new points. Our checkout has neither."""
    if root.resolve() == CONTENT.resolve():
        return None
    course = Course(root)
    course.policy()  # A misspelt `c.Grading.solutions` must not leave them on.
    return course


def secret_seed(root: Path) -> int:
    course = _course(root) if (root / CONFIG).is_file() else None
    return course.settings("").seed if course else 1


def build(root: Path, lesson: str | None = None) -> None:
    folders = lesson_folders(root, lesson)
    course = _course(root)
    with course.locked() if course else nullcontext():
        for folder in folders:
            if course:
                _insist_that_grades_fit(course, folder)
            build_lesson(folder, course.config if course else None)
            released = root / "notebooks" / folder.name
            files = sorted(path.relative_to(released).as_posix() for path in released.rglob("*") if path.is_file())
            print(printable(f"Built {folder.name}. Students get notebooks/{folder.name}/, with: {', '.join(files)}"))
        build_contents(root)


def _insist_that_grades_fit(course: Course, folder: Path) -> None:
    """nbgrader refuses this too, but only after it has deleted the student notebook."""
    lesson = folder.name
    with open_gradebook(course) as gradebook:
        try:
            stored = gradebook.find_notebook(lesson, lesson)
        except MissingEntry:
            return
        if not stored.num_submissions:
            return
        old = {cell.name for cell in stored.source_cells}
    cells = read_lesson(folder / f"{lesson}.py").cells
    new = {cell.metadata.nbgrader.grade_id for cell in cells if "nbgrader" in cell.metadata}
    changes = {"added": new - old, "removed": old - new}
    if listed := "; ".join(f"{how}: {', '.join(sorted(names))}" for how, names in changes.items() if names):
        raise UserError(
            f"{lesson} has grades, so nbgrader cannot add or remove its cells ({listed}). Nothing was changed. "
            "Undo that edit. To stop an exercise from counting, give it points=0; put a new one in a new lesson."
        )


def check_build(root: Path, lesson: str | None = None) -> bool:
    """Prints what is out of date, and returns whether nothing is."""
    course = _course(root) if (root / CONFIG).is_file() else None
    problems = list(find_drift(root, lesson, course.config if course else None))
    print("\n".join(problems) or "The notebooks are up to date.")
    return not problems
