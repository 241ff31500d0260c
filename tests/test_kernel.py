"""A learner's days in a real kernel: restarts, slips, endless loops and debuggers."""

import json
import shutil

import pytest

from autograder.paths import NOTEBOOKS
from tests.classroom import gradschool
from tests.kernels import kernel_in, source_of
from tests.notebooks import FULL, LESSON, NEVER_CLEARS, RIGHT, blank, right_after, save

KEY = f"{LESSON}/train_step"
CHECK, HINT, SOLUTION = (f"autograder.{call}({KEY!r})" for call in ("check", "hint", "solution"))
SCOREBOARD = f"autograder.scoreboard({LESSON!r})"
IMPATIENT = f"from autograder.lessons import built_in; built_in({LESSON!r})['train_step'].seconds = 1"


@pytest.fixture
def work(tmp_path):
    gradschool(tmp_path, "start", "--no-launch")
    return tmp_path / "gradschool-work"


@pytest.fixture(scope="module")
def running(tmp_path_factory):
    with kernel_in(shutil.copytree(NOTEBOOKS / LESSON, tmp_path_factory.mktemp("work") / LESSON)) as started:
        started.run(source_of("setup_1"))
        started.run(IMPATIENT)
        # As on Colab. JupyterLab's kernel sends `breakpoint()` to its own debugger, which is off here.
        started.run("import pdb, sys; sys.breakpointhook = pdb.set_trace")
        yield started


@pytest.fixture
def kernel(running):
    """One kernel serves many tests. Each must leave it able to pass a right answer."""
    yield running
    running.run(RIGHT)
    assert "4 of 4 cases pass" in running.run(CHECK).text


def first_lesson(work):
    return json.loads(gradschool(work, "progress", "--json").stdout)["lessons"][0]


def test_points_and_hints_outlive_the_kernel_and_go_out_of_date(work):
    path = work / LESSON / f"{LESSON}.ipynb"
    with kernel_in(path.parent) as today:
        for cell in (source_of("setup_1"), RIGHT, CHECK, f"autograder.hint('{LESSON}/accumulate')"):
            assert not today.run(cell).error
    save(path, blank(train_step=RIGHT + "  # A comment changes nothing."))
    assert first_lesson(work)["score"] == 2

    with kernel_in(path.parent) as tomorrow:
        for name, cell in [("autograder", HINT), ("torch", "torch.ones(1)"), ("nn", "class Net(nn.Module): pass")]:
            assert f"`{name}` is not defined. A kernel forgets" in tomorrow.run(cell).text
        assert tomorrow.run("no_such_name").text == ""
        assert "`train_step` is not defined" in tomorrow.run(source_of("train_step_test")).text
        tomorrow.run(right_after("torch.ones(1)"))
        assert "Run the set-up cell" in tomorrow.run(CHECK).text
        tomorrow.run(RIGHT)
        assert f"2 of {FULL} points" in tomorrow.run(SCOREBOARD).text
        assert "Hint 2 of" in tomorrow.run(f"autograder.hint('{LESSON}/accumulate')").text
        shown = tomorrow.run("autograder.progress()")
        assert "Go on with clear_gradients in 01_zero_grad" in shown.text
        assert 'href="../02_parameters/02_parameters.ipynb"' in shown.html

        tomorrow.run(NEVER_CLEARS)
        assert all(words in tomorrow.run(SCOREBOARD).text for words in (f"0 of {FULL}", "out of date"))
    save(path, blank(train_step=NEVER_CLEARS))
    assert (first_lesson(work)["score"], first_lesson(work)["exercises"][0]["out_of_date"]) == (0, True)

    (record,) = path.parent.glob(".*.json")
    before = record.read_bytes()
    with kernel_in(path.parent, NBGRADER_EXECUTION="autograde") as grader:
        grader.run(source_of("setup_1"))
        assert "out of date" not in grader.run(SCOREBOARD).text
        grader.run(RIGHT + "\n" + CHECK)
    assert record.read_bytes() == before


def test_a_changed_helper_makes_the_result_out_of_date(kernel):
    for cell in ("def helper(): return 1", right_after("helper()"), CHECK, "x = y = loss = 3"):
        kernel.run(cell)
    assert f"2 of {FULL}" in kernel.run(SCOREBOARD).text
    kernel.run("def helper(): return 2")
    assert "out of date" in kernel.run(SCOREBOARD).text


def test_the_solution_comes_after_the_last_hint(kernel):
    key = f"{LESSON}/gan_step"
    assert "Hints left: 3" in kernel.run(f"autograder.solution({key!r})").text
    hints = [kernel.run(f"autograder.hint({key!r})").text for _ in range(3)]
    assert ["autograder.solution" in hint for hint in hints] == [False, False, True]
    shown = kernel.run(f"autograder.solution({key!r})").text
    assert ("d_optimizer.step()" in shown, "SOLUTION" in shown) == (True, False)


@pytest.mark.parametrize(
    ("cell", "cause"),
    [
        (RIGHT.replace("):", ")"), "SyntaxError"),
        (RIGHT.replace("    return", "  return"), "IndentationError"),
        ("import no_such_module\n" + NEVER_CLEARS, "ModuleNotFoundError"),
        ("@no_such_decorator\n" + NEVER_CLEARS, "NameError"),
    ],
)
def test_an_older_definition_is_not_passed_for_a_cell_that_failed(kernel, cell, cause):
    kernel.run(RIGHT)
    kernel.run(cell)
    shown = kernel.run(CHECK)
    assert f"did not run to its end: {cause}" in shown.text
    assert ("gradschool-passed" in shown.html, bool(shown.error)) == (False, True)


def test_an_error_below_the_definition_does_not_hide_it(kernel):
    kernel.run(right_after("pass") + "\n1 / 0")
    assert "4 of 4 cases pass" in kernel.run(CHECK).text


@pytest.mark.parametrize(
    ("lines", "named"),
    [
        (["while True: x = x + 0"], "line 2, in train_step: while True: x = x + 0"),
        (["import time", "time.sleep(1000)"], "line 3, in train_step: time.sleep(1000)"),
        (["while True:", " try: [model(x) for _ in range(99)]", " except: continue"], "line 3, in train_step: try:"),
        (["while True: print('again')"], "line 2, in train_step"),
    ],
)
def test_an_endless_loop_ends_in_a_card(kernel, lines, named):
    kernel.run(right_after(*lines))
    shown = kernel.run(CHECK)
    assert all(words in shown.text for words in ("✗ train_step · stopped", "still running after 1 seconds", named))
    assert ".py" not in shown.error
    assert "uses your answer" in kernel.run(f"autograder.notebook.solved({LESSON!r}, 'train_step')").text
    assert "had to be stopped" in kernel.run("autograder.notebook.runnable('train_step')").text


def test_the_stop_button_gives_a_card(kernel, tmp_path):
    kernel.run(IMPATIENT.replace("= 1", "= 600"))
    kernel.run(right_after(f"open({str(tmp_path / 'began')!r}, 'w').close()", "while True: x = x + 0"))
    shown = kernel.run(CHECK, stop_after=tmp_path / "began")
    kernel.run(IMPATIENT)
    assert all(words in shown.text for words in ("You stopped it.", "in train_step"))
    assert ".py" not in shown.error


def test_a_demonstration_that_never_ends_is_stopped(kernel):
    kernel.run("from autograder.kernel import judging; judging._DEMONSTRATION_SECONDS = 1")
    kernel.run(RIGHT)
    shown = kernel.run("if autograder.notebook.runnable('train_step'):\n    while True: pass")
    assert "Stopped. It was still running" in shown.error
    assert not kernel.run("import time; time.sleep(1.5)").error


def test_exit_in_an_answer_does_not_end_the_kernel(kernel):
    kernel.run(right_after("exit()"))
    assert "SystemExit" in kernel.run(CHECK).text


def test_a_breakpoint_works_and_its_time_does_not_count(kernel):
    kernel.run("waiting = [1]\n" + right_after("if waiting and waiting.pop(): breakpoint()"))
    shown = kernel.run(CHECK, typed=["import time; time.sleep(2)", "p 'axes', x.dim()", "c"])
    assert ("('axes', 2)" in shown.text.partition("✓")[0], "4 of 4 cases pass" in shown.text) == (True, True)


def test_leaving_the_debugger_ends_the_check(kernel):
    kernel.run(right_after("breakpoint()"))
    shown = kernel.run(CHECK, typed=["q"])
    assert (len(shown.prompts), "You left the debugger" in shown.text) == (1, True)


def test_debug_opens_where_the_answer_failed(kernel):
    kernel.run("1 / 0")
    kernel.run(right_after("mine = 6 * 7", "x[99]"))
    kernel.run(CHECK)
    assert "('mine', 42)" in kernel.run("%debug", typed=["p 'mine', mine", "q"]).text


def test_where_an_error_would_end_run_all_the_check_raises_none(kernel):
    kernel.run(NEVER_CLEARS + "\nimport os; os.environ['KAGGLE_KERNEL_RUN_TYPE'] = 'Batch'")
    shown = kernel.run(CHECK)
    graded = kernel.run("os.environ['NBGRADER_EXECUTION'] = 'autograde'\n" + CHECK)
    kernel.run("del os.environ['KAGGLE_KERNEL_RUN_TYPE'], os.environ['NBGRADER_EXECUTION']")
    assert ("Old gradients" in shown.text, shown.error, "Old gradients" in graded.error) == (True, "", True)


def test_a_damaged_record_is_an_empty_one(work):
    for content in (b"", b"[]", b'{"results": {"train_step": 1}, "hints": {}}', b"\xff"):
        save(work / LESSON / f".{LESSON}.progress.json", content)
        assert first_lesson(work)["score"] == 0


def test_progress_lists_every_lesson_and_names_a_wrong_folder(work, tmp_path):
    shutil.rmtree(work / "04_gather")
    for folder, arguments in [(work.parent, []), (work, []), (work / LESSON, []), (tmp_path, [work])]:
        printed = json.loads(gradschool(folder, "progress", *arguments, "--json").stdout)
        assert (len(printed["lessons"]), printed["lessons"][0]["max_score"]) == (12, FULL)
        assert printed["next"] == {"lesson": LESSON, "exercise": "train_step"}
    assert "no lessons in" in gradschool(tmp_path, "progress", "elsewhere", status=2).output
