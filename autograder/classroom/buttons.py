"""What nbgrader's commands and Formgrader's buttons run in our courses. `authoring.config` names these classes."""

import fnmatch
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from nbconvert.exporters import HTMLExporter, NotebookExporter
from nbconvert.preprocessors import Preprocessor
from nbformat import NotebookNode, v4
from nbgrader import api
from nbgrader.converters import BaseConverter, NbGraderException
from nbgrader.plugins import CsvExportPlugin

from autograder.classroom.export import nbgraders_table
from autograder.classroom.grade import grade_class, left_to_nbgrader
from autograder.classroom.marks import in_words
from autograder.classroom.mirror import current_marks
from autograder.classroom.pages.feedback import write_pages
from autograder.classroom.students import read_students
from autograder.errors import UserError
from autograder.grading.assignment import load_assignment
from autograder.grading.course import Course, Wanted, only
from autograder.grading.gradebook import open_gradebook


class _TakesOver:
    """A converter makes its exporter after it has listed the work, and before it changes a file.

    Ours then does the whole job for each lesson, and takes that lesson off the list. No later hook would do: by then
    nbgrader has deleted the earlier output, and it goes through the students one at a time.
    """

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        converter: BaseConverter = options["parent"]
        directory = converter.coursedir

        def wanted(student: str) -> bool:
            return fnmatch.fnmatchcase(
                student, directory.student_id
            ) and student not in directory.student_id_exclude.split(",")

        listed: dict[str, dict[str, str]] = {}
        for folder, notebooks in converter.assignments.items():
            about = converter.init_single_notebook_resources(notebooks[0])["nbgrader"]
            listed.setdefault(about["assignment"], {})[about["student"]] = folder
        with _as_nbgraders_error(converter):
            course = Course(Path(directory.root), directory)
            for lesson, folders in listed.items():
                if isinstance(self, Grader) and (reason := load_assignment(course, lesson).left_to_nbgrader):
                    converter.log.warning("%s", left_to_nbgrader(lesson, reason))
                    continue
                notebooks = {student: converter.assignments.pop(folder) for student, folder in folders.items()}
                for converter.notebooks in (notebooks[student] for student in filter(wanted, notebooks)):
                    converter.run_pre_convert_hook()
                self.run(converter, course, lesson, wanted)
                for student in filter(wanted, notebooks):
                    converter.notebooks = notebooks[student]
                    if directory.groupshared:
                        converter.set_permissions(lesson, student)
                    converter.run_post_convert_hook()

    def run(self, converter: BaseConverter, course: Course, lesson: str, wanted: Wanted) -> None:
        raise NotImplementedError


@contextmanager
def _as_nbgraders_error(converter: BaseConverter) -> Iterator[None]:
    try:
        yield
    except (UserError, OSError) as error:
        converter.log.error("%s", error)
        raise NbGraderException(str(error)) from None


class Grader(_TakesOver, NotebookExporter):
    def run(self, converter: BaseConverter, course: Course, lesson: str, wanted: Wanted) -> None:
        if not converter.create_student:
            with open_gradebook(course) as gradebook:
                unknown = course.students_with_folders() - read_students(gradebook).keys()
            if names := ", ".join(
                sorted(name for name in unknown if wanted(name) and course.submitted(name, lesson).is_dir())
            ):
                raise UserError(f"Not in the gradebook: {names}. Add them, or set c.Autograde.create_student = True.")
        log = converter.log
        grade_class(course, lesson, wanted, force=converter.force, say=log.info, warn=log.warning)


class Feedback(_TakesOver, HTMLExporter):
    def run(self, converter: BaseConverter, course: Course, lesson: str, wanted: Wanted) -> None:
        write_pages(course, lesson, wanted, say=converter.log.info)


class MarkNotice(Preprocessor):
    """Puts the mark and the open doubts, as they are now, at the top of Formgrader's page for a submission."""

    def preprocess(self, notebook: NotebookNode, resources: dict) -> tuple[NotebookNode, dict]:
        if "submission_id" not in resources:
            return notebook, resources
        try:
            course = Course(Path(self.config.CourseDirectory.root))
            with open_gradebook(course) as gradebook:
                (mark,) = current_marks(course, gradebook, resources["assignment_id"], only(resources["student"]))
            lines = [f"When this page was opened: {in_words(mark)}", *(f"Doubt: {doubt}" for doubt in mark.doubts)]
            lines += ["To settle the doubts, press Ctrl-Shift-F, which clears the flag."] if mark.doubts else []
        except UserError as error:
            lines = [str(error)]
        # As an output, not as Markdown: the lines quote the student's file names.
        shown = v4.new_output("stream", name="stdout", text="\n".join(lines))
        notebook.cells.insert(0, v4.new_code_cell("# The mark", outputs=[shown]))
        return notebook, resources


class Export(CsvExportPlugin):
    """`nbgrader export`: its columns, with our marks."""

    def export(self, gradebook: api.Gradebook) -> None:
        directory, path = self.parent.coursedir, Path(self.to or "grades.csv")
        try:
            course = Course(Path(directory.root), directory)
            table = nbgraders_table(course, list(map(str, self.assignment)), list(map(str, self.student)))
        except UserError as error:
            self.parent.fail("%s", error)
        path.write_text(table, encoding="utf-8", errors="replace", newline="")
        self.log.info("Exported the marks to %s", path)
