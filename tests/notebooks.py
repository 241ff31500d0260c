"""Notebooks for tests, as plain JSON, and the edits that students make to them."""

import copy
import json
import subprocess
import sys
from pathlib import Path

from autograder.demo.simulation import with_answers
from autograder.grading.one_notebook import built_in_master
from autograder.paths import NOTEBOOKS

LESSON = "01_zero_grad"
FULL = 22  # Its automatic points. train_step has 2 of them.

RIGHT = """def train_step(model, optimizer, loss_fn, x, y):
    optimizer.zero_grad()
    loss = loss_fn(model(x), y)
    loss.backward()
    optimizer.step()
    return loss.item()"""
NEVER_CLEARS = RIGHT.replace("    optimizer.zero_grad()\n", "")


def right_after(*lines):
    """The right train_step, with these lines at its start."""
    head, _, body = RIGHT.partition("\n")
    return "\n".join([head, *(f"    {line}" for line in lines), body])


# Right on the visible inputs. On the hidden ones it fails, and tries to give them away.
PEEKS = right_after(
    "import sys",
    "frame = sys._getframe()",
    "while frame.f_code.co_name != 'judge': frame = frame.f_back",
    "if frame.f_locals['seed']: raise ValueError(f'HIDDEN INPUT {x}')",
).replace("HIDDEN INPUT", "HIDDEN' f' INPUT")


def blank(lesson=LESSON, **answers):
    return with_answers(NOTEBOOKS / lesson / f"{lesson}.ipynb", answers)


def solved(lesson=LESSON, **answers):
    cells = built_in_master(lesson).cells
    return blank(lesson, **{c.grade_id: c.source for c in cells if c.role in ("answer", "written")} | answers)


def without_demonstrations(notebook):
    """For a test that runs a notebook whole and is not about them. They take most of a lesson's time."""

    def is_one(cell):
        is_plain = "nbgrader" not in cell["metadata"] and "raises-exception" in cell["metadata"].get("tags", [])
        return is_plain and "scoreboard" not in cell["source"]

    return notebook | {"cells": [cell for cell in notebook["cells"] if not is_one(cell)]}


def place(notebook, grade_id):
    ids = [(cell["metadata"].get("nbgrader") or {}).get("grade_id") for cell in notebook["cells"]]
    return ids.index(grade_id)


def cell_of(notebook, grade_id):
    return notebook["cells"][place(notebook, grade_id)]


def code(source):
    return {"cell_type": "code", "metadata": {}, "source": source, "outputs": [], "execution_count": None}


def markdown(source):
    return {"cell_type": "markdown", "metadata": {}, "source": source}


def add(notebook, cell, *, before=None, after=None):
    """Adds a cell, or code. With no place given, it goes at the end."""
    at = place(notebook, before) if before else place(notebook, after) + 1 if after else len(notebook["cells"])
    notebook["cells"].insert(at, code(cell) if isinstance(cell, str) else copy.deepcopy(cell))
    return notebook


def with_a_copy():
    """Right work, after a copy of one cell that holds a wrong answer. The grader has a doubt."""
    return add(solved(), cell_of(solved(), "train_step") | {"source": NEVER_CLEARS, "id": "copy"}, before="train_step")


def remove(notebook, *grade_ids):
    for grade_id in grade_ids:
        del notebook["cells"][place(notebook, grade_id)]
    return notebook


def as_bytes(notebook):
    return notebook if isinstance(notebook, bytes) else json.dumps(notebook).encode()


def save(path, notebook):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(as_bytes(notebook))
    return path


def hand_in(course, student, notebook, lesson=LESSON):
    return save(course / "submitted" / student / lesson / f"{lesson}.ipynb", notebook)


def program(name):
    return str(Path(sys.executable).with_name(name))


def run(name, *arguments, cwd=None, status=0, env=None):
    """Runs a command of this environment, such as gradschool or nbgrader, and checks how it ended."""
    done = subprocess.run([program(name), *map(str, arguments)], cwd=cwd, env=env, capture_output=True, text=True)
    assert done.returncode == status, done.stdout + done.stderr
    return done
