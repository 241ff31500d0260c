"""One update from one batch."""

from functools import partial

from torch import nn

from autograder.checking import Answer, Draw, Mistake, new_exercise
from autograder.lessons.mistakes import STALE_GRADIENTS
from autograder.lessons.oracles import weights
from autograder.lessons.zero_grad.mistakes import TRAINING_ERRORS
from autograder.lessons.zero_grad.training import (
    UNTRAINED,
    Gradients,
    Problem,
    Weights,
    deep,
    double,
    expect_loss_before,
    expect_weights,
    gradients,
    step_with,
    summed,
)
from autograder.lessons.zero_grad.watching import Watch, expect_a_real_step

UPDATE_DOUBLED = Mistake(
    "update-doubled",
    "The update is twice as large as it should be.",
    "That happens when `backward()` or `step()` runs twice for one batch.",
)

train_step = new_exercise(
    "train_step",
    errors=TRAINING_ERRORS,
    hints=[
        "A step has four parts: clear the old gradients, compute the loss, compute its gradients, update.",
        "The optimizer does the first part and the last. The loss tensor does the third.",
        "Keep the loss in a variable. Its `item` method gives the Python float to return.",
    ],
)


def _train_by_hand(problem: Problem) -> Weights:
    model, optimizer = problem.model, problem.optimizer(problem.model.parameters())
    for x, y in problem.batches:
        step_with(optimizer, gradients(problem.loss_fn(model(x), y), model.parameters()))
    return weights(model)


def _piled_up(problem: Problem, start: Weights) -> Weights:
    model, optimizer = problem.start()
    model.load_state_dict(start, strict=False)
    so_far: list[Gradients] = []
    for x, y in problem.batches:
        so_far.append(gradients(problem.loss_fn(model(x), y), model.parameters()))
        step_with(optimizer, summed(so_far))
    return weights(model)


def _expect_training(answer: Answer, problem: Problem, what: str) -> None:
    model, optimizer = problem.start()
    with Watch() as watch:
        steps = watch.steps(optimizer)
        with expect_a_real_step(optimizer), watch.training(model, problem, "`x` or `y`") as (loss_fn, batches):
            for x, y in batches:
                answer(model, optimizer, loss_fn, x, y)
        watch.one_step_each(steps, len(batches))
        start, expected = weights(problem.model), _train_by_hand(problem)
        mistakes = {
            STALE_GRADIENTS: partial(_piled_up, problem, start),
            UPDATE_DOUBLED: lambda: {name: 2 * expected[name] - start[name] for name in start},
        }
        expect_weights(weights(model), expected, start, what, mistakes=mistakes)


@train_step.case("one call makes one update")
def one_update(answer: Answer, draw: Draw) -> None:
    _expect_training(answer, Problem(draw, [draw.batch()]), "the model after one step")


@train_step.case("the second step uses only the second batch")
def second_step_is_fresh(answer: Answer, draw: Draw) -> None:
    # Large gradients, so that clipping shows.
    problem = Problem(draw, draw.sizes(2, 3, 7), "sequences", level=30, dtype=double(draw))
    _expect_training(answer, problem, "the model after two steps")


@train_step.case("it uses the model, the optimizer and the loss function that it is given")
def any_optimizer(answer: Answer, draw: Draw) -> None:
    problem = Problem(draw, draw.sizes(2, 7, 10), "classes", deep(draw, without=[*UNTRAINED, "tied"]), adam=True)
    _expect_training(answer, problem, "the classifier after two Adam steps")


def _loss(model: nn.Module, problem: Problem, place: int) -> float:
    x, y = problem.batches[place]
    return problem.loss_fn(model.train().forward(x), y).item()


@train_step.case("it returns the loss before the update, as a Python float")
def returns_the_loss(answer: Answer, draw: Draw) -> None:
    build = deep(draw, without=[*UNTRAINED, "tied", "batch_norm"])
    problem = Problem(draw, [draw.size(3, 7), 1], "one column", build, level=5)
    model, optimizer = problem.model, problem.optimizer(problem.model.parameters())
    with Watch() as watch, watch.training(model, problem, "`x` or `y`") as (loss_fn, batches):
        for place, (x, y) in enumerate(batches):
            loss = partial(_loss, model, problem, place)
            before = loss()
            expect_loss_before(answer(model, optimizer, loss_fn, x, y), before, loss, len(x))
