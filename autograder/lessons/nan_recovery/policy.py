"""The loop round a rollback: go back, lower the rate, and give up in the end."""

import re
from functools import partial

from torch import Tensor

from autograder.checking import Answer, Draw, Exercise, Mistake, expect, expect_close, fail, matches
from autograder.lessons.nan_recovery.collaborator import Rollback
from autograder.lessons.nan_recovery.faults import (
    GOOD,
    HUGE_STATISTICS,
    INFINITE_LOSS,
    NAN_GRADIENT,
    NAN_INPUT,
    Fault,
)
from autograder.lessons.nan_recovery.training import (
    Problem,
    State,
    Values,
    adam,
    expect_rates,
    expect_same_run,
    same,
    scheduled_groups,
    sgd,
)

NOT_ROLLED_BACK = Mistake(
    "not-rolled-back",
    "The damage from a bad batch is still in the model.",
    "Restore after every bad batch, also the one at which you give up. Never save between a bad batch and the "
    "restore: that puts the damage in the snapshot.",
)
ROLLED_BACK_TOO_FAR = Mistake(
    "rolled-back-too-far",
    "The run went back to its start, and lost its good batches.",
    "`restore()` goes back to the latest snapshot. Take a new one as the run goes on.",
)
BATCH_RETRIED = Mistake(
    "batch-retried",
    "You ran a bad batch again.",
    "If the fault is in the data, it comes back every time. Go on to the next batch.",
)
RATE_NOT_LOWERED = Mistake(
    "rate-not-lowered",
    "The learning rate is as high after a bad batch as before it.",
    "`restore()` brings back the saved rates, in new `param_groups`. So lower them after it, and look them up in "
    "`optimizer.param_groups` each time.",
)
CUTS_DO_NOT_ADD_UP = Mistake(
    "cuts-do-not-add-up",
    "Several bad batches in a row lower the rate only once.",
    "The second `restore()` brings back the rate from before the first cut. The snapshot must hold the lowered rate.",
)
FIRST_GROUP_ONLY = Mistake(
    "first-group-only",
    "Only the first parameter group gets a lower rate.",
    "Each group in `optimizer.param_groups` has its own rate.",
)
STREAK_NOT_RESET = Mistake(
    "streak-not-reset",
    "You gave up after `limit` bad batches in all, not in a row.",
    "A good batch shows that the run is alive. It sets the count back to 0.",
)
GAVE_UP_EARLY = Mistake(
    "gave-up-early",
    "You gave up one bad batch before the limit.",
    "Fewer than `limit` bad batches in a row must not stop the run.",
)
GAVE_UP_LATE = Mistake(
    "gave-up-late",
    "The run went on after `limit` bad batches in a row.",
    "Raise as soon as the count reaches `limit`, not when it has passed it.",
)
GAVE_UP_SILENTLY = Mistake(
    "gave-up-silently",
    "Your function returned as if the run had gone well.",
    "The caller would then use a model that is only half trained. Raise an error.",
)

train_through_faults = Exercise(
    "train_through_faults",
    hints=[
        "Keep two things as you loop: the list of bad indices, and the number of bad batches since the last good one.",
        "After a bad batch the order matters, because `restore()` also restores the learning rates.",
        "Follow two bad batches in a row on paper. Which rate is in the snapshot at the second `restore()`? One more "
        "`save()` in the right place puts the lowered rate there.",
    ],
)


class _Trial:
    """Gives the answer a `step` that really trains, and that checks the run each time it is called."""

    def __init__(self, problem: Problem, factor: float, limit: int) -> None:
        self.problem, self.factor, self.limit = problem, factor, limit
        self.run = problem.start()
        self.first = self.last_good = self.run.weights()
        self.damaged: Values | None = None
        self.rates: list[list[float]] = []
        self.bad: list[int] = []
        self.in_a_row = 0

    def call(self, answer: Answer) -> object:
        batches = [(batch.x, batch.y) for batch in self.problem.batches]
        return answer(self.step, Rollback(self.run), self.run.optimizer, batches, self.factor, self.limit)

    def _is_batch(self, x: Tensor, index: int) -> bool:
        batches = self.problem.batches
        return 0 <= index < len(batches) and (x is batches[index].x or matches(x, batches[index].x))

    def step(self, x: Tensor, y: Tensor) -> bool:
        index = len(self.rates)
        if not self._is_batch(x, index):
            retried = self.damaged is not None and self._is_batch(x, index - 1)
            fail(
                f"Call {index + 1} of `step` did not get the batch at index {index}.",
                BATCH_RETRIED if retried else None,
            )
        expect(
            self.in_a_row < self.limit, f"`limit` is {self.limit}, and the bad batches are {self.bad}.", GAVE_UP_LATE
        )
        self.expect_rolled_back()
        self.rates.append(self.run.rates())
        batch = self.problem.batches[index]
        weights = self.run.train(batch).weights()
        if batch.fault:
            self.damaged, self.in_a_row = weights, self.in_a_row + 1
            self.bad.append(index)
        else:
            self.damaged, self.in_a_row, self.last_good = None, 0, weights
        return not batch.fault

    def expect_rolled_back(self) -> None:
        if self.damaged is not None and not same(now := self.run.weights(), self.last_good):
            mistakes: dict[Mistake, object] = {NOT_ROLLED_BACK: self.damaged, ROLLED_BACK_TOO_FAR: self.first}
            given = f"The batch at index {self.bad[-1]} was bad."
            expect_close(now, self.last_good, "the weights", mistakes=mistakes, tolerance=0, given=given)


def _oracle(problem: Problem, factor: float, once: bool = False, groups: int | None = None) -> tuple[list, State]:
    """Never sees a bad batch. Returns the rates at each batch and at the end, and the final state."""
    run, rates, after_bad = problem.start(), [], False
    for batch in problem.batches:
        rates.append(run.rates())
        if not batch.fault:
            run.train(batch)
        elif not (once and after_bad):
            for group in run.optimizer.param_groups[:groups]:
                group["lr"] *= factor
        after_bad = batch.fault is not None
    return [*rates, run.rates()], run.state()


def _expect_run(answer: Answer, problem: Problem, factor: float, limit: int) -> None:
    trial = _Trial(problem, factor, limit)
    try:
        result = trial.call(answer)
    except RuntimeError:
        if trial.damaged is not None:
            evidence = f"`limit` is {limit}. You raised an error when the bad batches were {trial.bad}."
            expect(trial.in_a_row != limit - 1, evidence, GAVE_UP_EARLY)
            expect(len(trial.bad) != limit, evidence, STREAK_NOT_RESET)
        raise
    calls, batches = len(trial.rates), len(problem.batches)
    expect(calls == batches, f"There are {batches} batches. The number of calls of `step` was {calls}.")
    trial.expect_rolled_back()

    rates, state = _oracle(problem, factor)
    yours = [*trial.rates, trial.run.rates()]
    for index, (found, right) in enumerate(zip(yours, rates, strict=True)):
        if found != right and not matches(found, right):
            wrong_runs = {
                RATE_NOT_LOWERED: partial(_oracle, problem, 1.0),
                CUTS_DO_NOT_ADD_UP: partial(_oracle, problem, factor, once=True),
                FIRST_GROUP_ONLY: partial(_oracle, problem, factor, groups=1),
            }
            named = [mistake for mistake, wrong in wrong_runs.items() if matches(yours, wrong()[0])]
            when = f" before batch {index}" if index < batches else " at the end"
            given = f"The bad batches are {trial.bad}, and `factor` is {factor}."
            expect_rates(found, right, given, when, named[0] if len(named) == 1 else None)
    expect_same_run(trial.run.state(), state, "The check compares your run with one that saw only the good batches.")
    expect_close(result, trial.bad)


@train_through_faults.case("with `factor=1` the run equals one that never saw the bad batches (SGD with momentum)")
def only_skips(answer: Answer, draw: Draw) -> None:
    faults = [GOOD, NAN_INPUT, NAN_GRADIENT, GOOD, HUGE_STATISTICS, GOOD, INFINITE_LOSS]
    _expect_run(answer, Problem(draw, sgd, faults), factor=1.0, limit=3)


@train_through_faults.case("each bad batch lowers every rate, also in a row (parameter groups and a scheduler)")
def lowers_the_rates(answer: Answer, draw: Draw) -> None:
    faults = [NAN_INPUT, GOOD, NAN_GRADIENT, INFINITE_LOSS, GOOD, HUGE_STATISTICS]
    _expect_run(answer, Problem(draw, scheduled_groups, faults), factor=draw.number(0.55, 0.8), limit=9)


@train_through_faults.case("a run with no bad batch returns an empty list")
def nothing_goes_wrong(answer: Answer, draw: Draw) -> None:
    _expect_run(answer, Problem(draw, sgd, [GOOD, GOOD], batch_norm=False), factor=0.5, limit=1)


def _expect_giving_up(answer: Answer, draw: Draw, good: int, limit: int, after: list[Fault | None]) -> None:
    trial = _Trial(Problem(draw, adam, [*[GOOD] * good, *[NAN_INPUT] * limit, *after], batch_norm=False), 0.5, limit)
    try:
        trial.call(answer)
    except RuntimeError as error:
        if trial.in_a_row < limit:
            raise
        message = str(error)
    except (ValueError, ArithmeticError) as error:
        if trial.in_a_row < limit:
            raise
        fail(f"At the limit your code raised {type(error).__name__}: {error}. It should raise RuntimeError.")
    else:
        silent = GAVE_UP_SILENTLY if trial.in_a_row == limit else None
        fail(f"With `limit={limit}` and as many bad batches in a row, it should raise RuntimeError.", silent)
    trial.expect_rolled_back()
    index = trial.bad[-1]
    expect(
        re.search(rf"(?<!\d){index}(?!\d)", message),
        f"The error says {message[:200]!r}. It should give the index of the last bad batch, which is {index}.",
    )


@train_through_faults.case("at `limit` bad batches in a row it restores, then raises an error that gives the index")
def gives_up(answer: Answer, draw: Draw) -> None:
    _expect_giving_up(answer, draw, good=draw.integer(2, 3), limit=draw.integer(2, 3), after=[NAN_INPUT, GOOD])
    _expect_giving_up(answer, draw, good=2, limit=1, after=[])
