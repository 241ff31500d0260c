"""`gradschool feedback`: a page for each student, ready for nbgrader's exchange and for the LMS."""

import secrets
import zipfile
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from pathlib import Path

from nbgrader import api

from autograder.classroom.marks import Mark, cautions
from autograder.classroom.mirror import graded_marks
from autograder.classroom.pages import outline
from autograder.classroom.pages.answers import Work, answer_to, read_work
from autograder.display import pages
from autograder.display.terminal import printable
from autograder.files import write_atomically
from autograder.grading.assignment import load_assignment
from autograder.grading.course import REPORTS, Course, Wanted, everyone
from autograder.grading.finding import SECRET
from autograder.grading.gradebook import cell_rows, find_lesson, open_gradebook
from autograder.lms.writers import feedback_file, zipped
from autograder.times import TIMESTAMP, show_time

# Format 1 stored this among the repairs, but it is for the staff.
_STAFF_NOTE = "Manual marks from before this grading were kept."


def write_feedback(folder: Path, lesson: str) -> None:
    write_pages(Course(folder), lesson, everyone, say=print)


def write_pages(course: Course, lesson: str, wanted: Wanted, say: Callable[[str], None]) -> None:
    assignment = load_assignment(course, lesson)
    # nbgrader's exchange looks for a page under the name of each notebook.
    names = [f"{Path(master.file).stem}.html" for master in assignment.masters]
    questions = outline.questions(assignment)
    common = {"course": course.directory.course_id, "title": outline.title(assignment)}
    time = partial(show_time, zone=course.policy().zone)
    lines = []
    with course.locked(), open_gradebook(course) as gradebook:
        everybody = graded_marks(course, gradebook, lesson)
        marks = [mark for mark in everybody if wanted(mark.student.id)]
        comments = cell_rows(gradebook, api.Comment, find_lesson(gradebook, lesson))
        for mark in marks:
            work: dict[str, Work] = {}
            own: list[Work] = []
            for master in assignment.masters if mark.score is not None else ():
                notebook = course.autograded(mark.student.id, lesson) / master.file
                try:
                    answered, added = read_work(notebook, master)
                    work, own = work | answered, own + added
                except (OSError, ValueError, KeyError):
                    lines.append(f"{course.show(notebook)} is missing or damaged, so its page lacks some of the work.")
            said = {cell: row.manual_comment or "" for cell, row in comments.get(mark.student.id, {}).items()}
            answers = [answer_to(one, mark, work, _comments_on(one, said)) for one in questions]
            own = [cell for cell in own if not any(cell in answer.work for answer in answers)]
            repairs = [repair for repair in mark.result.repairs if repair != _STAFF_NOTE] if mark.result else []
            html = pages.render(
                "feedback.html", mark=mark, answers=answers, own=own, repairs=repairs, time=time, **common
            )
            _write_for_exchange(course, mark, names, html.encode(errors="replace"))
        where = f"{course.directory.feedback_directory}/<student>/{lesson}/{names[0]}"
        lines += [f"Pages written: {len(marks)}, as {where}.", *_zip_for_each_lms(course, everybody, wanted, names[0])]
    if any((course.submitted(mark.student.id, lesson) / SECRET).is_file() for mark in marks):
        lines.append(
            f"To return them through the exchange, press Release Feedback or run `nbgrader release_feedback {lesson}`."
        )
    for line in [*lines, *cautions(marks)]:
        say(printable(line))


def _comments_on(question: outline.Question, said: dict[str, str]) -> str:
    return "\n\n".join(filter(None, map(said.get, dict.fromkeys([*question.answers, *question.graded]))))


def _write_for_exchange(course: Course, mark: Mark, names: list[str], page: bytes) -> None:
    """`nbgrader release_feedback` stops at a page that lacks these two files, so every page gets them.

    It files the page under the secret. Where the work did not come through the exchange, nobody holds that secret.
    """
    folder = course.feedback(mark.student.id, mark.lesson)
    course.copy_exchange_files(mark.student.id, mark.lesson, folder)
    for name, otherwise in ((TIMESTAMP, "unknown"), (SECRET, secrets.token_hex(64))):
        if not (folder / name).is_file():
            write_atomically(folder / name, otherwise.encode())
    for name in names:
        write_atomically(folder / name, page)


def _zip_for_each_lms(course: Course, marks: list[Mark], wanted: Wanted, page: str) -> list[str]:
    """New pages for some students replace only theirs in the zip."""
    zips: dict[Path, dict[str, bytes]] = defaultdict(dict)
    for mark in marks:
        if (sent := mark.receipt) and wanted(mark.student.id):
            # Format 1 did not keep the kind of file.
            attachments = sent.attachments or ({".ipynb": sent.version} if sent.version else {})
            html = (course.feedback(mark.student.id, mark.lesson) / page).read_bytes()
            if files := feedback_file(sent.layout, sent.who, sent.lms_id, attachments, html):
                path = course.root / REPORTS / f"{mark.lesson}-feedback-{sent.layout}.zip"
                if path not in zips and path.is_file() and not all(wanted(one.student.id) for one in marks):
                    with zipfile.ZipFile(path) as earlier:
                        zips[path] = {member: earlier.read(member) for member in earlier.namelist()}
                zips[path] |= files
    for path, files in zips.items():
        write_atomically(path, zipped(files))
    return [f"For {path.stem.rpartition('-')[2].capitalize()}: {course.show(path)}" for path in zips]
