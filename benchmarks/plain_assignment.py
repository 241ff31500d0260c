"""A plain nbgrader assignment on PyTorch, with none of our checks: three figures, a training run and five tests."""

import json
import random
import subprocess
import sys
from pathlib import Path

import nbformat
from nbformat import NotebookNode, v4

from autograder.demo.simulation import with_answers

NAME, NOTEBOOK = "hw3", "classifier.ipynb"
_SET_UP = """import matplotlib.pyplot as plt
import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

torch.manual_seed(0)
angle = torch.linspace(0.5, 6, 400)
y = torch.arange(400) % 2
X = torch.stack([angle.cos(), angle.sin()], 1) * (angle * (2 * y - 1))[:, None] + 0.2 * torch.randn(400, 2)
plt.scatter(*X.T, c=y, s=8)
plt.show()"""
_TRAIN = """model = make_model(32)
optimizer = torch.optim.Adam(model.parameters(), lr=0.02)
loader = DataLoader(TensorDataset(standardise(X), y), batch_size=50, shuffle=True)
losses = [np.mean([step(model, optimizer, *batch) for batch in loader]) for _ in range(15)]
plt.plot(losses)
plt.xlabel("epoch")
plt.show()"""
_REGIONS = """grid = torch.cartesian_prod(torch.linspace(-2, 2, 50), torch.linspace(-2, 2, 50))
plt.imshow(model(grid).argmax(1).view(50, 50))
plt.show()"""
# For each function: its arguments, its test, and the right body before two wrong ones.
_EXERCISES = {
    "standardise": (
        "x",
        "assert standardise(X).mean(0).abs().max() < 1e-5\nassert (standardise(X).std(0) - 1).abs().max() < 1e-2",
        ["return (x - x.mean(0)) / x.std(0)", "return (x - x.mean()) / x.std()", "return x / x.std(0)"],
    ),
    "make_model": (
        "width",
        "assert sum(p.numel() for p in make_model(4).parameters()) == 22",
        [f"return nn.Sequential(nn.Linear(2, width), nn.ReLU(), nn.Linear(width, {n}))" for n in (2, 3, 4)],
    ),
    "loss_of": (
        "logits, y",
        "torch.testing.assert_close(loss_of(X, y), nn.functional.cross_entropy(X, y))",
        [
            f"return -logits.{f}(1)[range(len(y)), y].{r}()"
            for f, r in (("log_softmax", "mean"), ("softmax", "mean"), ("log_softmax", "sum"))
        ],
    ),
    "step": (
        "model, optimizer, x, y",
        "net = nn.Linear(2, 2)\nsgd = torch.optim.SGD(net.parameters(), lr=0.01)\n"
        "seen = [step(net, sgd, X, y) for _ in range(100)]\nassert all(a > b - 1e-6 for a, b in zip(seen, seen[1:]))\n"
        "assert seen[-1] < seen[0]",
        [
            f"{clear}loss = loss_of(model(x), y)\n    loss.backward()\n    {update}return loss.item()"
            for clear, update in (
                ("optimizer.zero_grad()\n    ", "optimizer.step()\n    "),
                ("", "optimizer.step()\n    "),
                ("", ""),
            )
        ],
    ),
    "accuracy": (
        "logits, y",
        "assert accuracy(torch.eye(4), torch.tensor([0, 1, 2, 0])) == 0.75",
        [
            f"return (logits.{f}(1) == y).float().{r}().item()"
            for f, r in (("argmax", "mean"), ("argmin", "mean"), ("argmax", "sum"))
        ],
    ),
}


def _cell(source: str, grade_id: str, points: float | None = None) -> NotebookNode:
    grading = {"grade_id": grade_id, "schema_version": 3, "solution": points is None, "locked": points is not None}
    grading |= {"grade": points is not None} | ({} if points is None else {"points": points})
    return v4.new_code_cell(source, metadata={"nbgrader": grading})


def make_course(folder: Path) -> None:
    cells = [v4.new_markdown_cell("# A classifier for two spirals"), v4.new_code_cell(_SET_UP)]
    for name, (arguments, test, bodies) in _EXERCISES.items():
        solution = f"def {name}({arguments}):\n    ### BEGIN SOLUTION\n    {bodies[0]}\n    ### END SOLUTION"
        cells += [v4.new_markdown_cell(f"## `{name}`"), _cell(solution, name), _cell(test, f"{name}_test", 2)]
    cells += [v4.new_code_cell(_TRAIN), v4.new_code_cell(_REGIONS)]
    kernel = {"name": "python3", "language": "python", "display_name": "Python 3"}
    (folder / "source" / NAME).mkdir(parents=True)
    nbformat.write(v4.new_notebook(cells=cells, metadata={"kernelspec": kernel}), folder / "source" / NAME / NOTEBOOK)
    command = [sys.executable, "-m", "nbgrader", "generate_assignment", NAME]
    subprocess.run(command, cwd=folder, check=True, capture_output=True)


def submission(course: Path, seed: int) -> str:
    choose = random.Random(seed)
    answers = {
        name: f"def {name}({arguments}):\n    {choose.choices(bodies, [4, 1, 1])[0]}"
        for name, (arguments, _, bodies) in _EXERCISES.items()
    }
    return json.dumps(with_answers(course / "release" / NAME / NOTEBOOK, answers))
