"""Each exercise ends with a sweep: a case that tries many tiny inputs, and a large one."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace

from autograder.checking import Answer, Draw, Exercise
from autograder.checking.exercise import Case
from autograder.checking.verdict import CaseFailed, NotChecked

SWEEP = "it is also right for many small inputs, and for a large one"


@dataclass
class Swept(Exercise):
    """Runs the case `SWEEP` only for the answer that has just passed every case before it.

    So a mistake's program costs no time there, and must fail an earlier case to be named.
    """

    passed_by: dict[str, Answer] = field(default_factory=dict, init=False, repr=False, compare=False)

    def run_case(self, case: Case, answer: Answer, draw: Draw) -> None:
        if case.title == SWEEP:
            before = self.cases[: [one.title for one in self.cases].index(SWEEP)]
            if any(self.passed_by.get(one.title) is not answer for one in before):
                raise NotChecked("It runs when the cases above pass.")
        self.passed_by.pop(case.title, None)
        super().run_case(case, answer, draw)
        self.passed_by[case.title] = answer


@contextmanager
def saying(given: str) -> Iterator[None]:
    """Puts a sentence about the input before the evidence of a failure."""
    try:
        yield
    except CaseFailed as failure:
        failure.finding = replace(failure.finding, evidence=f"{given} {failure.finding.evidence}")
        raise


def flip(draw: Draw) -> bool:
    return draw.choice([False, True])
