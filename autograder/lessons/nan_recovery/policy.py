"""The loop round a rollback: go back, lower the rate, and give up in the end."""

import re

from torch import Tensor

from autograder.checking import Answer, Draw, Mistake, OneOf, expect, expect_close, fail, matches, new_exercise
from autograder.checking.mistakes import INPUT_CHANGED
from autograder.lessons import mistakes as shared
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
GOOD_BATCH_LOST = Mistake(
    "good-batch-lost",
    "The run went back too far, and lost a good batch.",
    "At each `restore()` the snapshot must hold the state just before the bad batch, so it is needed after every "
    "good one.",
)
GOOD_BATCH_REPEATED = Mistake(
    "good-batch-repeated",
    "You called `step` twice for one good batch.",
    "Each call trains. Call it once, and keep its result in a variable.",
)
BATCHES_LEFT_OUT = shared.BATCHES_LEFT_OUT
WRONG_ERROR = Mistake(
    "not-a-runtime-error",
    "At the limit you raise another kind of error.",
    "The caller catches `RuntimeError`, so raise that.",
)
INDEX_NOT_GIVEN = Mistake(
    "index-not-in-message",
    "Your error does not give the index of the last bad batch.",
    "Use its place in `batches`, counted from 0. A count of bad batches is another number.",
)
WRONG_INDICES = Mistake(
    "wrong-bad-indices",
    "The run is right, but your result is not the list of the bad batches' indices.",
    "Add the index of every bad batch, counted from 0, to one new list. With no bad batch, that list is empty.",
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

train_through_faults = new_exercise(
    "train_through_faults",
    errors={shared.TENSOR_AS_CONDITION: "Boolean value of Tensor with"},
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
        self.good = [self.run.weights()]
        self.damaged: Values | None = None
        self.rates: list[list[float]] = []
        self.bad: list[int] = []
        self.in_a_row = 0

    def call(self, answer: Answer) -> object:
        batches = [(batch.x, batch.y) for batch in self.problem.batches]
        given = list(batches)
        result = answer(self.step, Rollback(self.run), self.run.optimizer, given, self.factor, self.limit)
        expect(list(map(id, given)) == list(map(id, batches)), "The list `batches` has changed.", INPUT_CHANGED)
        return result

    def _is_batch(self, x: Tensor, index: int) -> bool:
        batches = self.problem.batches
        return 0 <= index < len(batches) and (x is batches[index].x or matches(x, batches[index].x))

    def step(self, x: Tensor, y: Tensor) -> bool:
        index = len(self.rates)
        if not self._is_batch(x, index):
            again = GOOD_BATCH_REPEATED if self.damaged is None else BATCH_RETRIED
            left_out = BATCHES_LEFT_OUT if self._is_batch(x, index + 1) else None
            evidence = f"Call {index + 1} of `step` did not get the batch at index {index}."
            fail(evidence, again if self._is_batch(x, index - 1) else left_out)
        expect(
            self.in_a_row < self.limit, f"`limit` is {self.limit}, and the bad batches are {self.bad}.", GAVE_UP_LATE
        )
        self.expect_rolled_back()
        self.rates.append(self.run.rates())
        batch = self.problem.batches[index]
        expect(y is batch.y or matches(y, batch.y), f"Call {index + 1} of `step` did not get the `y` of its batch.")
        weights = self.run.train(batch).weights()
        if batch.fault:
            self.damaged, self.in_a_row = weights, self.in_a_row + 1
            self.bad.append(index)
        else:
            self.damaged, self.in_a_row = None, 0
            self.good.append(weights)
        return not batch.fault

    def expect_rolled_back(self) -> None:
        if self.damaged is not None and not same(now := self.run.weights(), self.good[-1]):
            mistakes: dict[Mistake, object] = {
                NOT_ROLLED_BACK: self.damaged,
                ROLLED_BACK_TOO_FAR: self.good[0],
                GOOD_BATCH_LOST: OneOf(*self.good[1:]),
            }
            given = f"The batch at index {self.bad[-1]} was bad."
            expect_close(now, self.good[-1], "the weights", mistakes=mistakes, tolerance=0, given=given)

    def expect_not_too_early(self) -> None:
        """For a RuntimeError that came before the limit."""
        if self.damaged is not None:
            evidence = f"`limit` is {self.limit}. You raised an error when the bad batches were {self.bad}."
            expect(self.in_a_row != self.limit - 1, evidence, GAVE_UP_EARLY)
            expect(len(self.bad) != self.limit, evidence, STREAK_NOT_RESET)


def _oracle(problem: Problem, factor: float) -> tuple[list[list[float]], State]:
    """Never sees a bad batch. Returns the rates at each batch and at the end, and the final state."""
    run, rates = problem.start(), []
    for batch in problem.batches:
        rates.append(run.rates())
        if batch.fault:
            for group in run.optimizer.param_groups:
                group["lr"] *= factor
        else:
            run.train(batch)
    return [*rates, run.rates()], run.state()


def _by_name(rates: list[list[float]]) -> dict[str, float]:
    moments = [*(f"before batch {index}" for index in range(len(rates) - 1)), "at the end"]
    rows = zip(moments, rates, strict=True)
    return {f"group {number}, {when}": rate for when, row in rows for number, rate in enumerate(row)}


def _expect_run(answer: Answer, problem: Problem, factor: float, limit: int, tolerance: float = 1e-6) -> None:
    trial = _Trial(problem, factor, limit)
    try:
        result = trial.call(answer)
    except RuntimeError:
        trial.expect_not_too_early()
        raise
    calls, batches = len(trial.rates), len(problem.batches)
    evidence = f"There are {batches} batches. The number of calls of `step` was {calls}."
    expect(calls == batches, evidence, BATCHES_LEFT_OUT if calls else None)
    trial.expect_rolled_back()

    rates, state = _oracle(problem, factor)
    if (yours := [*trial.rates, trial.run.rates()]) != rates:
        given = f"The bad batches are {trial.bad}, and `factor` is {factor}."
        expect_close(_by_name(yours), _by_name(rates), "the learning rates", given=given, tolerance=tolerance)
    given = "The check compares your run with one that saw only the good batches."
    expect_same_run(trial.run.state(), state, given, trial.good[0])
    expect_close(result, trial.bad, mistakes={WRONG_INDICES: result})
    expect(isinstance(result, list), "The result is a tuple; it should be a list.", WRONG_INDICES)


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
    for count in (2, 0):
        _expect_run(answer, Problem(draw, sgd, [GOOD] * count, batch_norm=False), factor=0.5, limit=1)


@train_through_faults.case("one good batch ends a row of bad ones, and a rate may become very small")
def just_below_the_limit(answer: Answer, draw: Draw) -> None:
    faults = [NAN_INPUT, NAN_INPUT, GOOD, NAN_INPUT, NAN_INPUT]
    _expect_run(answer, Problem(draw, sgd, faults, batch_norm=False), factor=0.001, limit=3, tolerance=1e-10)


def _expect_giving_up(answer: Answer, draw: Draw, faults: list[Fault | None], limit: int) -> None:
    trial = _Trial(Problem(draw, sgd, faults, batch_norm=False), 0.5, limit)
    try:
        trial.call(answer)
    except RuntimeError as error:
        if trial.in_a_row < limit:
            trial.expect_not_too_early()
            raise
        message = str(error)
    except Exception as error:
        on_purpose = isinstance(error, ValueError | ArithmeticError | AssertionError) or type(error) is Exception
        if trial.in_a_row < limit or not on_purpose:
            raise
        fail(f"At the limit your code raised {type(error).__name__}: {error}.", WRONG_ERROR)
    else:
        silent = GAVE_UP_SILENTLY if trial.in_a_row == limit else None
        fail(f"With `limit={limit}` and as many bad batches in a row, it should raise RuntimeError.", silent)
    trial.expect_rolled_back()
    index = trial.bad[-1]
    evidence = f"The error says {message[:200]!r}. The index of the last bad batch is {index}."
    expect(re.search(rf"(?<!\d){index}(?!\d)", message), evidence, INDEX_NOT_GIVEN)


@train_through_faults.case("at `limit` bad batches in a row it restores, then raises an error that gives the index")
def gives_up(answer: Answer, draw: Draw) -> None:
    limit = draw.integer(2, 3)
    _expect_giving_up(answer, draw, [NAN_INPUT, GOOD, GOOD, *[NAN_INPUT] * (limit + 1), GOOD], limit)
    _expect_giving_up(answer, draw, [NAN_INPUT], limit=1)
