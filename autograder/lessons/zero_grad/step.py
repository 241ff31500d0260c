"""One update from one batch."""

from functools import partial

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, mse_loss

from autograder.checking import Answer, Draw, Exercise, Mistake, expect_close, expect_unchanged
from autograder.lessons.oracles import added, update, weights
from autograder.lessons.zero_grad.mistakes import GRAPH_ERRORS, LOSS_AFTER_UPDATE, STALE_GRADIENTS
from autograder.lessons.zero_grad.training import (
    LossFunction,
    Problem,
    Weights,
    expect_a_real_step,
    expect_loss,
    gradients,
    watched_loss,
)

UPDATE_DOUBLED = Mistake(
    "update-doubled",
    "The update is twice as large as it should be.",
    "That happens when `backward()` or `step()` runs twice for one batch.",
)

train_step = Exercise(
    "train_step",
    errors=GRAPH_ERRORS,
    hints=[
        "A step has four parts: clear the old gradients, compute the loss, compute its gradients, update.",
        "The optimizer does the first part and the last. The loss tensor does the third.",
        "Keep the loss in a variable. Its `item` method gives the Python float to return.",
    ],
)


def _oracle(model: nn.Module, optimizer: torch.optim.Optimizer, losses: list, stale: bool = False) -> Weights:
    total: list[Tensor] = []
    for loss in losses:
        total = added(total if stale else [], gradients(loss(model), model.parameters()))
        update(optimizer, total)
    return weights(model)


def _expect_training(answer: Answer, problem: Problem, loss_fn: LossFunction, what: str) -> None:
    model, optimizer = problem.start()
    with expect_a_real_step(optimizer), watched_loss(loss_fn) as watched:
        for x, y in problem.batches:
            answer(model, optimizer, watched, x.clone(), y.clone())
    losses = [lambda model, x=x, y=y: loss_fn(model(x), y) for x, y in problem.batches]
    doubled = [lambda model, loss=loss: 2 * loss(model) for loss in losses]
    expect_close(
        weights(model),
        _oracle(*problem.start(), losses),
        what,
        mistakes={
            STALE_GRADIENTS: partial(_oracle, *problem.start(), losses, stale=True),
            UPDATE_DOUBLED: partial(_oracle, *problem.start(), doubled),
        },
    )


@train_step.case("one call makes one update")
def one_update(answer: Answer, draw: Draw) -> None:
    _expect_training(answer, Problem(draw, [5]), mse_loss, "the model after one step")


@train_step.case("the second step uses only the second batch")
def second_step_is_fresh(answer: Answer, draw: Draw) -> None:
    _expect_training(answer, Problem(draw, [5, 4]), mse_loss, "the model after two steps")


class _Classifier(Problem):
    def __init__(self, draw: Draw) -> None:
        super().__init__(draw, [6, 4, 5], nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 3)))
        self.batches = [(x, draw.integers(len(x), below=3)) for x, _ in self.batches]

    def start(self) -> tuple[nn.Module, torch.optim.Optimizer]:
        model, _ = super().start()
        return model, torch.optim.Adam(model.parameters(), lr=self.rate, eps=1e-3)


@train_step.case("it uses the model, the optimizer and the loss function that it is given")
def any_optimizer(answer: Answer, draw: Draw) -> None:
    _expect_training(answer, _Classifier(draw), cross_entropy, "the classifier after three Adam steps")


@train_step.case("it returns the loss before the update, as a Python float")
def returns_the_loss(answer: Answer, draw: Draw) -> None:
    problem = Problem(draw, [5])
    (x, y), (model, optimizer) = problem.batches[0], problem.start()
    with expect_unchanged(x=x, y=y):
        result = answer(model, optimizer, mse_loss, x, y)
    expect_loss(result, mse_loss(problem.model(x), y), {LOSS_AFTER_UPDATE: mse_loss(model(x), y).item()})
