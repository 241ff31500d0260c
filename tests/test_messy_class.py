"""Every kind of messy submission, through `gradschool grade` and through `gradschool check`."""

import csv
import functools
import io
import json
import shutil

import nbformat
import pytest
from nbgrader.api import Gradebook
from nbgrader.utils import determine_grade, is_grade, is_solution
from typer.testing import CliRunner

from autograder.cli import app
from autograder.display.text import message
from autograder.grading import one_notebook
from autograder.grading.gradebook import read_result
from autograder.grading.job import Limits, Settings
from tests.messy import NAME, ROWS
from tests.notebooks import FULL, LESSON, run, save

# Lower than the defaults, so that the loop and the memory hog are stopped soon.
LIMITS = {"cell_seconds": 2, "memory_megabytes": 400}


def files_in(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture(scope="module")
def graded(new_course, tmp_path_factory):
    course = shutil.copytree(new_course, tmp_path_factory.mktemp("messy") / "course")
    with (course / "nbgrader_config.py").open("a") as config:
        config.writelines(f"c.Grading.{name} = {value}\n" for name, value in LIMITS.items())
    for student, row in ROWS.items():
        for name, content in row.files.items():
            save(course / "submitted" / student / LESSON / name, content)
    before = files_in(course / "submitted")
    run("gradschool", "grade", LESSON, cwd=course)
    assert files_in(course / "submitted") == before
    exported = csv.DictReader(io.StringIO(run("gradschool", "export", cwd=course).stdout))
    return course, {row["student_id"]: row for row in exported}


@pytest.mark.parametrize("student", ROWS)
def test_grade(graded, student):
    (course, exported), row = graded, ROWS[student]
    with Gradebook(f"sqlite:///{course}/gradebook.db") as gradebook:
        result = read_result(gradebook, LESSON, student)
        if row.score is not None:
            assert gradebook.find_submission(LESSON, student).score == row.score
    words = " ".join([*result.repairs, *result.problems, *(message(test.verdict) for test in result.tests)])
    assert (result.status, result.score) == (row.status, row.score), words
    assert row.says in words
    assert exported[student]["status"] == row.status
    assert exported[student]["score"] == ("" if row.score is None else str(row.score))


@pytest.mark.parametrize("student", [student for student, row in ROWS.items() if row.score is not None])
def test_nbgrader_reads_the_same_score_from_the_autograded_notebook(graded, student):
    path = graded[0] / "autograded" / student / LESSON / NAME
    notebook = nbformat.read(path, as_version=4)
    nbformat.validate(notebook)
    tests = [cell for cell in notebook.cells if is_grade(cell) and not is_solution(cell)]
    assert sum(determine_grade(cell)[0] for cell in tests) == ROWS[student].score
    assert path.stat().st_size < 200_000


@pytest.mark.parametrize("student", [student for student, row in ROWS.items() if row.check])
def test_check(quick, monkeypatch, tmp_path, student):
    monkeypatch.setattr(one_notebook, "Settings", functools.partial(Settings, limits=Limits(**LIMITS)))
    row = ROWS[student]
    for name, content in row.files.items():
        save(tmp_path / name, content)
    done = CliRunner().invoke(app, ["check", str(tmp_path / row.check), "--json"], catch_exceptions=False)
    if row.score is None:
        assert done.exit_code == 2
        assert (row.says or "does not exist") in done.output
    else:
        assert json.loads(done.stdout)["score"] == row.score
        assert done.exit_code == (0 if row.score == FULL else 1)


def test_a_clean_submission_needs_no_repair(graded):
    with Gradebook(f"sqlite:///{graded[0]}/gradebook.db") as gradebook:
        assert read_result(gradebook, LESSON, "clean").repairs == []
        assert read_result(gradebook, LESSON, "blank").repairs == []


def test_a_written_answer_awaits_its_mark_and_is_not_for_review(graded):
    clean, blank = graded[1]["clean"], graded[1]["blank"]
    assert (clean["status"], clean["awaiting_manual_mark"], clean["max_score"]) == ("graded", "1", str(FULL + 2))
    assert blank["awaiting_manual_mark"] == "0"
