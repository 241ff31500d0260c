"""Makes simulated submissions from the right and wrong answers that test the checks. No student wrote them."""

import ast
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
    found = list(_listed(path))
    for exercise in load_exercises(path.parent.name, path.parent).values():
        for code in filter(None, (program.code(exercise.name) for program in exercise.programs)):
            found.append(
                KnownAnswer(exercise.name, False, SOLUTION.sub(lambda region: region[2].rstrip(), code).strip())
            )
    return found


def _listed(path: Path) -> Iterator[KnownAnswer]:
    """Runs the file one statement at a time, to see which answers each one adds. A submission needs their text."""
    names: dict[str, Any] = {"__name__": __name__}
    earlier: list[str] = []
    for statement in ast.parse(path.read_text(encoding="utf-8")).body:
        before = {group: len(getattr(names.get("answers"), group, ())) for group in ("rights", "wrongs", "repairs")}
        exec(compile(ast.Module([statement], []), str(path), "exec"), names)
        value = ""
        if isinstance(statement, ast.FunctionDef | ast.ClassDef):
            marks = statement.decorator_list
            statement.decorator_list = [mark for mark in marks if not ast.unparse(mark).startswith("answers.")]
            value = statement.name
        elif isinstance(statement, ast.Expr) and isinstance(call := statement.value, ast.Call):
            value = ast.unparse(call.args[0]) if isinstance(call.func, ast.Call) else ""
        earlier.append(text := ast.unparse(statement))
        for group, start in before.items():
            added = getattr(names.get("answers"), group, ())[start:]
            for place, known in enumerate(added, start=-len(added)):
                name = answer_name(known.exercise)
                # An answer that a loop or a helper adds has no text of its own, so the cell runs that statement too.
                code = f"{name} = {value}" if value else f"{text}\n{name} = answers.{group}[{place}].answer"
                yield KnownAnswer(name, group == "rights", _cell(name, value, code, earlier))


def _cell(name: str, value: str, code: str, statements: list[str]) -> str:
    """`code`, after the statements which it needs. A function that is the whole answer is only renamed."""
    needed = set(analyse(code).reads)
    lines: list[str] = []
    for source in reversed(statements if value else statements[:-1]):
        earlier = analyse(source)
        # An earlier loop adds other answers. It only seems needed, because its variables have the same names.
        if earlier.binds & needed and not (source.startswith("for ") and "answers" in earlier.reads):
            needed = (needed - earlier.binds) | earlier.reads
            lines.insert(0, source)
    if lines and value.isidentifier() and "\n".join(lines).count(value) == 1:
        return "\n".join(lines).replace(value, name)
    return "\n".join([*lines, code])


def with_answers(released: Path, answers: dict[str, str]) -> Json:
    """The student notebook, with text put in the cells of these grade ids."""
    notebook = json.loads(released.read_bytes())
    for cell in notebook["cells"]:
        cell["source"] = answers.get(cell["metadata"].get("nbgrader", {}).get("grade_id"), "".join(cell["source"]))
    return notebook


def mixed_answers(master: Master, known: list[KnownAnswer], seed: int, *, strong: bool = False) -> dict[str, str]:
    """One simulated student's answers: most are right, some are wrong, and a few are not attempted.

    A `strong` student attempts all, and has nearly all right.
    """
    choose = random.Random(seed)
    skill = choose.uniform(0.9 if strong else 0.45, 1.0)
    answers = {}
    for cell in master.cells:
        if cell.role in ("answer", "written") and (choose.random() > 0.07 or strong):
            is_right = choose.random() < skill
            options = [one.source for one in known if (one.exercise, one.is_right) == (cell.grade_id, is_right)]
            solution = "\n".join(line for line in cell.source.splitlines() if "### " not in line)
            answers[cell.grade_id] = choose.choice([*options, solution] if is_right or not options else options)
    return answers
