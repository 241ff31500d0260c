"""The nbgrader settings that the lessons need. A course's nbgrader_config.py calls `configure`."""

from pathlib import Path

from nbformat import NotebookNode
from nbgrader.converters import GenerateAssignment
from nbgrader.coursedir import CourseDirectory
from nbgrader.preprocessors import ClearSolutions
from nbgrader.utils import is_grade, is_solution
from traitlets.config import Config

from autograder.paths import lesson_names


class ClearSolutionsKeepStarters(ClearSolutions):
    """Also releases starter code, and lets Run All go on past a test cell that fails."""

    def preprocess_cell(self, cell: NotebookNode, resources: dict, cell_index: int) -> tuple[NotebookNode, dict]:
        cell, resources = super().preprocess_cell(cell, resources, cell_index)
        if "starter" in cell.metadata.get("gradschool", {}):
            cell.source = cell.metadata.pop("gradschool")["starter"]
        if is_grade(cell) and not is_solution(cell):
            cell.metadata.tags = sorted({*cell.metadata.get("tags", []), "raises-exception"})
        return cell, resources


def configure(c: Config, root: Path) -> None:
    c.CourseDirectory.root = str(root)
    c.CourseDirectory.source_directory = "solutions"
    c.CourseDirectory.release_directory = "notebooks"
    # By name and not "*.py", so that an instructor's checks.py reaches the students.
    sources = [f"{lesson}.py" for lesson in lesson_names(root / "solutions")]
    c.CourseDirectory.ignore = [*CourseDirectory.ignore.default(), "answers.py", *sources]
    c.GenerateAssignment.preprocessors = [
        ClearSolutionsKeepStarters if step is ClearSolutions else step
        for step in GenerateAssignment.preprocessors.default()
    ]
    # Seconds for one cell. The default of 30 is short for importing TensorFlow on a busy machine.
    c.Execute.timeout = 120
