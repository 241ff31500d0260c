"""An instructor changes a lesson that is already handed out and graded."""

import csv
import io
import shutil

import pytest

from autograder.authoring.build import find_drift
from autograder.authoring.building import build
from autograder.classroom.export import export
from autograder.classroom.grade import grade
from autograder.classroom.pages.feedback import write_feedback
from autograder.demo.simulation import with_answers
from autograder.errors import UserError
from tests.manual import CHECKS, SOURCE, write_lesson
from tests.notebooks import hand_in

LESSON = "13_sums"


def hand_in_sums(root, student, result):
    released = root / "notebooks" / LESSON / f"{LESSON}.ipynb"
    hand_in(root, student, with_answers(released, {"row_sums": f"def row_sums(x): return {result}"}), LESSON)


@pytest.fixture(scope="module")
def graded_once(new_course, tmp_path_factory):
    root = shutil.copytree(new_course, tmp_path_factory.mktemp("graded") / "ml101")
    write_lesson(root)
    build(root, LESSON)
    hand_in_sums(root, "ada", "x.sum(-1)")
    assert grade(root, LESSON)["ada"].score == 3
    return root


@pytest.fixture
def graded(graded_once, tmp_path, quick):
    return shutil.copytree(graded_once, tmp_path / "ml101")


def edit(root, name, text):
    (root / "solutions" / LESSON / name).write_text(text, encoding="utf-8")


def generated(root):
    paths = [root / "solutions" / LESSON / f"{LESSON}.ipynb", *(root / "notebooks" / LESSON).glob("*")]
    return {path: path.read_bytes() for path in paths}


def exported(root):
    (row,) = csv.DictReader(io.StringIO(export(root)))
    return row["score"], row["max_score"], row["status"]


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        (SOURCE + '\n# %% [markdown] question="why"\n# Because.\n', "has grades.*added: why"),
        (SOURCE.replace("# %% setup=true", "# %%"), "has grades.*removed: setup_1"),
        (SOURCE.replace("# Return a", "# return x.sum(dim=1)\n# Return a"), "holds the solution"),
        (SOURCE.replace("    ### END SOLUTION\n", ""), "END SOLUTION"),
    ],
    ids=["added", "removed", "given away", "unclosed"],
)
def test_a_build_that_is_refused_changes_nothing(graded, source, cause):
    before = generated(graded)
    edit(graded, f"{LESSON}.py", source)
    with pytest.raises(UserError, match=cause):
        build(graded, LESSON)
    assert generated(graded) == before
    assert grade(graded, LESSON)["ada"].score == 3


@pytest.mark.parametrize("points", ["10", "0"])
def test_old_scores_are_not_exported_against_new_points(graded, points):
    edit(graded, f"{LESSON}.py", SOURCE.replace("points=3", f"points={points}"))
    build(graded, LESSON)
    assert exported(graded) == ("", points, "not_graded")
    grade(graded, LESSON)
    assert exported(graded) == (points, points, "graded")


def test_a_wrong_answer_that_does_not_count_is_not_called_right(graded):
    edit(graded, f"{LESSON}.py", SOURCE.replace("points=3", "points=0"))
    build(graded, LESSON)
    hand_in_sums(graded, "bo", "x.sum(0)")
    grade(graded, LESSON)
    write_feedback(graded, LESSON)
    pages = {
        name: (graded / "feedback" / name / LESSON / f"{LESSON}.html").read_text("utf-8") for name in ("ada", "bo")
    }
    assert {name: "Passed." in page for name, page in pages.items()} == {"ada": True, "bo": False}


def test_changed_checks_are_not_passed_over(graded):
    edit(graded, "checks.py", CHECKS.replace("x @ x.new_ones(x.shape[1])", "x.sum(1)"))
    assert "checks.py is out of date" in " ".join(find_drift(graded, LESSON))
    with pytest.raises(UserError, match=f"checks.py.*gradschool build {LESSON}"):
        grade(graded, LESSON)
    build(graded, LESSON)
    assert grade(graded, LESSON)["ada"].score == 3


def test_a_leak_that_the_courses_own_settings_cause_is_named(graded):
    with (graded / "nbgrader_config.py").open("a") as config:
        config.write("c.ClearHiddenTests.enabled = False\n")
    with pytest.raises(UserError, match="holds a hidden test"):
        build(graded, LESSON)
