"""An nbgrader course on disk: its settings, its folders and its lock."""

import os
import sysconfig
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict, dataclass, fields
from datetime import datetime, tzinfo
from pathlib import Path

import filelock
import msgspec
from dateutil.tz import gettz
from jupyter_core.paths import jupyter_config_path
from nbgrader.coursedir import CourseDirectory
from nbgrader.utils import parse_utc
from traitlets import TraitError
from traitlets.config import Config, PyFileConfigLoader

from autograder.checking.devices import grading_device
from autograder.errors import UserError
from autograder.files import write_atomically
from autograder.grading.job import Limits, Settings
from autograder.grading.master import Master, load_master
from autograder.paths import lesson_names
from autograder.times import TIMESTAMP, find_zone, read_timestamp

CONFIG = "nbgrader_config.py"
# nbgrader's exchange puts this file in a submission, and files the feedback under what it holds.
SECRET = "submission_secret.txt"
# Says which students a command is for.
Wanted = Callable[[str], bool]


def everyone(student: str) -> bool:
    return True


def only(student: str) -> Wanted:
    return lambda other: other == student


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
    def __init__(self, folder: Path, directory: CourseDirectory | None = None) -> None:
        """nbgrader's own `directory` may hold what was given on its command line."""
        self._config_file = folder / CONFIG
        if not self._config_file.is_file():
            raise UserError(
                f"{folder} is not a course: it has no {CONFIG}. Go to your course, or make one with `gradschool init`."
            )
        self.config = Config()
        # The same files as nbgrader reads, so that a late policy for the whole site counts by either door.
        shared = [path for place in reversed(jupyter_config_path()) if (path := Path(place, CONFIG)).is_file()]
        try:
            for file in [*shared, self._config_file]:
                self.config.CourseDirectory.root = str(folder.resolve())
                self.config.merge(PyFileConfigLoader(CONFIG, path=str(file.parent.resolve())).load_config())
            self.directory = directory or CourseDirectory(config=self.config)
        except (Exception, TraitError) as error:
            raise UserError(f"{file} has an error: {type(error).__name__}: {error}. Correct it.") from None
        self.root = Path(self.directory.root).resolve()
        self._lock = filelock.FileLock(self.root / ".gradschool.lock", blocking=False)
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

    def show(self, path: Path) -> str:
        return os.path.relpath(path, self.root)

    def time_of(self, student: str, lesson: str) -> datetime | None:
        """When the work was handed in. Raises UserError if its timestamp cannot be read."""
        names = (self.config.Exchange.get("timezone"), self.config.Grading.get("timezone"))
        return read_timestamp(self.submitted(student, lesson), filter(None, map(gettz, filter(None, names))))

    def nbgraders_time_of(self, student: str, lesson: str) -> datetime | None:
        """The same, as nbgrader reads it, which is wrong for an offset and for summer time."""
        with suppress(OSError, ValueError, OverflowError):
            return parse_utc((self.submitted(student, lesson) / TIMESTAMP).read_text().strip())
        return None

    def has_other_time(self, student: str, lesson: str, graded: datetime | None) -> bool:
        """How nbgrader knows that new work has come in."""
        return self.nbgraders_time_of(student, lesson) not in (None, graded)

    def copy_exchange_files(self, student: str, lesson: str, target: Path) -> None:
        """The time and the secret go with the work from step to step, so that it can be filed away."""
        source = self.submitted(student, lesson)
        source = source if source.is_dir() else self.autograded(student, lesson)
        for path in (source / TIMESTAMP, source / SECRET):
            if path.is_file() and not path.is_symlink():
                write_atomically(target / path.name, path.read_bytes())

    def students_with_folders(self) -> set[str]:
        folder = self.root / self.directory.submitted_directory
        return {path.name for path in folder.glob("*") if path.is_dir() and not path.name.startswith((".", "__"))}

    def left_to_nbgrader(self, lesson: str) -> str:
        """Why an assignment is not one for our grader, or ""."""
        names = [path.stem for path in self._path(self.directory.source_directory, ".", lesson).glob("*.ipynb")]
        return "" if names == [lesson] else "it is not one notebook that is named like its folder"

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
            with self._lock:
                yield
        except filelock.Timeout:
            raise UserError("Another gradschool command is changing this course. Wait for it, and try again.") from None

    @contextmanager
    def locked_if_free(self) -> Iterator[bool]:
        """Gives False while another command holds the lock, and in a course that cannot be written to."""
        with ExitStack() as stack:
            with suppress(OSError):
                stack.enter_context(self._lock)
            yield self._lock.is_locked
