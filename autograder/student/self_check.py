"""`gradschool check` as its user sees it."""

import json
from pathlib import Path

from autograder.display import text
from autograder.display.terminal import printable
from autograder.grading.one_notebook import check_notebook
from autograder.grading.result import Result


def check(path: Path, *, as_json: bool = False) -> bool:
    """Prints the scores, and returns whether they are full marks."""
    lesson, result = check_notebook(path)
    print(json.dumps(_as_object(lesson, result), indent=2) if as_json else printable(_as_text(lesson, result)))
    return result.score == result.max_score


def _as_object(lesson: str, result: Result) -> dict[str, object]:
    """One entry for each exercise. The parts of a clinic exercise are added up."""
    exercises = []
    for name, tests in result.by_exercise().items():
        failed = [test.verdict for test in tests if test.verdict.status != "passed"]
        shown = next((verdict for verdict in failed if verdict.mistake), (failed or [tests[0].verdict])[0])
        exercises.append(
            {
                "name": name,
                "score": sum(test.score for test in tests),
                "max_score": sum(test.max_score for test in tests),
                "verdict": shown.status,
                "mistake": shown.mistake.slug if shown.mistake else None,
                "message": " ".join(dict.fromkeys(text.message(verdict) for verdict in failed or [shown])),
            }
        )
    notes = [*result.problems, *result.repairs]
    return {
        "lesson": lesson,
        "score": result.score,
        "max_score": result.max_score,
        "exercises": exercises,
        "notes": notes,
    }


def _as_text(lesson: str, result: Result) -> str:
    lines = []
    for test in result.tests:
        lines.append(f"{text.heading(test.verdict)} · {test.score:g} of {test.max_score:g}")
        if test.verdict.status == "failed":
            lines += [f"    {line}" for line in text.wrap(text.message(test.verdict))]
    lines += [f"Note: {note}" for note in (*result.problems, *result.repairs)]
    return "\n".join([*lines, f"{lesson}: {result.score:g} of {result.max_score:g} automatic points."])
