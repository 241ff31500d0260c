"""Rosters, worksheets and downloads as they really arrive. Every name is made up."""

import io

import openpyxl
import pytest

from autograder.errors import UserError
from autograder.lms.archive import Entry
from autograder.lms.layouts import sort_into_parcels
from autograder.lms.people import Directory, Student
from autograder.lms.roster_file import read_roster
from tests.classroom import NOTEBOOK, collect, configure, enrol, gradschool, write
from tests.notebooks import LESSON, save


def read(tmp_path, content, encoding=None):
    table, students = read_roster(
        save(tmp_path / "r.csv", content if isinstance(content, bytes) else content.encode()), encoding
    )
    return {one.id: (one.first_name, one.last_name) for one in students.values()}, " ".join(table.notes)


@pytest.mark.parametrize(
    ("encoding", "name"),
    [("cp949", "박지우"), ("shift_jis", "鈴木花"), ("cp1251", "Ольга"), ("gbk", "王芳"), ("cp1253", "Νίκος")],
)
def test_a_legacy_encoding_is_read_when_named_and_refused_otherwise(tmp_path, encoding, name):
    content = f"id,name\n1,{name}\n".encode(encoding)
    assert read(tmp_path, content, encoding) == ({"1": ("", name)}, "")
    with pytest.raises(UserError, match="is not UTF-8.*--encoding"):
        read(tmp_path, content)


def test_windows_1252_still_loads_and_says_what_it_assumed(course):
    save(course / "r.csv", "id,name\n1,Þórður Väätäinen\n2,Bo Ek\n".encode("cp1252"))
    said = gradschool(course, "roster", "r.csv").output
    assert "read as Windows-1252. Check these: Þórður Väätäinen." in said and "New: 2" in said
    assert "no encoding 'klingon'" in gradschool(course, "roster", "r.csv", "--encoding", "klingon", status=2).output
    assert "not in the encoding utf-8" in gradschool(course, "roster", "r.csv", "--encoding", "utf-8", status=2).output


TWO = {"7": ("Ada", "Lovelace"), "9": ("Mary Ann", "Evans")}


@pytest.mark.parametrize(
    ("text", "note"),
    [
        ("id,Name,Surname\n7,Ada,Lovelace\n9,Mary Ann,Evans", ""),
        ("id,Name,Surname\n7,Ada Lovelace,Lovelace\n9,Mary Ann Evans,Evans", ""),
        ("id,Name,First name\n7,Lovelace,Ada\n9,Evans,Mary Ann", ""),
        ("ID,Student Number,Name\n1,7,Ada Lovelace\n2,9,Mary Ann Evans", ""),
        ("id,name\n7,Ada Lovelace\n9,Mary Ann Evans\nAverage,\nCount,2", "Row 5 is not a student"),
        ("id,name\nMonday,\n7,Ada Lovelace\nSection 2,\n9,Mary Ann Evans", "left out: Section 2"),
        ("id,name\nMontag,\n7,Ada Lovelace\n9,Mary Ann Evans", "left out: Montag"),
    ],
)
def test_a_list_gives_its_two_students(tmp_path, text, note):
    students, notes = read(tmp_path, text)
    assert students == TWO and note in notes and bool(note) == bool(notes)


def test_a_student_without_a_name_is_kept_and_mentioned(tmp_path):
    assert read(tmp_path, "id,name\nada,Ada Lovelace\nbo,")[1] == "Row 3 has no name. It was taken as a student: bo"


@pytest.mark.parametrize(("row", "column", "value"), [(3, 5, "dropped?"), (1_048_576, 8, None)])
def test_a_stray_cell_in_a_workbook_does_no_harm(tmp_path, row, column, value):
    book = openpyxl.Workbook()
    for line in (["id", "name"], [7, "Ada Lovelace"], [9, "Mary Ann Evans"]):
        book.active.append(line)
    book.active.cell(row, column, value).number_format = "0.0"
    book.save(content := io.BytesIO())
    assert read(tmp_path, content.getvalue()) == (TWO, "")


@pytest.fixture
def course(course):
    configure(course, 'c.Grading.timezone = "UTC"')
    enrol(course, "username,name\nwren,Wren Talbot\nivo,Ivo Marsh\n")
    return course


def time_of(course, student):
    return (course / "submitted" / student / LESSON / "timestamp.txt").read_text()


WREN = {f"Wren Talbot_501_assignsubmission_file/{NOTEBOOK}": b"work"}
WITH_EMAIL = "Identifier,Full name,Email address,Last modified (submission)\nParticipant 501,Wren Talbot,w@x.org,{}\n"


@pytest.mark.parametrize(
    "sheet",
    [
        WITH_EMAIL.format('"Friday, 30 January 2026, 11:10 PM"'),
        WITH_EMAIL.format("1/30/2026 23:10:00"),
        WITH_EMAIL.format("30 Jan 2026 23:10").replace("Email address,", "").replace("w@x.org,", ""),
    ],
)
def test_a_worksheet_matches_a_roster_without_emails(course, sheet):
    collect(course, WREN, "--worksheet", write(course / "w.csv", sheet))
    assert time_of(course, "wren") == "2026-01-30 23:10:00 UTC"


def test_other_rows_show_whether_the_day_comes_first(course):
    sheet = write(course / "w.csv", "id,submitted\nwren,2/1/2026 10:00\n")
    assert "2 January 2026 or 1 February 2026" in collect(course, WREN, "--worksheet", sheet, status=2)
    collect(course, WREN, "--worksheet", write(sheet, sheet.read_text() + "ivo,1/30/2026 10:00\n"))
    assert time_of(course, "wren") == "2026-02-01 10:00:00 UTC"


def test_a_worksheet_in_another_language_is_named_as_such(course):
    sheet = write(course / "w.csv", "ID,Vollständiger Name,Zuletzt geändert (Abgabe)\nTeilnehmer/in501,Wren Talbot,-\n")
    said = collect(course, WREN, "--worksheet", sheet, status=2)
    assert "Only English titles" in said and "Vollständiger Name" in said


def test_a_groups_folder_is_not_filed_under_the_participant_with_its_id(course):
    group = {f"Team Blue_501_assignsubmission_file/{NOTEBOOK}": b"work"}
    said = collect(course, group, "--worksheet", write(course / "w.csv", WITH_EMAIL.format("-")), status=1)
    assert "group's folder" in said and not (course / "submitted/wren").exists()


def test_anonymous_grading_is_named(course):
    assert "Anonymous grading is on" in collect(course, {f"anon_k3Zq8_880011_{NOTEBOOK}": b"work"}, status=1)


@pytest.mark.parametrize("roster", [[], [Student("student_7")]])
def test_a_lessons_number_is_no_canvas_id(roster):
    names = ["student_7_10_memory.ipynb", "leeann_101_9001_10_memory.ipynb"]
    parcels = sort_into_parcels([Entry((name,), 0, bytes) for name in names], "10_memory", Directory(roster))
    assert [(one.layout, one.who) for one in parcels] == [("canvas", "leeann"), ("plain", "student_7")]


METADATA = """---
submission_11:
  :submitters:
  - :name: Wren Talbot
    :sid: wren
    :email: w@x.org
  - :name: Ivo Marsh
    :sid:
    :email: i@x.org
  :created_at: 2026-01-30 15:10:00.250000000 -08:00
  :results: !ruby/hash:ActiveSupport::HashWithIndifferentAccess
    score: 2.0
submission_12:
  :submitters:
  - :name: Not Enrolled
    :email: n@x.org
"""


def test_gradescopes_export(course):
    files = {
        "submission_metadata.yml": METADATA.encode(),
        f"submission_11/{NOTEBOOK}": b"1",
        "submission_12/a.ipynb": b"2",
    }
    export = {f"assignment_5_export/{name}": content for name, content in files.items()}
    said = collect(course, export, status=1)
    assert "(gradescope layout): 2 new" in said and "submission_12 (n@x.org): nobody on the roster fits" in said
    assert time_of(course, "wren") == time_of(course, "ivo") == "2026-01-30 23:10:00.250000 UTC"
    assert (course / "submitted/ivo" / LESSON / NOTEBOOK).read_bytes() == b"1"
    assert "is damaged" in collect(course, export | {"assignment_5_export/submission_metadata.yml": b"a: ["}, status=2)
