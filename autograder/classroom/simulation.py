"""Makes simulated submissions from the right and wrong answers that test the checks. No student wrote them."""

import ast
import copy
import json
import random
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from autograder.checking.keys import answer_name
from autograder.grading.code import analyse
from autograder.grading.master import Master
from autograder.lessons import load_exercises
from autograder.source_text import SOLUTION

Json = dict[str, Any]


@dataclass(frozen=True)
class KnownAnswer:
    """`source` is the text of an answer cell."""

    exercise: str
    is_right: bool
    source: str


def known_answers(path: Path) -> list[KnownAnswer]:
    """Those of an answers.py, and the lesson's mistake programs."""
    found = _listed(list(_unrolled(ast.parse(path.read_text(encoding="utf-8")).body)))
    for exercise in load_exercises(path.parent.name, path.parent).values():
        for code in filter(None, (program.code(exercise.name) for program in exercise.programs)):
            found.append(
                KnownAnswer(exercise.name, False, SOLUTION.sub(lambda region: region[2].rstrip(), code).strip())
            )
    return found


def _unrolled(statements: list[ast.stmt]) -> Iterator[ast.stmt]:
    """A loop over a literal list, or a literal dict's items, becomes one copy of its body for each item."""
    for statement in statements:
        match statement:
            case ast.For(target, ast.List(items) | ast.Tuple(items), body):
                pass
            case ast.For(target, ast.Call(ast.Attribute(ast.Dict(keys, values), "items")), body):
                items = [ast.Tuple([key, value]) for key, value in zip(keys, values, strict=True) if key]
            case _:
                yield statement
                continue
        for item in items:
            yield ast.parse(f"{ast.unparse(target)} = {ast.unparse(item)}").body[0]
            yield from _unrolled(copy.deepcopy(body))


def _listed(statements: list[ast.stmt]) -> list[KnownAnswer]:
    """Reads the answers without running them, because a submission needs their text."""
    found, earlier = [], []
    for statement in statements:
        marks: list[ast.expr] = []
        if isinstance(statement, ast.FunctionDef | ast.ClassDef):
            marks = [mark for mark in statement.decorator_list if ast.unparse(mark).startswith("answers.")]
            statement.decorator_list = [mark for mark in statement.decorator_list if mark not in marks]
            value = statement.name
        elif isinstance(statement, ast.Expr) and isinstance(call := statement.value, ast.Call) and call.args:
            marks, value = [call.func], ast.unparse(call.args[0])
        earlier.append(ast.unparse(statement))
        for mark in marks:
            match mark:
                case ast.Call(
                    ast.Attribute(attr="right" | "wrong" | "repair" as kind), [ast.Constant(str(exercise)), *_]
                ):
                    name = answer_name(exercise)
                    found.append(KnownAnswer(name, kind == "right", _cell(name, value, earlier)))
    return found


def _cell(name: str, value: str, statements: list[str]) -> str:
    """Code that gives `name` the value `value`, after the statements which that needs."""
    needed = set(analyse(value).reads)
    lines: list[str] = []
    for source in reversed(statements):
        code = analyse(source)
        if code.binds & needed:
            needed = (needed - code.binds) | code.reads
            lines.insert(0, source)
    if lines and value.isidentifier() and "\n".join(lines).count(value) == 1:
        return "\n".join(lines).replace(value, name)
    return "\n".join([*lines, f"{name} = {value}"])


def with_answers(released: Path, answers: dict[str, str]) -> Json:
    """The student notebook, with text put in the cells of these grade ids."""
    notebook = json.loads(released.read_bytes())
    for cell in notebook["cells"]:
        cell["source"] = answers.get(cell["metadata"].get("nbgrader", {}).get("grade_id"), "".join(cell["source"]))
    return notebook


def mixed_answers(master: Master, known: list[KnownAnswer], seed: int) -> dict[str, str]:
    """One simulated student's answers: most are right, some are wrong, and a few are not attempted."""
    choose = random.Random(seed)
    skill = choose.uniform(0.45, 1.0)
    answers = {}
    for cell in master.cells:
        if cell.role in ("answer", "written") and choose.random() > 0.07:
            is_right = choose.random() < skill
            options = [one.source for one in known if (one.exercise, one.is_right) == (cell.grade_id, is_right)]
            solution = "\n".join(line for line in cell.source.splitlines() if "### " not in line)
            answers[cell.grade_id] = choose.choice([*options, solution] if is_right or not options else options)
    return answers
