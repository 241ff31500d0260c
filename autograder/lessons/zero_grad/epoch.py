"""An epoch of accumulated and clipped updates."""

import math

from autograder.checking import Answer, Draw, Mistake, new_exercise
from autograder.lessons import mistakes as shared
from autograder.lessons.oracles import weights
from autograder.lessons.zero_grad.mistakes import TRAINING_ERRORS
from autograder.lessons.zero_grad.training import (
    UNTRAINED,
    Problem,
    deep,
    expect_nothing,
    expect_weights,
    gradients,
    step_with,
)
from autograder.lessons.zero_grad.watching import Watch, expect_a_real_step

CLIPPED_EACH_BATCH = shared.CLIPPED_EACH_BATCH
LAST_WINDOW_LOST = Mistake(
    "last-window-lost",
    "The last, shorter group gets no update.",
    "If you step only when a group is full, the last batches of the epoch are lost. They need a step too.",
)

train_epoch = new_exercise(
    "train_epoch",
    errors=TRAINING_ERRORS,
    hints=[
        "Two loops are simpler than a counter: the outer one takes a slice of `window` batches, and the inner "
        "one goes through the slice.",
        "A slice that runs past the end of a list is just shorter. Divide each loss by the length of the slice.",
        "For each slice: clear, run backward for each batch, call `torch.nn.utils.clip_grad_norm_`, step.",
    ],
)


def _train_by_hand(problem: Problem, window: int, limit: float, epochs: int) -> None:
    model, batches = problem.model, problem.batches
    optimizer = problem.optimizer(model.parameters())
    for group in [batches[start : start + window] for start in range(0, len(batches), window)] * epochs:
        first, *rest = (problem.loss_fn(model(x), y) for x, y in group)
        mean = gradients(sum(rest, first) / len(group), model.parameters())
        norm = math.sqrt(sum(gradient.square().sum().item() for gradient in mean.values()))
        step_with(optimizer, {parameter: gradient * min(1.0, limit / norm) for parameter, gradient in mean.items()})


def _expect_epochs(answer: Answer, problem: Problem, window: int, limit: float = 100.0, epochs: int = 1) -> None:
    model, optimizer = problem.start()
    start, count = weights(model), len(problem.batches)
    given = f"There were {count} batches, `window` was {window} and `max_norm` was {limit:g}."
    _train_by_hand(problem, window, limit, epochs)
    with Watch() as watch:
        steps = watch.steps(optimizer)
        with expect_a_real_step(optimizer):
            with watch.training(model, problem, "`batches`") as (loss_fn, batches):
                result = answer(model, optimizer, loss_fn, batches, window, limit)
            if watch.passes <= count:
                full = list(range(window, count + 1, window))
                watch.timing(steps, sorted({*full, count}), "optimizer", {LAST_WINDOW_LOST: full})
            for _ in range(epochs - 1):
                answer(model, optimizer, loss_fn, batches, window, limit)
        what = "the model" if epochs == 1 else f"the model after {epochs} epochs"
        expect_weights(weights(model), weights(problem.model), start, what, given=given)
    expect_nothing(result)


@train_epoch.case("with `window=1`, each batch gives its own update, epoch after epoch")
def window_of_one(answer: Answer, draw: Draw) -> None:
    _expect_epochs(answer, Problem(draw, [draw.batch()] * 2), window=1, epochs=2)


@train_epoch.case("each group gives one update from the mean of its gradients")
def full_windows(answer: Answer, draw: Draw) -> None:
    _expect_epochs(answer, Problem(draw, [draw.batch(5, 8)] * 4, "one column"), window=2)


@train_epoch.case("a last, shorter group gives an update from its own mean")
def short_last_window(answer: Answer, draw: Draw) -> None:
    _expect_epochs(answer, Problem(draw, [draw.batch(6, 8)] * 5, "classes"), window=3)


@train_epoch.case("each group's gradient is clipped once, just before the step")
def clips_once(answer: Answer, draw: Draw) -> None:
    problem = Problem(draw, [draw.size(7, 10)] * 2, build=deep(draw, without=UNTRAINED), level=9)
    problem.batches[1][1].sub_(12)  # The two batches pull in opposite directions, so the place of the clipping matters.
    _expect_epochs(answer, problem, window=2, limit=draw.number(0.4, 0.6))


@train_epoch.case("a last, shorter group is clipped too")
def clips_the_last_group(answer: Answer, draw: Draw) -> None:
    # Two full groups, so that clipping only the first differs from not clipping the last.
    problem = Problem(draw, [draw.batch(5, 8)] * 5, level=3)
    _expect_epochs(answer, problem, window=2, limit=draw.number(0.4, 0.6))


@train_epoch.case("the next epoch does not use the gradient of a last, shorter group")
def next_epoch_starts_clean(answer: Answer, draw: Draw) -> None:
    # No clipping: it would shrink what is left over until it hardly shows.
    _expect_epochs(answer, Problem(draw, [draw.batch(5, 8)] * 3, "sequences"), window=2, epochs=2)


@train_epoch.case("fewer batches than `window` make one group")
def one_short_group(answer: Answer, draw: Draw) -> None:
    _expect_epochs(answer, Problem(draw, [1] * 2), window=draw.integer(3, 5))
