"""A lesson's mistake programs. They are near-solutions, so what is handed out holds only their signatures."""

import json
import sys
from collections.abc import Iterable
from dataclasses import astuple, replace
from pathlib import Path
from typing import Any

from autograder.checking import Exercise, Mistake
from autograder.checking.programs import Program
from autograder.checking.running import VISIBLE_SEED, signatures_of
from autograder.checking.signatures import Signature


def _libraries() -> dict[str, str]:
    loaded = (name for name in ("torch", "tensorflow", "keras") if sys.modules.get(name))
    return {name: sys.modules[name].__version__.partition("+")[0] for name in loaded}


def write_signatures(path: Path, exercises: Iterable[Exercise], digest: str) -> None:
    rows: list[object] = [{"format": 1, "made_from": digest, "by": "gradschool build", "with": _libraries()}]
    for exercise in exercises:
        for program in exercise.programs:
            found = signatures_of(exercise.without_secrets(), program, VISIBLE_SEED)
            cases = {
                title: [one.form, [float(f"{value:.7g}") for value in one.sums], one.tolerance]
                for title, one in found.items()
                if one
            }
            rows += [[exercise.id, astuple(program.mistake), cases]] if cases else []
    path.write_text("[\n" + ",\n".join(map(json.dumps, rows)) + "\n]\n", encoding="utf-8")


def recall_signatures(path: Path, exercises: dict[str, Exercise]) -> None:
    """For a grader, which has the programs but would have to run them again for every submission."""
    copies = {name: replace(exercise, programs=[]) for name, exercise in exercises.items()}
    built_with = read_signatures(path, copies).get("with", {})
    is_current = _libraries().items() <= built_with.items()
    for name, exercise in exercises.items():
        if [one.mistake for one in exercise.programs] == [one.mistake for one in copies[name].programs]:
            for program, built in zip(exercise.programs, copies[name].programs, strict=True):
                (program.signatures if is_current else program.recorded).update(built.signatures)
                if is_current and program.source:  # The proof ran the solution on these very inputs.
                    program.source.passes |= {(name, *key): True for key in built.signatures}


def read_signatures(path: Path, exercises: dict[str, Exercise]) -> dict[str, Any]:
    """Returns the file's first row. A file that is missing or damaged costs some names, and no points."""
    try:
        about, *rows = json.loads(path.read_bytes())
        for exercise_id, mistake, cases in rows:
            program, exercise = Program(Mistake(*mistake)), exercises[exercise_id]
            program.signatures = {(VISIBLE_SEED, case.title): None for case in exercise.cases}
            for title, (form, sums, tolerance) in cases.items():
                program.signatures[VISIBLE_SEED, title] = Signature(form, tuple(sums), tolerance)
            exercise.programs.append(program)
        return dict(about)
    except (OSError, ValueError, KeyError, TypeError):
        return {}
