"""Makes the student notebook with nbgrader's own generate_assignment."""

import logging
from pathlib import Path

from nbgrader.converters import GenerateAssignment, NbGraderException
from nbgrader.coursedir import CourseDirectory
from traitlets.config import Config

from autograder.authoring.config import configure
from autograder.errors import UserError


def without_gradebook(root: Path, course: Config | None = None) -> Config:
    """Our own settings, with those of a `course` that show in the notebook."""
    config = Config()
    configure(config, root)
    config.GenerateAssignment.no_database = True
    config.SaveCells.enabled = False
    if course:
        config.Grading = course.Grading
        config.CourseDirectory.course_id = course.CourseDirectory.get("course_id", "")
    return config


def release(root: Path, lesson: str, config: Config | None = None) -> Path:
    """With a course's `config`, the lesson is also entered in that course's gradebook."""
    if config is None:
        config = without_gradebook(root)
    log = logging.getLogger(__name__)
    directory = CourseDirectory(config=config, assignment_id=lesson)
    try:
        GenerateAssignment(coursedir=directory, config=config, force=True, log=log).start()
    except NbGraderException as error:
        raise UserError(f"nbgrader could not generate {lesson}; its reason is above. {error}") from error
    return Path(directory.format_path(directory.release_directory, ".", lesson)) / f"{lesson}.ipynb"
