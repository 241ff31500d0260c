"""One training step under bfloat16 `autocast`."""

from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from autograder.checking import Answer, Draw, Mistake, expect, expect_close, expect_type, fail, matches, new_exercise
from autograder.checking.compare import describe
from autograder.lessons import mistakes as shared
from autograder.lessons.gpt import GPT
from autograder.lessons.mistakes import CLEARED_BEFORE_STEP, NO_BACKWARD, NO_STEP
from autograder.lessons.oracles import gradients_of, weights
from autograder.lessons.precision.watching import (
    AUTOCAST_ERRORS,
    Model,
    Run,
    expect_no_extra_zeros,
    lopsided_error,
    partly_stale,
    regression,
)

LOSS_HAS_GRAPH = Mistake(
    "loss-has-graph",
    "The loss that you return still has its graph.",
    "A caller who collects the losses would keep all their graphs in memory. `.detach()` gives the value alone.",
)
OTHER_LENGTH = Mistake(
    "gradient-has-other-length",
    "The optimizer gets a gradient with the right direction, but another length.",
    "This step needs no clipping and no scaling. bfloat16 has the range of float32.",
)

autocast_step = new_exercise(
    "autocast_step",
    errors=AUTOCAST_ERRORS,
    hints=[
        "Start from the plain step of lesson 1: clear, compute the loss, `backward()`, `step()`.",
        "Only the line that computes the loss goes inside the `with` block.",
        "`torch.autocast` takes `x.device.type` and a `dtype`. `.detach()` gives a tensor with no graph.",
    ],
)


def _twin_loss(run: Run, place: int) -> Tensor:
    x, y = run.batches[place]
    with torch.autocast(run.kind, torch.bfloat16):
        return run.loss(run.twin(x), y)


def _expect_one_update(run: Run, count: int, start: dict[str, Tensor]) -> None:
    if count == 0:
        is_unmoved = matches(weights(run.model), start, 0)
        skipped = shared.UPDATES_MISCOUNTED.because("Make an update for every batch, whatever its loss is.")
        unmoved = skipped if run.updates else NO_STEP
        fail("The optimizer made no update.", unmoved if is_unmoved else shared.OPTIMIZER_NOT_USED)
    expect(count == 1, f"It stepped {count} times.", shared.EXTRA_STEPS)
    if not any(gradient.any() for gradient in run.updates[-1].gradients.values()):
        fail("The optimizer found no gradient.", CLEARED_BEFORE_STEP if run.backward_came_first else NO_BACKWARD)


def _rescaled(right: dict[str, Tensor], like: dict[str, Tensor]) -> dict[str, Tensor]:
    wanted, length = (torch.cat([one.flatten() for one in each.values()]).norm() for each in (like, right))
    return {name: one * wanted / length for name, one in right.items()}


def _expect_steps(answer: Answer, run: Run) -> None:
    piled_up: dict[str, Tensor] = {}
    for place, (x, y) in enumerate(run.batches):
        loss, start = _twin_loss(run, place), weights(run.model)
        right = gradients_of(loss, run.twin)
        piled_up = {name: piled_up.get(name, 0) + gradient for name, gradient in right.items()}
        run.update_twin(right)
        with run.watched():
            result = answer(run.model, run.optimizer, run.loss_fn, x.clone(), y.clone())
        _expect_one_update(run, len(run.updates) - place, start)
        found = run.updates[-1].gradients
        expect_no_extra_zeros(found, right)
        mistakes = {
            shared.STALE_GRADIENTS: partial(partly_stale, found, right, piled_up),
            OTHER_LENGTH: partial(_rescaled, right, like=found),
        }
        expect_close(found, right, f"the gradients of step {place + 1}", mistakes=mistakes)
        expect_close(weights(run.model), weights(run.twin), f"the model after step {place + 1}", start=start)

        advice = shared.RESULT_IS_PYTHON_VALUE.because("`.item()` makes Python wait for the GPU. Use `.detach()`.")
        expect(not isinstance(result, float), f"The result is {describe(result)}.", advice)
        expect(not expect_type(result, Tensor).requires_grad, "Its `requires_grad` is True.", LOSS_HAS_GRAPH)
        after = {shared.LOSS_AFTER_UPDATE: lambda place=place: _twin_loss(run, place)}
        expect_close(result, loss.detach(), "the loss that you return", mistakes=after)
        expect(run.passes == place + 1, f"It ran {run.passes - place} times in one step.", shared.RAN_AGAIN)
        expect(run.losses == place + 1, f"`loss_fn` ran {run.losses - place} times in one step; it should run once.")


@autocast_step.case("the model and the loss run under bfloat16 `autocast`, and the rest outside it")
def one_step(answer: Answer, draw: Draw) -> None:
    _expect_steps(answer, Run(draw, *regression(draw, 1), torch.bfloat16))


@autocast_step.case("each step uses only its own batch, whatever the model and the optimizer")
def several_steps(answer: Answer, draw: Draw) -> None:
    model, batches = regression(draw, 2)
    batches[1][1].add_(6)  # A large gradient, so that clipping shows.
    _expect_steps(answer, Run(draw, model, batches, torch.bfloat16))


@autocast_step.case("a loss of 0 or below gives an update too, and the model may have one output")
def any_loss(answer: Answer, draw: Draw) -> None:
    model, batches = regression(draw, 4, outputs=1)

    def loss(output: Tensor, y: Tensor) -> Tensor:
        error = lopsided_error(output, y)
        value = next(value for value, (_, one) in zip((1, 0, -2, 1e6), batches, strict=True) if matches(y, one, 0))
        return error - error.detach() + value

    _expect_steps(answer, Run(draw, model, batches, torch.bfloat16, loss))


@autocast_step.case("it trains a GPT on token ids")
def token_ids(answer: Answer, draw: Draw) -> None:
    def loss(logits: Tensor, y: Tensor) -> Tensor:
        return F.cross_entropy(logits.float().flatten(0, 1), y.flatten())

    model = Model(draw.module(GPT(11, width=4, depth=0, context=5)), in_float32=False)
    batch = draw.integers(2, 5, below=11), draw.integers(2, 5, below=11)
    _expect_steps(answer, Run(draw, model, [batch], torch.bfloat16, loss))


@autocast_step.case("the block is right for any kind of device")
def any_device(answer: Answer, draw: Draw) -> None:
    run = Run(draw, *regression(draw, 1), torch.bfloat16)
    run.expect_block_follows_device(lambda batch: answer(run.model, run.optimizer, run.loss_fn, *batch))
