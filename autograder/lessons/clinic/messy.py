"""train_on_messy_data.

Fault 1 needs a damaged batch and buffers. Fault 2 needs a missing label. Fault 3 needs a second long gradient.
"""

import copy
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from autograder.checking import (
    Answer,
    Draw,
    Exercise,
    Mistake,
    OneOf,
    expect_close,
    expect_follows_device,
    expect_unchanged,
)
from autograder.lessons.clinic.common import (
    State,
    classifier,
    copies,
    damaged,
    expect_state,
    gradients,
    labelled,
    sgd,
    still_works,
)
from autograder.lessons.oracles import state_of, update

DAMAGE_STAYS = Mistake(
    "buffers-poisoned",
    "The damaged batch made no update, and yet it left NaN in the model.",
    "All the parameters are right, so nothing looks wrong while the model trains.",
)
LEARNS_ZERO = Mistake(
    "missing-label-is-zero",
    "The model is learning that images with no label show the digit 0.",
    "Your weights are exactly what comes out if those images count as examples of that digit.",
)
UPDATE_TOO_SMALL = Mistake(
    "mean-counts-missing-labels",
    "The gradient has the right direction, but it is too short.",
    "Your weights are exactly what comes out if the images with no label count in the mean, each with a loss of 0.",
)
LIMIT_HOLDS_ONCE = Mistake(
    "clips-only-once",
    "Only the first update keeps to the limit.",
    "Your weights are exactly what comes out if the later gradients keep their full length.",
)

damage = Exercise(
    "train_on_messy_data",
    part=1,
    hints=[
        "Run one damaged batch and nothing else. Which entries of the `state_dict` have changed?",
        "Those entries are not changed by `step()`. Which line changes them, and does it run before the test for "
        "damage or after it?",
        "Lesson 3: BatchNorm updates its buffers in the forward pass. Put them back when you skip a batch, or "
        "find the damage before that pass.",
    ],
)
labels = Exercise(
    "train_on_messy_data",
    part=2,
    hints=[
        "Once the model gives answers, one digit gets far too many. What is special about that digit?",
        "Make a batch of two images, one with no label. Print what each of them adds to the loss.",
        "Lesson 4: a safe index only stops the error in `gather`. The value that it picks must still be masked out.",
    ],
)
limit = Exercise(
    "train_on_messy_data",
    part=3,
    hints=[
        "In the left-hand plot, compare the very first step with the others. What could work only once?",
        "Print what `clip_grad_norm_` returns for each batch. It is the length of the gradient that it was given.",
        "Lesson 2: an iterator is empty after one use. Look at what the program passes to `clip_grad_norm_`.",
    ],
)
PARTS = [damage, labels, limit]

_NO_LABEL = -1
_NO_LIMIT = 1000.0
Loss = Callable[[Tensor, Tensor], Tensor]


def _right_loss(scores: Tensor, y: Tensor) -> Tensor:
    return cross_entropy(scores, y, ignore_index=_NO_LABEL)


def _as_zeros(scores: Tensor, y: Tensor) -> Tensor:
    return cross_entropy(scores, y.clamp(min=0), reduction="sum") / (y != _NO_LABEL).sum()


def _as_zeros_in_the_mean(scores: Tensor, y: Tensor) -> Tensor:
    return cross_entropy(scores, y.clamp(min=0))


def _mean_over_all(scores: Tensor, y: Tensor) -> Tensor:
    return cross_entropy(scores, y, ignore_index=_NO_LABEL, reduction="sum") / len(y)


class _Problem:
    def __init__(self, draw: Draw, count: int, bad: tuple[int, ...] = (), batch_norm: bool = False) -> None:
        self.model = classifier(draw, batch_norm)
        batches = labelled(draw, *draw.sizes(count, low=7, high=12))
        self.batches = [(damaged(draw, x) if number in bad else x, y) for number, (x, y) in enumerate(batches)]
        self.bad = list(bad)
        self.rate = draw.number(0.05, 0.1)
        self.max_norm = _NO_LIMIT

    def set_low_limit(self, draw: Draw) -> None:
        """Every gradient is longer than this. The higher rate keeps the updates well above the tolerance."""
        self.max_norm, self.rate = draw.number(0.05, 0.1), draw.number(0.5, 0.8)

    def oracle(self, loss: Loss = _right_loss, clips_once: bool = False, sees_damage: bool = False) -> State:
        model = copy.deepcopy(self.model).train()
        optimizer = sgd(self.rate, model)
        for number, (x, y) in enumerate(self.batches):
            if number in self.bad:
                if sees_damage:
                    model(x)
                continue
            found = gradients(loss(model(x), y), optimizer)
            length = torch.cat([gradient.flatten() for gradient in found]).norm().item()
            scale = 1.0 if clips_once and number else min(1.0, self.max_norm / length)
            update(optimizer, [gradient * scale for gradient in found])
        return state_of(model)

    def expect_training(self, answer: Answer, given: str, mistakes: dict[Mistake, object] | None = None) -> None:
        model, batches = copy.deepcopy(self.model), copies(self.batches)
        with expect_unchanged(batches=batches):
            result = answer(model, sgd(self.rate, model), batches, self.max_norm)
        expect_close(result, self.bad, given=given)
        expect_state(model, self.oracle(), given, mistakes)


@still_works(PARTS, "clean batches")
def clean_batches(answer: Answer, draw: Draw) -> None:
    given = "The model came in evaluation mode, and there were two clean batches."
    _Problem(draw, 2, batch_norm=True).expect_training(answer, given)


@still_works(PARTS, "a damaged batch, with a model of linear layers")
def damage_without_buffers(answer: Answer, draw: Draw) -> None:
    _Problem(draw, 3, bad=(1,)).expect_training(answer, "Of the batches 0, 1 and 2, batch 1 was damaged.")


@still_works(PARTS, "one batch with a low `max_norm`")
def one_long_gradient(answer: Answer, draw: Draw) -> None:
    problem = _Problem(draw, 1)
    problem.set_low_limit(draw)
    problem.expect_training(answer, f"There was one batch, and `max_norm` was {problem.max_norm}.")


@still_works(PARTS, "it runs on the device of its inputs")
def follows_device(answer: Answer, draw: Draw) -> None:
    problem = _Problem(draw, 1)

    def call(device: torch.device) -> object:
        model = problem.model.to(device)
        return answer(model, sgd(0.1, model), [(x.to(device), y.to(device)) for x, y in problem.batches], 1.0)

    expect_follows_device(call)


@damage.case("damaged batches, with a model that has BatchNorm")
def damage_with_buffers(answer: Answer, draw: Draw) -> None:
    problem = _Problem(draw, 6, bad=(0, 2, 3, 5), batch_norm=True)
    given = "Of the batches 0 to 5, only 1 and 4 were not damaged."
    problem.expect_training(answer, given, {DAMAGE_STAYS: partial(problem.oracle, sees_damage=True)})


@labels.case("batches in which some images have no label")
def missing_labels(answer: Answer, draw: Draw) -> None:
    problem = _Problem(draw, 2)
    for _, y in problem.batches:
        y[draw.shuffled(range(2, len(y)))[: draw.integer(3, 4)]] = _NO_LABEL
    mistakes: dict[Mistake, object] = {
        LEARNS_ZERO: OneOf(partial(problem.oracle, _as_zeros), partial(problem.oracle, _as_zeros_in_the_mean)),
        UPDATE_TOO_SMALL: partial(problem.oracle, _mean_over_all),
    }
    problem.expect_training(answer, "There were two batches, each with some labels missing.", mistakes)


@limit.case("several batches with a low `max_norm`")
def several_long_gradients(answer: Answer, draw: Draw) -> None:
    problem = _Problem(draw, 3)
    problem.set_low_limit(draw)
    given = f"There were three batches, and `max_norm` was {problem.max_norm}."
    problem.expect_training(answer, given, {LIMIT_HOLDS_ONCE: partial(problem.oracle, clips_once=True)})
