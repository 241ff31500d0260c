import io

import openpyxl
import pytest

from autograder.classroom.students import read_students
from autograder.errors import UserError
from autograder.lms.people import Student
from autograder.lms.roster_file import read_roster
from tests.classroom import book, enrol, gradschool, write

CLEAN = 'id,first_name,last_name,email\n007,Zoë,O’Neil,z@x.edu\n010,Martin,"King, Jr.",m@x.edu\n011,Zoë,O’Neil,\n'
STUDENTS = [
    Student("007", "Zoë", "O’Neil", "z@x.edu", number="007"),
    Student("010", "Martin", "King, Jr.", "m@x.edu", number="010"),
    Student("011", "Zoë", "O’Neil", number="011"),
]


def separated_by(delimiter):
    return CLEAN.replace(",", delimiter).replace(f'"King{delimiter} Jr."', "King, Jr.")


def workbook():
    made = openpyxl.Workbook()
    made.active.append(["Notes for the teaching team"])
    sheet = made.create_sheet()
    for row in (["ML 101"], [], ["Student ID", "First name", "Surname", "E-mail"]):
        sheet.append(row)
    for student in STUDENTS:
        sheet.append([int(student.id), student.first_name, student.last_name, student.email])
        sheet.cell(sheet.max_row, 1).number_format = "000"
    made.save(content := io.BytesIO())
    return content.getvalue()


SAVED = {
    "clean": CLEAN.encode(),
    "BOM and CRLF": CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
    "CR": CLEAN.replace("\n", "\r").encode(),
    "UTF-16 and tabs": separated_by("\t").encode("utf-16"),
    "cp1252 and semicolons": f"sep=;\n{separated_by(';')}".encode("cp1252"),
    "another header": CLEAN.replace("id,first_name,last_name", " Student ID ,FIRST NAME,Last-Name").encode(),
    "a title": f"Class list,,,\nSpring; 2026\n\n{CLEAN}".encode(),
    "empty rows": CLEAN.replace("\n", "\n\n,,,\n").encode(),
    "pasted twice": (CLEAN * 2).encode(),
    "a total": f"{CLEAN}Total,3,,\n".encode(),
    "decomposed accents": CLEAN.replace("ë", "e\u0308").encode(),
    "xlsx": workbook(),
}


@pytest.mark.parametrize("way", SAVED)
def test_each_way_of_saving_gives_the_same_students(tmp_path, way):
    (tmp_path / "roster").write_bytes(SAVED[way])
    assert list(read_roster(tmp_path / "roster")[1].values()) == STUDENTS


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_names_in_any_script(tmp_path, encoding):
    (tmp_path / "roster").write_text("username,name\na,李明\nb,محمد علي\nc,Анна Ли\n", encoding=encoding)
    assert [one.name for one in read_roster(tmp_path / "roster")[1].values()] == ["李明", "محمد علي", "Анна Ли"]


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        (",Bo,Ek,b@x.edu", "has no id"),
        ("007,Bo,Ek,b@x.edu", "also in row 2"),
        ("012,Bo,Ek,Z@x.edu", "also in row 2"),
        ("../x,Bo,Ek,", "cannot name a folder"),
        ("1.23E+09,Bo,Ek,", "saved as a number"),
        ("012,Martin,King, Jr.,k@x.edu", "more values than the header"),
        ('012,"Bo,Ek,\n013,Cy,Do,', "quote that is not closed"),
    ],
)
def test_an_error_names_the_row_and_changes_nothing(course, row, cause):
    said = gradschool(course, "roster", write(course / "r.csv", f"{CLEAN}{row}\n"), status=2).output
    assert "row 5" in said and cause in said
    with book(course) as gradebook:
        assert gradebook.students == []


@pytest.mark.parametrize(
    ("content", "cause"),
    [(b"", "no header"), (b"007,Zoe\n", "no header"), (b"id,name\n", "no students"), (b"PK\x03\x04..", "as xlsx")],
)
def test_a_file_that_is_no_roster_is_named(tmp_path, content, cause):
    (tmp_path / "roster").write_bytes(content)
    with pytest.raises(UserError, match=cause):
        read_roster(tmp_path / "roster")


def test_a_second_roster_adds_to_the_students_that_it_shares_an_id_with(course):
    enrol(course, CLEAN)
    assert "New: 0. Updated: 0." in enrol(course, CLEAN).output
    said = enrol(course, 'Student,ID,SIS User ID,SIS Login ID,Section\n"O’Neil, Zoë",55,011,zo,A\n').output
    assert "New: 0. Updated: 1." in said and "kept: 007, 010" in said
    with book(course) as gradebook:
        assert {one.id: one.lms_id for one in read_students(gradebook).values()} == {"007": "", "010": "", "011": "55"}
    assert "leading zeros" in gradschool(course, "roster", write(course / "r.csv", "id\n7\n"), status=2).output
