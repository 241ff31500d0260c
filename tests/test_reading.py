"""A file that cannot be graded is refused by name."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from autograder.errors import UserError
from autograder.grading import reading
from autograder.grading.finding import Found, Missing, find_notebooks
from autograder.grading.one_notebook import built_in_master, identify
from autograder.grading.reading import Unreadable, read_notebook
from autograder.grading.submission import prepare
from autograder.times import read_timestamp
from tests.notebooks import LESSON, code, save, solved

MASTER = built_in_master(LESSON)


def nested(levels):
    return b'{"cells": [], "metadata": ' + b"[" * levels + b"]" * levels + b"}"


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "is empty"),
        (b"<html>Please log in</html>", "not valid JSON"),
        (b"PK\x03\x04\xff\xfe\x90\x91", "not UTF-8"),
        (b"[1, 2]", "no list of cells"),
        (b'{"worksheets": [], "nbformat": 3}', "format 4"),
        (b'{"cells": [{"cell_type": "code", "source": 3}]}', "not text"),
        (nested(reading.MAX_NESTING + 1), "nesting limit"),
        (nested(1_000_000), "nesting limit"),
        ({"cells": [code("")] * (reading.MAX_CELLS + 1)}, "limit of 2000 cells"),
        ({"cells": [code("x" * 3_000_000)]}, "MB of code"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_the_cause_and_the_file_are_named(tmp_path, content, cause):
    with pytest.raises(Unreadable, match=f"mine.ipynb.*{cause}"):
        read_notebook(save(tmp_path / "mine.ipynb", content))


def test_a_huge_file_is_refused_without_reading_it(tmp_path):
    with (tmp_path / "huge.ipynb").open("wb") as file:
        file.truncate(2**40)
    with pytest.raises(Unreadable, match="huge.ipynb is over the size limit of 64 MB"):
        read_notebook(tmp_path / "huge.ipynb")


def test_a_link_to_the_solution_is_no_submission(tmp_path):
    (tmp_path / "work").mkdir()
    (tmp_path / "work" / f"{LESSON}.ipynb").symlink_to(save(tmp_path / "solution.ipynb", solved()))
    with pytest.raises(Missing):
        find_notebooks(tmp_path / "work", [MASTER])


def test_a_link_to_a_classmates_folder_is_no_submission(tmp_path):
    (tmp_path / "work").symlink_to(save(tmp_path / "ada" / f"{LESSON}.ipynb", solved()).parent)
    with pytest.raises(Missing):
        find_notebooks(tmp_path / "work", [MASTER])


def files_for_the_worker(folder):
    save(folder / f"{LESSON}.ipynb", solved())
    save(folder / "mine.py", b"x = 1")
    return set(prepare([MASTER], find_notebooks(folder, [MASTER]), folder).job.files) - {MASTER.file}


def test_a_students_own_checks_do_not_reach_the_worker(tmp_path):
    save(tmp_path / "checks.py", b"EXERCISES = []")
    assert files_for_the_worker(tmp_path) == {"mine.py"}


def test_a_linked_module_does_not_reach_the_worker(tmp_path):
    (tmp_path / "helper.py").symlink_to(save(tmp_path / "../answers.py", b"secret"))
    assert files_for_the_worker(tmp_path) == {"mine.py"}


def test_a_foreign_notebook_is_named_as_such(tmp_path):
    with pytest.raises(UserError, match="mine.ipynb is not a gradschool lesson"):
        identify(read_notebook(save(tmp_path / "mine.ipynb", {"cells": [code("print(1)")]})), tmp_path)


KEYS = st.sampled_from(["cell_type", "source", "metadata", "nbgrader", "grade_id", "id", "attachments", "image/png"])
LEAVES = st.none() | st.integers() | st.text() | st.sampled_from(["code", "markdown", "train_step"])
VALUES = st.recursive(LEAVES, lambda inner: st.lists(inner, max_size=3) | st.dictionaries(KEYS, inner))
CELLS = st.builds(lambda cell, rest: cell | rest, st.builds(code, st.text()), st.dictionaries(KEYS, VALUES, max_size=2))


@settings(deadline=None, derandomize=True, database=None)
@given(st.lists(CELLS, max_size=4))
def test_any_json_is_refused_plainly_or_gets_every_test(tmp_path_factory, cells):
    path = save(tmp_path_factory.getbasetemp() / "any.ipynb", json.dumps({"cells": cells}).encode())
    try:
        notebook = read_notebook(path)
    except Unreadable as error:
        assert "any.ipynb" in str(error)
    else:
        steps = prepare([MASTER], [Found(path, notebook)]).job.steps
        assert {step.check for step in steps if step.check} == {test.check for test in MASTER.tests}


@pytest.mark.parametrize(
    "written",
    ["2026-01-31 04:59:00.000000 UTC", "2026-01-30 23:59:00 -0500", "2026-01-31T04:59Z", "2026-01-31 04:59\n"],
)
def test_a_timestamp_is_read_as_utc(tmp_path, written):
    (tmp_path / "timestamp.txt").write_text(written)
    assert str(read_timestamp(tmp_path)) == "2026-01-31 04:59:00"
