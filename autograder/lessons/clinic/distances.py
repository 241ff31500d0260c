"""learn_distances.

Fault 1 needs different targets in one batch. Fault 2 needs an image paired with itself. Fault 3 needs a skipped
batch that switches units off.
"""

import copy
from collections import OrderedDict
from dataclasses import replace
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
    expect_follows_device,
    expect_no_hooks_left,
    matches,
)
from autograder.lessons import mistakes as shared
from autograder.lessons.clinic.common import (
    PIXELS,
    TOLERANCE,
    WIDTH,
    State,
    copies,
    damaged,
    expect_state,
    gradients,
    images,
    sgd,
    still_works,
)
from autograder.lessons.oracles import state_of, update

ONE_TARGET = replace(
    shared.ALL_PAIRS_LOSS,
    headline="Every pair is pulled towards the same distance.",
    why="Your weights are exactly what comes out if each pair has the mean target of its batch, and not its own.",
)
GOOD_BATCH_SKIPPED = Mistake(
    "good-batch-skipped",
    "A batch was skipped although it was not damaged.",
    "A skip is silent, so it can hide a fault in the program.",
)
GOOD_BATCH_POISONS = Mistake(
    "good-batch-gives-nan",
    "A batch that was not damaged put NaN into the weights.",
    "The batch is no longer skipped, but its gradient is still not finite.",
)
CLOSE_PAIRS_STAY = replace(
    shared.EPSILON_TOO_LARGE,
    headline="Two points that are very close are pushed apart too weakly.",
    why="This happens when an epsilon is too large. Under a square root, 1e-4 turns a distance of 0 into 0.01.",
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
        "Take a skipped batch that has no NaN pixel. Is its loss finite? Halve the batch until one pair is left.",
        "Run that pair inside `torch.autograd.detect_anomaly()`. Which operation makes the NaN?",
        "Lesson 3: the slope of a square root is infinite at 0. Put an epsilon under it, or use a built-in norm.",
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
        layers = OrderedDict(flat=nn.Flatten(), layer=nn.Linear(PIXELS, WIDTH), tanh=nn.Tanh(), out=nn.Linear(WIDTH, 4))
        self.model = draw.module(nn.Sequential(layers))
        self.rate = draw.number(0.05, 0.1) / 100
        self.bad: list[int] = []
        self.batches = []
        for number, size in enumerate(draw.sizes(count, low=6, high=10)):
            a, b = images(draw, size), images(draw, size)
            keep = a.new_ones(WIDTH)
            keep[number] = 0
            self.batches.append(_Pairs(a, b, a.new_full((size,), draw.number(8, 12)), keep))
        with torch.no_grad():
            # Large distances, so that an epsilon makes no difference. Only `close_points` judges its size.
            self.model[3].get_parameter("weight").mul_(40)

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
        return state_of(model)

    def run(self, answer: Answer, model: nn.Sequential) -> object:
        return answer(model, model[1], sgd(self.rate, model), copies(self.batches))

    def expect_training(self, answer: Answer, given: str, mistakes: dict[Mistake, object] | None = None) -> None:
        model = copy.deepcopy(self.model)
        result = self.run(answer, model)
        expect_close(result, self.bad, given=given)
        expect_state(model, self.oracle(), given, mistakes)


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

    expect_follows_device(call)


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
    for name, parameter in model.named_parameters():
        expect(not parameter.isnan().any(), f"{given} After the run, `{name}` holds NaN.", GOOD_BATCH_POISONS)
    expect_state(model, problem.oracle(), f"{given} Two of its pairs were the same image twice.")
    expect_close(result, [], given=given)


@equal_images.case("a small distance is right too")
def close_points(answer: Answer, draw: Draw) -> None:
    problem = _Problem(draw, 1)
    a, b, target, keep = problem.batches[0]
    a, b = a[:1].repeat(2, 1, 1, 1), b[:1].repeat(2, 1, 1, 1)
    problem.batches, problem.rate = [_Pairs(a, b, torch.ones_like(target[:2]), keep)], 0.1
    weight = problem.model.get_parameter("out.weight")
    with torch.no_grad():
        problem.model.get_parameter("out.bias").zero_()
        weight.mul_(0.002 / (_points(problem.model, a, keep) - _points(problem.model, b, keep))[0].norm())
    model = copy.deepcopy(problem.model)
    problem.run(answer, model)
    moved = (model.get_parameter("out.weight") - weight).norm().item()
    share = moved / (problem.oracle()["out.weight"] - weight).norm().item()
    # The largest epsilon allowed, 1e-6, gives a share of 0.89. 1e-5 gives 0.53.
    evidence = f"Each pair had the distance 0.002 and the target 1. The update had {share:.0%} of the right length."
    expect(not share < 0.75, evidence, CLOSE_PAIRS_STAY)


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
    model[1].register_forward_hook(lambda *_: None)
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
