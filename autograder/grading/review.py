"""What is remembered about the doubts on one student's work, and which of them a person has settled."""

from dataclasses import dataclass, field, replace

from autograder.grading.result import Result

EARLIER_WORK = "The manual marks were given to earlier work, and were kept. Check that they fit this work."


@dataclass(frozen=True)
class Review:
    """It holds for the graded work whose digest is `work`. A doubt is known by its words.

    `standing` are doubts that no later grading could find again. `flagged` are those that Formgrader's flag stood for
    when it was last seen on. `raised` says that we put the flag on, and the instructor did not.
    """

    work: str = ""
    standing: list[str] = field(default_factory=list)
    accepted: list[str] = field(default_factory=list)
    flagged: list[str] = field(default_factory=list)
    raised: bool = False

    def accepting(self, doubts: list[str]) -> "Review":
        return replace(self, accepted=list(dict.fromkeys([*self.accepted, *doubts])), flagged=[])

    def with_flag(self, is_on: bool) -> "Review":
        """Clearing the flag settles what it stood for."""
        return self if is_on else replace(self.accepting(self.flagged), raised=False)


def review_of(stored: Review | None, result: Result | None) -> Review:
    """Format 1 stored no review, and put the flag on for every result that had a problem."""
    if stored or not result:
        return stored or Review()
    standing = [EARLIER_WORK] if EARLIER_WORK in result.problems else []
    return Review(result.work, standing, flagged=result.problems, raised=result.status != "graded")
