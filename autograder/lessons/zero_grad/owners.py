"""Clearing through the object that owns the parameters."""

from collections import OrderedDict
from contextlib import nullcontext

from torch import Tensor, nn
from torch.nn.functional import mse_loss
from torch.optim import Optimizer

from autograder.checking import Answer, Draw, Mistake, expect, new_exercise
from autograder.lessons import mistakes as shared
from autograder.lessons.awkward import SteadyDropout, network
from autograder.lessons.oracles import weights
from autograder.lessons.zero_grad.mistakes import TRAINING_ERRORS
from autograder.lessons.zero_grad.training import (
    Gradients,
    Problem,
    copy_of,
    deep,
    double,
    expect_loss_before,
    expect_nothing,
    expect_weights,
    gradients,
    step_with,
    summed,
)
from autograder.lessons.zero_grad.watching import Watch, expect_a_real_step

TENSOR_AS_MODULE = Mistake(
    "tensor-as-module",
    "You used `scale` as if it were a module.",
    "It is a tensor, so it has no `zero_grad()` and no `parameters()`, and it cannot be called. The optimizer holds "
    "it, and can clear its gradient.",
)

step_two_models = new_exercise(
    "step_two_models",
    errors={
        **TRAINING_ERRORS,
        TENSOR_AS_MODULE: "'Parameter' object (has no attribute '(zero_grad|parameters|train)'|is not callable)",
    },
    hints=[
        "List every tensor that is trained here. Then ask which object holds all of them.",
        "`encoder.zero_grad()` knows only the encoder's parameters. The optimizer knows all that it was given.",
    ],
)


class _Autoencoder(nn.Module):
    """Holds the three parts together for the check. The answer gets them one by one."""

    def __init__(self, encoder: nn.Module, decoder: nn.Module, scale: Tensor) -> None:
        super().__init__()
        self.encoder, self.decoder, self.scale = encoder, decoder, nn.Parameter(scale)

    def forward(self, x: Tensor) -> Tensor:
        return mse_loss(self.scale * self.decoder(self.encoder(x)), x)


def _expect_autoencoder(answer: Answer, problem: Problem, what: str) -> None:
    model, optimizer = problem.start()
    # Far from 0, so that the gradients are large and clipping shows.
    xs = [x + 2 for x, _ in problem.batches]
    twin, start = problem.model, weights(model)
    twin_optimizer = problem.optimizer(twin.parameters())
    for x in xs:
        step_with(twin_optimizer, gradients(twin(x), twin.parameters()))
    with Watch() as watch:
        watch.modes(model)
        steps = watch.steps(optimizer)
        with expect_a_real_step(optimizer):
            for x in xs:
                answer(model.encoder, model.decoder, model.scale, optimizer, x.clone())
        watch.one_step_each(steps, len(xs))
        expect_weights(weights(model), weights(twin), start, what)


@step_two_models.case("one call updates both models and `scale`")
def updates_every_part(answer: Answer, draw: Draw) -> None:
    def build(width: int, code: int) -> nn.Module:
        return _Autoencoder(nn.Linear(width, code), nn.Linear(code, width), draw.uniform(width, low=1.2, high=1.8))

    _expect_autoencoder(answer, Problem(draw, [draw.batch()], build=build), "the parameters after one step")


@step_two_models.case("later steps use only their own batch, for every parameter")
def clears_every_part(answer: Answer, draw: Draw) -> None:
    def build(width: int, code: int) -> nn.Module:
        encoder = network(draw, width, code, without=["tied"])
        return _Autoencoder(encoder, nn.Linear(code, width), draw.uniform(low=1.2, high=1.8))

    _expect_autoencoder(answer, Problem(draw, draw.sizes(2, 7, 10), build=build), "the parameters after two steps")


@step_two_models.case("it returns the loss before the update, as a Python float")
def returns_the_loss(answer: Answer, draw: Draw) -> None:
    def build(width: int, code: int) -> nn.Module:
        decoder = nn.Sequential(SteadyDropout(0.25), nn.Linear(code, width))
        return _Autoencoder(nn.Linear(width, code), decoder, draw.uniform(width, low=1.2, high=1.8))

    # A prime, so that a sum over other axes cannot look like a factor of the number of samples.
    problem = Problem(draw, [draw.size(7, 7)], "sequences", build, dtype=double(draw))
    model, (x, _) = problem.model, problem.batches[0]
    before = model(x).item()
    with Watch() as watch:
        watch.modes(model)
        watch.inputs(model.get_submodule("encoder"), [x])
        result = answer(model.encoder, model.decoder, model.scale, problem.optimizer(model.parameters()), x.clone())
        expect_loss_before(result, before, lambda: model(x).item(), len(x))


LEFTOVERS_STEPPED = Mistake(
    "leftovers-stepped",
    "The slow optimizer also steps for the batches that are left over at the end.",
    "In this exercise it steps only when it has collected `every` batches.",
)
EXTRA_FORWARD_PASS = shared.RAN_AGAIN.because(
    "One forward pass and one `backward()` give both optimizers their gradients. A pass after a step sees "
    "other weights."
)

step_two_optimizers = new_exercise(
    "step_two_optimizers",
    errors=TRAINING_ERRORS,
    hints=[
        "One `backward()` for each batch fills the gradients of both layers. Only the steps and the clearing differ.",
        "Each optimizer should clear its own gradients, right after its own step. Clearing through the model "
        "would wipe what the slow one is still collecting.",
        "`enumerate(batches, start=1)` counts batches from 1, which makes the test for every n-th batch simple.",
    ],
)


def _two_layers(inputs: int, outputs: int) -> nn.Module:
    hidden = inputs + outputs
    return nn.Sequential(OrderedDict(slow_layer=nn.Linear(inputs, hidden), fast_layer=nn.Linear(hidden, outputs)))


def _fast_and_slow(problem: Problem, model: nn.Module) -> tuple[Optimizer, Optimizer]:
    *early, last = model.children()
    return problem.optimizer(last.parameters()), problem.optimizer(p for one in early for p in one.parameters())


def _train_by_hand(problem: Problem, every: int) -> None:
    model = problem.model
    fast, slow = _fast_and_slow(problem, model)
    so_far: list[Gradients] = []
    for x, y in problem.batches:
        so_far.append(gradients(problem.loss_fn(model(x), y), model.parameters()))
        step_with(fast, so_far[-1])
        if len(so_far) % every == 0:
            step_with(slow, summed(so_far[-every:]))


def _expect_two_rates(answer: Answer, problem: Problem, every: int) -> None:
    model, count = copy_of(problem.model), len(problem.batches)
    fast, slow = _fast_and_slow(problem, model)
    start, due = weights(model), list(range(every, count + 1, every))
    given = f"`len(batches)` was {count} and `every` was {every}."
    _train_by_hand(problem, every)
    passes: list[None] = []
    [*model.children()][-1].register_forward_hook(lambda *_: passes.append(None))
    with Watch() as watch:
        fast_steps, slow_steps = watch.steps(fast), watch.steps(slow)
        with (
            expect_a_real_step(slow, "slow") if due else nullcontext(),
            expect_a_real_step(fast, "fast"),
            watch.training(model, problem, "`batches`") as (loss_fn, batches),
        ):
            result = answer(model, fast, slow, loss_fn, batches, every)
        expect(len(passes) <= count, f"{given} The model ran {len(passes)} times.", EXTRA_FORWARD_PASS)
        if watch.passes <= count:
            watch.timing(fast_steps, list(range(1, count + 1)), "fast", {})
            watch.timing(slow_steps, due, "slow", {LEFTOVERS_STEPPED: [*due, count]} if count % every else {})
        expect_weights(weights(model), weights(problem.model), start, "the model", given=given)
    expect_nothing(result)


@step_two_optimizers.case("with `every=1`, both optimizers step on each batch alone")
def same_rate(answer: Answer, draw: Draw) -> None:
    _expect_two_rates(answer, Problem(draw, [draw.batch()] * 2, build=_two_layers), every=1)


@step_two_optimizers.case("the slow optimizer uses the sum of the gradients since its last step")
def slow_collects(answer: Answer, draw: Draw) -> None:
    _expect_two_rates(answer, Problem(draw, draw.sizes(4, 6, 10), "one column", _two_layers), every=2)


@step_two_optimizers.case("batches left over at the end cause no slow step")
def no_step_for_leftovers(answer: Answer, draw: Draw) -> None:
    problem = Problem(draw, [draw.size(7, 10)] * 5, "classes", deep(draw, without=["tied"]))
    _expect_two_rates(answer, problem, every=3)


@step_two_optimizers.case("with fewer batches than `every`, only the fast optimizer steps")
def no_slow_step(answer: Answer, draw: Draw) -> None:
    _expect_two_rates(answer, Problem(draw, [1], build=_two_layers), every=draw.integer(2, 4))
