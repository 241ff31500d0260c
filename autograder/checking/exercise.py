"""An exercise: its cases, its hints, and the errors that point to a known mistake."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from typing import Any

from autograder.checking.draw import Draw
from autograder.checking.mistakes import VIEW_FAILS, Mistake
from autograder.checking.programs import Edit, Program

Answer = Callable[..., Any]
CaseFunction = Callable[[Answer, Draw], None]


@dataclass(frozen=True)
class Case:
    title: str
    run: CaseFunction
    is_secret: bool = False


# True while a hidden_checks.py runs.
adding_secrets = ContextVar("adding_secrets", default=False)


@dataclass
class Exercise:
    """The checks behind one test cell.

    `name` is the function or class that the learner writes. An answer with several test cells has one
    Exercise for each, numbered by `part`. `errors` gives, for a mistake, a regular expression for the
    "Type: message" of the error that it causes. `around` makes a context in which each case runs.
    In a notebook, a case that takes more than `seconds` is stopped. If `awkward`, so are the inputs of every case
    but the first.
    """

    name: str
    hints: Sequence[str]
    errors: Mapping[Mistake, str] = field(default_factory=dict)
    part: int | None = None
    around: Callable[[Draw], AbstractContextManager[object]] = nullcontext
    cases: list[Case] = field(default_factory=list)
    seconds: float = 15
    awkward: bool = False
    programs: list[Program] = field(default_factory=list)

    @property
    def id(self) -> str:
        return self.name if self.part is None else f"{self.name}/{self.part}"

    def without_secrets(self) -> "Exercise":
        return replace(self, cases=[case for case in self.cases if not case.is_secret])

    def case(self, title: str) -> Callable[[CaseFunction], CaseFunction]:
        """Adds a case. The title is the sentence that the case tests; learners read it."""
        if not isinstance(title, str):
            raise TypeError('a case needs a title, as in @exercise.case("each row is summed")')

        def add(function: CaseFunction) -> CaseFunction:
            self.cases.append(Case(title, function, adding_secrets.get()))
            return function

        return add

    def mistake(self, *parts: str | Mistake | Edit) -> Mistake:
        """Takes a Mistake, or its slug, headline and why, and then each program that makes it, from `but`."""
        match [part for part in parts if not isinstance(part, Edit)], [one for one in parts if isinstance(one, Edit)]:
            case [str(slug), str(headline), str(why)], [_, *_] as edits:
                mistake = Mistake(slug, headline, why)
            case [Mistake() as mistake], [_, *_] as edits:
                pass
            case _:
                raise TypeError("a mistake needs a slug, a headline, a sentence that says why, and `but({old: new})`")
        self.programs += [Program(mistake, edit) for edit in edits]
        return mistake

    def run_case(self, case: Case, answer: Answer, draw: Draw) -> None:
        """A subclass wraps this, to explain errors that its library would leave unclear."""
        case.run(answer, draw)


def new_exercise(
    name: str,
    hints: Sequence[str],
    errors: Mapping[Mistake, str] | None = None,
    *,
    kind: type[Exercise] = Exercise,
    **options: Any,
) -> Exercise:
    """An exercise with awkward inputs. `Exercise` itself keeps the inputs that older checks were written for."""
    return kind(name, hints, {VIEW_FAILS: "view size is not compatible", **(errors or {})}, awkward=True, **options)
