"""`gradschool build`, in our checkout or in a course."""

from pathlib import Path

from autograder.authoring.build import build_contents, build_lesson, find_drift
from autograder.grading.course import Course
from autograder.paths import CONTENT, lesson_folders


def build(root: Path, lesson: str | None = None) -> None:
    folders = lesson_folders(root, lesson)
    # A course has its own settings, and a gradebook that must learn of the new points. Our checkout has neither.
    config = None if root.resolve() == CONTENT.resolve() else Course(root).config
    for folder in folders:
        build_lesson(folder, config)
        print(f"Built {folder.name}")
    build_contents(root)


def check_build(root: Path, lesson: str | None = None) -> bool:
    """Prints what is out of date, and returns whether nothing is."""
    problems = list(find_drift(root, lesson))
    print("\n".join(problems) or "The notebooks are up to date.")
    return not problems
