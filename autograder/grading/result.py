"""What grading found for one submission. It is stored as JSON, so fields may be added but never changed."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Literal

from autograder.checking.keys import answer_name
from autograder.checking.verdict import Verdict

FORMAT = 1
Status = Literal["graded", "needs_review", "unreadable", "missing"]


@dataclass(frozen=True)
class TestResult:
    """One test cell. `exercise` is a name, or "name/part". `judged` are the cells that defined it for the test.

    `failed_in_view` says that a plain test failed before its first hidden statement.
    """

    grade_id: str
    exercise: str
    score: float
    max_score: float
    verdict: Verdict
    judged: list[str] = field(default_factory=list)
    failed_in_view: bool = False


@dataclass(frozen=True)
class Result:
    """`problems` explain any status but "graded". `unanswered` are the ids of the answers left as given.

    `fingerprint` identifies the submission, the lesson and the checks that gave this result.
    """

    status: Status
    tests: list[TestResult] = field(default_factory=list)
    repairs: list[str] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)
    unanswered: list[str] = field(default_factory=list)
    fingerprint: str = ""
    format: int = FORMAT

    @property
    def score(self) -> float | None:
        """The automatic points. None if there was nothing to grade, which is not the same as 0."""
        return sum(test.score for test in self.tests) if self.status in ("graded", "needs_review") else None

    @property
    def max_score(self) -> float:
        return sum(test.max_score for test in self.tests)

    @property
    def scores(self) -> dict[str, float]:
        """By cell. An answer that a person marks has one only if it was left blank."""
        return dict.fromkeys(self.unanswered, 0.0) | {test.grade_id: test.score for test in self.tests}

    @property
    def work(self) -> str:
        """The digest of the submission."""
        return self.fingerprint.partition("/")[2]

    def with_points(self, worth: Mapping[str, float]) -> "Result":
        """The same verdicts, for tests that are now worth this much."""

        def rescaled(test: TestResult) -> TestResult:
            share = test.score / test.max_score if test.max_score else float(test.verdict.status == "passed")
            points = worth.get(test.grade_id, test.max_score)
            return test if points == test.max_score else replace(test, score=share * points, max_score=points)

        return replace(self, tests=list(map(rescaled, self.tests)))

    def agrees_with(self, scores: Mapping[str, float | None]) -> bool:
        """Whether `scores`, by cell, are still this result's. Stock nbgrader may have replaced them."""
        if self.score is None:
            return all(score is None for score in scores.values())
        return all(scores.get(test.grade_id) == test.score for test in self.tests)

    def by_exercise(self) -> dict[str, list[TestResult]]:
        """An exercise with several parts has several tests."""
        groups: dict[str, list[TestResult]] = {}
        for test in self.tests:
            groups.setdefault(answer_name(test.exercise), []).append(test)
        return groups
