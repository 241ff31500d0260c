"""Adding gradients up on purpose."""

from collections.abc import Sequence
from contextlib import suppress
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn.functional import mse_loss

from autograder.checking import (
    Answer,
    Draw,
    Exercise,
    Mistake,
    OneOf,
    expect,
    expect_close,
    expect_unchanged,
    fail,
)
from autograder.lessons.oracles import weights
from autograder.lessons.zero_grad.mistakes import (
    GRAPH_ERRORS,
    NOT_AVERAGED,
    ONLY_LAST_COUNTS,
)
from autograder.lessons.zero_grad.training import (
    Problem,
    Weights,
    expect_loss,
    gradients,
    watched_loss,
)

MEAN_OF_MEANS = Mistake(
    "mean-of-means",
    "Every micro-batch has the same weight, whatever its size.",
    "A sample in a small micro-batch then counts for more than one in a large micro-batch. Weight each loss by "
    "its share of all the samples.",
)
GRADIENTS_NOT_CLEARED_FIRST = Mistake(
    "not-cleared-first",
    "The gradients that were there before the call are still in the total.",
    "Clear once, before the first micro-batch.",
)
ALL_AT_ONCE = Mistake(
    "all-at-once",
    "Your code holds the graphs of several micro-batches at once.",
    "That needs as much memory as the full batch. Call `backward()` for each micro-batch, which frees its "
    "graph, before you run the next.",
)
GRAPH_RETAINED = Mistake(
    "graph-retained",
    "`backward()` does not free the graph of a micro-batch.",
    "`retain_graph=True` keeps it in memory. You do not need that: each micro-batch has a graph of its own.",
)
ONLY_FIRST_COUNTS = Mistake(
    "only-first-counts",
    "Only the first micro-batch counts.",
    "Is the `return` inside the loop?",
)
DIVIDED_TWICE = Mistake(
    "divided-twice",
    "Each loss is divided by a number of samples, and is not multiplied by its own.",
    "`loss_fn` already gives a mean. Weight it by the micro-batch's share: its samples, divided by all the samples.",
)
SUM_OVER_SAMPLES = Mistake(
    "sum-over-samples",
    "This is the gradient of the sum over all the samples, not of their mean.",
    "Multiplying a mean loss by `len(x)` gives a sum. It must still be divided by the number of all the samples.",
)
LOSS_DIVIDED_AGAIN = Mistake(
    "loss-divided-again",
    "The loss that you return is divided once too often.",
    "If each loss is weighted by its share of the samples, their sum is already the mean.",
)
LOSS_MEAN_OF_MEANS = Mistake(
    "loss-mean-of-means",
    "In the loss that you return, every micro-batch has the same weight.",
    "The returned loss needs the same weights as the gradient: each micro-batch's share of all the samples.",
)

accumulate = Exercise(
    "accumulate",
    errors=GRAPH_ERRORS,
    hints=[
        "Write the full batch's mean loss as a weighted sum of the micro-batches' mean losses. What are the weights?",
        "A micro-batch with 3 of the 10 samples has weight 3/10. Count all the samples before the loop.",
        "Clear once before the loop. In the loop, call `backward()` on the weighted loss, and add its value to "
        "a running total.",
    ],
)


def _weighted_gradient(problem: Problem, shares: Sequence[float], start: float = 0.0) -> Weights:
    model = problem.model
    loss = sum(share * mse_loss(model(x), y) for share, (x, y) in zip(shares, problem.batches, strict=True))
    found = gradients(torch.as_tensor(loss), model.parameters())
    return {f"{name}.grad": start + g for name, g in zip(weights(model), found, strict=True)}


def _expect_full_gradient(answer: Answer, draw: Draw, sizes: list[int], old: float | None = None) -> None:
    problem = Problem(draw, sizes)
    model, _ = problem.start()
    for parameter in model.parameters():
        parameter.grad = None if old is None else torch.full_like(parameter, old)
    with expect_unchanged(model=model), watched_loss() as loss_fn:
        answer(model, loss_fn, list(problem.batches))
    expect(
        any(parameter.grad is not None for parameter in model.parameters()),
        "Every `.grad` is None after the call. Call `backward()`, and do not clear afterwards: the caller needs "
        "the gradients for its `step()`.",
    )

    x, y = (torch.cat(column) for column in zip(*problem.batches, strict=True))
    full = gradients(mse_loss(problem.model(x), y), problem.model.parameters())
    count, shares = len(sizes), [size / sum(sizes) for size in sizes]
    signature = partial(_weighted_gradient, problem)
    expect_close(
        {f"{name}.grad": parameter.grad for name, parameter in model.named_parameters()},
        {f"{name}.grad": gradient for name, gradient in zip(weights(model), full, strict=True)},
        "the model",
        mistakes={
            ONLY_LAST_COUNTS: OneOf(*(partial(signature, [0] * (count - 1) + [s]) for s in (1, 1 / count, shares[-1]))),
            ONLY_FIRST_COUNTS: partial(signature, [shares[0]] + [0] * (count - 1)),
            NOT_AVERAGED: partial(signature, [1] * count),
            SUM_OVER_SAMPLES: partial(signature, sizes),
            DIVIDED_TWICE: OneOf(
                partial(signature, [1 / sum(sizes)] * count), partial(signature, [1 / size for size in sizes])
            ),
            MEAN_OF_MEANS: partial(signature, [1 / count] * count),
            GRADIENTS_NOT_CLEARED_FIRST: partial(signature, shares, old or 0.0),
        },
        given=f"The micro-batches had sizes {sizes}.",
    )


@accumulate.case("equal micro-batches give the full batch's gradient")
def equal_sizes(answer: Answer, draw: Draw) -> None:
    _expect_full_gradient(answer, draw, [draw.integer(4, 5)] * 3)


@accumulate.case("unequal micro-batches give the full batch's gradient")
def unequal_sizes(answer: Answer, draw: Draw) -> None:
    _expect_full_gradient(answer, draw, draw.sizes(4, 1, 7))


@accumulate.case("gradients from before the call do not count")
def starts_clean(answer: Answer, draw: Draw) -> None:
    # Not [4, 4]: counting the two items of each pair as samples would then look like no scaling at all.
    _expect_full_gradient(answer, draw, [3, 3], old=draw.number(1, 2))


@accumulate.case("each micro-batch goes forward and backward before the next one starts")
def one_graph_at_a_time(answer: Answer, draw: Draw) -> None:
    problem = Problem(draw, [2, 3, 2])
    waiting: list[int] = []
    finished: list[Tensor] = []

    def forward(module: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> None:
        if output.requires_grad:
            waiting.append(len(output))
            evidence = f"{sum(waiting)} samples went through the model before a `backward()`."
            expect(sum(waiting) <= 3, f"The micro-batches had sizes [2, 3, 2]. {evidence}", ALL_AT_ONCE)
            output.register_hook(lambda _: waiting.clear())
            output.register_hook(lambda _: finished.append(output))

    problem.model.register_forward_hook(forward)
    answer(problem.model, mse_loss, list(problem.batches))
    if finished:
        with suppress(RuntimeError):  # A graph that was freed cannot be walked again.
            gradients(finished[0].sum(), problem.model.parameters())
            fail("The graph of the first micro-batch could still be used after its `backward()`.", GRAPH_RETAINED)


@accumulate.case("it returns the full batch's mean loss, as a Python float")
def returns_the_loss(answer: Answer, draw: Draw) -> None:
    problem = Problem(draw, draw.sizes(3, 1, 7))
    # One loss far above the others, so that no wrong weighting comes close to the right one.
    min(problem.batches, key=lambda batch: len(batch[0]))[1].add_(8)
    x, y = (torch.cat(column) for column in zip(*problem.batches, strict=True))
    loss = mse_loss(problem.model(x), y)
    mistakes = {
        LOSS_DIVIDED_AGAIN: OneOf(loss.item() / 3, loss.item() / len(x)),
        LOSS_MEAN_OF_MEANS: lambda: sum(mse_loss(problem.model(x), y).item() for x, y in problem.batches) / 3,
    }
    expect_loss(answer(problem.start()[0], mse_loss, list(problem.batches)), loss, mistakes)
