"""Takes the solutions and the starters from a lesson's source, without Jupyter."""

import re
import runpy
import sys
import types
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from autograder.checking import Answer
from autograder.checking.capture import captured_output
from autograder.errors import UserError, errors_in
from autograder.proving.answers import Answers
from autograder.source_text import CELL, SOLUTION


@dataclass(frozen=True)
class Written:
    """What the source holds for one exercise. `faulty` says that its starter is a program to repair."""

    solution: Answer
    solution_text: str
    starter: Answer
    faulty: bool


def read_exercises(source: Path) -> dict[str, Written]:
    text = source.read_text(encoding="utf-8")
    setup: list[str] = []
    cells: dict[str, dict[str, str]] = {"answer": {}, "starter": {}}
    for cell in CELL.finditer(text):
        # The padding keeps line numbers true.
        code = "\n" * text.count("\n", 0, cell.start("code")) + cell["code"]
        if "setup=true" in cell["marker"]:
            setup.append(code)
        elif role := re.search(r'\b(answer|starter)="(\w+)"', cell["marker"]):
            cells[role[1]][role[2]] = code

    shared = types.ModuleType(f"lesson_{source.stem}")
    sys.modules[shared.__name__] = shared  # Dataclasses and TensorFlow's tracing look a module up by name.

    def run(code: str, names: dict[str, Any]) -> None:
        with errors_in(source):
            exec(compile(code, str(source), "exec"), names)

    def define(name: str, code: str) -> Answer:
        # Only the set-up cells run first, which proves that each exercise stands alone.
        names = dict(vars(shared))
        run(code, names)
        if name not in names:
            raise UserError(f"{source}: the cell for {name} must define a function or class of that name.")
        return names[name]

    with captured_output():
        for code in setup:
            run(code, vars(shared))
    return {
        name: Written(
            solution=define(name, code),
            solution_text="".join(region[2] for region in SOLUTION.finditer(code)) or code,
            starter=define(name, cells["starter"].get(name) or SOLUTION.sub(r"\1raise NotImplementedError()", code)),
            faulty=name in cells["starter"],
        )
        for name, code in cells["answer"].items()
    }


def read_answers(path: Path) -> Answers:
    with errors_in(path):
        answers = runpy.run_path(str(path)).get("answers") if path.is_file() else None
    if not isinstance(answers, Answers):
        raise UserError(f"{path} must exist and hold `answers = Answers()`. See docs/authors.md.")
    return answers
