"""capped_mean: the same values and gradients, with no graph break."""

import math
from itertools import product

import torch
from torch import Tensor

from autograder.checking import (
    Answer,
    Draw,
    expect,
    expect_close,
    expect_follows_device,
    expect_unchanged,
    new_exercise,
)
from autograder.checking.mistakes import GRAPH_CUT
from autograder.lessons.mistakes import NAN_GRADIENT
from autograder.lessons.scale.compiling import CountGraphs, expect_no_graph_break

capped_mean = new_exercise(
    "capped_mean",
    [
        "There are three kinds of break: an `if` on a tensor, a shape that depends on values, and `.item()`. Replace "
        "one at a time, and keep every shape fixed.",
        "A masked mean is a sum divided by a count. `torch.where` keeps a NaN out of the sum, which multiplying by the "
        "mask does not. `clamp` keeps the count away from 0.",
        "To autograd, the result of `.item()` is a constant, and so is that of `.detach()`. Multiply the mean by a "
        "constant factor that is 1 up to the limit.",
    ],
)


def _inputs(draw: Draw, *shape: int) -> tuple[Tensor, Tensor]:
    real = (draw.distinct(*shape) % 3).bool()
    losses = draw.uniform(*shape, low=2, high=3)
    losses[tuple(real.nonzero()[0])] = 0.25  # Below every limit, which the mean is not.
    return losses, draw.laid_out(real)


def _check(answer: Answer, losses: Tensor, real: Tensor, limit: float) -> None:
    kept = [loss for loss, counts in zip(losses.flatten().tolist(), real.flatten().tolist(), strict=True) if counts]
    mean = sum(kept) / max(len(kept), 1)
    slope = (limit / mean if mean > limit else 1) / max(len(kept), 1)
    given = f"There are {len(kept)} real places{f', with the mean {mean:.3g}' if kept else ''}, and `limit` is {limit}."
    leaf = losses.detach().requires_grad_()
    with expect_unchanged(losses=(own := leaf.clone()), real=real):
        result = answer(own, real, limit)
    expect_close(result, losses.new_tensor(min(mean, limit)), given=given)
    if kept or result.requires_grad:
        expect(result.requires_grad, f"{given} The result does not require a gradient.", GRAPH_CUT)
        (gradient,) = torch.autograd.grad(result, leaf, materialize_grads=True)
        expect(gradient.isfinite().all(), f"{given} The gradient is not finite.", NAN_GRADIENT)
        expect_close(gradient, real * losses.new_tensor(slope), "the gradient", given=given)


@capped_mean.case("below the limit, it is the mean of the real places")
def below(answer: Answer, draw: Draw) -> None:
    _check(answer, *_inputs(draw, *draw.sizes(2)), 5.0)


@capped_mean.case("above the limit, the value and the gradient are scaled down")
def above(answer: Answer, draw: Draw) -> None:
    _check(answer, *_inputs(draw, *draw.sizes(2)), draw.number(0.3, 0.8))


@capped_mean.case("the places that are not real may hold NaN or infinity")
def bad_padding(answer: Answer, draw: Draw) -> None:
    losses, real = _inputs(draw, draw.size(6, 9))
    for filling, limit in product((math.nan, math.inf, -math.inf), (5.0, 0.5)):
        _check(answer, losses.masked_fill(~real, filling), real, limit)


@capped_mean.case("it works with no real place, with one, and with a mean of 0")
def edges(answer: Answer, draw: Draw) -> None:
    losses, real = _inputs(draw, *draw.sizes(2))
    _check(answer, losses, torch.zeros_like(real), 5.0)
    _check(answer, losses, losses == losses.max(), 5.0)
    _check(answer, 0 * losses, real, 5.0)


@capped_mean.case("it works for any shape, for large losses, and exactly at the limit")
def extremes(answer: Answer, draw: Draw) -> None:
    losses, real = _inputs(draw, 5, 7, 13)
    for limit in (1e6, 0.1):
        _check(answer, losses * 3e5, real, limit)
    _check(answer, losses[:0], real[:0], 0.1)
    _check(answer, losses.new_tensor(0.25), real.new_tensor(True), 0.1)
    _check(answer, torch.full_like(losses, 2), real, 2.0)


@capped_mean.case("it compiles with no graph break")
def one_graph(answer: Answer, draw: Draw) -> None:
    losses, real = _inputs(draw, *draw.sizes(2))
    losses[~real] = math.nan

    def check(function: Answer) -> None:
        for mask in (real, torch.zeros_like(real)):
            _check(function, losses, mask, 0.5)

    check(answer)  # An ordinary error is easier to read when it does not come from the compiler.
    with expect_no_graph_break():
        check(torch.compile(answer, backend=CountGraphs()))


@capped_mean.case("it works on the device of its inputs")
def device(answer: Answer, draw: Draw) -> None:
    losses, real = _inputs(draw, draw.size(6, 9))
    expect_follows_device(lambda device: answer(losses.to(device), real.to(device), 0.5))
