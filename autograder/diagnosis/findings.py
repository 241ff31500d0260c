"""What `diagnose` reports."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

from autograder.diagnosis.events import Ending
from autograder.diagnosis.places import Place

if TYPE_CHECKING:
    from autograder.checking.mistakes import Mistake

Severity = Literal["fault", "doubt"]


@dataclass(frozen=True)
class Finding:
    """The mistake's `why` is the repair. `lesson` is an exercise's key. A doubt says when it is `fine`."""

    mistake: "Mistake"
    place: Place
    evidence: str
    lesson: str
    fine: str = ""

    @property
    def severity(self) -> Severity:
        return "doubt" if self.fine else "fault"

    @property
    def advice(self) -> str:
        return f"{self.mistake.why} It is fine if {self.fine}." if self.fine else self.mistake.why


@dataclass(frozen=True)
class Report:
    """`error` says why the run crashed or could not start."""

    findings: list[Finding]
    steps: int
    not_checked: list[str]
    ending: Ending = "finished"
    error: str = ""
    saw_training: bool = True

    @property
    def has_fault(self) -> bool:
        return any(finding.severity == "fault" for finding in self.findings)
