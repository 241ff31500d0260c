"""Adding gradients up on purpose."""

from collections.abc import Sequence
from contextlib import suppress
from functools import partial

import torch
from torch import Tensor, nn

from autograder.checking import Answer, Draw, Mistake, OneOf, expect, expect_close, expect_unchanged, fail, new_exercise
from autograder.lessons.zero_grad.mistakes import NOT_AVERAGED, ONLY_LAST_COUNTS, TRAINING_ERRORS
from autograder.lessons.zero_grad.training import Problem, Weights, deep, expect_loss, gradients
from autograder.lessons.zero_grad.watching import Watch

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
LOSS_SUMMED = Mistake(
    "loss-summed",
    "The loss that you return is a sum, not a mean.",
    "The returned loss needs the same weights as the gradient: each micro-batch's share of all the samples.",
)
LOSS_OF_LAST = Mistake(
    "loss-of-last",
    "The loss that you return comes from the last micro-batch alone.",
    "Keep a running total of the weighted losses, and return that.",
)
NO_GRADIENT_LEFT = Mistake(
    "no-gradient-left",
    "No gradient is in `.grad` after the call.",
    "Call `backward()`, and do not clear afterwards: the caller needs the gradients for its `step()`.",
)

accumulate = new_exercise(
    "accumulate",
    errors=TRAINING_ERRORS,
    hints=[
        "Write the full batch's mean loss as a weighted sum of the micro-batches' mean losses. What are the weights?",
        "A micro-batch with 3 of the 10 samples has weight 3/10. Count all the samples before the loop.",
        "Clear once before the loop. In the loop, call `backward()` on the weighted loss, and add its value to "
        "a running total.",
    ],
)


def _named(model: nn.Module, found: dict[Tensor, Tensor]) -> Weights:
    """Zeros stand for None, because both are right for a parameter that gets no gradient. Those come last."""
    named = sorted(model.named_parameters(), key=lambda pair: not pair[1].requires_grad or "spare" in pair[0])
    return {f"{name}.grad": found[p] if p in found else torch.zeros_like(p) for name, p in named}


def _held(model: nn.Module) -> Weights:
    return _named(model, {p: p.grad for p in model.parameters() if p.grad is not None})


def _weighted_gradient(problem: Problem, shares: Sequence[float], old: Weights | None = None) -> Weights:
    model = problem.model
    loss = sum(share * problem.loss_fn(model(x), y) for share, (x, y) in zip(shares, problem.batches, strict=True))
    found = _named(model, gradients(torch.as_tensor(loss), model.parameters()))
    return {name: gradient + old[name] for name, gradient in found.items()} if old else found


def _full_loss(problem: Problem) -> Tensor:
    x, y = (torch.cat(column) for column in zip(*problem.batches, strict=True))
    return problem.loss_fn(problem.model(x), y)


def _expect_full_gradient(answer: Answer, problem: Problem, old_value: float | None = None) -> None:
    model, sizes = problem.model, [len(x) for x, _ in problem.batches]
    for name, parameter in model.named_parameters() if old_value else ():
        parameter.grad = torch.full_like(parameter, torch.nan if name == "spare.bias" else old_value or 0.0)
    old = {name: gradient.clone() for name, gradient in _held(model).items()}
    full = _named(model, gradients(_full_loss(problem), model.parameters()))
    count, shares = len(sizes), [size / sum(sizes) for size in sizes]
    signature = partial(_weighted_gradient, problem)
    mistakes: dict[Mistake, object] = {
        ONLY_LAST_COUNTS: OneOf(*(partial(signature, [0] * (count - 1) + [s]) for s in (1, 1 / count, shares[-1]))),
        ONLY_FIRST_COUNTS: partial(signature, [shares[0]] + [0] * (count - 1)),
        NOT_AVERAGED: partial(signature, [1] * count),
        SUM_OVER_SAMPLES: partial(signature, sizes),
        DIVIDED_TWICE: OneOf(
            partial(signature, [1 / sum(sizes)] * count), partial(signature, [1 / size for size in sizes])
        ),
    }
    # Where a mistake makes no difference, its signature would match any answer that only changed the model's mode.
    if len(set(sizes)) > 1:
        mistakes[MEAN_OF_MEANS] = partial(signature, [1 / count] * count)
    given = f"The micro-batches had sizes {sizes}."
    if old_value:
        # With a division at the end, the old gradients are divided too.
        divided = {name: gradient / sum(sizes) for name, gradient in old.items()}
        mistakes[GRADIENTS_NOT_CLEARED_FIRST] = OneOf(*(partial(signature, shares, one) for one in (old, divided)))
        given += " Every parameter held an old gradient. `head.bias` is frozen, and `spare` is not used."
    with Watch() as watch:
        with expect_unchanged(model=model), watch.training(model, problem, "`micro_batches`") as (loss_fn, batches):
            answer(model, loss_fn, batches)
        held = _held(model)
        expect(any(gradient.any() for gradient in held.values()), "Every `.grad` is None or zeros.", NO_GRADIENT_LEFT)
        expect_close(held, full, "the model", mistakes=mistakes, given=given)


@accumulate.case("equal micro-batches give the full batch's gradient")
def equal_sizes(answer: Answer, draw: Draw) -> None:
    # Two primes that no other size may equal, so that no two mistakes give the same weight by chance.
    _expect_full_gradient(answer, Problem(draw, [draw.size(7, 7)] * draw.size(3, 3)))


@accumulate.case("unequal micro-batches give the full batch's gradient")
def unequal_sizes(answer: Answer, draw: Draw) -> None:
    first, *rest = draw.sizes(3, 5, 9)
    _expect_full_gradient(answer, Problem(draw, [first, 1, *rest], "classes"))


@accumulate.case("gradients from before the call do not count")
def starts_clean(answer: Answer, draw: Draw) -> None:
    problem = Problem(draw, [draw.size(7, 7)] * 2, "one column", deep(draw, without=["batch_norm", "tied"]))
    _expect_full_gradient(answer, problem, draw.number(1, 2))


@accumulate.case("each micro-batch goes forward and backward before the next one starts")
def one_graph_at_a_time(answer: Answer, draw: Draw) -> None:
    small, large = sorted(draw.sizes(2, 2, 5))
    sizes = [small, large, small]
    problem = Problem(draw, sizes)
    waiting: list[int] = []
    finished: list[Tensor] = []

    def forward(module: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> None:
        if output.requires_grad:
            waiting.append(len(output))
            evidence = f"{sum(waiting)} samples went through the model before a `backward()`."
            expect(sum(waiting) <= large, f"The micro-batches had sizes {sizes}. {evidence}", ALL_AT_ONCE)
            output.register_hook(lambda _: waiting.clear())
            output.register_hook(lambda _: finished.append(output))

    problem.model.register_forward_hook(forward)
    answer(problem.model, problem.loss_fn, list(problem.batches))
    for output in finished[:1] + finished[-1:]:
        with suppress(RuntimeError):  # A graph that was freed cannot be walked again.
            gradients(output.sum(), problem.model.parameters())
            fail("The graph of a micro-batch could still be used after its `backward()`.", GRAPH_RETAINED)


@accumulate.case("it returns the full batch's mean loss, as a Python float")
def returns_the_loss(answer: Answer, draw: Draw) -> None:
    # Their sum is above the number of values in a sample, and neither the first nor the last is their mean.
    sizes = sorted(draw.sizes(3, 8, 12))
    problem = Problem(draw, sizes, "sequences")
    # One loss far above the others, so that no wrong weighting comes close to the right one.
    min(problem.batches, key=lambda batch: len(batch[0]))[1].add_(8)
    loss, samples = _full_loss(problem).item(), sum(sizes)
    each = [problem.loss_fn(problem.model(x), y).item() for x, y in problem.batches]
    mistakes = {
        LOSS_DIVIDED_AGAIN: OneOf(loss / 3, loss / samples, sum(each) / samples),
        LOSS_MEAN_OF_MEANS: sum(each) / 3,
        LOSS_SUMMED: OneOf(sum(each), loss * samples),
        LOSS_OF_LAST: OneOf(each[-1], each[-1] * sizes[-1] / samples),
    }
    expect_loss(answer(problem.model, problem.loss_fn, list(problem.batches)), loss, mistakes)
