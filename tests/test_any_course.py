"""Plain nbgrader courses, graded as they stand. The students are simulated."""

import json
import shutil
import sqlite3
import sys
from contextlib import closing
from pathlib import Path

import nbformat
import nbgrader
import pytest

from benchmarks.grading import SCORES
from tests.classroom import enrol, gradschool, marks, press, words, zipped
from tests.notebooks import add, cell_of, code, markdown, program, run, save
from tests.plain import answer, graded, write_source, written

HW = "home work"
SOLVE = "### BEGIN SOLUTION\n{}\n### END SOLUTION".format
HIDE = "### BEGIN HIDDEN TESTS\n{}\n### END HIDDEN TESTS".format
WORK = {
    "double": "def double(x):\n    return 2 * x",
    "plot": "plt.plot([1, 2]); \nfrom IPython.display import HTML\nHTML('<b>bold</b><script>x</script>')",
    "why": "See ![it](sketch.png)",
    "total": "total = sum(numbers) * SCALE",
}


def work(course, notebook, **changed):
    content = json.loads((course / "release" / HW / f"{notebook}.ipynb").read_bytes())
    for cell in content["cells"]:
        grade_id = cell["metadata"].get("nbgrader", {}).get("grade_id")
        cell["source"] = (WORK | changed).get(grade_id, "".join(cell["source"]))
    return content


def edit(notebook, old, new):
    next(cell for cell in notebook["cells"] if cell["source"] == old)["source"] = new
    return notebook


def stripped_of_all(notebook):
    return notebook | {
        "cells": [{k: v for k, v in c.items() if k != "id"} | {"metadata": {}} for c in notebook["cells"]]
    }


def scores(course, student):
    with closing(sqlite3.connect(course / "gradebook.db")) as database:
        return {cell: score for who, cell, score in database.execute(SCORES) if who == student}


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    top = tmp_path_factory.mktemp("plain")
    course, shared = top / "course", save(top / "shared/scale.txt", b"10")
    save(course / "nbgrader_config.py", f"c.Autograde.exclude_overwriting = {{{HW!r}: ['mine.py']}}".encode())
    save(course / "data/offset.txt", b"0")
    files = {"tests.py": b"def expect(a, b): assert a == b, b", "mine.py": b"N = 1", "n.zip": zipped({"n.txt": b"1 2"})}
    for name, content in (files | {"figure.png": b"png"}).items():
        save(course / "source" / HW / name, content)
    write_source(
        *(course, HW, "one", markdown("# Doubling\n![](figure.png)")),
        "import os, sys\nimport matplotlib.pyplot as plt\nfrom tests import expect\n!unzip -q n.zip",
        answer("double", SOLVE(WORK["double"])),
        graded(f"expect(double(1), 2)\n{HIDE('expect(double(-1), 1 - 3)')}", "test", 2),
        graded("sum(double(n) == 2 * n for n in (1, -1)) / 2", "partial", 1),
        graded("if double(-1) > 0: print('wrong', file=sys.stderr)", "complains", 1),
        graded("assert os.environ['NBGRADER_EXECUTION'] == 'autograde'\nimport mine\nmine.N", "module", 1),
        graded("import a_missing_package", "unsound", 0),
        answer("plot", SOLVE("plt.plot([1])"), 2),
        written("why", 1),
        graded(markdown("Be tidy.\n=== BEGIN MARK SCHEME ===\nSCHEME\n=== END MARK SCHEME ==="), "task", 1, task=True),
        folder="source",
    )
    write_source(
        *(course, HW, "two", markdown("# Sums"), "numbers = list(map(int, open('n.txt').read().split()))"),
        f"SCALE = int(open({str(shared)!r}).read()) + int(open('../../../data/offset.txt').read())",
        answer("total", SOLVE(WORK["total"])),
        graded("assert total == 30", "test", 3),
        answer("again", "total = 30"),
        folder="source",
    )
    run("nbgrader", "generate_assignment", HW, cwd=course)
    one, two = (lambda name=name, **changed: work(course, name, **changed) for name in ("one", "two"))
    students = {
        "right": {"one.ipynb": one(), "two.ipynb": two(), "sketch.png": b"png", "tests.py": b"raise SystemExit"},
        "wrong": {
            "one.ipynb": one(double="def double(x): return 2 * abs(x)"),
            "two.ipynb": two(total="total = 3"),
            "mine.py": b"N = 0.5",
        },
        "edits": {"one.ipynb": one(), "two.ipynb": edit(two(total="total = 3 * TEN"), "# Sums", "<script>x</script>")},
        "blank": {name: (course / "release" / HW / name).read_bytes() for name in ("one.ipynb", "two.ipynb")},
        "half": {"one.ipynb": one()},
        "messy": {
            "a/one (1).ipynb": add(one(double="import wandb\n" + WORK["double"]), "plt.close()"),
            "a/2.ipynb": stripped_of_all(two()),
            "a/matplotlib.py": b"raise SystemExit",
        },
    }
    students["edits"]["two.ipynb"]["cells"][1]["source"] = "TEN = 10"
    students["edits"]["two.ipynb"]["cells"].insert(0, code("pass") | {"id": "own"})
    for student, handed_in in students.items():
        for name, content in ({"mine.py": b"N = 1"} | handed_in).items():
            save(course / "submitted" / student / HW / name, content)
    shutil.copytree(course, top / "for stock")
    return course, gradschool(course, "grade", HW).output


FULL = {"test": 2, "partial": 1, "complains": 1, "module": 1, "unsound": 0, "plot": None, "why": None, "task": None}
FULL = {f"one/{cell}": score for cell, score in FULL.items()} | {"two/test": 3}
EXPECTED = {
    "right": FULL,
    "edits": FULL,
    "wrong": FULL | {"one/test": 0, "one/partial": 0.5, "one/complains": 0, "one/module": 0.5, "two/test": 0},
    "blank": dict.fromkeys(FULL, 0) | {"one/module": 1, "one/task": None},
    "half": FULL | {"two/test": 0},
    "messy": FULL,
}


@pytest.mark.parametrize("student", EXPECTED)
def test_every_cell_has_its_score(plain, student):
    assert scores(plain[0], student) == EXPECTED[student]


@pytest.mark.slow
def test_stock_nbgrader_agrees_on_clean_work(plain):
    course = plain[0].with_name("for stock")
    shutil.rmtree(course / "submitted/messy")
    run("nbgrader", "autograde", HW, cwd=course)
    for student in EXPECTED.keys() - {"messy"}:
        assert scores(course, student) == EXPECTED[student]


def test_a_test_that_the_solution_fails_is_reported_and_so_is_the_data(plain):
    course, said = plain
    assert "Your own solution fails `one/unsound`" in said and said.count("Your own solution fails") == 1
    assert f"may read: {course}/data/offset.txt, {course.parent}/shared/scale.txt." in said or "NOT isolated" in said
    assert marks(course)["right"]["notes"].startswith("In one.ipynb: `unsound` may have failed")


def test_figures_and_tables_are_kept_and_scripts_are_not(plain):
    folder = plain[0] / "autograded/right" / HW
    nbformat.validate(notebook := nbformat.read(folder / "one.ipynb", as_version=4))
    shown = {kind: data for output in cell_of(notebook, "plot").outputs for kind, data in output.data.items()}
    assert shown["image/png"].startswith("iVBOR") and shown["text/html"] == "<b>bold</b>"
    assert "data:image/png" in cell_of(notebook, "why").source and (folder / "figure.png").is_file()
    other = nbformat.read(plain[0] / "autograded/edits" / HW / "two.ipynb", as_version=4)
    assert not any("<script" in cell.source for cell in other.cells)


def test_the_paperwork_works_there_and_shows_nothing_hidden(plain, tmp_path):
    course = shutil.copytree(plain[0], tmp_path / "course")
    enrol(course, "id\nlate\n")
    save(course / "in.zip", zipped({"late_one.ipynb": work(course, "one"), "late_two.ipynb": work(course, "two")}))
    assert "1 new" in gradschool(course, "collect", HW, "in.zip").stdout
    assert "wrong: 1 of 12" in gradschool(course, "review", HW).stdout
    gradschool(course, "review", HW, "--accept", "right")
    gradschool(course, "feedback", HW)
    page = words(course / "feedback/wrong" / HW / "two.html")
    assert "1 / 12" in page and "abs(x)" in page and "assert total == 30" in page
    assert "1 - 3" not in page and "-2" not in page and "SCHEME" not in page
    gradschool(course, "report", HW)
    assert "one: double" in words(course / "reports" / f"{HW}.html")
    rows = marks(course)
    assert [(rows[who]["score"], rows[who]["status"]) for who in ("right", "late")] == [
        ("8", "graded"),
        ("", "not_graded"),
    ]


def test_init_adds_one_file_and_then_the_buttons_run_our_grader(plain, tmp_path):
    course = shutil.copytree(plain[0], tmp_path / "course")
    before = {path: path.read_bytes() for path in course.rglob("*") if path.is_file()}
    gradschool(course, "init")
    assert "needs nothing more" in gradschool(course, "init", ".").stdout
    after = {path: path.read_bytes() for path in course.rglob("*") if path.is_file()}
    assert after.keys() - before.keys() == {course / "nbgrader_config.json"} and before.items() <= after.items()
    shutil.rmtree(course / "feedback", ignore_errors=True)
    assert "Pages written: 1" in run("nbgrader", "generate_feedback", HW, "--student", "half", cwd=course).stderr
    assert "Grading home work on cpu" in press(course, "autograde", "edits", lesson=HW)
    assert scores(course, "edits") == FULL


@pytest.mark.parametrize(
    ("named", "cause"), [("nowhere", "does not exist"), ("..", "more than"), ("source", "more than")]
)
def test_the_course_itself_cannot_be_named_as_data(plain, tmp_path, named, cause):
    course = shutil.copytree(plain[0], tmp_path / "course")
    save(course / "nbgrader_config.py", f"c.Grading.data = [{named!r}]".encode())
    assert cause in gradschool(course, "grade", HW, status=2).output


@pytest.mark.slow
def test_another_kernel_goes_to_stock_nbgrader(tmp_path, monkeypatch):
    spec = {
        "argv": [sys.executable, "-m", "ipykernel", "-f", "{connection_file}"],
        "display_name": "R",
        "language": "R",
    }
    save(tmp_path / "jupyter/kernels/ir/kernel.json", spec)
    monkeypatch.setenv("JUPYTER_PATH", str(tmp_path / "jupyter"))
    monkeypatch.setenv("PATH", f"{Path(program('x')).parent}:/usr/bin:/bin")
    course = tmp_path / "course"
    write_source(course, "r", "r1", graded("0.5", "t", 1), folder="source", kernel="ir", language="R")
    assert "generate_assignment r" in gradschool(course, "grade", "r", status=2).output
    run("nbgrader", "generate_assignment", "r", cwd=course)
    shutil.copytree(course / "release", course / "submitted/ada")
    assert "stock nbgrader, because the kernel of r1.ipynb is R" in gradschool(course, "grade", "r").output
    assert marks(course)["ada"]["score"] == "0.5"


@pytest.mark.slow
@pytest.mark.parametrize("assignment", ["ps1", "ps1_autotest"])
def test_nbgraders_own_example(tmp_path, assignment):
    ours = shutil.copytree(Path(nbgrader.__file__).parent / "docs/source/user_guide", tmp_path / "ours")
    for old in ("autograded", "feedback"):
        shutil.rmtree(ours / old)
    run("nbgrader", "generate_assignment", assignment, "--force", cwd=ours)
    shutil.copytree(ours / "source" / assignment, ours / "submitted/solved" / assignment)
    shutil.copytree(ours / "release" / assignment, ours / "submitted/blank" / assignment)
    stock = shutil.copytree(ours, tmp_path / "stock")
    run("nbgrader", "autograde", assignment, cwd=stock)
    gradschool(ours, "grade", assignment)
    for student in ("solved", "blank", *(("bitdiddle", "hacker") if assignment == "ps1" else ())):
        assert scores(ours, student) == scores(stock, student) != {}
