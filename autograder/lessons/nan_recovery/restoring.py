"""A snapshot that can be restored in place, again and again."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

import torch
from torch import Tensor
from torch.optim import LBFGS, SGD
from torch.optim.lr_scheduler import ExponentialLR, LinearLR, ReduceLROnPlateau, SequentialLR

from autograder.checking import Answer, Draw, Mistake, expect, expect_same_modes, fail, matches, new_exercise
from autograder.checking.mistakes import INPUT_CHANGED
from autograder.lessons import mistakes as shared
from autograder.lessons.mistakes import SNAPSHOT_ROUNDED
from autograder.lessons.nan_recovery.faults import (
    GOOD,
    HUGE_STATISTICS,
    INFINITE_LOSS,
    NAN_GRADIENT,
    NAN_INPUT,
    Meter,
)
from autograder.lessons.nan_recovery.mistakes import (
    BAD_GRADIENT_KEPT,
    BUFFERS_NOT_RESTORED,
    COUNTER_NOT_RESTORED,
    OTHER_BUFFER_NOT_RESTORED,
)
from autograder.lessons.nan_recovery.training import (
    PARTS,
    Problem,
    Run,
    State,
    adam,
    differing,
    expect_part,
    expect_same_run,
    one_cycle,
    only_counters_differ,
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
PARTLY_RESTORED = Mistake(
    "partly-restored",
    "`restore()` put back only a part of a state, and left the rest as it was.",
    "Do not pick single values: each kind of optimizer and scheduler keeps other ones, some of them in lists. Take a "
    "deep copy of the whole `state_dict()`, and load all of it.",
)
NO_FIRST_SNAPSHOT = Mistake(
    "no-first-snapshot",
    "`restore()` works only after a call of `save()`.",
    "The very first batch can be bad. `__init__` must take the first snapshot.",
)
SNAPSHOT_USED_UP = Mistake(
    "snapshot-used-up",
    "The first `restore()` works, but the next one raises an error.",
    "One snapshot must serve any number of times. Do not remove it, or a part of it, when you restore.",
)
SNAPSHOT_SHARED = Mistake(
    "snapshot-shared",
    "Two `Rollback` objects share a snapshot.",
    "An attribute of the class, a global variable, a default argument and a fixed file name are the same for all "
    "objects. Keep the snapshot in an attribute of `self` that `__init__` creates.",
)
SCHEDULER_CUT_OFF = Mistake(
    "scheduler-cut-off",
    "After `restore()` the scheduler holds another optimizer.",
    "A deep copy of the scheduler, or of its `__dict__`, copies the optimizer too. Its `state_dict()` does not.",
)
GRADIENTS_NOT_CLEARED = Mistake(
    "gradients-survive-restore",
    "`restore()` does not clear every gradient.",
    "A finite gradient belongs to the steps that you undo too. Clear them all, each time.",
)
_LEFT_AS_IT_WAS = {
    "weights": WEIGHTS_NOT_RESTORED,
    "buffers": BUFFERS_NOT_RESTORED,
    "memory": OPTIMIZER_NOT_RESTORED,
    "settings": SETTINGS_NOT_RESTORED,
    "schedule": SCHEDULER_NOT_RESTORED,
}

rollback = new_exercise(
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
        self._new = partial(answer, run.model, run.optimizer, *([run.scheduler] if run.scheduler else []))
        with self._changes_nothing("Creating a `Rollback`"):
            self._object = self._new()

    def _method(self, name: str) -> Callable[[], object]:
        method = getattr(self._object, name, None)
        if not callable(method):
            fail(f"`Rollback(...)` should give an object with a method called `{name}`.")
        return method

    @contextmanager
    def _changes_nothing(self, call: str) -> Iterator[None]:
        gradients = dict(enumerate(gradient.clone() for gradient in self._run.gradients()))
        with expect_same_modes(self._run.model):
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
        now, saved = getattr(after, part), getattr(self._saved, part)
        if same(now, getattr(before, part)):
            if part == "buffers" and isinstance(self._run.model, Meter):
                return OTHER_BUFFER_NOT_RESTORED
            return SNAPSHOT_SPOILED if self._restores else _LEFT_AS_IT_WAS[part]
        if part == "weights" and same(now, self._first.weights):
            return OLD_SNAPSHOT
        if part == "memory" and not now:
            return OPTIMIZER_RESET
        if part == "buffers" and only_counters_differ(after, self._saved):
            return COUNTER_NOT_RESTORED
        wrong = differing(now, saved)
        if not set(wrong) & set(differing(now, getattr(before, part))):
            if part == "weights" and not any(self._run.model.get_parameter(name).requires_grad for name in wrong):
                return shared.FROZEN_SKIPPED
            return SNAPSHOT_SPOILED if self._restores else PARTLY_RESTORED
        return SNAPSHOT_ROUNDED if part == "weights" and matches(now, saved, 1e-2) else None

    def _new_one_raises(self, *methods: str) -> bool:
        try:
            other = self._new()
            for name in methods:
                getattr(other, name)()
        except Exception:
            return True
        return False

    def _call_restore(self) -> None:
        try:
            self._method("restore")()
        except Exception as error:
            if not self._new_one_raises("save", "restore"):
                evidence = f"`restore()` raised {type(error).__name__}: {error}"
                expect(not self._new_one_raises("restore"), evidence, NO_FIRST_SNAPSHOT)
                expect(not self._new_one_raises("save", "restore", "restore"), evidence, SNAPSHOT_USED_UP)
            raise

    def restore(self, given: str) -> None:
        before, scheduler = self._run.state(), self._run.scheduler
        with expect_same_modes(self._run.model):
            self._call_restore()
        self._run.expect_connected()
        held = not scheduler or scheduler.optimizer is self._run.optimizer
        expect(held, "`scheduler.optimizer` is not the optimizer that you were given.", SCHEDULER_CUT_OFF)
        after = self._run.state()
        for part in PARTS:
            if not same(getattr(after, part), getattr(self._saved, part)):
                expect_part(
                    part, after, self._saved, f"{given} Then came `restore()`.", self._mistake(part, before, after)
                )
        if any(gradient.any() for gradient in self._run.gradients()):
            mistake = BAD_GRADIENT_KEPT if self._run.has_bad_gradient() else GRADIENTS_NOT_CLEARED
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
        run.model.get_parameter("head.bias").add_(1)
        watched.restore("The run took a good step and a bad one, and the frozen `head.bias` was changed by hand.")


def _meter(draw: Draw) -> tuple[Meter, Callable[[], Tensor]]:
    """A float64 model, and a function that computes its gradient."""
    x = draw.normal(7, 5, dtype=torch.float64)
    model = Meter(5).to(x)

    def closure() -> Tensor:
        model.zero_grad()
        loss = (model(x) - x[:, :1]).cosh().mean()
        loss.backward()
        return loss.detach()

    return model, closure


@rollback.case("it works for a state that holds lists and plain numbers (L-BFGS, and other kinds of scheduler)")
def other_states(answer: Answer, draw: Draw) -> None:
    model, closure = _meter(draw)
    search = LBFGS(model.parameters(), lr=0.1, max_iter=1)
    plateau = ReduceLROnPlateau(search, patience=0)
    for _ in range(2):
        search.step(closure)
    watched = _Watched(answer, Run(model, search, plateau))
    for score in (1.0, 2.0):
        search.step(closure)
        plateau.step(score)
    watched.restore("The run took two good steps with `LBFGS` and `ReduceLROnPlateau`.")

    optimizer = SGD(model.parameters(), lr=0.1)
    run = Run(model, optimizer, SequentialLR(optimizer, [LinearLR(optimizer), ExponentialLR(optimizer, 0.5)], [2]))
    watched = _Watched(answer, run)
    for _ in range(2):
        closure()
        run.update()
        optimizer.param_groups[0]["weight_decay"] = 0.1
        watched.restore("The run took a good step with `SequentialLR`, and its weight decay was changed by hand.")


@rollback.case("two objects keep their own snapshots")
def independent(answer: Answer, draw: Draw) -> None:
    problem = Problem(draw, sgd, [GOOD, GOOD], batch_norm=False)
    run = problem.start().train(problem.batches[0])
    early, expected = answer(run.model, run.optimizer), run.state()
    _Watched(answer, run.train(problem.batches[1])).save()
    later = run.state()
    early.restore()
    now, given = run.state(), "The check made one `Rollback`, trained, made a second, and restored the first."
    for part in PARTS:
        second = same(getattr(now, part), getattr(later, part))
        expect_part(
            part, now, expected, given, SNAPSHOT_SHARED if second and _restores_alone(answer, problem) else None
        )


def _restores_alone(answer: Answer, problem: Problem) -> bool:
    run = problem.start().train(problem.batches[0])
    alone, expected = answer(run.model, run.optimizer), run.state()
    run.train(problem.batches[1])
    alone.restore()
    return all(map(same, run.state(), expected))
