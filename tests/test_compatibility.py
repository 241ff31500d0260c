"""What users stored with version 0.1.0 must open whole in every later one. The students are simulated."""

import csv
import io
import re
import shutil
from pathlib import Path

import pytest

from autograder.checking.keys import id_in
from autograder.checking.running import judge
from autograder.classroom.export import export
from autograder.classroom.grade import grade
from autograder.classroom.pages.feedback import write_feedback
from autograder.grading.code import analyse
from autograder.grading.one_notebook import built_in_master, check_notebook
from autograder.grading.reading import read_notebook
from autograder.grading.repair import rebuild
from autograder.lessons import load_exercises
from autograder.paths import lesson_names
from autograder.proving.report import prove
from tests.classroom import book, feedback_page, gradschool, press, shown_in_formgrader, toggle_flag, words
from tests.notebooks import LESSON

STORED = Path(__file__).parent / "fixtures/0.1.0"
MARKS = {"sim1": ("6.5", "graded"), "sim2": ("19.6", "graded"), "sim3": ("", "unreadable"), "sim4": ("", "missing")}

pytestmark = pytest.mark.usefixtures("quick")


def marks(course):
    return {row["student_id"]: (row["score"], row["status"]) for row in csv.DictReader(io.StringIO(export(course)))}


def test_a_part_solved_notebook_keeps_its_score():
    lesson, result = check_notebook(STORED / "part-solved.ipynb")
    assert (lesson, result.score, result.max_score, result.status) == (LESSON, 5, 22, "graded")
    assert result.tests[0].verdict.mistake.slug == "stale-gradients"


@pytest.mark.parametrize("lesson", lesson_names()[:8])
def test_each_first_edition_notebook_finds_its_exercises_and_imports(tmp_path, lesson):
    shutil.unpack_archive(STORED / "started-folder.zip", tmp_path)
    old, master = read_notebook(tmp_path / lesson / f"{lesson}.ipynb"), built_in_master(lesson)
    now = {cell.grade_id: analyse(cell.blank.source).parameters for cell in master.cells if cell.role == "answer"}
    assert {cell.grade_id: analyse(cell.source).parameters for cell in old.cells if cell.grade_id in now} == now
    assert old.points == {id_in(cell.check): cell.points for cell in master.tests}
    rebuilt = rebuild(master, old.cells)
    assert (rebuilt.repairs, rebuilt.doubts, [slot for slot in rebuilt.slots if not slot.master]) == ([], [], [])
    for cell in old.cells:
        for line in re.findall(r"^from autograder.*", cell.source, re.MULTILINE):
            exec(line, {})


def test_an_instructors_own_checks_are_proved_and_get_the_inputs_that_they_had(tmp_path):
    shutil.unpack_archive(STORED / "own-lesson.zip", tmp_path)
    assert prove([tmp_path / "solutions/09_sums"])
    (exercise,) = load_exercises("09_sums", tmp_path / "solutions/09_sums").values()
    exercise.case("another")(exercise.cases[0].run)
    given = []
    judge("09_sums", exercise, {"row_sums": lambda x: given.append(x) or x.sum(1)}, 0)
    assert [x.is_contiguous() for x in given[:2]] == [True, True]
    assert (given[0].shape, round(given[0].sum().item(), 3)) == ((5, 2), -1.736)


def test_a_courses_copy_of_a_lesson_still_passes_its_proof(tmp_path):
    shutil.unpack_archive(STORED / "graded-course.zip", tmp_path)
    assert prove([tmp_path / "solutions" / LESSON], only="train_epoch")


def test_a_graded_course_keeps_its_marks_and_can_be_graded_again(tmp_path):
    shutil.unpack_archive(STORED / "graded-course.zip", tmp_path)
    assert marks(tmp_path) == MARKS
    write_feedback(tmp_path, LESSON)
    page = (tmp_path / "feedback/sim1" / LESSON / f"{LESSON}.html").read_text(encoding="utf-8")
    assert all(words in page for words in ("Old gradients leaked", "Say why.", "My own cell"))
    grade(tmp_path, LESSON, force=True)
    assert marks(tmp_path) == MARKS


def test_a_graded_course_gains_the_lessons_that_it_lacks_and_keeps_all_else(tmp_path, monkeypatch):
    monkeypatch.setattr("autograder.classroom.new_course.lesson_names", lambda: [LESSON, "04_gather", "09_precision"])
    shutil.unpack_archive(STORED / "graded-course.zip", tmp_path)
    with book(tmp_path) as gradebook:  # Its folders were deleted on purpose.
        gradebook.add_assignment("04_gather")
    before = {path: path.read_bytes() for path in tmp_path.glob("*/**/*") if path.is_file()}
    assert gradschool(tmp_path, "init").stdout.startswith("Added 09_precision.")
    assert {path: path.read_bytes() for path in before} == before
    assert marks(tmp_path) == MARKS
    assert "9. Devices" in (tmp_path / "notebooks/contents.ipynb").read_text(encoding="utf-8")
    with book(tmp_path) as gradebook:
        assert gradebook.find_assignment("09_precision").max_score == 24 + 2


def test_a_stored_course_gets_our_grader_by_formgraders_buttons(tmp_path):
    shutil.unpack_archive(STORED / "graded-course.zip", tmp_path)
    for student in ("sim1", "sim2", "sim3"):
        press(tmp_path, "autograde", student)
    press(tmp_path, "generate_feedback")
    assert marks(tmp_path) == MARKS
    assert shown_in_formgrader(tmp_path) == {"sim1": 6.5, "sim2": 19.6, "sim3": None}
    assert "Say why." in words(feedback_page(tmp_path, "sim1"))


def test_a_stored_course_keeps_its_extensions_and_doubts(tmp_path):
    shutil.unpack_archive(STORED / "course-with-doubts.zip", tmp_path)
    expected = {
        "extended": ("22", "graded"),
        "resubmitted": ("21.5", "needs_review"),
        "twice": ("22", "needs_review"),
        "unflagged": ("22", "graded"),
        "waiting": ("", "missing"),
    }
    press(tmp_path, "generate_assignment")  # It reads the course's configuration, as Formgrader does when it starts.
    with book(tmp_path) as gradebook:
        gradebook.update_or_create_assignment(LESSON, duedate="2026-01-29T12:00 +0000")
    assert marks(tmp_path) == expected
    dates = gradschool(tmp_path, "due", LESSON).stdout
    assert "extended has until Fri 06 Feb 2026, 12:00 UTC." in dates and "waiting has until Sat 07 Feb" in dates
    grade(tmp_path, LESSON, force=True)
    assert marks(tmp_path) == expected
    assert toggle_flag(tmp_path, "resubmitted")
    assert marks(tmp_path)["resubmitted"] == ("21.5", "graded")
