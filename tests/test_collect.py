import shutil

import pytest

from autograder.grading.course import Course
from autograder.lms import archive
from tests.classroom import NOTEBOOK, collect, enrol, gradschool, write, zipped
from tests.notebooks import LESSON, as_bytes, blank, hand_in, save, solved


@pytest.fixture
def course(course):
    enrol(course, "id,name,email,lms_user_id\nada,Ada Ek,ada@x.edu,1\nbo,Bo Li,bo@x.edu,2\nbo2,Bo Li,,3\ncy,Cy Do,,\n")
    return course


def submitted(course):
    root = course / "submitted"
    files = [path for path in root.rglob("*") if path.is_file()]
    return {path.relative_to(root).as_posix().replace(f"/{LESSON}/", "/", 1): path.read_bytes() for path in files}


@pytest.mark.parametrize(
    ("name", "place"),
    [
        (f"ada/{NOTEBOOK}", f"ada/{NOTEBOOK}"),
        (f"week 1/ADA/{LESSON}/{NOTEBOOK}", f"ada/{NOTEBOOK}"),
        (f"ada_{NOTEBOOK}", f"ada/ada_{NOTEBOOK}"),
        ("ada@x.edu (1).ipynb", "ada/ada@x.edu (1).ipynb"),
        ("Ek, Ada\\work.ipynb", "ada/work.ipynb"),
        (f"submissions/libo_3_77_{LESSON}-2.ipynb", f"bo2/{NOTEBOOK}"),
        (f"docy_9_77_{NOTEBOOK}", f"cy/{NOTEBOOK}"),
        ("ekada_1_77_timestamp.txt", "ada/other-timestamp.txt"),
        ("ada/submission_secret.txt", "ada/other-submission_secret.txt"),
        ("Ada Ek_8_assignsubmission_file/a<b>.ipynb", "ada/a_b_.ipynb"),
    ],
)
def test_a_file_reaches_its_student(course, name, place):
    collect(course, {name: b"work", f"__MACOSX/._{NOTEBOOK}": b"", ".DS_Store": b""})
    assert submitted(course) == {place: b"work"}


@pytest.mark.parametrize(
    "names",
    [
        ["Bo Li.ipynb"],
        ["zed/ada.ipynb", "yan/work.ipynb"],
        [f"ekada_99_77_{NOTEBOOK}"],
        [f"anon_x7Yz_77_{NOTEBOOK}"],
        [f"Cy Do_8_assignsubmission_file/{NOTEBOOK}", f"Cy Do_9_assignsubmission_file/{NOTEBOOK}"],
        ["HW_zed_ada_attempt_2026-01-30-15-30-10.txt", f"HW_zed_ada_attempt_2026-01-30-15-30-10_{NOTEBOOK}"],
    ],
)
def test_work_of_a_doubtful_sender_is_listed_and_given_to_nobody(course, names):
    said = collect(course, dict.fromkeys(names, b"Name: Zed Ada (zed_ada)\n"), status=1)
    assert names[0].split("/")[0] in said.partition("Not collected:")[2]
    assert submitted(course) == {}


def test_a_folder_is_collected_without_its_links(course, tmp_path):
    save(tmp_path / "in" / "ada" / NOTEBOOK, b"work")
    (tmp_path / "in" / "bo.ipynb").symlink_to(course / "solutions" / LESSON / NOTEBOOK)
    assert "it is a link" in gradschool(course, "collect", LESSON, tmp_path / "in", status=1).output
    assert submitted(course) == {f"ada/{NOTEBOOK}": b"work"}


def test_files_that_would_get_one_name_are_all_kept(course):
    collect(course, {"ada/a?.ipynb": b"first", "ada/a*.ipynb": b"second"})
    assert sorted(submitted(course).values()) == [b"first", b"second"]


def test_nothing_is_written_through_a_link_that_leaves_the_course(course, tmp_path):
    (elsewhere := tmp_path / "elsewhere").mkdir()
    (course / "submitted").mkdir(exist_ok=True)
    (course / "submitted/ada").symlink_to(elsewhere)
    assert "leads out of the course" in collect(course, {"ada.ipynb": b"work"}, status=1)
    assert list(elsewhere.iterdir()) == []


def test_a_files_name_cannot_act_on_the_terminal(course):
    said = collect(course, {"zed\x1b[2J.ipynb": b"work"}, status=1)
    assert "zed?[2J" in said and "\x1b" not in said


def test_nothing_is_collected_while_another_command_changes_the_course(course):
    with Course(course).locked():
        assert "Another gradschool command" in collect(course, {"ada.ipynb": b"work"}, status=2)
    assert submitted(course) == {}


def test_the_courses_own_folder_is_not_collected_into_itself(course):
    hand_in(course, "ada", b"work")
    assert "overlaps" in gradschool(course, "collect", LESSON, "submitted", status=2).output


def test_bad_files_block_nobody_and_nothing_leaves_the_course(course, tmp_path):
    nested = zipped({"in.zip": zipped({NOTEBOOK: b"work"}), "../../../../../out": b"", f"{tmp_path}/abs": b"kept"})
    said = collect(course, {"ada.zip": nested, "bo.zip": b"PK", "../out": b"", "cy.ipynb": b"too"}, status=1)
    assert "leads out of the folder" in said and "bo.zip was left out: it is a damaged zip" in said
    assert submitted(course) == {
        f"ada/in/{NOTEBOOK}": b"work",
        f"ada{tmp_path}/abs": b"kept",
        "cy/cy.ipynb": b"too",
    }
    assert list(tmp_path.iterdir()) == [course] and not list(course.rglob("out"))


def test_size_limits(course, monkeypatch):
    monkeypatch.setattr(archive, "MAX_MEGABYTES", 2)
    monkeypatch.setattr(archive, "MAX_STUDENT_MEGABYTES", 1)
    big = bytes(3 * 2**20)
    assert "over the limit of 2 MB" in collect(course, {"ada.ipynb": b"work", "bo/data": big}, status=2)
    assert submitted(course) == {}
    assert "1 MB for one student" in collect(course, {"ada.zip": zipped({"data": big, NOTEBOOK: b"work"})}, status=1)
    assert submitted(course) == {f"ada/{NOTEBOOK}": b"work"}


def test_a_second_run_keeps_the_instructors_repair(course):
    download = {f"ekada_1_77_{NOTEBOOK}": b"damaged"}
    collect(course, download)
    hand_in(course, "ada", b"repaired")
    assert "1 unchanged" in collect(course, download)
    assert submitted(course) == {f"ada/{NOTEBOOK}": b"repaired"}
    shutil.rmtree(course / "submitted" / "ada")
    assert "1 new" in collect(course, download)


def test_a_resubmission_replaces_the_work_and_an_older_download_does_not(course):
    first, second = {f"ekada_1_99_{NOTEBOOK}": blank()}, {f"ekada_1_100_{LESSON}-1.ipynb": solved()}
    collect(course, first)
    assert "1 replaced" in collect(course, second)
    assert "older than what was collected" in collect(course, first)
    assert "was kept" in collect(course, {"ekada_1_101_work.zip": b"PK"}, status=1)
    assert submitted(course) == {f"ada/{NOTEBOOK}": as_bytes(solved())}
    collect(course, {f"ekada_1_102_{NOTEBOOK}": b"third"})
    kept = {path.parent.name: path.read_bytes() for path in (course / "replaced/ada" / LESSON).glob(f"*/{NOTEBOOK}")}
    assert kept == {"1": as_bytes(blank()), "2": as_bytes(solved())}


def test_the_right_download_replaces_that_of_another_lesson(course):
    collect(course, {"ekada_1_500_02_parameters.ipynb": blank("02_parameters")})
    collect(course, {f"ekada_1_99_{NOTEBOOK}": solved()})
    assert list(submitted(course)) == [f"ada/{NOTEBOOK}"]


def test_the_worksheet_of_another_assignment_is_refused(course):
    sheet = write(course / "w.csv", "Identifier,Email address\nParticipant 70,ada@x.edu\n")
    download = {f"Ada Ek_8_assignsubmission_file/{NOTEBOOK}": b"work"}
    assert "another assignment" in collect(course, download, "--worksheet", sheet, status=2)


def test_a_virtual_environment_is_left_out_and_a_zip_of_data_is_kept(course):
    environment = {f"env/lib/{n}.py": b"" for n in range(2100)} | {"env/pyvenv.cfg": b""}
    data = zipped({"x.csv": b"1"})
    collect(course, {"ada.zip": zipped(environment | {NOTEBOOK: b"work", "data.zip": data})})
    assert submitted(course) == {f"ada/{NOTEBOOK}": b"work", "ada/data.zip": data, "ada/data/x.csv": b"1"}


def test_too_many_files_do_not_cost_the_notebook(course, monkeypatch):
    monkeypatch.setattr(archive, "MAX_STUDENT_FILES", 5)
    files = {f"data/{n}.txt": b"" for n in range(9)} | {NOTEBOOK: b"work", "mine.py": b""}
    assert "7 files were left out" in collect(course, {"ada.zip": zipped(files)}, status=1)
    assert {f"ada/{NOTEBOOK}", "ada/mine.py"} < submitted(course).keys()
