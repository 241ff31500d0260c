"""Adding gradients up on purpose."""

import math
from collections.abc import Sequence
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
)
from autograder.lessons.zero_grad.mistakes import STALE_GRADIENTS, STEPS_TOO_EARLY, USED_TWICE
from autograder.lessons.zero_grad.training import (
    Problem,
    Weights,
    added,
    expect_a_real_step,
    expect_loss,
    gradients,
    update,
    weights,
)

ONLY_LAST_COUNTS = Mistake(
    "only-last-counts",
    "Only the last batch of the group counts.",
    "That happens when you clear before every batch, or call `backward()` only on the last loss. The "
    "gradients of a group must add up in `.grad`.",
)
NOT_AVERAGED = Mistake(
    "not-averaged",
    "The gradients of the batches are summed, not averaged.",
    "`backward()` adds, so with k batches the total is k times too large. Scale each loss before you call "
    "`backward()` on it.",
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

accumulate = Exercise(
    "accumulate",
    errors=USED_TWICE,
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
    with expect_unchanged(model=model):
        answer(model, mse_loss, list(problem.batches))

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
            NOT_AVERAGED: partial(signature, [1] * count),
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
    _expect_full_gradient(answer, draw, [4, 4], old=draw.number(1, 2))


@accumulate.case("each micro-batch goes forward and backward before the next one starts")
def one_graph_at_a_time(answer: Answer, draw: Draw) -> None:
    problem = Problem(draw, [2, 3, 2])
    waiting: list[int] = []

    def forward(module: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> None:
        if output.requires_grad:
            waiting.append(len(output))
            evidence = f"{sum(waiting)} samples went through the model before a `backward()`."
            expect(sum(waiting) <= 3, f"The micro-batches had sizes [2, 3, 2]. {evidence}", ALL_AT_ONCE)
            output.register_hook(lambda _: waiting.clear())

    problem.model.register_forward_hook(forward)
    answer(problem.model, mse_loss, list(problem.batches))


@accumulate.case("it returns the full batch's mean loss, as a Python float")
def returns_the_loss(answer: Answer, draw: Draw) -> None:
    problem = Problem(draw, draw.sizes(3, 1, 7))
    x, y = (torch.cat(column) for column in zip(*problem.batches, strict=True))
    expect_loss(answer(problem.start()[0], mse_loss, list(problem.batches)), mse_loss(problem.model(x), y))


CLEARED_PER_EPOCH = Mistake(
    "cleared-per-epoch",
    "The gradients are cleared once per epoch, not once per update.",
    "Yours is exactly what comes out if they pile up through the epoch. Clear inside the loop, once for each `step()`.",
)
LAST_WINDOW_LOST = Mistake(
    "last-window-lost",
    "The last, shorter window gets no update.",
    "If you step only when a window is full, the end of every epoch is never used as it should be.",
)
LAST_WINDOW_TOO_SMALL = Mistake(
    "last-window-too-small",
    "The last, shorter window is divided by the full window size.",
    "Its mean needs the number of batches that it really has.",
)
NOT_CLIPPED = Mistake(
    "not-clipped",
    "The optimizer used gradients that were not clipped.",
    "Clipping changes `.grad`, so it has an effect only after `backward()` and before `step()`.",
)
CLIPPED_EACH_BATCH = Mistake(
    "clipped-each-batch",
    "The gradients are clipped after every batch.",
    "Clipping a partial sum shrinks the early batches more than the late ones, which turns the update's "
    "direction. Clip the finished sum, once.",
)
CLIPPED_IN_PIECES = Mistake(
    "clipped-in-pieces",
    "Each value or each parameter is clipped by itself.",
    "That turns the update's direction. Clip the norm of all the gradients together.",
)

train_epoch = Exercise(
    "train_epoch",
    errors=USED_TWICE,
    hints=[
        "Two loops are simpler than a counter: the outer one takes a slice of `window` batches, and the inner "
        "one goes through the slice.",
        "A slice that runs past the end of a list is just shorter. Divide each loss by the length of the slice.",
        "For each slice: clear, run backward for each batch, call `torch.nn.utils.clip_grad_norm_`, step.",
    ],
)


def _clipped(total: list[Tensor], limit: float) -> list[Tensor]:
    norm = math.sqrt(sum(gradient.square().sum().item() for gradient in total))
    return [gradient * min(1.0, limit / norm) for gradient in total]


def _epoch_oracle(problem: Problem, window: int, limit: float, epochs: int, slip: str = "") -> Weights:
    model, optimizer = problem.start()
    batches = problem.batches
    starts = [0, *range(1 if slip == "counts from 0" else window, len(batches), window)]
    groups = [batches[start:end] for start, end in zip(starts, [*starts[1:], None], strict=True)]
    total: list[Tensor] = []
    for _ in range(epochs):
        total = total if slip == "never cleared" else []
        for group in groups:
            if slip == "drops the rest" and len(group) < window:
                break
            total = total if slip in ("never cleared", "cleared per epoch") else []
            size = {"summed": 1, "full size": window, "counts from 0": window}.get(slip, len(group))
            for x, y in group[-1:] if slip == "last only" else group:
                total = added(total, gradients(mse_loss(model(x), y) / size, model.parameters()))
                total = _clipped(total, limit) if slip == "clips each" else total
            if slip == "clips values":
                total = [gradient.clamp(-limit, limit) for gradient in total]
            elif slip == "clips parameters":
                total = [_clipped([gradient], limit)[0] for gradient in total]
            elif slip != "no clipping":
                total = _clipped(total, limit)
            update(optimizer, total)
    return weights(model)


def _expect_epochs(
    answer: Answer, draw: Draw, batches: int, window: int, limit: float = 1000.0, epochs: int = 1
) -> None:
    problem = Problem(draw, [4] * batches)
    model, optimizer = problem.start()
    with expect_a_real_step(optimizer):
        for _ in range(epochs):
            answer(model, optimizer, mse_loss, list(problem.batches), window, limit)
    oracle = partial(_epoch_oracle, problem, window, limit, epochs)
    expect_close(
        weights(model),
        oracle(),
        "the model" if epochs == 1 else f"the model after {epochs} epochs",
        mistakes={
            STALE_GRADIENTS: partial(oracle, "never cleared"),
            CLEARED_PER_EPOCH: partial(oracle, "cleared per epoch"),
            ONLY_LAST_COUNTS: partial(oracle, "last only"),
            NOT_AVERAGED: partial(oracle, "summed"),
            STEPS_TOO_EARLY: partial(oracle, "counts from 0"),
            LAST_WINDOW_LOST: partial(oracle, "drops the rest"),
            LAST_WINDOW_TOO_SMALL: partial(oracle, "full size"),
            NOT_CLIPPED: partial(oracle, "no clipping"),
            CLIPPED_EACH_BATCH: partial(oracle, "clips each"),
            CLIPPED_IN_PIECES: OneOf(partial(oracle, "clips values"), partial(oracle, "clips parameters")),
        },
        given=f"There were {batches} batches, `window` was {window} and `max_norm` was {limit:g}.",
    )


@train_epoch.case("with `window=1`, each batch gives its own update, epoch after epoch")
def window_of_one(answer: Answer, draw: Draw) -> None:
    _expect_epochs(answer, draw, batches=2, window=1, epochs=2)


@train_epoch.case("each window gives one update from the mean of its gradients")
def full_windows(answer: Answer, draw: Draw) -> None:
    _expect_epochs(answer, draw, batches=4, window=2)


@train_epoch.case("a last, shorter window gives an update from its own mean")
def short_last_window(answer: Answer, draw: Draw) -> None:
    _expect_epochs(answer, draw, batches=5, window=3)


@train_epoch.case("each window's gradient is clipped once, just before the step")
def clips_once(answer: Answer, draw: Draw) -> None:
    _expect_epochs(answer, draw, batches=4, window=2, limit=draw.number(0.2, 0.3))


@train_epoch.case("a shorter window is clipped too, and leaves nothing behind for the next epoch")
def all_together(answer: Answer, draw: Draw) -> None:
    _expect_epochs(answer, draw, batches=3, window=2, limit=draw.number(0.2, 0.3), epochs=2)
