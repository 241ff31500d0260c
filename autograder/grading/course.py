"""An nbgrader course on disk: its settings, its folders and its lock."""

import os
import sysconfig
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, fields
from datetime import tzinfo
from pathlib import Path

import filelock
import msgspec
from nbgrader.coursedir import CourseDirectory
from traitlets import TraitError
from traitlets.config import PyFileConfigLoader

from autograder.checking.devices import grading_device
from autograder.errors import UserError
from autograder.grading.job import Limits, Settings
from autograder.grading.master import Master, load_master
from autograder.paths import lesson_names
from autograder.times import find_zone

CONFIG = "nbgrader_config.py"
# nbgrader's exchange puts this file in a submission, and files the feedback under what it holds.
SECRET = "submission_secret.txt"


@dataclass(frozen=True)
class Policy:
    """The `c.Grading` settings that change no automatic score."""

    timezone: str = ""
    late_percent_per_day: float = 0
    solutions: bool = True

    def __post_init__(self) -> None:
        if not 0 <= self.late_percent_per_day <= 100:
            raise ValueError("late_percent_per_day must be from 0 to 100")

    @property
    def zone(self) -> tzinfo | None:
        return find_zone(self.timezone) if self.timezone else None


class Course:
    def __init__(self, folder: Path) -> None:
        self._config_file = folder / CONFIG
        if not self._config_file.is_file():
            raise UserError(
                f"{folder} is not a course: it has no {CONFIG}. Go to your course, or make one with `gradschool init`."
            )
        try:
            self.config = PyFileConfigLoader(CONFIG, path=str(folder.resolve())).load_config()
            self.config.CourseDirectory.setdefault("root", str(folder.resolve()))
            self.directory = CourseDirectory(config=self.config)
        except (Exception, TraitError) as error:
            raise UserError(f"{self._config_file} has an error: {type(error).__name__}: {error}. Correct it.") from None
        self.root = Path(self.directory.root).resolve()
        # To make a gradebook, nbgrader runs the program `alembic`. It is beside ours, which may not be on the PATH.
        programs, search = sysconfig.get_path("scripts"), os.environ.get("PATH", "").split(os.pathsep)
        if programs not in search:
            os.environ["PATH"] = os.pathsep.join([programs, *search])

    def _path(self, step: str, student: str, lesson: str) -> Path:
        return Path(self.directory.format_path(step, student, lesson))

    def submitted(self, student: str, lesson: str) -> Path:
        return self._path(self.directory.submitted_directory, student, lesson)

    def autograded(self, student: str, lesson: str) -> Path:
        return self._path(self.directory.autograded_directory, student, lesson)

    def feedback(self, student: str, lesson: str) -> Path:
        return self._path(self.directory.feedback_directory, student, lesson)

    def students_with_folders(self) -> set[str]:
        folder = self.root / self.directory.submitted_directory
        return {path.name for path in folder.glob("*") if path.is_dir() and not path.name.startswith((".", "__"))}

    def master(self, lesson: str) -> Master:
        sources = self.root / self.directory.source_directory
        lessons = lesson_names(sources, ".ipynb")
        if lesson not in lessons and lesson in lesson_names(sources):
            raise UserError(f"{lesson} has no notebooks yet. Run `gradschool build {lesson}`.")
        if lesson not in lessons:
            raise UserError(f"This course has no lesson {lesson!r}. Its lessons are: {', '.join(lessons)}.")
        steps = (self.directory.source_directory, self.directory.release_directory)
        source, release = (self._path(step, ".", lesson) for step in steps)
        return load_master(source, release, lesson)

    def _given(self) -> dict:
        given = dict(self.config.Grading)
        known = [*asdict(Limits()), "fork", "isolate", *(field.name for field in fields(Policy))]
        if unknown := sorted(set(given) - set(known)):
            raise UserError(f"{self._config_file}: there is no c.Grading.{unknown[0]}. There are: {', '.join(known)}.")
        return given

    def policy(self) -> Policy:
        given = self._given()
        try:
            policy = msgspec.convert(given, Policy)
            find_zone(policy.timezone or "UTC")
        except (msgspec.ValidationError, UserError) as error:
            raise UserError(f"{self._config_file}: a c.Grading setting is wrong. {error}") from None
        return policy

    def settings(self, lesson: str, device: str | None = None) -> Settings:
        """From the `c.Grading` lines of the course's configuration."""
        self.policy()  # A wrong one is better named before the class is graded than after.
        given = self._given()
        limits = {name: given.pop(name) for name in asdict(Limits()) if name in given}
        folders = [self.root, self.root / self.directory.submitted_directory, self.config.Exchange.get("root")]
        given |= {"lesson": lesson, "limits": limits, "hidden": [str(folder) for folder in folders if folder]}
        try:
            return msgspec.convert(given | {"device": device or grading_device()}, Settings)
        except msgspec.ValidationError as error:
            raise UserError(f"{self._config_file}: a c.Grading setting is wrong. {error}") from None

    @contextmanager
    def locked(self) -> Iterator[None]:
        """One writer at a time. The system frees the lock when its process ends, however it ends."""
        try:
            with filelock.FileLock(self.root / ".gradschool.lock", blocking=False):
                yield
        except filelock.Timeout:
            raise UserError("Another gradschool command is changing this course. Wait for it, and try again.") from None
