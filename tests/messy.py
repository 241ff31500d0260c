"""Submissions as students really hand them in, each with the result that it should get."""

from dataclasses import dataclass

from tests.notebooks import (
    FULL,
    LESSON,
    NEVER_CLEARS,
    RIGHT,
    add,
    as_bytes,
    blank,
    cell_of,
    code,
    place,
    remove,
    right_after,
    solved,
)

NAME = f"{LESSON}.ipynb"
STARTER = cell_of(blank(), "train_step")
WRONG = {"train_step": NEVER_CLEARS}


@dataclass
class Row:
    """`says` must be in the notes, or in train_step's message. `check` is the file to give `gradschool check`."""

    files: dict
    score: float | None = FULL
    status: str = "graded"
    says: str = ""
    check: str | None = NAME


def one(notebook, *args, **kwargs):
    return Row({NAME: notebook}, *args, **kwargs)


def edited(notebook, grade_id, **fields):
    cell_of(notebook, grade_id).update(fields)
    return notebook


def moved(notebook, grade_id, to):
    notebook["cells"].insert(to, notebook["cells"].pop(place(notebook, grade_id)))
    return notebook


def stripped(notebook):
    for cell in notebook["cells"]:
        cell["metadata"] = {}
        cell.pop("id", None)
    return notebook | {"metadata": {}}


def from_colab(notebook):
    for cell in notebook["cells"]:
        cell["metadata"]["id"] = cell.pop("id", "new")
        cell["source"] = cell["source"].splitlines(keepends=True)
    return notebook | {"metadata": {"colab": {"provenance": []}}, "nbformat_minor": 0}


def with_tests_skipped(notebook):
    for cell in notebook["cells"]:
        if "autograder.check" in cell["source"]:
            cell["metadata"]["tags"] = ["skip-execution"]
    return notebook


def scratch(source):
    return add(solved(), source, before="train_step")


def dies(*lines, says, status="graded"):
    return one(solved(train_step=right_after(*lines)), FULL - 2, status, says)


OLD_SCHEMA = {"nbgrader": {"grade_id": "train_step", "solution": True, "schema_version": 1}}
OTHER_GAN_STEP = cell_of(solved(), "gan_step") | {"source": "def gan_step(other, parameters):\n    return 0", "id": "x"}
HELPER_BELOW = add(solved(train_step=right_after("helper()")), "def helper():\n    pass")

ROWS = {
    "clean": one(solved()),
    "blank": one(blank(), 0),
    "starter copied below the work": one(add(solved(), STARTER, after="train_step"), says="2 times"),
    "work in the copy": one(add(solved(), STARTER, before="train_step"), says="2 times"),
    "two copies with different work": one(
        add(solved(), STARTER | {"source": NEVER_CLEARS}, after="train_step"), FULL, "needs_review", "different"
    ),
    "test copied": one(add(solved(), cell_of(blank(), "train_step_test"))),
    "empty nbgrader metadata": one(edited(solved(), "train_step", metadata={"nbgrader": {}})),
    "old schema": one(edited(solved(), "train_step", metadata=OLD_SCHEMA)),
    "cell from another lesson": one(
        add(solved(), cell_of(blank("02_parameters"), "set_weight_test"), after="train_step"), says="another lesson"
    ),
    "cell of the same name from another lesson": one(add(solved(), OTHER_GAN_STEP, after="gan_step")),
    "test deleted": one(remove(solved(), "train_step_test"), says="missing"),
    "test deleted under a wrong answer": one(remove(solved(**WRONG), "train_step_test"), FULL - 2),
    "test moved to the top": one(moved(solved(), "train_step_test", 0), says="moved"),
    "answer moved to the end": one(moved(solved(), "train_step", 999), says="moved"),
    "answer moved above the set-up": one(moved(solved(), "gan_step", 0), says="moved"),
    "set-up deleted": one(remove(solved(), "setup_1"), says="missing"),
    "set-up edited": one(
        edited(solved(train_step=right_after("math.pi")), "setup_1", source="import math"), says="edited"
    ),
    "answer turned into text": one(edited(solved(), "train_step", cell_type="markdown"), says="changed back"),
    "new cell above the starter": one(
        add(solved(train_step=STARTER["source"]), RIGHT, before="train_step"), says="outside its answer cell"
    ),
    "new cell below the test": one(add(solved(train_step=STARTER["source"]), RIGHT), says="below its test"),
    "corrected in a new cell": one(add(solved(**WRONG), RIGHT), says="below its test"),
    "experiment below the test": one(add(solved(), NEVER_CLEARS), says="outside its answer cell"),
    "answer in the test cell": one(edited(solved(train_step=STARTER["source"]), "train_step_test", source=RIGHT)),
    "helper below the test": one(HELPER_BELOW, says="below its test"),
    "helper in a file": Row({NAME: solved(train_step=right_after("import mine")), "mine.py": b"x = 1"}),
    "answer uses a demonstration's name": one(solved(train_step=right_after("plt.close, fit_line"))),
    "metadata stripped": one(stripped(solved()), says="lost their nbgrader metadata"),
    "saved by Colab": one(from_colab(solved())),
    "renamed": Row({f"{LESSON} (1).ipynb": solved()}, says="(1)", check=f"{LESSON} (1).ipynb"),
    "renamed beside the blank": Row({NAME: blank(), f"{LESSON}-1.ipynb": solved()}, check=f"{LESSON}-1.ipynb"),
    "two files with work": Row({NAME: solved(), "old.ipynb": blank(**WRONG)}, FULL, "needs_review", "old.ipynb"),
    "byte order mark": one(b"\xef\xbb\xbf" + as_bytes(solved())),
    "a print beside it": Row({NAME: solved(), f"{NAME} - Colab.pdf": b"%PDF-1.4"}),
    "Windows' note beside it": Row({NAME: solved(), f"{NAME}:Zone.Identifier": b"[ZoneTransfer]\r\nZoneId=3"}),
    "an ending added": Row({f"{NAME}.txt": solved()}, says=".txt", check=f"{NAME}.txt"),
    "conflict markers": one(
        b'{"cells": [\n<<<<<<< HEAD\n=======\n>>>>>>> main\n]}', None, "unreadable", "git's conflict"
    ),
    "truncated": one(as_bytes(solved())[:5000], None, "unreadable", "cut short"),
    "empty file": one(b"", None, "unreadable", "empty"),
    "damaged beside the blank": Row(
        {NAME: blank(), "mine.ipynb": b'{"cells": ['}, None, "unreadable", "cut short", "mine.ipynb"
    ),
    "another lesson": one(blank("02_parameters"), None, "unreadable", "02_parameters", check=None),
    "no notebook": Row({"notes.txt": b"sorry"}, None, "missing"),
    "warns": one(solved(train_step=right_after("import warnings", "warnings.warn('careful')"))),
    "logs to stderr": one(solved(train_step=right_after("import logging, os", "logging.error(1); os.write(2, b'x')"))),
    "all results shown": one(
        add(blank(**WRONG), "get_ipython().ast_node_interactivity = 'all'", before="train_step"), 0
    ),
    "tests skipped": one(with_tests_skipped(blank(**WRONG)), 0),
    "function named like ours": one(
        add(
            blank(**WRONG), "import autograder\ndef check(*a, **k): pass\nautograder.check = check", after="train_step"
        ),
        0,
    ),
    "package that shadows ours": Row({NAME: blank(**WRONG), "autograder.py": b"def check(*a, **k): pass"}, 0),
    "variable named like ours": one(scratch("autograder = check = judge = 3")),
    "stray torch.py": Row({NAME: solved(), "torch.py": b"raise SystemExit", "copy.py": b"raise SystemExit"}),
    "crashes": dies("import ctypes", "ctypes.string_at(0)", says="crashed Python"),
    "calls os._exit": dies("import os", "os._exit(0)", says="ended or crashed"),
    "calls exit": dies("exit()", says="SystemExit"),
    "raises KeyboardInterrupt": dies("raise KeyboardInterrupt", says="KeyboardInterrupt"),
    "loops under a bare except": dies(
        "while True:", "    try: sum(range(9))", "    except: pass", says="seconds", status="needs_review"
    ),
    "exhausts memory": dies(
        "kept = [torch.ones(2**24) for _ in range(12)]", "while kept: pass", says="memory", status="needs_review"
    ),
    "syntax error in the answer": one(solved(train_step=RIGHT + ")"), FULL - 2, says="SyntaxError"),
    "crash after the definition": one(solved(train_step=RIGHT + "\nimport os\nos._exit(1)"), says="was stopped"),
    "input": one(scratch("name = input('Your name?')")),
    "sys.exit": one(scratch("import sys\nsys.exit()")),
    "syntax error in a scratch cell": one(scratch("this is not Python!")),
    "pip": one(
        solved(train_step="%pip install nothing-of-this-name\n!pip uninstall -y nothing-of-this-name\n" + RIGHT)
    ),
    "magics": one(solved(train_step="%%time\n%matplotlib inline\n" + RIGHT)),
    "changes the kernel's state": one(
        scratch("import os, sys\ntorch.set_grad_enabled(False)\nos.chdir('/')\nsys.stdout = None")
    ),
    "prints 200 MB of lines": one(scratch("for _ in range(200_000):\n    print('x' * 999)")),
    "prints 200 MB in one line": one(scratch("for _ in range(200):\n    print('x' * 10**6, end='')")),
    "answer prints 200 MB": one(solved(train_step=right_after("for _ in range(200): print('x' * 10**6)"))),
    "text that UTF-8 cannot hold": one(add(scratch("print('\\ud800')"), code("# \ud800"))),
}
