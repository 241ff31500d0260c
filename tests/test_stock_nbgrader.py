"""Our lessons under nbgrader's own commands, and our grader against nbgrader's."""

import csv
import getpass
import os
import shutil

import pytest
from nbgrader.api import Gradebook

from autograder.classroom.grade import grade
from autograder.demo.simulation import known_answers, mixed_answers
from autograder.grading.one_notebook import built_in_master
from autograder.paths import SOLUTIONS, lesson_names
from benchmarks.grading import PLAIN_CONFIG
from tests.notebooks import (
    FULL,
    LESSON,
    NEVER_CLEARS,
    blank,
    hand_in,
    right_after,
    run,
    save,
    solved,
    without_demonstrations,
)


def cell_scores(course, lesson):
    with Gradebook(f"sqlite:///{course}/gradebook.db") as gradebook:
        return {
            entry.student_id: {grade.name: grade.auto_score for grade in entry.notebooks[0].grades}
            for entry in gradebook.assignment_submissions(lesson)
        }


@pytest.mark.slow
def test_a_week_with_stock_commands(course, tmp_path, quick):
    (home := tmp_path / "student").mkdir()
    settings = f"c.CourseDirectory.course_id = 'ml101'\nc.Exchange.root = {str(course / 'exchange')!r}"
    (home / "nbgrader_config.py").write_text(settings)
    environment = os.environ | {"JUPYTER_DATA_DIR": str(tmp_path / "data")}

    def nbgrader(*arguments, cwd=course):
        return run("nbgrader", *arguments, cwd=cwd, env=environment).stdout

    nbgrader("generate_assignment", LESSON, "--force")
    nbgrader("release_assignment", LESSON)
    nbgrader("fetch_assignment", LESSON, cwd=home)
    assert os.listdir(home / LESSON) == [f"{LESSON}.ipynb"]
    starter = "def gan_step(*arguments):\n    raise NotImplementedError()"
    work = without_demonstrations(solved(train_step=NEVER_CLEARS, gan_step=starter))
    mine = save(home / LESSON / f"{LESSON}.ipynb", work)
    validated = nbgrader("validate", mine, cwd=home)
    assert "VALIDATION FAILED ON 2 CELL(S)" in validated
    assert "Old gradients" in validated
    nbgrader("submit", LESSON, cwd=home)
    nbgrader("collect", LESSON)

    hand_in(course, "blank", without_demonstrations(blank()))
    hand_in(course, "warns", solved(train_step=right_after("import warnings", "warnings.warn('careful')")))
    ours = shutil.copytree(course, tmp_path / "ours")
    (course / "nbgrader_config.py").write_text(f"{PLAIN_CONFIG}\n{settings}")
    assert "Sanitizing" in run("nbgrader", "autograde", LESSON, cwd=course).stderr
    nbgrader("generate_feedback", LESSON, "--student", getpass.getuser())
    assert "Old gradients" in (course / "feedback" / getpass.getuser() / LESSON / f"{LESSON}.html").read_text()
    nbgrader("export")
    with (course / "grades.csv").open() as file:
        scores = {row["student_id"]: float(row["score"]) for row in csv.DictReader(file) if row["assignment"] == LESSON}
    assert scores == {"blank": 0, "warns": FULL, getpass.getuser(): FULL - 2 - 4}

    grade(ours, LESSON)
    assert cell_scores(ours, LESSON) == cell_scores(course, LESSON)


@pytest.mark.slow
@pytest.mark.parametrize("lesson", lesson_names())
def test_both_graders_agree_cell_for_cell(course, tmp_path, lesson):
    master, known = built_in_master(lesson), known_answers(SOLUTIONS / lesson / "answers.py")
    hand_in(course, "right", solved(lesson), lesson)
    hand_in(course, "blank", blank(lesson), lesson)
    hand_in(course, "wrong", blank(lesson, **{one.exercise: one.source for one in known if not one.is_right}), lesson)
    hand_in(course, "mixed", blank(lesson, **mixed_answers(master, known, seed=1)), lesson)
    ours = shutil.copytree(course, tmp_path / "ours")
    (course / "nbgrader_config.py").write_text(PLAIN_CONFIG)
    run("nbgrader", "autograde", lesson, cwd=course)
    results = grade(ours, lesson)
    assert cell_scores(ours, lesson) == cell_scores(course, lesson)
    assert (results["right"].score, results["blank"].score) == (results["right"].max_score, 0)
    assert results["wrong"].score < results["right"].score
    assert {result.status for result in results.values()} == {"graded"}
