"""learn_distances.

Fault 1 needs different targets in one batch. Fault 2 needs an image paired with itself. Fault 3 needs a skipped
batch that switches units off.
"""

import copy
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn

from autograder.checking import (
    Answer,
    Draw,
    Exercise,
    Mistake,
    expect,
    expect_close,
    expect_no_hooks_left,
    matches,
)
from autograder.lessons.clinic.common import (
    PIXELS,
    TOLERANCE,
    WIDTH,
    State,
    copies,
    damaged,
    expect_state,
    expect_training_follows_device,
    gradients,
    images,
    sgd,
    state,
    still_works,
    update,
)

ONE_TARGET = Mistake(
    "all-pairs-loss",
    "Every pair is pulled towards the same distance.",
    "Your weights are exactly what comes out if each pair has the mean target of its batch, and not its own.",
)
GOOD_BATCH_SKIPPED = Mistake(
    "good-batch-skipped",
    "A batch was skipped although it was not damaged.",
    "A skip is silent, so it can hide a fault in the program.",
)
SKIP_HAS_EFFECT = Mistake(
    "hook-outlives-skip",
    "A skipped batch still has an effect afterwards.",
    "The numbers are exactly what comes out if the units that it switched off never come on again.",
)

own_targets = Exercise(
    "learn_distances",
    part=1,
    hints=[
        "In the left-hand plot, where do the distances end up? How is that number related to the targets?",
        "Take a batch of three pairs, and print the shape of every tensor that goes into the loss.",
        "Lesson 4: a column minus a flat tensor broadcasts to a square, which compares each with all.",
    ],
)
equal_images = Exercise(
    "learn_distances",
    part=2,
    hints=[
        "Take a batch that is skipped but has no NaN pixel. Is its loss finite? Halve it until one pair is left.",
        "Run that pair inside `torch.autograd.detect_anomaly()`. Which operation makes the NaN?",
        "Lesson 3: the slope of a square root is infinite at 0. Use a built-in norm, or add a tiny number first.",
    ],
)
after_a_skip = Exercise(
    "learn_distances",
    part=3,
    hints=[
        "Does the model still lose units if no batch is skipped?",
        "The weights of the silent units are not zero. What else can change the output of a module?",
        "Lesson 5: a hook stays until its handle is removed. Follow every path through the loop's body.",
    ],
)
PARTS = [own_targets, equal_images, after_a_skip]


class _Pairs(NamedTuple):
    a: Tensor
    b: Tensor
    target: Tensor
    keep: Tensor


class _Problem:
    """Batch number n switches off unit n, and all its pairs have one target."""

    def __init__(self, draw: Draw, count: int) -> None:
        layers = [nn.Flatten(), nn.Linear(PIXELS, WIDTH), nn.Tanh(), nn.Linear(WIDTH, 4)]
        self.model = draw.module(nn.Sequential(*layers))
        self.rate = draw.number(0.05, 0.1)
        self.bad: list[int] = []
        self.batches = []
        for number, size in enumerate(draw.sizes(count, low=6, high=10)):
            a, b = images(draw, size), images(draw, size)
            keep = a.new_ones(WIDTH)
            keep[number] = 0
            self.batches.append(_Pairs(a, b, a.new_full((size,), draw.number(0.8, 1.2)), keep))
        with torch.no_grad():
            # Larger distances, so that a tiny number under the square root makes no difference.
            self.model[3].get_parameter("weight").mul_(4)

    def damage(self, draw: Draw, number: int, side: str) -> None:
        batch = self.batches[number]
        self.batches[number] = batch._replace(**{side: damaged(draw, getattr(batch, side))})
        self.bad.append(number)

    def oracle(self, mean_target: bool = False, masks_stay: bool = False) -> State:
        model = copy.deepcopy(self.model)
        optimizer = sgd(self.rate, model)
        left_on = torch.ones_like(self.batches[0].keep)
        for number, (a, b, target, keep) in enumerate(self.batches):
            if number in self.bad:
                left_on = left_on * keep if masks_stay else left_on
                continue
            gaps = _points(model, a, keep * left_on) - _points(model, b, keep * left_on)
            loss = (gaps.norm(dim=1) - (target.mean() if mean_target else target)).square().mean()
            update(optimizer, gradients(loss, optimizer))
        return state(model)

    def run(self, answer: Answer, model: nn.Sequential) -> object:
        return answer(model, model[1], sgd(self.rate, model), copies(self.batches))

    def expect_training(self, answer: Answer, given: str, mistakes: dict[Mistake, object] | None = None) -> None:
        model = copy.deepcopy(self.model)
        result = self.run(answer, model)
        expect_state(model, self.oracle(), given, mistakes)
        expect_close(result, self.bad, given=given)


def _points(model: nn.Sequential, x: Tensor, keep: Tensor) -> Tensor:
    """The model's output with some units switched off. It calls no module, so no hook runs."""
    first, first_bias, second, second_bias = model.parameters()
    return ((x.flatten(1) @ first.T + first_bias) * keep).tanh() @ second.T + second_bias


@still_works(PARTS, "clean batches in which all pairs have one target")
def clean_batches(answer: Answer, draw: Draw) -> None:
    problem = _Problem(draw, 2)
    model = copy.deepcopy(problem.model)
    model[1].register_forward_hook(lambda *_: None)
    with expect_no_hooks_left(model):
        result = problem.run(answer, model)
    expect_state(model, problem.oracle(), "There were two clean batches.")
    expect_close(result, [])


@still_works(PARTS, "damaged batches that keep all units on")
def harmless_skips(answer: Answer, draw: Draw) -> None:
    problem = _Problem(draw, 4)
    for number, side in [(1, "a"), (2, "b")]:
        problem.damage(draw, number, side)
        problem.batches[number].keep.fill_(1)
    problem.expect_training(answer, "Of the batches 0 to 3, batches 1 and 2 were damaged.")


@still_works(PARTS, "it runs on the device of its inputs")
def follows_device(answer: Answer, draw: Draw) -> None:
    problem = _Problem(draw, 1)

    def call(device: torch.device) -> object:
        problem.batches = [_Pairs(*(tensor.to(device) for tensor in batch)) for batch in problem.batches]
        return problem.run(answer, problem.model.to(device))

    expect_training_follows_device(call)


@own_targets.case("batches in which the targets differ")
def mixed_targets(answer: Answer, draw: Draw) -> None:
    problem = _Problem(draw, 2)
    for batch in problem.batches:
        batch.target[draw.shuffled(range(len(batch.target)))[:3]] = 0
    mistakes: dict[Mistake, object] = {ONE_TARGET: partial(problem.oracle, mean_target=True)}
    problem.expect_training(answer, "There were two clean batches.", mistakes)


@equal_images.case("only damaged batches are skipped")
def paired_with_itself(answer: Answer, draw: Draw) -> None:
    problem = _Problem(draw, 1)
    (batch,) = problem.batches
    batch.target.zero_()
    twins = draw.shuffled(range(len(batch.a)))[:2]
    batch.b[twins] = batch.a[twins]
    model = copy.deepcopy(problem.model)
    result = problem.run(answer, model)
    given = "There was one batch. It had no NaN pixel, and every target was 0."
    expect(not matches(result, [0]), f"{given} The result is [0]; it should be [].", GOOD_BATCH_SKIPPED)
    expect_state(model, problem.oracle(), given)
    expect_close(result, [], given=given)


@after_a_skip.case("training goes on as usual after a damaged batch")
def training_after_a_skip(answer: Answer, draw: Draw) -> None:
    problem = _Problem(draw, 3)
    problem.damage(draw, 1, "a")
    mistakes: dict[Mistake, object] = {SKIP_HAS_EFFECT: partial(problem.oracle, masks_stay=True)}
    problem.expect_training(answer, "Of the batches 0, 1 and 2, batch 1 was damaged.", mistakes)


@after_a_skip.case("the model works as usual after a run that ends on a damaged batch")
def model_after_a_skip(answer: Answer, draw: Draw) -> None:
    problem = _Problem(draw, 1)
    problem.damage(draw, 0, "b")
    model, x, keep = copy.deepcopy(problem.model), images(draw, 3), problem.batches[0].keep
    with expect_no_hooks_left(model):
        problem.run(answer, model)
        expect_close(
            model(x),
            problem.model(x),
            "the model's output after the run",
            mistakes={SKIP_HAS_EFFECT: _points(problem.model, x, keep)},
            tolerance=TOLERANCE,
            given="The only batch was damaged.",
        )
