"""`gradschool feedback`: a page for each student, ready for nbgrader's exchange and for the LMS."""

import io
import secrets
import zipfile
from collections import defaultdict
from functools import partial
from pathlib import Path

from nbgrader import api

from autograder.classroom.marks import Mark, cautions, cell_rows, graded_marks
from autograder.classroom.pages import outline
from autograder.classroom.pages.answers import answer_to, read_work
from autograder.classroom.pages.report import REPORTS
from autograder.display import pages
from autograder.display.terminal import printable
from autograder.files import write_atomically
from autograder.grading.course import SECRET, Course
from autograder.grading.gradebook import find_lesson, open_gradebook
from autograder.lms.writers import feedback_name
from autograder.times import TIMESTAMP, show_time


def write_feedback(folder: Path, lesson: str) -> None:
    course = Course(folder)
    master = course.master(lesson)
    questions = outline.questions(master)
    common = {"course": course.directory.course_id, "title": outline.title(master)}
    time = partial(show_time, zone=course.policy().zone)
    for_lms: dict[str, dict[str, bytes]] = defaultdict(dict)
    with course.locked(), open_gradebook(course) as gradebook:
        marks = graded_marks(course, gradebook, lesson)
        comments = cell_rows(gradebook, api.Comment, find_lesson(gradebook, lesson).id)
        for mark in marks:
            notebook = course.autograded(mark.student.id, lesson) / f"{lesson}.ipynb"
            work, own = ({}, []) if mark.score is None else read_work(notebook)
            said = {row.name: row.manual_comment or "" for row in comments[mark.student.id]}
            answers = [answer_to(one, mark, work.get(one.name), said.get(one.name, "")) for one in questions]
            html = pages.render("feedback.html", mark=mark, answers=answers, own=own, time=time, **common)
            page = html.encode(errors="replace")
            _write_for_exchange(course, mark, page)
            if (sent := mark.receipt) and (name := feedback_name(sent.layout, sent.who, sent.lms_id, sent.version)):
                for_lms[sent.layout][name] = page
        print(f"Wrote {len(marks)} pages, as {course.directory.feedback_directory}/<student>/{lesson}/{lesson}.html.")
        for layout, files in for_lms.items():
            path = Path(REPORTS) / f"{lesson}-feedback-{layout}.zip"
            write_atomically(course.root / path, _zipped(files))
            print(f"For {layout.capitalize()}: {path}")
    if any((course.submitted(mark.student.id, lesson) / SECRET).is_file() for mark in marks):
        print(f"To return them through the exchange, run `nbgrader release_feedback {lesson}`.")
    for caution in cautions(marks):
        print(printable(caution))


def _write_for_exchange(course: Course, mark: Mark, page: bytes) -> None:
    """`nbgrader release_feedback` stops at a page that lacks these two files, so every page gets them.

    It files the page under the secret. Where the work did not come through the exchange, nobody holds that secret.
    """
    folder, submitted = course.feedback(mark.student.id, mark.lesson), course.submitted(mark.student.id, mark.lesson)
    for name, otherwise in ((TIMESTAMP, "unknown"), (SECRET, secrets.token_hex(64))):
        if (submitted / name).is_file() and not (submitted / name).is_symlink():
            write_atomically(folder / name, (submitted / name).read_bytes())
        elif not (folder / name).is_file():
            write_atomically(folder / name, otherwise.encode())
    write_atomically(folder / f"{mark.lesson}.html", page)


def _zipped(files: dict[str, bytes]) -> bytes:
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, page in files.items():
            archive.writestr(name, page)
    return content.getvalue()
