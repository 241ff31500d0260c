"""Judges an answer in a learner's kernel, where cells run in any order and a loop may never end."""

import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from types import FrameType

from autograder.checking.exercise import Case
from autograder.checking.keys import lesson_in
from autograder.checking.running import HIDDEN_SEED, judge
from autograder.checking.stopping import TimeLimit, time_limit
from autograder.checking.verdict import Verdict
from autograder.kernel import events, set_up
from autograder.lessons import find_exercise

# A demonstration takes a few seconds on two cores.
_DEMONSTRATION_SECONDS = 90

# The answers that had to be stopped, by name, so that no demonstration waits for one again.
endless: dict[str, object] = {}
is_limited = True  # Our grader has limits of its own.
hidden_seed = HIDDEN_SEED


@dataclass(frozen=True)
class Judged:
    """`error` is what the answer raised in the case that is shown. If it never ran, an earlier result still stands."""

    verdict: Verdict
    error: BaseException | None = None
    ran: bool = True


def cell_failure(name: str, names: Mapping[str, object]) -> str:
    """Says that the kernel does not hold what the learner last wrote for `name`, or returns ""."""
    # A grader runs from the top, and counts an earlier version that passes.
    if (events.is_graded() and name in names) or not (failure := events.history.failure(name)):
        return ""
    older = " The older version is not checked in its place." if failure[0] in names else ""
    cause = failure[1].rstrip(".")
    return f"The cell that defines `{failure[0]}` did not run to its end: {cause}. Correct it, and run it again.{older}"


@contextmanager
def _no_exit() -> Iterator[None]:
    """In a notebook, `exit()` ends the kernel. In an answer it should end only the case."""
    own = vars(events.shell()) if events.shell() else {}
    own["ask_exit"] = sys.exit
    try:
        yield
    finally:
        del own["ask_exit"]


def judge_here(key: str, names: Mapping[str, object], seed: int) -> Judged:
    exercise, here = find_exercise(key, events.folder), sys._getframe()
    if failure := cell_failure(exercise.name, names):
        return Judged(Verdict(key, "failed", note=failure), ran=False)
    errors: dict[str, BaseException] = {}

    @contextmanager
    def guard(case: Case) -> Iterator[None]:
        try:
            with _no_exit(), time_limit(exercise.seconds, here) if is_limited else nullcontext():
                yield
        except Exception as error:
            errors.setdefault(case.title, error)
            raise

    verdict = judge(lesson_in(key), exercise, names, seed, guard=guard)
    if verdict.stopped:
        endless[exercise.name] = names[exercise.name]
    elif verdict.status == "passed":
        endless.pop(exercise.name, None)
    error = errors.get(verdict.shown_case.title) if verdict.shown_case else None
    if advice := set_up.advice(error, events.folder, lesson_in(key)):
        return Judged(Verdict(key, "not_attempted", note=advice), ran=False)
    return Judged(verdict, error, ran=exercise.name in names)


def limit_rest_of_cell(cell: FrameType) -> None:
    """A demonstration that runs a learner's answer must end too."""
    if is_limited and events.shell() and not events.at_end_of_cell:
        limit = TimeLimit(_DEMONSTRATION_SECONDS, cell)
        events.at_end_of_cell.append(limit.end)
        limit.start()
