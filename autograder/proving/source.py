"""Takes the solutions, the starters and the known answers from a lesson's folder, without Jupyter."""

import runpy
from dataclasses import dataclass
from pathlib import Path

from autograder.checking import Answer
from autograder.checking.programs import LessonSource
from autograder.errors import UserError, errors_in
from autograder.proving.answers import Answers
from autograder.source_text import SOLUTION


@dataclass(frozen=True)
class Written:
    """What the source holds for one exercise. `faulty` says that its starter is a program to repair."""

    solution: Answer
    solution_text: str
    starter: Answer
    faulty: bool
    source: LessonSource


def read_exercises(source: Path) -> dict[str, Written]:
    cells = LessonSource(source)
    return {
        name: Written(
            solution=cells.define(name, code),
            solution_text="".join(region[2] for region in SOLUTION.finditer(code)) or code,
            starter=cells.define(
                name, cells.starters.get(name) or SOLUTION.sub(r"\1raise NotImplementedError()", code)
            ),
            faulty=name in cells.starters,
            source=cells,
        )
        for name, code in cells.answers.items()
        if name not in cells.tested_plainly
    }


def read_answers(path: Path) -> Answers:
    """A lesson whose mistakes all have programs needs no such file."""
    with errors_in(path):
        answers = runpy.run_path(str(path)).get("answers") if path.is_file() else Answers()
    if not isinstance(answers, Answers):
        raise UserError(f"{path} must hold `answers = Answers()`. See docs/authors.md.")
    return answers
