"""Runs the instructor's commands in this process, and makes the files that an LMS would give."""

import contextlib
import csv
import io
import zipfile

from nbgrader.api import Gradebook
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


def book(course):
    return Gradebook(f"sqlite:///{course}/gradebook.db")


def mark_by_hand(course, student, points, comment=None):
    with book(course) as gradebook:
        gradebook.find_grade("none_or_zeros", LESSON, LESSON, student).manual_score = points
        gradebook.find_comment("none_or_zeros", LESSON, LESSON, student).manual_comment = comment
        gradebook.db.commit()


def feedback_page(course, student):
    return course / "feedback" / student / LESSON / f"{LESSON}.html"
