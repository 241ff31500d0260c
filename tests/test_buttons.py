"""nbgrader's commands and Formgrader's buttons give the same marks and pages as ours. The students are simulated."""

import json
import shutil

import pytest
from playwright.sync_api import expect

from tests.browser import browser, formgrader_at  # noqa: F401
from tests.classroom import (
    NOTEBOOK,
    book,
    collect,
    configure,
    enrol,
    feedback_page,
    formgrader,
    gradschool,
    mark_by_hand,
    marks,
    nbgraders_export,
    press,
    shown_in_formgrader,
    standing,
    words,
    zipped,
)
from tests.notebooks import LESSON, NEVER_CLEARS, PEEKS, add, blank, cell_of, hand_in, run, save, solved, with_a_copy

pytestmark = pytest.mark.usefixtures("quick")


def submit(course, student, notebook, time="2026-01-30 12:00:00.000001 UTC", name=NOTEBOOK):
    """As `nbgrader submit` leaves it in the exchange."""
    folder = course / "exchange/ml101/inbound" / f"{student}+{LESSON}+{time}+random"
    save(folder / name, notebook)
    save(folder / "timestamp.txt", time.encode())
    save(folder / "submission_secret.txt", f"{student} {time}".encode())


def move_the_date(course, to):
    """As Formgrader's dialog does."""
    with formgrader(course).gradebook as gradebook:
        gradebook.update_or_create_assignment(LESSON, duedate=f"{to} +0000")


def test_the_buttons_release_our_page_with_nothing_hidden_on_it(course):
    submit(course, "ada", solved(train_step=PEEKS))
    for button in [("collect",), ("autograde", "ada"), ("generate_feedback", "ada"), ("release_feedback", "ada")]:
        press(course, *button)
    (released,) = (course / "exchange/ml101/feedback").glob("*.html")
    page = released.read_text(encoding="utf-8")
    assert "but not on the others" in page
    assert "HIDDEN INPUT" not in page and "hidden=True" not in page
    gradschool(course, "feedback", LESSON)
    assert feedback_page(course, "ada").read_text(encoding="utf-8") == page


def test_autograde_makes_our_repairs_and_changes_nothing_after_grade(course):
    save(course / "submitted/ada" / LESSON / f"{LESSON} (1).ipynb", solved())
    hand_in(course, "bo", add(solved(), cell_of(solved(), "train_step_test")))
    enrol(course, "id\ncy\n")
    collect(course, {"cy.zip": zipped({f"homework/{NOTEBOOK}": solved()})})
    students = ["ada", "bo", "cy"]
    for student in students:
        assert "each one isolated" in press(course, "autograde", student)
        assert standing(course, student) == ("22", "graded")
    gradschool(course, "grade", LESSON, "--force")
    before = (course / "autograded/ada" / LESSON / NOTEBOOK).read_bytes()
    press(course, "autograde", "ada")
    assert (course / "autograded/ada" / LESSON / NOTEBOOK).read_bytes() == before
    assert "Pages written: 3" in gradschool(course, "feedback", LESSON).stdout
    assert shown_in_formgrader(course) == dict.fromkeys(students, 22)


def test_autograde_names_mistakes_and_a_newer_submission_is_not_graded(course):
    hand_in(course, "ada", blank(train_step=NEVER_CLEARS))
    hand_in(course, "bo", solved())
    press(course, "autograde", "ada")
    assert standing(course, "bo") == ("", "not_graded")
    gradschool(course, "report", LESSON)
    report = words(course / "reports" / f"{LESSON}.html")
    assert "Old gradients" in report and "accumulate 0% 0 0 1" in report
    hand_in(course, "ada", solved())
    assert standing(course, "ada") == ("", "not_graded")
    assert (shown_in_formgrader(course)["ada"], nbgraders_export(course)["ada"]["score"]) == (None, "")


def test_a_late_resubmission_has_one_total(course):
    configure(course, "c.Grading.late_percent_per_day = 10")
    move_the_date(course, "2026-01-30T12:00")
    for notebook, time in [(blank(), "2026-01-30 11:00:00.5 UTC"), (solved(), "2026-01-31 14:00:00.5 UTC")]:
        submit(course, "ada", notebook, time)
        press(course, "collect")
        log = press(course, "autograde", "ada")
    assert "17.2 of 24: 22 points, less 4.8 for late work" in log and "`train_step` from 0 to 2" in log
    assert shown_in_formgrader(course) == {"ada": 17.2}
    press(course, "generate_feedback")
    assert "17.2 / 24" in words(feedback_page(course, "ada"))
    assert (standing(course, "ada")[0], nbgraders_export(course)["ada"]["score"]) == ("17.2", "17.2")


def test_a_date_moved_in_formgrader_moves_the_penalty_and_no_extension(course):
    configure(course, "c.Grading.late_percent_per_day = 10")
    move_the_date(course, "2026-02-02T12:00")
    for student in ("ada", "bo", "cy"):
        save(hand_in(course, student, solved()).with_name("timestamp.txt"), b"2026-02-05 00:00:00 UTC")
    gradschool(course, "grade", LESSON)
    gradschool(course, "due", LESSON, "2026-02-06 12:00 UTC", "--student", "bo")
    with book(course) as gradebook:
        gradebook.grant_extension(LESSON, "cy", days=2)
    move_the_date(course, "2026-01-30T12:00")
    press(course, "generate_feedback")
    assert shown_in_formgrader(course) == {"ada": 7.6, "bo": 22, "cy": 19.6}
    assert "7.6 / 24" in words(feedback_page(course, "ada"))
    assert "It was due on Wed 04 Feb 2026, 12:00 UTC" in words(feedback_page(course, "cy"))


@pytest.mark.parametrize(
    ("zone", "due", "written", "score"),
    [
        ("America/New_York", "2026-01-30 23:59", "2026-01-31 00:30:00.000001 EST", 19.6),
        ("America/New_York", "2026-07-30 23:59", "2026-07-31 00:30:00.000001 EDT", 19.6),
        ("America/New_York", "2026-07-30 23:59", "2026-07-30 23:30:00.000001 EDT", 22),
        ("Asia/Shanghai", "2026-01-30 23:59", "2026-01-30 23:30:00.000001 CST", 22),
    ],
)
def test_the_exchanges_own_zone_is_understood(course, zone, due, written, score):
    configure(course, f"c.Exchange.timezone = {zone!r}", "c.Grading.late_percent_per_day = 10")
    gradschool(course, "due", LESSON, f"{due} {zone}")
    submit(course, "ada", solved(), written)
    press(course, "collect")
    press(course, "autograde", "ada")
    assert (standing(course, "ada"), shown_in_formgrader(course)) == ((str(score), "graded"), {"ada": score})


def test_a_late_policy_for_the_whole_site_counts_by_our_door_too(course, tmp_path, monkeypatch):
    save(tmp_path / "site/nbgrader_config.py", b"c.LateSubmissionPlugin.penalty_method = 'zero'")
    monkeypatch.setenv("JUPYTER_CONFIG_DIR", str(tmp_path / "site"))
    move_the_date(course, "2026-01-30T12:00")
    save(hand_in(course, "ada", solved()).with_name("timestamp.txt"), b"2026-02-05 00:00:00 UTC")
    gradschool(course, "grade", LESSON)
    assert standing(course, "ada") == ("0", "graded")


def test_nbgraders_commands_grade_the_class_and_keep_its_settings_and_hooks(course):
    configure(
        course,
        "c.CourseDirectory.student_id_exclude = 'tutor'",
        "c.Autograde.post_convert_hook = lambda notebooks, **_: print('HOOK', notebooks[0].split('/')[-3])",
    )
    enrol(course, 'id,last\nada,"King, Jr."\nnobody,Li\n')
    for student, notebook in {"ada": solved(), "cut": b"{", "tutor": solved()}.items():
        hand_in(course, student, notebook)
    save(course / "submitted/deep" / LESSON / "work" / NOTEBOOK, solved())
    done = run("nbgrader", "autograde", LESSON, cwd=course)
    assert "cut: unreadable" in done.stderr and "HOOK ada" in done.stdout
    mark_by_hand(course, "ada", 1.5)
    run("nbgrader", "export", cwd=course)
    rows = nbgraders_export(course)
    assert {name: row["score"] for name, row in rows.items()} == {
        **{"ada": "23.5", "deep": "22.0", "nobody": "0.0"},
        **{"cut": "", "tutor": ""},
    }
    assert rows["ada"]["last_name"] == "King, Jr."
    press(course, "generate_feedback", "cut")
    assert "could not be read" in words(feedback_page(course, "cut"))
    assert not feedback_page(course, "ada").exists()


def test_what_stops_our_grader_is_shown_in_formgrader(course):
    hand_in(course, "ada", solved())
    done = formgrader(course).autograde(LESSON, "ada", create=False)
    assert not done["success"] and "Not in the gradebook: ada" in done["log"]


def test_a_lost_autograded_notebook_does_not_stop_the_feedback(course):
    for student in ("ada", "bo"):
        hand_in(course, student, solved())
    gradschool(course, "grade", LESSON)
    shutil.rmtree(course / "autograded/ada")
    assert "is missing or damaged" in gradschool(course, "feedback", LESSON).stdout
    assert all("22 / 24" in words(feedback_page(course, student)) for student in ("ada", "bo"))


def test_a_week_with_formgraders_buttons_alone(course, formgrader_at):  # noqa: F811
    configure(course, "c.Grading.late_percent_per_day = 10")
    page, address = formgrader_at(course)

    def click(row, button, outcome="success"):
        page.locator("tr", has_text=row).locator(f"td.{button} a").click()
        said = page.locator(f"#{outcome}-modal").inner_text()
        page.reload()
        return said

    def set_the_date(to):
        page.goto(f"{address}/manage_assignments")
        page.locator("tr", has_text=LESSON).locator("td.edit a").click()
        page.locator("input.modal-duedate").fill(to)
        with page.expect_response(lambda response: response.request.method == "PUT" and response.ok):
            page.locator("button.save").click()
        page.reload()

    set_the_date("2026-01-29T12:00")
    click(LESSON, "assign")
    click(LESSON, "release")
    submit(course, "renamed", solved(train_step=NEVER_CLEARS), name=f"{LESSON} (1).ipynb")
    submit(course, "twice", with_a_copy(), "2026-01-31 14:00:00.000001 UTC")
    submit(course, "cut", json.dumps(solved()).encode()[:2000])
    set_the_date("2026-01-30T13:00")
    click(LESSON, "collect")

    page.goto(f"{address}/manage_submissions/{LESSON}")
    said = {student: click(student, "autograde") for student in ("renamed", "twice", "cut")}
    assert "cut short" in said["cut"] and "hold different answers" in said["twice"]
    expect(page.locator("td.score")).to_have_text(["", "20 / 24", "22 / 24"])

    with book(course) as gradebook:
        page.goto(f"{address}/submissions/{gradebook.find_submission_notebook(LESSON, LESSON, 'twice').id}/")
    expect(page.locator("body")).to_contain_text("17.2 of 24: 22 points, less 4.8 for late work")
    expect(page.locator("body")).to_contain_text("Doubt: Copies of the cell")
    expect(page.locator("input#accumulate_test")).to_have_attribute("placeholder", "3", timeout=60_000)
    with page.expect_response(lambda response: response.request.method == "PUT" and response.ok):
        page.locator("input#none_or_zeros").fill("1.5")
        page.locator("input#none_or_zeros").blur()
    with page.expect_response(lambda response: response.url.endswith("/flag") and response.ok):
        page.keyboard.press("Control+Shift+F")
    page.reload()
    expect(page.locator("body")).to_contain_text("18.7 of 24")
    expect(page.locator("body")).not_to_contain_text("Doubt:")

    page.goto(f"{address}/manage_assignments")
    click(LESSON, "generate-feedback")
    click(LESSON, "release-feedback")
    released = " ".join(map(words, (course / "exchange/ml101/feedback").glob("*.html")))
    assert all(text in released for text in ("18.7 / 24", "20 / 24", "Old gradients leaked", "could not be read"))
    assert "hidden=True" not in released
    assert {name: (row["score"], row["status"]) for name, row in marks(course).items()} == {
        "cut": ("", "unreadable"),
        "renamed": ("20", "graded"),
        "twice": ("18.7", "graded"),
    }
