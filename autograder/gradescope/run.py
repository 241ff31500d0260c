"""Grades `submission/` against `source/private/`, and writes `results/results.json`. It needs no nbgrader."""

import json
import os
import time
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import msgspec

from autograder.checking.keys import id_in
from autograder.display import text
from autograder.display.terminal import printable
from autograder.errors import UserError
from autograder.files import write_atomically
from autograder.grading.executor import LocalExecutor
from autograder.grading.finding import Missing, find_notebooks
from autograder.grading.job import Files, Settings
from autograder.grading.master import Master, MasterCell
from autograder.grading.privacy import for_student
from autograder.grading.reading import Unreadable
from autograder.grading.result import Result
from autograder.grading.scoring import score
from autograder.grading.submission import prepare

PRIVATE, COURSE, FILES = "private", "lesson.json", "files"
_NOBODY = 65534


@dataclass(frozen=True)
class Packed:
    """The instructor's side, without the files. After `seconds`, grading ends and reports what it has."""

    masters: list[Master]
    settings: Settings
    seconds: float


def _load(private: Path) -> Packed:
    stored = json.loads((private / COURSE).read_bytes())
    paths = sorted(path for path in (private / FILES).rglob("*") if path.is_file())
    files: Files = {path.relative_to(private / FILES).as_posix(): path for path in paths}
    masters = [
        Master(**one | {"files": files, "cells": msgspec.convert(one["cells"], list[MasterCell])})
        for one in stored["masters"]
    ]
    return Packed(masters, msgspec.convert(stored["settings"], Settings), stored["seconds"])


def _grade(packed: Packed, top: Path, began: float) -> Result:
    folder, is_root = top / "submission", os.geteuid() == 0
    submission = prepare(packed.masters, find_notebooks(folder, packed.masters), folder)
    hidden = tuple(str(path) for path in (top / "source" / PRIVATE, top / "results", top / "submission_metadata.json"))
    settings = replace(packed.settings, hidden=hidden, user=_NOBODY if is_root else None)
    with closing(LocalExecutor(settings)) as executor:
        ready = executor.probe()[0]
        # Gradescope shows what is printed only to the staff.
        print(f"Students' code runs as {'another user' if ready.is_other_user else 'THE SAME USER as the autograder'}.")
        print(f"It is NOT isolated further, because {ready.not_isolated}." if ready.not_isolated else "It is isolated.")
        job = replace(submission.job, seconds=packed.seconds - (time.monotonic() - began))
        return score(submission, executor.submit(job).result()).result


def _report(masters: list[Master], result: Result, notes: list[str]) -> dict[str, Any]:
    found, tests = {test.grade_id: test for test in result.tests}, []
    for master in masters:
        for cell in master.tests:
            name = text.exercise_title(id_in(cell.check)) or master.key(cell)
            entry = {"name": name, "score": 0.0, "max_score": cell.points, "status": "failed", "output": "Not run."}
            if test := found.get(master.key(cell)):
                verdict = for_student(test, cell)
                passed = verdict.status == "passed" and test.score == test.max_score
                entry |= {"score": test.score, "status": "passed" if passed else "failed"}
                entry |= {"output": text.verdict_text(verdict)}
                entry |= {"extra_data": {"mistake": verdict.mistake.slug}} if verdict.mistake else {}
            tests.append(entry | {"output_format": "text", "visibility": "visible"})
    by_hand = sum(cell.points or 0 for master in masters for cell in master.cells if cell.role != "test")
    notes = [*notes, *result.repairs, *([f"Your instructor marks {by_hand:g} more points by hand."] if by_hand else [])]
    report = {"score": result.score or 0.0, "tests": tests, "stdout_visibility": "hidden"}
    return report | {"output": "\n".join(notes), "output_format": "text", "extra_data": {"status": result.status}}


def main() -> None:
    began, top = time.monotonic(), Path.cwd()
    packed = _load(top / "source" / PRIVATE)

    def write(result: Result, *notes: str) -> None:
        report = _report(packed.masters, result, list(notes))
        write_atomically(top / "results" / "results.json", json.dumps(report, indent=1).encode())

    again = "That is not your doing. Submit again, and tell your instructor if this repeats."
    write(Result("needs_review"), f"The autograder was ended before it had finished. {again}")
    try:
        result = _grade(packed, top, began)
    except (Missing, Unreadable) as error:
        write(Result("missing" if isinstance(error, Missing) else "unreadable"), str(error))
    except (UserError, OSError) as error:
        print(printable(str(error)))
        write(Result("needs_review"), f"The autograder could not run your work. {again}")
    else:
        # A doubt may quote what a hidden test raised.
        print(printable("\n".join(f"Doubt: {doubt}" for doubt in result.problems)))
        doubt = "Something in this submission needs a person's eye. If the score seems wrong, ask for a regrade."
        write(result, *([doubt] if result.problems else []))


if __name__ == "__main__":
    main()
