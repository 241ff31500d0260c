"""A program that makes a mistake, written as an edit of the lesson's solution."""

import functools
import linecache
import re
import sys
import textwrap
import types
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from autograder.checking.capture import captured_output
from autograder.checking.mistakes import Mistake
from autograder.checking.signatures import Signature
from autograder.errors import UserError, errors_in
from autograder.paths import HIDDEN_CHECKS
from autograder.source_text import CELL, SOLUTION


@dataclass(frozen=True)
class Edit:
    changes: Mapping[Any, str]

    def apply(self, code: str) -> str:
        for old, new in self.changes.items():
            if old is ...:
                if not (region := SOLUTION.search(code)):
                    raise UserError("`but({...: code})` needs a solution between BEGIN and END markers.")
                body = textwrap.indent(textwrap.dedent(new).strip("\n"), region[1])
                code = f"{code[: region.start(2)]}{body}\n{code[region.end(2) :]}"
            elif (count := code.count(old)) != 1:
                raise UserError(f"`but` needs text that is in the solution once, and {old!r} is there {count} times.")
            else:
                line = code[code.rfind("\n", 0, code.index(old)) + 1 :]
                code = code.replace(old, new.replace("\n", "\n" + line[: len(line) - len(line.lstrip(" "))]))
        return code


def but(changes: Mapping[Any, str]) -> Edit:
    """The solution, but with each key replaced by its value, in order. The key `...` stands for the whole solution.

    A new line in a value gets the indentation of the line that it goes into.
    """
    return Edit(changes)


def each(old: str, *new: str) -> list[Edit]:
    """One `but` for each replacement of `old`. `<>` in a replacement stands for the old text."""
    return [but({old: one.replace("<>", old)}) for one in new]


class LessonSource:
    """The set-up, answer and starter cells of a lesson. They are read at once, and run when first needed."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.answers: dict[str, str] = {}
        self.starters: dict[str, str] = {}
        self.tested_plainly: set[str] = set()
        self.passes: dict[tuple[str, int, str], bool] = {}  # Whether a solution does, by test, seed and case.
        self._setup: list[str] = []
        text = path.read_text(encoding="utf-8-sig")
        for cell in CELL.finditer(text):
            # The padding keeps line numbers true.
            code = "\n" * text.count("\n", 0, cell.start("code")) + cell["code"]
            if "setup=true" in cell["marker"]:
                self._setup.append(code)
            elif test := re.search(r'\btest="(\w+)"', cell["marker"]):
                self.tested_plainly.add(test[1])
            elif role := re.search(r'\b(answer|starter)="(\w+)"', cell["marker"]):
                (self.answers if role[1] == "answer" else self.starters)[role[2]] = code

    @functools.cached_property
    def _shared(self) -> dict[str, Any]:
        module = types.ModuleType(f"lesson_{self.path.stem}")
        sys.modules[module.__name__] = module  # Dataclasses and TensorFlow's tracing look a module up by name.
        with captured_output(), errors_in(self.path):
            for code in self._setup:
                exec(compile(code, str(self.path), "exec"), vars(module))
        return vars(module)

    def define(self, name: str, code: str) -> Callable[..., Any]:
        """Only the set-up cells run first, which proves that each exercise stands alone."""
        names = dict(self._shared)
        # A name of its own, because TensorFlow reads a function's source, and ours are not a learner's files.
        file = f"<{self.path.name} {hash(code):x}>"
        linecache.cache[file] = (len(code), None, code.splitlines(keepends=True), file)
        with errors_in(self.path, file):
            exec(compile(code, file, "exec"), names)
        if name not in names:
            raise UserError(f"{self.path}: the cell for {name} must define a function or class of that name.")
        return names[name]


@dataclass
class Program:
    """What is handed out has no `edit`, only the `signatures` on the visible inputs.

    `signatures` is by seed and case. It holds None for a case that the program passes. `recorded` are those
    of a build with other versions of the libraries, where the program itself is here too.
    """

    mistake: Mistake
    edit: Edit | None = None
    source: LessonSource | None = None
    signatures: dict[tuple[int, str], Signature | None] = field(default_factory=dict)
    defined: Callable[..., Any] | None = None
    recorded: dict[tuple[int, str], Signature | None] = field(default_factory=dict)

    def code(self, name: str) -> str:
        if not (self.edit and self.source and name in self.source.answers):
            return ""
        with self._named_in_errors(name):
            return self.edit.apply(self.source.answers[name])

    def answer(self, name: str) -> Callable[..., Any] | None:
        if not self.defined and self.source and (code := self.code(name)):
            with self._named_in_errors(name):
                self.defined = self.source.define(name, code)
        return self.defined

    @contextmanager
    def _named_in_errors(self, name: str) -> Iterator[None]:
        try:
            yield
        except UserError as error:
            raise UserError(f"{HIDDEN_CHECKS}, {name}, the program for {self.mistake.slug}: {error}") from None
