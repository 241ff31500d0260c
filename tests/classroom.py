"""Runs the instructor's commands in this process, and makes the files that an LMS would give."""

import contextlib
import csv
import io
import zipfile

from bs4 import BeautifulSoup
from nbgrader.api import Gradebook
from nbgrader.apps import ExportApp, NbGraderAPI
from nbgrader.apps.baseapp import NbGrader
from typer.testing import CliRunner

from autograder.cli import app
from tests.notebooks import LESSON, as_bytes

NOTEBOOK = f"{LESSON}.ipynb"


def gradschool(course, *arguments, status=0):
    with contextlib.chdir(course):
        done = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert done.exit_code == status, done.output
    return done


def write(path, text):
    path.write_text(text, encoding="utf-8", newline="")
    return path


def enrol(course, text):
    return gradschool(course, "roster", write(course / "roster.csv", text))


def configure(course, *lines):
    with (course / "nbgrader_config.py").open("a") as config:
        config.writelines(f"{line}\n" for line in lines)


def zipped(files):
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, file in files.items():
            archive.writestr(name, as_bytes(file))
    return content.getvalue()


def collect(course, files, *options, status=0):
    (course / "download.zip").write_bytes(zipped(files))
    return gradschool(course, "collect", LESSON, "download.zip", *options, status=status).output


def exported(course, form):
    return list(csv.reader(io.StringIO(gradschool(course, "export", "--format", form).stdout)))


def marks(course):
    header, *rows = exported(course, "csv")
    return {row[0]: dict(zip(header, row, strict=True)) for row in rows}


def standing(course, student):
    row = marks(course)[student]
    return row["score"], row["status"]


def _config(course):
    app = NbGrader()
    with contextlib.chdir(course):
        app.load_config_file()
    app.config.CourseDirectory.root = str(course)
    return app.config


def formgrader(course):
    """What Formgrader's buttons call."""
    return NbGraderAPI(config=_config(course))


def press(course, button, *arguments, lesson=LESSON):
    done = getattr(formgrader(course), button)(lesson, *arguments)
    assert done["success"], done
    return done.get("log", "")


def shown_in_formgrader(course, lesson=LESSON):
    """Its points, less the penalty that it stores beside them. None where it asks for autograding."""
    with book(course) as gradebook:
        penalties = {one.student_id: one.late_submission_penalty for one in gradebook.assignment_submissions(lesson)}
    return {
        row["student"]: round(row["score"] - penalties[row["student"]], 4) if row["autograded"] else None
        for row in formgrader(course).get_submissions(lesson)
    }


def nbgraders_export(course, lesson=LESSON):
    app = ExportApp(config=_config(course))
    app.coursedir = formgrader(course).coursedir
    app.plugin_class(parent=app, to=str(course / "grades.csv")).export(None)
    with (course / "grades.csv").open(newline="") as file:
        return {row["student_id"]: row for row in csv.DictReader(file) if row["assignment"] == lesson}


def toggle_flag(course, student, lesson=LESSON):
    """Returns whether it was on."""
    with book(course) as gradebook:
        notebook = gradebook.find_submission_notebook(lesson, lesson, student)
        notebook.flagged = not (was_on := notebook.flagged)
        gradebook.db.commit()
    return was_on


def words(path):
    return " ".join(BeautifulSoup(path.read_text(encoding="utf-8"), "html.parser").body.get_text().split())


def book(course):
    return Gradebook(f"sqlite:///{course}/gradebook.db")


def mark_by_hand(course, student, points, comment=None):
    with book(course) as gradebook:
        gradebook.find_grade("none_or_zeros", LESSON, LESSON, student).manual_score = points
        gradebook.find_comment("none_or_zeros", LESSON, LESSON, student).manual_comment = comment
        gradebook.db.commit()


def feedback_page(course, student):
    return course / "feedback" / student / LESSON / f"{LESSON}.html"
