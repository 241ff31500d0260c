"""What a second run of `gradschool grade` keeps, replaces and refuses."""

import csv
import io
import json
from pathlib import Path

import pytest
from nbgrader.api import Gradebook

from autograder.checking.verdict import Verdict
from autograder.classroom.export import export, export_to
from autograder.classroom.grade import grade
from autograder.errors import UserError
from autograder.files import write_atomically
from autograder.grading import fingerprint, whole_class
from autograder.grading.assignment import load_assignment
from autograder.grading.course import Course
from autograder.grading.gradebook import open_gradebook
from autograder.grading.job import Limits, Settings
from autograder.grading.lesson_book import LessonBook
from autograder.grading.one_notebook import built_in_master
from autograder.grading.result import Result
from autograder.grading.result import TestResult as OneTest
from autograder.grading.review import Review
from autograder.lms.writers import as_csv
from tests.notebooks import FULL, LESSON, NEVER_CLEARS, add, cell_of, code, hand_in, markdown, run, save, solved

pytestmark = pytest.mark.usefixtures("quick")


def book(course):
    return Gradebook(f"sqlite:///{course}/gradebook.db")


def exported(course):
    return {row["student_id"]: row for row in csv.DictReader(io.StringIO(export(course)))}


def configure(course, line):
    with (course / "nbgrader_config.py").open("a") as config:
        config.write(line + "\n")


def mark_by_hand(course, student):
    with book(course) as gradebook:
        written = gradebook.find_grade("none_or_zeros", LESSON, LESSON, student)
        written.manual_score, written.needs_manual_grade = 1.5, False
        gradebook.find_comment("none_or_zeros", LESSON, LESSON, student).manual_comment = "Nearly."
        gradebook.db.commit()


def test_only_what_changed_is_graded_again(course, capsys, monkeypatch):
    def unchanged(**options):
        grade(course, LESSON, **options)
        return int(capsys.readouterr().out.partition("last run: ")[2][0])

    hand_in(course, "ada", solved(train_step=NEVER_CLEARS))
    hand_in(course, "bo", solved())
    assert [unchanged(), unchanged()] == [0, 2]
    hand_in(course, "ada", solved())
    assert unchanged() == 1
    assert exported(course)["ada"]["score"] == str(FULL)
    assert unchanged(force=True) == 0
    save(course / "notebooks" / LESSON / "data.txt", b"The lesson has changed.")
    assert unchanged() == 0
    monkeypatch.setattr(fingerprint, "installation", lambda lesson: "other checks")
    assert unchanged() == 0


def test_a_changed_helper_file_is_other_work(tmp_path):
    first, second = (fingerprint.of_submission(save(tmp_path / "mine.py", text).parent) for text in (b"1", b"2"))
    assert first != second


def test_a_result_does_not_hold_for_other_limits():
    master = built_in_master(LESSON)
    assert len({fingerprint.of_lesson([master], Settings(LESSON, Limits(cell_seconds=n))) for n in (30, 99)}) == 2


def test_scores_are_not_stored_without_their_explanation(course, monkeypatch):
    monkeypatch.setattr("autograder.grading.gradebook.encode", lambda result: 1 / 0)
    with open_gradebook(Course(course)) as gradebook, pytest.raises(ZeroDivisionError):
        LessonBook(gradebook, load_assignment(Course(course), LESSON)).commit("ada", Result("graded"), Review())
    with book(course) as gradebook:
        assert gradebook.assignment_submissions(LESSON) == []


def test_a_write_that_fails_leaves_the_old_file(tmp_path, monkeypatch):
    def fills_the_disk(path, content):
        path.write_text("half")
        raise OSError(28, "No space left on device")

    path = save(tmp_path / "work.ipynb", b"old")
    monkeypatch.setattr(Path, "write_bytes", fills_the_disk)
    with pytest.raises(OSError, match="No space"):
        write_atomically(path, b"new")
    assert path.read_bytes() == b"old"


def test_manual_marks_and_comments_survive(course):
    hand_in(course, "ada", solved())
    grade(course, LESSON)
    mark_by_hand(course, "ada")
    with book(course) as gradebook:
        gradebook.find_grade("train_step_test", LESSON, LESSON, "ada").extra_credit = 0.25
        gradebook.db.commit()
    hand_in(course, "ada", solved(train_step=NEVER_CLEARS))
    grade(course, LESSON)
    row = exported(course)["ada"]
    assert (row["score"], row["awaiting_manual_mark"]) == (str(FULL - 2 + 1.5 + 0.25), "0")
    with book(course) as gradebook:
        assert gradebook.find_comment("none_or_zeros", LESSON, LESSON, "ada").comment == "Nearly."


def test_export_replaces_a_table_but_not_the_gradebook(course):
    hand_in(course, "ada", solved())
    grade(course, LESSON)
    with pytest.raises(UserError, match="not a CSV file"):
        export_to(course / "gradebook.db", course)
    (course / "marks.csv").write_text("old")
    export_to(course / "marks.csv", course)
    assert f"{LESSON},{FULL}," in (course / "marks.csv").read_text()


def test_a_result_is_not_current_once_nbgrader_has_replaced_its_scores(course):
    result = Result(
        "graded", [OneTest("train_step_test", "train_step", 2, 2, Verdict("key", "passed"))], fingerprint="f"
    )
    with open_gradebook(Course(course)) as gradebook:
        lesson = LessonBook(gradebook, load_assignment(Course(course), LESSON))
        lesson.commit("ada", result, Review())
        assert lesson.result("ada") == result
        gradebook.find_grade("train_step_test", LESSON, LESSON, "ada").auto_score = 0
        gradebook.db.commit()
        assert lesson.result("ada") is None


def test_a_damaged_resubmission_does_not_keep_the_old_score(course):
    hand_in(course, "ada", solved())
    grade(course, LESSON)
    mark_by_hand(course, "ada")
    hand_in(course, "ada", b"{")
    grade(course, LESSON)
    assert [exported(course)["ada"][column] for column in ("score", "status")] == ["", "unreadable"]
    with book(course) as gradebook:
        assert gradebook.find_submission(LESSON, "ada").score == 1.5


def test_export_lists_everybody_and_keeps_names_as_text(course):
    with book(course) as gradebook:
        gradebook.add_student("007", last_name="King, Jr.", first_name="=1+1", email="king@x.edu")
        gradebook.add_student("008", email="king@x.edu")
    grade(course, LESSON)
    hand_in(course, "late", solved())
    rows = exported(course)
    assert [rows["007"][c] for c in ("last_name", "first_name", "score", "status")] == [
        "King, Jr.",
        "'=1+1",
        "",
        "missing",
    ]
    assert (rows["late"]["score"], rows["late"]["status"]) == ("", "not_graded")
    with book(course) as gradebook:
        gradebook.add_student("late", email="late@x.edu")
    with pytest.raises(UserError, match="007 and 008 have the same email"):
        export(course, "moodle")


def test_no_text_is_exported_as_a_formula():
    assert as_csv([["=a", "+a", "-a", "@a", " =a", "a-b", -1.0]]) == "'=a,'+a,'-a,'@a,' =a,a-b,-1\r\n"


def test_a_lesson_whose_own_solution_fails_is_reported_and_charged_to_nobody(course, capsys):
    path = course / "solutions" / LESSON / f"{LESSON}.ipynb"
    source = json.loads(path.read_bytes())
    cell_of(source, "setup_1")["source"] = "import a_library_that_is_not_installed"
    save(path, source)
    hand_in(course, "ada", solved())
    result = grade(course, LESSON)["ada"]
    assert "Your own solution fails" in capsys.readouterr().err
    assert result.status == "needs_review"
    assert len(result.problems) == sum(not test.score for test in result.tests) > 0


def test_a_second_grader_is_refused(course):
    with Course(course).locked():
        assert "Another gradschool command" in run("gradschool", "grade", LESSON, cwd=course, status=2).stderr


def test_the_instructor_is_warned_when_there_is_no_isolation(course, capsys):
    configure(course, "c.Grading.isolate = False")
    hand_in(course, "ada", solved())
    assert grade(course, LESSON)["ada"].score == FULL
    assert "NOT isolated" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("c.Grading.seconds = 3", "there is no c.Grading.seconds"),
        ("c.Grading.processes = 'many'", "processes"),
        ("c.Grading.cell_seconds = 0", "cell_seconds"),
        ("c.Grading(", "has an error"),
    ],
)
def test_a_wrong_setting_is_named(course, line, cause):
    configure(course, line)
    with pytest.raises(UserError, match=cause):
        grade(course, LESSON)


def test_a_bad_timestamp_is_flagged_until_it_is_corrected(course):
    stamp = save(hand_in(course, "ada", solved()).with_name("timestamp.txt"), b"last Friday")
    assert grade(course, LESSON)["ada"].status == "needs_review"
    with book(course) as gradebook:
        assert gradebook.find_submission_notebook(LESSON, LESSON, "ada").flagged
    save(stamp, b"2026-01-30 23:59:00 UTC")
    assert grade(course, LESSON)["ada"].status == "graded"


def test_an_instructors_plain_test_cell_counts_only_if_it_runs_to_its_end(course, quick):
    path = course / "solutions" / LESSON / f"{LESSON}.ipynb"
    grading = {"grade": True, "grade_id": "doc", "locked": True, "points": 4, "schema_version": 3, "solution": False}
    test = code("assert train_step.__name__ == 'train_step'\n1 if train_step.__doc__ else 40")
    save(path, add(json.loads(path.read_bytes()), test | {"id": "doc", "metadata": {"nbgrader": grading}}))
    run("nbgrader", "generate_assignment", LESSON, "--force", cwd=course)
    hand_in(course, "full", solved())
    hand_in(course, "part", add(solved(), "train_step.__doc__ = 'x'"))
    hand_in(course, "none", add(solved(), "train_step.__name__ = 'x'"))
    results = grade(course, LESSON)
    assert [results[student].score - FULL for student in ("full", "part", "none")] == [4, 1, 0]
    assert [results[student].status for student in ("full", "part")] == ["needs_review", "graded"]


def test_a_folder_that_cannot_be_listed_does_not_stop_the_class(course, monkeypatch):
    locked = hand_in(course, "ada", solved()).parent
    hand_in(course, "bo", solved())
    real = Path.iterdir

    def iterdir(folder):
        if folder == locked:
            raise PermissionError(13, "Permission denied", str(folder))
        return real(folder)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "iterdir", iterdir)
        grade(course, LESSON)
        assert [row["status"] for row in exported(course).values()] == ["unreadable", "graded"]
    assert grade(course, LESSON)["ada"].score == FULL


@pytest.mark.parametrize(("limit", "value"), [("_MOST_AHEAD", 2), ("_MOST_BYTES_AHEAD", 150_000)])
def test_only_a_few_submissions_are_read_before_grading_starts(course, monkeypatch, limit, value):
    picture = markdown("![](attachment:a.png)") | {"attachments": {"a.png": {"image/png": "A" * 100_000}}}
    for student in ("ada", "bo", "cy"):
        hand_in(course, student, add(solved(), picture, after="train_step"))
    held, own_grade = [], whole_class.ClassRun.grade

    def noted(run, *arguments, **options):
        held.extend(run._ahead)
        own_grade(run, *arguments, **options)
        assert not run._ahead

    monkeypatch.setattr(whole_class, limit, value)
    monkeypatch.setattr(whole_class.ClassRun, "grade", noted)
    assert [result.score for result in grade(course, LESSON).values()] == [FULL] * 3
    assert held == ["ada", "bo"]
