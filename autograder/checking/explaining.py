"""Explains a failure that no case could name: by a program that fails alike, or else by what was seen."""

import functools
import inspect
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from autograder.checking.exercise import Answer, Case, Exercise
from autograder.checking.mistakes import WRONG_DEVICE, Mistake
from autograder.checking.patterns import pattern_of
from autograder.checking.programs import Program
from autograder.checking.signatures import Signature, signature_of
from autograder.checking.verdict import CaseResult, Comparison


@dataclass(frozen=True)
class Outcome:
    """One run of a case. `has_batch` says that it can run again with one sample."""

    result: CaseResult
    compared: Comparison | None = None
    has_batch: bool = False

    @functools.cached_property
    def signature(self) -> Signature | None:
        return signature_of(self.result.finding, self.compared)


# Runs a case on an answer: with its usual inputs, or with one sample.
Attempt = Callable[[Case, Answer, bool], Outcome]


class Unknown(Exception):
    """A program is not here, and its signature on these inputs was not handed out."""


def program_signature(program: Program, name: str, case: Case, seed: int, attempt: Attempt) -> Signature | None:
    if (seed, case.title) not in program.signatures:
        if not (answer := program.answer(name)):
            raise Unknown
        program.signatures[seed, case.title] = attempt(case, answer, False).signature
    return program.signatures[seed, case.title]


def _names(
    exercise: Exercise, programs: list[Program], outcomes: Sequence[Outcome], seed: int, attempt: Attempt
) -> list[set[Mistake]]:
    """For each case, the mistakes whose program fails it. The answer must fail like that program wherever it fails."""
    exact: list[set[Mistake]] = [set() for _ in outcomes]
    partial: list[set[Mistake]] = [set() for _ in outcomes]
    failed = [place for place, outcome in enumerate(outcomes) if outcome.signature]
    for program in programs:
        shared: dict[int, Signature] = {}
        try:
            # The failed cases come first, because most programs differ in the first of them.
            for place in sorted(range(len(outcomes)), key=lambda place: place not in failed):
                if theirs := program_signature(program, exercise.name, exercise.cases[place], seed, attempt):
                    if not theirs.matches(outcomes[place].signature):
                        raise Unknown
                    shared[place] = theirs
        except Unknown:
            continue
        # An answer that also fails elsewhere has a second fault. Then only measured values are evidence.
        if list(shared) == failed or any(signature.is_telling for signature in shared.values()):
            for place in shared:
                (exact if list(shared) == failed else partial)[place].add(program.mistake)
    return exact if any(exact) else partial


def _can_pass(exercise: Exercise, case: Case, seed: int, attempt: Attempt) -> bool:
    """A case that is itself broken fails every answer just as it fails a program."""
    if not (source := exercise.programs[0].source):
        return True
    if (key := (exercise.id, seed, case.title)) not in source.passes:
        solution = source.define(exercise.name, source.answers[exercise.name])
        source.passes[key] = not attempt(case, solution, False).result.finding
    return source.passes[key]


def _sizes(arguments: Mapping[str, Any]) -> Iterator[tuple[int, str]]:
    for name, value in arguments.items():
        if type(value) is int:
            yield value, f"`{name}`"
        elif isinstance(value, list | tuple):
            yield len(value), f"`len({name})`"
        elif isinstance(shape := getattr(value, "shape", None), tuple) or hasattr(shape, "as_list"):
            yield from ((size, f"`{name}.shape[{axis}]`") for axis, size in enumerate(shape or ()))
            if sum((size or 0) > 1 for size in shape or ()) > 1:
                yield math.prod(size or 0 for size in shape or ()), f"the number of values in `{name}`"


def _sizes_equal_to(factor: int, case: Case, answer: Answer, outcome: Outcome, attempt: Attempt) -> list[str]:
    """Runs the case again to see the answer's arguments. A size counts only if every call had it."""
    calls: list[list[str]] = []

    @functools.wraps(answer)
    def watched(*args: object, **kwargs: object) -> object:
        arguments = inspect.signature(answer).bind(*args, **kwargs).arguments
        calls.append([text for size, text in _sizes(arguments) if size == factor])
        return answer(*args, **kwargs)

    again = attempt(case, watched, False).signature if inspect.isfunction(answer) else None
    if not (calls and again and again.matches(outcome.signature)):
        return []
    return [text for text in calls[0] if all(text in call for call in calls)]


def _observations(case: Case, answer: Answer, outcome: Outcome, attempt: Attempt) -> Iterator[str]:
    if outcome.compared and (pattern := pattern_of(outcome.compared)):
        yield pattern.text
        if pattern.factor and (sizes := _sizes_equal_to(pattern.factor, case, answer, outcome, attempt)):
            yield f"In this case, {pattern.factor} is also {' and '.join(sizes[:3])}."
    if outcome.has_batch and not (alone := attempt(case, answer, True).result).finding and not alone.not_checked:
        yield "With one sample in place of a batch, this case passes."


def explained(
    exercise: Exercise, answer: Answer, outcomes: Sequence[Outcome], seed: int, attempt: Attempt
) -> list[CaseResult]:
    """The results of all the cases, with mistakes named or the first failure described, if none has a name yet."""
    results = [outcome.result for outcome in outcomes]
    findings = {
        place: result.finding
        for place, result in enumerate(results)
        if result.finding and result.finding.mistake != WRONG_DEVICE
    }
    if not findings or any(finding.mistake for finding in findings.values()):
        return results
    for program in exercise.programs:
        if program.defined is answer:  # The proof judges each program, and need not run it twice.
            program.signatures |= {(seed, outcome.result.title): outcome.signature for outcome in outcomes}
    # To run the programs takes longer than the check. But another PyTorch may not give what was recorded.
    as_built = [
        replace(one, signatures=one.recorded | one.signatures)
        for one in exercise.programs
        if (seed, exercise.cases[0].title) in one.recorded
    ]
    for programs in (as_built, exercise.programs):
        names = _names(exercise, programs, outcomes, seed, attempt)
        if named := [place for place in findings if len(names[place]) == 1]:
            break
    if named and _can_pass(exercise, exercise.cases[named[0]], seed, attempt):
        changed = {place: replace(findings[place], mistake=names[place].pop(), unexplained=False) for place in named}
    else:
        place, finding = next(iter(findings.items()))
        seen = _observations(exercise.cases[place], answer, outcomes[place], attempt)
        changed = {place: replace(finding, evidence=" ".join([finding.evidence, *seen]))}
    return [replace(result, finding=changed.get(place, result.finding)) for place, result in enumerate(results)]
