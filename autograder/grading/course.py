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
from traitlets.config import Config, JSONFileConfigLoader, PyFileConfigLoader

from autograder.checking.devices import grading_device
from autograder.errors import UserError
from autograder.files import write_atomically
from autograder.grading.finding import SECRET
from autograder.grading.job import Limits, Settings
from autograder.times import TIMESTAMP, find_zone, read_timestamp

CONFIG = "nbgrader_config.py"
# nbgrader reads this one after the other. `gradschool init` writes it in a course that is already there.
ADDED_CONFIG = "nbgrader_config.json"
REPLACED, REPORTS = "replaced", "reports"
# Says which students a command is for.
Wanted = Callable[[str], bool]


def everyone(student: str) -> bool:
    return True


def only(student: str) -> Wanted:
    return lambda other: other == student


@dataclass(frozen=True)
class Policy:
    """The `c.Grading` settings that are no limits."""

    timezone: str = ""
    late_percent_per_day: float = 0
    grace_minutes: float = 0
    solutions: bool = True
    data: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        if not 0 <= self.late_percent_per_day <= 100:
            raise ValueError("late_percent_per_day must be from 0 to 100")
        if not self.grace_minutes >= 0:
            raise ValueError("grace_minutes must be 0 or more")

    @property
    def zone(self) -> tzinfo | None:
        return find_zone(self.timezone) if self.timezone else None


def is_a_course(folder: Path) -> bool:
    """nbgrader needs no configuration file."""
    marks = (CONFIG, ADDED_CONFIG, "gradebook.db")
    return any((folder / name).is_file() for name in marks) or any(folder.glob("source/*/*.ipynb"))


class Course:
    def __init__(self, folder: Path, directory: CourseDirectory | None = None) -> None:
        """nbgrader's own `directory` may hold what was given on its command line."""
        self._config_file = folder / CONFIG
        if not is_a_course(folder):
            raise UserError(
                f"{folder} is not a course: it has no {CONFIG}. Go to your course, or make one with `gradschool init`."
            )
        self.config = Config()
        # The same files as nbgrader reads, so that a late policy for the whole site counts by either door.
        places = [*map(Path, reversed(jupyter_config_path())), folder.resolve()]
        file, self.config.CourseDirectory.root = self._config_file, str(folder.resolve())
        try:
            for file in (Path(place, name) for place in places for name in (CONFIG, ADDED_CONFIG)):
                if file.is_file():
                    loader = PyFileConfigLoader if file.name == CONFIG else JSONFileConfigLoader
                    if file.parent == places[-1] and file.name == CONFIG:
                        self.config.CourseDirectory.root = str(folder.resolve())
                    self.config.merge(loader(file.name, path=str(file.parent)).load_config())
            file = self._config_file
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

    def source(self, lesson: str) -> Path:
        return self._path(self.directory.source_directory, ".", lesson)

    def release(self, lesson: str) -> Path:
        return self._path(self.directory.release_directory, ".", lesson)

    @property
    def has_gradebook(self) -> bool:
        return not self.directory.db_url.startswith("sqlite:///") or self._gradebook.is_file()

    @property
    def _gradebook(self) -> Path:
        return self.root / self.directory.db_url.removeprefix("sqlite:///")

    @property
    def private(self) -> list[Path]:
        """What no submission may read, wherever the course keeps it."""
        steps = ("source", "submitted", "autograded", "feedback", "solution")
        names = [getattr(self.directory, f"{step}_directory") for step in steps]
        names += [CONFIG, REPLACED, REPORTS, ".git", self._gradebook, self.config.Exchange.get("root")]
        return [(self.root / name).resolve() for name in names if name]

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

    def _given(self) -> dict:
        given = dict(self.config.Grading)
        known = [*asdict(Limits()), "fork", "isolate", "seed", *(field.name for field in fields(Policy))]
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
        folders = [self.root, *(path for path in self.private if not path.is_relative_to(self.root))]
        given |= {"lesson": lesson, "limits": limits, "hidden": list(map(str, folders)), "data": {}}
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
