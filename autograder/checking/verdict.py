"""The result of a check, as plain data. `display` draws it."""

from dataclasses import dataclass
from typing import Literal

from autograder.checking.mistakes import Mistake

Status = Literal["passed", "failed", "not_attempted"]


@dataclass(frozen=True)
class Grid:
    """A window of at most two dimensions into a tensor. `top` and `left` are its first row and column."""

    label: str
    rows: list[list[float]]
    top: int = 0
    left: int = 0


@dataclass(frozen=True)
class Picture:
    """Grids to show side by side. `wrong` lists the (row, column) places in them that differ."""

    caption: str
    grids: list[Grid]
    wrong: list[tuple[int, int]]


@dataclass(frozen=True)
class Finding:
    """Why one case failed. `code` holds the learner's own lines, when they raised an error."""

    evidence: str
    mistake: Mistake | None = None
    picture: Picture | None = None
    code: tuple[str, ...] = ()
    # True when the check itself tripped over the answer. `prove` asks the author for a better message.
    unexplained: bool = False


@dataclass(frozen=True)
class CaseResult:
    title: str
    finding: Finding | None = None
    not_checked: str = ""
    printed: str = ""


@dataclass(frozen=True)
class Verdict:
    """`key` is "lesson/exercise". `note` explains a verdict that has no cases."""

    key: str
    status: Status
    cases: tuple[CaseResult, ...] = ()
    note: str = ""
    printed: str = ""
    device: str = "cpu"
    hidden: bool = False

    @property
    def shown_case(self) -> CaseResult | None:
        """The failure to explain: the first with a named mistake, or else the first."""
        failed = [case for case in self.cases if case.finding]
        named = [case for case in failed if case.finding and case.finding.mistake]
        return next(iter(named or failed), None)

    @property
    def finding(self) -> Finding | None:
        return self.shown_case.finding if self.shown_case else None

    @property
    def mistake(self) -> Mistake | None:
        return self.finding.mistake if self.finding else None


class CaseFailed(BaseException):
    """Ends a case. It is no `Exception`, so a learner's `except Exception` cannot swallow it."""

    def __init__(self, finding: Finding) -> None:
        super().__init__(finding.evidence)
        self.finding = finding


class NotChecked(BaseException):
    """Ends a case that this machine cannot run. It does not count against the learner."""
