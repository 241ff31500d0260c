"""Doubts are settled by a person, no mark is lost or impossible, and a regrade says what it changed."""

import json
import shutil

import pytest

from tests.classroom import (
    NOTEBOOK,
    book,
    configure,
    feedback_page,
    gradschool,
    mark_by_hand,
    marks,
    nbgraders_export,
    press,
    shown_in_formgrader,
    standing,
    toggle_flag,
    words,
)
from tests.messy import stripped
from tests.notebooks import (
    LESSON,
    NEVER_CLEARS,
    RIGHT,
    add,
    cell_of,
    hand_in,
    right_after,
    save,
    solved,
    with_a_copy,
)

pytestmark = pytest.mark.usefixtures("quick")


def grade(course, *options):
    return gradschool(course, "grade", LESSON, *options).stdout


def review(course, *options):
    return gradschool(course, "review", LESSON, *options).stdout


def is_flagged(course, student):
    with book(course) as gradebook:
        return gradebook.find_submission_notebook(LESSON, LESSON, student).flagged


def rebuild(course, grade_id, points=None, more=""):
    path = course / "solutions" / LESSON / NOTEBOOK
    source = json.loads(path.read_bytes())
    cell = cell_of(source, grade_id)
    cell["source"] = "".join(cell["source"]) + more
    cell["metadata"]["nbgrader"] |= {} if points is None else {"points": points}
    save(path, source)
    press(course, "generate_assignment")


@pytest.mark.parametrize("settle", [lambda course: toggle_flag(course, "ada"), lambda c: review(c, "--accept", "ada")])
def test_a_doubt_is_settled_until_the_work_changes(course, settle):
    for student in ("ada", "bo"):
        hand_in(course, student, with_a_copy())
    grade(course)
    listed = review(course)
    assert listed.count("Copies of the cell `train_step`") == 2 and f"submitted/ada/{LESSON}" in listed
    settle(course)
    for options in [None, [], ["--force"]]:
        if options is not None:
            grade(course, *options)
        assert (standing(course, "ada"), is_flagged(course, "ada")) == (("22", "graded"), False)
        assert (standing(course, "bo"), is_flagged(course, "bo")) == (("22", "needs_review"), True)
    assert "ada" not in review(course)
    hand_in(course, "ada", add(with_a_copy(), "print('again')"))
    grade(course)
    assert (standing(course, "ada"), is_flagged(course, "ada")) == (("22", "needs_review"), True)


def test_no_regrade_settles_manual_marks_on_earlier_work(course):
    students = ["ada", "bo", "cy"]
    for student in students:
        hand_in(course, student, solved())
    grade(course)
    for student in students:
        mark_by_hand(course, student, None if student == "cy" else 1.5)
        hand_in(course, student, solved(none_or_zeros="I do not know."))
    grade(course)
    configure(course, "c.Grading.cell_seconds = 31")
    grade(course)
    grade(course, "--force")
    press(course, "autograde", "ada")
    assert [row["status"] for row in marks(course).values()] == ["needs_review", "needs_review", "graded"]
    assert "given to earlier work" in review(course, "--accept", "ada")
    assert [standing(course, "ada"), standing(course, "bo")] == [("23.5", "graded"), ("23.5", "needs_review")]
    assert [is_flagged(course, student) for student in students] == [False, True, False]


def test_an_instructors_own_flag_is_left_alone(course):
    hand_in(course, "ada", solved())
    grade(course)
    toggle_flag(course, "ada")
    for notebook in (with_a_copy(), solved()):
        hand_in(course, "ada", notebook)
        grade(course)
    assert (standing(course, "ada"), is_flagged(course, "ada")) == (("22", "graded"), True)
    assert "'zed' is not the id" in gradschool(course, "review", LESSON, "--accept", "zed", status=2).output


def test_work_that_is_filed_away_keeps_its_marks_times_and_doubts(course):
    configure(course, "c.Grading.late_percent_per_day = 10")
    gradschool(course, "due", LESSON, "2026-01-30 12:00 UTC")
    save(hand_in(course, "ada", with_a_copy()).with_name("timestamp.txt"), b"2026-01-30 08:00:00 -0500")
    save(course / "submitted/ada" / LESSON / "submission_secret.txt", b"hers")
    hand_in(course, "cut", b"{")
    grade(course)
    notebook = (course / "autograded/ada" / LESSON / NOTEBOOK).read_bytes()
    (course / "submitted").rename(course / "filed")
    hand_in(course, "late", solved())
    assert "kept with their marks: 2" in grade(course, "--force")
    assert [standing(course, student) for student in ("ada", "cut", "late")] == [
        ("19.6", "needs_review"),
        ("", "unreadable"),
        ("22", "graded"),
    ]
    assert (course / "autograded/ada" / LESSON / NOTEBOOK).read_bytes() == notebook
    gradschool(course, "feedback", LESSON)
    assert feedback_page(course, "ada").with_name("submission_secret.txt").read_text() == "hers"

    rebuild(course, "train_step_test", points=8)
    assert "ada: `train_step` from 2 to 8" in grade(course)
    assert (standing(course, "ada"), shown_in_formgrader(course)["ada"]) == (("25", "needs_review"), 25)


def test_a_manual_mark_above_lowered_points_is_a_doubt_and_is_kept(course):
    rebuild(course, "none_or_zeros", points=5)
    for student in ("ada", "bo"):
        hand_in(course, student, solved())
    grade(course)
    for student in ("ada", "bo"):
        mark_by_hand(course, student, 5)
    rebuild(course, "none_or_zeros", points=2)
    grade(course)
    assert (standing(course, "ada"), nbgraders_export(course)["ada"]["score"]) == (("24", "needs_review"), "24.0")
    assert "manual mark of 5, but is worth 2" in review(course, "--accept", "ada")
    mark_by_hand(course, "bo", 2)
    assert [standing(course, "ada"), standing(course, "bo")] == [("27", "graded"), ("24", "graded")]
    gradschool(course, "feedback", LESSON)
    assert "+3extra credit" in words(feedback_page(course, "ada"))


@pytest.mark.parametrize("mistyped", ["2027-01-30 12:00 UTC", "none"])
def test_an_extension_outlives_a_mistyped_date(course, mistyped):
    configure(course, "c.Grading.late_percent_per_day = 10")
    save(hand_in(course, "ada", solved()).with_name("timestamp.txt"), b"2026-02-01 00:00:00 UTC")
    gradschool(course, "due", LESSON, "2026-01-30 12:00 UTC")
    gradschool(course, "due", LESSON, "2026-02-06 12:00 UTC", "--student", "ada")
    grade(course)
    assert "This is kept" in gradschool(course, "due", LESSON, mistyped).stdout
    assert "ada has until Fri 06 Feb" in gradschool(course, "due", LESSON, "2026-01-30 12:00 UTC").stdout
    assert (standing(course, "ada"), shown_in_formgrader(course)) == (("22", "graded"), {"ada": 22})


def test_mending_a_set_up_cell_helps_everyone_who_has_the_old_one(course):
    rebuild(course, "setup_1", more="\ndef helper(): return 1 / 0")
    given = cell_of(json.loads((course / "notebooks" / LESSON / NOTEBOOK).read_bytes()), "setup_1")

    def work(answer=None, more=""):
        notebook = solved(train_step=answer or right_after("helper()"))
        cell_of(notebook, "setup_1").update(given | {"source": "".join(given["source"]) + more})
        return notebook

    hand_in(course, "alone", work())
    hand_in(course, "edited", work(more="\nimport math"))
    hand_in(course, "stripped", stripped(work()))
    hand_in(course, "wrong", work(NEVER_CLEARS, more="\nimport math"))
    rebuild(course, "setup_1", more="\ndef helper(): return 1")
    grade(course)
    assert [(row["score"], row["status"]) for row in marks(course).values()] == [
        *[("22", "graded")] * 3,
        ("20", "graded"),
    ]


@pytest.mark.parametrize("place", ["train_step", "train_step_test"])
def test_feedback_shows_the_code_that_earned_the_points_and_no_note_for_staff(course, place):
    copy = cell_of(solved(), "train_step") | {"source": NEVER_CLEARS, "id": "copy"}
    hand_in(course, "ada", add(solved(train_step=RIGHT), copy, after=place))
    grade(course)
    gradschool(course, "feedback", LESSON)
    page = words(feedback_page(course, "ada"))
    assert f"✓ train_step2 / 2 {' '.join(RIGHT.split())} ✓ train_step · 4 of 4" in page
    assert f"which was not counted{' '.join(NEVER_CLEARS.split())}" in page
    assert "should count" not in page and "was given the points" not in page


def test_the_report_leads_with_the_commonest_failure_though_it_has_no_name(course):
    for student in ("ada", "bo"):
        hand_in(course, student, solved(train_step=right_after(f"raise KeyError('{student}')")))
    hand_in(course, "cy", solved(train_step=NEVER_CLEARS))
    grade(course)
    gradschool(course, "report", LESSON)
    page = words(course / "reports" / f"{LESSON}.html")
    assert 0 < page.index("2 67% train_step fails the case") < page.index("1 33% Old gradients")


def test_a_regrade_says_what_it_changed_and_a_dry_run_stores_nothing(course):
    for student in ("ada", "bo", "cy"):
        hand_in(course, student, solved())
    assert "changed" not in grade(course).replace("Unchanged", "")
    for student, notebook in {"ada": solved(train_step=NEVER_CLEARS), "bo": b"{", "new": solved()}.items():
        hand_in(course, student, notebook)
    before = shutil.copytree(course, course.with_name("before"))
    planned = grade(course, "--dry-run")
    changes = [
        "ada: `train_step` from 2 to 0. Automatic points: from 22 to 20.",
        "bo: from 22 to no mark (unreadable).",
        "new: from no mark to 22.",
    ]
    assert [line.strip() for line in planned.splitlines()[-3:]] == changes

    def files(folder):
        return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}

    assert files(course) == files(before)
    assert changes[0] in grade(course, "--student", "ada")
    assert [row["status"] for row in marks(course).values()] == ["graded", "not_graded", "graded", "not_graded"]
    assert "'zed' is not the id" in gradschool(course, "grade", LESSON, "--student", "zed", status=2).output
