"""Makes an ordinary nbgrader course that holds every lesson, adds the newer lessons to it, or connects another."""

import json
import re
import secrets
import shutil
from dataclasses import asdict
from pathlib import Path

from autograder.authoring.build import build_contents
from autograder.authoring.config import BUTTONS
from autograder.authoring.release import release
from autograder.errors import UserError
from autograder.grading.course import ADDED_CONFIG, CONFIG, Course, is_a_course
from autograder.grading.gradebook import open_gradebook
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

# It makes the inputs that only grading uses. Keep this file from the students. To change it may change marks.
c.Grading.seed = {seed}

# For due dates, and for an LMS's times, that name no zone.
# c.Grading.timezone = "America/New_York"
# Late work loses this share of the lesson's points for each day or part of a day.
# c.Grading.late_percent_per_day = 10
# Lateness counts from this long after the due date.
# c.Grading.grace_minutes = 15

# Turns `autograder.solution()` off in the notebooks that you hand out. Run `gradschool build` afterwards.
# c.Grading.solutions = False

# Folders outside a lesson's own that submissions may read.
# c.Grading.data = ["/srv/datasets"]

# The limits of `gradschool grade`, with their defaults.
{limits}
'''


def is_someone_elses(folder: Path) -> bool:
    """Whether `folder` is an nbgrader course that `make_course` did not make."""
    config = folder / CONFIG
    return is_a_course(folder) and not (config.is_file() and b"autograder.authoring.config" in config.read_bytes())


def connect(folder: Path) -> list[str]:
    """Makes the buttons of an existing course run our grader, with one new file. Returns what to tell its owner."""
    config, path = Course(folder).config, folder / ADDED_CONFIG
    added = {part: ours for part, ours in BUTTONS.items() if not ours.keys() & config[part].keys()}
    kept = [
        f"c.{part}.{name}"
        for part, ours in BUTTONS.items()
        for name in ours
        if config[part].get(name, ours[name]) != ours[name]
    ]
    notes = [f"Your own {name} was kept." for name in kept]
    if not added:
        return [f"{folder} needs nothing more, and nothing was changed.", *notes]
    if path.exists():
        raise UserError(f"{path} is already there, and nothing was changed. Add this to it: {json.dumps(added)}")
    path.write_text(json.dumps(added, indent=2) + "\n", encoding="utf-8")
    return [
        f"Added {path}. Formgrader's buttons and nbgrader's commands now use gradschool in this course.",
        "Restart Jupyter if it is running. To undo this, delete that file.",
        *notes,
    ]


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
    for name in ("exchange", "submitted"):
        (folder / name).mkdir(parents=True, exist_ok=True)
    course_id = re.sub(r"[^A-Za-z0-9_-]+", "_", folder.resolve().name).strip("_") or "gradschool"
    limits = "\n".join(f"# c.Grading.{name} = {value}" for name, value in asdict(Limits()).items())
    (folder / CONFIG).write_text(
        _CONFIG.format(course_id=course_id, limits=limits, seed=10**14 + secrets.randbelow(9 * 10**14)),
        encoding="utf-8",
    )
    return _install(Course(folder), lessons)


def add_lessons(folder: Path) -> list[str]:
    """Gives a course from `make_course` the lessons of which it has no trace, and returns them."""
    course = Course(folder)
    with course.locked():
        missing = [one for one in lesson_names() if not (course.source(one).exists() or course.release(one).exists())]
        if missing:
            with open_gradebook(course) as gradebook:
                missing = sorted(set(missing) - {assignment.name for assignment in gradebook.assignments})
        if not missing:
            raise UserError(f"{folder} has every lesson, and nothing was changed. For a new course, name a new folder.")
        return _install(course, missing)


def _install(course: Course, lessons: list[str]) -> list[str]:
    for lesson in lessons:
        shutil.copytree(SOLUTIONS / lesson, course.source(lesson), ignore=shutil.ignore_patterns("__*", ".*"))
    course = Course(course.root)  # Its settings list the sources, so that none is handed out.
    for lesson in lessons:
        release(course.root, lesson, course.config)
    build_contents(course.root)
    return lessons
