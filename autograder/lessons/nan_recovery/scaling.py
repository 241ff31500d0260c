"""A step with loss scaling and clipping."""

from typing import Any

import torch
from torch import Tensor
from torch.amp import GradScaler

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
from autograder.lessons.mistakes import NO_UPDATE
from autograder.lessons.nan_recovery.faults import (
    GOOD,
    INFINITE_GRADIENT,
    INFINITE_LOSS,
    NAN_GRADIENT,
    NAN_INPUT,
    Batch,
    loss_fn,
)
from autograder.lessons.nan_recovery.mistakes import (
    BAD_GRADIENT_KEPT,
    NONE_GRADIENT_ERROR,
    OPTIMIZER_CHANGED,
    STALE_GRADIENTS,
    UNUSED_PARAMETER_ERROR,
)
from autograder.lessons.nan_recovery.training import (
    Problem,
    Run,
    Setup,
    State,
    describe,
    expect_bool,
    expect_not_squeezed,
    expect_part,
    expect_same_run,
    right_if_cleared,
    same,
    scheduled_groups,
    sgd,
)

CLIPPED_WHILE_SCALED = shared.CLIPPED_WHILE_SCALED
LOSS_NOT_SCALED = shared.LOSS_NOT_SCALED
UNSCALED_TWICE = shared.UNSCALED_TWICE
SCALE_NOT_UPDATED = Mistake(
    "scale-not-updated",
    "The scale did not change when it should have.",
    "`scaler.update()` lowers it after an overflow, and raises it after enough good steps. Call it for every batch.",
)
STEPPED_ON_OVERFLOW = shared.STEPPED_ON_OVERFLOW
UPDATE_MISREPORTED = shared.UPDATE_MISREPORTED.because(
    "`scaler.step` returns None either way, and a finite loss can have bad gradients. The scale falls after a "
    "skipped step. After a good one it stays, or it grows."
)
ANOMALY_MODE = shared.ANOMALY_MODE.because(
    "The scaler expects bad gradients from time to time, and skips that step. Turn anomaly mode off, so that it can."
)
AUTOCAST_USED = Mistake(
    "autocast-used",
    "You ran the model inside `autocast`.",
    "This model chooses its own precision. Call it as it is.",
)
SKIPPED_FOR_LOSS = Mistake(
    "skipped-for-the-loss",
    "You skipped a batch whose gradients are all finite.",
    "Its loss is infinite. In this exercise the gradients alone decide, as they do in `scaler.step`.",
)
SCALE_SET_WRONG = shared.SCALE_SET_WRONG
NO_GRADIENTS = shared.NO_GRADIENTS
CLIPPING_RAISES = shared.CLIPPING_RAISES

scaled_step = new_exercise(
    "scaled_step",
    errors={
        UNSCALED_TWICE: r"unscale_\(\) (has already been called|is being called after step)",
        LOSS_NOT_SCALED: r"Attempted (unscale_|step) but _scale is None",
        ANOMALY_MODE: r"Function '\w+' returned nan values",
        NO_GRADIENTS: "No inf checks were recorded",
        CLIPPING_RAISES: "is non-finite, so it cannot be clipped",
        **NONE_GRADIENT_ERROR,
        **UNUSED_PARAMETER_ERROR,
    },
    hints=[
        "`max_norm` is meant for the true gradients. What is in `.grad` just after the backward pass?",
        "The scaler's four methods each run once: `scale`, `unscale_`, `step`, `update`. Clipping goes between two.",
        "`scaler.get_scale()` gives a float. Compare it before and after `update`. It can move in both directions.",
    ],
)

# Small, so that an update that is wrongly divided by it is still large enough to recognise.
_SCALE = 8.0


def _on_scaler_device(draw: Draw) -> Draw:
    """GradScaler works in float64 in some versions of PyTorch, so on MPS these cases use the CPU."""
    return Draw(draw.seed, "scaler", draw.device_for(torch.float64), awkward=draw.awkward)


def _oracle(problem: Problem, max_norm: float) -> State:
    run = problem.start()
    for batch in problem.good:
        run.backward(batch)
        gradients = run.gradients()
        norm = sum(gradient.square().sum().item() for gradient in gradients) ** 0.5
        for gradient in gradients:
            gradient.mul_(min(1.0, max_norm / norm))
        run.update()
    return run.state()


def _autocast_depth() -> int:
    """Also counts an `autocast` for a GPU that this machine lacks, so that every machine gives the same verdict."""
    torch.autocast_increment_nesting()
    return torch.autocast_decrement_nesting()


def _call(answer: Answer, run: Run, scaler: GradScaler, batch: Batch, max_norm: float, half: bool = False) -> bool:
    depths: list[int] = []
    slopes: list[float] = []

    def loss(output: Tensor, y: Tensor) -> Tensor:
        expect_not_squeezed(output, y)
        value = loss_fn(output, y).half().float() if half else loss_fn(output, y)
        if value.requires_grad:
            value.register_hook(lambda slope: slopes.append(float(slope)))
        return value

    outside, scale = _autocast_depth(), scaler.get_scale()
    with run.model.register_forward_pre_hook(lambda *_: depths.append(_autocast_depth())), expect_same_modes(run.model):
        result = answer(run.model, run.optimizer, scaler, loss, batch.x.clone(), batch.y.clone(), max_norm)
    expect(set(depths) <= {outside}, "The exercise says not to use `autocast`.", AUTOCAST_USED)
    unscaled = scale != 1 and set(slopes) == {1.0}
    expect(not unscaled, f"The scale is {scale:g}, but the backward pass gave the loss a factor of 1.", LOSS_NOT_SCALED)
    return expect_bool(result)


def _expect_skipped(run: Run, before: State, given: str) -> None:
    after = run.state()
    expect_part("weights", after, before, given, STEPPED_ON_OVERFLOW)
    expect_part("memory", after, before, given, OPTIMIZER_CHANGED)


def _expect_result(result: bool, updated: bool, given: str) -> None:
    """Call it after the test of the scale, because most answers read their result from the scale."""
    evidence = f"{given} {'An' if updated else 'No'} update was made, but you returned {result}."
    expect(result == updated, evidence, UPDATE_MISREPORTED)


def _expect_scale(scaler: GradScaler, old: float, new: float, given: str) -> None:
    found = scaler.get_scale()
    mistake = SCALE_NOT_UPDATED if found == old else SCALE_SET_WRONG
    expect_close(found, new, "the scale afterwards", mistakes={mistake: found}, given=given)


def _expect_run(answer: Answer, draw: Draw, setup: Setup, faults: list, max_norm: float, **settings: Any) -> None:
    def new_scaler() -> GradScaler:
        return GradScaler(draw.device.type, **{"init_scale": _SCALE, **settings})

    draw = _on_scaler_device(draw)
    problem = Problem(draw, setup, faults, batch_norm=False)
    if draw.awkward:
        x, y, fault = problem.batches[1]
        problem.batches[1] = Batch(x[:1], y[:1], fault)
    problem.good = [batch for batch in problem.batches if batch.fault in (GOOD, INFINITE_LOSS)]
    run, scaler, in_a_row = problem.start(), new_scaler(), 0
    start, first_scale = run.weights(), scaler.get_scale()
    for number, batch in enumerate(problem.batches):
        given, before, scale = describe(number, batch), run.state(), scaler.get_scale()
        stepped = _call(answer, run, scaler, batch, max_norm)
        if batch.fault not in (GOOD, INFINITE_LOSS):
            _expect_skipped(run, before, given)
            in_a_row, factor = 0, scaler.get_backoff_factor()
        elif same(run.weights(), before.weights):
            kept = number and run.has_bad_gradient()
            fail(
                f"{given} It made no update.",
                BAD_GRADIENT_KEPT if kept else SKIPPED_FOR_LOSS if batch.fault else NO_UPDATE,
            )
        else:
            run.step_scheduler()
            in_a_row += 1
            factor = 1.0 if in_a_row % scaler.get_growth_interval() else scaler.get_growth_factor()
        _expect_scale(scaler, scale, scale * factor, given)
        _expect_result(stepped, in_a_row > 0, given)
    actual, right, mistake = run.state(), _oracle(problem, max_norm), None
    if not matches(actual.weights, right.weights):
        scaler = new_scaler()
        if len(faults) == len(problem.good) and right_if_cleared(
            problem, lambda run, batch: _call(answer, run, scaler, batch, max_norm), right.weights
        ):
            mistake = STALE_GRADIENTS
        given = f"The scale starts at {first_scale:g}, and `max_norm` is {max_norm}."
        expect_same_run(actual, right, given, start, mistake)
    expect_same_run(actual, right, "The weights are right.")


@scaled_step.case("the true gradient is clipped to `max_norm`, and the scale may grow")
def clips(answer: Answer, draw: Draw) -> None:
    _expect_run(answer, draw, sgd, [GOOD], max_norm=draw.number(0.3, 0.5), growth_interval=1)


@scaled_step.case("a gradient below `max_norm` is used as it is, from each batch alone, whatever the loss")
def leaves_short_gradients(answer: Answer, draw: Draw) -> None:
    _expect_run(answer, draw, sgd, [GOOD, GOOD, INFINITE_LOSS], max_norm=1000.0, growth_interval=2)


@scaled_step.case("a gradient that overflows float16 is skipped, and the scale falls")
def overflow(answer: Answer, draw: Draw) -> None:
    draw, scale = _on_scaler_device(draw), 2.0**30
    problem = Problem(draw, sgd, [GOOD], batch_norm=False)
    run, scaler = problem.start(), GradScaler(draw.device.type, init_scale=scale)
    before, given = run.state(), "The loss is finite, but the scale is so large that the gradients overflow."
    stepped = _call(answer, run, scaler, problem.batches[0], 1.0, half=True)
    _expect_skipped(run, before, given)
    _expect_scale(scaler, scale, scale / 2, given)
    _expect_result(stepped, False, given)


@scaled_step.case("the run equals one that never saw the bad batches (parameter groups and a scheduler)")
def many_faults(answer: Answer, draw: Draw) -> None:
    faults = [NAN_INPUT, GOOD, *draw.shuffled([NAN_GRADIENT, INFINITE_GRADIENT]), GOOD, NAN_INPUT]
    # Other factors than the usual ones, and a scale that falls below 1.
    settings = {"growth_interval": 1, "growth_factor": 4.0, "backoff_factor": 0.25}
    _expect_run(answer, draw, scheduled_groups, faults, max_norm=0.3, **settings)
