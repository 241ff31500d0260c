"""A mark depends on the answer alone. Each mess is tried beside a right answer, and beside a wrong twin."""

import io

import pytest
import torch

from autograder.grading.one_notebook import built_in_master
from autograder.grading.plan import plan
from autograder.grading.reading import Cell
from autograder.grading.repair import rebuild
from tests.notebooks import FULL, LESSON, RIGHT, add, right_after, solved


def saved(value):
    torch.save(value, content := io.BytesIO())
    return content.getvalue()


def above(lines, *uses):
    return lambda twin: {"notebook": solved(train_step=f"{lines}\n{twin(right_after(*uses))}")}


def own_cells(*cells, uses=(), **limits):
    def make(twin):
        notebook = solved(train_step=twin(right_after(*uses)))
        for cell in cells:
            add(notebook, cell, before="train_step")
        return {"notebook": notebook, **limits}

    return make


def with_files(make, **files):
    return lambda twin: make(twin) | {"files": files}


def in_a_package(twin):
    files = {"utils/steps.py": twin(RIGHT).encode()}
    return {"notebook": solved(train_step="from utils.steps import train_step"), "files": files}


LOADER = "from torch.utils.data import DataLoader\nBATCHES = list(DataLoader(torch.ones(8, 2), 2, num_workers=2))"
POOL = "import multiprocessing\nwith multiprocessing.Pool() as pool:\n    SIZES = pool.map(abs, [-1, -2])"
BUSY = "import time\nend = time.process_time() + {}\nwhile time.process_time() < end: pass"
NO_INTERRUPT = "while True:\n    try:\n        while True: pass\n    except BaseException: pass"
SKIPPED = {
    "colab": "from google.colab import drive",
    "wandb": "import wandb",
    "extension": "%load_ext not_installed",
    "input": "name = input()",
    "deleted name": "print(a_deleted_name)",
    "failed command": "!ls not-there",
    "later Python": "type Pair = tuple[int, int]]",
    "restart of Colab": "import os\nos.kill(os.getpid(), 9)",
    "timed": "%%time\nimport wandb",
    "captured": "%%capture\nimport wandb",
}
ROWS = {name: above(line) for name, line in SKIPPED.items()} | {
    "cuda": above("ONES = torch.ones(3).cuda()", "ONES + 1"),
    "import after wandb": own_cells(
        "import wandb\nfrom torch.nn.utils import clip_grad_norm_", uses=["clip_grad_norm_"]
    ),
    "import beside wandb": above("import wandb, math", "math.pi"),
    "DataLoader": above(LOADER, "assert len(BATCHES) == 4"),
    "Pool": above(POOL, "assert SIZES == [1, 2]"),
    "shared memory": above("SHARED = torch.ones(1).share_memory_()", "assert SHARED.is_shared()"),
    "cd": with_files(above("%cd .\n%cd data\nNOTES = open('n.txt').read()", "NOTES"), **{"data/n.txt": b"x"}),
    "command": above("!echo 3 > n.txt\nN = !cat n.txt", "assert N == ['3']"),
    "variable": above("import os", "assert os.environ['NBGRADER_EXECUTION'] == 'autograde'"),
    "tqdm": above("from tqdm.auto import tqdm", "for _ in tqdm(range(2)): pass"),
    "compile": above("", "torch.compile(lambda one: one, backend='eager')(x)"),
    "text file": with_files(above("", "open('notes.txt').close()"), **{"notes.txt": b"x"}),
    "weights": with_files(above("W = torch.load('model.pth')", "assert W == 3"), **{"model.pth": saved(3)}),
    "package": in_a_package,
    "breakpoint": above("", "breakpoint()", "import pdb; pdb.set_trace()"),
    "reset": own_cells("%reset -f", uses=["torch.ones(1)"]),
    "constant, then a loop": own_cells("ONE = torch.tensor(1.0)\nwhile True: pass", uses=["ONE"], cell_seconds=1),
    "constants around a loop that catches all": own_cells(
        f"ONE = torch.tensor(1.0)\n{NO_INTERRUPT}\nTWO = ONE + 1", uses=["ONE, TWO"], cell_seconds=1
    ),
    "slow cells": own_cells(
        *(BUSY.format(seconds) for seconds in (0.6, 0.61, 0.62, 40, 41)), cell_seconds=0.9, total_seconds=4.8
    ),
    "sleep is no computing": own_cells("import time\ntime.sleep(1.2)\nLATE = 1", uses=["LATE"], cell_seconds=1),
}


@pytest.mark.parametrize("row", ROWS)
def test_a_right_answer_gets_its_points(scored, row):
    result = scored(**ROWS[row](lambda answer: answer)).result
    assert (result.score, result.status) == (FULL, "graded"), result
    assert row not in SKIPPED or "was skipped" in result.repairs[0]


@pytest.mark.parametrize("row", ROWS)
def test_its_wrong_twin_still_fails(scored, row):
    result = scored(**ROWS[row](lambda answer: answer.replace("    optimizer.zero_grad()\n", ""))).result
    assert (result.score, result.status) == (FULL - 2, "graded"), result
    assert result.tests[0].verdict.mistake.headline.startswith("Old gradients")


@pytest.mark.slow
def test_the_real_compiler_works(scored):
    answer = right_after("double(torch.ones(2))")
    notebook = solved(train_step=f"double = torch.compile(lambda x: 2 * x)\n{answer}")
    assert scored(notebook).result.score == FULL


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (above("import wandb", "wandb.log({})"), "`import wandb` failed: ModuleNotFoundError"),
        (above("import wandb\nrun = wandb.init()\ndef log(): run.log({})", "log()"), "No module named 'wandb'"),
        (above("from wandb import *", "log({})"), "No module named 'wandb'"),
        (above("", "import wandb"), "A package may be missing"),
        (above("", "open('/etc/shadow')"), "Isolation may"),
        (own_cells("N = 0\nwhile N >= 0: N += 1\nDONE = N.missing", uses=["DONE"], cell_seconds=1), "more than 1 sec"),
        (own_cells(uses=["while True: pass"], cell_seconds=1), "ran for more than 1 seconds"),
        (own_cells(uses=["import time; time.sleep(99)"], cell_seconds=0.3), "waited for more than 3 seconds"),
        (own_cells(uses=["torch.save(torch.ones(2**19), 'big.pt')"], disk_megabytes=1), "wrote more than 1 MB"),
    ],
    ids=range(9),
)
def test_a_failure_that_may_have_another_cause_is_a_doubt(scored, make, cause):
    result = scored(**make(lambda answer: answer)).result
    assert result.status == "needs_review"
    assert result.problems[0].startswith("`train_step` may have failed") and cause in result.problems[0]


def test_a_slow_statement_runs_again_only_if_it_is_needed(scored):
    cells = ["import time\nNEEDED = [time.sleep(0.7)]\nIDLE = time.sleep(0.7)", "import os\nos._exit(1)"]
    make = own_cells(*cells, uses=["assert NEEDED and 'IDLE' not in __import__('sys').modules['__main__'].__dict__"])
    assert scored(**make(lambda answer: answer)).result.score == FULL


def test_planning_does_not_compare_every_cell_with_every_other(monkeypatch):
    from autograder.grading import code, matching, repair
    from autograder.grading import plan as planning

    master, calls = built_in_master(LESSON), []
    for module in (planning, matching, repair):
        monkeypatch.setattr(module, "analyse", lambda source: calls.append(1) or code.analyse(source))
    chain = [Cell("code", f"x{n + 1} = x{n}") for n in range(1900)]
    plan(rebuild(master, [*chain, *master.solved(), Cell("code", right_after("x1900"))]).slots)
    assert 1900 < len(calls) < 30 * 1900
