"""Building lessons, finding drift, and an instructor's own lessons."""

import itertools
import json
import re
import shutil

import pytest
from typer.testing import CliRunner

from autograder.authoring.build import build_contents, build_lesson, find_drift
from autograder.authoring.source import read_lesson
from autograder.classroom.grade import grade
from autograder.cli import app
from autograder.demo.simulation import with_answers
from autograder.errors import UserError
from autograder.grading.code import analyse
from autograder.grading.one_notebook import check_notebook
from autograder.paths import SOLUTIONS, lesson_names
from tests.manual import ANSWERS, CHECKS, HIDDEN, SOURCE, write_lesson
from tests.notebooks import FULL, LESSON, RIGHT, cell_of, hand_in, save

RIGHT_SUMS, WRONG_SUMS = "def row_sums(x): return x.sum(-1)", "def row_sums(x): return x.sum(0)"


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    root = tmp_path_factory.mktemp("built")
    build_lesson(write_lesson(root))
    build_contents(root)
    return root


def test_a_fresh_build_has_no_drift_and_releases_no_secret(built):
    assert list(find_drift(built)) == []
    released = {path.name: path.read_text(encoding="utf-8") for path in (built / "notebooks/13_sums").iterdir()}
    assert sorted(released) == ["13_sums.ipynb", "checks.py", "signatures.json"]
    assert not [name for name, text in released.items() if "dim=" in text]


@pytest.mark.parametrize(
    ("kind", "grade_id", "change", "problem"),
    [
        ("solutions", "row_sums", {"source": "edited by hand"}, "out of date"),
        ("solutions", "row_sums_test", {"execution_count": None}, "was not executed"),
        ("notebooks", "row_sums", {"source": "def row_sums(x):\n    return x.sum(dim=1)"}, "holds the solution"),
        ("notebooks", "row_sums_test", {"source": "autograder.check('x', hidden=True)"}, "holds a hidden test"),
        ("notebooks", "setup_1", {"outputs": [{"output_type": "stream", "name": "stdout", "text": "x"}]}, "an output"),
    ],
)
def test_drift_and_leaks_are_found(built, tmp_path, kind, grade_id, change, problem):
    root = shutil.copytree(built, tmp_path / "copy")
    path = root / kind / "13_sums/13_sums.ipynb"
    notebook = json.loads(path.read_bytes())
    cell_of(notebook, grade_id).update(change)
    save(path, notebook)
    assert problem in " ".join(find_drift(root))


def test_a_changed_source_makes_the_notebooks_out_of_date(built, tmp_path, monkeypatch):
    monkeypatch.chdir(root := shutil.copytree(built, tmp_path / "copy"))
    (root / "solutions/13_sums/13_sums.py").write_text(SOURCE.replace("points=3", "points=4"))
    done = CliRunner().invoke(app, ["build", "--check"])
    assert (done.exit_code, done.output.count("out of date")) == (1, 3)


@pytest.mark.parametrize(
    ("old", "new", "problem"),
    [
        ("BEGIN SOLUTION", "BEGIN SOLUTON", "misspelt marker"),
        ("minutes=2 ", "", "minutes"),
        ("def row_", "def ", "defines"),
        ('answer="row_sums"', "answer=row_sums", "`answer=row_sums` cannot be read"),
        ("points=3", 'points="3"', "must be numbers"),
        ("[markdown] exercise", "exercise", "must start with"),
        ("### ", "# the ", "around its solution"),
        ("import torch", "import torche", "the cell setup_1 raised ModuleNotFoundError: No module named 'torche'$"),
    ],
)
def test_a_slip_in_the_source_is_named(tmp_path, old, new, problem):
    with pytest.raises(UserError, match=problem):
        build_lesson(write_lesson(tmp_path, source=SOURCE.replace(old, new)))


@pytest.mark.parametrize("lesson", lesson_names())
def test_any_exercise_can_be_left_out(lesson):
    """No cell needs what goes with an exercise: its answer and, in the clinic, the cell that shows its symptom."""
    cells = [cell for cell in read_lesson(SOLUTIONS / lesson / f"{lesson}.py").cells if cell.cell_type == "code"]
    for place, answer in enumerate(cells):
        if not answer.metadata.get("nbgrader", {}).get("solution"):
            continue
        gone = [answer]
        if "gradschool" in answer.metadata:
            gone.append(next(cell for cell in cells[place:] if "nbgrader" not in cell.metadata))
        kept = [cell for cell in cells if cell not in gone]
        lost = {name for cell in gone for name in analyse(cell.source).binds}
        lost -= {name for cell in kept for name in analyse(cell.source).binds}
        for cell in kept:
            is_guarded = re.search(rf'solved\([^)]*"{answer.id}["/]', cell.source)
            assert is_guarded or not lost & analyse(cell.source).reads, f"without {answer.id}: {cell.source}"


def test_a_solved_notebook_needs_no_repair(quick):
    result = check_notebook(SOLUTIONS / LESSON / f"{LESSON}.ipynb")[1]
    assert (result.score, result.repairs) == (FULL, [])


def command(*arguments):
    done = CliRunner().invoke(app, arguments, catch_exceptions=False)
    assert done.exit_code == 0, done.output


def test_the_manuals_own_lesson_is_proved_built_and_graded(course, monkeypatch, quick):
    monkeypatch.chdir(course)
    write_lesson(course)
    command("prove", "13_sums")
    command("build", "13_sums")
    released = course / "notebooks/13_sums/13_sums.ipynb"
    hand_in(course, "right", with_answers(released, {"row_sums": RIGHT_SUMS}), "13_sums")
    wrong = hand_in(course, "wrong", with_answers(released, {"row_sums": WRONG_SUMS}), "13_sums")
    wrong.with_name("checks.py").write_text(CHECKS.replace("x @ x.new_ones(x.shape[1])", "answer(x)"))
    results = grade(course, "13_sums")
    assert (results["right"].score, results["wrong"].score) == (3, 0)
    assert results["wrong"].tests[0].verdict.mistake.slug == "wrong-axis"

    mine = save(course.parent / "student/13_sums.ipynb", with_answers(released, {"row_sums": RIGHT_SUMS}))
    with pytest.raises(UserError, match="Put their checks.py in its folder"):
        check_notebook(mine)
    shutil.copy(released.with_name("checks.py"), mine.parent)
    result = check_notebook(mine)[1]
    assert (result.score, result.repairs) == (3, [])
    shutil.copy(released.with_name("signatures.json"), mine.parent)
    save(mine, with_answers(released, {"row_sums": WRONG_SUMS}))
    assert check_notebook(mine)[1].tests[0].verdict.mistake.slug == "wrong-axis"


def test_an_instructor_drops_reweights_and_adds_exercises(course, monkeypatch, quick):
    monkeypatch.chdir(course)
    folder = course / "solutions" / LESSON
    cells = re.split(r"^(?=# %%)", (folder / f"{LESSON}.py").read_text(encoding="utf-8"), flags=re.MULTILINE)
    source = "".join(cell for cell in cells if '="gan_step"' not in cell.partition("\n")[0])
    source = source.replace('"train_step" points=2', '"train_step" points=10')
    source += "\n" + SOURCE[SOURCE.index("# %% [markdown] exercise") : SOURCE.index("# %% scoreboard")]
    (folder / f"{LESSON}.py").write_text(source, encoding="utf-8")
    (folder / "checks.py").write_text(CHECKS)
    (folder / "hidden_checks.py").write_text(HIDDEN)
    with (folder / "answers.py").open("a") as answers:
        answers.write(ANSWERS.partition("Answers()")[2])
    command("prove", f"{LESSON}/row_sums")
    command("build", LESSON)

    released = course / "notebooks" / LESSON / f"{LESSON}.ipynb"
    mine = hand_in(course, "ada", with_answers(released, {"train_step": RIGHT, "row_sums": RIGHT_SUMS}))
    shutil.copy(released.with_name("checks.py"), mine.parent)
    for result in (grade(course, LESSON)["ada"], check_notebook(mine)[1]):
        assert (result.score, result.max_score) == (10 + 3, FULL - 4 + 8 + 3)


def test_each_lesson_links_to_the_next_and_to_the_contents():
    for lesson, following in itertools.zip_longest(lesson_names(), lesson_names()[1:]):
        links = re.findall(r"\]\((.+?)\)", read_lesson(SOLUTIONS / lesson / f"{lesson}.py").cells[-1].source)
        assert links == [f"../{following}/{following}.ipynb"] * bool(following) + ["../contents.ipynb"]
