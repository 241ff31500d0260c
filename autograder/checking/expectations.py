"""The statements that a case makes. Each returns quietly or ends the case with a finding."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from types import FunctionType
from typing import NoReturn, TypeVar

from autograder.checking.compare import difference, sentence, wrong_kind
from autograder.checking.mistakes import Mistake
from autograder.checking.verdict import CaseFailed, Comparison, Finding

T = TypeVar("T")
E = TypeVar("E", bound=BaseException)


class OneOf:
    """For `mistakes=`: a mistake that has several signatures."""

    def __init__(self, *signatures: object) -> None:
        self.signatures = signatures


def fail(evidence: str, mistake: Mistake | None = None) -> NoReturn:
    raise CaseFailed(Finding(evidence, mistake))


def expect(condition: object, evidence: str, mistake: Mistake | None = None) -> None:
    if not condition:
        fail(evidence, mistake)


def expect_type(value: object, kind: type[T], what: str = "the result") -> T:
    """Returns `value`. Call it before using a result, so that None or a wrong type gets a plain message."""
    if not isinstance(value, kind):
        raise CaseFailed(wrong_kind(value, f"of type {kind.__name__}", what))
    return value


def matches(actual: object, expected: object, tolerance: float | None = None) -> bool:
    return difference(actual, expected, "", tolerance) is None


def expect_close(
    actual: object,
    expected: object,
    what: str = "the result",
    *,
    mistakes: Mapping[Mistake, object] | None = None,
    tolerance: float | None = None,
    given: str = "",
    start: object = None,
) -> None:
    """Compares type, shape, values, dtype and device. Nothing is broadcast.

    `mistakes` gives what each mistake would produce: a value, or a lambda or `partial` that is called only
    after a failure. A mistake is named only if it alone matches. `tolerance=0` asks for exact values. `given` is a
    sentence about the input, shown before the evidence. `start` holds the values from before an update, so that
    the message can say how the update differs.
    """
    finding = difference(actual, expected, what, tolerance)
    if finding is None:
        return
    found = [mistake for mistake, result in (mistakes or {}).items() if _is(actual, result, tolerance)]
    mistake = found[0] if len(found) == 1 else finding.mistake
    finding = replace(finding, mistake=mistake, evidence=f"{given} {finding.evidence}".strip())
    raise CaseFailed(finding, Comparison(what, actual, expected, start, tolerance))


def _is(actual: object, signature: object, tolerance: float | None) -> bool:
    if isinstance(signature, OneOf):
        return any(_is(actual, one, tolerance) for one in signature.signatures)
    try:
        result = signature() if isinstance(signature, FunctionType | partial) else signature
    except (RuntimeError, IndexError):
        return False  # On this input the mistake gives an error, so it did not give this result.
    return matches(actual, result, tolerance)


@contextmanager
def otherwise(mistake: Mistake | Callable[[], Mistake | None] | None) -> Iterator[None]:
    """Names a failure in the block that has no name yet. A function is called only then, and may give None.

    Use it after the answer has passed on an input that differs in one thing, so that this thing must be the cause.
    """
    try:
        yield
    except CaseFailed as failure:
        if not failure.finding.mistake:
            failure.finding = replace(failure.finding, mistake=mistake() if callable(mistake) else mistake)
        raise


def expect_raises(kind: type[E], call: Callable[[], object], what: str, mistake: Mistake | None = None) -> E:
    """Returns the error. An error of another type is reported as the learner's own."""
    try:
        call()
    except NotImplementedError:
        raise  # A RuntimeError too, but it means "not attempted".
    except kind as error:
        return error
    fail(f"{sentence(what)} should raise {kind.__name__}, but it raised nothing.", mistake)
