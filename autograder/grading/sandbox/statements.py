"""Splits a cell into parts that can fail one by one."""

import ast
import copy
import re

from autograder.grading.job import Failure, Statement

_MAX_BAD_STATEMENTS = 10
_STARTS_A_STATEMENT = re.compile(r"(?!(else|elif|except|finally)\b)[^\s#)\]}]")


def one_name_each(statements: list[ast.stmt]) -> list[ast.stmt]:
    """`import wandb, torch` becomes two statements."""
    parts: list[ast.stmt] = []
    for statement in statements:
        if isinstance(statement, ast.Import | ast.ImportFrom):
            for name in statement.names:
                parts.append(one := copy.copy(statement))
                one.names = [name]
        else:
            parts.append(statement)
    return parts


def without_bad_syntax(source: str) -> tuple[str, list[Failure]]:
    """Blanks the statements that this Python cannot parse. The student's may have been a later one."""
    lines, failures = source.split("\n"), []
    starts = [
        number
        for number, line in enumerate(lines)
        if _STARTS_A_STATEMENT.match(line) and not (number and lines[number - 1].startswith("@"))
    ]
    for _ in range(_MAX_BAD_STATEMENTS):
        try:
            ast.parse(code := "\n".join(lines))
        except SyntaxError as error:
            line = error.lineno or 1
            # Python notices a missing body only at the statement after it.
            line = int(header[1]) if (header := re.search(r"indented block.* on line (\d+)", error.msg)) else line
            first = max((start for start in starts if start < line), default=0)
            end = min((start for start in starts if start > first), default=len(lines))
            words = f"{type(error).__name__}: {error.msg} (line {error.lineno})"
            failures.append(Failure(Statement(-1, "\n".join(lines[first:end]).strip()[:2000]), words))
            lines[first:end] = [""] * (end - first)
        except (ValueError, RecursionError, MemoryError):
            break
        else:
            return code, failures
    return "", []
