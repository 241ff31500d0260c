"""A snapshot that can be restored in place, again and again."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from autograder.checking import Answer, Draw, Exercise, Mistake, expect, fail
from autograder.checking.mistakes import INPUT_CHANGED
from autograder.lessons.nan_recovery.faults import (
    GOOD,
    HUGE_STATISTICS,
    INFINITE_LOSS,
    NAN_GRADIENT,
    NAN_INPUT,
)
from autograder.lessons.nan_recovery.mistakes import BAD_GRADIENT_KEPT, BUFFERS_NOT_RESTORED
from autograder.lessons.nan_recovery.training import (
    PARTS,
    Problem,
    Run,
    State,
    adam,
    expect_part,
    expect_same_run,
    one_cycle,
    same,
    scheduled_groups,
    sgd,
)

WEIGHTS_NOT_RESTORED = Mistake(
    "weights-not-restored",
    "`restore()` left the weights as they were.",
    "Either the snapshot holds the live tensors, as `state_dict()` does until you copy it, or the values went to "
    "another model. Assigning to `self.model` does not change the caller's model.",
)
OPTIMIZER_NOT_RESTORED = Mistake(
    "optimizer-not-restored",
    "`restore()` left the optimizer's state as it was.",
    "A NaN in the momentum spoils the weights again at the next step. Load a saved state into the same optimizer. "
    "`optimizer.state_dict()` holds the live tensors, so the snapshot must be a deep copy.",
)
OPTIMIZER_RESET = Mistake(
    "optimizer-reset",
    "After `restore()` the optimizer has no state at all.",
    "Training then goes on without its momentum, and takes another path. Restore the state that was saved.",
)
SETTINGS_NOT_RESTORED = Mistake(
    "settings-not-restored",
    "`restore()` left the optimizer's learning rates as they were.",
    "They are in `param_groups`, not in `state`. The optimizer's `state_dict()` has both.",
)
SCHEDULER_NOT_RESTORED = Mistake(
    "scheduler-not-restored",
    "`restore()` left the scheduler as it was.",
    "A scheduler counts its own steps, so it is now ahead of the run. It has a `state_dict()` too.",
)
SNAPSHOT_SPOILED = Mistake(
    "snapshot-spoiled",
    "The first `restore()` works, but a later one does not go back.",
    "`optimizer.load_state_dict` keeps the tensors that you give it, and assigning to `.data` does too. Training "
    "then writes into your snapshot. Keep the snapshot, and hand out a fresh copy each time.",
)
OLD_SNAPSHOT = Mistake(
    "old-snapshot",
    "`restore()` went back to the start, not to the latest `save()`.",
    "Each `save()` must replace the snapshot.",
)
SCHEDULER_IS_NONE = Mistake(
    "scheduler-is-none",
    "Your code asked `None` for its state.",
    "The scheduler is optional. Save it and restore it only if there is one.",
)
_LEFT_AS_IT_WAS = {
    "weights": WEIGHTS_NOT_RESTORED,
    "buffers": BUFFERS_NOT_RESTORED,
    "memory": OPTIMIZER_NOT_RESTORED,
    "settings": SETTINGS_NOT_RESTORED,
    "schedule": SCHEDULER_NOT_RESTORED,
}

rollback = Exercise(
    "Rollback",
    errors={SCHEDULER_IS_NONE: r"'NoneType' object has no attribute '(load_)?state_dict'"},
    hints=[
        "The model, the optimizer and the scheduler all have the same two methods for this. Keep the three objects.",
        "A `state_dict()` shares its tensors with the live object. What turns it into a snapshot?",
        "The optimizer also keeps the tensors that it loads. Use `copy.deepcopy` when you save and when you load.",
    ],
)


class _Watched:
    """Calls the learner's object, and checks the run after each call."""

    def __init__(self, answer: Answer, run: Run) -> None:
        self._run = run
        self._first = self._saved = run.state()
        self._restores = 0
        with self._changes_nothing("Creating a `Rollback`"):
            self._object = answer(run.model, run.optimizer, *([run.scheduler] if run.scheduler else []))

    def _method(self, name: str) -> Callable[[], object]:
        method = getattr(self._object, name, None)
        if not callable(method):
            fail(f"`Rollback(...)` should give an object with a method called `{name}`.")
        return method

    @contextmanager
    def _changes_nothing(self, call: str) -> Iterator[None]:
        gradients = dict(enumerate(gradient.clone() for gradient in self._run.gradients()))
        yield
        expect(same(dict(enumerate(self._run.gradients())), gradients), f"{call} changed the gradients.", INPUT_CHANGED)
        now = self._run.state()
        for part in PARTS:
            expect_part(part, now, self._saved, f"{call} must change nothing.", INPUT_CHANGED)

    def save(self) -> None:
        self._saved, self._restores = self._run.state(), 0
        with self._changes_nothing("`save()`"):
            self._method("save")()

    def _mistake(self, part: str, before: State, after: State) -> Mistake | None:
        if same(getattr(after, part), getattr(before, part)):
            return SNAPSHOT_SPOILED if self._restores else _LEFT_AS_IT_WAS[part]
        if part == "weights" and same(after.weights, self._first.weights):
            return OLD_SNAPSHOT
        return OPTIMIZER_RESET if part == "memory" and not after.memory else None

    def restore(self, given: str) -> None:
        before = self._run.state()
        self._method("restore")()
        self._run.expect_connected()
        after = self._run.state()
        for part in PARTS:
            if not same(getattr(after, part), getattr(self._saved, part)):
                expect_part(
                    part, after, self._saved, f"{given} Then came `restore()`.", self._mistake(part, before, after)
                )
        if any(gradient.any() for gradient in self._run.gradients()):
            mistake = BAD_GRADIENT_KEPT if self._run.has_bad_gradient() else None
            fail("After `restore()` the model still has gradients. They should be cleared.", mistake)
        self._restores += 1


def _expect_recovery(answer: Answer, problem: Problem) -> None:
    """Saves after each good batch and restores after each bad one."""
    run = problem.start()
    watched = _Watched(answer, run)
    for batch in problem.batches:
        run.train(batch)
        if batch.fault:
            watched.restore(f"The run took a step on a batch that has {batch.fault.description}.")
        else:
            watched.save()
    given = "The check compares the run with one that saw only the good batches."
    expect_same_run(run.state(), problem.start().train(*problem.good).state(), given)


@rollback.case("it undoes a step on a NaN input, and training goes on (SGD with momentum)")
def undoes_a_step(answer: Answer, draw: Draw) -> None:
    _expect_recovery(answer, Problem(draw, sgd, [GOOD, NAN_INPUT, GOOD]))


@rollback.case("it undoes several bad batches in a row, and a bad last one (Adam)")
def restores_again(answer: Answer, draw: Draw) -> None:
    _expect_recovery(answer, Problem(draw, adam, [GOOD, NAN_GRADIENT, NAN_INPUT, HUGE_STATISTICS, GOOD, NAN_INPUT]))


@rollback.case("it undoes a bad first batch, with no call of `save()` (parameter groups and a scheduler)")
def first_snapshot(answer: Answer, draw: Draw) -> None:
    _expect_recovery(answer, Problem(draw, scheduled_groups, [NAN_GRADIENT, GOOD, INFINITE_LOSS, GOOD]))


@rollback.case("it goes back over several steps, with any optimizer and scheduler")
def several_steps(answer: Answer, draw: Draw) -> None:
    problem = Problem(draw, one_cycle, [GOOD, GOOD, NAN_INPUT])
    first, *later = problem.batches
    run = problem.start().train(first)
    watched = _Watched(answer, run)
    for _ in range(2):
        run.train(*later)
        watched.restore("The run took a good step and a bad one.")


@rollback.case("two objects keep their own snapshots")
def independent(answer: Answer, draw: Draw) -> None:
    problem = Problem(draw, sgd, [GOOD, GOOD], batch_norm=False)
    run = problem.start().train(problem.batches[0])
    early, expected = answer(run.model, run.optimizer), run.state()
    _Watched(answer, run.train(problem.batches[1])).save()
    early.restore()
    now, given = run.state(), "The check made one `Rollback`, trained, made a second, and restored the first."
    for part in PARTS:
        expect_part(part, now, expected, given)
