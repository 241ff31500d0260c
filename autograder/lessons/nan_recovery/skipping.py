"""A step that skips a bad batch and leaves no trace of it."""

import math
from collections.abc import Callable

import torch
from torch import Tensor
from torch.optim import SGD

from autograder.checking import (
    Answer,
    Draw,
    Mistake,
    expect,
    expect_close,
    expect_same_modes,
    fail,
    matches,
    new_exercise,
)
from autograder.lessons import mistakes as shared
from autograder.lessons.mistakes import NO_UPDATE, UPDATE_MISREPORTED
from autograder.lessons.nan_recovery.faults import (
    GOOD,
    HUGE_STATISTICS,
    INFINITE_GRADIENT,
    INFINITE_LOSS,
    NAN_GRADIENT,
    NAN_INPUT,
    NAN_STATISTICS,
    Batch,
    Meter,
    loss_fn,
)
from autograder.lessons.nan_recovery.mistakes import (
    BAD_GRADIENT_KEPT,
    BUFFERS_NOT_RESTORED,
    COUNTER_NOT_RESTORED,
    NONE_GRADIENT_ERROR,
    OPTIMIZER_CHANGED,
    OTHER_BUFFER_NOT_RESTORED,
    STALE_GRADIENTS,
    UNUSED_PARAMETER_ERROR,
)
from autograder.lessons.nan_recovery.training import (
    Problem,
    Run,
    State,
    adam,
    describe,
    expect_bool,
    expect_not_squeezed,
    expect_part,
    expect_same_run,
    groups,
    only_counters_differ,
    right_if_cleared,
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
TOTAL_OVERFLOWED = shared.TOTAL_OVERFLOWED.because(
    "Its gradient is large. A sum or a norm of large finite values can overflow. Test the values themselves, and "
    "set no limit on their size."
)
OTHER_BUFFER_NOT_TESTED = Mistake(
    "other-buffer-not-tested",
    "A batch that spoiled only a buffer outside BatchNorm was accepted.",
    "Any module can have buffers, and it can change them in either mode. Test all of `model.buffers()`.",
)
DATA_TESTED = Mistake(
    "data-tested",
    "You skipped a batch for a value in the data that did no harm.",
    "A model or a loss can ignore a value, such as one that marks missing data. Only the loss, the gradients and the "
    "buffers decide.",
)
SIZE_LIMITED = Mistake(
    "size-limited",
    "You skipped a batch whose loss is large but finite.",
    "Only NaN and infinity make a batch bad. Set no limit on the size of the values.",
)
UPDATE_SHORTENED = Mistake(
    "update-shortened",
    "The update is smaller than a plain one.",
    "Clipping the gradients does that, and so does dividing the loss. Make the plain update, however large it is.",
)
_ACCEPTED = {
    NAN_INPUT: NAN_ACCEPTED,
    NAN_GRADIENT: GRADIENTS_NOT_TESTED,
    NAN_STATISTICS: BUFFERS_NOT_TESTED,
    INFINITE_GRADIENT: INFINITY_ACCEPTED,
    HUGE_STATISTICS: INFINITY_ACCEPTED,
    INFINITE_LOSS: INFINITY_ACCEPTED,
}

guarded_step = new_exercise(
    "guarded_step",
    errors={
        **NONE_GRADIENT_ERROR,
        **UNUSED_PARAMETER_ERROR,
        shared.TENSOR_AS_CONDITION: "Boolean value of Tensor with",
    },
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
    if not same(after.buffers, before.buffers):
        mistake = COUNTER_NOT_RESTORED if only_counters_differ(after, before) else BUFFERS_NOT_RESTORED
        expect_part("buffers", after, before, given, mistake)
    expect_part("memory", after, before, given, OPTIMIZER_CHANGED)
    expect_part("settings", after, before, given, OPTIMIZER_CHANGED)


def _expect_step(answer: Answer, run: Run, loss: Loss, number: int, batch: Batch) -> None:
    given = describe(number, batch)
    before = run.state() if batch.fault else None
    weights = before.weights if before else run.weights()
    stepped = expect_bool(answer(run.model, run.optimizer, loss, batch.x.clone(), batch.y.clone()))
    if batch.fault and before:
        if stepped and same(run.weights(), weights):
            fail(f"{given} No update was made, but you returned True.", UPDATE_MISREPORTED)
        expect(not stepped, f"{given} You returned True.", _ACCEPTED[batch.fault])
        _expect_no_trace(run, before, f"{given} It must change nothing.")
    elif stepped:
        run.step_scheduler()
    elif number and run.has_bad_gradient():
        fail(f"{given} You returned False.", BAD_GRADIENT_KEPT)
    else:
        expect(same(run.weights(), weights), f"{given} An update was made, but you returned False.", UPDATE_MISREPORTED)
        fail(f"{given} You returned False.", SIZE_LIMITED if number and batch.y.min() > 1e5 else None)


def _oracle(problem: Problem, loss: Loss) -> State:
    run = problem.start()
    for batch in problem.good:
        run.backward(batch, loss)
        run.update()
    return run.state()


def _expect_run(answer: Answer, problem: Problem, loss: Loss = loss_fn) -> None:
    run = problem.start()
    start = run.weights()
    with expect_same_modes(run.model):
        for number, batch in enumerate(problem.batches):
            _expect_step(answer, run, loss, number, batch)
    actual, good = run.state(), len(problem.good)
    if problem.training and (counted := int(actual.buffers.get(_COUNTER, good))) != good:
        mistake = {0: ALWAYS_RESTORED, 2 * good: FORWARD_TWICE}.get(counted)
        fail(f"After {good} good batches, `{_COUNTER}` is {counted}.", mistake)
    given = "The check compares your run with a plain one that saw only the good batches."
    right, mistake = _oracle(problem, loss), None
    if not same(actual.weights, right.weights) and not matches(actual.weights, right.weights):
        if same(actual.weights, start):
            mistake = NO_UPDATE
        elif right_if_cleared(problem, lambda run, b: answer(run.model, run.optimizer, loss, b.x, b.y), right.weights):
            mistake = STALE_GRADIENTS
    expect_same_run(actual, right, given, start, mistake)


@guarded_step.case("each good batch gives one plain update, even if its loss is large")
def good_batches(answer: Answer, draw: Draw) -> None:
    problem = Problem(draw, sgd, [GOOD, GOOD])
    problem.batches[1].y.add_(1e6)
    _expect_run(answer, problem)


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


def _product(output: Tensor, y: Tensor) -> Tensor:
    """The second column of `y` is added to the loss, and has no effect on the gradient. The third is ignored."""
    expect_not_squeezed(output, y)
    return (output * y[:, :1] + y[:, 1:2]).sum()


def _meter_step(answer: Answer, draw: Draw, x: list[float], y: list[float]) -> tuple[bool, Meter]:
    """One sample, and a model in which one layer is in evaluation mode."""
    model = draw.module(Meter(len(x)))
    optimizer = SGD(model.parameters(), lr=0.5)
    with expect_same_modes(model):
        result = answer(model, optimizer, _product, *(torch.tensor([row], device=draw.device) for row in (x, y)))
    return expect_bool(result), model


@guarded_step.case("only the loss, the gradients and the buffers decide, in any model and however large they are")
def any_model(answer: Answer, draw: Draw) -> None:
    def expect_update(x: list[float], y: list[float], given: str, mistake: Mistake | None) -> None:
        stepped, model = _meter_step(answer, draw, x, y)
        expect(stepped, f"{given} You returned False.", mistake)
        found, right = model.weight.detach(), model.weight.new_tensor(x[2:])[:, None] * -0.5
        short = bool((found.abs() < right.abs()).all())
        mistakes = {UPDATE_SHORTENED: found} if short else {}
        expect_close(found, right, "the weight", mistakes=mistakes, given=given, start=torch.zeros_like(right))

    small = [draw.number(0.1, 0.2) for _ in range(4)]
    expect_update(small, [1, 0, 0], "The batch is good, and has one sample.", None)
    expect_update([0, 3e38, 3e38, 3e38], [1, 3e38, 0], "The loss, gradients and buffers are 3e38.", TOTAL_OVERFLOWED)
    expect_update([math.nan, *small[1:]], [1, 0, math.inf], "Only unused columns of the data are bad.", DATA_TESTED)

    faults: list[tuple[list[float], list[float], str, Mistake]] = [
        (small, [1, math.nan, 0], "a NaN loss, with finite gradients", NAN_ACCEPTED),
        ([0, math.nan, 1, 1], [1, 0, 0], "a finite loss, but it puts NaN in `total`", OTHER_BUFFER_NOT_TESTED),
        ([0, -math.inf, 1, 1], [1, 0, 0], "a finite loss, but it puts -inf in `total`", INFINITY_ACCEPTED),
        ([0, 1, 1, 1e30], [1e30, 0, 0], "a finite loss, but +inf in the gradient", INFINITY_ACCEPTED),
        ([0, 1, 1, -1e30], [1e30, 0, 0], "a finite loss, but -inf in the gradient", INFINITY_ACCEPTED),
    ]
    for x, y, fault, mistake in faults:
        stepped, model = _meter_step(answer, draw, x, y)
        expect(not stepped, f"The batch has {fault}. You returned True.", mistake)
        evidence = f"The batch has {fault}. The buffer `total` was 0, and now is {model.total[0]:.4g}."
        expect(not model.total.any(), evidence, OTHER_BUFFER_NOT_RESTORED)
