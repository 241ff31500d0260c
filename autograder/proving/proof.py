"""Applies the rules to a lesson and counts what was shown."""

import textwrap
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from autograder.checking import Exercise
from autograder.checking.keys import answer_name
from autograder.checking.running import HIDDEN_SEED, VISIBLE_SEED
from autograder.errors import UserError
from autograder.lessons import is_ours, load_exercises
from autograder.paths import SOLUTIONS
from autograder.proving.answers import Known
from autograder.proving.rules import RULES, Caution, Subject, Whose
from autograder.proving.source import read_answers, read_exercises


@dataclass(frozen=True)
class Proof:
    """`wrong` counts only the wrong answers that have a named mistake."""

    exercise: str
    right: int
    wrong: int
    problems: list[str]
    cautions: list[str]
    caught: int
    equivalent: int


def prove_lesson(folder: Path, seeds: int = 2, only: str | None = None, secret: int = HIDDEN_SEED) -> Iterator[Proof]:
    """`folder` holds the lesson's source and answers.py. The first two seeds are the visible and the hidden."""
    lesson = folder.name
    found = load_exercises(lesson, folder)
    ours = {check.name for check in found.values() if is_ours(lesson, check)}
    # Here every case runs on every seed, so that a mistake which only a hidden case finds counts as found.
    checks = {
        key: replace(check, cases=[replace(case, is_secret=False) for case in check.cases])
        for key, check in found.items()
    }
    exercises = read_exercises(folder / f"{lesson}.py")
    answers = read_answers(folder / "answers.py")
    if only is not None and only not in exercises:
        raise UserError(f"{lesson} has no exercise {only!r}. Its exercises are: {', '.join(exercises)}.")

    ids = {*checks, *(check.name for check in checks.values())}
    for known in answers.rights + answers.wrongs + answers.repairs:
        if known.exercise not in ids:
            raise UserError(f"{folder / 'answers.py'}: {known.label} is for {known.exercise!r}, which has no checks.")

    if unknown := sorted(set(answers.equivalents) - ids):
        raise UserError(f"{folder / 'answers.py'} lists a mutant of {unknown[0]!r}, which has no checks.")

    tried = [VISIBLE_SEED, secret, *range(2, seeds)]
    for name, written in exercises.items():
        if only not in (None, name):
            continue
        parts = [check for check in checks.values() if check.name == name]
        rights, wrongs, repairs = (_for(name, group) for group in (answers.rights, answers.wrongs, answers.repairs))
        whose: Whose = (
            "own" if name not in ours else "ours" if folder.resolve().parent == SOLUTIONS.resolve() else "copy"
        )
        wrongs += [known for part in parts for known in _programs(part)]
        equivalents = answers.equivalents.get(name, set())
        subject = Subject(lesson, parts, written, rights, wrongs, repairs, tried, whose, equivalents)
        said = [problem for rule in RULES for problem in rule(subject)] if parts else ["has no checks"]
        problems, cautions = ([one for one in said if isinstance(one, Caution) == soft] for soft in (False, True))
        named = sum(known.mistake is not None for known in wrongs)
        yield Proof(name, len(rights), named, problems, cautions, subject.caught, len(equivalents))


def _programs(part: Exercise) -> Iterator[Known]:
    for program in part.programs:
        if answer := program.answer(part.name):
            slug, changes = program.mistake.slug, program.edit.changes if program.edit else {}
            yield Known(part.id, answer, slug, f"the program for {slug}, but({textwrap.shorten(repr(changes), 120)})")


def _for(name: str, group: list[Known]) -> list[Known]:
    return [known for known in group if answer_name(known.exercise) == name]
