"""Answers whose verdict is known. A lesson keeps its own in `answers.py`."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TypeVar

from autograder.checking import Answer

A = TypeVar("A", bound=Answer)


@dataclass(frozen=True)
class Known:
    """`exercise` is a name, or "name/part" for one part."""

    exercise: str
    answer: Answer
    mistake: str | None = None
    title: str = ""

    @property
    def label(self) -> str:
        return (
            self.title
            or getattr(self.answer, "__name__", None)
            or re.sub(r" at 0x\w+|functools.", "", repr(self.answer))
        )


@dataclass
class Answers:
    rights: list[Known] = field(default_factory=list)
    wrongs: list[Known] = field(default_factory=list)
    repairs: list[Known] = field(default_factory=list)
    equivalents: dict[str, set[str]] = field(default_factory=dict)

    def right(self, exercise: str) -> Callable[[A], A]:
        """A right answer that is written differently from the solution."""
        return _adder(self.rights, exercise)

    def wrong(self, exercise: str, mistake: str | None) -> Callable[[A], A]:
        """A wrong answer and the slug it must get. With None, it must fail and no mistake may be named."""
        return _adder(self.wrongs, exercise, mistake)

    def repair(self, part: str) -> Callable[[A], A]:
        """The starter with one fault repaired. It must pass "name/part", and fail the other parts."""
        return _adder(self.repairs, part)

    def equivalent(self, exercise: str, *mutants: str, reason: str) -> None:
        """Mutants of the solution that are right answers too. Give each as `prove` prints it, or a part of that."""
        if not reason.strip():
            raise ValueError("say in `reason` why these mutants are right answers")
        self.equivalents.setdefault(exercise, set()).update(mutants)


def _adder(group: list[Known], exercise: str, mistake: str | None = None) -> Callable[[A], A]:
    def add(answer: A) -> A:
        group.append(Known(exercise, answer, mistake))
        return answer

    return add
