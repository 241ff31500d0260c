"""learn_distances.

Fault 1 needs different targets in one batch. Fault 2 needs an image paired with itself. Fault 3 needs a skipped
batch that switches units off.
"""

import copy
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor, nn

from autograder.checking import (
    Answer,
    Draw,
    Mistake,
    expect,
    expect_close,
    expect_follows_device,
    expect_no_hooks_left,
    matches,
    new_exercise,
)
from autograder.lessons import mistakes as shared
from autograder.lessons.clinic.common import (
    PIXELS,
    WIDTH,
    copies,
    damaged,
    descend,
    expect_skipped,
    expect_state,
    images,
    new_fault,
    sgd,
    still_works,
)
from autograder.lessons.clinic.updates import TOLERANCE, Run, first_difference, recorded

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
DISTANCE_TOO_LONG = replace(
    shared.EPSILON_TOO_LARGE,
    headline="Two points that are very close are pulled together too strongly.",
    why="This happens when a large epsilon is added to the distance or to each coordinate. It may add at most 0.001.",
)
SKIP_HAS_EFFECT = Mistake(
    "hook-outlives-skip",
    "A skipped batch still has an effect afterwards.",
    "The numbers are exactly what comes out if the units that it switched off never come on again.",
)

own_targets = new_exercise(
    "learn_distances",
    part=1,
    hints=[
        "In the left-hand plot, where do the distances end up? How is that number related to the targets?",
        "Take a batch of three pairs, and print the shape of every tensor that goes into the loss.",
        "Lesson 4: a column minus a flat tensor broadcasts to a square, which compares each with all.",
    ],
)
equal_images = new_exercise(
    "learn_distances",
    part=2,
    hints=[
        "Take a skipped batch that has no NaN pixel. Is its loss finite? Halve the batch until one pair is left.",
        "Run that pair inside `torch.autograd.detect_anomaly()`. Which operation makes the NaN?",
        "Lesson 3: the slope of a square root is infinite at 0. Put an epsilon under it, or use a built-in norm.",
    ],
)
after_a_skip = new_exercise(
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


Loss = Callable[[Tensor, Tensor, Tensor], Tensor]


def _loss(first: Tensor, second: Tensor, target: Tensor) -> Tensor:
    return ((first - second).norm(dim=1) - target).square().mean()


# Changes to the loss that the gradient alone would not explain.
_OTHER_LOSSES: dict[str, Loss] = {
    "the squared distance stands in for the distance": lambda a, b, t: ((a - b).square().sum(1) - t).square().mean(),
    "the distance is a sum of absolute values": lambda a, b, t: ((a - b).abs().sum(1) - t).square().mean(),
    "the distance has a mean in place of a sum": lambda a, b, t: _loss(a / a.shape[1] ** 0.5, b / a.shape[1] ** 0.5, t),
    "the whole batch has one distance": lambda a, b, t: ((a - b).norm() - t).square().mean(),
    "the errors are not squared": lambda a, b, t: ((a - b).norm(dim=1) - t).abs().mean(),
    "no gradient flows through `model(a)`": lambda a, b, t: _loss(a.detach(), b, t),
    "no gradient flows through `model(b)`": lambda a, b, t: _loss(a, b.detach(), t),
}


class _Model(nn.Module):
    """In an awkward case the layer is a Tanh, which needs its own output for the backward pass."""

    def __init__(self, draw: Draw) -> None:
        super().__init__()
        self.hidden = nn.Sequential(nn.Linear(PIXELS, WIDTH), nn.Tanh())
        self.out = nn.Linear(WIDTH, 4)
        self.place = int(draw.awkward)
        self.passes: list[tuple[Tensor, Tensor, Tensor]] = []

    def forward(self, x: Tensor, keep: Tensor | None = None) -> Tensor:
        """The oracle passes `keep`, and then no hook runs."""
        values = x.flatten(1)
        for place, module in enumerate(self.hidden):
            if place != self.place:
                values = module(values)
            elif keep is not None:
                values = module.forward(values) * keep
            else:
                plain, values = module.forward(values).detach(), module(values)
                self.passes.append((x, plain, values.detach()))
        return self.out(values)


class _Scales(nn.Module):
    """In each of its parameters, some of the gradient stays finite whatever the images hold."""

    def __init__(self) -> None:
        super().__init__()
        self.scales, self.shift = nn.Parameter(torch.ones(PIXELS + 1)), nn.Parameter(-torch.ones(()))
        self.layer = nn.Tanh()

    def forward(self, x: Tensor) -> Tensor:
        return self.layer(x.flatten(1) * self.scales[:PIXELS] + self.shift.relu())


class _Problem:
    """Batch number n switches off unit n, and all its pairs have one target."""

    def __init__(self, draw: Draw, sizes: list[int]) -> None:
        self.draw = draw
        self.model = draw.module(_Model(draw))
        self.layer = self.model.hidden[self.model.place]
        self.rate = draw.number(0.05, 0.1) / 10_000
        self.bad: list[int] = []
        self.batches = []
        for number, size in enumerate(sizes):
            a, b = images(draw, size), images(draw, size)
            keep = a.new_ones(WIDTH)
            keep[number], keep[-1] = 0, 0.5 if draw.awkward else 1
            self.batches.append(_Pairs(a, b, a.new_full((size,), draw.number(80, 120)), keep))
        with torch.no_grad():
            # Large distances, so that an epsilon makes no difference. Only `close_points` judges its size.
            self.model.out.weight.mul_(400)

    def damage(self, number: int, side: str) -> None:
        """One pixel of one image is enough."""
        batch = self.batches[number]
        row = self.draw.integer(1, len(batch.a) - 2)
        self.batches[number] = batch._replace(**{side: damaged(self.draw, getattr(batch, side), [row])})
        self.bad.append(number)

    def oracle(self, model: _Model, loss: Loss = _loss) -> Run:
        optimizer = sgd(self.draw, self.rate, model)
        with recorded(model) as run:
            for number, (a, b, target, keep) in enumerate(self.batches):
                if number not in self.bad:
                    descend(optimizer, loss(model(a, keep), model(b, keep), target))
        return run

    def call(self, answer: Answer) -> object:
        return answer(self.model, self.layer, sgd(self.draw, self.rate, self.model), copies(self.batches))

    def _wrong_mask(self) -> str:
        for x, plain, output in self.model.passes:
            for number, (a, b, _, keep) in enumerate(self.batches):
                is_its_own = any(torch.equal(x[:1], side[:1]) for side in (a, b))
                if is_its_own and number not in self.bad and not matches(output, plain * keep):
                    seen = "not multiplied by" if matches(output, plain) else "not its own output times that batch's"
                    return f"In a forward pass of batch {number}, the output of `layer` was {seen} `keep`."
        return ""

    def expect_training(self, answer: Answer, given: str, as_before: bool = False) -> None:
        twin = copy.deepcopy(self.model)
        right = self.oracle(twin)
        with recorded(self.model) as run:
            result = self.call(answer)
        if not (self.bad or as_before):
            for name, values in run.end.items():
                expect(not values.isnan().any(), f"{given} After the run, `{name}` holds NaN.", GOOD_BATCH_POISONS)
        expect_skipped(result, self.bad, given)

        def name_new_fault() -> Mistake:
            if mask := self._wrong_mask():
                return new_fault(mask)
            for words, loss in _OTHER_LOSSES.items():
                twin.load_state_dict(right.start)
                if matches(run.end, self.oracle(twin, loss).end, TOLERANCE):
                    return new_fault(f"Your weights are exactly what comes out if {words}.")
            return new_fault(first_difference(run, right))

        expect_state(run, right.end, given, name_new_fault if as_before else None)


@still_works(PARTS, "clean batches in which all pairs have one target")
def clean_batches(answer: Answer, draw: Draw) -> None:
    problem = _Problem(draw, draw.sizes(2, 6, 10))
    problem.layer.register_forward_hook(lambda *_: None)
    with expect_no_hooks_left(problem.model):
        problem.expect_training(answer, "There were two clean batches.", as_before=True)


@still_works(PARTS, "damaged batches that keep all units on")
def harmless_skips(answer: Answer, draw: Draw) -> None:
    problem = _Problem(draw, [*draw.sizes(3, 6, 10), 1])
    for number, side in [(1, "a"), (2, "b")]:
        problem.damage(number, side)
        problem.batches[number].keep.fill_(1)
    given = "`layer` was a Tanh. Of the batches 0 to 3, batch 1 had one NaN pixel in `a`, and batch 2 had one in `b`."
    problem.expect_training(answer, f"{given} Batch 3 had one pair.", as_before=True)
    model, (a, b, target, keep) = draw.module(_Scales()), problem.batches[1]
    result = answer(model, model.layer, sgd(draw, 0.1, model), [(a, b, target, keep.new_ones(PIXELS))])
    expect_skipped(result, [0], "The only batch was damaged. In this model, a part of its gradient was finite.")
    problem.batches = []
    expect_skipped(problem.call(answer), [], "There were no batches.")


@still_works(PARTS, "it runs on the device of its inputs")
def follows_device(answer: Answer, draw: Draw) -> None:
    batch = _Problem(draw, [6]).batches[0]
    model = nn.Sequential(nn.Flatten(), nn.Linear(PIXELS, WIDTH))

    def call(device: torch.device) -> object:
        batches = [tuple(tensor.contiguous().to(device) for tensor in batch)]
        return answer(model.to(device), model[1], sgd(draw, 0.1, model), batches)

    expect_follows_device(call)


@own_targets.case("batches in which the targets differ")
def mixed_targets(answer: Answer, draw: Draw) -> None:
    problem = _Problem(draw, [draw.batch(6, 10), draw.batch(6, 10)])
    for batch in problem.batches:
        batch.target[draw.shuffled(range(1, len(batch.target)))[:3]] = 0
    problem.expect_training(answer, "There were two clean batches.")


@equal_images.case("only damaged batches are skipped")
def paired_with_itself(answer: Answer, draw: Draw) -> None:
    problem = _Problem(draw, [draw.size(6, 10), 2])
    for batch in problem.batches:
        batch.target.zero_()
        twins = draw.shuffled(range(len(batch.a)))[:4]  # So many that a mean without them is far from the true one.
        batch.b[twins] = batch.a[twins]
    problem.expect_training(answer, "There were two batches. They had no NaN pixel, and every target was 0.")


def _share(answer: Answer, draw: Draw, target: float) -> float:
    """The length of the answer's update for two pairs at the distance 0.002, as a share of the right length."""
    problem = _Problem(draw, [1])
    a, b, _, keep = problem.batches[0]
    a, b = a.repeat(2, 1, 1, 1), b.repeat(2, 1, 1, 1)
    problem.batches, problem.rate = [_Pairs(a, b, a.new_full((2,), target), keep)], 0.1
    model = problem.model
    with torch.no_grad():
        model.out.bias.zero_()
        model.out.weight.mul_(0.002 / (model(a, keep) - model(b, keep))[0].norm())
    right = problem.oracle(copy.deepcopy(model))
    with recorded(model) as run:
        problem.call(answer)
    yours, wanted = (one.steps[0].gradients.get("out.weight") if one.steps else None for one in (run, right))
    return 0.0 if yours is None or wanted is None else (yours.norm() / wanted.norm()).item()


@equal_images.case("a small distance is right too")
def close_points(answer: Answer, draw: Draw) -> None:
    evidence = "Each pair had the distance 0.002 and the target {}. The gradient had {:.0%} of the right length."
    # The largest epsilon allowed under the root, 1e-6, gives a share of 0.89. 2e-6 gives 0.82.
    share = _share(answer, draw, target=1)
    expect(not share < 0.85, evidence.format(1, share), CLOSE_PAIRS_STAY)
    # The largest that may be added to the distance, 0.001, gives 1.5.
    share = _share(answer, draw, target=0)
    expect(not share > 1.6, evidence.format(0, share), DISTANCE_TOO_LONG)


@after_a_skip.case("training goes on as usual after a damaged batch")
def training_after_a_skip(answer: Answer, draw: Draw) -> None:
    problem = _Problem(draw, draw.sizes(4, 6, 10))
    problem.damage(0, "a")
    problem.damage(2, "a")
    problem.expect_training(answer, "Of the batches 0 to 3, batches 0 and 2 were damaged.")


@after_a_skip.case("the model works as usual after a run that ends on a damaged batch")
def model_after_a_skip(answer: Answer, draw: Draw) -> None:
    problem = _Problem(draw, [draw.size(6, 10)])
    problem.damage(0, "b")
    model, x, keep = problem.model, images(draw, 3), problem.batches[0].keep
    before, masked = model(x), model(x, keep)
    problem.layer.register_forward_hook(lambda *_: None)
    with expect_no_hooks_left(model):
        problem.call(answer)
        expect_close(
            model(x),
            before,
            "the model's output after the run",
            mistakes={SKIP_HAS_EFFECT: masked},
            tolerance=TOLERANCE,
            given="The only batch was damaged.",
        )
