"""Clearing through the object that owns the parameters."""

import copy
from collections import OrderedDict
from collections.abc import Collection
from functools import partial
from itertools import combinations

from torch import Tensor, nn
from torch.nn.functional import mse_loss
from torch.optim import SGD

from autograder.checking import Answer, Draw, Exercise, Mistake, OneOf
from autograder.lessons.oracles import added, parameters_of, update, weights
from autograder.lessons.zero_grad.mistakes import GRAPH_ERRORS, LOSS_AFTER_UPDATE, STALE_GRADIENTS, STEPS_TOO_EARLY
from autograder.lessons.zero_grad.training import (
    Problem,
    Weights,
    expect_a_real_step,
    expect_loss,
    expect_weights,
    gradients,
    watched_loss,
)

LOOSE_PARAMETER_STALE = Mistake(
    "loose-parameter-stale",
    "The gradient of `scale` is never cleared.",
    "Yours is exactly what comes out if it keeps growing. `scale` is in neither model, so clearing the models "
    "misses it.",
)
MODEL_STALE = Mistake(
    "model-stale",
    "The gradients of at least one of the two models are never cleared.",
    "A module's `zero_grad()` clears that module's parameters only. Clear through something that holds every "
    "tensor that you train.",
)

step_two_models = Exercise(
    "step_two_models",
    errors=GRAPH_ERRORS,
    hints=[
        "List every tensor that is trained here. Then ask which object holds all of them.",
        "`encoder.zero_grad()` knows only the encoder's parameters. The optimizer knows all that it was given.",
    ],
)


class _Autoencoder(nn.Module):
    """Holds the three parts together for the check. The answer gets them one by one."""

    def __init__(self, draw: Draw) -> None:
        super().__init__()
        self.encoder, self.decoder = nn.Linear(3, 2), nn.Linear(2, 3)
        self.scale = nn.Parameter(draw.uniform(3, low=1.2, high=1.8))

    def forward(self, x: Tensor) -> Tensor:
        return mse_loss(self.scale * self.decoder(self.encoder(x)), x)


def _autoencoder_oracle(problem: Problem, stale: Collection[str] = ()) -> Weights:
    model, optimizer = problem.start()
    total: list[Tensor] = []
    for x, _ in problem.batches:
        total = added(total, gradients(model(x), model.parameters()))
        update(optimizer, total)
        total = [g * (name.split(".")[0] in stale) for g, name in zip(total, weights(model), strict=True)]
    return weights(model)


def _expect_autoencoder(answer: Answer, draw: Draw, sizes: list[int], what: str) -> None:
    problem = Problem(draw, sizes, _Autoencoder(draw))
    model, optimizer = problem.start()
    with expect_a_real_step(optimizer):
        for x, _ in problem.batches:
            answer(model.encoder, model.decoder, model.scale, optimizer, x.clone())
    parts = ("scale", "encoder", "decoder")
    some = [stale for count in (1, 2) for stale in combinations(parts, count) if stale != ("scale",)]
    expect_weights(
        weights(model),
        _autoencoder_oracle(problem),
        what,
        mistakes={
            STALE_GRADIENTS: partial(_autoencoder_oracle, problem, parts),
            LOOSE_PARAMETER_STALE: partial(_autoencoder_oracle, problem, ["scale"]),
            MODEL_STALE: OneOf(*(partial(_autoencoder_oracle, problem, stale) for stale in some)),
        },
    )


@step_two_models.case("one call updates both models and `scale`")
def updates_every_part(answer: Answer, draw: Draw) -> None:
    _expect_autoencoder(answer, draw, [5], "the parameters after one step")


@step_two_models.case("later steps use only their own batch, for every parameter")
def clears_every_part(answer: Answer, draw: Draw) -> None:
    _expect_autoencoder(answer, draw, [5, 4, 6], "the parameters after three steps")


@step_two_models.case("it returns the loss before the update, as a Python float")
def returns_the_loss(answer: Answer, draw: Draw) -> None:
    problem = Problem(draw, [5], _Autoencoder(draw))
    (x, _), (model, optimizer) = problem.batches[0], problem.start()
    result = answer(model.encoder, model.decoder, model.scale, optimizer, x.clone())
    expect_loss(result, problem.model(x), {LOSS_AFTER_UPDATE: model(x).item()})


SLOW_GRADIENTS_LOST = Mistake(
    "slow-gradients-lost",
    "The slow optimizer steps with the last batch's gradient only.",
    "Yours is exactly what comes out if the slow layer's gradients are cleared at every batch. "
    "`model.zero_grad()` clears both layers; an optimizer's `zero_grad()` clears only its own.",
)
SLOW_NEVER_CLEARED = Mistake(
    "slow-never-cleared",
    "The slow optimizer's gradients are not cleared after its step.",
    "Its second step then uses the first group of batches again. `fast.zero_grad()` does not reach them.",
)
FAST_NOT_CLEARED = Mistake(
    "fast-not-cleared",
    "The fast optimizer's gradients are not cleared at every batch.",
    "Each of its steps should use one batch. `slow.zero_grad()` does not reach its parameters.",
)
LEFTOVERS_STEPPED = Mistake(
    "leftovers-stepped",
    "The slow optimizer also steps for the batches that are left over at the end.",
    "In this exercise it steps only when it has collected `every` batches.",
)
LOSS_DIVIDED = Mistake(
    "loss-divided",
    "Each loss is divided by `every`.",
    "Then both optimizers get too little: `fast` needs the whole gradient of its batch, and `slow` needs the sum.",
)

step_two_optimizers = Exercise(
    "step_two_optimizers",
    errors=GRAPH_ERRORS,
    hints=[
        "One `backward()` for each batch fills the gradients of both layers. Only the steps and the clearing differ.",
        "Each optimizer should clear its own gradients, right after its own step. Clearing through the model "
        "would wipe what the slow one is still collecting.",
        "`enumerate(batches, start=1)` counts batches from 1, which makes the test for every n-th batch simple.",
    ],
)


def _two_optimizers(problem: Problem) -> tuple[nn.Module, SGD, SGD]:
    model = copy.deepcopy(problem.model)
    first, _, last = model.children()
    return model, SGD(last.parameters(), lr=problem.rate), SGD(first.parameters(), lr=problem.rate / 2)


def _two_rates_oracle(problem: Problem, every: int, *slips: str) -> Weights:
    model, fast, slow = _two_optimizers(problem)
    fast_total: list[Tensor] = []
    slow_total: list[Tensor] = []
    for count, (x, y) in enumerate(problem.batches, start=0 if "counts from 0" in slips else 1):
        loss = mse_loss(model(x), y) / (every if "divided" in slips else 1)
        fast_total = added(fast_total, gradients(loss, parameters_of(fast)))
        slow_total = added([] if "slow lost" in slips else slow_total, gradients(loss, parameters_of(slow)))
        update(fast, fast_total)
        if count % every == 0 or ("leftovers" in slips and count == len(problem.batches)):
            update(slow, slow_total)
            slow_total = slow_total if "slow stale" in slips else []
        if "fast stale" not in slips and ("fast cleared late" not in slips or count % every == 0):
            fast_total = []
    return weights(model)


def _expect_two_rates(answer: Answer, draw: Draw, batches: int, every: int) -> None:
    layers = OrderedDict(slow_layer=nn.Linear(3, 3), tanh=nn.Tanh(), fast_layer=nn.Linear(3, 2))
    problem = Problem(draw, [4] * batches, nn.Sequential(layers))
    model, fast, slow = _two_optimizers(problem)
    passes: list[None] = []
    model.register_forward_hook(lambda *_: passes.append(None))
    stepped: dict[str, list[int]] = {"fast": [], "slow": []}
    fast.register_step_post_hook(lambda *_: stepped["fast"].append(len(passes)))
    slow.register_step_post_hook(lambda *_: stepped["slow"].append(len(passes)))
    with expect_a_real_step(slow, "slow"), expect_a_real_step(fast, "fast"), watched_loss() as loss_fn:
        answer(model, fast, slow, loss_fn, list(problem.batches), every)

    given = f"There were {batches} batches and `every` was {every}."
    for name, gap in (("fast", 1), ("slow", every)):
        due = list(range(gap, batches + 1, gap))
        # Forward passes tell the batches apart only if there is one for each.
        if stepped[name] != due and len(passes) == batches:
            given += f" Counting from 1, `{name}` stepped after the batches {stepped[name]}; it should be {due}."
    oracle = partial(_two_rates_oracle, problem, every)
    expect_weights(
        weights(model),
        oracle(),
        "the model",
        mistakes={
            SLOW_GRADIENTS_LOST: partial(oracle, "slow lost"),
            SLOW_NEVER_CLEARED: partial(oracle, "slow stale"),
            FAST_NOT_CLEARED: OneOf(partial(oracle, "fast stale"), partial(oracle, "fast cleared late")),
            STALE_GRADIENTS: partial(oracle, "fast stale", "slow stale"),
            STEPS_TOO_EARLY: partial(oracle, "counts from 0"),
            LEFTOVERS_STEPPED: partial(oracle, "leftovers"),
            LOSS_DIVIDED: partial(oracle, "divided"),
        },
        given=given,
    )


@step_two_optimizers.case("with `every=1`, both optimizers step on each batch alone")
def same_rate(answer: Answer, draw: Draw) -> None:
    _expect_two_rates(answer, draw, batches=3, every=1)


@step_two_optimizers.case("the slow optimizer uses the sum of the gradients since its last step")
def slow_collects(answer: Answer, draw: Draw) -> None:
    _expect_two_rates(answer, draw, batches=4, every=2)


@step_two_optimizers.case("batches left over at the end cause no slow step")
def no_step_for_leftovers(answer: Answer, draw: Draw) -> None:
    _expect_two_rates(answer, draw, batches=draw.integer(4, 5), every=3)
