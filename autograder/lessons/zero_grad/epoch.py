"""An epoch of accumulated and clipped updates."""

import math
from functools import partial

from torch import Tensor
from torch.nn.functional import mse_loss

from autograder.checking import (
    Answer,
    Draw,
    Exercise,
    Mistake,
    OneOf,
    expect_close,
)
from autograder.lessons import mistakes as shared
from autograder.lessons.oracles import added, update, weights
from autograder.lessons.zero_grad.mistakes import (
    GRAPH_ERRORS,
    NOT_AVERAGED,
    ONLY_LAST_COUNTS,
    STALE_GRADIENTS,
    STEPS_TOO_EARLY,
)
from autograder.lessons.zero_grad.training import Problem, Weights, expect_a_real_step, gradients, watched_loss

CLEARED_PER_EPOCH = Mistake(
    "cleared-per-epoch",
    "The gradients are cleared once per epoch, not once per update.",
    "Yours is exactly what comes out if they pile up through the epoch. Clear inside the loop, once for each `step()`.",
)
LAST_WINDOW_LOST = Mistake(
    "last-window-lost",
    "The last, shorter group gets no update.",
    "If you step only when a group is full, the last batches of the epoch are lost. They need a step too.",
)
LAST_WINDOW_TOO_SMALL = Mistake(
    "last-window-too-small",
    "The last, shorter group is divided by the full `window`.",
    "Its mean needs the number of batches that it really has.",
)
NOT_CLIPPED = shared.NOT_CLIPPED
CLIPPED_EACH_BATCH = Mistake(
    "clipped-each-batch",
    "The gradients are clipped after every batch.",
    "Clipping a partial sum shrinks the early batches more than the late ones, which changes the update's "
    "direction. Clip the finished sum, once.",
)
CLIPPED_IN_PIECES = Mistake(
    "clipped-in-pieces",
    "Each value or each parameter is clipped by itself.",
    "That changes the update's direction. Clip the norm of all the gradients together.",
)
LAST_WINDOW_NOT_CLIPPED = Mistake(
    "last-window-not-clipped",
    "The last, shorter group is not clipped.",
    "Its update needs all that the others get: the mean, the clipping, the step and the clearing.",
)
LAST_WINDOW_NOT_CLEARED = Mistake(
    "last-window-not-cleared",
    "The gradient of the last, shorter group leaks into the next epoch.",
    "The next call finds it in `.grad` and adds to it. Clear after that step too, or clear before each group.",
)
ONLY_FIRST_CLIPPED = Mistake(
    "only-first-clipped",
    "Only the first update of the epoch is clipped.",
    "That happens if you keep `model.parameters()` in a variable: it is a generator, so it is empty after one use.",
)
CLIPPED_BEFORE_MEAN = Mistake(
    "clipped-before-mean",
    "The sum of the gradients is clipped, and divided afterwards.",
    "The update is then smaller than `max_norm` allows. Take the mean first, and clip that.",
)

train_epoch = Exercise(
    "train_epoch",
    errors=GRAPH_ERRORS,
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
    starts = [0, *range(1 if slip.startswith("counts from 0") else window, len(batches), window)]
    groups = [batches[start:end] for start, end in zip(starts, [*starts[1:], None], strict=True)]
    total: list[Tensor] = []
    for _ in range(epochs):
        total = total if slip == "never cleared" or slip.startswith("rest not cleared") else []
        if slip == "rest not cleared, divides last":  # What is left over is then divided with the first group.
            total = [gradient / window for gradient in total]
        for group in groups:
            short = len(group) < window
            if slip == "drops the rest" and short:
                break
            size = {"summed": 1, "clips the sum": 1, "full size": window, "counts from 0": window}.get(slip, len(group))
            for x, y in group[-1:] if slip == "last only" else group:
                total = added(total, gradients(mse_loss(model(x), y) / size, model.parameters()))
                total = _clipped(total, limit) if slip == "clips each" else total
            if slip == "clips values":
                total = [gradient.clamp(-limit, limit) for gradient in total]
            elif slip == "clips parameters":
                total = [_clipped([gradient], limit)[0] for gradient in total]
            elif slip == "clips the sum":
                total = [gradient / len(group) for gradient in _clipped(total, limit)]
            elif not {"no clipping": True, "rest not clipped": short, "clips first": group is not groups[0]}.get(slip):
                total = _clipped(total, limit)
            update(optimizer, total)
            kept = slip in ("never cleared", "cleared per epoch") or (slip.startswith("rest not cleared") and short)
            total = total if kept else []
    return weights(model)


def _expect_epochs(
    answer: Answer, draw: Draw, batches: int, window: int, limit: float = 1000.0, epochs: int = 1
) -> None:
    problem = Problem(draw, [4] * batches)
    model, optimizer = problem.start()
    with expect_a_real_step(optimizer) as steps, watched_loss() as loss_fn:
        for _ in range(epochs):
            answer(model, optimizer, loss_fn, list(problem.batches), window, limit)
    given = f"There were {batches} batches, `window` was {window} and `max_norm` was {limit:g}."
    if len(steps) != (due := epochs * math.ceil(batches / window)):
        given += f" The number of steps was {len(steps)}; it should be {due}."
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
            STEPS_TOO_EARLY: OneOf(partial(oracle, "counts from 0"), partial(oracle, "counts from 0, true size")),
            LAST_WINDOW_LOST: partial(oracle, "drops the rest"),
            LAST_WINDOW_TOO_SMALL: partial(oracle, "full size"),
            NOT_CLIPPED: partial(oracle, "no clipping"),
            LAST_WINDOW_NOT_CLIPPED: partial(oracle, "rest not clipped"),
            LAST_WINDOW_NOT_CLEARED: OneOf(
                partial(oracle, "rest not cleared"), partial(oracle, "rest not cleared, divides last")
            ),
            ONLY_FIRST_CLIPPED: partial(oracle, "clips first"),
            CLIPPED_BEFORE_MEAN: partial(oracle, "clips the sum"),
            CLIPPED_EACH_BATCH: partial(oracle, "clips each"),
            CLIPPED_IN_PIECES: OneOf(partial(oracle, "clips values"), partial(oracle, "clips parameters")),
        },
        given=given,
    )


@train_epoch.case("with `window=1`, each batch gives its own update, epoch after epoch")
def window_of_one(answer: Answer, draw: Draw) -> None:
    _expect_epochs(answer, draw, batches=2, window=1, epochs=2)


@train_epoch.case("each group gives one update from the mean of its gradients")
def full_windows(answer: Answer, draw: Draw) -> None:
    _expect_epochs(answer, draw, batches=4, window=2)


@train_epoch.case("a last, shorter group gives an update from its own mean")
def short_last_window(answer: Answer, draw: Draw) -> None:
    _expect_epochs(answer, draw, batches=5, window=3)


@train_epoch.case("each group's gradient is clipped once, just before the step")
def clips_once(answer: Answer, draw: Draw) -> None:
    _expect_epochs(answer, draw, batches=4, window=2, limit=draw.number(0.2, 0.3))


@train_epoch.case("a last, shorter group is clipped too")
def clips_the_last_group(answer: Answer, draw: Draw) -> None:
    # Two full groups, so that clipping only the first differs from not clipping the last.
    _expect_epochs(answer, draw, batches=5, window=2, limit=draw.number(0.2, 0.3))


@train_epoch.case("the next epoch does not use the gradient of a last, shorter group")
def next_epoch_starts_clean(answer: Answer, draw: Draw) -> None:
    # No clipping: it would shrink what is left over until it hardly shows.
    _expect_epochs(answer, draw, batches=3, window=2, epochs=2)
