"""The result of a check, as plain data. `display` draws it."""

from dataclasses import dataclass
from traceback import StackSummary
from typing import Literal

from autograder.checking.mistakes import WRONG_DEVICE, Mistake
from autograder.paths import NOT_THE_LEARNER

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
class Comparison:
    """What `expect_close` found to differ. It is never stored."""

    what: str
    actual: object
    expected: object
    start: object
    tolerance: float | None


@dataclass(frozen=True)
class CaseResult:
    title: str
    finding: Finding | None = None
    not_checked: str = ""
    printed: str = ""
    is_secret: bool = False


@dataclass(frozen=True)
class Verdict:
    """`key` is "lesson/exercise". `note` explains a verdict that has no cases.

    `device` is the GPU if every case passed there too. `no_gpu` says why the machine's GPU could not be used.
    `caution` says why an answer that passes may not run on this machine. `stopped` says that a case did not end.
    """

    key: str
    status: Status
    cases: tuple[CaseResult, ...] = ()
    note: str = ""
    printed: str = ""
    device: str = "cpu"
    hidden: bool = False
    no_gpu: str = ""
    caution: str = ""
    stopped: bool = False

    @property
    def shown_case(self) -> CaseResult | None:
        """The failure to explain: the one that was stopped, or else the first with a named mistake, or the first.

        A wrong device comes last: its advice would not mend an answer that also fails on the CPU.
        """
        if self.stopped:
            return self.cases[-1]
        failed = [case for case in self.cases if case.finding]
        anywhere = [case for case in failed if case.finding and case.finding.mistake != WRONG_DEVICE]
        named = [case for case in anywhere if case.finding and case.finding.mistake]
        return next(iter(named or anywhere or failed), None)

    @property
    def finding(self) -> Finding | None:
        return self.shown_case.finding if self.shown_case else None

    @property
    def mistake(self) -> Mistake | None:
        return self.finding.mistake if self.finding else None


class CaseFailed(BaseException):
    """Ends a case. It is no `Exception`, so a learner's `except Exception` cannot swallow it."""

    def __init__(self, finding: Finding, compared: Comparison | None = None) -> None:
        super().__init__(finding.evidence)
        self.finding = finding
        self.compared = compared


class Stopped(BaseException):
    """Ends a check whose answer did not end by itself. `frames` are where it was."""

    def __init__(self, reason: str, frames: StackSummary) -> None:
        super().__init__(reason)
        self.reason = reason
        self.frames = frames

    def _render_traceback_(self) -> list[str]:
        # For a demonstration. A test cell shows a card.
        own = [frame for frame in self.frames if frame.line and not frame.filename.startswith(NOT_THE_LEARNER)]
        return [f"Stopped. {self.reason}", *(f"line {one.lineno}, in {one.name}: {one.line}" for one in own[-3:])]


class NotChecked(BaseException):
    """Ends a case that this machine cannot run. It does not count against the learner."""
