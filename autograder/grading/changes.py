"""Says what a new result changes for one student."""

from collections.abc import Mapping
from typing import Any

from autograder.grading.result import Result
from autograder.grading.review import EARLIER_WORK


def describe(grades: Mapping[str, Any], earlier: Result | None, result: Result) -> str:
    """`grades` are the gradebook's rows, by cell. Gives "" if nothing changes."""
    automatic = [row.auto_score for row in grades.values() if row.auto_score is not None]
    before = sum(automatic) if automatic else None
    if before is None or result.score is None:
        why = f" ({result.status})" if result.score is None else ""
        return "" if before == result.score else f"from {_points(before)} to {_points(result.score)}{why}."
    names, scores = {test.grade_id: test.exercise for test in result.tests}, result.scores
    cells = [
        f"`{names.get(cell, cell)}` from {_points(row.auto_score)} to {_points(scores.get(cell))}"
        + ("" if row.manual_score is None else f" (your manual mark of {row.manual_score:g} still counts)")
        for cell, row in grades.items()
        if row.auto_score != scores.get(cell)
    ]
    said = [f"{', '.join(cells)}. Automatic points: from {before:g} to {result.score:g}."] if cells else []
    gone = [one for one in (earlier.problems if earlier else []) if one not in (*result.problems, EARLIER_WORK)]
    return " ".join(said + [f"This is no longer so: {problem}" for problem in gone])


def _points(score: float | None) -> str:
    return "no mark" if score is None else f"{score:g}"
