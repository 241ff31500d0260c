"""Harmless edits, in any combination, leave the score as it was."""

import copy
import json
import random

import pytest

from autograder.grading.one_notebook import built_in_master
from autograder.grading.plan import plan
from autograder.grading.reading import read_notebook
from autograder.grading.repair import rebuild
from tests.messy import from_colab, stripped
from tests.notebooks import (
    FULL,
    LESSON,
    NEVER_CLEARS,
    RIGHT,
    add,
    blank,
    cell_of,
    code,
    markdown,
    remove,
    right_after,
    save,
    solved,
)

MASTER = built_in_master(LESSON)
ANSWERS = [cell.grade_id for cell in MASTER.cells if cell.role == "answer"]
SCRATCH = ["print(w)", "x = torch.ones(3)", "1 / 0", "%pwd", "def unfinished(:", "import torch", "model = None", ""]


def is_answer(cell):
    return any(f"def {name}(" in cell["source"] for name in ANSWERS)


def anywhere(cells, cell, choose):
    cells.insert(choose.randint(0, len(cells)), copy.deepcopy(cell))


def copy_a_cell(cells, choose):
    anywhere(cells, choose.choice(cells), choose)


def move_a_cell(cells, choose):
    anywhere(cells, cells.pop(choose.randrange(len(cells))), choose)


def delete_a_cell_that_is_no_answer(cells, choose):
    cells.remove(choose.choice([cell for cell in cells if not is_answer(cell)]))


def paste_a_starter(cells, choose):
    anywhere(cells, cell_of(blank(), choose.choice(ANSWERS)), choose)


def paste_from_another_lesson(cells, choose):
    anywhere(cells, choose.choice([c for c in blank("02_parameters")["cells"] if "nbgrader" in c["metadata"]]), choose)


def write_an_answer_in_a_new_cell(cells, choose):
    name = choose.choice(ANSWERS)
    cell = next(cell for cell in cells if f"def {name}(" in cell["source"])
    work, cell["source"] = cell["source"], cell_of(blank(), name)["source"]
    anywhere(cells, code(work), choose)


def add_a_scratch_cell(cells, choose):
    anywhere(cells, choose.choice([code, markdown])(choose.choice(SCRATCH)), choose)


def spoil_metadata(cells, choose):
    choose.choice(cells)["metadata"] = choose.choice([{}, {"nbgrader": {}}, {"nbgrader": None}, {"tags": ["x"]}])


def add_a_comment(cells, choose):
    choose.choice(cells)["source"] += "\n# I am not sure about this."


def use_windows_line_ends(cells, choose):
    cell = choose.choice(cells)
    cell["source"] = cell["source"].replace("\r\n", "\n").replace("\n", "\r\n")


EDITS = [
    *(copy_a_cell, move_a_cell, delete_a_cell_that_is_no_answer, paste_a_starter, paste_from_another_lesson),
    *(write_an_answer_in_a_new_cell, add_a_scratch_cell, spoil_metadata, add_a_comment, use_windows_line_ends),
]


def mixed():
    return solved(train_step=NEVER_CLEARS, accumulate=cell_of(blank(), "accumulate")["source"])


def messed_up(seed):
    choose, notebook = random.Random(seed), mixed()
    for edit in choose.choices(EDITS, k=choose.randint(3, 25)):
        edit(notebook["cells"], choose)
    notebook = choose.choice([lambda same: same, stripped, from_colab])(notebook)
    return json.dumps(notebook, ensure_ascii=False).encode(choose.choice(["utf-8", "utf-8-sig", "utf-16"]))


@pytest.mark.parametrize("seed", [*range(20), *(pytest.param(n, marks=pytest.mark.slow) for n in range(20, 200))])
def test_harmless_edits_change_no_score(scored, seed):
    result = scored(messed_up(seed)).result
    lost = {test.exercise: test.verdict.status for test in result.tests if not test.score}
    assert lost == {"train_step": "failed", "accumulate": "not_attempted"}
    assert result.score == FULL - 5


def rebuilt(tmp_path, notebook):
    return rebuild(MASTER, read_notebook(save(tmp_path / "mine.ipynb", notebook)).cells)


@pytest.mark.parametrize("seed", range(100))
def test_a_rebuilt_notebook_has_each_of_the_lessons_cells_once(tmp_path, seed):
    slots = rebuilt(tmp_path, messed_up(seed)).slots
    assert sorted(slot.master.blank.id for slot in slots if slot.master) == sorted(c.blank.id for c in MASTER.cells)


def test_a_written_answer_in_a_new_cell_is_found(tmp_path):
    notebook = add(blank(), markdown("Momentum moves it."), after="none_or_zeros")
    (written,) = [slot for slot in rebuilt(tmp_path, notebook).slots if slot.master and slot.master.role == "written"]
    assert written.cell.source == "Momentum moves it."


def test_a_students_own_cells_are_kept_where_they_were(tmp_path):
    slots = rebuilt(tmp_path, add(solved(), markdown("My notes"), before="accumulate")).slots
    sources = [slot.cell.source for slot in slots]
    assert slots[sources.index("My notes") + 1].master.grade_id == "accumulate"


def test_an_earlier_version_that_passes_is_counted_and_flagged(scored):
    result = scored(add(solved(train_step=RIGHT), NEVER_CLEARS, after="train_step")).result
    assert (result.score, result.status) == (FULL, "needs_review")
    assert "earlier one passes" in result.problems[0]


def around_the_test(above, answer, below):
    return add(add(solved(train_step=answer), above, before="train_step"), below)


REPEATED = "import torch.nn.functional as F"
THROUGH_A_HELPER = f"import functools\nhelp_me = functools.partial(helper)\n{right_after('help_me()')}"
HELD_AS_A_DEFAULT = f"def first(sizes=SIZES): return sizes[0]\n{right_after('first()')}"
NEEDS_THE_CELL_BELOW = {
    "constant": ("1", right_after("LATE"), "LATE = 1"),
    "helper's constant": ("def helper(): return LATE", THROUGH_A_HELPER, "LATE = 1"),
    "other import": ("1", right_after("F.pi"), "import math as F"),
    "submodule": ("1", right_after("torch.utils.benchmark.Timer"), "import torch.utils.benchmark"),
    "import that mends a name": ("F = None", right_after("F.relu"), REPEATED),
    "import that mends a star": ("from stars import *", right_after("F.relu"), REPEATED),
    "import that mends exec": ("exec('F = None')", right_after("F.relu"), REPEATED),
    "list that grows": ("SIZES = []", HELD_AS_A_DEFAULT, "SIZES += [1]"),
    "list that grows in a loop": ("SIZES = []", HELD_AS_A_DEFAULT, "for n in (1, 2): SIZES += [n]"),
    "list that is appended to": ("SIZES = []", HELD_AS_A_DEFAULT, "SIZES.append(1)"),
    "new item": ("SIZES = {}", HELD_AS_A_DEFAULT, "SIZES[0] = 1"),
    "new attribute": ("class Config: pass", right_after("Config.size"), "Config.size = 1"),
}


@pytest.mark.parametrize("row", NEEDS_THE_CELL_BELOW)
def test_a_test_runs_again_if_a_cell_below_it_can_change_its_result(scored, row):
    above, answer, below = NEEDS_THE_CELL_BELOW[row]
    result = scored(around_the_test(above, answer, below), files={"stars.py": b"F = None"}).result
    assert result.score == FULL and any("again" in repair for repair in result.repairs)


@pytest.mark.parametrize(
    ("above", "answer", "below"),
    [
        ("1", right_after("F.relu"), REPEATED),
        ("1", f"for n in range(2): print(n)\n{RIGHT}", "n = 3"),
        ("SIZE = 2", f"ONES = torch.ones(SIZE)\n{right_after('ONES')}", "SIZE = 3"),
        ("SIZES = []", HELD_AS_A_DEFAULT, "print(SIZES); torch.manual_seed(0)"),
    ],
)
def test_a_test_runs_once_if_none_can(tmp_path, above, answer, below):
    steps = plan(rebuilt(tmp_path, around_the_test(above, answer, below)).slots)
    assert sum(step.check.endswith("/train_step") for step in steps) == 1


@pytest.mark.parametrize(("below", "runs"), [("SIZES += [1]", 2), ("SIZES.append(1)", 1)])
def test_outside_a_lesson_a_change_in_place_counts_only_if_it_sets_the_name(tmp_path, below, runs):
    slots = rebuilt(tmp_path, around_the_test("SIZES = []", HELD_AS_A_DEFAULT, below)).slots
    assert sum(step.check.endswith("/train_step") for step in plan(slots, is_lesson=False)) == runs


def test_a_deleted_answer_is_not_attempted(scored):
    first = scored(remove(solved(), "train_step")).result.tests[0]
    assert (first.score, first.verdict.status) == (0, "not_attempted")


def test_a_demonstration_runs_only_if_a_students_cell_needs_it(tmp_path):
    def runs_the_first_one(notebook, **options):
        return any("def fit_line" in step.source for step in plan(rebuilt(tmp_path, notebook).slots, **options))

    assert not runs_the_first_one(solved())
    assert runs_the_first_one(solved(), demonstrations=True)
    assert runs_the_first_one(solved(train_step=right_after("fit_line")))
    assert runs_the_first_one(solved(train_step=right_after("globals()['fit_line']")))


def test_skipping_demonstrations_changes_no_verdict(scored):
    assert scored(mixed(), demonstrations=True).result == scored(mixed()).result


@pytest.mark.parametrize(
    "source",
    [
        pytest.param("if 0:\n" + "    !ls\n" * 600, marks=pytest.mark.slow),
        "(" * 5000,
        "x = " + "-" * 50_000 + "1",
        "a\0b",
        "9" * 10_000,
        "%%\n",
        "x = %",
        "\\\n?",
    ],
    ids=range(8),
)
def test_a_cell_that_trips_a_parser_costs_nothing(scored, source):
    assert scored(add(solved(), source, before="train_step")).result.score == FULL
