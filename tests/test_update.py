"""`gradschool start --update` on a folder that the first edition made."""

import json
import shutil
from pathlib import Path

import pytest

from autograder.demo.simulation import with_answers
from autograder.grading.one_notebook import built_in_master, check_notebook
from autograder.paths import NOTEBOOKS, lesson_names
from tests.classroom import configure, gradschool
from tests.kernels import kernel_in
from tests.notebooks import FULL, LESSON, NEVER_CLEARS, RIGHT, add, cell_of, code, markdown, place, remove, save

STORED = Path(__file__).parent / "fixtures/0.1.0"


@pytest.fixture
def old(tmp_path):
    shutil.unpack_archive(STORED / "started-folder.zip", tmp_path / "work")
    return tmp_path / "work"


def path_of(folder, lesson=LESSON):
    return folder / lesson / f"{lesson}.ipynb"


def read(path):
    return json.loads(path.read_bytes())


def texts(notebook):
    return ["".join(cell["source"]) for cell in notebook["cells"]]


def start(folder, *options, status=0):
    return gradschool(folder.parent, "start", folder, "--no-launch", *options, status=status).output


def test_every_lesson_is_updated_with_its_answers_and_the_old_file_is_kept(old):
    before, released = {}, lesson_names(old, ".ipynb")
    for lesson in released:
        cells = built_in_master(lesson).cells
        answers = {cell.grade_id: cell.source for cell in cells if cell.role in ("answer", "written")}
        before[lesson] = answers, save(path_of(old, lesson), with_answers(path_of(old, lesson), answers)).read_bytes()
    assert f"Out of date: contents, {', '.join(released)}." in start(old)
    assert released != lesson_names(old, ".ipynb") == lesson_names()
    assert path_of(old).read_bytes() == before[LESSON][1]

    start(old, "--update")
    for lesson, (answers, content) in before.items():
        assert texts(read(path_of(old, lesson))) == texts(with_answers(path_of(NOTEBOOKS, lesson), answers))
        assert (old / "earlier-editions" / f"{lesson}_before_update_1.ipynb").read_bytes() == content
    assert texts(read(old / "contents.ipynb")) == texts(read(NOTEBOOKS / "contents.ipynb"))
    assert "Out of date" not in start(old)
    assert "up to date" in start(old, "--update")


def test_own_cells_and_edits_keep_their_text_outputs_and_order(old, quick):
    notebook = with_answers(path_of(old), {"train_step": RIGHT, "none_or_zeros": "Mine. ![](attachment:a.png)"})
    output = {"output_type": "stream", "name": "stdout", "text": "größe\n"}
    picture = {"a.png": {"image/png": "AAAA"}}
    cell_of(notebook, "none_or_zeros")["attachments"] = picture
    cell_of(notebook, "train_step").update(outputs=[output], execution_count=6)
    cell_of(notebook, "setup_1")["source"] += "\nimport math"
    demonstration = next(cell for cell in notebook["cells"] if "def fit_line" in cell["source"])
    demonstration["source"] += "\n# My remark."
    add(notebook, code("print('größe')") | {"outputs": [output], "execution_count": 7}, after="train_step_test")
    add(notebook, markdown("A note."), before="none_or_zeros")
    add(remove(notebook, "accumulate"), "def accumulate(model, loss_fn, micro_batches): return 0.0")
    closing = next(i for i, text in enumerate(texts(notebook)) if "def train_on_digits" in text)
    notebook["cells"].insert(closing + 1, code("train_on_digits"))
    notebook["metadata"]["kernelspec"]["name"] = "mine"
    earned = check_notebook(save(path_of(old), notebook))[1].score

    start(old, "--update")
    new = read(path_of(old))
    joined = "\n".join(texts(new))
    order = ["import math", "# My remark.", RIGHT, "größe", "run_device =", "\ntrain_on_digits\n", "A note.", "Mine."]
    assert [joined.index(words) for words in order] == sorted(joined.index(words) for words in order)
    assert "return 0.0" in joined
    assert new["cells"][place(new, "train_step_test") + 1]["outputs"] == [output]
    assert cell_of(new, "train_step")["outputs"] == [output]
    assert cell_of(new, "none_or_zeros")["attachments"] == picture
    assert new["metadata"]["kernelspec"]["name"] == "mine"
    assert check_notebook(path_of(old))[1].score == earned == 2

    import nbformat

    nbformat.validate(nbformat.read(path_of(old), as_version=4))
    grade_ids = [cell["metadata"]["nbgrader"]["grade_id"] for cell in new["cells"] if "nbgrader" in cell["metadata"]]
    assert len(grade_ids) == len(set(grade_ids))


def test_an_edited_cell_goes_below_the_new_edition_of_it(old):
    notebook = with_answers(path_of(old), {})
    edited = next(cell for cell in notebook["cells"] if "def train_on_digits" in cell["source"])
    edited["source"] += "\n# Mine."
    save(path_of(old), notebook)
    start(old, "--update")
    new = texts(read(path_of(old)))
    assert new[new.index(edited["source"]) - 1].startswith("run_device =")


def test_start_in_a_lessons_folder_makes_no_second_course(old):
    assert f"in {old}. New files: 4" in start(old / LESSON)  # The lessons that the first edition did not have.


def test_a_notebook_of_the_first_edition_is_graded_with_no_false_repairs(old, quick):
    result = check_notebook(save(path_of(old), with_answers(path_of(old), {"train_step": RIGHT})))[1]
    assert (result.score, result.max_score, result.repairs, result.status) == (2, FULL, [], "graded")
    assert "none_or_zeros" in result.unanswered


def test_a_notebook_with_no_metadata_left_keeps_its_work(old):
    notebook = with_answers(path_of(old), {"train_step": NEVER_CLEARS}) | {"metadata": {}}
    for cell in notebook["cells"]:
        cell["metadata"] = {}
        del cell["id"]
    save(path_of(old), notebook)
    start(old, "--update")
    assert cell_of(read(path_of(old)), "train_step")["source"] == NEVER_CLEARS


def test_a_damaged_or_misnamed_file_is_left_alone_and_the_others_are_updated(old):
    save(path_of(old), b'{"cells": [')
    shutil.copy(path_of(old, "04_gather"), path_of(old, "02_parameters"))
    assert start(old).count("is damaged, or is not that lesson") == 2
    shown = gradschool(old, "progress").output
    assert (shown.count("is damaged, or is not that lesson"), "of 330 points" in shown) == (2, True)
    said = start(old, "--update", status=1)
    assert all(words in said for words in ("is damaged", "holds the lesson 04_gather", "Updated 08_clinic"))
    assert path_of(old).read_bytes() == b'{"cells": ['


def test_a_second_update_keeps_the_first_old_file(old):
    first = path_of(old).read_bytes()
    start(old, "--update")
    save(
        path_of(old), with_answers(old / "earlier-editions" / f"{LESSON}_before_update_1.ipynb", {"train_step": RIGHT})
    )
    gradschool(old / LESSON, "start", "--update", "--no-launch")
    assert (old / "earlier-editions" / f"{LESSON}_before_update_1.ipynb").read_bytes() == first
    assert (old / "earlier-editions" / f"{LESSON}_before_update_2.ipynb").is_file()


def test_an_instructors_edition_is_left_alone_and_may_turn_solutions_off(old, course):
    from autograder.authoring.release import release
    from autograder.grading.course import Course

    configure(course, "c.Grading.solutions = False")
    assert "out of date" in gradschool(course, "build", LESSON, "--check", status=1).output
    handed_out = release(course, LESSON, Course(course).config)
    assert LESSON not in gradschool(course, "build", LESSON, "--check").output
    notebook = read(handed_out)
    notebook["metadata"]["gradschool"]["edition"] = "older"
    reweighted = read(path_of(old, "04_gather"))
    reweighted["metadata"]["gradschool"]["points"]["q_loss"] = 9
    before = [save(path_of(old), notebook).read_bytes(), save(path_of(old, "04_gather"), reweighted).read_bytes()]

    assert start(old, "--update").count("your instructor's edition") == 2
    assert [path_of(old).read_bytes(), path_of(old, "04_gather").read_bytes()] == before
    with kernel_in(old / LESSON) as kernel:
        shown = kernel.run(f"import autograder\nfor _ in range(4): autograder.hint('{LESSON}/train_step')")
        assert "solution" not in shown.text
        assert "turned the solutions off" in kernel.run(f"autograder.solution('{LESSON}/train_step')").text
    configure(course, "c.Grading.solutions = 'no'")
    assert "setting is wrong" in gradschool(course, "build", LESSON, status=2).output
