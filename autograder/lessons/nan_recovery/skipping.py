"""A step that skips a bad batch and leaves no trace of it."""

from collections.abc import Callable

from torch import Tensor

from autograder.checking import Answer, Draw, Exercise, Mistake, expect, expect_same_modes, fail
from autograder.lessons import mistakes as shared
from autograder.lessons.nan_recovery.faults import (
    GOOD,
    HUGE_STATISTICS,
    INFINITE_GRADIENT,
    INFINITE_LOSS,
    NAN_GRADIENT,
    NAN_INPUT,
    NAN_STATISTICS,
    Batch,
    loss_fn,
)
from autograder.lessons.nan_recovery.mistakes import (
    BAD_GRADIENT_KEPT,
    BUFFERS_NOT_RESTORED,
    NONE_GRADIENT_ERROR,
    STALE_GRADIENTS,
)
from autograder.lessons.nan_recovery.training import (
    Problem,
    Run,
    State,
    adam,
    describe,
    expect_bool,
    expect_part,
    expect_same_run,
    groups,
    same,
    scheduled_groups,
    sgd,
)

NAN_ACCEPTED = Mistake(
    "nan-accepted",
    "A batch with a NaN loss was accepted.",
    "NaN raises no error, and it equals nothing, not even NaN. Test with `isfinite`.",
)
GRADIENTS_NOT_TESTED = Mistake(
    "gradients-not-tested",
    "A batch with a finite loss and a NaN gradient was accepted.",
    "The backward pass can make NaN by itself. After `backward()`, test every value of every gradient.",
)
BUFFERS_NOT_TESTED = Mistake(
    "buffers-not-tested",
    "A batch that spoiled only BatchNorm's statistics was accepted.",
    "Training mode does not use the running statistics, so the loss and the gradients can look healthy. Test the "
    "buffers after the forward pass.",
)
INFINITY_ACCEPTED = Mistake(
    "infinity-accepted",
    "A batch that made an infinity was accepted.",
    "`isnan` is false for an infinity. Test the loss, the gradients and the buffers, each with `isfinite`.",
)
STEPPED_ANYWAY = Mistake(
    "stepped-anyway",
    "You returned False, but the weights changed.",
    "To skip a batch, do not call `step()`. A step with gradients of zero is not a skip: momentum and weight decay "
    "still move the weights.",
)
OPTIMIZER_CHANGED = Mistake(
    "optimizer-changed",
    "A skipped batch changed the optimizer.",
    "`step()` also updates the optimizer's running averages and its step count, and later updates use them. Decide "
    "before you step, and leave the optimizer alone if the batch is bad.",
)
COUNTER_NOT_RESTORED = Mistake(
    "counter-not-restored",
    "The running statistics are back, but BatchNorm's count of batches is not.",
    "`num_batches_tracked` is a buffer too. With `momentum=None` it sets the weight of each new batch in the average.",
)
FORWARD_TWICE = Mistake(
    "forward-twice",
    "BatchNorm counted a good batch twice.",
    "Each forward pass in training mode updates the running statistics, even under `no_grad()`. Use one pass for "
    "both the test and the update.",
)
ALWAYS_RESTORED = Mistake(
    "always-restored",
    "A good batch did not update BatchNorm's statistics.",
    "Run the model in the mode that it is in, and put the buffers back only when the batch is bad.",
)
SKIP_MISREPORTED = shared.UPDATE_MISREPORTED
TOTAL_OVERFLOWED = shared.TOTAL_OVERFLOWED.because(
    "Its gradient is large. A sum or a norm of large finite values can overflow. Test the values themselves, and "
    "set no limit on their size."
)
NO_UPDATE = shared.NO_UPDATE
_ACCEPTED = {
    NAN_INPUT: NAN_ACCEPTED,
    NAN_GRADIENT: GRADIENTS_NOT_TESTED,
    NAN_STATISTICS: BUFFERS_NOT_TESTED,
    INFINITE_GRADIENT: INFINITY_ACCEPTED,
    HUGE_STATISTICS: INFINITY_ACCEPTED,
    INFINITE_LOSS: INFINITY_ACCEPTED,
}

guarded_step = Exercise(
    "guarded_step",
    errors=NONE_GRADIENT_ERROR,
    hints=[
        "`step()` changes the weights and the optimizer, and you can leave it out. The forward pass changes the "
        "buffers, and you cannot leave it out. So what needs a copy?",
        "Clone every buffer before the forward pass. After the backward pass you have all that you must test.",
        "If the loss, the gradients and the buffers are all finite, step. If not, write the clones back with `copy_`. "
        "Either way, the next call must not find this batch's gradients.",
    ],
)

Loss = Callable[[Tensor, Tensor], Tensor]
_COUNTER = "norm.num_batches_tracked"


def _expect_no_trace(run: Run, before: State, given: str) -> None:
    run.expect_connected()
    after = run.state()
    expect_part("weights", after, before, given, STEPPED_ANYWAY)
    only_counters = not same(after.buffers, before.buffers) and same(_statistics(after), _statistics(before))
    expect_part("buffers", after, before, given, COUNTER_NOT_RESTORED if only_counters else BUFFERS_NOT_RESTORED)
    expect_part("memory", after, before, given, OPTIMIZER_CHANGED)
    expect_part("settings", after, before, given, OPTIMIZER_CHANGED)


def _statistics(state: State) -> dict[str, Tensor]:
    return {name: buffer for name, buffer in state.buffers.items() if "running" in name}


def _expect_step(answer: Answer, run: Run, loss: Loss, number: int, batch: Batch) -> None:
    given = describe(number, batch)
    before = run.state() if batch.fault else None
    weights = before.weights if before else run.weights()
    stepped = expect_bool(answer(run.model, run.optimizer, loss, batch.x.clone(), batch.y.clone()))
    if batch.fault and before:
        if stepped and same(run.weights(), weights):
            fail(f"{given} No update was made, but you returned True.", SKIP_MISREPORTED)
        expect(not stepped, f"{given} You returned True.", _ACCEPTED[batch.fault])
        _expect_no_trace(run, before, f"{given} It must change nothing.")
    elif stepped:
        run.step_scheduler()
    elif number and run.has_bad_gradient():
        fail(f"{given} You returned False.", BAD_GRADIENT_KEPT)
    else:
        expect(same(run.weights(), weights), f"{given} An update was made, but you returned False.", SKIP_MISREPORTED)
        fail(f"{given} You returned False.")


def _oracle(problem: Problem, loss: Loss, stale: bool = False) -> State:
    run = problem.start()
    for batch in problem.good:
        run.backward(batch, loss, clear=not stale)
        run.update()
    return run.state()


def _expect_run(answer: Answer, problem: Problem, loss: Loss = loss_fn) -> None:
    run = problem.start()
    with expect_same_modes(run.model):
        for number, batch in enumerate(problem.batches):
            _expect_step(answer, run, loss, number, batch)
    actual, good = run.state(), len(problem.good)
    if problem.training and (counted := int(actual.buffers.get(_COUNTER, good))) != good:
        mistake = {0: ALWAYS_RESTORED, 2 * good: FORWARD_TWICE}.get(counted)
        fail(f"After {good} good batches, `{_COUNTER}` is {counted}.", mistake)
    given = "The check compares your run with a plain one that saw only the good batches."
    mistakes = {STALE_GRADIENTS: lambda: _oracle(problem, loss, True), NO_UPDATE: lambda: problem.start().state()}
    expect_same_run(actual, _oracle(problem, loss), given, mistakes)


@guarded_step.case("each good batch gives one plain update, even if its loss or its gradient is large")
def good_batches(answer: Answer, draw: Draw) -> None:
    problem = Problem(draw, sgd, [GOOD, GOOD])
    problem.batches[1].y.add_(1e6)
    _expect_run(answer, problem)

    run, (x, y, _) = problem.start(), problem.batches[0]
    stepped = expect_bool(answer(run.model, run.optimizer, lambda output, y: 1e25 * loss_fn(output, y), x, y))
    expect(stepped, "The loss and the gradients are about 1e25. You returned False.", TOTAL_OVERFLOWED)


@guarded_step.case("a model in evaluation mode is trained in that mode, and stays in it")
def evaluation_mode(answer: Answer, draw: Draw) -> None:
    _expect_run(answer, Problem(draw, sgd, [NAN_INPUT, GOOD], training=False))


@guarded_step.case("a NaN in the input is skipped (SGD with momentum)")
def nan_input(answer: Answer, draw: Draw) -> None:
    _expect_run(answer, Problem(draw, sgd, [GOOD, NAN_INPUT, GOOD]))


@guarded_step.case("a fault in the backward pass alone is skipped (parameter groups, no BatchNorm)")
def backward_only(answer: Answer, draw: Draw) -> None:
    _expect_run(answer, Problem(draw, groups, [GOOD, NAN_GRADIENT, INFINITE_GRADIENT, GOOD], batch_norm=False))


@guarded_step.case("a fault in BatchNorm's statistics alone is skipped, also as the last batch (SGD with momentum)")
def statistics_only(answer: Answer, draw: Draw) -> None:
    _expect_run(answer, Problem(draw, sgd, [GOOD, NAN_STATISTICS, GOOD, HUGE_STATISTICS]))


@guarded_step.case("a loss of plus or minus infinity is skipped, also as the first batch (Adam)")
def infinite_loss(answer: Answer, draw: Draw) -> None:
    _expect_run(answer, Problem(draw, adam, [INFINITE_LOSS, GOOD]))
    _expect_run(answer, Problem(draw, adam, [INFINITE_LOSS]), lambda output, y: -loss_fn(output, y))


@guarded_step.case("bad batches come first, last and several in a row (parameter groups and a scheduler)")
def many_faults(answer: Answer, draw: Draw) -> None:
    in_a_row = draw.shuffled([NAN_INPUT, NAN_GRADIENT, NAN_STATISTICS, INFINITE_LOSS])
    _expect_run(answer, Problem(draw, scheduled_groups, [NAN_INPUT, GOOD, *in_a_row, GOOD, NAN_GRADIENT]))
