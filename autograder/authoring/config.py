"""The nbgrader settings that the lessons need. A course's nbgrader_config.py calls `configure`."""

import copy
import json
from pathlib import Path

from nbformat import NotebookNode
from nbgrader.converters import GenerateAssignment
from nbgrader.coursedir import CourseDirectory
from nbgrader.preprocessors import ClearSolutions
from traitlets.config import Config

from autograder.authoring.strays import insist_on_no_strays
from autograder.cell_code import digest
from autograder.grading.extensions import keep_extensions
from autograder.paths import HIDDEN_CHECKS, PROGRESS_SUFFIX, lesson_names

# One grader, one feedback page and one total. By name, so that only the command that needs one loads it.
BUTTONS: dict[str, dict[str, object]] = {
    "Autograde": {"exporter_class": "autograder.classroom.buttons.Grader"},
    "GenerateFeedback": {"exporter_class": "autograder.classroom.buttons.Feedback"},
    "ExportApp": {"plugin_class": "autograder.classroom.buttons.Export"},
    "HTMLExporter": {"preprocessors": ["autograder.classroom.buttons.MarkNotice"]},
}


class ClearSolutionsKeepStarters(ClearSolutions):
    """Also releases starter code, and lets Run All go on past a cell that an answer makes fail."""

    def preprocess(self, notebook: NotebookNode, resources: dict) -> tuple[NotebookNode, dict]:
        if "gradschool" in notebook.metadata and (folder := resources.get("metadata", {}).get("path")):
            insist_on_no_strays(Path(folder), self.config.CourseDirectory.ignore)  # For Formgrader's Generate.
        notebook, resources = super().preprocess(notebook, resources)
        if about := notebook.metadata.get("gradschool"):
            # `start --update` compares editions, and leaves a course's notebook alone.
            cells = [(cell.source, cell.metadata.get("tags")) for cell in notebook.cells]
            about.edition = digest(json.dumps(cells))[:12]
            if self.config.CourseDirectory.get("course_id"):
                about.from_course = True
            if self.config.Grading.get("solutions") is False:
                about.solutions = False
        return notebook, resources

    def preprocess_cell(self, cell: NotebookNode, resources: dict, cell_index: int) -> tuple[NotebookNode, dict]:
        cell, resources = super().preprocess_cell(cell, resources, cell_index)
        if "starter" in cell.metadata.get("gradschool", {}):
            cell.source = cell.metadata.pop("gradschool")["starter"]
        is_set_up = cell.metadata.get("gradschool", {}).get("setup")
        if cell.cell_type == "code" and not is_set_up:
            cell.metadata.tags = sorted({*cell.metadata.get("tags", []), "raises-exception"})
        return cell, resources


def configure(c: Config, root: Path) -> None:
    c.CourseDirectory.root = str(root)
    c.CourseDirectory.source_directory = "solutions"
    c.CourseDirectory.release_directory = "notebooks"
    # By name and not "*.py", so that an instructor's checks.py reaches the students.
    sources = [f"{lesson}.py" for lesson in lesson_names(root / "solutions")]
    kept_back = ["answers.py", HIDDEN_CHECKS, f"*{PROGRESS_SUFFIX}", *sources]
    c.CourseDirectory.ignore = [*CourseDirectory.ignore.default(), *kept_back]
    c.GenerateAssignment.preprocessors = [
        ClearSolutionsKeepStarters if step is ClearSolutions else step
        for step in GenerateAssignment.preprocessors.default()
    ]
    # Seconds for one cell. The default of 30 is short for importing TensorFlow on a busy machine.
    c.Execute.timeout = 120
    c.merge(Config(copy.deepcopy(BUTTONS)))
    keep_extensions()
