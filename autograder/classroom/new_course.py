"""Makes an ordinary nbgrader course that holds every lesson."""

import re
import shutil
from dataclasses import asdict
from pathlib import Path

from autograder.authoring.build import build_contents
from autograder.authoring.release import release
from autograder.errors import UserError
from autograder.grading.course import CONFIG, Course
from autograder.grading.job import Limits
from autograder.paths import SOLUTIONS, lesson_names

_CONFIG = '''\
"""This course's settings, for nbgrader and for gradschool."""

from pathlib import Path

from autograder.authoring.config import configure

c = get_config()  # noqa: F821
root = Path(__file__).resolve().parent
configure(c, root)

c.CourseDirectory.course_id = "{course_id}"
# nbgrader hands work out and collects it here. If students share this machine, name a folder that all can write to.
c.Exchange.root = str(root / "exchange")

# For due dates, and for an LMS's times, that name no zone.
# c.Grading.timezone = "America/New_York"
# Late work loses this share of the lesson's points for each day or part of a day.
# c.Grading.late_percent_per_day = 10

# Turns `autograder.solution()` off in the notebooks that you hand out. Run `gradschool build` afterwards.
# c.Grading.solutions = False

# The limits of `gradschool grade`, with their defaults.
{limits}
'''


def make_course(folder: Path) -> list[str]:
    """Returns the lessons. Nothing that is already in `folder` is changed."""
    if folder.exists() and not folder.is_dir():
        raise UserError(f"{folder} is a file. Name a new folder for the course.")
    for name in (CONFIG, "solutions", "notebooks", "gradebook.db"):
        if (folder / name).exists():
            raise UserError(f"{folder} already has {name}, and nothing was changed. Name a new folder for the course.")
    if re.search(r"[*?\[\]]", str(folder.resolve())):
        raise UserError(f"nbgrader cannot work in a path with * ? [ or ], such as {folder.resolve()}. Name another.")
    lessons = lesson_names()
    for lesson in lessons:
        shutil.copytree(SOLUTIONS / lesson, folder / "solutions" / lesson, ignore=shutil.ignore_patterns("__*", ".*"))
    for name in ("exchange", "submitted"):
        (folder / name).mkdir(exist_ok=True)
    course_id = re.sub(r"[^A-Za-z0-9_-]+", "_", folder.resolve().name).strip("_") or "gradschool"
    limits = "\n".join(f"# c.Grading.{name} = {value}" for name, value in asdict(Limits()).items())
    (folder / CONFIG).write_text(_CONFIG.format(course_id=course_id, limits=limits), encoding="utf-8")
    course = Course(folder)
    for lesson in lessons:
        release(course.root, lesson, course.config)
    build_contents(course.root)
    return lessons
