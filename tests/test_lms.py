"""From each LMS's roster and download to the file that goes back, with exact marks. The lesson has 24 points."""

import shutil
import zipfile
from functools import partial

import nbformat
import pytest

from autograder.demo import week
from tests.classroom import (
    NOTEBOOK,
    collect,
    configure,
    enrol,
    exported,
    gradschool,
    mark_by_hand,
    marks,
    write,
    zipped,
)
from tests.notebooks import LESSON, NEVER_CLEARS, blank, solved

pytestmark = pytest.mark.usefixtures("quick")


@pytest.fixture
def course(course):
    configure(course, 'c.Grading.timezone = "America/New_York"', "c.Grading.late_percent_per_day = 10")
    gradschool(course, "due", LESSON, "2026-01-30 23:59")
    return course


def pages_for(course, lms):
    gradschool(course, "feedback", LESSON)
    with zipfile.ZipFile(course / "reports" / f"{LESSON}-feedback-{lms}.zip") as archive:
        return {name: archive.read(name).decode(errors="replace") for name in archive.namelist()}


def test_canvas(course):
    enrol(
        course,
        "Student,ID,SIS User ID,SIS Login ID,Section,Quiz (77),Current Score\n"
        ",,,,,Manual Posting,\n"
        "    Points Possible,,,,,10.00,(read only)\n"
        '"Lee, Ann",101,0042,alee,A,9,90\n'
        '"Lee, Ann",102,0043,alee2,B,8,80\n'
        '"King, Martin, Jr.",103,,mking,A,,\n'
        '"=""=1+1""",104,0045,sum,A,,\n'
        '"Student, Test",105,,9f8e7d,A,,\n',
    )
    download = {
        f"leeann_101_9001_{LESSON}-1.ipynb": solved(),
        f"leeann_LATE_102_9002_{NOTEBOOK}": solved(train_step=NEVER_CLEARS),
        "kingmartinjr_103_9003_work.zip": zipped({f"work/{NOTEBOOK}": blank(), f"__MACOSX/work/._{NOTEBOOK}": b"x"}),
    }
    collect(course, download)
    gradschool(course, "grade", LESSON)
    assert [row["status"] for row in marks(course).values()] == ["graded", "needs_review", "graded", "missing"]
    assert "does not say how late" in marks(course)["alee2"]["notes"]

    collect(course, download, "--worksheet", write(course / "times.csv", "id,submitted\nalee2,2026-01-31 08:00\n"))
    mark_by_hand(course, "alee", 1.5)
    assert exported(course, "canvas") == [
        ["Student", "ID", "SIS User ID", "SIS Login ID", "Section", LESSON],
        ["Points Possible", "", "", "", "", "24"],
        ["Lee, Ann", "101", "0042", "alee", "", "23.5"],
        ["Lee, Ann", "102", "0043", "alee2", "", "17.6"],
        ["King, Jr., Martin", "103", "", "mking", "", "0"],
        ["'=1+1", "104", "0045", "sum", "", ""],
    ]
    pages = pages_for(course, "canvas")
    assert len(pages) == 3
    assert "23.5 / 24" in pages["leeann_101_9001_feedback.ipynb"]
    assert "17.6 / 24" in pages["leeann_102_9002_feedback.ipynb"]
    nbformat.validate(nbformat.reads(pages["leeann_102_9002_feedback.ipynb"], 4))
    assert pages["kingmartinjr_103_9003_feedback.zip"].startswith("PK")


def test_moodle(course):
    enrol(
        course,
        '"First name","Last name","ID number",Institution,Department,"Email address","Course total (Real)"\n'
        "Ann,Lee,007,,,ann@x.edu,-\nAnn,Lee,008,,,ann2@x.edu,-\n"
        '明,李,,,,ming@x.edu,-\n=1+1,"King, Jr.",010,,,king@x.edu,-\n',
    )
    download = {
        f"Ann Lee_52_assignsubmission_file/{NOTEBOOK}": solved(),
        f"Ann Lee_51_assignsubmission_file_/{NOTEBOOK}": solved(train_step=NEVER_CLEARS),
        f"李 明_53_assignsubmission_file_{NOTEBOOK}": solved(),
    }
    assert "could be from 007 or 008" in collect(course, download, status=1)
    assert [path.name for path in (course / "submitted").iterdir()] == ["ming@x.edu"]

    worksheet = write(
        course / "worksheet.csv",
        '\ufeffIdentifier,"Full name","Email address",Status,Grade,"Last modified (submission)"\n'
        'Participant 51,Ann Lee,ann2@x.edu,Submitted,,"Friday, 30 January 2026, 11:59 PM"\n'
        'Participant 52,Ann Lee,ann@x.edu,Submitted,,"Friday, 30 January 2026, 9:00 AM"\n'
        'Participant 53,李 明,ming@x.edu,Submitted,,"Sunday, 1 February 2026, 12:05 AM"\n'
        "Participant 54,King,king@x.edu,No submission,,-\n",
    )
    collect(course, download, "--worksheet", worksheet)
    gradschool(course, "grade", LESSON)
    mark_by_hand(course, "007", 2)
    assert exported(course, "moodle") == [
        ["Email address", "Last Name", "First Name", LESSON],
        ["ann@x.edu", "Lee", "Ann", "24"],
        ["ann2@x.edu", "Lee", "Ann", "20"],
        ["king@x.edu", "King, Jr.", "'=1+1", ""],
        ["ming@x.edu", "李", "明", "17.2"],
    ]
    assert "20 / 24" in pages_for(course, "moodle")["Ann Lee_51_assignsubmission_file_feedback.html"]
    assert "No student has a known Canvas id" in gradschool(course, "export", "--format", "canvas", status=2).output


def test_blackboard(course):
    roster = (
        '"Last Name"\t"First Name"\t"Username"\t"Student ID"\t"Last Access"\t"Availability"\n'
        '"Lee"\t"Ann"\t"ann_lee"\t"1"\t""\t"Yes"\n"Lee"\t"Ann"\t"lee"\t""\t""\t"Yes"\n'
        '"King, Jr."\t"=1+1"\t"king"\t"3"\t""\t"Yes"\n'
    )
    (course / "gc.xls").write_bytes(roster.encode("utf-16"))
    gradschool(course, "roster", "gc.xls")
    download = {
        f"Week_1_ann_lee_attempt_2026-01-29-10-00-00_{NOTEBOOK}": blank(),
        f"Week_1_ann_lee_attempt_2026-01-30-23-58-59_{NOTEBOOK}": solved(),
        "Week_1_ann_lee_attempt_2026-01-30-23-58-59.txt": b"Name: Ann Lee (ann_lee)\r\n",
        "Week_1_ann_lee_attempt_2026-02-03-09-00-00.txt": b"Name: Ann Lee (ann_lee)\r\nComments: is it there?",
        f"Week_1_lee_attempt_2026-01-31-15-30-10_{NOTEBOOK}": solved(train_step=NEVER_CLEARS),
    }
    assert "that of 2026-01-30-23-58-59 counts" in collect(course, download)
    gradschool(course, "grade", LESSON)
    mark_by_hand(course, "lee", 1)
    assert exported(course, "blackboard") == [
        ["Username", "Last Name", "First Name", LESSON],
        ["ann_lee", "Lee", "Ann", "22"],
        ["king", "King, Jr.", "'=1+1", ""],
        ["lee", "Lee", "Ann", "18.6"],
    ]
    assert "18.6 / 24" in pages_for(course, "blackboard")["Week_1_lee_feedback.html"]


def test_the_demo_runs_the_whole_week(new_course, tmp_path, monkeypatch):
    monkeypatch.setattr(week, "make_course", partial(shutil.copytree, new_course))
    (tmp_path / "demo").mkdir()
    folder = week.demo(tmp_path / "demo", size=7)
    assert folder.name == "demo-2"
    assert (folder / "marks.csv").read_text(encoding="utf-8").count(",Simulated,") == 7
    assert "SIMULATED" in (folder / "reports" / f"{LESSON}.html").read_text(encoding="utf-8")


def test_a_mark_is_withheld_while_it_may_be_for_other_work(course):
    enrol(course, "id\nada\nbo\n")
    collect(course, {"ada.ipynb": blank(), "bo.zip": b"PK cut short"}, status=1)
    gradschool(course, "grade", LESSON)
    collect(course, {"ada.ipynb": solved()})
    assert [(row["score"], row["status"]) for row in marks(course).values()] == [("", "not_graded"), ("", "unreadable")]
    gradschool(course, "grade", LESSON)
    assert marks(course)["ada"]["score"] == "22"
    assert "No time of submission, so no penalty" in gradschool(course, "export").stderr
