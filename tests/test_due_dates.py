import shutil
from datetime import datetime, timedelta

import pytest

from autograder.errors import UserError
from autograder.times import find_zone, parse_time, show_time
from tests.classroom import book, configure, enrol, gradschool, mark_by_hand, marks
from tests.notebooks import LESSON, hand_in, save, solved


@pytest.mark.parametrize(
    ("written", "utc"),
    [
        ("2026-01-30 23:59:00 -0500", "2026-01-31 04:59:00"),
        ("2026-01-30T23:59+05:30", "2026-01-30 18:29:00"),
        ("2026-01-30 11:59 PM America/New_York", "2026-01-31 04:59:00"),
        ("2026-07-30 11:59pm America/New_York", "2026-07-31 03:59:00"),
        ("2026-01-30 09:00 America/Anchorage", "2026-01-30 18:00:00"),
        ("Friday, 30 January 2026, 12:05 AM UTC", "2026-01-30 00:05:00"),
        ("Fri 30 Jan 2026, 23:59 UTC.", "2026-01-30 23:59:00"),
        ("Jan 30 2026 11:59 PM UTC", "2026-01-30 23:59:00"),
        ("January 30th, 2026 at 5pm Europe/Berlin", "2026-01-30 16:00:00"),
        ("2026/01/30 23:59 UTC+9", "2026-01-30 14:59:00"),
        ("2026-02-03 23:59 GMT-5", "2026-02-04 04:59:00"),
        ("2026-01-30 23:59 AoE", "2026-01-31 11:59:00"),
        ("1/30/2026 23:10:00 Z", "2026-01-30 23:10:00"),
        ("30.01.2026 23:10 UTC+5:30", "2026-01-30 17:40:00"),
        ("Wed 3/4/2026 10:00 UTC", "2026-03-04 10:00:00"),
        ("2026-01-30 23:10:00.123456000 -08:00", "2026-01-31 07:10:00.123456"),
    ],
)
def test_a_time_is_read_correctly(written, utc):
    assert str(parse_time(written, None)) == utc


@pytest.mark.parametrize(
    ("written", "cause"),
    [
        ("2026-01-30 23:59 America/New_Yrok", "New_Yrok"),
        ("2026-01-30 23:59 CST", "CST"),
        ("2026-01-30 23:59", "no time zone"),
        ("3/4/2026 23:59 UTC", "could be 4 March 2026 or 3 April 2026"),
        ("Jan 30 23:59 UTC", "not a day and a time"),
        ("Thu 30 Jan 2026 23:59 UTC", "is a Friday"),
        ("2026-02-30 23:59 UTC", "not a day and a time"),
        ("2026-01-30", "not a day and a time"),
        ("2026-11-01 01:30 America/New_York", "clocks change"),
        ("2026-03-08 02:30 America/New_York", "clocks change"),
    ],
)
def test_a_doubtful_time_is_refused_by_name(written, cause):
    with pytest.raises(UserError, match=cause):
        parse_time(written, None)


@pytest.mark.parametrize("zone", ["UTC", "America/New_York", "Asia/Dubai", "Asia/Kathmandu", "Europe/London", "UTC+9"])
@pytest.mark.parametrize(
    "moment", [datetime(2026, 1, 3, 4, 59), datetime(2026, 11, 1, 6, 30, 59), datetime(2026, 7, 4)]
)
def test_what_we_print_is_read_back(zone, moment):
    assert parse_time(show_time(moment, find_zone(zone)), find_zone(zone)) == moment


@pytest.fixture(scope="module")
def graded(new_course, warm, tmp_path_factory):
    """Ada has 22 of 24 points, and handed in at noon on the 1st. Bo has handed in nothing."""
    course = shutil.copytree(new_course, tmp_path_factory.mktemp("due") / "ml101")
    enrol(course, "id\nada\nbo\n")
    save(hand_in(course, "ada", solved()).with_name("timestamp.txt"), b"2026-02-01 12:00:00 UTC")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("autograder.classroom.grade.make_launcher", lambda lesson: warm)
        gradschool(course, "grade", LESSON)
    return course


@pytest.fixture
def course(graded, tmp_path):
    return shutil.copytree(graded, tmp_path / "ml101")


def score_after(course, *due):
    """Ada's score, which nbgrader's own gradebook must agree with."""
    gradschool(course, "due", LESSON, *due)
    score = float(marks(course)["ada"]["score"])
    with book(course) as gradebook:
        submission = gradebook.find_submission(LESSON, "ada")
        assert submission.score - (submission.late_submission_penalty or 0) == pytest.approx(score)
    return score


def test_lateness_counts_from_the_end_of_the_grace_period(course):
    configure(course, "c.Grading.late_percent_per_day = 25", "c.Grading.grace_minutes = 15")
    assert score_after(course, "2026-02-01 11:45 UTC") == 22
    assert score_after(course, "2026-02-01 11:44 UTC") == score_after(course, "2026-01-31 11:45 UTC") == 16


def test_the_penalty_follows_the_dates_with_no_grading(course):
    configure(course, "c.Grading.late_percent_per_day = 25")
    assert score_after(course, "2026-02-01 12:00 UTC") == 22
    assert score_after(course, "2026-02-01 11:59:59 UTC") == 16
    assert score_after(course, "2026-01-31 12:00 UTC") == 16
    assert score_after(course, "2026-01-31 11:59 UTC") == 10
    assert score_after(course, "2026-02-01 07:00 America/New_York", "--student", "ada") == 22
    assert score_after(course, "2026-01-01 00:00 UTC") == 22  # Her own date has not moved.
    assert score_after(course, "none", "--student", "ada") == 0
    assert score_after(course, "none") == 22


def test_nbgraders_plugin_and_extensions_are_honoured(course):
    configure(course, 'c.LateSubmissionPlugin.penalty_method = "zero"')
    assert score_after(course, "2026-01-31 12:00 UTC") == 0
    mark_by_hand(course, "ada", 2)
    assert marks(course)["ada"]["score"] == "0"
    with book(course) as gradebook:
        gradebook.grant_extension(LESSON, "ada", days=1)
    assert marks(course)["ada"]["score"] == "24"


def test_an_instructors_own_plugin_is_honoured(course):
    configure(
        course,
        "from nbgrader.plugins import BasePlugin",
        "class Hourly(BasePlugin):",
        "    def late_submission_penalty(self, student_id, score, seconds): return seconds / 3600",
        "c.AssignLatePenalties.plugin_class = Hourly",
    )
    assert score_after(course, "2026-02-01 09:00 UTC") == 19
    configure(course, "c.Grading.late_percent_per_day = 10")
    assert "Remove one" in gradschool(course, "export", status=2).output


def test_an_extension_can_come_before_the_work(course, quick):
    configure(course, "c.Grading.late_percent_per_day = 25")
    gradschool(course, "due", LESSON, "2026-01-30 12:00 UTC")
    gradschool(course, "due", LESSON, "2026-02-02 12:00 UTC", "--student", "bo")
    assert marks(course)["bo"]["status"] == "missing"
    save(hand_in(course, "bo", solved()).with_name("timestamp.txt"), b"2026-02-02 13:00:00 UTC")
    gradschool(course, "grade", LESSON)
    assert marks(course)["bo"]["score"] == "16"
    with book(course) as gradebook:
        submission = gradebook.find_submission(LESSON, "bo")
        assert (submission.extension, submission.late_submission_penalty) == (timedelta(days=3), 6)


@pytest.mark.parametrize(
    ("line", "due", "cause"),
    [
        ("c.Grading.timezone = 'Europe/Pariss'", [], "Europe/Pariss"),
        ("c.Grading.late_percent_per_day = -1", [], "from 0 to 100"),
        ("", ["2026-01-30 12:00 UTC", "--student", "zed"], "'zed' is not the id"),
        ("", ["2026-01-30 12:00 UTC", "--student", "ada"], "no due date to extend"),
    ],
)
def test_a_wrong_setting_or_student_is_named(course, line, due, cause):
    configure(course, line)
    assert cause in gradschool(course, "due", LESSON, *due, status=2).output
