"""A step with loss scaling and clipping."""

from functools import partial

import torch
from torch import Tensor
from torch.amp import GradScaler

from autograder.checking import Answer, Draw, Exercise, Mistake, expect, expect_close, fail
from autograder.lessons import mistakes as shared
from autograder.lessons.nan_recovery.faults import GOOD, INFINITE_GRADIENT, NAN_GRADIENT, NAN_INPUT, loss_fn
from autograder.lessons.nan_recovery.mistakes import BAD_GRADIENT_KEPT, NONE_GRADIENT_ERROR, STALE_GRADIENTS
from autograder.lessons.nan_recovery.training import (
    Problem,
    Run,
    Setup,
    State,
    describe,
    expect_bool,
    expect_part,
    expect_same_run,
    same,
    scheduled_groups,
    sgd,
)

CLIPPED_WHILE_SCALED = Mistake(
    "clipped-while-scaled",
    "You clipped the gradients while they were still scaled.",
    "The scaler then divides the clipped gradients by the scale, so the update is far too small. Unscale first.",
)
NOT_CLIPPED = shared.NOT_CLIPPED.because("Clip after the gradients are unscaled and before the step.")
LOSS_NOT_SCALED = Mistake(
    "loss-not-scaled",
    "`backward()` ran on a loss that was not scaled.",
    "`scaler.scale(loss)` returns a new tensor. Call `backward()` on that one.",
)
UNSCALED_TWICE = Mistake(
    "unscaled-twice",
    "The gradients were unscaled a second time before `scaler.update()`.",
    "`scaler.step` unscales them unless you already have. Call `unscale_` once, before the step, and end every call "
    "with `scaler.update()`.",
)
SCALE_NOT_UPDATED = Mistake(
    "scale-not-updated",
    "The scale did not change when it should have.",
    "`scaler.update()` lowers it after an overflow, and raises it after enough good steps. Call it for every batch.",
)
STEPPED_ON_OVERFLOW = Mistake(
    "stepped-on-overflow",
    "A batch with a bad gradient changed the weights.",
    "`optimizer.step()` uses whatever is in `.grad`. `scaler.step(optimizer)` skips the step if that is not finite.",
)
UPDATE_MISREPORTED = shared.UPDATE_MISREPORTED.because(
    "`scaler.step` returns None either way, and a finite loss can have bad gradients. The scale falls after a "
    "skipped step. After a good one it stays, or it grows."
)
ANOMALY_MODE = Mistake(
    "anomaly-mode",
    "Anomaly mode stopped the backward pass at a NaN.",
    "The scaler expects bad gradients from time to time, and skips that step. Turn anomaly mode off, so that it can.",
)

scaled_step = Exercise(
    "scaled_step",
    errors={
        UNSCALED_TWICE: r"unscale_\(\) (has already been called|is being called after step)",
        LOSS_NOT_SCALED: r"Attempted (unscale_|step) but _scale is None",
        ANOMALY_MODE: r"Function '\w+' returned nan values",
        **NONE_GRADIENT_ERROR,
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
    return Draw(draw.seed, "scaler", draw.device_for(torch.float64))


def _oracle(problem: Problem, max_norm: float, before: float = 1.0, after: float = 1.0, stale: bool = False) -> State:
    """`before` and `after` multiply the gradient before and after it is clipped."""
    run = problem.start()
    for batch in problem.good:
        for gradient in run.gradients() if stale else []:
            gradient.div_(_SCALE)  # What is left from the batch before is unscaled a second time.
        run.backward(batch, lambda output, y: before * loss_fn(output, y), clear=not stale)
        norm = sum(gradient.square().sum().item() for gradient in run.gradients()) ** 0.5
        for gradient in run.gradients():
            gradient.mul_(after * min(1.0, max_norm / norm))
        run.update()
    return run.state()


def _expect_skipped(run: Run, before: State, stepped: bool, given: str) -> None:
    after = run.state()
    expect_part("weights", after, before, given, STEPPED_ON_OVERFLOW)
    expect_part("memory", after, before, given)
    expect(not stepped, f"{given} No update was made, but you returned True.", UPDATE_MISREPORTED)


def _expect_scale(scaler: GradScaler, old: float, new: float, given: str) -> None:
    expect_close(scaler.get_scale(), new, "the scale afterwards", mistakes={SCALE_NOT_UPDATED: old}, given=given)


def _expect_run(answer: Answer, draw: Draw, setup: Setup, faults: list, max_norm: float, grows: bool = False) -> None:
    draw = _on_scaler_device(draw)
    problem = Problem(draw, setup, faults, batch_norm=False)
    run = problem.start()
    scaler = GradScaler(draw.device.type, init_scale=_SCALE, growth_interval=1 if grows else 100)
    for number, batch in enumerate(problem.batches):
        given, before, scale = describe(number, batch), run.state(), scaler.get_scale()
        result = answer(run.model, run.optimizer, scaler, loss_fn, batch.x.clone(), batch.y.clone(), max_norm)
        stepped = expect_bool(result)
        if batch.fault:
            _expect_skipped(run, before, stepped, given)
        elif same(run.weights(), before.weights):
            fail(f"{given} It made no update.", BAD_GRADIENT_KEPT if number and run.has_bad_gradient() else None)
        else:
            expect(stepped, f"{given} An update was made, but you returned False.", UPDATE_MISREPORTED)
            run.step_scheduler()
        _expect_scale(scaler, scale, scale / 2 if batch.fault else scale * 2 if grows else scale, given)
    oracle = partial(_oracle, problem, max_norm)
    mistakes = {
        CLIPPED_WHILE_SCALED: partial(oracle, before=_SCALE, after=1 / _SCALE),
        LOSS_NOT_SCALED: partial(oracle, before=1 / _SCALE),
        NOT_CLIPPED: partial(_oracle, problem, float("inf")),
        STALE_GRADIENTS: partial(oracle, stale=True),
    }
    expect_same_run(run.state(), oracle(), f"The scale starts at {_SCALE:g}, and `max_norm` is {max_norm}.", mistakes)


@scaled_step.case("the true gradient is clipped to `max_norm`, and the scale may grow")
def clips(answer: Answer, draw: Draw) -> None:
    _expect_run(answer, draw, sgd, [GOOD], max_norm=draw.number(0.3, 0.5), grows=True)


@scaled_step.case("a gradient below `max_norm` is used as it is, from each batch alone")
def leaves_short_gradients(answer: Answer, draw: Draw) -> None:
    _expect_run(answer, draw, sgd, [GOOD, GOOD], max_norm=1000.0)


@scaled_step.case("a gradient that overflows float16 is skipped, and the scale falls")
def overflow(answer: Answer, draw: Draw) -> None:
    def through_float16(output: Tensor, y: Tensor) -> Tensor:
        return loss_fn(output.half().float(), y)

    draw, scale = _on_scaler_device(draw), 2.0**30
    problem = Problem(draw, sgd, [GOOD], batch_norm=False)
    run, (x, y, _), scaler = problem.start(), problem.batches[0], GradScaler(draw.device.type, init_scale=scale)
    before, given = run.state(), "The loss is finite, but the scale is so large that the gradients overflow."
    stepped = expect_bool(answer(run.model, run.optimizer, scaler, through_float16, x, y, 1.0))
    _expect_skipped(run, before, stepped, given)
    _expect_scale(scaler, scale, scale / 2, given)


@scaled_step.case("the run equals one that never saw the bad batches (parameter groups and a scheduler)")
def many_faults(answer: Answer, draw: Draw) -> None:
    faults = [NAN_INPUT, GOOD, *draw.shuffled([NAN_GRADIENT, INFINITE_GRADIENT]), GOOD, NAN_INPUT]
    _expect_run(answer, draw, scheduled_groups, faults, max_norm=0.5, grows=True)
